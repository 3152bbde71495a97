"""Tables give the same values however they were saved, or a message that names the cause."""

import csv
import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import metadeconf as md
from metadeconf.auto.dataset.names import as_names
from metadeconf.auto.dataset.pictures import load_images
from metadeconf.auto.io import limits
from metadeconf.auto.io.dates import as_days
from metadeconf.auto.io.delimited import read_delimited
from metadeconf.auto.io.numbers import as_numbers
from metadeconf.auto.io.reading import Dialect, open_table
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text
from metadeconf.auto.io.writing import writer_for

CLEAN = pd.DataFrame({"site id": ["007", "Köln"], "value": [1234.5, np.nan]})
TEXT = "site id,value\n007,1234.5\nKöln,\n"


def opened(path, decimal=None):
    return open_table(path, "The data", ["site id", "value"], Dialect(decimal))


def assert_clean(table):
    assert as_text(table.cells("site id")).tolist() == ["007", "Köln"]
    np.testing.assert_array_equal(as_numbers(table, table.cells("value")).values, [1234.5, np.nan])


def column(*cells, **options):
    table = Table("t.csv", pd.DataFrame({"v": list(cells)}), **options)
    return table, table.cells("v")


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r").encode(),
        (TEXT + TEXT.splitlines()[0] + "\n").encode(),
        "sep=;\r\n VALUE ;other;Site_ID\r\n1.234,5;x;007\r\n;;\r\nNA;y;Köln\r\n".encode(),
        'value\nResults, 2021\n\n"site\nid"\t"value"\n"007"\t 1 234.5\n\nKöln \t\n'.encode(),
        'site id, value,\n007, "$1,234.50",\nKöln\n'.encode(),
    ],
)
def test_text_reads_the_same_however_it_was_saved(content):
    assert_clean(read_delimited("t.csv", content, ["site id", "value"]))


def as_workbook(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["nothing"]}).to_excel(book, sheet_name="cover")
        CLEAN.to_excel(book, sheet_name="data", startrow=3, startcol=1, index=False)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        (
            "t.TSV.gz",
            lambda path: path.write_bytes(gzip.compress(TEXT.replace(",", "\t").encode())),
        ),
        ("t.parquet", lambda path: CLEAN.set_index("site id").to_parquet(path)),
        ("t.xlsx", as_workbook),
        ("t.npz", lambda path: np.savez(path, site_id=["007", "Köln"], value=CLEAN.value)),
    ],
)
def test_each_format_reads_the_same_and_its_truncation_is_named(tmp_path, name, save):
    path = tmp_path / name
    save(path)
    assert_clean(opened(path))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(md.InputError, match=f"Cannot read .*{name}"):
        opened(path)


@given(
    st.lists(st.tuples(*[st.text('ab,;"\n é', min_size=1)] * 2), max_size=5),
    st.sampled_from(",;\t"),
)
def test_whatever_the_csv_module_writes_is_read_back(rows, separator):
    rows = [(f"x{first}", f"y{second}") for first, second in rows]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([("one", "two"), *rows])
    table = read_delimited("t.csv", text.getvalue().encode(), ["one", "two"])
    assert list(table.frame.itertuples(index=False, name=None)) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"site id,amount\na,1\n", "no column 'value'; its columns are 'site id', 'amount'"),
        (b"site id,value\na,1\n\nb", "Line 4 of t.csv is cut short"),
        (b"site id,value\na,1,5\n", "Line 2 .* 3 cells"),
        (b'site id,value\na,"1\n"b,c",2\nd,3\n', "Line 2 "),
        (b'site id,value\na,"12', "Line 2 of t.csv is cut short"),
        (b"1\t1\t0.5\n2\t1\t0.7\n", "seems to have no header"),
        (b"site id,value,value\na,1,2\n", "2 columns named 'value'"),
    ],
)
def test_a_bad_table_gets_the_line_and_the_cause(content, message):
    with pytest.raises(md.InputError, match=message):
        read_delimited("t.csv", content, ["site id", "value"]).cells("value")


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        (["1.234", "2.5"], {}, [1.234, 2.5]),
        (["1.234", "2,5"], {}, [1234, 2.5]),
        (["1,234", "2.5"], {}, [1234, 2.5]),
        (["1,234", "0,125"], {}, [1.234, 0.125]),
        (["1.234"], {}, [1.234]),
        (["1.234"], {"decimal": "comma"}, [1234]),
        (["1,234"], {"decimal": "comma"}, [1.234]),
        ([1.234, "2,5"], {}, [1.234, 2.5]),
        (["1.5-", "2", "7-"], {}, [-1.5, 2, -7]),
        (["−2", "(3)", "12%", "1'000", "1,5E-1", "5 €"], {}, [-2, -3, 0.12, 1000, 0.15, 5]),
    ],
)
def test_decimal_marks_and_signs(cells, options, values):
    assert as_numbers(*column(*cells, **options)).values.tolist() == values


def test_a_doubtful_mark_follows_the_other_columns_or_is_refused():
    table = read_delimited("t.csv", b"a;b\n1.250;0,5\n", ["a"])
    assert as_numbers(table, table.cells("a")).values.tolist() == [1250]
    table = read_delimited("t.csv", b"a;b\n7;1\n1.250;5\n", ["a"])
    with pytest.raises(md.InputError, match=r"t.csv, row 3, column 'a', '1.250'.*--decimal"):
        as_numbers(table, table.cells("a"))


def test_blanks_differ_from_words():
    values, words = as_numbers(*column("1", "", "N/A", "high", "inf", "1e999"))
    assert np.isnan(values[1:]).all()
    assert words.tolist() == [False, False, False, True, True, True]


@pytest.mark.parametrize(
    "cells",
    [
        ["1970-02-01", "1970-01-13"],
        ["01/02/1970", "13/01/1970"],
        ["Sun 01/02/1970", "Tuesday, 13/01/1970"],
        ["2/1/1970", "1/13/1970"],
        ["01.02.1970", "13.01.1970"],
        ["1 Feb 1970", "January 13, 1970"],
        ["1970-02-01T01:00:00+01:00", "1970-01-13 00:00"],
        pd.to_datetime(["1970-02-01", "1970-01-13"]),
    ],
)
def test_dates_in_any_spelling(cells):
    assert as_days(*column(*cells)).values.tolist() == [31, 12]


def test_a_doubtful_date_is_refused():
    with pytest.raises(md.InputError, match="'01/02/2024': this date has two readings"):
        as_days(*column("01/01/2024", "01/02/2024"))


def test_arrays_of_objects_are_not_unpickled(tmp_path):
    np.savez(tmp_path / "t.npz", value=np.array([{}], object))
    with pytest.raises(md.InputError, match="holds Python objects"):
        opened(tmp_path / "t.npz")


@pytest.mark.parametrize("unit", ["bytes", "rows", "columns", "cells"])
@pytest.mark.parametrize("ending", [".csv", ".csv.gz", ".parquet", ".xlsx"])
def test_a_table_past_a_limit_is_refused(tmp_path, monkeypatch, unit, ending):
    path = tmp_path / f"t{ending}"
    writer_for(path)(pd.concat([CLEAN] * 40))
    monkeypatch.setitem(limits.MOST, unit, 1)
    with pytest.raises(md.InputError, match=f"limit of 1 {unit}"):
        opened(path)


def test_no_text_is_written_as_a_formula(tmp_path):
    frame = pd.DataFrame({"=A1": ["=1+1", "@x", "-2+cmd", "-3.5", "+", "007"]})
    for name in ("t.csv", "t.xlsx"):
        writer_for(tmp_path / name)(frame)
    expected = ["'=A1", "'=1+1", "'@x", "'-2+cmd", "-3.5", "+", "007"]
    assert (tmp_path / "t.csv").read_text().split() == expected
    cells = openpyxl.load_workbook(tmp_path / "t.xlsx").active["A"]
    assert [cell.value for cell in cells] == ["=A1", *frame["=A1"]]
    assert {cell.data_type for cell in cells} == {"s"}


def test_a_linked_folder_is_read_once(tmp_path):
    for folder in ("elsewhere", "images/dog"):
        (tmp_path / folder).mkdir(parents=True)
        Image.new("L", (3, 3)).save(tmp_path / folder / "a.png")
    for link, target in {"cat": "elsewhere", "alias": "images/dog", "dog/up": "images"}.items():
        (tmp_path / "images" / link).symlink_to(tmp_path / target)
    assert opened(tmp_path / "images").cells("file").tolist() == ["cat/a.png", "dog/a.png"]


def test_images_of_any_size_and_mode_are_read_and_a_corrupt_one_is_named(tmp_path):
    for folder in ("cat", "dog/small"):
        (tmp_path / folder).mkdir(parents=True)
    Image.new("L", (40, 10), 100).save(tmp_path / "cat/a.PNG")
    Image.new("RGBA", (3, 3), (0, 0, 0, 0)).save(tmp_path / "dog/small/b.png")
    for name in ("cat/notes.txt", "cat/._a.png"):
        (tmp_path / name).write_text("no image")
    table = opened(tmp_path)
    images = load_images(table, 16, None)
    assert table.cells("class").tolist() == ["cat", "dog/small"]
    assert [np.unique(image).tolist() for image in images] == [[100], [255]]
    assert "1 file of other kinds" in table.notes[0]
    assert "1 row with an image that is not square" in table.notes[1]
    (tmp_path / "cat/bad.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(md.InputError, match=r"bad\.jpg is not a readable image"):
        load_images(opened(tmp_path), 16, None)


def test_doubts_follow_the_habits_of_the_fitted_table():
    table, cells = column("13/01/1970")
    as_days(table, cells)
    assert as_days(*column("01/02/1970", habits=table.shown)).values.tolist() == [31]
    assert as_days(*column("1/13/1970", habits=table.shown)).values.tolist() == [12]
    table, cells = column("2,5")
    as_numbers(table, cells)
    with pytest.raises(md.InputError, match="--decimal"):
        as_numbers(*column("4.500", habits=table.shown))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_short_file_keeps_its_signs(encoding):
    table = read_delimited("t.csv", "id,price\n000,€3028\n".encode(encoding), ["price"])
    assert table.cells("price").tolist() == ["€3028"]


@pytest.mark.parametrize(
    ("encoding", "towns"),
    [
        ("cp1250", "Łódź Gdańsk Kraków"),
        ("cp1251", "Москва Казань Пермь"),
        ("cp1252", "Malmö Västerås Århus"),
        ("cp1253", "Αθήνα Πάτρα Βόλος"),
        ("cp1254", "İzmir Şanlıurfa Muğla"),
        ("cp932", "東京 大阪 さいたま"),
        ("gbk", "北京 上海 广州"),
    ],
)
def test_a_code_page_is_found_and_a_short_query_follows_it(encoding, towns):
    def content(names):
        return "".join(f"{name},1.5\n" for name in ["town", *names]).encode(encoding)

    table = read_delimited("t.csv", content(towns.split() * 20), ["town"])
    assert table.cells("town").tolist() == towns.split() * 20
    for town in towns.split():
        query = read_delimited("q.csv", content([town]), ["town"], habits=table.shown)
        assert query.cells("town").tolist() == [town]


def test_a_stated_encoding_overrules_the_detected_one(tmp_path):
    (path := tmp_path / "t.csv").write_bytes("town\nPlzeň\nKöln\n".encode("mac_latin2"))
    table = open_table(path, "", ["town"], Dialect(encoding="mac_latin2"))
    assert table.cells("town").tolist() == ["Plzeň", "Köln"]
    for encoding, message in (("utf-8", "Give its --encoding"), ("klingon", "such as cp1250")):
        with pytest.raises(md.InputError, match=message):
            open_table(path, "", ["town"], Dialect(encoding=encoding))


def test_a_long_id_keeps_its_digits_in_a_sheet(tmp_path):
    ids = [1234567890123456701, -1234567890123456702, 7]
    writer_for(tmp_path / "t.xlsx")(pd.DataFrame({"id": ids}))
    cells = [cell.value for cell in openpyxl.load_workbook(tmp_path / "t.xlsx").active["A"]]
    assert cells[1:] == [*map(str, ids[:2]), 7]


def test_a_workbook_gives_padded_ids_as_shown_and_skips_repeated_headers(tmp_path):
    book = openpyxl.Workbook()
    for row in (["site id", "value"], [7, 1234.5], ["site id", "value"], ["Köln"]):
        book.active.append(row)
    book.active["A2"].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    assert_clean(table := opened(tmp_path / "t.xlsx"))
    assert "1 row repeating the header" in table.notes[0]


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("i4", 255), ("u2", 4095), ("u2", 65535)])
def test_a_deep_image_keeps_its_range(tmp_path, dtype, white):
    Image.fromarray(np.linspace(0, white, 256).reshape(16, 16).astype(dtype)).save(
        tmp_path / "a.tif"
    )
    grey = load_images(opened(tmp_path), 16, None)[0, :, :, 0]
    np.testing.assert_allclose(grey.ravel(), np.arange(256), atol=1)


def test_an_accent_is_the_same_however_it_is_composed():
    assert set(as_names(pd.Series(["M\u00fcller", "Mu\u0308ller"]))) == {"Müller"}
