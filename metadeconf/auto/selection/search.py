"""From a dataset to a predictor: chooses the likelihood and the methods, and blends them."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors.base import Predictor
from metadeconf.auto.predictors.cures import left_out
from metadeconf.auto.predictors.ensembles import Blend
from metadeconf.auto.predictors.guard import Guard, Guarded
from metadeconf.auto.predictors.methods import MAML, PAPER, Method
from metadeconf.auto.predictors.networks import Network
from metadeconf.auto.selection import plan
from metadeconf.auto.selection.blending import Blending, blends_clearly_better
from metadeconf.auto.selection.cross_validation import Candidate, CrossValidation
from metadeconf.auto.selection.effort import Effort
from metadeconf.auto.selection.likelihood_choice import Judge, Screening, choose
from metadeconf.auto.selection.scoring import is_clearly_lower, log_losses
from metadeconf.auto.selection.training import Trainer
from metadeconf.auto.selection.workers import Workers
from metadeconf.base.codec import find_all
from metadeconf.base.errors import DivergenceError
from metadeconf.base.phrases import listed
from metadeconf.gp.distributions import Predictive
from metadeconf.gp.likelihoods import Likelihood
from metadeconf.sources.cache import digest

# Under a time limit, no optional method is begun after this share of it, to leave time for the
# refit. Like the other numbers here, it is a rule of thumb.
_SEARCH_SHARE = 0.6
# The fallback of `fallback_for` is not cross-validated, and trains for at least this many stages.
_FALLBACK_STAGES = 4
# A blend of priors is an ensemble already, so all but the heaviest have only this many members.
_MINOR_MEMBERS = 2


@dataclasses.dataclass(frozen=True)
class Choice:
    """The outcome of the search: the methods to blend, and their weights.

    Attributes:
        parts: The blended methods, the heaviest first.
        weights, edges: As in `Blend`.
        judge: The task prior that checks support sets for outliers, if the labels are numbers and a
            prior was tried.
    """

    parts: list[Candidate]
    weights: np.ndarray
    edges: list[int]
    judge: Candidate | None = None

    @property
    def shares(self) -> dict[str, float]:
        """Returns each method's weight with a full support set, the largest first."""
        pairs = zip(self.parts, self.weights[-1].tolist(), strict=True)
        return {str(part.method): share for part, share in pairs if share}

    def unused(self, dataset: Dataset) -> list[str]:
        """Returns the input columns that none of the methods reads."""
        methods = [part.method for part in self.parts if part.method.base != "mean"]
        grouped = {grouping.name for grouping in dataset.schema.groupings}
        dropped = [set(left_out(method.cures, dataset)) - grouped for method in methods]
        return [
            name for name in dataset.schema.places if all(name in columns for columns in dropped)
        ]

    @property
    def guard(self) -> Guard | None:
        return Guard(self.judge.members[0]) if self.judge else None

    @classmethod
    def of(cls, candidate: Candidate) -> "Choice":
        """Returns the choice of a single method."""
        return cls([candidate], np.ones((1, 1)), [])

    @property
    def blend(self) -> Blend:
        return Blend([part.predictor for part in self.parts], self.weights, self.edges)

    @property
    def predictor(self) -> Predictor:
        """The blend, inside a `Guarded` if there is a judge."""
        blend = self.blend
        if not (self.judge and self.guard):
            return blend
        takes_bounds = all(part.method.is_prior for part in self.parts)
        return Guarded(blend, self.judge.predictor, self.guard, takes_bounds)


class Search:
    """Runs the search among the methods, and keeps what it finds.

    Attributes:
        validation: The cross-validation that trains and scores the methods.
        likelihood: The chosen likelihood of numbers or ratings, or None for other classes.
        candidates: The methods that were compared, in order.
        passed: For each method that was skipped or failed, the reason.
        eligible: The candidates that could enter the blend for full support sets.
        blending: Their out-of-fold predictions with full support sets, which the weights are fitted
            on.
    """

    def __init__(self, effort: Effort, folder: Path | None, say: Callable[[str], None]) -> None:
        self.effort, self.dataset, self._say, workers = effort, effort.dataset, say, Workers()
        self._folder = folder
        self._deadline = time.monotonic() + _SEARCH_SHARE * effort.seconds
        self.validation = CrossValidation(effort, workers, Trainer(effort, workers, folder), say)
        self.likelihood: Likelihood | None = None
        self.candidates: list[Candidate] = []
        self.eligible: list[Candidate] = []
        self.passed: dict[Method, str] = {}

    def choose(self, named: Method | None, screening: Screening) -> Choice:
        """Cross-validates the methods, and returns the best blend, or else the `named` method.

        Neither the choice nor its members have seen any test task.
        """
        dataset, validation, shortlist = self.dataset, self.validation, screening.shortlist
        # While the first method decides the likelihood and the cures, another core compiles the
        # programs of the next two.
        has_question = len(shortlist) > 1 or dataset.identity.idle(dataset.schema)
        first = None if dataset.tasks.ways else shortlist[0]
        waiting = [method.under(first) for method in (MAML, PAPER) if has_question and not named]
        cures, _ = validation.workers.side_by_side(
            lambda: self._choose_likelihood_and_cures(named, shortlist),
            lambda: validation.warm_up(waiting),
        )
        references = plan.references(dataset, cures)
        if named is None:
            rounds = plan.meta_learners(dataset, cures, self.candidates)
            methods = next(rounds)
            self._try([*methods, *references], needed=[methods[0], MAML, PAPER, *references])
            for methods in rounds:
                self._try(methods, needed=[])
            eligible = [
                candidate
                for candidate in self.candidates
                if self._may_blend(candidate.method, cures)
            ]
            return self._blend(self._without_needless_networks(eligible or self.candidates))
        self._try([named, *references], needed=[named, *references])
        return self._blend([self._required(self._with_likelihood(named))])

    def give_way(self, choice: Choice, reference: Candidate) -> Choice:
        """Returns a choice in which the `reference` alone serves the full support sets."""
        self.eligible = [reference]
        self.blending = Blending.of([reference.out_of_fold[-1]], self.validation.bands[-1])
        weights = np.pad(choice.weights, ((0, 0), (1, 0)))
        weights[-1] = 0
        parts = [reference, *choice.parts]
        for place, part in enumerate(choice.parts, start=1):
            if part is reference:
                weights[:, 0], weights[:, place] = weights[:, place], 0
        weights[-1, 0] = 1
        kept = np.flatnonzero(weights.any(0))
        return dataclasses.replace(
            choice, parts=[parts[at] for at in kept], weights=weights[:, kept]
        )

    def refit(self, choice: Choice, fallback: Method | None) -> tuple[Choice, Predictor | None]:
        """Trains the chosen methods, and any `fallback`, on all tasks, and returns both."""
        self._say("Training the chosen methods on all tasks.")
        validation, used = self.validation, [*choice.parts, *filter(None, [choice.judge])]
        stages = max(choice.judge.stages if choice.judge else 0, _FALLBACK_STAGES)
        # The fallback goes first, since it may have a program of its own to compile.
        member_stages = {fallback: [stages]} if fallback else {}
        priors = [
            candidate.method.foundation or candidate.method
            for candidate in used
            if candidate.method.is_prior
        ]
        for method in (candidate.method for candidate in used):
            most = _MINOR_MEMBERS if method.is_prior and method != priors[0] else None
            member_stages[method] = validation.member_stages(method)[:most]
        members = validation.refit(member_stages)

        def refitted(candidate: Candidate) -> Candidate:
            return dataclasses.replace(candidate, members=members[candidate.method])

        judge = refitted(choice.judge) if choice.judge else None
        final = dataclasses.replace(choice, parts=list(map(refitted, choice.parts)), judge=judge)
        return final, members[fallback][0] if fallback else None

    def without_columns(self, method: Method, names: list[str]) -> tuple[Candidate, Dataset] | None:
        """Trains a method's folds again without some columns, or returns None if that fails."""
        if set(names) >= set(self.dataset.schema.places):
            return None
        self._say(f"Fitting {method} without {listed(names)}, to see what they cost.")
        dataset, workers = self.dataset.without_columns(names), self.validation.workers
        effort = dataclasses.replace(self.effort, dataset=dataset)
        folder = self._folder and self._folder / f"without-{digest(*sorted(names))}"
        validation = CrossValidation(
            effort, workers, Trainer(effort, workers, folder), lambda _: None
        )
        validation.run([method])
        return None if validation.failed else (validation.tried[method], dataset)

    def _choose_likelihood_and_cures(
        self, named: Method | None, shortlist: Sequence[Likelihood]
    ) -> list[str]:
        """Sets the likelihood, and returns the cure for any idle columns: "shrink" or "drop"."""
        first = named or plan.lead(self.dataset)
        self.likelihood = self._best_likelihood(first, shortlist)
        if not self.dataset.identity.idle(self.dataset.schema):
            return []
        return ["drop" if named or self._dropping_wins(first) else "shrink"]

    def _best_likelihood(
        self, method: Method, shortlist: Sequence[Likelihood]
    ) -> Likelihood | None:
        """Returns the likelihood under which the method has the best held-out log score."""
        if len(shortlist) < 2:
            return shortlist[0] if shortlist else None
        methods, judge, validation = (
            list(map(method.under, shortlist)),
            Judge.of(self.dataset),
            self.validation,
        )
        validation.run(methods)
        distributions = [
            validation.tried[variant].out_of_fold[-1]
            for variant in methods
            if variant in validation.tried
        ]
        contenders = [
            judge.contender(distribution, validation.bands[-1])
            for distribution in distributions
            if isinstance(distribution, Predictive)
        ]
        return choose(contenders).likelihood if contenders else shortlist[0]

    def _dropping_wins(self, shrinking: Method) -> bool:
        """Tells whether leaving out the idle inputs is clearly better than shrinking them."""
        if "shrink" not in shrinking.cures:
            return False
        dropping = Method(shrinking.base, shrinking.cures - {"shrink"} | {"drop"})
        self._try([shrinking, dropping], needed=[shrinking, dropping])
        full = self.validation.bands[-1]
        losses = [
            full.by_unit(log_losses(candidate.out_of_fold[-1], full.labels))
            for candidate in self.candidates
        ]
        return len(losses) == 2 and is_clearly_lower(losses[1], losses[0])

    def _may_blend(self, method: Method, cures: Sequence[str]) -> bool:
        """Tells whether a method is eligible for the blend.

        Censored labels need a prior. Either all blended methods drop the idle columns, or none do.
        """
        if self.dataset.tasks.answers.sides is not None and not method.is_prior:
            return False
        return method.base == "mean" or ("drop" in method.cures) == ("drop" in cures)

    def _without_needless_networks(self, eligible: list[Candidate]) -> list[Candidate]:
        """Leaves out the candidates that need JAX, unless they clearly improve the blend.

        Importing JAX makes `predict` slow to start.
        """
        schema, band = self.dataset.schema, self.validation.bands[-1]
        without_jax = [
            candidate for candidate in eligible if not find_all(candidate.members[0], Network)
        ]
        if schema.encoded or schema.reads_images or len(without_jax) in (0, len(eligible)):
            return eligible
        blends = (
            [
                candidate.out_of_fold[-1]
                for candidate in candidates
                if not candidate.method.is_for_new_tasks
            ]
            for candidates in (eligible, without_jax)
        )
        return eligible if blends_clearly_better(band, *blends) else without_jax

    def _with_likelihood(self, method: Method) -> Method:
        """Returns the method under the chosen likelihood, or under none if it predicts classes."""
        as_classes = self.dataset.tasks.ways and "ordered" not in method.cures
        return method.under(None if as_classes else self.likelihood)

    def _try(self, methods: Sequence[Method], needed: Sequence[Method]) -> None:
        """Cross-validates methods, and adds each to `candidates` or to `passed`.

        Once the search's time is up, only those that are `needed` are still run.
        """
        known, validation = [candidate.method for candidate in self.candidates], self.validation
        methods, needed = (list(map(self._with_likelihood, group)) for group in (methods, needed))
        methods = [method for method in dict.fromkeys(methods) if method not in known]
        # Under a time limit they take turns, so that those which come too late can be left out.
        for turn in [methods] if self.effort.settings.minutes is None else zip(methods):
            if time.monotonic() < self._deadline or turn[0] in needed:
                validation.run(turn)
        for method in methods:
            error = validation.failed.get(method)
            if method in validation.tried:
                self.candidates.append(validation.tried[method])
            elif error is None:
                self.passed[method] = "not tried, for lack of time"
            else:
                diverged = isinstance(error, DivergenceError)
                self.passed[method] = "diverged" if diverged else f"failed: {error}"

    def _required(self, method: Method) -> Candidate:
        """Returns a method's candidate, or raises the error that its fit ended in."""
        error = self.validation.failed.get(method)
        if isinstance(error, DivergenceError):
            raise DivergenceError(
                f"{method} diverged on this data; choose another --method, and a new --workdir."
            ) from error
        if error:
            raise error
        return self.validation.tried[method]

    def _blend(self, eligible: list[Candidate]) -> Choice:
        """Fits the blend's weights for each band of support set sizes, and picks the judge."""
        validation = self.validation
        self.eligible = [
            candidate for candidate in eligible if not candidate.method.is_for_new_tasks
        ] or eligible
        self.blending = Blending.of(
            [candidate.out_of_fold[-1] for candidate in self.eligible], validation.bands[-1]
        )
        methods = [candidate.method for candidate in self.eligible]
        weights = [dict(zip(methods, self.blending.weights(), strict=True))]
        for band in reversed(range(len(validation.edges))):
            # Beside priors and references, a smaller band uses only methods that have weight with
            # full support sets, since those are trained again anyway.
            rivals = [
                candidate
                for candidate in (self.eligible if band else eligible)
                if candidate.method.is_prior
                or candidate.method.is_reference
                or weights[-1].get(candidate.method)
            ]
            found = Blending.of(
                [candidate.out_of_fold[band] for candidate in rivals], validation.bands[band]
            ).weights()
            weights.insert(
                0, dict(zip((candidate.method for candidate in rivals), found, strict=True))
            )
        table = np.array(
            [[band.get(candidate.method, 0) for candidate in eligible] for band in weights]
        )
        kept = [at for at in np.argsort(-table[-1], kind="stable") if table[:, at].any()]
        priors = [method.foundation or method for method in methods if method.is_prior]
        judges = [validation.tried[method] for method in priors if not self.dataset.tasks.ways]
        judge = min(judges, key=lambda candidate: candidate.loss, default=None)
        return Choice([eligible[at] for at in kept], table[:, kept], validation.edges, judge)
