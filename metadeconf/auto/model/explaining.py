"""Splits each prediction into parts that add up to it, on the labels' own scale."""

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
# A prediction of this many input values takes long enough for its overhead not to matter.
_VALUES_AT_ONCE = 30_000


def explained_inputs(schema: Schema) -> dict[str, list[int]]:
    """Returns the inputs of each column, with a list's entries together."""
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
    """Returns each part `[tasks, rows, targets]`; for classes, of the predicted one's probability.

    The baseline is the prediction for mean inputs, with no support rows. Each column then takes its
    own value in turn, and its effect is the change, averaged over that order and the reverse one.
    That is its Shapley value if no more than two columns act together. The rest is the support
    set's part.
    """
    inputs, (support, query) = explained_inputs(model.schema), batch.inputs
    # One row of padding stands for no support set, and costs far less than a whole one.
    support = support.map(lambda field: field[:, :1])
    support = support._replace(mask=np.zeros_like(support.mask))
    usual, width = np.nan_to_num(query.x), model.schema.row_shape[0]
    usual[..., :width] = 0 if model.usual_inputs is None else model.usual_inputs
    usual[..., width : width + len(model.schema.groupings)] = -1
    orders = list(inputs), list(inputs)[::-1]
    winners = batch.mean.argmax(-1, keepdims=True) if model.targets[0].ways else None

    def chosen(mean: np.ndarray) -> np.ndarray:
        return mean if winners is None else np.take_along_axis(mean, winners, -1)

    def variants() -> Iterator[np.ndarray]:
        yield usual
        for names in orders:
            x = usual.copy()
            for name in names:
                x[..., inputs[name]] = query.x[..., inputs[name]]
                yield x.copy()

    def predictions() -> Iterator[np.ndarray]:
        """Small variants are predicted together, as further query rows."""
        waiting, count = variants(), max(_VALUES_AT_ONCE // usual.size, 1)
        while together := list(itertools.islice(waiting, count)):
            rows = concatenated([query._replace(x=x) for x in together], axis=1)
            mean = batch.predictor.predict(Episodes(support, rows)).mean()
            by_row = mean.reshape(*rows.mask.shape, -1)
            yield from map(chosen, np.split(by_row, len(together), axis=1))

    predicted = predictions()
    parts = {BASELINE: next(predicted)}
    parts |= dict.fromkeys(inputs, np.zeros_like(parts[BASELINE]))
    for names in orders:
        before = parts[BASELINE]
        for name, after in zip(names, predicted, strict=False):
            parts[name], before = parts[name] + (after - before) / 2, after
    return parts | {SUPPORT: chosen(batch.mean) - before}
