"""Sets the chosen model beside the best method without meta-learning, on all held-out tasks."""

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
    """Holds a choice, with its held-out predictions, and the reference that validated best.

    Attributes:
        out_of_fold, on_test: The choice's distributions on the folds' tasks and on the test tasks.
        lead: The reference's loss less the choice's, as a share of the former, paired by task.
    """

    choice: Choice
    out_of_fold: Distribution
    on_test: Distribution
    reference: Candidate
    lead: Estimate

    @classmethod
    def of(cls, search: Search, choice: Choice, named: Method | None) -> "Rivalry":
        """Compares the two. The default gives way to a reference that is clearly better."""
        dataset, validation = search.dataset, search.validation.bands[-1]
        test, out_of_fold = dataset.scoring_sets["test"], cross_fitted(search)

        def losses(made: Distribution, scoring_set: ScoringSet) -> np.ndarray:
            if dataset.tasks.ways:
                return scoring.losses(made, scoring_set)
            return scoring.metric_scores(made, scoring_set, dataset.tasks.targets)

        rivals = [own for own in search.candidates if own.method.is_reference]
        reference = min(
            (own for own in rivals if str(own.method) != str(named)),
            key=lambda own: losses(own.made[-1], validation).mean(),
        )
        predict = functools.partial(scoring.predicted, dataset=dataset, episodes=test.episodes)
        on_test = search.validation.workers.map(predict, [choice.predictor, reference.predictor])
        own, other = (
            np.r_[losses(made, validation), losses(tested, test)]
            for made, tested in zip((out_of_fold, reference.made[-1]), on_test, strict=True)
        )
        lead = Estimate.of((other - own) / (other.mean() or 1))
        # Only the priors have a model of bounds.
        is_free = named is None and dataset.tasks.answers.sides is None
        if is_free and is_clear(lead) and lead.mean < 0 and not _is_only(reference, choice):
            return cls.of(search, search.give_way(choice, reference), named)
        return cls(choice, out_of_fold, on_test[0], reference, lead)

    def conclusion(self, loss: str) -> str:
        """Claims no more than the pairing shows."""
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
    return list(choice.shares) == [str(candidate.method)]


def _percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.1 else f"{share:.0%}"
