"""The methods that `fit` can try, and how each is trained.

A method's name is a base, which is the kind of model, and any cures, which modify it. They are
joined by +, as in "prior+noise+shrink".
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors import (
    boosting,
    mixed_model,
    pooled,
    profiles,
    prototypes,
    references,
)
from metadeconf.auto.predictors.base import Stage
from metadeconf.auto.predictors.cures import PREPARATIONS, inputs_for, shrunken_columns
from metadeconf.auto.predictors.learners import learner_of
from metadeconf.auto.predictors.network_training import architecture_for, train_network
from metadeconf.auto.predictors.preparation import Inputs, Preparation
from metadeconf.auto.predictors.recipes import BACKBONES, REGULARIZERS, SLOW, Recipe
from metadeconf.auto.predictors.training_set import TrainingSet
from metadeconf.base.errors import require, require_choice
from metadeconf.gp.likelihoods import Likelihood, Normal
from metadeconf.gp.likelihoods.several import parts_of

_NETWORK_CURES = (*REGULARIZERS, SLOW)
CURES = (*_NETWORK_CURES, *PREPARATIONS)
# What the name "paper" stands for: the method of Jiang et al., ICML 2022.
_PAPER = "maml+dropout+bins"
# These cures shift, scale or mix the labels, which a prior can follow only if they are normal.
_LABEL_CURES = frozenset({"center", "label_scale", "mlti"})

# A test of the dataset and its number of classes, and the error's text if the test fails.
Requirement = tuple[Callable[[Dataset, int | None], object], str]
_TASKS: Requirement = (
    lambda data, _: data.task_column,
    "cannot name classes that training never saw",
)
_FEW_INPUTS: Requirement = (
    lambda data, _: data.schema.row_shape[0] <= mixed_model.MOST_INPUTS,
    f"takes at most {mixed_model.MOST_INPUTS} inputs",
)
_CLASS_POOL: Requirement = (
    lambda data, _: prototypes.suits(data),
    f"is for classes without --task, of at most {prototypes.MOST_INPUTS:,} inputs, and takes "
    "images only through an encoder",
)
_ONE_NUMBER: Requirement = (
    lambda data, ways: not ways and len(data.tasks.targets) == 1,
    "needs one target of numbers",
)
_MOLECULES: Requirement = (
    lambda data, ways: data.compounds and (ways or 0) <= 2,
    "needs --task, --smiles, and one target of numbers, two classes or, with +ordered, ratings",
)


@dataclasses.dataclass(frozen=True)
class Family:
    """Describes one base, such as "prior" or "trees": how it is trained, and what it can do.

    Attributes:
        train: Yields the stages of training that follow those that are already done.
        requirements: What the data must satisfy.
        recipe: How its network is built, if it has one.
        builds_on: The base that must be fitted first.
        is_random: Whether several fits on the same tasks differ, and so are worth averaging.
        fills_classes: Whether it can predict a class that the support set lacks.
        reads_compounds: Whether it looks each molecule up, in place of reading its fingerprint.
        reads_support: Whether it adapts to the support set at all.
    """

    train: Callable[[TrainingSet, Sequence[Stage]], Iterator[Stage]]
    requirements: Sequence[Requirement] = ()
    recipe: Recipe | None = None
    builds_on: str | None = None
    is_random: bool = False
    fills_classes: bool = True
    reads_compounds: bool = False
    reads_support: bool = True


def _reference(fit: Callable[[TrainingSet], Stage]) -> Callable[..., Iterator[Stage]]:
    """Makes a `Family.train` of a function that fits a reference in one go."""
    return functools.partial(references.train_reference, fit)


REFERENCES = {
    "mean": Family(_reference(references.fit_mean), fills_classes=False),
    "support": Family(_reference(references.fit_support), fills_classes=False),
    "mixed": Family(_reference(mixed_model.fit_mixed_model), [_TASKS, _FEW_INPUTS]),
    "trees": Family(_reference(references.fit_trees), [_TASKS], is_random=True),
    "pooled": Family(pooled.train_pooled, [_ONE_NUMBER], is_random=True, reads_support=False),
    "nearest": Family(prototypes.train_nearest, [_CLASS_POOL], fills_classes=False),
}
LEARNERS = {
    name: Family(
        functools.partial(train_network, recipe),
        recipe=recipe,
        is_random=True,
        fills_classes=recipe.fills_classes,
    )
    for name, recipe in BACKBONES.items()
} | {
    "boosted": Family(boosting.train_boosted, [_TASKS], BACKBONES["prior"], "prior", True),
    "stacked": Family(boosting.train_stacked, [_TASKS], BACKBONES["prior"], "prior", True),
    "profiles": Family(profiles.train_profiled, [_MOLECULES], reads_compounds=True),
    "metric": Family(prototypes.train_metric, [_CLASS_POOL], fills_classes=False),
}


@dataclasses.dataclass(frozen=True)
class Method:
    """Identifies one method that can be fitted. `str` gives its name.

    Attributes:
        base: The kind of model, which is a key of `LEARNERS` or `REFERENCES`.
        cures: The words from `CURES` that modify it.
        likelihood: The likelihood of numeric labels, or None if it predicts classes as such.
    """

    base: str
    cures: frozenset[str] = frozenset()
    likelihood: Likelihood | None = None

    @classmethod
    def named(cls, name: str) -> "Method":
        """Parses a user's name for a method. Cures alone are added to MAML."""
        words = [word.strip() for word in str(name).lower().replace("paper", _PAPER).split("+")]
        for word in words:
            require_choice("method", word, ("paper", *LEARNERS, *REFERENCES, *CURES))
        bases = [word for word in words if word not in CURES] or ["maml"]
        require(len(bases) == 1, f"{name!r} joins {' and '.join(bases)}; keep one of them.")
        method = cls(bases[0], frozenset(words) - {bases[0]})
        require(
            method.family.recipe or not method.regularizers,
            f"{method.base} trains no network, so it takes only {', '.join(PREPARATIONS)}.",
        )
        return method

    @property
    def family(self) -> Family:
        return (LEARNERS | REFERENCES)[self.base]

    @property
    def is_reference(self) -> bool:
        return self.base in REFERENCES

    @property
    def is_prior(self) -> bool:
        """Tells whether it is or builds on a task prior, and so models the labels as they are."""
        return bool(self.family.recipe and self.family.recipe.is_prior)

    @property
    def is_for_new_tasks(self) -> bool:
        """Tells whether it is meant only for tasks that have no support rows yet."""
        return "cold" in self.cures or not self.family.reads_support

    @property
    def needs_normal_labels(self) -> bool:
        return self.is_prior and bool(self.cures & _LABEL_CURES)

    @property
    def gives_intervals(self) -> bool:
        """Tells whether its variance depends on the row and the support set."""
        return bool(self.family.recipe and self.family.recipe.gives_intervals)

    @property
    def foundation(self) -> "Method | None":
        """The method that must be fitted before this one, if any. It has the same cures."""
        base = self.family.builds_on
        return None if base is None else dataclasses.replace(self, base=base)

    @property
    def regularizers(self) -> list[str]:
        """The cures that act on the network's training."""
        return [cure for cure in _NETWORK_CURES if cure in self.cures]

    def plus(self, *cures: str) -> "Method":
        """Returns a copy with these cures added."""
        return dataclasses.replace(self, cures=self.cures | set(cures))

    def under(self, likelihood: Likelihood | None) -> "Method":
        """Returns a copy with this likelihood."""
        return dataclasses.replace(self, likelihood=likelihood)

    def training_set(self, dataset: Dataset, among: np.ndarray, seed: int) -> TrainingSet:
        """Returns what this method trains on, for the tasks that `among` marks."""
        schema, (target, *others) = dataset.schema, dataset.tasks.targets
        inputs = (
            None if schema.image_size else inputs_for(self.cures, dataset, among, self.likelihood)
        )
        if inputs and self.family.reads_compounds:
            inputs = _by_molecule(inputs, dataset)
        if inputs and not self.family.reads_support:
            inputs = dataclasses.replace(inputs, factors=inputs.factors * (1 - inputs.relative))
        preparation = Preparation(
            inputs,
            centred=np.array("center" in self.cures, np.float32),
            ratings=np.array(target.values) if "ordered" in self.cures else None,
            likelihood=self.likelihood,
            ways=None if self.likelihood else target.ways,
            targets=1 + len(others),
            for_prior=self.is_prior,
            bounded=dataset.tasks.answers.sides is not None,
        )
        shrunken = None if schema.image_size else shrunken_columns(self.cures, dataset)
        options = {"shrunken": shrunken, "cold": "cold" in self.cures}
        return TrainingSet(dataset, among, preparation, seed, self.regularizers, **options)  # type: ignore[arg-type]

    def check(self, dataset: Dataset) -> None:
        """Raises an error if the method does not suit the data."""
        target, likelihood = dataset.tasks.targets[0], self.likelihood
        require(
            target.values or "ordered" not in self.cures,
            "ordered is for a target of 3 to 10 whole numbers, when no --objective is given.",
        )
        require(
            likelihood or "center" not in self.cures,
            "center is for numbers, and the target holds classes.",
        )
        require(
            "cold" not in self.cures or (self.is_prior and dataset.task_column),
            "cold is for the task prior, with --task.",
        )
        if likelihood and self.needs_normal_labels:
            require(
                all(isinstance(part, Normal) for part in parts_of(likelihood)),
                f"{self} moves its labels, so they must be normal; leave out --likelihood.",
            )
        require(
            self.is_prior or dataset.tasks.answers.sides is None,
            f"{self} has no model of labels that are bounds; leave out --method, or choose prior.",
        )
        for holds, refusal in self.family.requirements:
            ways = None if likelihood else target.ways
            require(holds(dataset, ways), f"{self.base} {refusal}; choose another.")
        if self.family.recipe:
            training = self.training_set(dataset, dataset.tasks.in_split("validation"), 0)
            learner_of(architecture_for(self.family.recipe, training))

    def __str__(self) -> str:
        words = [self.base, *(cure for cure in CURES if cure in self.cures)]
        return "+".join(words).replace(_PAPER, "paper")


MAML, PAPER = Method("maml"), Method.named("paper")


def _by_molecule(inputs: Inputs, dataset: Dataset) -> Inputs:
    """Returns `inputs` without the fingerprint, and with the row's number in `Compounds` last."""
    plain = inputs.kept < inputs.first_code - dataset.schema.bits
    last = {
        "kept": inputs.first_code + len(inputs.effects),
        "factors": 1,
        "centred": 0,
        "relative": 0,
    }
    arrays = {name: getattr(inputs, name)[plain] for name in last}
    changes: dict[str, Any] = {
        name: np.append(array, array.dtype.type(last[name])) for name, array in arrays.items()
    }
    return dataclasses.replace(inputs, **changes)
