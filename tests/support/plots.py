"""A small clean table, and the means to see what `fit` makes of it and of its untidy twins."""

import numpy as np
import pandas as pd
import pytest

from metadeconf.auto.dataset.loading import open_data, read_dataset
from metadeconf.auto.dataset.settings import Settings

TASKS, ROWS = 12, 10
STEP = np.tile(np.arange(ROWS), TASKS)
MARKED_ROWS = np.arange(TASKS * ROWS) % 13 == 3


def _plots():
    random = np.random.default_rng(0)
    rain, sun = random.uniform(1, 9, (2, TASKS * ROWS)).round(2)
    crop = np.repeat(random.normal(30, 3, TASKS), ROWS) + rain + random.normal(0, 0.2, len(rain))
    names = np.repeat([f"plot{task:02}" for task in range(TASKS)], ROWS)
    return pd.DataFrame({"plot": names, "rain": rain, "sun": sun, "crop": crop.round(2)})


PLOTS = _plots()


class Read:
    """The used rows' inputs, labels and tasks, with the schema and all notes."""

    def __init__(self, data, **options):
        settings = Settings(**{"task": "plot", "target": "crop"} | options)
        table = open_data(data, settings)
        self.schema, stored, self.tasks = read_dataset(table, settings)
        used = self.tasks.owners >= 0
        self.rows = [part[used] for part in (stored, self.tasks.answers.y, self.tasks.owners)]
        self.notes, self.doubts = " ".join(table.notes), " ".join(table.doubts)

    def assert_as(self, twin):
        for values, twin_values in zip(self.rows, twin.rows, strict=True):
            np.testing.assert_allclose(values, twin_values, atol=1e-5)
        np.testing.assert_array_equal(self.tasks.places, twin.tasks.places)
        assert self.tasks.ways == twin.tasks.ways
        assert self.tasks.targets[0].center == pytest.approx(twin.tasks.targets[0].center)


def saved(path, content):
    """Writes a DataFrame as CSV, or text as it is."""
    text = content if isinstance(content, str) else content.to_csv(index=False)
    path.write_text(text, encoding="utf-8", newline="")
    return path
