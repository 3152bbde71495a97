"""Past searches of two kinds, whose best setting lies in one of two places."""

import numpy as np
import pandas as pd

GRID = pd.MultiIndex.from_product(
    [np.linspace(0, 1, 7).round(3), np.linspace(0, 1, 7).round(3), ["tin", "zinc"]],
    names=["heat", "acid", "metal"],
).to_frame(index=False)
PEAKS = ((0.167, 0.833), (0.833, 0.333))


def surface(rows, peak):
    distances = np.square(rows.heat - peak[0]) + np.square(rows.acid - peak[1])
    return np.exp(-distances / 0.15) * np.where(rows.metal == "zinc", 1, 0.7)


def campaign(number, rows=GRID):
    random = np.random.default_rng(number)
    peak = PEAKS[number % 2] + random.normal(0, 0.04, 2)
    labels = random.uniform(5, 15) + random.uniform(20, 80) * surface(rows, peak)
    return rows.assign(task=f"run {number}", y=labels + random.normal(0, 0.3, len(rows)))


PAST = pd.concat(map(campaign, range(18)), ignore_index=True)
