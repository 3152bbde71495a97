"""The codec that stores models."""

import dataclasses
import json

import pytest

import metadeconf as md
from metadeconf.base.codec import TRANSIENT, Stored, decode, encode, find_all, replace_all


@dataclasses.dataclass(frozen=True)
class Twig(Stored):
    length: float = 1.0
    children: list = dataclasses.field(default_factory=list)
    shape: tuple = (2, (3,))
    secret: str | None = dataclasses.field(default=None, metadata=TRANSIENT)


def test_every_setting_is_stored_and_no_transient_field():
    plain = json.loads(json.dumps(encode(Twig(2.0, [{"left": Twig(secret="a label")}]))))
    assert plain["children"][0]["left"]["length"] == 1.0
    assert "a label" not in str(plain)
    assert decode(plain) == Twig(2.0, [{"left": Twig()}])


def test_only_a_class_that_has_been_imported_is_built():
    with pytest.raises(md.InputError, match=r"os\.system.*import the module"):
        decode({"stored class": "os.system", "command": "true"})
    with pytest.raises(md.InputError, match="already has a class named Count"):
        type("Count", (md.likelihoods.Normal,), {})


def test_parts_are_found_and_replaced_at_any_depth():
    tree = Twig(children=[Twig(children=[{"kind": md.likelihoods.Count()}])])
    changed = replace_all(tree, md.likelihoods.Count, lambda _: md.likelihoods.Normal())
    assert find_all(changed, md.likelihoods.Likelihood) == [md.likelihoods.Normal()]
