"""Files as programs save them give what their clean twins do, and none can exhaust memory."""

import csv
import gzip
import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from plots import PLOTS, STEP, Read, saved
from pyarrow import parquet
from rdkit import Chem
from rdkit.Chem.MolStandardize import rdMolStandardize

import metadeconf as md
from metadeconf.auto.io import limits
from metadeconf.auto.io.delimited import read_delimited
from metadeconf.auto.io.numbers import as_numbers
from metadeconf.auto.io.reading import Dialect, open_table
from metadeconf.sources.molecules import fingerprints

CSV = PLOTS.to_csv(index=False, lineterminator="\n")
HEADER, BODY = CSV.split("\n", 1)
NUMBERED = PLOTS.set_axis(PLOTS.index + 1)
IMAGES = {"task": None, "target": None, "image_size": 16}


@pytest.mark.parametrize(
    "text",
    [
        NUMBERED.to_csv(sep="\t", index_label=False),
        NUMBERED.to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC),
        "The crop of each plot\n" + CSV.replace(",", " "),
        PLOTS.to_string(index=False),
        PLOTS.to_string(),
        f"{HEADER}\n,mm,h,kg\n{BODY}",
        f"{HEADER}\nname,mm,h,kg\n{BODY}",
        f"{HEADER}\n" + BODY.replace("\n", ",,\n"),
        f"{CSV}Total,1,2,3\n\nSource: our farm",
    ],
)
def test_any_layout_of_text(tmp_path, text):
    Read(saved(tmp_path / "t.txt", text)).assert_as(Read(PLOTS))


@pytest.mark.parametrize("separator", "\t,")
@pytest.mark.parametrize("place", [1, 5])
@pytest.mark.parametrize(
    "remarks",
    [{20: '"', 90: '"'}, {20: '"', 21: '"'}, {20: '"'}, {20: '"wet', 60: '5" deep'}],
)
def test_a_lone_quote_swallows_no_row(tmp_path, separator, place, remarks):
    table = PLOTS.assign(by="me")
    table.insert(place, "remark", [remarks.get(row, "ok") for row in table.index])
    lines = [table.columns, *table.astype(str).to_numpy()]
    path = saved(tmp_path / "t.txt", "".join(separator.join(line) + "\n" for line in lines))
    read = Read(path, ignore=["remark"])
    read.assert_as(Read(PLOTS))
    assert "Line 22 " in read.notes


def test_an_empty_cell_between_spaces_shifts_no_other():
    table = read_delimited("t.txt", b"a b c\n1  3\n4 5 6\n", ["a"])
    assert table.frame.to_numpy().tolist() == [["1", "", "3"], ["4", "5", "6"]]
    assert len(read_delimited("t.txt", b"a b c\n1  3\na b c\n", ["a"])) == 1
    with pytest.raises(md.InputError, match=r"row 2.*which cell is empty"):
        read_delimited("t.txt", b"a   b   c\n1       3\n4   5   6\n", ["a"])


WORDS = st.text("abé;,|\t\"' \n", max_size=6).map("x{}y".format)
NUMBERS = st.integers(-(10**8), 10**8).map(lambda cents: cents / 100)


@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(WORDS, NUMBERS | st.none(), WORDS), min_size=1, max_size=8),
    marks=st.sampled_from([".", ".,", ".'", ",", ",.", ", "]),
    delimiter=st.sampled_from(",;\t| "),
    lineterminator=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from([[], [["A title"], []]]),
    litter=st.sampled_from([[], [[]], [["", "", ""]], [["name", "value", "remark"]]]),
)
def test_a_random_table_in_a_random_dialect_is_read_back(
    rows, marks, encoding, title, litter, **dialect
):
    def written(number):
        spelling = str.maketrans({".": marks[0], ",": marks[1:]})
        return "" if number is None else f"{number:,.2f}".translate(spelling)

    lines = [(name, written(value), remark) for name, value, remark in rows]
    everything = [*title, ["name", "value", "remark"], *lines[:1], *litter, *lines[1:]]
    csv.writer(text := io.StringIO(), **dialect).writerows(everything)
    table = read_delimited("t.csv", text.getvalue().encode(encoding), ["name", "value"])
    assert list(table.frame.itertuples(index=False, name=None)) == lines
    values = np.array([value for _, value, _ in rows], float)
    np.testing.assert_array_equal(as_numbers(table, table.cells("value")).values, values)


@settings(max_examples=60)
@given(st.lists(st.text('a" ', max_size=3), min_size=2, max_size=8), st.sampled_from(",\t"))
def test_with_quotes_typed_at_random_no_row_goes_missing_uncounted(remarks, separator):
    lines = [
        ("name", "remark", "value"),
        *((f"n{row}", remark, "1") for row, remark in enumerate(remarks)),
    ]
    text = "".join(separator.join(line) + "\n" for line in lines)
    try:
        table = read_delimited("t.csv", text.encode(), ["name", "value"])
    except md.InputError as error:
        assert "Line " in str(error)
    else:
        assert len(table) == len(remarks) or "spans several lines" in " ".join(table.notes)


def test_a_quoted_address_of_two_lines_is_one_cell():
    text = 'name,value,remark\na,1,"Deliver to\nFlat 2,14,High St"\nb,2,flow_m³s\n'
    table = read_delimited("t.csv", text.encode("cp1252"), ["name"])
    assert table.cells("remark").tolist() == ["Deliver to\nFlat 2,14,High St", "flow_m³s"]


def test_merged_cells_name_all_of_their_rows(tmp_path):
    clean = PLOTS.assign(soil=np.repeat(["clay", "sand", "loam"] * 8, 5))
    clean.set_index(["plot", "soil", "rain"]).to_excel(tmp_path / "t.xlsx", merge_cells=True)
    Read(tmp_path / "t.xlsx").assert_as(Read(clean))


def with_sheet_text(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new))


@pytest.mark.parametrize("stored", [b"<v />", b"<v>0</v>"])
def test_formulas_without_values_are_refused_unless_ignored(tmp_path, stored):
    path = tmp_path / "t.xlsx"
    PLOTS.assign(twice=[f"=B{row + 2}*2" for row in PLOTS.index]).to_excel(path, index=False)
    with_sheet_text(path, b"<v />", stored)
    assert len(read_delimited("t.txt", b"a b c\n1  3\na b c\n", ["a"])) == 1
    with pytest.raises(md.InputError, match=r"row 2, column 'twice', '=B2\*2': its formulas"):
        Read(path)
    Read(path, ignore=["twice"]).assert_as(Read(PLOTS))


def test_formulas_give_their_stored_values(tmp_path):
    book = openpyxl.Workbook()
    for row in (["a", "b"], ["=1+1", 5], [None, 6]):
        book.active.append(row)
    book.active.merge_cells("H7:J9")
    book.save(path := tmp_path / "t.xlsx")
    with_sheet_text(path, b"<v />", b"<v>2</v>")
    assert open_table(path, "", ["a"]).cells("a").tolist() == [2, pd.NA]


def test_the_index_is_read_where_it_is_named():
    Read(PLOTS.set_index(["plot", pd.Index(STEP, name="unasked")])).assert_as(Read(PLOTS))
    with pytest.raises(md.InputError, match="2 levels of column names; flatten"):
        Read(PLOTS.groupby(["plot", STEP]).agg({"crop": ["min", "max"]}).reset_index())


@pytest.mark.parametrize("form", ["frame", "parquet", "csv"])
def test_a_column_of_lists_gives_an_input_for_each_entry(tmp_path, form):
    pairs = PLOTS[["rain", "sun"]].to_numpy()
    data = PLOTS[["plot", "crop"]].assign(e=list(pairs), tags=[["dry"]] * len(PLOTS))
    if form != "frame":
        getattr(data, f"to_{form}")(data := tmp_path / f"t.{form}", index=False)
    Read(data, ignore=["tags"]).assert_as(Read(PLOTS))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([["dry"]] * 120, "other than lists of numbers"),
        ([[1, 2]] * 119 + [[1]], "row 119.*2 entries"),
    ],
)
def test_lists_that_are_no_embedding_are_refused(cells, message):
    with pytest.raises(md.InputError, match=message):
        Read(PLOTS.assign(e=cells))


def as_parquet(cells, **options):
    return lambda path: parquet.write_table(pa.table({"v": cells}), path, **options)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("t.parquet", as_parquet(["x" * 1000] * 1000)),
        ("t.parquet", as_parquet([["x" * 100] * 10] * 1000)),
        ("t.parquet", as_parquet(["x" * 10**6], compression="zstd")),
        (
            "t.parquet",
            as_parquet(
                ["x" * 1000] * 1000, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"
            ),
        ),
        ("t.npz", lambda path: np.savez_compressed(path, v=["x" * 1000] * 1000)),
        ("t.csv.gz", lambda path: path.write_bytes(gzip.compress(b"v\n" + b"x" * 10**6))),
    ],
)
def test_a_small_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch, name, save):
    save(path := tmp_path / name)
    monkeypatch.setitem(limits.MOST, "bytes", 100_000)
    assert path.stat().st_size < 100_000
    with pytest.raises(md.InputError, match="limit of 100,000 bytes"):
        open_table(path, "", ["v"])


def test_a_molecule_is_its_parent_with_its_stereochemistry():
    base = "C[C@H](N)Cc1ccccc1"
    same = [f"{base}.Cl", f"O.{base}", "C[C@H]([NH3+])Cc1ccccc1.[Br-]", f"{base} |a:1|"]
    same.append(f"{base}.Cc1ccc(cc1)S(=O)(=O)O")
    packed, _ = fingerprints([base, *same, base.replace("@", "@@")], cache=False, standard=True)
    assert [(row == packed[0]).all() for row in packed] == [True] * 6 + [False]
    plain, _ = fingerprints([base, base.replace("@", "@@"), same[0]], cache=False)
    assert [(row == plain[0]).all() for row in plain] == [True, True, False]


@pytest.mark.parametrize(
    "smiles",
    ["CC(=O)O[Na]", "CS(=O)c1ccccc1", "C[N+](C)(C)CC(=O)[O-].O", "C/C=C/CN.OC(=O)C(F)(F)F"],
)
def test_the_parent_is_rdkits(smiles):
    parent = Chem.MolToSmiles(rdMolStandardize.ChargeParent(Chem.MolFromSmiles(smiles)))
    found = fingerprints([smiles], cache=False, standard=True).compounds
    assert found == fingerprints([parent], cache=False).compounds


def test_counter_ions_stay_where_salts_are_the_subject():
    salts = np.resize([f"CCCC[n+]1ccn(C)c1.{ion}" for ion in ("[Cl-]", "[Br-]", "CC(=O)[O-]")], 120)
    drugs = np.where(STEP < 4, salts, "CCCC[n+]1ccn(C)c1")
    for smiles, kinds in ((salts, 3), (drugs, 1)):
        read = Read(PLOTS[["plot", "crop"]].assign(smiles=smiles), smiles="smiles")
        assert len(np.unique(read.rows[0], axis=0)) == kinds
        query = open_table(
            pd.DataFrame({"smiles": smiles[:3]}), "", [], Dialect(habits=read.schema.habits)
        )
        np.testing.assert_array_equal(read.schema.read(query)[0], read.rows[0][:3])


def write_images(folder, name, levels=lambda kind, pixels: pixels):
    """Six classes of six images. `name` gives each one's path."""
    random = np.random.default_rng(0)
    for kind, number in np.ndindex(6, 6):
        (path := folder / name(f"moth{kind}", number)).parent.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 15, (16, 16), np.uint8) * (1 + 15 * (kind % 2))
        Image.fromarray(levels(kind, pixels)).save(path, "PNG")
    return folder


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        (lambda kind, n: f"{['train', 'val', 'test'][n % 3]}/{kind}/{n}.png", None),
        (lambda kind, n: f"all/{kind}/{['Training', 'test_set'][n % 2]}/{n}.png", None),
        (lambda kind, n: f"{kind}/{n}{['.jfif', '.jpe', ''][n % 3]}", None),
        (lambda kind, n: f"{kind}/{n}.png", lambda kind, pixels: pixels.astype(np.uint16) * 257),
    ],
)
def test_any_layout_and_depth_of_images(tmp_path, name, levels):
    clean = write_images(tmp_path / "clean", lambda kind, n: f"{kind}/{n}.png")
    messy = write_images(tmp_path / "messy", name, *filter(None, [levels]))
    Read(messy, **IMAGES).assert_as(Read(clean, **IMAGES))


def test_a_train_is_a_class_and_a_name_in_two_folders_is_noted(tmp_path):
    paths = ["train", "bus", "car", "a/one", "b/one", "b/two"]
    read = Read(write_images(tmp_path, lambda kind, n: f"{paths[int(kind[-1])]}/{n}.png"), **IMAGES)
    assert read.tasks.names == sorted(paths)
    assert "subfolders named 'one' stand in several folders" in read.notes
