"""Turns the audit's evidence into a verdict. `docs/audit.md` gives the rules in prose."""

from typing import NamedTuple

import numpy as np

from metadeconf.audit.effects import Effect
from metadeconf.audit.estimate import Estimate
from metadeconf.audit.evidence import MATERIAL, Cost, Evidence, is_material

# These thresholds are conventions, fixed on generated tables. `Skills` defines skill.
# A model with less skill than this has not learned.
_LEARNED = 0.1
# With this much skill before adaptation, a model solves held-out tasks without their support sets.
_SOLVED = 0.5
# The least lead in unaided skill that counts as recognising tasks. Less is ordinary overfitting.
_RECOGNISED = 0.1
# That lead must also be this share of the gap from unaided held-out to adapted training tasks.
_RECOGNISED_SHARE = 0.2
# A model has memorised if held-out tasks reach at most this share of its skill on training tasks.
_CARRIED_OVER = 1 / 3
# The error must be higher by this share without a task's support set, for that to count as read.
_LEAST_GAIN = 0.02
# A task's error is capped at this multiple of the constant's mean error. Otherwise one task that
# diverges would widen every interval until nothing could be told.
_WORST_RELATIVE_ERROR = 10


class Verdict(NamedTuple):
    """The audit's conclusion.

    Attributes:
        name: One of the verdicts that `Report` lists.
        reason: The explanation in plain words.
        tasks_factor: How many times as many tasks would settle an inconclusive verdict, if more
            would.
    """

    name: str
    reason: str
    tasks_factor: float | None = None


class Skills(NamedTuple):
    """Each task's skill: 0 for a constant prediction's error, and 1 for no error."""

    before: np.ndarray
    after: np.ndarray
    swapped: np.ndarray

    @classmethod
    def of(cls, errors: np.ndarray) -> "Skills":
        """Computes the skills from errors `[conditions, tasks]`, in the order of `CONDITIONS`."""
        *conditions, constant = errors
        scale = constant.mean()
        capped = np.minimum(conditions, np.maximum(_WORST_RELATIVE_ERROR * scale, constant))
        with np.errstate(divide="ignore", invalid="ignore"):
            return cls._make(1 - capped / scale)

    @property
    def unaided(self) -> np.ndarray:
        """Returns the better of the two ways to answer without the task's own support set."""
        return max(self.before, self.swapped, key=np.mean)


def judge(evidence: Evidence) -> Verdict:
    """Returns the verdict of the first rule that applies: by cost, by lead, or by adaptation."""
    if evidence.shortage > 1:
        reason = "There are too few tasks to tell."
        return Verdict("inconclusive", reason, evidence.shortage)
    if not evidence.is_finite:
        reason = (
            "Some scores are not finite, or all labels are the same. Check the data, and that "
            "the model can answer from an empty support set. If gradient steps diverge, lower the "
            "inner learning rate or clip the inner gradients."
        )
        return Verdict("inconclusive", reason)
    measured = evidence.measured
    train, test = (Skills.of(measured.above_least(part[..., 1])) for part in measured.scores)
    return (
        _by_cost(evidence)
        or _by_lead(evidence, train, test)
        or _by_adaptation(evidence, train, test)
    )


def _by_cost(evidence: Evidence) -> Verdict | None:
    """Judges by the measured cost of the shortcuts. Returns None if that does not decide."""
    cost = evidence.cost
    if cost is None or not _tasks_differ(cost, evidence.effects.get("recognition")):
        return None
    if cost.is_material:
        return Verdict("memorized", "The model has memorised training tasks.")
    if min(cost.typical.value, cost.mean.value) < MATERIAL:
        return None
    reason = "The model may have memorised training tasks, but the cost is too uncertain."
    return Verdict("inconclusive", reason, _tasks_factor(cost.typical))


def _tasks_differ(cost: Cost, recognition: Effect | None) -> bool:
    """Tells whether tasks differ enough that there is something to memorise.

    They do if a task's own support set helps, or if recognising a task gains more than the
    shortcuts cost. Where all tasks are alike, the columns are only noise.
    """
    recognition_pays = (
        recognition and recognition.low > 0 and recognition.value > cost.typical.value
    )
    return bool(recognition_pays) or is_material(cost.differences, _LEAST_GAIN)


def _by_lead(evidence: Evidence, train: Skills, test: Skills) -> Verdict | None:
    """Returns "memorized" if the lead on training tasks is enough to show it, or else None."""
    recognition = evidence.effects.get("recognition")
    if not _leads(train.after, test.after) or (recognition and recognition.low <= 0):
        return None
    # A measured cost has already been judged, and in plain columns a shortcut would have shown.
    is_cleared = evidence.cost or (evidence.has_plain_columns and not evidence.shortcuts)
    # All that separates a new task without its support set from a known task with its own.
    span = train.after.mean() - test.unaided.mean()
    if (
        not is_cleared
        and train.unaided.mean() >= _LEARNED
        and _leads(train.unaided, test.unaided)
        and train.unaided.mean() - test.unaided.mean() >= max(_RECOGNISED, _RECOGNISED_SHARE * span)
    ):
        recovered = max((test.after.mean() - test.unaided.mean()) / span, 0)
        reason = (
            "The model has memorised training tasks: it answers them without their support sets, "
            "and does worse on held-out tasks even after adapting. Adaptation makes up "
            f"{recovered:.0%} of the gap."
        )
        return Verdict("memorized", reason)
    if (
        Estimate.of(train.after).low >= _LEARNED
        and test.after.mean() <= _CARRIED_OVER * train.after.mean()
    ):
        reason = (
            "The model has memorised training tasks: little of what it has learned carries over to "
            "held-out tasks."
        )
        return Verdict("memorized", reason)
    return None


def _by_adaptation(evidence: Evidence, train: Skills, test: Skills) -> Verdict:
    """Judges a model that shows no costly memorization."""
    if (
        max(Estimate.of(skills).high for skills in (train.after, test.after, test.before))
        < _LEARNED
    ):
        reason = (
            "The model does little better than a constant prediction, on training tasks too. "
            "Train longer, or tune its learning rates."
        )
        return Verdict("not_learned", reason)
    gain, skill = evidence.effects["differences"], evidence.effects["skill"]
    if is_material(gain, _LEAST_GAIN) and skill.low > 0:
        reason = "The model reads its support set: on held-out tasks, their own one helps it."
        return Verdict("adapts", reason)
    if gain.high < MATERIAL and skill.low > 0:
        reason = (
            "The model solves held-out tasks before it adapts, and adapting adds little. One "
            "ordinary model may serve all of these tasks."
            if Estimate.of(test.before).low >= _SOLVED
            else "The model beats a constant before it adapts, and adapting adds little. Either "
            "the tasks are alike, or it cannot use their support sets."
        )
        return Verdict("no_adaptation_needed", reason)
    if skill.low > 0:
        reason = "The scores show neither memorization nor a clear gain from adaptation."
        return Verdict("inconclusive", reason, _tasks_factor(gain))
    reason = "On held-out tasks, the model is not clearly better than a constant prediction."
    return Verdict("inconclusive", reason, _tasks_factor(skill) if skill.value > 0 else None)


def _leads(seen: np.ndarray, held_out: np.ndarray) -> bool:
    """Tells whether a lead in skill stands out even against the differences between tasks."""
    on_seen, on_held_out = Estimate.of(seen), Estimate.of(held_out)
    lead = on_seen.mean - on_held_out.mean
    return lead >= MATERIAL and lead > np.hypot(on_seen.ci95, on_held_out.ci95)


def _tasks_factor(effect: Effect) -> float | None:
    """Returns how many times as many tasks would show an effect of this size, or rule one out.

    The true effect may be smaller than the measured one, so the margin must fall to two thirds.
    """
    factor = (1.5 * effect.margin / np.log1p(max(abs(effect.value), MATERIAL))) ** 2
    return float(factor) if 1 < factor < np.inf else None
