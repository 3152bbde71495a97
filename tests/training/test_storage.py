import json
import shutil

import chex
import jax
import pytest
from helpers import KEY, make_episodes

import metadeconf as md
from metadeconf.training.arrays import named_arrays

EPISODES = make_episodes(ways=3, bins=2)


def build(width=4):
    return md.learner(md.models.mlp((width,)), md.classification(3), regularizers=md.bins(2))


@pytest.fixture(scope="module")
def state():
    learner = build()
    return md.meta_step(learner, md.init(learner, KEY, EPISODES), KEY, EPISODES)[0]


@pytest.fixture
def folder(state, tmp_path):
    md.save(tmp_path / "state", state)
    return tmp_path / "state"


def test_a_moved_state_loads_whole_into_a_new_learner(state, folder):
    moved = shutil.move(folder, folder.with_name("moved"))
    chex.assert_trees_all_equal(md.load(moved, build()), state)


def test_format_3_has_these_names(state, folder):
    """Stored folders depend on these names. A change needs a new version and a migration."""
    manifest = {"format_version": 3, "inputs": {"kind": "float32", "shape": [3]}, "labels": None}
    manifest |= {
        "outputs": 3,
        "label_axes": 0,
        "earlier_layout": False,
        "left_out": None,
        "specs": {},
    }
    assert json.loads((folder / "state.json").read_text()) == manifest
    weights = ("head.bias", "head.kernel", "model.Dense_0.bias", "model.Dense_0.kernel")
    trees = ("params", "optimizer_state.0.mu", "optimizer_state.0.nu")
    assert set(named_arrays(state)) == {
        "step",
        "optimizer_state.0.count",
        *(f"{tree}.weights.{name}" for tree in trees for name in weights),
    }


def test_a_tilde_is_the_home_folder(state, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    md.save("~/state", state)
    assert (tmp_path / "state" / "state.json").exists()
    chex.assert_trees_all_equal(md.load("~/state", build()), state)


def test_a_changed_weight_is_noticed(state, folder, tmp_path):
    other = state.replace(params=jax.tree.map(lambda leaf: leaf + 1e-6, state.params))
    md.save(tmp_path / "other", other)
    shutil.rmtree(folder / "arrays")
    shutil.move(tmp_path / "other/arrays", folder)
    with pytest.raises(md.InputError, match="damaged"):
        md.load(folder, build())


def test_saving_never_overwrites(state, folder):
    with pytest.raises(md.InputError, match="in use"):
        md.save(folder, state)


def test_what_cannot_be_loaded_gets_a_message(folder):
    with pytest.raises(md.InputError, match=r"does not fit .* \[4, 6\] there and \[5, 6\] here"):
        md.load(folder, build(width=5))
    with pytest.raises(md.InputError, match=r"Cannot read .*state\.json"):
        md.load(folder.parent, build())
    shutil.rmtree(folder / "arrays")
    with pytest.raises(md.InputError, match="damaged"):
        md.load(folder, build())
    (folder / "state.json").write_text('{"format_version": "1"}')
    with pytest.raises(md.InputError, match=r"Cannot read .*integer.*restore"):
        md.load(folder, build())
    (folder / "state.json").write_text('{"format_version": 4}')
    with pytest.raises(md.InputError, match=r"format version 4.*upgrade"):
        md.load(folder, build())
