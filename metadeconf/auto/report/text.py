"""The results in plain words: first the answer, and then the table behind it."""

import math
import statistics
import textwrap
from collections.abc import Callable
from typing import Any

from metadeconf.audit.effects import Effect
from metadeconf.audit.estimate import Estimate
from metadeconf.audit.evidence import is_material
from metadeconf.audit.report import Report, findings_in_words, has_helped
from metadeconf.auto.evaluation.findings import BLEND, Findings, is_clear, loss_of
from metadeconf.auto.predictors.base import LEVEL
from metadeconf.base.phrases import aligned, counted, listed

# The characters in a printed line. It is a rule of thumb for a terminal.
WIDTH = 96
# A smaller lead on training tasks is not worth a sentence. The value is a judgement.
_NOTABLE = 0.2
# The answer to "Has it memorised?" for each verdict.
_MEMORISED = {
    "adapts": "No. It reads a new task's support rows, and they make it better.",
    "memorized": "Yes. It does better on its training tasks than it can on new ones, because it "
    "knows them by heart.",
    "no_adaptation_needed": "No. It solves new tasks even without their support rows.",
    "not_learned": "No, but it has learned little: it is hardly better than a constant.",
    "inconclusive": "The audit cannot tell.",
}
# The advice for the verdicts that have a fixed one.
_NEXT = {
    "not_learned": "Check that the inputs can predict the target at all. Then give more tasks, or "
    "more --shots.",
    "no_adaptation_needed": "One ordinary model may serve all of your tasks, so labelling rows of "
    "each new one may not be worth it.",
    "inconclusive": "Give more tasks, so that the scores and the audit can be trusted.",
}


def answers(results: Findings) -> dict[str, str]:
    """Returns the report's summary, as a plain answer to each question that applies."""
    by_question = {
        "How good is it?": " ".join(
            [_how_good(results), *["Do not trust that yet."] * bool(_doubts(results))]
        ),
        "Compared with what?": results.conclusion,
        "What does it model?": _what_it_models(results),
        "How sure is it?": _how_sure(results),
        "Has it memorised?": _memorised(results),
        "Would suggest have helped?": _replay(results),
        "What next?": " ".join(advice(results)),
    }
    return {question: answer for question, answer in by_question.items() if answer}


def advice(results: Findings) -> list[str]:
    """Returns the sentences that say what to do next. Doubts about the data replace all others."""
    if doubts := _doubts(results):
        return doubts
    report = Report.from_dict(results.audits[results.method])
    if report.verdict == "memorized":
        return _cures(report, results.method)
    lines = [_NEXT[report.verdict]] if report.verdict in _NEXT else []
    if report.verdict == "not_learned":
        return lines
    use, lead = "Use it on new tasks with metadeconf predict or suggest.", _lead(results)
    if lead and is_clear(lead) and lead.mean < 0 and results.method != BLEND:
        use = f"Prefer --method={results.reference}, which did clearly better on held-out tasks."
    elif lead and not is_clear(lead) and results.method == BLEND and len(results.weights) > 1:
        use += f" If you want something simpler, --method={results.reference} may do as well."
    if report.cost and is_material(report.cost):
        lines.append(_measured_cure(_leave_out(report), report.cost))
    return [use, *lines]


def _replay(results: Findings) -> str:
    """Says how well `suggest` did in searches replayed on test tasks, or "" if none were run."""
    if not (replay := results.plots.get("search")):
        return ""
    sentences = [
        f"In searches replayed on {counted(replay['tasks'], 'test task')}, this is how far the "
        "best label found fell short, as a share of a task's range and on average over the trials."
    ]
    for goal, policies in replay["regrets"].items():
        shares = (
            f"{statistics.fmean(regrets):.1%} with {name}" for name, regrets in policies.items()
        )
        sentences.append(f"With --goal={goal}: {', '.join(shares)}.")
    return " ".join(sentences)


def _doubts(results: Findings) -> list[str]:
    """Returns the warnings that the held-out scores may be too good."""
    return (results.held_out or {}).get("doubts", [])


def _cures(report: Report, method: str) -> list[str]:
    """Names the cures that were tried on this data and helped, the best first."""
    tried = {f"Give --method={name}": excess for name, excess in report.cures.items()}
    if report.cost:
        tried[_leave_out(report)] = report.cost
    lines = [
        _measured_cure(cure, excess)
        for cure, excess in sorted(tried.items(), key=lambda item: -item[1].value)
        if has_helped(excess)
    ]
    if tried and not lines:
        lines = ["None of the cures that were tried on this data helped."]
    untried = "Give more tasks." if method == BLEND else "A fit without --method tries more cures."
    return [*lines, untried]


def _leave_out(report: Report) -> str:
    """Words the advice to drop the shortcut columns."""
    return f"Leave out {listed(report.columns)} with --ignore"


def _measured_cure(cure: str, excess: Effect) -> str:
    """Words a cure together with how much it lowered the held-out error."""
    return f"{cure}: on held-out tasks, that lowered the error by {excess.as_saving}."


def _lead(results: Findings) -> Estimate | None:
    """Returns the chosen method's lead over the reference, or None if there is no reference.

    It is over all held-out tasks, or over the test tasks in a fit that stored only that.
    """
    if results.held_out and "lead" in results.held_out:
        return Estimate.from_dict(results.held_out["lead"])
    return loss_of(results.candidate(results.reference), "behind") if results.reference else None


def method_table(results: Findings) -> list[list[str]]:
    """Returns the candidates under a header, the best on validation tasks first."""
    classes = "log_loss" in results.candidates[0]
    loss = "log loss" if classes else results.metric
    rows = [
        [
            "method",
            "weight",
            f"validation {loss}",
            f"test {loss}",
            "behind by",
            *["accuracy", "AUC"] * classes,
        ]
    ]
    sign = -1 if loss == "accuracy" else 1
    for candidate in sorted(
        results.candidates, key=lambda candidate: sign * loss_of(candidate, "validation").mean
    ):
        name, share = candidate["method"], results.weights.get(candidate["method"])
        marks = " (reference)" * candidate["reference"] + " (out of time)" * candidate["cut_short"]
        behind = "chosen" if name == results.method else str(loss_of(candidate, "behind"))
        scores = [
            f"{loss_of(candidate, 'validation').mean:.4g}",
            str(loss_of(candidate, "test")),
            behind,
        ]
        class_scores = (
            [f"{Estimate.from_dict(candidate['test']).mean:.1%}", _auc(candidate["auc"])]
            if classes
            else []
        )
        rows.append([name + marks, f"{share:.0%}" if share else "", *scores, *class_scores])
    return rows


def details(results: Findings) -> list[str]:
    """Returns the notes under the method table: skipped methods, retraining, and test winners."""
    lines = [f"{method}: {reason}." for method, reason in results.passed.items()]
    if results.weights:
        description = (
            "blends the methods that have a weight, and was" if results.method == BLEND else "was"
        )
        lines.append(f"The stored model {description} trained again on all tasks after the test.")
    gaps = {candidate["method"]: loss_of(candidate, "behind") for candidate in results.candidates}
    better = [method for method, gap in gaps.items() if is_clear(gap) and gap.mean < 0]
    return lines + [f"Clearly better on the test: {', '.join(better)}."] * bool(better)


def account(results: Findings) -> str:
    """Returns the whole report as text: the answers, the method table, and the notes."""
    notes = [f"Note: {note}" for note in results.notes]
    table = aligned(method_table(results))
    return "\n\n".join(
        [answer_text(answers(results)), table, wrapped([*details(results), results.data, *notes])]
    )


def answer_text(by_question: dict[str, str]) -> str:
    """Lays out questions and their answers in two columns."""
    indent = max(map(len, by_question)) + 2
    lines = [f"{question:<{indent}}{answer}" for question, answer in by_question.items()]
    return wrapped(lines, " " * indent)


def wrapped(paragraphs: list[str], indent: str = "") -> str:
    """Wraps each paragraph to `WIDTH`, with `indent` before all of its lines but the first."""
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return "\n".join(
        textwrap.fill(text, WIDTH, subsequent_indent=indent, **options) for text in paragraphs
    )


def _what_it_models(results: Findings) -> str:
    """Describes the targets' likelihoods, those that were rejected, and any unused columns."""
    kinds = results.likelihoods or {"descriptions": {}, "log_scores": {}}
    sentences = [f"It takes {name!r} as {kind}." for name, kind in kinds["descriptions"].items()]
    if others := [name for name in kinds["log_scores"] if name != results.likelihood]:
        sentences.append(
            f"That likelihood, {results.likelihood}, was chosen over {listed(others)} on "
            "held-out tasks."
        )
    if results.unused:
        sentences.append(f"It does not use {listed(results.unused)}.")
    return " ".join(sentences)


def _how_good(results: Findings) -> str:
    """Gives the score over all held-out tasks, or for a fit that lacks it over the test tasks."""
    if not results.held_out:
        return _how_good_on_test(results)
    score = results.held_out["score"]
    tasks = counted(score["tasks"], results.unit)
    opening = f"On {tasks}, each held out from the model that predicted it"
    if results.metric == "accuracy":
        share = _with_interval(score, _percent)
        return f"{opening}, it names the right class for {share} of rows.{_class_scores(results)}"
    error = _with_interval(score, _rounded)
    if len(results.targets) > 1:
        return f"{opening}, its scaled squared error is {error}. {_how_good_on_test(results)}"
    miss = _rounded(math.sqrt(score["mean"]))
    return (
        f"{opening}, it misses {listed(results.targets)} by about {miss}: "
        f"a mean squared error of {error}."
    )


def _how_good_on_test(results: Findings) -> str:
    """States the accuracy, or each target's error, on the test tasks."""
    test = results.test
    opening = (
        f"On the test's {counted(test.tasks, results.unit)}, which played no part in training it"
    )
    if results.metric != "accuracy":
        errors = {
            repr(name): Estimate.from_dict(target["test"])
            for name, target in results.targets.items()
        }
        misses = [
            f"{name} by about {_rounded(math.sqrt(error.mean))} (a mean squared error of {error})"
            for name, error in (errors or {"a label": test}).items()
            if error.tasks
        ]
        absent = [
            f" No test task has a label for {name}."
            for name, error in errors.items()
            if not error.tasks
        ]
        return f"{opening}, it misses {' and '.join(misses)}.{''.join(absent)}"
    return (
        f"{opening}, it names the right class for {_share(test)} of rows.{_class_scores(results)}"
    )


def _class_scores(results: Findings) -> str:
    """States a classifier's AUC, and the error of its expected value if it has one."""
    text, scores = "", results.scores
    if scores:
        auc = _auc(scores["auc"])
        text += f" On the test tasks, its AUC is {auc}, where 0.5 is guessing and 1 is perfect."
    if "expected_value_mse" in scores:
        error = Estimate.from_dict(scores["expected_value_mse"])
        text += f" Its expected value has a mean squared error of {error}."
    return text


def _how_sure(results: Findings) -> str:
    """Describes calibration: the intervals' coverage, or the probabilities' log loss."""
    margins = "Each ± or range is a 95% margin of error."
    if results.coverage:
        held = f"{_share(results.coverage)} of the test"
        if results.held_out:
            held = f"{_with_interval(results.held_out['coverage'], _percent)} of the held-out"
        return (
            f"Each prediction has a {LEVEL:.0%} interval, and those held {held} labels. {margins}"
        )
    if results.scores:
        model_loss, base_rate_loss = (
            Estimate.from_dict(results.scores[name]) for name in ("log_loss", "base_rate_log_loss")
        )
        return (
            f"Its probabilities have a log loss of {model_loss}, where the base rates "
            f"alone have {base_rate_loss.mean:.4g}; lower is better. {margins}"
        )
    return f"This method does not say how sure it is of a prediction; the default does. {margins}"


def _memorised(results: Findings) -> str:
    """Answers whether the model has memorised its training tasks, from the audit's report."""
    report, plain = Report.from_dict(results.audits[results.method]), results.audits.get("maml")
    sentences = [_MEMORISED[report.verdict]]
    if report.tasks_needed:
        sentences.append(f"It would take about {counted(report.tasks_needed, results.unit)}.")
    if report.verdict == "memorized" or (report.verdict == "inconclusive" and report.cost):
        sentences.append(findings_in_words(report))
    elif (recognition := report.effects.get("recognition")) and is_material(recognition, _NOTABLE):
        sentences.append(
            f"It does know its training tasks: the typical error is {recognition} higher on new "
            "ones, so more tasks should help."
        )
    if plain and results.method != "maml" and plain["verdict"] == "memorized":
        sentences.append("Plain MAML does memorise these tasks.")
    return " ".join(filter(None, sentences))


def _share(share: Estimate) -> str:
    """Formats an estimated share as a percentage, with its margin of error if it has one."""
    return f"{share.mean:.1%}" + f" ± {share.ci95:.1%}" * (share.tasks > 1)


def _with_interval(estimate: dict[str, Any], format_number: Callable[[float], str]) -> str:
    """Formats a stored estimate as "mean (low to high)", or as the mean if it has no interval."""
    ends = estimate["low"], estimate["high"]
    return format_number(estimate["mean"]) + (
        "" if None in ends else " ({} to {})".format(*map(format_number, ends))
    )


def _percent(share: float) -> str:
    """Formats a share as a percentage with one decimal."""
    return f"{share:.1%}"


def _auc(area: float | None) -> str:
    """Formats an area under the ROC curve, which may be undefined."""
    return "undefined" if area is None else f"{area:.3f}"


def _rounded(number: float) -> str:
    """Formats a number to three significant digits."""
    return f"{float(f'{number:.3g}'):,g}"
