"""Runs `suggest`: picks the candidates to measure next for each task, and predicts them.

The tables are parsed and the output is built as for `predict`. `auto/searching/` does the picking.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.compounds import compound_names
from metadeconf.auto.dataset.names import TRUTHS, as_names, places_among
from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.table import Table, header_key
from metadeconf.auto.model.fitted_model import FittedModel
from metadeconf.auto.model.new_tasks import Batch, Columns
from metadeconf.auto.model.origin import Origin
from metadeconf.auto.model.predicting import build_output, output_writer
from metadeconf.auto.model.requests import ParsedRequest, Request, read_request
from metadeconf.auto.searching.beliefs import GOALS, SearchGoal, Surrogates
from metadeconf.auto.searching.campaign import Campaign
from metadeconf.base.errors import require, require_choice, require_count
from metadeconf.base.phrases import counted, listed
from metadeconf.gp.distributions import Predictive

CHANCE = "chance_of_improvement"


class SuggestOptions(NamedTuple):
    """Holds the arguments that `auto.suggest` has and `auto.predict` lacks."""

    count: int  # type: ignore[assignment]
    goal: str
    seek: object
    repeats: bool


def suggest_table(
    model: FittedModel, origin: Origin, request: Request, options: SuggestOptions
) -> Any:
    """Parses a request, picks each task's next candidates, and returns them with predictions."""
    require_choice("goal", options.goal, GOALS)
    require_count("count", options.count)
    check_limit("A batch", "suggestions", options.count, "lower --count")
    require(
        model.likelihood or model.targets[0].ways,
        "This fit is in format 1 or 2, and holds no distributions to suggest from; fit again.",
    )
    write = output_writer(request, origin)
    parsed = read_request(model, origin, request._replace(suggests=True), scored=False)
    new_tasks, objective = parsed.new_tasks, _objective(parsed.new_tasks.model, options)
    identities = _candidate_ids(parsed)
    picks, short_of_candidates = [np.zeros(0, int)], []
    for task, predictor, support, pool in new_tasks.by_task():
        campaign = Campaign(
            schema=new_tasks.model.schema,
            stored=new_tasks.stored_at_likeliest_times,
            answers=new_tasks.answers,
            identities=identities,
            surrogates=Surrogates(predictor, model.kinds, model.guard),
            objective=objective,
        )
        if not options.repeats:
            pool = pool[~np.isin(identities[pool], identities[support])]
        picks += [campaign.picks(support, pool, options.count)] if len(pool) else []
        if len(np.unique(identities[pool])) < options.count:
            short_of_candidates.append(parsed.names[task])
    rows = np.concatenate(picks)
    require(
        len(rows),
        f"{parsed.query.name} has only rows whose inputs have been measured already; give other "
        "candidates, or --repeats to measure some again.",
    )
    if short_of_candidates:
        parsed.query.notes.append(
            f"{parsed.query.name}: fewer than {counted(options.count, 'different candidate')} left "
            f"for {listed(short_of_candidates)}."
        )
    chance = functools.partial(_chance_of_improvement, objective)
    return build_output(
        parsed._replace(new_tasks=new_tasks.only_queries(rows)), request, write, rows, chance
    )


def _objective(model: FittedModel, options: SuggestOptions) -> SearchGoal:
    """Resolves `goal` and `seek` to a direction and the class or target that it applies to.

    Without `seek`, ratings aim at the highest or lowest one, and two classes at the one for yes.
    """
    target, (_, goal, seek, _) = model.targets[0], options
    names = target.classes or [column.name for column in model.targets]
    kind = "classes" if target.classes else "targets"
    if seek is not None:
        (text,) = as_names(pd.Series([seek]))
        key = str if target.classes else header_key
        (place,) = places_among([key(text)], list(map(key, names)))
        require(place >= 0, f"--seek is {seek!r}, and the {kind} are {listed(names)}.")
        return SearchGoal(goal, int(place))
    if len(names) == 1 or (goal == "learn" and target.classes):
        return SearchGoal(goal)
    if target.values:
        return SearchGoal(
            "max", int((np.array(target.values[: len(names)]) * SearchGoal(goal).sign).argmax())
        )
    truths = [TRUTHS.get(name.lower()) for name in target.classes or ()]
    require(
        sorted(map(str, truths)) == ["0", "1"],
        f"Say with --seek which of the {kind} the goal concerns: {listed(names)}.",
    )
    return SearchGoal(goal, truths.index("1"))


def _candidate_ids(parsed: ParsedRequest) -> np.ndarray:
    """Gives each row of both tables an id, which rows with the same inputs share.

    The names of categories and molecules are compared too, since the model encodes all unseen
    categories alike, and some molecules share a fingerprint.
    """
    schema, stored = parsed.new_tasks.model.schema, parsed.new_tasks.stored
    stored = stored.reshape(len(stored), -1)[:, : None if schema.image_size else schema.first_code]
    if schema.order and not parsed.query.has(schema.order.name):
        stored = np.delete(stored, schema.stored_places(schema.order.name), axis=1)
    tables = [table for table in (parsed.query, parsed.support) if len(table)]
    # Adding 0 makes -0 the same as 0.
    columns = [np.nan_to_num(stored, nan=np.inf) + np.float32(0)]
    for column in schema.categories:
        if (parsed.new_tasks.stored[:, schema.stored_places(column.name)[0]] < 0).any():
            names = pd.concat([as_names(table.cells(column.name)) for table in tables])
            columns.append(_numbered(names if column.cased else names.str.lower()))
    if schema.smiles:
        columns.append(
            _numbered(np.concatenate([_molecule_names(table, parsed) for table in tables]))
        )
    rows = np.ascontiguousarray(np.hstack(columns, dtype=np.float32))
    return np.unique(rows.view(f"V{rows[0].nbytes}")[:, 0], return_inverse=True)[1]


def _molecule_names(table: Table, parsed: ParsedRequest) -> np.ndarray:
    """Returns a canonical name for each row's molecule."""
    schema = parsed.new_tasks.model.schema
    return compound_names(table, str(schema.smiles), schema.standard_molecules)


def _numbered(names: Any) -> np.ndarray:
    """Returns a column `[rows, 1]` of integer codes, one for each distinct name."""
    return pd.factorize(names)[0][:, None]


def _chance_of_improvement(objective: SearchGoal, batch: Batch) -> Columns:
    """Returns the probability that each label is strictly better than its task's best so far.

    It is 1 while the task has no label. Classes and the goal "learn" get no such column.
    """
    if objective.goal == "learn" or not isinstance(batch.distribution, Predictive):
        return {}
    support = batch.rows.support
    labels = objective.sign * support.y[..., objective.place]
    best = labels.max(1, where=objective.attained(support), initial=-np.inf, keepdims=True)
    has_best = np.isfinite(best)
    limit = np.where(has_best, best if objective.sign > 0 else np.nextafter(-best, -np.inf), 0)
    below = batch.distribution.cdf(np.broadcast_to(limit, batch.distribution.zeros.shape))
    below = below.reshape(batch.mean.shape)[..., objective.place]
    return {CHANCE: np.where(has_best, 1 - below if objective.sign > 0 else below, 1).clip(0, 1)}
