"""Decides which methods a fit tries. The data's faults call for cures, and validation for more."""

import math
from collections.abc import Iterator, Sequence

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors import prototypes
from metadeconf.auto.predictors.methods import MAML, PAPER, REFERENCES, Method
from metadeconf.auto.predictors.mixed_model import MOST_INPUTS
from metadeconf.auto.selection.cross_validation import Candidate

# Trees are grown for each class, so they get slow with many.
_MOST_BOOSTED_CLASSES = 10
_EARLY_STAGES = 3
# With this share of the best reference's error, the tasks share shapes that `mixture` may learn.
_SHARED = 0.65
# Centred inputs are tried if they leave the trees this share of their error.
_CENTRED = 0.95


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
    noisy, profiles = plain.plus("noise"), Method("profiles").plus(*cures)
    ordered = ["ordered"] * bool(target.values)
    yield [
        *[profiles.plus(*ordered)] * (bool(dataset.compounds) and not bounded),
        noisy,
        MAML,
        PAPER,
        noisy.plus("cold"),
        *(own.plus(*ordered) for own in (noisy, Method("mixed").plus(*cures)) if ordered),
    ]

    def best(*bases: str) -> Candidate | None:
        own = [one for one in tried if one.method.base in bases and not one.method.is_for_new_tasks]
        own = [one for one in own if one.method.is_reference or one.method.cures >= set(cures)]
        return min(own, key=lambda candidate: candidate.loss, default=None)

    if not (first := best("prior")):
        return
    # A network that was soon at its best has overfitted, and otherwise the noise may hold it back.
    is_early, own = first.stages <= _EARLY_STAGES, first.method
    later = [own.plus("slow") if is_early else Method(own.base, own.cures - {"noise"})]
    centring = _centring(dataset) * _centring_helps(dataset, cures, tried)
    later += [own.plus(*centring)]
    reference = best(*REFERENCES)
    is_continuous = (
        not (target.ways or bounded) and own.likelihood and own.likelihood.is_warped_normal
    )
    if is_continuous and reference and first.loss < _SHARED * reference.loss:
        later.append(Method("mixture").plus(*cures, *centring))
    yield later
    if (prior := best("prior")) and (target.ways or 1) <= _MOST_BOOSTED_CLASSES:
        yield [Method(base, prior.method.cures) for base in ("stacked", "boosted")]


def _centring_helps(dataset: Dataset, cures: Sequence[str], tried: Sequence[Candidate]) -> bool:
    """Asks the trees, which are quick."""
    losses = {own.method.cures: own.loss for own in tried if own.method.base == "trees"}
    centred = losses.get(frozenset([*cures, *_centring(dataset)]), math.inf)
    return centred < _CENTRED * losses.get(frozenset(), math.inf)


def _centring(dataset: Dataset) -> list[str]:
    return ["center_inputs"] * bool(dataset.identity.shifting(dataset.schema))
