"""The settings of each budget: smoke, cpu and paper."""

import functools
from typing import Any

from experiments.reproduce.cells import Setting
from experiments.reproduce.methods import CUSTOMARY_RATES, METHODS, PRIMARY_FLAGS
from experiments.reproduce.trials import for_narrow_sinusoids, slowed

# The smoke budget runs just enough to show that a cell works.
_FEW_STEPS = {"steps": 4, "validate_every": 4, "validation_tasks": 4, "test_tasks": 8}
# A search may multiply or divide its first rate up to six times.
_RUNGS = range(-6, 7)


def _ladders(
    inner: float, context: float = 1, outer: float = 0.001, ratio: float = 3
) -> dict[str, tuple[float, ...]]:
    """Returns the values to search for each rate: a geometric series around its starting value."""
    middles = {"inner_learning_rate": inner, "context_rate": context, "outer_learning_rate": outer}
    return {
        name: tuple(float(f"{middle * ratio**rung:.2g}") for rung in _RUNGS)
        for name, middle in middles.items()
    }


def _varied(setting: Setting, title: str, **flags: Any) -> Setting:
    """Returns a copy of the setting with further flags, and with `title` put before its own."""
    merged = {**PRIMARY_FLAGS, **setting.flags, **flags}
    return setting._replace(title=f"{title} {setting.title}", flags=merged)


def _by_shots(setting: Setting, key: str, title: str, *counts: int) -> dict[str, Setting]:
    """Returns a copy of the setting for each number of shots, named `<key>_<shots>`.

    Each has as many queries as shots, unless the setting gives their number.
    """
    return {
        f"{key}_{count}": _varied(
            setting, title.format(count), shots=count, queries=setting.flags.get("queries", count)
        )
        for count in counts
    }


def _sinusoids(steps: int) -> dict[str, Setting]:
    """Returns the 5-shot and 10-shot settings for sinusoids on [−5, 5]."""
    flags = {"family": "paper", "test_code": "random", "queries": 20}
    flags |= {"dropout_rate": 0.3, "bin_weight": 1, "steps": steps, "validate_every": 1_000}
    setting = Setting(f"{steps:,} steps.", "sinusoid", flags, _ladders(0.03, 0.3, 0.003), seeds=3)
    return _by_shots(setting, "sinusoid", "Sinusoids on [−5, 5], {}-shot.", 5, 10)


def _narrow_sinusoids() -> dict[str, Setting]:
    """Returns the settings for sinusoids on [−1, 1], which are those of sinusoid_table1.cfg.

    The inner rate is not searched, since it is part of that reading of the paper.
    """
    flags: dict[str, Any] = {"family": "paper", "input_limit": 1, "test_code": "random"}
    flags |= {"shots": 10, "queries": 20, "dropout_rate": 0.3, "bin_weight": 1}
    flags |= {"steps": 15_000, "task_batch": 16, "test_inner_steps": 100}
    flags |= {"validate_every": 3_000, "validation_tasks": 600, "test_tasks": 600}
    setting = Setting(
        "15,000 steps at 10 shots, with an inner rate of 0.01, and 100 test steps.",
        "sinusoid",
        flags,
        _ladders(0.01, 0.3, 0.003) | {"inner_learning_rate": (0.01,)},
        seeds=3,
        # At faster outer rates, its learned inner rates diverge on validation tasks.
        flags_with={"meta_sgd": {"outer_learning_rate": 3e-5}},
        fitted_trials=for_narrow_sinusoids,
    )
    return {
        f"narrow_{shots}": _varied(
            setting, f"Sinusoids on [−1, 1], {shots}-shot.", test_shots=shots
        )
        for shots in (5, 10)
    }


def _on_assays(setting: Setting) -> Setting:
    """Adapts a setting to the paper's method for assays.

    §5.2 uses no bins on assays, and Appendix D.3 adds query mixup to every method.
    """
    title = f"{setting.title} The cures are dropout alone, and the paper's rows have query mixup."
    return setting._replace(title=title, stands_for={"bins": ()}, added=("query_mixup",))


def _on_classes(setting: Setting) -> Setting:
    """Adapts a setting to classification, where MetaMix comes with its channel shuffle."""
    return setting._replace(stands_for={"metamix": ("channel_shuffle", "metamix")})


def _in_full(experiment: str) -> Setting:
    """Returns an experiment's full setting, as its `_paper.cfg` flagfile has it."""
    name = f"{experiment}_paper.cfg"
    flags = {"flagfile": f"experiments/flagfiles/{name}"}
    title = f"The settings are those of {name}."
    return Setting(title, experiment, flags, _ladders(CUSTOMARY_RATES[experiment]), seeds=3)


def _deep(omniglot: Setting) -> Setting:
    """Returns an Omniglot setting with the deep network of Table 5."""
    return _varied(omniglot, "Omniglot, 20-way 1-shot, deep.", network="deep_28")


def _collapsing(omniglot: Setting, title: str, **flags: Any) -> Setting:
    """Returns the deep setting where MAML memorises most: few characters, the customary rate."""
    setting = omniglot._replace(
        title=f"{title} The pool has 100 characters, and the inner rate is the customary one.",
        flags={**omniglot.flags, "train_classes": 100, **flags},
        searches={**omniglot.searches, "inner_learning_rate": (CUSTOMARY_RATES["omniglot"],)},
        key_method_seeds=1,
    )
    return _deep(setting)


def _miniimagenet(fixed: Setting, protocol: Setting, longer: Setting) -> dict[str, Setting]:
    """Returns the settings with fixed labels, with shuffled ones, and with MetaMix's protocol."""
    title, ordinary = (
        "miniImageNet, 5-way {}-shot.",
        "miniImageNet, shuffled labels, 5-way {}-shot.",
    )
    shuffled, longer = (
        setting._replace(flags={**setting.flags, "labels": "shuffled"}, key_method_seeds=1)
        for setting in (fixed, longer)
    )
    fixed, protocol, longer = (
        setting._replace(flags={**setting.flags, "track": True})
        for setting in (fixed, protocol, longer)
    )
    return {
        **_by_shots(fixed, "miniimagenet", title, 1, 5),
        **_by_shots(shuffled, "ordinary", ordinary, 1, 5),
        "ordinary_long": _by_shots(longer, "long", ordinary, 1)["long_1"],
        **_by_shots(protocol, "protocol", title, 1),
    }


def _quick_miniimagenet(steps: int, **flags: Any) -> Setting:
    """Returns a setting with the inner loop that learned most in short runs."""
    flags |= {"steps": steps, "queries": 5, "shuffle_start": 300, "initializer": "zero_head"}
    flags |= {
        "inner_steps": 3,
        "test_inner_steps": 5,
        "step_weights": "last",
        "head_rate_factor": 5,
    }
    setting = Setting(
        f"{steps:,} steps. Training takes 3 inner steps and has a loss only after the last; the "
        "test takes 5. The head starts at 0. Its rate is 5 times the body's, which bins divide by "
        "5 unless they keep it.",
        "miniimagenet",
        flags,
        {"inner_learning_rate": (0.01,), "outer_learning_rate": (0.003,)},
        key_method_seeds=2,
        is_key_method=lambda method: method in (METHODS["maml"], METHODS["maml+cures"]),
    )
    return _on_classes(setting)


def _short_miniimagenet() -> dict[str, Setting]:
    """Returns the miniImageNet settings, with most runs cut to about half an hour of one core."""
    flags = {"steps": 2_000, "validate_every": 250, "validation_tasks": 100}
    protocol = _in_full("miniimagenet")
    protocol = protocol._replace(
        title="The first 2,000 of the 50,000 steps of miniimagenet_paper.cfg.",
        flags={**protocol.flags, **flags, "classifier_steps": 2_000},
        searches={"inner_learning_rate": (0.01,), "outer_learning_rate": (0.001,)},
        seeds=1,
    )
    longer = _quick_miniimagenet(12_000, validate_every=1_000)
    return _miniimagenet(_quick_miniimagenet(3_000), _on_classes(protocol), longer)


def _paper() -> dict[str, Setting]:
    """Returns the settings of the paper budget, which has the full runs on the paper's data."""
    # Appendix D.3 trains for 50 epochs, and for 60 with dropout.
    drug = _on_assays(_in_full("drug"))._replace(flags_with={"dropout": {"steps": 30_000}})
    # The trials' rates lie around 1.5, and this protocol's is 0.1.
    slower = functools.partial(slowed, 15)
    omniglot = _on_classes(_in_full("omniglot"))._replace(fitted_trials=slower)
    photos = _on_classes(_in_full("miniimagenet"))
    return {
        **_sinusoids(50_000),
        **_narrow_sinusoids(),
        **{
            f"drug_{group}": _varied(drug, f"pQSAR, group {group}.", group=group, steps=25_000)
            for group in (1, 2, 3, 4)
        },
        **_by_shots(_in_full("pose"), "pose", "Pose, {}-shot.", 10, 15),
        "omniglot_1": _varied(omniglot, "Omniglot, 20-way 1-shot."),
        "omniglot_5": _varied(
            omniglot, "Omniglot, 20-way 5-shot.", shots=5, queries=5, task_batch=6
        ),
        "omniglot_full": _varied(omniglot, "Omniglot, 20-way 1-shot.", track=True),
        "omniglot_shallow": _varied(omniglot, "Omniglot, 20-way 1-shot."),
        "omniglot_deep": _deep(omniglot),
        "omniglot_deep_few": _collapsing(omniglot, omniglot.title),
        **_miniimagenet(photos, photos, photos),
    }


def _on_the_whole_pool(small: Setting) -> dict[str, Setting]:
    """Returns the cpu budget's Omniglot settings that train on all 1,020 characters.

    They reuse the rates that were chosen on the small pool, in the twelve trials and in ProtoNet's
    own search. The cures' trials kept the paper's dropout and bins.
    """
    carried = small._replace(
        flags={"test_inner_steps": 10, "head_rate_factor": 10},
        flags_with={"bins": {"head_rate_factor": 50}},
        searches={"inner_learning_rate": (0.38,), "outer_learning_rate": (0.01,)},
        key_method_seeds=1,
    )
    heads = "Unless the rate is the customary one, the head's is 10 times it, or 50 with bins."
    long = carried._replace(
        title=f"15,000 steps on all 1,020 training characters, with 64 filters. {heads}",
        flags={**carried.flags, "steps": 15_000, "shots": 1, "queries": 1, "track": True},
    )
    short = carried._replace(
        title=f"4,000 steps on all 1,020 training characters, with 32 filters. {heads}",
        flags={**carried.flags, "steps": 4_000, "filters": 32, "test_tasks": 200},
    )
    # Nothing was tuned on the deep network, so it searches.
    deep = short._replace(searches=_ladders(0.38, ratio=2))
    return {
        "omniglot_full": _varied(long, "Omniglot, 20-way 1-shot, strided."),
        "omniglot_shallow": _varied(short, "Omniglot, 20-way 1-shot, strided."),
        "omniglot_deep": _deep(deep),
    }


def _cpu() -> dict[str, Setting]:
    """Returns the settings of the cpu budget, which has shorter runs and some stand-in data."""
    drug = _on_assays(Setting("1,000 steps.", "fsmol", {"steps": 1_000}, _ladders(0.01), seeds=3))
    pose = Setting(
        "600 steps, with 32 filters.",
        "coil100",
        {"steps": 600, "dropout_rate": 0.2, "bin_weight": 0.6},
        _ladders(0.05, outer=0.002),
    )
    small = {"train_classes": 100, "filters": 32, "test_inner_steps": 5, "test_tasks": 200}
    omniglot = _on_classes(
        Setting(
            "600 steps on 100 training characters, with 32 filters.",
            "omniglot",
            {"steps": 600, "validate_every": 100, **small},
            # A factor of 3 in the rate moves accuracy by more than most methods do.
            _ladders(1.5, 10, 0.005, ratio=2),
            key_method_seeds=3,
        )
    )
    return {
        **_sinusoids(10_000),
        **_narrow_sinusoids(),
        "drug_1": _varied(drug, "FS-Mol for pQSAR, 16-shot."),
        **_by_shots(pose, "pose", "COIL-100 for pose, {}-shot.", 10, 15),
        **_by_shots(omniglot, "omniglot", "Omniglot, 20-way {}-shot, strided.", 1, 5),
        **_on_the_whole_pool(omniglot),
        "omniglot_deep_few": _collapsing(
            omniglot, "2,000 steps, with 32 filters.", steps=2_000, test_inner_steps=10
        ),
        **_short_miniimagenet(),
    }


def _smoke(setting: Setting) -> Setting:
    """Cuts a setting down to a few steps, one seed, and a single value to search."""
    flags = {**setting.flags, **_FEW_STEPS}
    if setting.experiment in ("omniglot", "miniimagenet"):
        flags["classifier_steps"] = 4
    return setting._replace(
        title=f"{setting.title.split('. ')[0]}. 4 steps, which only show that it runs.",
        flags=flags,
        searches={name: (values[len(values) // 2],) for name, values in setting.searches.items()},
        fitted_trials=lambda trials: trials[:1],
        seeds=1,
        key_method_seeds=1,
    )


BUDGETS = {
    "smoke": {name: _smoke(setting) for name, setting in _cpu().items()},
    "cpu": _cpu(),
    "paper": _paper(),
}
