"""Suggests which rows of a table to measure next, for each of its tasks."""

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
from metadeconf.auto.model.predicting import answered, writer_of
from metadeconf.auto.model.requests import Reading, Request, read_request
from metadeconf.auto.searching.beliefs import GOALS, Aim
from metadeconf.auto.searching.campaign import Campaign
from metadeconf.base.errors import require, require_choice, require_count
from metadeconf.base.phrases import counted, listed
from metadeconf.gp.distributions import Predictive

CHANCE = "chance_of_improvement"


class Wish(NamedTuple):
    """Holds the arguments that `auto.suggest` has and `auto.predict` lacks."""

    count: int  # type: ignore[assignment]
    goal: str
    seek: object
    repeats: bool


def suggest_table(model: FittedModel, origin: Origin, request: Request, wish: Wish) -> Any:
    require_choice("goal", wish.goal, GOALS)
    require_count("count", wish.count)
    check_limit("A batch", "suggestions", wish.count, "lower --count")
    require(
        model.likelihood or model.targets[0].ways,
        "This fit is in format 1 or 2, and holds no distributions to suggest from; fit again.",
    )
    write = writer_of(request, origin)
    reading = read_request(model, origin, request._replace(suggests=True), scored=False)
    new, aim = reading.tasks, _aim(reading.tasks.model, wish)
    parts = (new.model.schema, new.stored_at_likeliest_times, new.answers, _identities(reading))
    picks, short = [np.zeros(0, int)], []
    for task, predictor, support, pool in new.by_task():
        campaign = Campaign(*parts, predictor, model.kinds, model.guard, aim)
        if not wish.repeats:
            pool = pool[~np.isin(campaign.identities[pool], campaign.identities[support])]
        picks += [campaign.picks(support, pool, wish.count)] if len(pool) else []
        if len(np.unique(campaign.identities[pool])) < wish.count:
            short.append(reading.names[task])
    rows = np.concatenate(picks)
    require(
        len(rows),
        f"{reading.asked.name} has only rows whose inputs have been measured already; give other "
        "candidates, or --repeats to measure some again.",
    )
    if short:
        reading.asked.notes.append(
            f"{reading.asked.name}: fewer than {counted(wish.count, 'different candidate')} left "
            f"for {listed(short)}."
        )
    chance = functools.partial(_chance_of_improvement, aim)
    return answered(reading._replace(tasks=new.only_queries(rows)), request, write, rows, chance)


def _aim(model: FittedModel, wish: Wish) -> Aim:
    """Finds the class, or the one of several targets, that the goal concerns."""
    target, (_, goal, seek, _) = model.targets[0], wish
    names = target.classes or [own.name for own in model.targets]
    kind = "classes" if target.classes else "targets"
    if seek is not None:
        (text,) = as_names(pd.Series([seek]))
        key = str if target.classes else header_key
        (place,) = places_among([key(text)], list(map(key, names)))
        require(place >= 0, f"--seek is {seek!r}, and the {kind} are {listed(names)}.")
        return Aim(goal, int(place))
    if len(names) == 1 or (goal == "learn" and target.classes):
        return Aim(goal)
    if target.values:
        return Aim("max", int((np.array(target.values[: len(names)]) * Aim(goal).sign).argmax()))
    truths = [TRUTHS.get(name.lower()) for name in target.classes or ()]
    require(
        sorted(map(str, truths)) == ["0", "1"],
        f"Say with --seek which of the {kind} the goal concerns: {listed(names)}.",
    )
    return Aim(goal, truths.index("1"))


def _identities(reading: Reading) -> np.ndarray:
    """Numbers the rows of both tables, with one number for all that have the same inputs.

    Names count too, since the model reads all unseen categories alike, and some molecules share a
    fingerprint.
    """
    schema, stored = reading.tasks.model.schema, reading.tasks.stored
    stored = stored.reshape(len(stored), -1)[:, : None if schema.image_size else schema.first_code]
    if schema.order and not reading.asked.has(schema.order.name):
        stored = np.delete(stored, schema.stored_places(schema.order.name), axis=1)
    tables = [table for table in (reading.asked, reading.labelled) if len(table)]
    # Adding 0 makes -0 the same as 0.
    columns = [np.nan_to_num(stored, nan=np.inf) + np.float32(0)]
    for column in schema.categories:
        if (reading.tasks.stored[:, schema.stored_places(column.name)[0]] < 0).any():
            names = pd.concat([as_names(table.cells(column.name)) for table in tables])
            columns.append(_numbered(names if column.cased else names.str.lower()))
    if schema.smiles:
        columns.append(_numbered(np.concatenate([_molecules(table, reading) for table in tables])))
    rows = np.ascontiguousarray(np.hstack(columns, dtype=np.float32))
    return np.unique(rows.view(f"V{rows[0].nbytes}")[:, 0], return_inverse=True)[1]


def _molecules(table: Table, reading: Reading) -> np.ndarray:
    schema = reading.tasks.model.schema
    return compound_names(table, str(schema.smiles), schema.standard_molecules)


def _numbered(names: Any) -> np.ndarray:
    return pd.factorize(names)[0][:, None]


def _chance_of_improvement(aim: Aim, batch: Batch) -> Columns:
    """Returns the probability that each label is strictly better than all of its task's so far."""
    if aim.goal == "learn" or not isinstance(batch.made, Predictive):
        return {}
    support = batch.rows.support
    labels = aim.sign * support.y[..., aim.place]
    best = labels.max(1, where=aim.attained(support), initial=-np.inf, keepdims=True)
    found = np.isfinite(best)
    limit = np.where(found, best if aim.sign > 0 else np.nextafter(-best, -np.inf), 0)
    below = batch.made.cdf(np.broadcast_to(limit, batch.made.zeros.shape))
    below = below.reshape(batch.mean.shape)[..., aim.place]
    return {CHANCE: np.where(found, 1 - below if aim.sign > 0 else below, 1).clip(0, 1)}
