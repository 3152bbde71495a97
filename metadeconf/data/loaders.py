"""Converts the batches of PyTorch, Grain and TensorFlow data loaders to `Episodes`."""

import sys
from collections.abc import Mapping
from typing import Any

from metadeconf.base.episodes import Episodes, Rows
from metadeconf.base.errors import InputError

_FORMS = (
    "give md.Episodes, ((support_x, support_y), (query_x, query_y)), those four in a row, or "
    '{"support": {"x": ..., "y": ...}, "query": ...}'
)


def as_episodes(batch: Any) -> Episodes:
    """Returns a batch of tasks as `Episodes`. Its arrays stay as they are."""
    if isinstance(batch, Mapping) and set(batch) == set(Episodes._fields):
        batch = batch["support"], batch["query"]
    elif type(batch) in (tuple, list) and len(batch) == 4 and not isinstance(batch[0], Episodes):
        batch = batch[:2], batch[2:]
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise InputError(f"A batch is a {type(batch).__name__} of another form; {_FORMS}.")
    return Episodes._make(map(_as_rows, batch))


def let_pytorch_collate_rows() -> None:
    """Registers `Rows` with PyTorch's default collate function, if PyTorch has been imported.

    Otherwise that function fails on a field that is None. Adding to its table of types is the
    documented way to extend it.
    """
    if (collating := sys.modules.get("torch.utils.data._utils.collate")) is None:
        return

    def collate_rows(tasks: list[Rows], **options: Any) -> Rows:
        fields = zip(*tasks, strict=True)
        return Rows._make(
            None if all(value is None for value in field) else collating.collate(field, **options)
            for field in fields
        )

    collating.default_collate_fn_map.setdefault(Rows, collate_rows)


def _as_rows(rows: Any) -> Rows:
    """Converts a support or query set, given as a mapping or a sequence, to `Rows`."""
    if isinstance(rows, Rows):
        return rows
    if isinstance(rows, Mapping) and {"x", "y"} <= set(rows) <= set(Rows._fields):
        return Rows(**rows)
    if type(rows) in (tuple, list) and len(rows) in (2, 3):
        return Rows(*rows)
    raise InputError(f"A batch's support or query set is a {type(rows).__name__}; {_FORMS}.")
