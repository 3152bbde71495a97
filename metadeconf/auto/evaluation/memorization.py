"""Audits a fit for memorisation, with the models of its cross-validation folds.

This is the paired audit of `audit_training`: the same tasks are scored by models that were trained
on them and by one that was not.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from metadeconf.audit.estimate import Estimate
from metadeconf.audit.evidence import Evidence, HeldOutModels, is_material
from metadeconf.audit.measuring import Fold, TrainedOn, Trial
from metadeconf.audit.report import Report, report_of, with_words
from metadeconf.audit.shortcuts import LEAST_SHARE
from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.predictors.base import Predictor, dense_labels
from metadeconf.auto.predictors.ensembles import members_at
from metadeconf.auto.selection import scoring
from metadeconf.auto.selection.cross_validation import Candidate
from metadeconf.auto.selection.search import Choice, Search
from metadeconf.gp.likelihoods import Likelihood

# A fold is audited on one episode for each task, within these limits on the number of episodes.
_LEAST_EPISODES, _MOST_EPISODES = 64, 256
# A blend's methods already have cures, so its shortcut columns are sought only if recognising tasks
# has at least this effect. The threshold is a judgement.
_LEAST_RECOGNITION = 0.1


class Auditor:
    """Audits the methods that the model search has trained in cross-validation."""

    def __init__(self, search: Search) -> None:
        dataset, models = search.dataset, search.effort.folds
        self._search, self._dataset, self._run = search, dataset, search.validation.workers.map
        self._columns = _identifying_columns(dataset)
        sets = dataset.fold_scoring_sets[: models if models > 1 else None]
        self._held_out_by = [fold if fold < models else None for fold in range(len(sets))]
        if models == 1:  # No task is scored both ways, so more held-out ones are wanted.
            sets, self._held_out_by = [*sets, dataset.scoring_sets["test"]], [*self._held_out_by, 0]
        self._sets = [
            scoring_set.first(np.clip(scoring_set.tasks, _LEAST_EPISODES, _MOST_EPISODES))
            for scoring_set in sets
        ]

    def report(self, choice: Choice, cures: Mapping[str, Choice]) -> Report:
        """Audits a `choice`, and compares it with the `cures`, which may memorise less."""
        evidence, heaviest, tasks = self._evidence(choice), choice.parts[0], self._dataset.tasks
        is_blend = len(choice.shares) > 1
        if not is_blend:
            evidence = self._with_shortcuts(evidence, heaviest)
        elif evidence.has_lead and is_material(evidence.recognition, _LEAST_RECOGNITION):
            # Training all of a blend again would take half as long as the whole fit.
            of_heaviest = self._with_shortcuts(self._evidence(Choice.of(heaviest)), heaviest)
            evidence = dataclasses.replace(
                evidence, shortcuts=of_heaviest.shortcuts, cost=of_heaviest.cost
            )
        cure_models = {
            name: functools.partial(self._held_out_models, cure, self._dataset)
            for name, cure in cures.items()
        }
        report = report_of(
            evidence.with_cures(cure_models, self._run),
            scoring.metric_name(tasks.targets),
            len(np.unique(tasks.units)),
            len(tasks.names) / tasks.in_split("train").sum(),
            tasks.scored_unit,
        )
        if is_blend and report.shortcuts:
            report = with_words(
                report, f"The columns were tried on its heaviest part, {heaviest.method}."
            )
        unaided = _unaided_in_words(evidence.measured.scores[1][..., 1])
        return with_words(report, unaided * bool(self._dataset.task_column))

    def _with_shortcuts(self, evidence: Evidence, candidate: Candidate) -> Evidence:
        """Adds the columns by which tasks are recognised, and the cost of training without them."""

        def retrain(names: list[str]) -> HeldOutModels | None:
            trained = self._search.without_columns(candidate.method, names)
            return trained and self._held_out_models(Choice.of(trained[0]), trained[1])

        places = {name: place for place, name in enumerate(self._columns, start=1)}
        return evidence.with_shortcuts(places, retrain, self._run)

    def _evidence(self, choice: Choice) -> Evidence:
        """Scores each fold's tasks with the models that saw them, and with any that did not."""
        dataset, effort, folds = self._dataset, self._search.effort, []
        held_out = self._held_out_models(choice, dataset)
        for place, scoring_set in enumerate(self._sets):
            withheld = dataset.tasks.withheld[scoring_set.episodes.query.x]
            seen_by = [
                TrainedOn(
                    self._scorer(choice, dataset, model, scoring_set),
                    withheld == model if effort.withholds_rows else None,
                )
                for model in np.roll(np.arange(effort.folds), -place).tolist()
                if model != self._held_out_by[place]
            ]
            episodes, names = (
                _by_column(scoring_set.episodes, self._columns),
                _names(scoring_set, dataset),
            )
            constant = self._scorer(choice, dataset, 0, scoring_set).constant()
            folds.append(
                Fold(episodes, _donors(scoring_set), names, constant, seen_by, held_out[place])
            )
        is_plain = not (dataset.schema.encoded or dataset.schema.smiles)
        return Evidence.of(folds, is_plain and bool(dataset.task_column), self._run)

    def _held_out_models(self, choice: Choice, dataset: Dataset) -> HeldOutModels:
        """Returns for each scoring set a scorer of the model that held it out, or None."""
        return [
            None if model is None else self._scorer(choice, dataset, model, scoring_set)
            for model, scoring_set in zip(self._held_out_by, self._sets, strict=True)
        ]

    def _scorer(
        self, choice: Choice, dataset: Dataset, model: int, scoring_set: ScoringSet
    ) -> "_Scorer":
        """Returns a scorer of the blend's members that were trained in fold number `model`."""
        likelihood = choice.parts[0].method.likelihood
        return _Scorer(
            members_at(choice.blend, model), dataset, scoring_set, self._columns, likelihood
        )


def brier_scores(chances: np.ndarray, scoring_set: ScoringSet) -> np.ndarray:
    """Returns half the squared distance to the one-hot label: for two classes, the usual score."""
    labels = dense_labels(scoring_set.labels.values, chances.shape[-1])
    return np.square(chances - labels).sum(-1) / 2


@dataclasses.dataclass(frozen=True)
class _Scorer:
    """Scores a predictor on the episodes of `_by_column`.

    The error is the likelihood's deviance. For classes it is the Brier score, since where one class
    is rare, no model is much more accurate than a constant.
    """

    predictor: Predictor
    dataset: Dataset
    scoring_set: ScoringSet
    columns: list[str]
    likelihood: Likelihood | None

    def __call__(self, trial: Trial) -> np.ndarray:
        support, query = trial.episodes
        support = support.map(lambda field: field[trial.supports])
        support = support._replace(mask=support.mask & trial.adapts)
        distribution = scoring.predicted(
            self.predictor, self.dataset, *self._rows(Episodes(support, query))
        )
        return self._scores(distribution.mean(), trial.subsets)

    def constant(self) -> np.ndarray:
        """Scores the training tasks' mean label, or the classes' shares."""
        known, ways = self.dataset.scoring_sets["train"].episodes.query, self.dataset.tasks.ways
        mean = np.nanmean(dense_labels(known.y[known.mask], ways), axis=0)
        shape = (*self.scoring_set.known.shape, *filter(None, [ways]))
        return self._scores(np.resize(mean, shape), ())[0]

    def _scores(self, mean: np.ndarray, subsets: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the metric and the error `[1 + subsets, units, 2]`, on all rows and by subset."""
        scoring_set, targets = self.scoring_set, self.dataset.tasks.targets
        if targets[0].ways or self.likelihood is None:
            errors = brier_scores(mean, scoring_set)
        else:
            errors = scoring.deviances(self.likelihood, scoring_set.labels, mean)
        scores = (scoring.label_scores(mean, scoring_set, targets), errors)
        rows = [scoring_set.episodes.query.mask, *subsets]
        return np.array(
            [
                np.column_stack([scoring_set.by_unit(by_label, mask) for by_label in scores])
                for mask in rows
            ]
        )

    def _rows(self, episodes: Episodes) -> tuple[Episodes, np.ndarray]:
        """Returns episodes of plain row numbers, and the stored rows that they refer to."""
        stored, x = self.dataset.stored, np.concatenate([rows.x for rows in episodes], axis=1)
        numbers, exchanged = x[..., 0], np.flatnonzero((x != x[..., :1]).any((0, 1)))
        if len(exchanged):
            sources, numbers = (
                x.reshape(-1, x.shape[-1]),
                np.arange(numbers.size).reshape(numbers.shape),
            )
            stored = stored[sources[:, 0]]
            for place in exchanged:
                places = self.dataset.schema.stored_places(self.columns[place - 1])
                stored[:, places] = self.dataset.stored[sources[:, [place]], places]
        halves = np.split(numbers, [episodes.support.x.shape[1]], axis=1)
        pairs = zip(episodes, halves, strict=True)
        return Episodes._make(rows._replace(x=half) for rows, half in pairs), stored


def _by_column(episodes: Episodes, columns: list[str]) -> Episodes:
    """Gives each row a row number for each of the `columns`, after one for all its other inputs.

    The audit can then exchange a column between tasks without a copy of the table.
    """
    return Episodes._make(
        rows._replace(x=rows.x[..., None].repeat(1 + len(columns), axis=-1)) for rows in episodes
    )


def _identifying_columns(dataset: Dataset) -> list[str]:
    """Returns the columns that can tell tasks apart, and that a model could do without."""
    schema, shares = dataset.schema, np.array(dataset.identity.input_shares)
    plain: list[Any] = (
        [*schema.times, *schema.numbers, *schema.categories] if dataset.task_column else []
    )
    return [
        column.name
        for column in plain
        if column is not schema.order and shares[schema.places[column.name]].max() >= LEAST_SHARE
    ]


def _donors(scoring_set: ScoringSet) -> np.ndarray:
    """Pairs each episode with an episode of another task, which changes from draw to draw."""
    count, tasks = len(scoring_set.units), scoring_set.tasks
    draws, task = np.divmod(np.arange(count), tasks)
    others = (task + 1 + draws % max(tasks - 1, 1)) % tasks
    return np.where(draws * tasks + others < count, draws * tasks + others, others)


def _names(scoring_set: ScoringSet, dataset: Dataset) -> list[str]:
    """Names each scored unit. A group is named by its first task."""
    tasks = dataset.tasks
    first = np.unique(tasks.units, return_index=True)[1]
    units = np.unique(scoring_set.units[scoring_set.episodes.query.mask])
    return [tasks.names[place] for place in first[units]]


def _unaided_in_words(errors: np.ndarray) -> str:
    """Says how much of the lead over a constant needs no support set, if there is a clear lead."""
    before, after, _, constant = map(Estimate.of, errors)
    if not constant.mean - after.mean > after.ci95:
        return ""
    share = min(max((constant.mean - before.mean) / (constant.mean - after.mean), 0), 1)
    return f"On held-out tasks, {share:.0%} of its lead over a constant needs no support set."
