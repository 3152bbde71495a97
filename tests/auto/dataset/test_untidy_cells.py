"""Cells as people type them give what their clean twins do, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest
from plots import MARKED_ROWS, PLOTS, ROWS, STEP, Read, saved

import metadeconf as md
from metadeconf.auto.dataset.features import CategoryColumn

SECONDS = (PLOTS.rain * 100).round().astype(int)
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(SECONDS, unit="D")
GRADES = pd.Series(np.where(PLOTS.rain > 5, "good", "poor"))
RAIN = PLOTS.rain.astype(str)
GERMAN = [
    "Jan.",
    "Feb.",
    "März",
    "Apr.",
    "Mai",
    "Juni",
    "Juli",
    "Aug.",
    "Sept.",
    "Okt.",
    "Nov.",
    "Dez.",
]


def clock(pattern, seconds=SECONDS):
    return [pattern.format(h=s // 3600, m=s // 60 % 60, s=s % 60) for s in seconds]


def assert_twins(tmp_path, column, messy, clean, **options):
    read = Read(saved(tmp_path / "messy.csv", PLOTS.assign(**{column: messy})), **options)
    read.assert_as(Read(PLOTS.assign(**{column: clean})))
    return read


@pytest.mark.parametrize("column", ["sun", "crop"])
@pytest.mark.parametrize(
    ("messy", "clean"),
    [
        (RAIN + " kg", PLOTS.rain),
        (RAIN.str.replace(".", ",") + "°C", PLOTS.rain),
        (RAIN + np.where(MARKED_ROWS, " MG/L", " mg/L"), PLOTS.rain),
        ((RAIN + " kg").mask(MARKED_ROWS, (SECONDS * 10).astype(str) + "g"), PLOTS.rain),
        ((RAIN + " m²").mask(MARKED_ROWS, RAIN), PLOTS.rain),
        (RAIN.mask(MARKED_ROWS, RAIN + " mm"), PLOTS.rain),
        ("CHF " + RAIN, PLOTS.rain),
        (RAIN + np.where(MARKED_ROWS, " gr", " g"), PLOTS.rain),
        (RAIN + " K", PLOTS.rain),
        ("$" + RAIN + "K", PLOTS.rain * 1000),
        (RAIN + np.where(MARKED_ROWS, "°S", "°N"), PLOTS.rain.mask(MARKED_ROWS, -PLOTS.rain)),
        (RAIN + "° W", -PLOTS.rain),
        (RAIN + np.where(MARKED_ROWS, " S", " N"), PLOTS.rain.mask(MARKED_ROWS, -PLOTS.rain)),
        (RAIN + "%", PLOTS.rain / 100),
        ((RAIN + "%").mask(MARKED_ROWS, (PLOTS.rain / 100).round(4).astype(str)), PLOTS.rain / 100),
        (
            (SECONDS / 10).astype(str).mask(MARKED_ROWS, (SECONDS / 10).astype(str) + " %"),
            SECONDS / 10,
        ),
        (RAIN.mask(MARKED_ROWS, RAIN + "%"), PLOTS.rain),
        ((RAIN + "%").mask(MARKED_ROWS, RAIN), PLOTS.rain),
        ((RAIN + "k").mask(MARKED_ROWS, (SECONDS * 10).astype(str)), SECONDS * 10),
        (
            RAIN.mask(MARKED_ROWS, RAIN.str.translate(str.maketrans("12345", "１２３４５"))),
            PLOTS.rain,
        ),
        (clock("{h}:{m:02}:{s:02}"), SECONDS),
        (clock("{m}:{s:02}"), SECONDS),
        (clock("{m} min {s} s"), SECONDS),
        (clock("PT{m}M{s}S"), SECONDS),
        (pd.to_timedelta(SECONDS * 300, unit="s"), SECONDS * 300),
        (
            [text.removeprefix("0:") for text in clock("{h}:{m:02}:{s:02}", SECONDS * 7)],
            SECONDS * 7,
        ),
        (
            (pd.Timestamp(0) + pd.to_timedelta(SECONDS, unit="min")).dt.strftime("%I:%M %p"),
            SECONDS * 60,
        ),
        *(
            (PLOTS.rain.mask(MARKED_ROWS, code), PLOTS.rain.mask(MARKED_ROWS))
            for code in (-999, -99, -9999.9, 1e20)
        ),
        (
            RAIN.mask(
                MARKED_ROWS, np.resize(["-99", "-999", "#DIV/0!", ".a", r"\N"], len(MARKED_ROWS))
            ),
            PLOTS.rain.mask(MARKED_ROWS),
        ),
    ],
)
def test_amounts_in_any_notation(tmp_path, column, messy, clean):
    assert_twins(tmp_path, column, messy, clean)


@pytest.mark.parametrize(
    ("messy", "clean"),
    [
        (RAIN.mask(PLOTS.rain < 3, "<3").mask(PLOTS.rain > 7, "≥ 7"), PLOTS.rain.clip(3, 7)),
        (RAIN.mask(PLOTS.rain > 3, ">3") + " nM", PLOTS.rain.clip(0, 3)),
        (RAIN.mask(PLOTS.rain > 8, "8+"), PLOTS.rain.clip(0, 8)),
        (DAYS.dt.strftime("%d%b%Y").str.lower(), DAYS),
        (
            DAYS.dt.strftime("%d%b%y:00:00:00")
            .str.upper()
            .str.replace(r"(2\d):", r"20\1:", regex=True),
            DAYS,
        ),
        (DAYS.dt.strftime("%a %b %d 00:00:00 %Y"), DAYS),
        (DAYS.astype(str).mask(MARKED_ROWS, "9999-12-31"), DAYS.mask(MARKED_ROWS)),
        (DAYS.dt.to_period("W"), DAYS.dt.to_period("W").dt.start_time),
        (DAYS.dt.strftime("%Y年%m月%d日"), DAYS),
        ([f"{day.day}. {GERMAN[day.month - 1]} {day.year}" for day in DAYS], DAYS),
        (DAYS.dt.to_period("Q").astype(str), DAYS.dt.to_period("Q").dt.start_time),
        (DAYS.dt.to_period("Q").dt.strftime("Q%q %Y"), DAYS.dt.to_period("Q").dt.start_time),
        (DAYS.astype(str).mask(MARKED_ROWS, (SECONDS + 43831).astype(str)), DAYS),
        (
            GRADES.mask(MARKED_ROWS, np.resize(["NA", "?", "."], len(MARKED_ROWS))),
            GRADES.mask(MARKED_ROWS),
        ),
        (GRADES.mask(MARKED_ROWS, " " + GRADES.str.upper() + "."), GRADES),
        (
            GRADES.map({"good": "yes", "poor": "no"}).mask(
                MARKED_ROWS, (GRADES == "good").astype(str)
            ),
            GRADES == "good",
        ),
    ],
)
def test_inputs_as_bounds_dates_and_categories(tmp_path, messy, clean):
    assert_twins(tmp_path, "sun", messy, clean)


@pytest.mark.parametrize(
    "cells",
    [
        ["10A", "10B", "11C"],
        ["1st", "2nd", "3rd"],
        ["<18", "18-65", ">65"],
        ["1", "2", "3+"],
        ["1:10", "1:20", "1:40"],
        ["PEN1", "PEN2"],
        ["May", "June"],
        ["2006/07", "2011/12", "2012/13"],
        ["1-2-3", "1-2-4"],
        ["[0, 10]", "[10, 20]"],
    ],
)
def test_names_with_digits_stay_categories(cells):
    (column,) = Read(PLOTS.assign(sun=np.resize(cells, len(PLOTS)))).schema.categories
    assert column == CategoryColumn("sun", sorted(cell.lower() for cell in cells))


@pytest.mark.parametrize(
    "values",
    [
        np.arange(120) % 100,
        np.where(np.arange(120) == 5, 99, STEP),
        np.resize([-1, 0, 1], 120),
        np.resize([0, 1, 2, 5, 10, 88], 120),
        np.where(MARKED_ROWS, -2, PLOTS.crop - 22),
        np.where(np.arange(120) == 5, -97, SECONDS * 3),
        np.resize([9.99, 19.99, 99.99], 120),
        np.arange(120) * 20 - 999,
        np.arange(120) % 12 - 9,
        np.arange(120) % 4 - 9,
        np.resize([-9, -8, -7, -6, -5, 0], 120),
    ],
)
def test_a_real_value_that_looks_like_a_code_is_kept(values):
    (_, column) = Read(PLOTS.assign(sun=values)).schema.numbers
    assert not column.has_gaps


@pytest.mark.parametrize("column", ["sun", "crop"])
@pytest.mark.parametrize("code", [-9, 99, 999, 9999.9])
def test_a_code_that_could_be_real_is_asked_about(tmp_path, column, code):
    coded = (SECONDS % 5).mask(MARKED_ROWS, code)
    with pytest.raises(md.InputError, match=rf"--missing={column}={code}; if it is real"):
        Read(PLOTS.assign(**{column: coded}))
    assert_twins(tmp_path, column, coded, coded.mask(MARKED_ROWS), missing=[f"{column}={code}"])
    assert "missing" not in Read(PLOTS.assign(**{column: coded}), missing=[]).notes.replace(
        "--missing", ""
    )


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (np.where(MARKED_ROWS, "₹", "$") + RAIN, "one currency"),
        (np.where(STEP % 2, "CHF ", "USD ") + RAIN, "one unit or currency"),
        (RAIN + np.where(MARKED_ROWS, " mW", " MW"), "in one unit"),
        (RAIN + np.where(STEP % 2, " kg", " m"), "in one unit"),
        (RAIN + np.resize([" kg", " lb", ""], 120), "bare numbers could be in either"),
        (RAIN.mask(MARKED_ROWS, RAIN + "M"), "in one unit"),
        (
            ((PLOTS.rain / 10).round(2).astype(str) + "%").mask(MARKED_ROWS, "0.7"),
            "fraction or a perc",
        ),
        (pd.Series(clock("{m} min {s} s")).mask(MARKED_ROWS, "45m"), "in one unit"),
        ((SECONDS * 100).mask(STEP + MARKED_ROWS == 4, -999), "--missing=sun=-999"),
        (DAYS.dt.strftime("%Y-%m-%d").mask(MARKED_ROWS, "2020-21-08"), "another order"),
        (pd.Series(clock("{m}:{s:02}")).mask(MARKED_ROWS, "1:02:03"), "hours or minutes"),
    ],
)
def test_amounts_of_two_readings_are_refused(cells, message):
    with pytest.raises(md.InputError, match=message):
        Read(PLOTS.assign(sun=cells))


def test_a_class_called_na_is_asked_about():
    regions = PLOTS.assign(crop=np.resize(["EU", "AS", "NA"], 120))
    with pytest.raises(md.InputError, match="if NA is a class"):
        Read(regions)
    found = [Read(regions, missing=missing).tasks.ways for missing in ([], ["NA"])]
    assert found == [3, 2]


def test_levels_keep_their_case_where_it_means_something():
    genes = np.resize(["AA", "Aa", "aa"], 120)
    Read(PLOTS.assign(sun=genes)).assert_as(Read(PLOTS.assign(sun=np.resize(["a", "b", "c"], 120))))
    kinds = [f"{first}{second}" for first in "aAbB" for second in "cCdD"]
    (grouping,) = Read(PLOTS.assign(sun=np.resize(kinds, 120))).schema.groupings
    assert grouping.levels == sorted(kinds)


@pytest.mark.parametrize(
    ("first", "step", "pattern", "options"),
    [
        ("2019-06-01", "MS", "%m.%Y", {}),
        ("2019-06-01", "MS", "%m/%Y", {}),
        ("2019-06-01", "MS", "%Y/%m", {}),
        ("2019-06-01", "9D", "%Y%m%d", {"date_format": "%Y%m%d"}),
        ("2019-06-01", "MS", "%b-%y", {"date_format": "%b-%y"}),
        ("2022-06-20", "5D", "%y-%m-%d", {"date_format": "%y-%m-%d"}),
        ("1995-06-20", "200D", "%y-%m-%d", {"date_format": "%y-%m-%d"}),
        ("1965-03-25", "1461D", "%m/%d/%y", {}),
        ("1965-03-25", "1461D", "%d-%b-%y", {}),
        ("1965-03-05", "1461D", "%m/%d/%y", {"date_format": "%m/%d/%y"}),
    ],
)
def test_dates_keep_their_order(tmp_path, first, step, pattern, options):
    days = pd.date_range(first, periods=ROWS, freq=step)[STEP]
    expected = (days - pd.Timestamp(0)).days
    path = saved(tmp_path / "t.csv", PLOTS.assign(t=days.strftime(pattern)))
    for data in (path, pd.read_csv(path)):
        np.testing.assert_array_equal(Read(data, order="t", **options).tasks.times, expected)


@pytest.mark.parametrize(
    ("first", "step", "pattern", "message"),
    [
        ("2022-06-20", "5D", "%y-%m-%d", "two readings; give --date-format"),
        ("1932-03-25", "1461D", "%m/%d/%y", "century of this year"),
    ],
)
def test_dates_whose_order_is_in_doubt_are_refused(first, step, pattern, message):
    with pytest.raises(md.InputError, match=message):
        Read(PLOTS.assign(t=pd.date_range(first, periods=ROWS, freq=step)[STEP].strftime(pattern)))


def test_serials_are_dates_under_a_dates_header_alone():
    serials = SECONDS + 43831
    Read(PLOTS.assign(visit_date=serials)).assert_as(Read(PLOTS.assign(visit_date=DAYS)))
    assert not Read(PLOTS.assign(pay_per_day=serials, candidate=serials)).schema.times


def test_a_date_format_takes_no_prices_and_lets_no_date_contradict_it():
    table = PLOTS.assign(date=DAYS.dt.strftime("%Y%m%d"), price=200_000 + 111 * SECONDS)
    assert [column.name for column in Read(table, date_format="%Y%m%d").schema.times] == ["date"]
    with pytest.raises(md.InputError, match="another order"):
        Read(PLOTS.assign(date=DAYS.dt.strftime("%m/%d/%Y")), date_format="%d/%m/%Y")


def test_ids_that_a_spreadsheet_has_rounded_are_refused():
    with pytest.raises(md.InputError, match="has rounded this id"):
        Read(PLOTS.assign(plot=[f"1.2345{row // 20}E+17" for row in PLOTS.index]))


def test_a_dilution_series_keeps_its_strongest_standard():
    assert len(Read(PLOTS.assign(crop=1000 / 2.0**STEP)).rows[0]) == len(PLOTS)


def test_a_doubtful_code_is_named_and_the_flag_settles_it(tmp_path):
    zeroed, clean = PLOTS.crop.mask(MARKED_ROWS, 0), PLOTS.crop.mask(MARKED_ROWS)
    assert "--missing=crop=0 " in Read(PLOTS.assign(crop=zeroed)).notes
    assert_twins(tmp_path, "crop", zeroed, clean, missing=["Crop=0"])
    assert_twins(
        tmp_path, "crop", PLOTS.crop.astype(str).mask(MARKED_ROWS, "ND"), clean, missing=["nd"]
    )
    assert "--missing=sun=-1 " in Read(PLOTS.assign(sun=PLOTS.sun.mask(MARKED_ROWS, -1))).notes
    coded = PLOTS.assign(crop=PLOTS.crop.mask(MARKED_ROWS, -999))
    assert "'-999.0'" in Read(coded).notes
    assert Read(coded, missing=[]).rows[1].size == len(PLOTS)


@pytest.mark.parametrize(
    ("messy", "clean"),
    [
        (
            GRADES.mask(MARKED_ROWS, np.resize([".", "?", "#NULL!", "-"], len(MARKED_ROWS))),
            GRADES.mask(MARKED_ROWS),
        ),
        (GRADES.mask(MARKED_ROWS, GRADES.str.title()), GRADES),
        (GRADES.map({"good": "+", "poor": "-"}), GRADES),
        (GRADES.map({"good": "<=50K", "poor": ">50K"}), GRADES),
        (GRADES.map({"good": "K", "poor": "Na"}), GRADES),
        ((SECONDS % 5).mask(MARKED_ROWS, -99), (SECONDS % 5).mask(MARKED_ROWS)),
        ((SECONDS % 5).astype(str) + " stars", SECONDS % 5),
    ],
)
def test_classes_in_any_notation(tmp_path, messy, clean):
    assert_twins(tmp_path, "crop", messy, clean)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("<" + RAIN, "Every label of 'crop' is a bound"),
        (RAIN.mask(PLOTS.rain > 3, "ND"), r"'ND'.*must be a number"),
        (RAIN + " ± 0.1", "seldom repeat.*--objective=classification"),
        (RAIN + np.where(STEP % 2, " kg", " m"), "in one unit"),
    ],
)
def test_amounts_that_cannot_be_read_never_become_classes(labels, message):
    with pytest.raises(md.InputError, match=message):
        Read(PLOTS.assign(crop=labels))


@pytest.mark.parametrize(
    ("messy", "clean"),
    [
        (
            PLOTS["plot"].mask(MARKED_ROWS, np.resize(["NA", "null", "?"], len(MARKED_ROWS))),
            PLOTS["plot"].mask(MARKED_ROWS),
        ),
        (PLOTS["plot"].mask(STEP > 0), PLOTS["plot"]),
        (PLOTS["plot"].mask(STEP > 0, '"'), PLOTS["plot"]),
        (PLOTS["plot"].mask(MARKED_ROWS, PLOTS["plot"].str.upper()), PLOTS["plot"]),
    ],
)
def test_tasks_in_any_notation(tmp_path, messy, clean):
    assert_twins(tmp_path, "plot", messy, clean)


def test_namibia_is_a_task_and_ids_keep_their_case():
    countries = ["AO", "BW", "NA", "ZA", "ZM", "ZW", "MW", "MZ", "KE", "TZ", "aB1x", "aB1X"]
    read = Read(PLOTS.assign(plot=np.repeat(countries, ROWS)))
    assert read.tasks.names == sorted(countries)
    assert "10 rows taken as a name" in read.notes


def test_genotypes_keep_their_case_and_nat_is_a_name():
    kinds = ["AABB", "AaBb", "Aabb", "Nat", "aabb"]
    assert Read(PLOTS.assign(crop=np.resize(kinds, 120))).tasks.targets[0].classes == kinds


def test_an_outer_and_an_inner_name_may_each_be_written_once():
    farms, pens = np.divmod(PLOTS.index // ROWS, 3)
    once = PLOTS.assign(farm=farms.where(PLOTS.index % (3 * ROWS) == 0), plot=pens.where(STEP == 0))
    assert np.bincount(Read(once, task="farm,plot").tasks.owners).tolist() == [ROWS] * 12


def test_a_centre_point_at_the_end_of_each_task_is_no_summary():
    x = np.resize([0, -2, -1, 1, 2, -3, 3, -4, 4, 0], 120)
    assert len(Read(PLOTS.assign(sun=x, crop=30.5 + x)).rows[0]) == 120


def test_tasks_without_a_group_are_not_linked():
    farms = pd.Series(np.repeat(["east", "west", *["NA"] * 4], 2 * ROWS))
    assert Read(PLOTS.assign(farm=farms), group="farm").tasks.units.tolist() == [
        0,
        0,
        1,
        1,
        *range(2, 10),
    ]


def test_two_columns_name_a_task_together():
    farm, pen = np.repeat(
        [["1", "11", "1,1", "2"] * 3, [*["11"] * 4, *["1"] * 4, *["1,1"] * 4]], ROWS, axis=1
    )
    read = Read(PLOTS.drop(columns="plot").assign(farm=farm, pen=pen), task="farm,Pen")
    assert np.bincount(read.tasks.owners).tolist() == [ROWS] * 12
    assert list(read.schema.places) == ["rain", "sun"]


@pytest.mark.parametrize(("summary", "word"), [("sum", "Total"), ("mean", "Average"), ("sum", "Σ")])
def test_a_tasks_totals_are_not_trained_on(summary, word):
    beds = PLOTS.assign(bed=[f"bed{step % 3}" for step in STEP])
    totals = PLOTS.groupby("plot", as_index=False).agg(summary).round(2).assign(bed=word)
    read = Read(pd.concat([beds, totals]).sort_values("plot", kind="stable"))
    read.assert_as(Read(beds))
    assert "12 rows with the total or the mean" in read.notes


def test_a_row_that_is_only_called_total_is_used_and_named():
    read = Read(PLOTS.assign(kind=np.where(STEP == ROWS - 1, "total", "part")))
    assert len(read.rows[0]) == len(PLOTS)
    assert "12 rows that may sum up others" in read.notes


def test_the_order_may_be_the_only_input_and_have_a_unit():
    growth = PLOTS[["plot", "crop"]].assign(week=STEP)
    Read(growth.assign(week=[f"{step} wk" for step in STEP]), order="week").assert_as(
        Read(growth, order="week")
    )
