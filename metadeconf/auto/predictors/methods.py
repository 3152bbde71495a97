"""A method's name: a base and any cures, joined by +. It knows how such a method is trained."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors import boosting, mixed_model, profiles, prototypes, references
from metadeconf.auto.predictors.base import Predictor, Stage
from metadeconf.auto.predictors.members import Separate
from metadeconf.auto.predictors.networks import train_network
from metadeconf.auto.predictors.preparation import PREPARATIONS, Preparation
from metadeconf.auto.predictors.recipes import BACKBONES, REGULARIZERS, Recipe
from metadeconf.auto.predictors.training_set import TrainingSet
from metadeconf.base.errors import require, require_choice

CURES = (*REGULARIZERS, *PREPARATIONS)
_PAPER = "maml+dropout+bins"


class Job(NamedTuple):
    """All that one fit of a method is given. `foundation` is the predictor that it builds on."""

    training: TrainingSet
    regularizers: Sequence[str]
    steps: int
    foundation: Predictor | None = None


class Base(abc.ABC):
    """Describes the first word of a method's name.

    Attributes:
        recipe: That of its network, or None for a reference.
        builds_on: The base that must be fitted first.
        is_random: Whether several fits on the same tasks are worth averaging.
        fills_classes: Whether it can predict a class that the support set lacks.
    """

    recipe: Recipe | None = None
    builds_on: str | None = None
    is_random: bool = True
    fills_classes: bool = True

    def prepared(self, preparation: Preparation, dataset: Dataset) -> Preparation:
        """Adjusts the preparation that the method's cures ask for."""
        return preparation

    @abc.abstractmethod
    def check(self, name: str, job: Job) -> None:
        """Raises an error if the method does not suit the data."""

    @abc.abstractmethod
    def train(self, job: Job, done: Sequence[Stage]) -> Iterator[Stage]:
        """Yields the stages that follow those that are `done`."""


class _MetaLearner(Base):
    recipe: Recipe

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.fills_classes = recipe, recipe.fills_classes

    def check(self, name: str, job: Job) -> None:
        self._architecture(job).learner()

    def train(self, job: Job, done: Sequence[Stage]) -> Iterator[Stage]:
        return train_network(self._architecture(job), self.recipe, job.training, done)

    def _architecture(self, job: Job) -> Any:
        dataset, preparation = job.training.dataset, job.training.preparation
        return self.recipe.architecture(job.regularizers, dataset, preparation, job.steps)


class _WithTrees(_MetaLearner):
    builds_on = "prior"

    def __init__(self, grow: Callable[..., Iterator[Stage]]) -> None:
        super().__init__(BACKBONES[self.builds_on])
        self._grow = grow

    def check(self, name: str, job: Job) -> None:
        _require_tasks(name, job)
        super().check(name, job)

    def train(self, job: Job, done: Sequence[Stage]) -> Iterator[Stage]:
        return self._grow(job.foundation, job.training, done)


class _Profiles(Base):
    is_random = False

    def prepared(self, preparation: Preparation, dataset: Dataset) -> Preparation:
        return preparation.by_molecule(dataset.schema) if dataset.compounds else preparation

    def check(self, name: str, job: Job) -> None:
        require(
            job.training.dataset.compounds and (job.training.preparation.ways or 0) <= 2,
            f"{name} needs --task, --smiles, and one target of numbers, two classes or, with "
            "+ordered, ratings; choose another.",
        )

    def train(self, job: Job, done: Sequence[Stage]) -> Iterator[Stage]:
        if not done:
            yield profiles.fit_profiled(job.training)


@dataclasses.dataclass
class _ClassMeans(Base):
    stages: Callable[[TrainingSet, Sequence[Stage]], Iterator[Stage]]
    is_random: bool = False
    fills_classes: bool = False

    def check(self, name: str, job: Job) -> None:
        require(
            prototypes.suits(job.training.dataset),
            f"{name} is for classes without --task, of at most {prototypes.MOST_INPUTS:,} inputs, "
            "and takes images only through an encoder; choose another.",
        )

    def train(self, job: Job, done: Sequence[Stage]) -> Iterator[Stage]:
        return self.stages(job.training, done)


@dataclasses.dataclass
class _Reference(Base):
    fit: Callable[[TrainingSet], Stage]
    is_random: bool = False
    fills_classes: bool = False
    needs_tasks: bool = False
    most_inputs: float = np.inf

    def check(self, name: str, job: Job) -> None:
        if self.needs_tasks:
            _require_tasks(name, job)
        require(
            job.training.dataset.schema.row_shape[0] <= self.most_inputs,
            f"{name} takes at most {self.most_inputs} inputs; choose another.",
        )

    def train(self, job: Job, done: Sequence[Stage]) -> Iterator[Stage]:
        if done:
            return
        each = map(job.training.of_target, job.training.preparation.targets)
        fits = [(self.fit if some.among.any() else references.fit_mean)(some) for some in each]
        whole = Separate([some.predictor for some in fits]) if len(fits) > 1 else fits[0].predictor
        yield Stage(whole, cut_short=any(some.cut_short for some in fits))


def _require_tasks(name: str, job: Job) -> None:
    require(
        job.training.dataset.task_column,
        f"{name} cannot name classes that training never saw; choose another.",
    )


REFERENCES: dict[str, Base] = {
    "mean": _Reference(references.fit_mean),
    "support": _Reference(references.fit_support),
    "mixed": _Reference(
        lambda training: Stage(mixed_model.fit_mixed_model(training)),
        fills_classes=True,
        needs_tasks=True,
        most_inputs=mixed_model.MOST_INPUTS,
    ),
    "trees": _Reference(references.fit_trees, is_random=True, fills_classes=True, needs_tasks=True),
    "nearest": _ClassMeans(prototypes.train_nearest),
}
LEARNERS: dict[str, Base] = {name: _MetaLearner(recipe) for name, recipe in BACKBONES.items()} | {
    "boosted": _WithTrees(boosting.train_boosted),
    "stacked": _WithTrees(boosting.train_stacked),
    "profiles": _Profiles(),
    "metric": _ClassMeans(prototypes.train_metric),
}


class Method(NamedTuple):
    base: str
    cures: frozenset[str] = frozenset()

    @classmethod
    def named(cls, name: str) -> "Method":
        """Cures alone are added to MAML."""
        words = [word.strip() for word in str(name).lower().replace("paper", _PAPER).split("+")]
        for word in words:
            require_choice("method", word, ("paper", *LEARNERS, *REFERENCES, *CURES))
        bases = [word for word in words if word not in CURES] or ["maml"]
        require(len(bases) == 1, f"{name!r} joins {' and '.join(bases)}; keep one of them.")
        method = cls(bases[0], frozenset(words) - {bases[0]})
        require(
            method.kind.recipe or not method.regularizers,
            f"{method.base} trains no network, so it takes only {', '.join(PREPARATIONS)}.",
        )
        return method

    @property
    def kind(self) -> Base:
        return (LEARNERS | REFERENCES)[self.base]

    @property
    def is_reference(self) -> bool:
        return self.base in REFERENCES

    @property
    def gives_intervals(self) -> bool:
        return bool(self.kind.recipe and self.kind.recipe.gives_intervals)

    @property
    def foundation(self) -> "Method | None":
        return None if self.kind.builds_on is None else self._replace(base=self.kind.builds_on)

    @property
    def regularizers(self) -> list[str]:
        return [cure for cure in REGULARIZERS if cure in self.cures]

    def plus(self, *cures: str) -> "Method":
        return Method(self.base, self.cures | set(cures))

    def preparation(self, dataset: Dataset, among: np.ndarray) -> Preparation:
        takes_mean = bool(self.kind.recipe and self.kind.recipe.takes_mean)
        return self.kind.prepared(Preparation.of(self.cures, dataset, among, takes_mean), dataset)

    def check(self, dataset: Dataset) -> None:
        """Raises an error if the method does not suit the data."""
        among = dataset.tasks.in_split("validation")
        training = TrainingSet(dataset, among, self.preparation(dataset, among), seed=0)
        self.kind.check(self.base, Job(training, self.regularizers, steps=1))

    def __str__(self) -> str:
        words = [self.base, *(cure for cure in CURES if cure in self.cures)]
        return "+".join(words).replace(_PAPER, "paper")


MAML, PAPER = Method("maml"), Method.named("paper")
