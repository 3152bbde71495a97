"""The trials of each tuned method: 12, or 2 on miniImageNet. Each changes the best settings so far.

No trial changes the outer loop.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

Trials = list[dict[str, Any]]


def slowed(factor: float, trials: Iterable[Mapping[str, Any]]) -> Trials:
    """Returns the same trials, with each inner rate divided by `factor`."""
    rate = "inner_learning_rate"
    return [
        {**trial, rate: float(f"{trial[rate] / factor:.2g}")} if rate in trial else dict(trial)
        for trial in trials
    ]


def for_narrow_sinusoids(trials: Iterable[Mapping[str, Any]]) -> Trials:
    """Centres the sinusoids' trials on a rate of 0.01. A mask for each row replaces one of them."""
    per_row = {"dropout_per_row": True}
    return [per_row if trial == {"bin_weight": 3} else trial for trial in slowed(3, trials)]


def _rates(*pairs: tuple[float, float]) -> Trials:
    """Returns a trial for each pair of an inner rate, and the head's rate as a multiple of it."""
    return [{"inner_learning_rate": rate, "head_rate_factor": head} for rate, head in pairs]


def _trials_of(flag: str, values: Iterable[Any]) -> Trials:
    """Returns a trial for each value of one flag."""
    return [{flag: value} for value in values]


# Each table lists a method's trials by experiment. The values are judgements around the rates at
# which the plain search starts.
MAML = {
    "sinusoid": _rates(*itertools.product((0.03, 0.015, 0.06, 0.0075), (1, 0.2, 5))),
    "omniglot": _rates(*itertools.product((1.5, 0.75, 0.38, 3.0), (1, 3, 10))),
    "miniimagenet": _trials_of("inner_learning_rate", (0.01, 0.03)),
}
# Five bins divide the head's rate by 5, so a factor of 5 gives it back.
CURES = {
    "sinusoid": [
        *_rates((0.09, 1), (0.03, 1)),
        *_trials_of("dropout_rate", (0.1, 0.02)),
        *_trials_of("dropout_sites", ("features", "input")),
        *_trials_of("bin_weight", (0.2, 3)),
        *_trials_of("bins", (2, 10)),
        *_rates((0.03, 5), (0.06, 1)),
    ],
    "omniglot": [
        *_rates((3.0, 1), (1.5, 5), (0.75, 15), (0.38, 50)),
        *_trials_of("dropout_rate", (0.05, 0.2)),
        {"dropout_sites": "features"},
        {"dropout_per_row": True},
        *_trials_of("bin_weight", (0.05, 0.6)),
        *_trials_of("bins", (3, 10)),
    ],
    "miniimagenet": [
        {"inner_learning_rate": 0.01},
        {"inner_learning_rate": 0.03, "bins_keep_head_rate": True, "dropout_per_row": True},
    ],
}
METAMIX = {
    "sinusoid": [
        *_rates((0.03, 1), (0.015, 1), (0.06, 1)),
        *_trials_of("mix_concentration", (0.2, 2, 8)),
        *_trials_of("mix_sites", ("input", "layer1", "features")),
        *_trials_of("head_rate_factor", (0.2, 5)),
        {"inner_learning_rate": 0.0075},
    ],
    "omniglot": [
        *_rates((1.5, 1), (1.5, 3), (0.75, 3), (0.38, 10), (0.75, 10)),
        *_trials_of("mix_concentration", (0.5, 8)),
        *_trials_of("mix_sites", ("block1", "block3", "features")),
        *_trials_of("shuffle_chance", (0.1, 0.9)),
    ],
    "miniimagenet": MAML["miniimagenet"],
}
