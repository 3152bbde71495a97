"""polars, Arrow, Stata, SPSS and SAS give what pandas does, and categories keep their order."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
from helpers import quick_fits
from plots import MARKED_ROWS, PLOTS, STEP, Read

import metadeconf as md
from metadeconf import auto

SIZES = ["small", "medium", "large"]
SOILS = np.where(PLOTS.sun > 5, "clay", "sand")
TABLE = PLOTS.assign(
    soil=pd.Categorical(SOILS),
    day=pd.Timestamp("2021-01-01") + pd.to_timedelta(STEP, "D"),
    size=pd.Categorical.from_codes((PLOTS.rain // 3).astype(int), SIZES, ordered=True),
)
OPTIONS = {"task": "plot", "method": "mixed", "verbose": False}


def as_polars(frame):
    return pl.from_pandas(frame).with_columns(pl.col("size").cast(pl.String).cast(pl.Enum(SIZES)))


@pytest.mark.parametrize("kind", [as_polars, pa.table])
@quick_fits()
def test_a_frame_is_read_as_its_twin_in_pandas_and_answered_in_kind(kind):
    Read(kind(TABLE)).assert_as(Read(TABLE))
    results = auto.fit(kind(TABLE), target="crop", **OPTIONS)
    query = kind(TABLE[5:10])
    predicted = results.predict(support=kind(TABLE[:5]), query=query)
    assert type(predicted) is type(query)
    assert predicted.select(TABLE.columns.tolist()).equals(query)
    expected = results.predict(support=TABLE[:5], query=TABLE[5:10]).prediction
    np.testing.assert_allclose(predicted["prediction"].to_numpy(), expected)


def test_an_ordered_input_sets_the_inputs_of_all_levels_up_to_its_own():
    read = Read(TABLE)
    inputs = read.schema.decode(read.rows[0])[:, read.schema.places["size"]]
    np.testing.assert_array_equal(inputs, np.tri(3)[TABLE["size"].cat.codes])
    np.testing.assert_array_equal(
        Read(TABLE, order="size").tasks.times, TABLE["size"].cat.codes + 1
    )


@quick_fits(all_folds=True)
def test_an_ordered_target_is_a_rating_with_its_own_names(tmp_path):
    auto.fit(TABLE, target="size", **OPTIONS | {"method": "mixed+ordered"}, workdir=tmp_path)
    support = TABLE[:5].astype({"size": str})
    predicted = auto.predict(tmp_path, support=support, query=TABLE[5:10].drop(columns="size"))
    assert predicted.filter(like="probability").columns.tolist() == [
        f"probability_{name}" for name in SIZES
    ]
    assert predicted.prediction.tolist() == TABLE["size"][5:10].tolist()
    np.testing.assert_allclose(
        predicted.expected_value, TABLE["size"].cat.codes[5:10] + 1, atol=0.5
    )


def test_values_that_share_a_label_stay_apart(tmp_path):
    labels = {"plot": dict.fromkeys(range(12), "Springfield")}
    numbered = PLOTS.assign(plot=PLOTS.index // 10 * 1.0)
    pyreadstat.write_dta(numbered, tmp_path / "t.dta", variable_value_labels=labels)
    assert len(Read(tmp_path / "t.dta").tasks.names) == 12


def test_spss_gives_its_labels_and_its_order_and_not_its_missing_codes(tmp_path):
    coded = TABLE.assign(soil=1.0 * (SOILS == "sand"), size=TABLE["size"].cat.codes * 10.0)
    pyreadstat.write_sav(
        coded.assign(sun=PLOTS.sun.mask(MARKED_ROWS, 8.0005)),
        tmp_path / "t.sav",
        variable_value_labels={
            "soil": {0: "clay", 1: "sand"},
            "size": dict(zip((0, 10, 20), SIZES, strict=True)),
            "sun": {8.0005: "not measured"},
        },
        missing_ranges={"sun": [8.0005]},
        variable_measure={"size": "ordinal"},
    )
    Read(tmp_path / "t.sav").assert_as(Read(TABLE.assign(sun=PLOTS.sun.mask(MARKED_ROWS))))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.dta", lambda frame, path: frame.to_stata(path, write_index=False)),
        ("t.xpt", pyreadstat.write_xport),
    ],
)
def test_stata_and_sas_files_are_read_and_their_damage_is_named(tmp_path, name, write):
    table = TABLE.drop(columns="size").assign(sun=PLOTS.sun.mask(MARKED_ROWS))
    write(table.astype({"soil": str}) if name == "t.xpt" else table, path := tmp_path / name)
    Read(path).assert_as(Read(table))
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(md.InputError, match=f"Cannot read .*{name}"):
        Read(path)
