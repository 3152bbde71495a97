"""Splits each prediction into additive effects of the input columns, for `predict --explain`."""

import itertools
from collections.abc import Iterator

import numpy as np

from metadeconf.auto.dataset.episodes import Episodes, concatenated
from metadeconf.auto.dataset.schema import Schema
from metadeconf.auto.model.fitted_model import FittedModel
from metadeconf.auto.model.new_tasks import Batch, Columns
from metadeconf.base.errors import require
from metadeconf.base.phrases import listed

BASELINE, SUPPORT = "baseline", "support"
# The input values in one call of the predictor: a round number that makes its overhead negligible.
_VALUES_AT_ONCE = 30_000


def explained_inputs(schema: Schema) -> dict[str, list[int]]:
    """Returns each table column's indices among the inputs. A column of lists counts as one."""
    require(not schema.reads_images, "explain is for the columns of a table, and not for images.")
    (width,), grouped = schema.row_shape, [grouping.name for grouping in schema.groupings]
    lists = {
        f"{name}_{entry}": name for name, size in schema.lists.items() for entry in range(size)
    }
    inputs: dict[str, list[int]] = {}
    for name, places in schema.places.items():
        code = [width + grouped.index(name)] if name in grouped else []
        inputs.setdefault(lists.get(name, name), []).extend([*places, *code])
    clashes = inputs.keys() & {BASELINE, SUPPORT}
    require(not clashes, f"explain uses the name {listed(clashes)} itself; fit with another name.")
    return inputs


def effects(model: FittedModel, batch: Batch) -> Columns:
    """Returns the additive parts of each prediction by name, each `[tasks, rows, targets]`.

    The baseline is the prediction for mean inputs, with no support rows. Each column then takes its
    real value in turn, and its effect is the change, averaged over that order and the reverse one.
    That is its Shapley value if no more than two columns interact. The rest is the effect of the
    support set. The parts are in the labels' units; for classes, they add up to the predicted
    class's probability.
    """
    inputs, (support, query) = explained_inputs(model.schema), batch.inputs
    # One row of padding stands for no support set, and costs far less than a whole one.
    support = support.map(lambda field: field[:, :1])
    support = support._replace(mask=np.zeros_like(support.mask))
    baseline, width = np.nan_to_num(query.x), model.schema.row_shape[0]
    baseline[..., :width] = 0 if model.usual_inputs is None else model.usual_inputs
    baseline[..., width : width + len(model.schema.groupings)] = -1
    orders = list(inputs), list(inputs)[::-1]
    winners = batch.mean.argmax(-1, keepdims=True) if model.targets[0].ways else None

    def explained(mean: np.ndarray) -> np.ndarray:
        return mean if winners is None else np.take_along_axis(mean, winners, -1)

    def variants() -> Iterator[np.ndarray]:
        """Yields the baseline inputs, and then the inputs after each step of both orders."""
        yield baseline
        for names in orders:
            x = baseline.copy()
            for name in names:
                x[..., inputs[name]] = query.x[..., inputs[name]]
                yield x.copy()

    def predictions() -> Iterator[np.ndarray]:
        """Yields each variant's prediction. Small variants share a call, as more query rows."""
        remaining, count = variants(), max(_VALUES_AT_ONCE // baseline.size, 1)
        while together := list(itertools.islice(remaining, count)):
            rows = concatenated([query._replace(x=x) for x in together], axis=1)
            mean = batch.predictor.predict(Episodes(support, rows)).mean()
            by_row = mean.reshape(*rows.mask.shape, -1)
            yield from map(explained, np.split(by_row, len(together), axis=1))

    predicted = predictions()
    parts = {BASELINE: next(predicted)}
    parts |= dict.fromkeys(inputs, np.zeros_like(parts[BASELINE]))
    for names in orders:
        before = parts[BASELINE]
        for name, after in zip(names, predicted, strict=False):
            parts[name], before = parts[name] + (after - before) / 2, after
    return parts | {SUPPORT: explained(batch.mean) - before}
