"""Decides which methods a fit tries. The data's faults call for cures, and validation for more."""

from collections.abc import Iterator, Sequence

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors import prototypes
from metadeconf.auto.predictors.methods import MAML, PAPER, Method
from metadeconf.auto.predictors.mixed_model import MOST_INPUTS
from metadeconf.auto.selection.cross_validation import Candidate

# Trees are grown for each class, so they get slow with many.
_MOST_BOOSTED_CLASSES = 10
# With no more tasks, a network may overfit before the prior's kernel has been fitted.
_FEW_TASKS = 400


def lead(dataset: Dataset) -> Method:
    """Returns the method that is tried first."""
    if not dataset.task_column:
        return Method("metric" if prototypes.suits(dataset) else "protonet")
    return Method("prior").plus("noise", *["shrink"] * bool(dataset.identity.idle(dataset.schema)))


def references(dataset: Dataset, cures: Sequence[str]) -> list[Method]:
    """Returns the methods without meta-learning. `cures` are those for the idle inputs."""
    methods = [Method("mean"), Method("support"), *[Method("nearest")] * prototypes.suits(dataset)]
    if dataset.task_column:
        methods += [Method("trees"), Method("trees").plus(*cures, *_centring(dataset))]
        if not dataset.tasks.ways and len(dataset.tasks.targets) == 1:
            methods.append(Method("pooled").plus(*cures))
        if dataset.schema.row_shape[0] <= MOST_INPUTS:
            methods += [Method("mixed"), Method("mixed").plus(*cures)]
    return list(dict.fromkeys(methods))


def meta_learners(
    dataset: Dataset, cures: Sequence[str], tried: Sequence[Candidate]
) -> Iterator[list[Method]]:
    """Yields rounds of methods, the most needed first. A round looks at those `tried` by then."""
    if not dataset.task_column:
        yield [
            lead(dataset),
            Method("protonet"),
            MAML,
            PAPER,
            Method("ridge"),
            Method("protonet").plus("mlti"),
        ]
        return
    # Only the priors have a model of bounds, so no other method could enter the blend.
    bounded = dataset.tasks.answers.sides is not None
    target, plain = dataset.tasks.targets[0], Method("prior").plus(*cures)
    # Centring is tried on the quickest backbone, and the others get it where it helped.
    quick = Method("protonet" if target.ways else "gp").plus(*cures)
    ordered = [plain.plus("noise"), Method("gp").plus(*cures), Method("mixed").plus(*cures)]
    profiles = Method("profiles").plus(*cures, *["ordered"] * bool(target.values))
    yield [
        *[profiles] * (bool(dataset.compounds) and not bounded),
        plain.plus("noise"),
        MAML,
        PAPER,
        plain,
        *[plain.plus("noise", "slow")] * (len(dataset.tasks.names) <= _FEW_TASKS),
        plain.plus("noise", "cold"),
        *[quick, quick.plus(*_centring(dataset))] * (not bounded),
        *(method.plus("ordered") for method in ordered if target.values),
    ]

    def best(base: str) -> Method | None:
        own = [one for one in tried if one.method.base == base and one.method.cures >= set(cures)]
        own = [one for one in own if not one.method.is_for_new_tasks]
        return min(own, key=lambda candidate: candidate.loss).method if own else None

    later = [Method("maml" if target.ways else "mixture", (best(quick.base) or quick).cures)]
    if bounded:
        later = []
    elif "center_inputs" in later[0].cures:
        later.append(plain.plus("noise", "center_inputs"))
    if (prior := best("prior")) and (target.ways or 1) <= _MOST_BOOSTED_CLASSES:
        later += [Method(base, prior.cures) for base in ("stacked", "boosted")]
    yield later


def _centring(dataset: Dataset) -> list[str]:
    return ["center_inputs"] * bool(dataset.identity.shifting(dataset.schema))
