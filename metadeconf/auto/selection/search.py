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

# Under a time limit, no method is begun after this share of it, to leave time for the refit.
_SEARCH_SHARE = 0.6
# The fallback is not cross-validated, and trains for at least this many of the prior's stages.
_FALLBACK_STAGES = 4
# A blend of priors is an ensemble already, so all but the heaviest have only this many members.
_MINOR_MEMBERS = 2


@dataclasses.dataclass(frozen=True)
class Choice:
    """Holds the methods that make the model.

    Attributes:
        parts: The blended methods, the heaviest first.
        weights, edges: As in `Blend`.
        judge: The task prior that guards them, if they predict numbers and one was tried.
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
        return [name for name in dataset.schema.places if all(name in own for own in dropped)]

    @property
    def guard(self) -> Guard | None:
        return Guard(self.judge.members[0]) if self.judge else None

    @classmethod
    def of(cls, candidate: Candidate) -> "Choice":
        return cls([candidate], np.ones((1, 1)), [])

    @property
    def blend(self) -> Blend:
        return Blend([part.predictor for part in self.parts], self.weights, self.edges)

    @property
    def predictor(self) -> Predictor:
        blend = self.blend
        if not (self.judge and self.guard):
            return blend
        takes_bounds = all(part.method.is_prior for part in self.parts)
        return Guarded(blend, self.judge.predictor, self.guard, takes_bounds)


class Search:
    """Holds what the search among the methods found.

    Attributes:
        likelihood: That of numbers or of ratings, or None for other classes.
        candidates: The methods that were compared, in order.
        passed: Why each other method is not among them.
        eligible: The candidates that could enter the blend for full support sets.
        blending: What those say about the held-out labels, with full support sets.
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
        """Returns methods whose members have seen no test task, chosen without any test task."""
        dataset, validation, shortlist = self.dataset, self.validation, screening.shortlist
        # While the first method settles a question, another core compiles the next two.
        has_question = len(shortlist) > 1 or dataset.identity.idle(dataset.schema)
        first = None if dataset.tasks.ways else shortlist[0]
        waiting = [method.under(first) for method in (MAML, PAPER) if has_question and not named]
        cures, _ = validation.workers.side_by_side(
            lambda: self._settle(named, shortlist), lambda: validation.warm_up(waiting)
        )
        references = plan.references(dataset, cures)
        if named is None:
            rounds = plan.meta_learners(dataset, cures, self.candidates)
            methods = next(rounds)
            self._try([*methods, *references], needed=[methods[0], MAML, PAPER, *references])
            for methods in rounds:
                self._try(methods, needed=[])
            eligible = [own for own in self.candidates if self._may_blend(own.method, cures)]
            return self._blend(self._without_idle_networks(eligible or self.candidates))
        self._try([named, *references], needed=[named, *references])
        return self._blend([self._required(self._with_likelihood(named))])

    def give_way(self, choice: Choice, reference: Candidate) -> Choice:
        """Returns a choice in which the `reference` alone serves the full support sets."""
        self.eligible = [reference]
        self.blending = Blending.of([reference.made[-1]], self.validation.bands[-1])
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
        """Returns the same choice with members that learn from all tasks, and the `fallback`."""
        self._say("Training the chosen methods on all tasks.")
        validation, used = self.validation, [*choice.parts, *filter(None, [choice.judge])]
        stages = max(choice.judge.stages if choice.judge else 0, _FALLBACK_STAGES)
        # The fallback goes first, since it may have a program of its own to compile.
        wanted = {fallback: [stages]} if fallback else {}
        priors = [own.method.foundation or own.method for own in used if own.method.is_prior]
        for method in (own.method for own in used):
            most = _MINOR_MEMBERS if method.is_prior and method != priors[0] else None
            wanted[method] = validation.member_stages(method)[:most]
        members = validation.refit(wanted)

        def refitted(own: Candidate) -> Candidate:
            return dataclasses.replace(own, members=members[own.method])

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

    def _settle(self, named: Method | None, shortlist: Sequence[Likelihood]) -> list[str]:
        """Chooses the likelihood, and returns the cures for any idle inputs."""
        first = named or plan.lead(self.dataset)
        self.likelihood = self._decide(first, shortlist)
        if not self.dataset.identity.idle(self.dataset.schema):
            return []
        return ["drop" if named or self._dropping_wins(first) else "shrink"]

    def _decide(self, method: Method, shortlist: Sequence[Likelihood]) -> Likelihood | None:
        """Returns the likelihood under which the method has the best held-out log score."""
        if len(shortlist) < 2:
            return shortlist[0] if shortlist else None
        methods, judge, validation = (
            list(map(method.under, shortlist)),
            Judge.of(self.dataset),
            self.validation,
        )
        validation.run(methods)
        made = [validation.tried[own].made[-1] for own in methods if own in validation.tried]
        contenders = [
            judge.contender(own, validation.bands[-1])
            for own in made
            if isinstance(own, Predictive)
        ]
        return choose(contenders).likelihood if contenders else shortlist[0]

    def _dropping_wins(self, shrinking: Method) -> bool:
        """Tells whether leaving out the idle inputs is clearly better than shrinking them."""
        if "shrink" not in shrinking.cures:
            return False
        dropping = Method(shrinking.base, shrinking.cures - {"shrink"} | {"drop"})
        self._try([shrinking, dropping], needed=[shrinking, dropping])
        full = self.validation.bands[-1]
        losses = [full.by_unit(log_losses(own.made[-1], full.labels)) for own in self.candidates]
        return len(losses) == 2 and is_clearly_lower(losses[1], losses[0])

    def _may_blend(self, method: Method, cures: Sequence[str]) -> bool:
        """Bounds need a method that models them. Idle inputs are dropped by all or by none."""
        if self.dataset.tasks.answers.sides is not None and not method.is_prior:
            return False
        return method.base == "mean" or ("drop" in method.cures) == ("drop" in cures)

    def _without_idle_networks(self, eligible: list[Candidate]) -> list[Candidate]:
        """A method that needs JAX makes `predict` slow to start, so it must clearly help."""
        schema, band = self.dataset.schema, self.validation.bands[-1]
        light = [own for own in eligible if not find_all(own.members[0], Network)]
        if schema.encoded or schema.reads_images or len(light) in (0, len(eligible)):
            return eligible
        blends = (
            [own.made[-1] for own in some if not own.method.is_for_new_tasks]
            for some in (eligible, light)
        )
        return eligible if blends_clearly_better(band, *blends) else light

    def _with_likelihood(self, method: Method) -> Method:
        as_classes = self.dataset.tasks.ways and "ordered" not in method.cures
        return method.under(None if as_classes else self.likelihood)

    def _try(self, methods: Sequence[Method], needed: Sequence[Method]) -> None:
        known, validation = [own.method for own in self.candidates], self.validation
        methods, needed = (list(map(self._with_likelihood, own)) for own in (methods, needed))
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
        error = self.validation.failed.get(method)
        if isinstance(error, DivergenceError):
            raise DivergenceError(
                f"{method} diverged on this data; choose another --method, and a new --workdir."
            ) from error
        if error:
            raise error
        return self.validation.tried[method]

    def _blend(self, eligible: list[Candidate]) -> Choice:
        validation = self.validation
        self.eligible = [own for own in eligible if not own.method.is_for_new_tasks] or eligible
        self.blending = Blending.of([own.made[-1] for own in self.eligible], validation.bands[-1])
        methods = [own.method for own in self.eligible]
        weights = [dict(zip(methods, self.blending.weights(), strict=True))]
        for band in reversed(range(len(validation.edges))):
            # Of the other networks, only those are used that are trained again anyway.
            rivals = [
                own
                for own in (self.eligible if band else eligible)
                if own.method.is_prior or own.method.is_reference or weights[-1].get(own.method)
            ]
            found = Blending.of(
                [own.made[band] for own in rivals], validation.bands[band]
            ).weights()
            weights.insert(0, dict(zip((own.method for own in rivals), found, strict=True)))
        table = np.array([[band.get(own.method, 0) for own in eligible] for band in weights])
        kept = [at for at in np.argsort(-table[-1], kind="stable") if table[:, at].any()]
        priors = [method.foundation or method for method in methods if method.is_prior]
        judges = [validation.tried[method] for method in priors if not self.dataset.tasks.ways]
        judge = min(judges, key=lambda own: own.loss, default=None)
        return Choice([eligible[at] for at in kept], table[:, kept], validation.edges, judge)
