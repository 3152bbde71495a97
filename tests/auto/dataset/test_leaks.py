"""Copied rows and restated labels are found, and ordinary tables raise no alarm."""

import numpy as np
import pandas as pd
import pytest
from helpers import quick_fits
from plots import PLOTS, ROWS, STEP, Read

from metadeconf import auto

RANDOM = np.random.default_rng(0)
PASTED = pd.concat([PLOTS] * 3)


@pytest.mark.parametrize(
    ("table", "doubt"),
    [
        (PASTED, "240 rows repeat another row"),
        (PASTED.assign(row=RANDOM.permutation(360)), "240 rows repeat another row"),
        (PASTED.assign(row=PASTED.groupby("plot").cumcount()), "240 rows repeat another row"),
        (PASTED.assign(crop=PASTED.crop > 35), "240 rows repeat another row"),
        (pd.concat([PLOTS, PLOTS[:ROWS].assign(plot="copy")]), "task: 'copy', 'plot00'"),
        (PLOTS.assign(pounds=(PLOTS.crop * 2.2).round(2)), "exactly from 'pounds'"),
        (PLOTS.assign(pounds=(PLOTS.crop * 2.2).mask(STEP == 3)), "exactly from 'pounds'"),
        (PLOTS.assign(logged=-np.log(PLOTS.crop - 15)), "exactly from 'logged'"),
        (PLOTS.assign(rest=PLOTS.crop - PLOTS.sun), "exactly from 'rest', 'sun'"),
        (PLOTS.assign(crop=STEP % 2, said=np.where(STEP % 2, "big", "small")), "from 'said'"),
    ],
)
def test_a_leak_is_named(table, doubt):
    assert doubt in Read(table).doubts


def test_a_pools_copied_examples_are_counted():
    assert (
        "240 rows repeat another row of their class"
        in Read(PASTED, task=None, target="plot").doubts
    )


def drawn(*counts, size=600):
    return [RANDOM.integers(count, size=size) for count in counts]


@pytest.mark.parametrize(
    "columns",
    [
        {"rain": PLOTS.rain.tolist() * 5, "crop": RANDOM.normal(size=600)},
        dict(zip(["rain", "sun", "crop"], drawn(3, 4, 2), strict=True)),
        {"rain": np.arange(600) % 3, "crop": np.arange(600) % 3 + drawn(2)[0]},
        {"age": np.arange(600) // 20, "rain": drawn(3)[0], "crop": drawn(2)[0]},
        {"year": np.arange(600) // 10 * 0.37, "sex": drawn(2)[0], "crop": drawn(12)[0]},
        {"dose": np.arange(600) // 2 * 0.37, "crop": np.arange(600) // 2 + drawn(2)[0]},
        {"week": np.arange(600) % 20, "crop": np.repeat(RANDOM.normal(size=120), 5)},
        {
            "rain": np.tile(RANDOM.normal(size=20), 30),
            "crop": RANDOM.permuted(np.tile(np.arange(20.0), (30, 1)), axis=1).ravel(),
        },
        {"rater": np.char.add("r", (np.arange(600) * 7 % 290).astype(str)), "crop": drawn(3)[0]},
    ],
)
def test_equal_rows_are_ordinary_where_they_can_be(columns):
    read = Read(pd.DataFrame({"plot": np.arange(600) // 20} | columns))
    assert not read.doubts
    assert "same rows" not in read.notes


@quick_fits(audit=True, plots=True)
def test_a_leak_takes_the_place_of_the_advice_to_use_the_model():
    leaky = PLOTS.assign(twice=2 * PLOTS.crop)
    results = auto.fit(leaky, task="plot", target="crop", method="mixed", verbose=False)
    opening = " ".join(str(results).partition("\n\n")[0].split())
    assert "Do not trust that" in opening and "exactly from 'twice'" in opening
    assert "Use it" not in opening
    shown = np.r_[np.array(results.sample)[:, 0], results.plots["tasks"][0]["labels"]]
    assert np.isin(shown, leaky.crop).mean() < 0.2  # A few meet a label by chance.


@pytest.mark.parametrize("leaks", [True, False])
def test_a_large_table_is_judged_by_more_than_its_first_tasks(leaks):
    """The first plots have no crop in one table, and only there does sun give it in the other."""
    random, is_early = np.random.default_rng(1), np.arange(9000) < 3200
    table = pd.DataFrame({"plot": np.arange(9000) // 20, "sun": random.uniform(1, 9, 9000)})
    if leaks:
        table["sun"] *= ~is_early
    table["crop"] = 2 * table.sun + random.normal(size=9000) * ~is_early * (not leaks)
    assert ("exactly from 'sun'" in Read(table).doubts) == leaks
