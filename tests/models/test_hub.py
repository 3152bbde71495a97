"""Pretrained encoders, against a plain NumPy route and against `transformers`."""

import json

import chex
import encoder_settings as settings
import jax
import numpy as np
import pytest
import real_models
import tokenizers
from helpers import KEY, take, write_files
from real_models import PHOTOS
from tiny_encoders import features, write_checkpoint

import metadeconf as md
from metadeconf.sources.checkpoint import Checkpoint

TEXTS = ["a b zebra c", "b"]


def encoded(encoder, x):
    return jax.jit(encoder.module.apply)(encoder.variables, x if isinstance(x, dict) else x / 255)


@pytest.mark.parametrize("kind", ["vit", "dinov2", "bert"])
def test_an_encoder_gives_what_plain_numpy_does(kind, tmp_path):
    encoder = md.models.pretrained(write_checkpoint(tmp_path, kind))
    x = encoder.prepare(TEXTS if kind == "bert" else PHOTOS)
    expected = [features(kind, row) for row in (([2, 3, 1, 4], [3]) if kind == "bert" else x)]
    np.testing.assert_allclose(encoded(encoder, x), expected, atol=1e-4)


def test_an_image_is_scaled_by_its_short_side_and_cropped_in_the_middle(tmp_path):
    stripes = np.repeat([[0, 200, 0]], [16, 32, 16], axis=1).repeat(16, axis=0).astype(np.uint8)
    crop = md.models.pretrained(write_checkpoint(tmp_path, "vit")).prepare([stripes])
    np.testing.assert_array_equal(crop, np.full((1, 6, 6, 3), 200))


def test_a_sentence_models_own_pooling_and_length_hold(tmp_path):
    files = {
        "modules.json": '[{"type": "sentence_transformers.models.Normalize"}]',
        "sentence_bert_config.json": '{"max_seq_length": 2, "do_lower_case": true}',
    }
    encoder = md.models.pretrained(write_files(write_checkpoint(tmp_path, "bert"), files))
    expected = features("bert", [2, 3])
    found = encoded(encoder, encoder.prepare(["A B C"]))[0]
    np.testing.assert_allclose(found, expected / np.linalg.norm(expected), atol=1e-4)


@pytest.mark.parametrize("name", [*settings.TEXT_CASES, *settings.IMAGE_CASES])
def test_each_setting_gives_the_features_that_the_reference_gave(name, tmp_path):
    encoder = md.models.pretrained(settings.write_case(tmp_path, name))
    found = encoder.encode(settings.PHOTOS if encoder.image_size else settings.texts_of(name))
    np.testing.assert_allclose(found, json.loads(settings.RECORDED.read_bytes())[name], atol=1e-4)
    assert found.shape[1] == encoder.width


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        ("prompt", "1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("prompt", "1_Pooling/config.json", {"pooling_mode": ["mean", "cls"]}, "pooling_mode"),
        ("prompt", "1_Pooling/config.json", {"pooling_mode": "max"}, "by max"),
        ("prompt", "sentence_bert_config.json", {"processing_kwargs": {"text": 1}}, "processing_"),
        ("prompt", "tokenizer_config.json", {"padding_side": "left"}, "padding_side"),
        ("neither", "preprocessor_config.json", {"do_pad": True}, "do_pad"),
        ("neither", "preprocessor_config.json", {"size": {"longest_edge": 9}}, "longest_edge"),
        ("neither", "preprocessor_config.json", {"image_processor_type": "Donut"}, "Donut"),
    ],
)
def test_a_setting_that_would_not_be_followed_is_named(name, file, content, message, tmp_path):
    write_files(settings.write_case(tmp_path, name), {file: json.dumps(content)})
    with pytest.raises(md.InputError, match=message):
        md.models.pretrained(tmp_path)


def test_a_part_of_a_model_in_the_cache_is_refused_without_the_hub(tmp_path, monkeypatch):
    model, commit = tmp_path / "models--some--model", "a" * 40
    write_checkpoint(model / "snapshots" / commit, "bert")
    write_files(model, {"refs/main": commit})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for revision in (None, commit):
        with pytest.raises(md.InputError, match="could not be fetched whole"):
            md.models.pretrained("some/model", revision=revision)
    absent = [
        file for file in Checkpoint.files if not (model / "snapshots" / commit / file).exists()
    ]
    write_files(model / ".no_exist" / commit, dict.fromkeys(absent, ""))
    assert md.models.pretrained("some/model", revision=commit).revision == commit


def test_a_dropped_download_gets_a_plain_message(monkeypatch):
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: 1 / 0)
    with pytest.raises(md.InputError, match="check the name and the network"):
        md.models.pretrained("some/model")


def test_a_unigram_tokenizer_tells_what_it_cannot_spell(tmp_path):
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.Unigram([("<unk>", 0), ("▁", -1), ("a", -1)], 0)
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    write_files(write_checkpoint(tmp_path, "bert"), {"tokenizer.json": tokenizer.to_str()})
    shares = md.models.pretrained(tmp_path).unknown_shares(["aa a", "猫猫猫猫", "aaa 猫"])
    assert shares.tolist() == [0, 1, 0.25]


def tasks_for(encoder, kind):
    x = encoder.prepare((TEXTS if kind == "bert" else PHOTOS) * 2)
    rows = md.Rows(jax.tree.map(lambda leaf: leaf.reshape(2, 2, *leaf.shape[1:]), x), [[0, 1]] * 2)
    return md.Episodes(*[rows._replace(y=np.array(rows.y), bins=np.array(rows.y))] * 2)


@pytest.mark.slow
def test_lora_adapts_an_encoder_and_its_weights_come_out(tmp_path):
    encoder = md.models.pretrained(write_checkpoint(tmp_path, "bert"))
    model, episodes = md.models.lora(encoder, 1, layers="*/value"), tasks_for(encoder, "bert")
    learner = md.learner(model, md.classification(2), inner=md.InnerLoop(1, 0.5))
    adapted = md.adapt(learner, md.init(learner, KEY, episodes), take(episodes.support, 0))
    variables, head = md.weights(learner, adapted), md.weights(learner, adapted, "head")
    x = take(episodes.query.x, 0)
    scores = jax.jit(encoder.module.apply)(variables, x) @ head["kernel"] + head["bias"]
    np.testing.assert_allclose(scores, md.predict(learner, adapted, x), atol=1e-4)
    before, after = (tree["params"]["block0"] for tree in (encoder.variables, variables))
    chex.assert_trees_all_equal(before["key"], after["key"])
    assert (before["value"]["kernel"] != after["value"]["kernel"]).any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dinov2", "bert"])
def test_a_frozen_encoder_takes_the_cures(kind, tmp_path):
    encoder = md.models.pretrained(write_checkpoint(tmp_path, kind))
    cures = md.query_dropout(0.3, sites="layer1"), md.bins(2), md.label_shuffle(), md.metamix()
    learner = md.learner(md.models.frozen(encoder), md.classification(2), regularizers=cures)
    episodes = tasks_for(encoder, kind)
    assert np.isfinite(md.meta_loss(learner, md.init(learner, KEY, episodes), KEY, episodes))


@pytest.mark.parametrize(
    ("changes", "files", "message"),
    [
        ({"model_type": "t5"}, {}, "of the kind 't5'"),
        ({"hidden_act": "relu"}, {}, "hidden_act='relu'"),
        ({"num_hidden_layers": 3}, {}, "lack encoder.layer.2"),
        ({}, {"model.safetensors": "cut"}, "safetensors of .* is damaged"),
        ({}, {"config.json": "{"}, "config.json of .* is damaged"),
        ({}, {"modules.json": '[{"type": "models.Dense"}]'}, "pools its tokens by Dense"),
    ],
)
def test_a_checkpoint_that_would_be_run_wrongly_is_refused(changes, files, message, tmp_path):
    with pytest.raises(md.InputError, match=message):
        md.models.pretrained(write_files(write_checkpoint(tmp_path, "bert", **changes), files))


def test_a_path_that_is_no_folder_and_no_name_is_refused(tmp_path):
    with pytest.raises(md.InputError, match="is no folder"):
        md.models.pretrained(tmp_path / "absent")


@pytest.mark.slow
@pytest.mark.parametrize("name", real_models.ENCODERS)
def test_a_real_encoder_gives_the_features_that_transformers_gave(name):
    encoder = md.models.pretrained(name)
    found = encoder.encode(PHOTOS if encoder.image_size else real_models.SENTENCES)
    np.testing.assert_allclose(found, real_models.recorded_features(name), atol=1e-4)
