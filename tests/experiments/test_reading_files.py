"""Archives, pickles and tables, whole and damaged."""

import collections
import io
import pickle
import shutil

import numpy as np
import pytest
from helpers import write_files

import metadeconf as md
from experiments.datasets.pickles import read_pickle
from experiments.datasets.sources import File, reading

FILES = {"set/a/1.txt": b"one" * 400, "set/b/2.TXT": b"two", "set/b/._2.txt": b"litter"}
FORMATS = ["zip", "tar", "gztar"]


def contents(place):
    with reading(place, "some text files.") as source:
        return {key: file.read() for key, file in source.find(r"(\w+)/([^/]+)\.txt").items()}


def archived(tmp_path, kind):
    loose = write_files(tmp_path / "loose", FILES)
    return tmp_path / shutil.make_archive(tmp_path / "packed" / "data", kind, loose)


@pytest.mark.parametrize("kind", FORMATS)
def test_an_archive_is_read_in_place_like_its_loose_files(tmp_path, kind):
    archive = archived(tmp_path, kind)
    expected = {("a", "1"): b"one" * 400, ("b", "2"): b"two"}
    assert contents(archive) == contents(archive.parent) == contents(tmp_path / "loose") == expected
    assert list(archive.parent.iterdir()) == [archive]
    assert contents(write_files(archive.parent, FILES)) == expected
    with pytest.raises(md.InputError, match="differ; remove one"):
        contents(write_files(archive.parent, {"set/a/1.txt": b"other"}))


@pytest.mark.parametrize(
    ("kind", "kept"), [("zip", -30), ("gztar", -60), ("tar", 1536), ("tar", 0)]
)
def test_a_truncated_archive_is_named_with_the_layout(tmp_path, kind, kept):
    archive = archived(tmp_path, kind)
    archive.write_bytes(archive.read_bytes()[:kept])
    with pytest.raises(md.InputError, match=rf"{archive.name} is truncated.*\nExpected: some text"):
        contents(archive.parent)


def test_a_cache_follows_its_files(tmp_path):
    calls = []

    def read():
        with reading(tmp_path, "") as source:
            return source.cached("test", lambda: calls.append(1) or {"n": len(calls)})["n"]

    write_files(tmp_path, {"a.txt": "one"})
    assert [read(), read()] == [1, 1]
    write_files(tmp_path, {"a.txt": "three"})
    assert read() == 2


def unpickled(content, name="data.pkl"):
    return read_pickle(File(name, name, len(content), lambda: io.BytesIO(content)))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_arrays_and_containers_load_in_every_protocol(protocol):
    lists = collections.defaultdict(list, a=[np.int64(3), {1}, b"\xff"])
    content = {
        "array": np.arange(6, dtype="u1").reshape(2, 3).T,
        "lists": lists,
        "none": np.ones(0),
    }
    np.testing.assert_equal(unpickled(pickle.dumps(content, protocol)), content)


def test_a_plain_npy_file_is_not_called_damaged():
    content = io.BytesIO()
    np.save(content, np.zeros(3))
    with pytest.raises(md.InputError, match="holds a plain array"):
        unpickled(content.getvalue(), "a.npy")


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    wrapped = io.BytesIO()
    np.save(wrapped, {"key": Trap()})
    for name, content in (("a.pkl", pickle.dumps([Trap()])), ("a.npy", wrapped.getvalue())):
        with pytest.raises(md.InputError, match=rf"{name} asks for _?io\.open"):
            unpickled(content, name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kept", [0, 1, 50, -1])
def test_a_truncated_pickle_is_named(kept):
    with pytest.raises(md.InputError, match=r"data\.pkl is truncated"):
        unpickled(pickle.dumps(np.arange(100))[:kept])
