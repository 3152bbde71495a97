"""The settings of each budget: smoke, cpu and paper."""

from typing import Any

from experiments.reproduction.cells import Setting
from experiments.reproduction.methods import PRIMARY_FLAGS

_FEW_STEPS = {"steps": 4, "validate_every": 4, "validation_tasks": 4, "test_tasks": 8}


def _searches(inner: float, context: float, outer: float) -> dict[str, tuple[float, ...]]:
    """Every method tries three values of one rate: a third of these, these, and three times."""
    middles = {"inner_learning_rate": inner, "context_rate": context, "outer_learning_rate": outer}
    return {
        name: tuple(float(f"{middle * factor:.2g}") for factor in (1 / 3, 1, 3))
        for name, middle in middles.items()
    }


def _varied(setting: Setting, title: str, **flags: Any) -> Setting:
    """`title` goes before the setting's own."""
    merged = {**PRIMARY_FLAGS, **setting.flags, **flags}
    return setting._replace(title=f"{title} {setting.title}", flags=merged)


def _by_shots(setting: Setting, key: str, title: str, *counts: int) -> dict[str, Setting]:
    """With as many queries as shots, unless the setting gives their number."""
    return {
        f"{key}_{count}": _varied(
            setting, title.format(count), shots=count, queries=setting.flags.get("queries", count)
        )
        for count in counts
    }


_SINUSOID = Setting(
    "",
    "sinusoid",
    {"family": "paper", "test_code": "random", "queries": 20, "dropout_rate": 0.3, "bin_weight": 1},
    _searches(0.03, 0.3, 0.003),
    seeds=3,
)
_DRUG = Setting("", "drug", {}, {}, stands_for={"bins": ()}, added=("query_mixup",))
_IMAGES = Setting("", "omniglot", {}, {}, stands_for={"metamix": ("channel_shuffle", "metamix")})


def _sized(setting: Setting, title: str, searches: Any = None, **flags: Any) -> Setting:
    return setting._replace(
        title=title, flags={**setting.flags, **flags}, searches=searches or setting.searches
    )


def _full(setting: Setting, experiment: str, *rates: float) -> Setting:
    flagfile = f"experiments/flagfiles/{experiment}_paper.cfg"
    title = f"The settings are those of {experiment}_paper.cfg."
    sized = _sized(setting, title, _searches(*rates, 0.001), flagfile=flagfile)
    return sized._replace(experiment=experiment)


def _paper() -> dict[str, Setting]:
    sinusoid = _sized(_SINUSOID, "50,000 steps.", steps=50_000)
    # Appendix D.3 trains for 50 epochs, and for 60 with dropout.
    drug = _full(_DRUG, "drug", 0.01, 1)._replace(flags_with={"dropout": {"steps": 30_000}})
    pose = _full(Setting("", "pose", {}, {}), "pose", 0.01, 1)
    omniglot, photos = _full(_IMAGES, "omniglot", 0.1, 1), _full(_IMAGES, "miniimagenet", 0.01, 1)
    ordinary = _sized(photos, photos.title, labels="shuffled")
    return {
        **_by_shots(sinusoid, "sinusoid", "Sinusoids, {}-shot.", 5, 10),
        **{
            f"drug_{group}": _varied(drug, f"pQSAR, group {group}.", group=group, steps=25_000)
            for group in (1, 2, 3, 4)
        },
        **_by_shots(pose, "pose", "Pose, {}-shot.", 10, 15),
        "omniglot_1": _varied(omniglot, "Omniglot, 20-way 1-shot."),
        "omniglot_5": _varied(
            omniglot, "Omniglot, 20-way 5-shot.", shots=5, queries=5, task_batch=6
        ),
        "omniglot_deep": _varied(omniglot, "Omniglot, 20-way 1-shot, deep.", network="deep"),
        **_by_shots(photos, "miniimagenet", "miniImageNet, 5-way {}-shot.", 1, 5),
        **_by_shots(ordinary, "ordinary", "miniImageNet, shuffled labels, 5-way {}-shot.", 1, 5),
    }


def _cpu() -> dict[str, Setting]:
    sinusoid = _sized(_SINUSOID, "10,000 steps.", steps=10_000, validate_every=1_000)
    drug = _sized(_DRUG, "1,000 steps.", _searches(0.01, 1, 0.001), steps=1_000)
    drug = drug._replace(experiment="fsmol", seeds=3)
    pose = Setting(
        "600 steps, with 32 filters.",
        "coil100",
        {"steps": 600, "dropout_rate": 0.2, "bin_weight": 0.6},
        _searches(0.05, 1, 0.002),
    )
    omniglot = _sized(
        _IMAGES,
        "1,000 steps on 100 training characters, with 32 filters.",
        _searches(0.5, 10, 0.005),
        steps=1_000,
        train_classes=100,
        filters=32,
        test_inner_steps=5,
        test_tasks=200,
    )._replace(repeated_seeds=3)
    photos = _sized(_IMAGES, "1,000 steps.", _searches(0.1, 1, 0.002), steps=1_000, queries=3)
    photos = photos._replace(experiment="cifar_fs")
    ordinary = _sized(photos, photos.title, labels="shuffled")._replace(repeated_seeds=3)
    stand_in = "CIFAR-FS for miniImageNet"
    return {
        **_by_shots(sinusoid, "sinusoid", "Sinusoids, {}-shot.", 5, 10),
        "drug_1": _varied(drug, "FS-Mol for pQSAR, 16-shot."),
        **_by_shots(pose, "pose", "COIL-100 for pose, {}-shot.", 10, 15),
        **_by_shots(omniglot, "omniglot", "Omniglot, 20-way {}-shot, strided.", 1, 5),
        "omniglot_deep": _varied(
            omniglot, "Omniglot, 20-way 1-shot, deep.", network="deep"
        )._replace(repeated_seeds=1),
        **_by_shots(photos, "miniimagenet", stand_in + ", 5-way {}-shot.", 1, 5),
        **_by_shots(ordinary, "ordinary", stand_in + ", shuffled labels, 5-way {}-shot.", 1, 5),
    }


def _smoke(setting: Setting) -> Setting:
    flags = {**setting.flags, **_FEW_STEPS}
    if setting.experiment in ("omniglot", "cifar_fs"):
        flags["classifier_steps"] = 4
    return setting._replace(
        title=f"{setting.title.split('. ')[0]}. 4 steps, which only show that it runs.",
        flags=flags,
        searches={name: values[:1] for name, values in setting.searches.items()},
        seeds=1,
        repeated_seeds=1,
    )


BUDGETS = {
    "smoke": {name: _smoke(setting) for name, setting in _cpu().items()},
    "cpu": _cpu(),
    "paper": _paper(),
}
