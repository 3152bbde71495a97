"""Decides which methods to try, and shares the time among them. Only validation tasks count."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from metadeconf.auto.dataset.identifying import IDENTIFYING
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.settings import DEFAULT_MINUTES, Settings
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.selection.candidates import Candidate, fit_candidate
from metadeconf.errors import DivergenceError, InputError

_STEPS_PER_MINUTE = 1000
_MOST_STEPS = 100_000
# A method may overrun its equal share of the time that is left, since most need less.
_OVERRUN = 1.5
_NAMED_SHARE, _REFERENCE_SHARE = 0.8, 0.05
# With less time for its steps than this, a method is not worth compiling.
_LEAST_SECONDS = 3
MAML, PAPER = Method("maml"), Method.named("paper")


class Search:
    """
    Attributes:
        tried: The candidates, in the order of their fitting.
        passed: Why each other method is not among them.
    """

    def __init__(
        self, dataset: Dataset, settings: Settings, folder: Path, say: Callable[[str], None]
    ) -> None:
        self._dataset, self._folder, self._say = dataset, folder, say
        self._end = time.monotonic() + settings.seconds
        usual = math.ceil(_STEPS_PER_MINUTE * (settings.minutes or DEFAULT_MINUTES))
        self.steps = settings.steps or min(usual, _MOST_STEPS)
        self.tried: dict[Method, Candidate] = {}
        self.passed: dict[Method, str] = {}

    def run(self, named: Method | None) -> Candidate:
        """Fits the references, and `named` or else all methods that suit. Returns the choice."""
        if named is not None:
            self._fit_named(named)
        for method in self._references():
            if method not in self.tried:
                self._fit(method, max(self._left * _REFERENCE_SHARE, _LEAST_SECONDS))
        if named is not None:
            return self.tried[named]
        for method, to_come in self._meta_learners():
            self._try(method, to_come)
        return self.best(lambda _: True)

    def best(self, among: Callable[[Method], bool]) -> Candidate:
        """The earliest of those that tie."""
        kept = (candidate for method, candidate in self.tried.items() if among(method))
        return min(kept, key=lambda candidate: candidate.error)

    @property
    def _left(self) -> float:
        return self._end - time.monotonic()

    def _references(self) -> list[Method]:
        methods = [Method("mean"), Method("support")]
        if self._dataset.task_column:
            methods.append(Method("trees"))
            if preparations := [rivals[0] for rivals in self._cures()]:
                methods.append(Method("trees").plus(*preparations))
        return methods

    def _cures(self) -> list[tuple[str, ...]]:
        """Rival cures for each fault in the data. The first of them suits the references too."""
        identity, schema = self._dataset.identity, self._dataset.schema
        called_for = {
            ("drop", "swap"): identity.inputs(schema, informative=False),
            ("center_inputs",): identity.inputs(schema, informative=True),
            ("center",): identity.label_share >= IDENTIFYING
            and not self._dataset.tasks.target.ways,
        }
        return [rivals for rivals, reason in called_for.items() if reason]

    def _meta_learners(self) -> Iterator[tuple[Method, int]]:
        """Each method to try, given how the earlier ones did, and about how many are to come."""
        if self._dataset.tasks.target.ways:
            quick, others, extras = "protonet", ["ridge", "maml"], ["mlti"]
        else:
            quick, others, extras = "gp", ["mixture", "maml"], ["label_scale", "mlti"]
        cures = self._cures()
        to_come = iter(range(3 + sum(map(len, cures)) + len(others) + len(extras), 0, -1))

        def best_of(base: str) -> Method:
            found = [method for method in self.tried if method.base == base]
            return self.best(found.__contains__).model.method if found else Method(base)

        # Cures are tried one by one on the quickest backbone, and the others get those that helped.
        yield Method(quick), next(to_come)
        yield MAML, next(to_come)
        for rivals in cures:
            so_far = best_of(quick)
            for cure in rivals:
                yield so_far.plus(cure), next(to_come)
        for base in others:
            yield Method(base, best_of(quick).cures), next(to_come)
        yield PAPER, next(to_come)
        for cure in extras:
            if learners := [method for method in self.tried if not method.is_reference]:
                leader = self.best(learners.__contains__).model.method
                # The Tanimoto kernel is for bits, and a blend of two molecules has fractions.
                if not (cure == "mlti" and self._dataset.schema.bits):
                    yield leader.plus(cure), next(to_come)

    def _fit_named(self, method: Method) -> None:
        try:
            self._fit(method, max(self._left * _NAMED_SHARE, _LEAST_SECONDS))
        except DivergenceError as error:  # Its own advice names flags that `fit` lacks.
            raise DivergenceError(
                f"{method} diverged on this data; choose another --method, and a new --workdir."
            ) from error

    def _try(self, method: Method, to_come: int) -> None:
        if method in self.tried:
            return
        begun = (self._folder / str(method)).exists()
        # Compiling and validating cannot be cut short, and take about as long for each method.
        overheads = [
            some.seconds - some.step_seconds for some in self.tried.values() if some.history
        ]
        overhead = statistics.median(overheads or [0])
        if overheads and not begun and self._left < overhead + _LEAST_SECONDS:
            self.passed[method] = "not tried, for lack of time"
            return
        share = max(self._left * min(_OVERRUN / to_come, 1) - overhead, _LEAST_SECONDS)
        try:
            self._fit(method, share)
        except DivergenceError:
            self.passed[method] = "diverged"
        except InputError as error:
            self.passed[method] = f"failed: {error}"

    def _fit(self, method: Method, seconds: float) -> None:
        self._say(f"Fitting {method}.")
        self.tried[method] = fit_candidate(method, self._dataset, self._folder, self.steps, seconds)
