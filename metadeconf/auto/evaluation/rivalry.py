"""Compares the chosen model with the best reference, which is a method without meta-learning."""

import dataclasses
import functools

import numpy as np

from metadeconf.audit.estimate import Estimate
from metadeconf.audit.evidence import LEAST_TASKS
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.evaluation.findings import is_clear
from metadeconf.auto.evaluation.held_out import cross_fitted
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.selection import scoring
from metadeconf.auto.selection.cross_validation import Candidate
from metadeconf.auto.selection.search import Choice, Search
from metadeconf.gp.distributions import Distribution

_REFERENCE_NAMES = {
    "mean": "the support set's average",
    "support": "a model of the support set alone",
    "mixed": "a linear mixed model",
    "trees": "boosted trees",
    "pooled": "boosted trees that read no support set",
    "nearest": "the nearest class mean",
}


@dataclasses.dataclass(frozen=True)
class Rivalry:
    """Holds the comparison of the chosen model with the reference that validated best.

    Attributes:
        out_of_fold, on_test: The choice's distributions on the folds' tasks and on the test tasks.
        lead: The reference's loss less the choice's, as a share of the former, paired by task over
            all held-out tasks.
    """

    choice: Choice
    out_of_fold: Distribution
    on_test: Distribution
    reference: Candidate
    lead: Estimate

    @classmethod
    def of(cls, search: Search, choice: Choice, named: Method | None) -> "Rivalry":
        """Compares the `choice` with the best reference.

        Unless the user `named` a method, a reference that is clearly better replaces the choice.
        """
        dataset, validation = search.dataset, search.validation.bands[-1]
        test, out_of_fold = dataset.scoring_sets["test"], cross_fitted(search)

        def losses(distribution: Distribution, scoring_set: ScoringSet) -> np.ndarray:
            if dataset.tasks.ways:
                return scoring.losses(distribution, scoring_set)
            return scoring.metric_scores(distribution, scoring_set, dataset.tasks.targets)

        rivals = [candidate for candidate in search.candidates if candidate.method.is_reference]
        reference = min(
            (candidate for candidate in rivals if str(candidate.method) != str(named)),
            key=lambda candidate: losses(candidate.out_of_fold[-1], validation).mean(),
        )
        predict = functools.partial(scoring.predicted, dataset=dataset, episodes=test.episodes)
        on_test = search.validation.workers.map(predict, [choice.predictor, reference.predictor])
        chosen_losses, reference_losses = (
            np.r_[losses(distribution, validation), losses(tested, test)]
            for distribution, tested in zip(
                (out_of_fold, reference.out_of_fold[-1]), on_test, strict=True
            )
        )
        lead = Estimate.of((reference_losses - chosen_losses) / (reference_losses.mean() or 1))
        # Only the priors have a model of bounds.
        is_free = named is None and dataset.tasks.answers.sides is None
        if is_free and is_clear(lead) and lead.mean < 0 and not _is_only(reference, choice):
            return cls.of(search, search.give_way(choice, reference), named)
        return cls(choice, out_of_fold, on_test[0], reference, lead)

    def conclusion(self, loss: str) -> str:
        """States the comparison in words, and calls a difference within its margin a tie."""
        method, lead = self.reference.method, self.lead
        rival = f"{_REFERENCE_NAMES[method.base]} ({method})"
        if _is_only(self.reference, self.choice):
            return f"It is {rival}, since meta-learning did not improve on that on held-out tasks."
        other = "other " * all(part.method.is_reference for part in self.choice.parts)
        text = (
            f"Its {loss} is {_percent(abs(lead.mean))} {'lower' if lead.mean >= 0 else 'higher'} "
            f"than that of {rival}, the best {other}method without meta-learning on validation "
            "tasks. "
        )
        margin = f"The margin of error is {_percent(lead.ci95)}"
        if lead.tasks < LEAST_TASKS:
            return text + "There are too few tasks to trust that difference."
        if is_clear(lead):
            return f"{text}{margin}, so it is clearly {'better' if lead.mean > 0 else 'worse'}."
        return f"{text}{margin}, so the two may be equally good."


def _is_only(candidate: Candidate, choice: Choice) -> bool:
    """Tells whether the `choice` consists of this candidate alone."""
    return list(choice.shares) == [str(candidate.method)]


def _percent(share: float) -> str:
    """Formats a share as a percentage, with one decimal below 10%."""
    return f"{share:.1%}" if share < 0.1 else f"{share:.0%}"
