"""Decides which methods a fit tries. The data's faults call for cures, and validation for more."""

from collections.abc import Iterator

from metadeconf.auto.dataset.identifying import IDENTIFYING
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors import prototypes
from metadeconf.auto.predictors.methods import MAML, PAPER, Method
from metadeconf.auto.predictors.mixed_model import MOST_INPUTS
from metadeconf.auto.selection.cross_validation import CrossValidation

# Trees are grown for each class, so they get slow with many.
_MOST_BOOSTED_CLASSES = 10
# With this share of the labels' variance between tasks, what varies within one is easily missed.
_MOSTLY_LEVELS = 0.7


def references(dataset: Dataset) -> list[Method]:
    methods = [Method("mean"), Method("support"), *[Method("nearest")] * prototypes.suits(dataset)]
    if dataset.task_column:
        methods += [Method("trees"), Method("trees").plus(*_dropping(dataset), *_centring(dataset))]
        if dataset.schema.row_shape[0] <= MOST_INPUTS:
            methods += [Method("mixed"), Method("mixed").plus(*_dropping(dataset))]
    return list(dict.fromkeys(methods))


def meta_learners(validation: CrossValidation) -> Iterator[list[Method]]:
    """Rounds of methods, the most needed first. A round depends on how the earlier ones did."""
    dataset = validation.dataset
    if not dataset.task_column:
        first = [Method("metric")] * prototypes.suits(dataset) + [Method("protonet")]
        yield [*first, MAML, PAPER, Method("ridge"), Method("protonet").plus("mlti")]
        return
    drop, target = _dropping(dataset), dataset.tasks.targets[0]
    priors = [Method("prior").plus(*drop, "noise"), Method("prior").plus(*drop)]
    if not target.ways and dataset.identity.label_share >= _MOSTLY_LEVELS:
        priors.append(Method("prior").plus(*drop, "center", "label_scale"))
    # Centring is tried on the quickest backbone, and the others get it where it helped.
    quick = Method("protonet" if target.ways else "gp").plus(*drop)
    centred = [quick.plus(cure) for cure in _centring(dataset)]
    ordered = (
        [priors[0], Method("gp").plus(*drop), Method("mixed").plus(*drop)] if target.values else []
    )
    profiles = Method("profiles").plus(*drop, *["ordered"] * bool(target.values))
    yield [
        *[profiles] * bool(dataset.compounds),
        priors[0],
        MAML,
        PAPER,
        *priors[1:],
        quick,
        *centred,
        *(some.plus("ordered") for some in ordered),
    ]

    best = validation.best(lambda method: method in (quick, *centred))
    cures = best.method.cures if best else quick.cures
    later = [Method("maml" if target.ways else "mixture", cures)]
    if "center_inputs" in cures:
        later.append(priors[0].plus("center_inputs"))
    prior = validation.best(lambda method: method.base == "prior")
    if prior and (target.ways or 1) <= _MOST_BOOSTED_CLASSES:
        later += [Method(base, prior.method.cures) for base in ("stacked", "boosted")]
    yield later


def undated(method: Method, dataset: Dataset) -> Method:
    """Returns the method in a form that neither a task's dates nor the level of its labels can
    mislead."""
    numeric = not dataset.tasks.ways or "ordered" in method.cures
    return method.plus("undated", *["center"] * numeric)


def _dropping(dataset: Dataset) -> list[str]:
    return ["drop"] if dataset.identity.idle(dataset.schema) else []


def _centring(dataset: Dataset) -> list[str]:
    identity = dataset.identity
    called_for = {
        "center_inputs": identity.shifting(dataset.schema),
        "center": identity.label_share >= IDENTIFYING and not dataset.tasks.ways,
    }
    return [cure for cure, reason in called_for.items() if reason]
