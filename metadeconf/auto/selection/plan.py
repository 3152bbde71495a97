"""Decides which methods a fit tries, from the data and from the results of earlier rounds."""

import math
from collections.abc import Iterator, Sequence

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors import prototypes
from metadeconf.auto.predictors.methods import MAML, PAPER, REFERENCES, Method
from metadeconf.auto.predictors.mixed_model import MOST_INPUTS
from metadeconf.auto.selection.cross_validation import Candidate

# The thresholds here are rules of thumb.
# Trees are grown for each class, so they get too slow with more classes than this.
_MOST_BOOSTED_CLASSES = 10
# A prior whose best stage is among this many first ones has overfitted early.
_EARLY_STAGES = 3
# If the prior has less than this share of the best reference's error, the tasks share shapes that
# `mixture` may learn.
_SHARED = 0.65
# Centred inputs are tried if they bring the trees' error below this share of what it was.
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
    """Yields rounds of methods to try, the most needed first.

    The caller adds each round's results to `tried`, and the later rounds depend on them.
    """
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
        *(method.plus(*ordered) for method in (noisy, Method("mixed").plus(*cures)) if ordered),
    ]

    def best(*bases: str) -> Candidate | None:
        """Returns the best candidate so far with one of these bases, or None."""
        matching = [
            candidate
            for candidate in tried
            if candidate.method.base in bases and not candidate.method.is_for_new_tasks
        ]
        matching = [
            candidate
            for candidate in matching
            if candidate.method.is_reference or candidate.method.cures >= set(cures)
        ]
        return min(matching, key=lambda candidate: candidate.loss, default=None)

    if not (first := best("prior")):
        return
    # A prior that peaked early has overfitted, so a slower one is tried. Otherwise the input noise
    # may be holding it back.
    is_early, leader = first.stages <= _EARLY_STAGES, first.method
    later = [leader.plus("slow") if is_early else Method(leader.base, leader.cures - {"noise"})]
    centring = _centring(dataset) * _centring_helps(dataset, cures, tried)
    later += [leader.plus(*centring)]
    reference = best(*REFERENCES)
    is_continuous = (
        not (target.ways or bounded) and leader.likelihood and leader.likelihood.is_warped_normal
    )
    if is_continuous and reference and first.loss < _SHARED * reference.loss:
        later.append(Method("mixture").plus(*cures, *centring))
    yield later
    if (prior := best("prior")) and (target.ways or 1) <= _MOST_BOOSTED_CLASSES:
        yield [Method(base, prior.method.cures) for base in ("stacked", "boosted")]


def _centring_helps(dataset: Dataset, cures: Sequence[str], tried: Sequence[Candidate]) -> bool:
    """Tells whether centring the inputs clearly helped `trees`, which is quick to fit."""
    losses = {
        candidate.method.cures: candidate.loss
        for candidate in tried
        if candidate.method.base == "trees"
    }
    centred = losses.get(frozenset([*cures, *_centring(dataset)]), math.inf)
    return centred < _CENTRED * losses.get(frozenset(), math.inf)


def _centring(dataset: Dataset) -> list[str]:
    """Returns the cure "center_inputs" if some informative input's level differs between tasks."""
    return ["center_inputs"] * bool(dataset.identity.shifting(dataset.schema))
