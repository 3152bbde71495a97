"""New tasks may be saved otherwise than the fitted table was, and are read as it was."""

import errno
import io
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import quick_fits
from plots import MARKED_ROWS, PLOTS, ROWS, STEP, saved

import metadeconf as md
from metadeconf import auto
from metadeconf.auto.dataset.features import NumberColumn
from metadeconf.auto.dataset.notation import Notation
from metadeconf.auto.io.table import Table
from metadeconf.auto.model.migrations.reading import EarlierNotation
from metadeconf.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::metadeconf.auto.DataWarning")

TABLE = PLOTS.assign(
    farm=np.repeat(["north", "south"] * 6, ROWS),
    plot=[f"{row // (2 * ROWS) + 1:03}" for row in PLOTS.index],
    rain=PLOTS.rain.astype(str) + " mm",
    roofed=PLOTS.rain < 3,
    drained=(PLOTS.rain > 7).astype(int),
    bed=[f"{int(rain) // 3:02}" for rain in PLOTS.rain],
    łąka=list(PLOTS[["rain", "sun"]].to_numpy()),
)
SUPPORT, QUERY = (TABLE[: 2 * ROWS][(STEP[: 2 * ROWS] < 5) == early] for early in (True, False))
OPTIONS = {"task": ["farm", "plot"], "target": "crop", "method": "mixed"}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    with quick_fits():
        auto.fit(TABLE, verbose=False, **OPTIONS).save(folder := tmp_path_factory.mktemp("fit"))
    return auto.load(folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.assign(plot=1, farm=rows.farm.str.upper()),
        lambda rows: rows.assign(roofed=rows.roofed.astype(int), bed=rows.bed.astype(int)),
        lambda rows: rows.assign(drained=np.where(rows.drained, "TRUE", "FALSE")),
        lambda rows: rows.assign(rain=[f"{rain / 10:.3f} cm" for rain in PLOTS.rain[rows.index]]),
        lambda rows: rows.assign(rain=PLOTS.rain),
        lambda rows: rows.drop(columns="plot").set_index("farm"),
    ],
)
def test_a_query_that_was_saved_otherwise_gets_the_same_predictions(fitted, change):
    predictions = fitted.predict(support=SUPPORT, query=change(QUERY))
    pd.testing.assert_frame_equal(predictions.iloc[:, :-1], change(QUERY))
    expected = fitted.predict(support=SUPPORT, query=QUERY).prediction
    np.testing.assert_allclose(predictions.prediction, expected, atol=1e-4)
    np.testing.assert_allclose(predictions.prediction, QUERY.crop, atol=1)


def test_codes_and_totals_in_a_support_set_are_not_adapted_to(fitted):
    expected = fitted.predict(support=SUPPORT, query=QUERY).prediction
    total = SUPPORT[:1].assign(bed="Total", crop=SUPPORT.crop[:5].sum())
    littered = pd.concat(
        [SUPPORT, total, SUPPORT[:1].assign(crop=-999), SUPPORT[-1:].assign(crop=0)]
    )
    predictions = fitted.predict(support=littered, query=QUERY, missing="crop=0")
    np.testing.assert_allclose(predictions.prediction, expected, atol=1e-4)


def read(notation, *cells):
    table = Table("t", pd.DataFrame({"v": cells}))
    return notation.read(table, table.cells("v")).values.tolist()


@pytest.mark.parametrize("cell", ["-3", "99", "7 lb", "-999", "50%"])
def test_a_cell_is_read_alike_whatever_stands_beside_it(cell):
    notation = Notation("kg", known_range=[0.5, 9], codes=[])
    first, *others = (read(notation, cell, *rest)[0] for rest in ([], [cell] * 5, ["8 g", "100"]))
    np.testing.assert_array_equal(others, first)


@pytest.mark.parametrize(
    ("notation", "cell", "message"),
    [
        (Notation("", known_range=[50, 120], codes=[]), "70 lb", "have no unit"),
        (Notation("kg", known_range=[50, 120], codes=[]), "70 cm", "are in kg"),
        (Notation("", known_range=[5, 50], codes=[], currency="$"), "€20", "one currency"),
        (Notation("", known_range=[5, 50], codes=[]), "9999", "--missing=v=9999"),
        (Notation("%", known_range=[0.002, 0.09], codes=[]), "0.8", "fraction or a percentage"),
        (Notation("%", known_range=[0.9, 1.5], codes=[]), "1.2", "fraction or a percentage"),
        (Notation("min", known_range=[60, 150], codes=[]), "1:30", "are in min"),
    ],
)
def test_a_new_cell_of_two_readings_is_refused(notation, cell, message):
    with pytest.raises(md.InputError, match=message):
        read(notation, cell)


def test_a_fit_of_format_2_reads_such_cells_as_it_was_trained_to():
    earlier = EarlierNotation("", known_range=[0, 100], codes=[-9])
    found = read(earlier, "45%", "70 lb", "9999", "-9", "<45%")
    np.testing.assert_array_equal(found, [0.45, 70, np.nan, np.nan, 0.45])
    assert read(EarlierNotation("", known_range=[30, 60], codes=[]), "45%") == [45]
    assert read(Notation("", known_range=[0, 100], codes=[], in_points=True), "45%") == [45]


@quick_fits()
def test_a_column_does_not_stand_in_for_one_that_differs_by_case():
    table = PLOTS.rename(columns={"rain": "t", "sun": "T"})
    results = auto.fit(table, task="plot", target="crop", method="mixed", verbose=False)
    with pytest.raises(md.InputError, match="lacks the input columns 'T'"):
        results.predict(support=table, query=table.drop(columns="T"))


def test_a_text_query_keeps_its_ids_and_gets_its_numbers_in_a_sheet(fitted, tmp_path):
    extra = {"n": 7, "price": "1,234.50", "zip": "01234", "card": "1" * 18, "remark": "=1+1"}
    query = saved(tmp_path / "q.csv", QUERY.assign(**extra))
    for name in ("out.xlsx", "out.parquet"):
        fitted.predict(support=SUPPORT, query=query, out=tmp_path / name)
    header, cells, *_ = openpyxl.load_workbook(tmp_path / "out.xlsx").active.rows
    assert "f" not in {cell.data_type for cell in cells}
    sheet = {name.value: cell.value for name, cell in zip(header, cells, strict=True)}
    first = QUERY.iloc[0]
    expected = extra | {"price": 1234.5, "plot": "001", "sun": first.sun, "rain": first.rain}
    for row in (sheet, pd.read_parquet(tmp_path / "out.parquet").iloc[0]):
        assert {name: row[name] for name in expected} == expected


def test_formulas_in_a_query_are_kept_as_text(fitted, tmp_path):
    QUERY.assign(twice="=C2*2").to_excel(tmp_path / "q.xlsx", index=False)
    assert set(fitted.predict(support=SUPPORT, query=tmp_path / "q.xlsx").twice) == {"=C2*2"}


def test_a_column_of_format_1_reads_bare_numbers_alone_and_takes_no_code():
    column = NumberColumn("v", False, center=0, spread=1000, has_gaps=True, notation=Notation())
    table = Table("t", pd.DataFrame({"v": ["-999", "<3", "5 mm", "2"]}))
    np.testing.assert_allclose(
        column.read(table), [[-0.999, 0], [np.nan, 1], [np.nan, 1], [0.002, 0]]
    )


@quick_fits(audit=True)
def test_a_full_disk_is_named_and_the_same_command_resumes_on_any_terminal(tmp_path, monkeypatch):
    data = saved(tmp_path / "t.csv", PLOTS.assign(łąka=MARKED_ROWS * 1.5))
    command = ["fit", str(data), "--task=plot", "--target=crop", "--method=mixed"]
    command.append(f"--workdir={tmp_path / 'fit'}")

    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(np, "savez", fail)
        main(command)
    assert "(No space left on device); free some space, and run the same" in stop.value.code
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    main(command)
    terminal.seek(0)
    assert r"\u0142\u0105ka" in terminal.read()
