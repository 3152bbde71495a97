import functools
import http.server
import io
import json
import threading
import zipfile

import chex
import numpy as np
import pytest
from PIL import Image

import metadeconf as md
from experiments import omniglot as experiment
from experiments.datasets import omniglot
from experiments.datasets.downloads import data_folder
from experiments.datasets.splits import Splits

NOWHERE = "file:///absent"


def drawing(seed):
    """Black on white, as the publishers' are: one bar whose place depends on the seed."""
    pixels = np.ones((105, 105), bool)
    pixels[seed % 90 : seed % 90 + 15] = False
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG")
    return content.getvalue()


def write_archives(folder, prefix="", litter=(), order=1):
    folder.mkdir(exist_ok=True)
    for name, alphabet in zip(omniglot.ARCHIVES, ("Runes", "Glyphs"), strict=True):
        entries = [
            (f"{prefix}{name[:-4]}/{alphabet}/character{number:02}/0001_{copy:02}.png", number * 4)
            for number in range(1, 21)
            for copy in range(3)
        ]
        with zipfile.ZipFile(folder / name, "w", zipfile.ZIP_DEFLATED) as archive:
            for path, seed in entries[::order]:
                archive.writestr(path, drawing(seed))
            for path in litter:
                archive.writestr(path, b"not an image")
    return folder


@pytest.fixture
def archives(tmp_path):
    return write_archives(tmp_path / "published")


@pytest.fixture
def server(archives):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archives)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_images_are_shrunk_and_inverted(archives):
    images, characters = omniglot.load(archives, NOWHERE)
    chex.assert_shape(images, (120, 28, 28, 1))
    assert (characters[0], characters[-1]) == ("Runes/character01", "Glyphs/character20")
    assert (images[0, 2:4] == 255).all()
    assert (images[0, 8:] == 0).all()


def test_repacked_archives_read_the_same(archives, tmp_path):
    litter = ("__MACOSX/x/Runes/character01/._0001_00.png", "x/Runes/character01/Thumbs.db")
    repacked = write_archives(tmp_path / "repacked", "omniglot/python/", litter, order=-1)
    np.testing.assert_equal(omniglot.load(repacked, NOWHERE), omniglot.load(archives, NOWHERE))


def test_missing_archives_are_downloaded_once(archives, server, tmp_path):
    expected = omniglot.load(archives, NOWHERE)
    np.testing.assert_equal(omniglot.load(tmp_path / "new", server), expected)
    np.testing.assert_equal(omniglot.load(tmp_path / "new", NOWHERE), expected)


@pytest.mark.parametrize("served", ["nothing", "half", "a web page"])
def test_a_failed_download_leaves_no_file(archives, server, tmp_path, served):
    path = archives / omniglot.ARCHIVES[0]
    path.write_bytes(path.read_bytes()[:3000] if served == "half" else b"<html>Sign in</html>")
    if served == "nothing":
        path.unlink()
    with pytest.raises(md.InputError, match=r"images_background\.zip is missing.*--data_dir"):
        omniglot.load(tmp_path / "new", server)
    assert not list((tmp_path / "new").iterdir())


def test_a_bad_archive_is_named_even_after_a_good_one_was_cached(archives):
    omniglot.load(archives, NOWHERE)
    first, second = (archives / name for name in omniglot.ARCHIVES)
    second.write_bytes(second.read_bytes()[:-100])
    with pytest.raises(md.InputError, match=r"images_evaluation\.zip is truncated.*Replace it"):
        omniglot.load(archives, NOWHERE)
    second.write_bytes(first.read_bytes())
    with pytest.raises(md.InputError, match="a copy of the other"):
        omniglot.load(archives, NOWHERE)
    zipfile.ZipFile(second, "w").close()
    with pytest.raises(md.InputError, match="no images laid out as"):
        omniglot.load(archives, NOWHERE)
    write_archives(archives, litter=["x/Runes/character01/9.png"])
    with pytest.raises(md.InputError, match=r"9\.png in .* is not a readable image"):
        omniglot.load(archives, NOWHERE)


def test_the_data_folder_comes_from_the_flag_or_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("METADECONF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("METADECONF_DATA", str(tmp_path / "data"))
    assert data_folder(str(tmp_path), "omniglot") == tmp_path
    assert data_folder(None, "omniglot") == tmp_path / "data" / "omniglot"
    monkeypatch.delenv("METADECONF_DATA")
    assert data_folder(None, "omniglot") == tmp_path / "cache" / "omniglot"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--shots=3", r"character\d+ has 3 examples, but a task needs 4"),
        ("--train_classes=99", "there are 26 training characters"),
        ("--train_classes=2", "needs 3 classes, but there are 2"),
        ("--train_classes=1 --orientations=2", "needs 3 classes, but there are 2"),
        ("--orientations=9", r"not an integer in the range \[1, 8\]"),
    ],
)
def test_too_little_data_gets_a_message(archives, tmp_path, argument, message):
    with pytest.raises(SystemExit, match=message):
        experiment.main(
            [f"--data_dir={archives}", f"--workdir={tmp_path}/run", "--ways=3", *argument.split()]
        )


@pytest.mark.slow
def test_the_real_archives_give_the_published_split(omniglot_folder):
    images, characters = omniglot.load(omniglot_folder, NOWHERE)
    chex.assert_shape(images, (32460, 28, 28, 1))
    assert 0.05 < images.mean() / 255 < 0.12
    splits = omniglot.split(characters)
    assert [len(names) for names in splits] == [1020, 180, 423]
    assert len(set(np.concatenate(splits))) == 1623
    assert (splits.test[0], splits.test[-1]) == ("Gurmukhi/character42", "ULOG/character26")
    fewer = omniglot.split(characters, 100)
    np.testing.assert_equal(fewer, splits._replace(train=splits.train[:100]))
    listed = omniglot_folder / "splits" / "test.txt"
    if listed.exists():
        assert set(splits.test) == {line.rsplit("/", 1)[0] for line in listed.read_text().split()}


@pytest.mark.slow
def test_a_short_run_learns_on_the_real_images(omniglot_folder, tmp_path):
    short = "--ways=5 --filters=16 --train_classes=200 --steps=60 --task_batch=2 --inner_steps=1"
    cheap = "--regularizers=dropout --test_inner_steps=2 --validation_tasks=5 --test_tasks=60"
    places = [f"--data_dir={omniglot_folder}", f"--workdir={tmp_path}"]
    experiment.main([*short.split(), *cheap.split(), *places])
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["metric"] == "accuracy"
    assert results["test"]["mean"] - results["test"]["ci95"] > 0.25


def test_orientations_make_new_classes_of_training_characters_alone():
    images = np.arange(16).reshape(4, 2, 2, 1)
    splits = Splits(*map(np.array, (["a"], ["b"], ["c"])))
    more, names, wider = omniglot.reoriented(images, np.array([*"aabc"]), splits, 8)
    np.testing.assert_array_equal(more[:4], images)
    assert len({image.tobytes() for image in more}) == len(more) == 18
    assert [in_split.sum() for in_split in wider.examples(names, "class")] == [16, 1, 1]
    for name in wider.train:
        first, second = more[names == name]
        assert sorted(first.ravel()) == [0, 1, 2, 3]
        np.testing.assert_array_equal(second, first + 4)  # A class has one orientation.
