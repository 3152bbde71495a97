"""Everything that the candidates share: the inputs, the tasks and the episodes that score them."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from metadeconf.auto.dataset.batches import in_batches
from metadeconf.auto.dataset.draws import Trial
from metadeconf.auto.dataset.identifying import Identity, measure_identity
from metadeconf.auto.dataset.schema import Schema, infer_schema, read_molecules
from metadeconf.auto.dataset.settings import Settings
from metadeconf.auto.dataset.splitting import SPLITS
from metadeconf.auto.dataset.tasks import ClassPool, GivenTasks, Tasks
from metadeconf.auto.io.pictures import CLASS
from metadeconf.auto.io.reading import Source, open_table
from metadeconf.auto.io.table import Table
from metadeconf.episodes import Episodes
from metadeconf.errors import require


@dataclasses.dataclass(frozen=True)
class Dataset:
    """`stored` has a row for each row of the table, used or not."""

    schema: Schema
    stored: np.ndarray
    tasks: Tasks
    task_column: str | None
    trials: dict[str, Trial]
    identity: Identity
    notes: list[str]
    seed: int

    def batches(self, episodes: Episodes) -> Iterator[Episodes]:
        """Episodes of row numbers, as inputs."""
        return (batch for batch, _ in in_batches(self.schema, self.stored, episodes))


def load_dataset(data: Source, settings: Settings) -> Dataset:
    wanted = [*settings.roles.values(), *settings.ignore, *settings.categorical]
    table = open_table(data, "The data", wanted, settings.decimal)
    require(len(table), f"{table.name} has a header but no rows; give a whole copy.")
    schema, stored, tasks = (_from_images if table.folder else _from_columns)(table, settings)
    keys = jax.random.split(jax.random.key(settings.seed), len(SPLITS))
    trials = {split: tasks.trial(split, key) for split, key in zip(SPLITS, keys, strict=True)}
    identity = Identity()
    if settings.task:
        known = trials["train"]
        once_each = jax.tree.map(lambda leaf: leaf[: known.tasks], known.episodes)
        identity = measure_identity(schema, stored, once_each, tasks.target.ways)
    task_column = str(table.cells(settings.task).name) if settings.task else None
    return Dataset(schema, stored, tasks, task_column, trials, identity, table.notes, settings.seed)


def _from_images(table: Table, settings: Settings) -> tuple[Schema, np.ndarray, Tasks]:
    given = [role for role in settings.roles if role != "target" or settings.target != CLASS]
    given += [name for name in ("ignore", "categorical") if getattr(settings, name)]
    given += ["objective"] * (settings.objective == "regression")
    require(
        not given,
        f"{table.name} is a folder of images, whose subfolders are the classes; leave out "
        f"--{', --'.join(given)}.",
    )
    tasks = ClassPool(table, dataclasses.replace(settings, target=CLASS), np.ones(len(table), bool))
    schema = Schema(image_size=settings.image_size)
    return schema, schema.read(table)[0], tasks


def _from_columns(table: Table, settings: Settings) -> tuple[Schema, np.ndarray, Tasks]:
    require(settings.target, "Name the column to predict with --target.")
    roles = {role: str(table.cells(name).name) for role, name in settings.roles.items()}
    ignored, categorical = (
        {table.cells(name).name for name in names}
        for names in (settings.ignore, settings.categorical)
    )
    for role in ("target", "smiles"):
        require(
            list(roles.values()).count(roles.get(role, "")) < 2,
            f"The --{role} column {roles.get(role)!r} has another purpose too; choose one.",
        )
    packed, usable = read_molecules(table, roles.get("smiles"))
    tasks = (GivenTasks if settings.task else ClassPool)(table, settings, usable)
    inputs = set(table.frame.columns) - ignored - set(roles.values())
    training = tasks.rows_in("train")
    schema, stored = infer_schema(table, inputs, training, categorical, roles.get("smiles"), packed)
    return schema, stored, tasks
