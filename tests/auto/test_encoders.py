"""Images and text in `fit`, through tiny random encoders."""

import dataclasses
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import png, quick_fits, write_files
from tiny_encoders import features, write_checkpoint

import metadeconf as md
from metadeconf import auto
from metadeconf.auto.dataset.encoders import FEATURE_NORM, EncodedColumn
from metadeconf.auto.dataset.loading import open_data, read_dataset
from metadeconf.auto.dataset.settings import Settings
from metadeconf.auto.io.reading import open_table
from metadeconf.auto.model.migrations.reading import EarlierEncodedColumn

RANDOM = np.random.default_rng(0)
SENTENCES = [" ".join(RANDOM.choice(list("abc"), 8)) for _ in range(120)]
REVIEWS = pd.DataFrame(
    {"shop": np.arange(120) % 10, "review": SENTENCES, "price": RANDOM.random(120)}
)
REVIEWS["stars"] = REVIEWS.review.str.count("a") + REVIEWS.shop + REVIEWS.price
ROLES = {"task": "shop", "target": "stars"}


def table_of(texts):
    return open_table(pd.DataFrame({"text": texts}), "The texts", [])


@pytest.fixture
def bert(tmp_path, monkeypatch):
    monkeypatch.setenv("METADECONF_CACHE", str(tmp_path / "cache"))
    return str(write_checkpoint(tmp_path / "bert", "bert"))


def test_each_text_is_encoded_once_and_an_empty_one_is_missing(bert, monkeypatch):
    table, seen, encode = table_of(["a b", "", "c " * 10, "a b"]), [], md.models.Encoder.encode
    monkeypatch.setattr(
        md.models.Encoder,
        "encode",
        lambda self, texts, **_: seen.append([*texts]) or encode(self, seen[-1]),
    )
    column = EncodedColumn.of_text(table, "text", bert)
    short, long = (
        FEATURE_NORM * vector / np.linalg.norm(vector)
        for vector in (features("bert", [2, 3]), features("bert", [4] * 10))
    )
    np.testing.assert_allclose(column.read(table), [short, 0 * short, long, short], atol=1e-4)
    assert "1 row with no text" in table.notes[0]
    np.testing.assert_allclose(column.read(table_of(["b", "a b"]))[1], short, atol=1e-4)
    assert [len(texts) for texts in seen] == [3, 1]


def test_a_long_text_is_read_in_windows_and_a_fit_of_format_2_cuts_it(bert):
    table = table_of(["a " * 12 + "b " * 12])
    column = EncodedColumn.of_text(table, "text", bert)
    first, second = (features("bert", [token] * 12) for token in (2, 3))
    earlier = EarlierEncodedColumn(**vars(column))
    earlier = dataclasses.replace(earlier, checksum=earlier.load().checksum)
    for reader, expected in ((column, first + second), (earlier, first)):
        expected = FEATURE_NORM * expected / np.linalg.norm(expected)
        np.testing.assert_allclose(reader.read(table)[0], expected, atol=1e-4)


def test_text_in_an_unknown_script_is_counted(bert):
    EncodedColumn.of_text(table := table_of(["a b 猫", "猫"]), "text", bert).read(table)
    assert "1 row whose text the encoder can hardly read" in table.notes[0]


def test_a_damaged_cache_only_warns(bert, tmp_path):
    column = EncodedColumn.of_text(table := table_of(["a"]), "text", bert)
    before = column.read(table)
    next((tmp_path / "cache").iterdir()).write_text("no database " * 100)
    with pytest.warns(UserWarning, match="Cannot use the cache"):
        np.testing.assert_array_equal(column.read(table), before)


def test_prose_is_pointed_to_the_text_flag():
    settings = Settings(**ROLES)
    read_dataset(table := open_data(REVIEWS, settings), settings)
    assert "prose (to use it, name it in --text): 'review'" in " ".join(table.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": "some/model"}, "--encoder is for a folder of images"),
        ({"text": "review", "encoder": "None"}, "--text needs an encoder"),
        ({"text": "stars"}, "has another purpose too"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(md.InputError, match=message):
        auto.fit(REVIEWS, **ROLES, **options)


def write_pictures(folder, kinds):
    patterns = np.random.default_rng(1).integers(0, 200, (20, 8, 8, 3))
    files = {
        f"kind {kind}/{copy}.png": png(
            (patterns[kind] + RANDOM.integers(9, size=(8, 8, 3))).astype("u1")
        )
        for kind in kinds
        for copy in range(6)
    }
    return write_files(folder, files)


def test_without_the_hub_the_error_names_the_way_to_train_from_scratch(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(md.InputError, match=r"facebook/dinov2-small .*--encoder=none"):
        auto.fit(write_pictures(tmp_path / "pool", range(8)))


@pytest.mark.slow
@quick_fits()
def test_text_beside_a_number_predicts_and_only_its_own_encoder_serves(bert, tmp_path):
    options = {"text": "review", "encoder": bert, "method": "support", "workdir": tmp_path / "fit"}
    results = auto.fit(REVIEWS, shots=9, **ROLES, **options)
    assert results.test.mean < results.candidate("mean")["test"]["mean"]
    assert "numbers 'price'; text 'review', through the pretrained bert" in results.data
    new = {"support": REVIEWS[:60], "query": REVIEWS[60:]}
    predictions = results.predict(**new)
    moved = shutil.copytree(bert, tmp_path / "moved")
    write_checkpoint(tmp_path / "bert", "bert", layer_norm_eps=0.1)
    with pytest.raises(md.InputError, match="other weights or settings"):
        results.predict(**new)
    pd.testing.assert_frame_equal(auto.predict(tmp_path / "fit", encoder=moved, **new), predictions)


@pytest.mark.slow
@quick_fits()
def test_images_of_new_classes_are_told_apart(tmp_path):
    encoder, pool = (
        write_checkpoint(tmp_path / "vit", "vit"),
        write_pictures(tmp_path / "pool", range(8)),
    )
    auto.fit(pool, encoder=encoder, method="metric", shots=2, workdir=tmp_path / "fit")
    support, query = (write_pictures(tmp_path / name, range(10, 13)) for name in "sq")
    predictions = auto.predict(tmp_path / "fit", support=support, query=query)
    assert (predictions.prediction == predictions["class"]).all()
