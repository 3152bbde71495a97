"""The paper's claims, the cells that each rests on, and its verdict."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from experiments.reproduce import checks, published
from experiments.reproduce.checks import Check, Verdict, beats
from experiments.reproduce.methods import BACKBONES, READINGS
from experiments.reproduce.study import Study

_SMALL, _FULL, _SHALLOW, _DEEP = "omniglot_1", "omniglot_full", "omniglot_shallow", "omniglot_deep"
_SINUSOIDS, _MINIIMAGENET = "narrow_10", "miniimagenet_1"
_CURES = "maml+cures"
_COLUMNS: dict[str, Iterable[str]] = {
    "narrow_5": published.TABLE1,
    _SINUSOIDS: published.TABLE1,
    _SMALL: published.TABLE4,
}
_TUNED_IN = (_SINUSOIDS, _SMALL, _MINIIMAGENET)
_TUNED = {"maml": "maml:tuned", "maml+metamix": "metamix:tuned", _CURES: "cures:tuned"}


class Claim(NamedTuple):
    """One of the paper's claims, and the checks that must all hold for it."""

    words: str
    checks: Sequence[Check]

    @property
    def settings(self) -> list[str]:
        return list(dict.fromkeys(check.setting for check in self.checks))

    def checks_in(self, setting: str) -> list[Check]:
        return [check for check in self.checks if check.setting == setting]


def _is_memorized(setting: str) -> Check:
    """Returns the check that the audit calls plain MAML memorized."""
    return Check("the audit calls MAML memorized", ((setting, "maml"),), checks.is_memorized)


def _memorises(setting: str, reference: str) -> list[Check]:
    """Returns the checks that MAML is memorized, and loses to a shortcut-free `reference`."""
    return [_is_memorized(setting), beats(setting, reference, "maml")]


def _falls_to_chance(setting: str, ways: int) -> list[Check]:
    """Returns the checks that before adaptation MAML is above chance, and with the cures is not."""
    rules = {
        "maml": ("MAML is above chance", checks.is_above_chance),
        _CURES: ("MAML + the cures is at chance", checks.is_at_chance),
    }
    return [
        Check(words, ((setting, method),), functools.partial(rule, 1 / ways))
        for method, (words, rule) in rules.items()
    ]


def _beats_at_best(setting: str, method: str, baseline: str) -> Check:
    """Returns the check that a method beats a baseline, by their tuned rows if both have one."""
    if setting in _TUNED_IN and {method, baseline} <= _TUNED.keys():
        return beats(setting, _TUNED[method], _TUNED[baseline])
    return beats(setting, method, baseline)


def _beats_baselines(setting: str) -> list[Check]:
    """Returns the checks that the cures beat each baseline and MetaMix, and add to MetaMix."""
    others = [name for name in _COLUMNS[setting] if name.split("+")[0] not in BACKBONES]
    return [
        *(_beats_at_best(setting, _CURES, name) for name in ("maml", *others)),
        *(_beats_at_best(setting, f"{name}+cures", f"{name}+metamix") for name in BACKBONES),
        beats(setting, "metamix+cures", "maml+metamix"),
    ]


_DEPTHS = ((_DEEP, "maml"), (_SHALLOW, "maml"))
_LABELLINGS = ((_MINIIMAGENET, "maml"), ("ordinary_1", "maml"))
_ABLATION = (("dropout", "maml"), ("bins", "maml"), (_CURES, "dropout"), (_CURES, "bins"))
# The ranges that §5.1 recommends.
_RECOMMENDED = (
    *(f"bins={count}" for count in (4, 8, 10)),
    *(f"dropout={rate}" for rate in (0.1, 0.15, 0.2, 0.3)),
)

CLAIMS = (
    Claim(
        "Plain MAML memorises on non-mutually-exclusive tasks, and a deeper network more so.",
        [
            *_memorises(_SINUSOIDS, "hidden_code"),
            _is_memorized(_MINIIMAGENET),
            Check("MAML does worse with fixed labels", _LABELLINGS, checks.is_worse),
            *_memorises(_SMALL, "shuffled"),
            *_memorises(_FULL, "shuffled"),
            *_memorises(_DEEP, "shuffled"),
            Check("deep MAML does worse than shallow", _DEPTHS, checks.is_worse),
            Check("deep MAML knows more before adaptation", _DEPTHS, checks.knows_more_beforehand),
        ],
    ),
    Claim(
        "Dropout and bins each help, and both together help most.",
        [
            beats(setting, *pair)
            for setting in (_SINUSOIDS, _MINIIMAGENET, _SMALL)
            for pair in _ABLATION
        ],
    ),
    Claim(
        "They help all four backbones.",
        [
            *(
                _beats_at_best(setting, f"{name}+cures", name)
                for setting in _COLUMNS
                for name in BACKBONES
            ),
            *(
                _beats_at_best(setting, _CURES, "maml")
                for setting in (_MINIIMAGENET, _FULL, _DEEP, "drug_1", "pose_10")
            ),
        ],
    ),
    Claim(
        "They beat MetaMix and the other baselines, and add to MetaMix.",
        [
            *(check for setting in _COLUMNS for check in _beats_baselines(setting)),
            *(
                _beats_at_best(_MINIIMAGENET, method, "maml+metamix")
                for method in (_CURES, "metamix+cures")
            ),
        ],
    ),
    Claim(
        "They bring accuracy before adaptation down to chance.",
        [
            *_falls_to_chance(_MINIIMAGENET, 5),
            *_falls_to_chance(_FULL, 20),
            *_falls_to_chance(_DEEP, 20),
        ],
    ),
    Claim(
        "They do no harm in the ordinary setting.",
        [
            Check(
                "MAML + the cures is no worse than MAML",
                (("ordinary_1", _CURES), ("ordinary_1", "maml")),
                checks.is_no_worse,
            )
        ],
    ),
    Claim(
        "They are robust to the number of bins and the dropout rate.",
        [beats(_SINUSOIDS, method, "maml") for method in _RECOMMENDED],
    ),
)


def outcome(study: Study, check: Check) -> Verdict | None:
    """Returns a check's verdict, or None until all of its cells have finished."""
    records = [study.finished(*cell) for cell in check.cells]
    return None if None in records else check.rule(*records)


def verdict(study: Study, claim_checks: Sequence[Check]) -> Verdict:
    """Returns the weakest of the checks' verdicts. A check without results is undecided."""
    outcomes = (outcome(study, check) for check in claim_checks)
    return min(Verdict.UNDECIDED if found is None else found for found in outcomes)


def verdict_in_words(study: Study, claim_checks: Sequence[Check]) -> str:
    """Words the primary reading's verdict, or says that the checks hold only under another one."""
    primary = verdict(study.under("primary"), claim_checks)
    others = [
        reading.label
        for name, reading in READINGS.items()
        if verdict(study.under(name), claim_checks) is Verdict.SEEN
    ]
    if primary is not Verdict.SEEN and others:
        which = others[0] if len(others) == 1 else f"{len(others)} other readings"
        return f"seen only with {which}"
    return primary.words


def readings_left_open(study: Study, claim_checks: Sequence[Check]) -> list[str]:
    """Lists the readings under which all checks could still hold, once their missing cells are run.

    The list is empty if the checks already hold under some reading.
    """
    found = {
        reading.label: {outcome(study.under(name), check) for check in claim_checks}
        for name, reading in READINGS.items()
    }
    if {Verdict.SEEN} in found.values():
        return []
    return [label for label, kinds in found.items() if kinds - {Verdict.SEEN} == {None}]
