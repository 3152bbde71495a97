"""Tells whether a work directory holds a fit of the same data."""

import contextlib

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.io.table import Table
from metadeconf.auto.model.migrations import digests
from metadeconf.auto.model.storage import CANDIDATES, read_model
from metadeconf.base.errors import DamageError, require
from metadeconf.base.files import MODEL
from metadeconf.sources.cache import digest
from metadeconf.training.workdir import Workdir

_DIGEST_PREFIX = "format 3: "


def data_digest(table: Table, dataset: Dataset) -> str:
    """Returns a hash of the data as `fit` reads it, which a work directory records."""
    tasks = dataset.tasks
    described = (dataset.schema, tasks.targets, tasks.names, tasks.units, tasks.times)
    stored, contents = dataset.schema.comparable(table, dataset.stored)
    return _DIGEST_PREFIX + digest(stored, *tasks.answers, tasks.owners, *described, *contents)


def earlier_digest(folder: Workdir, table: Table, dataset: Dataset) -> str | None:
    """Returns the data's digest in the earlier format that `folder` was written in.

    It is None if the folder is new, or in the current format. If an unfinished folder has no
    readable model, its recorded digest is accepted.
    """
    recorded = folder.data_digest
    if recorded is None or recorded.startswith(_DIGEST_PREFIX):
        return None
    # Earlier formats encoded the data otherwise, and any of their models says how.
    for model_folder in (folder.model, *sorted(folder.path.glob(f"{CANDIDATES}/*/{MODEL}"))):
        with contextlib.suppress(DamageError):
            return digests.digest_like(recorded, read_model(model_folder), table, dataset)
    require(
        not folder.results.exists(),
        f"{folder.path} holds the results of an earlier release without its model; choose another "
        "--workdir.",
    )
    return recorded
