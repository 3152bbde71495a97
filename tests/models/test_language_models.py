"""Pretrained causal language models, against `transformers`."""

import functools
import json

import chex
import jax
import numpy as np
import pytest
import real_models
import tiny_language_models as tiny
from helpers import KEY, take, write_files
from scipy import special
from tiny_encoders import write_checkpoint
from tiny_language_models import TEXTS, write_language_model

import metadeconf as md
from metadeconf import cli
from metadeconf.sources.checkpoint import Checkpoint, UnavailableError


@functools.partial(jax.jit, static_argnums=0)  # Equal modules share their program.
def apply(module, variables, x):
    return module.apply(variables, x)


def run(model, x):
    return np.asarray(apply(model.module, model.variables, x))


def padded_on_the_left(x):
    """The padding also gets an id that the vocabulary lacks."""
    order = np.argsort(x["mask"], axis=1, kind="stable")
    ids, mask = (np.take_along_axis(x[name], order, axis=1) for name in ("ids", "mask"))
    return {"ids": np.where(mask, ids, 10**6), "mask": mask}


def logits_on_either_side(model, texts):
    """Returns the logits of the real tokens, under right padding and under left padding."""
    right = model.prepare(texts)
    return [run(model, x)[x["mask"]] for x in (right, padded_on_the_left(right))]


@pytest.mark.parametrize("case", tiny.CASES)
def test_each_setting_gives_the_logits_that_transformers_gave(case, tmp_path):
    model = md.models.pretrained(write_language_model(tmp_path, case))
    for logits in logits_on_either_side(model, TEXTS):
        np.testing.assert_allclose(logits, json.loads(tiny.RECORDED.read_bytes())[case], atol=1e-4)
        assert logits.shape[1] == model.vocabulary


def test_features_are_the_states_that_give_the_logits(tmp_path):
    folder = write_language_model(tmp_path, "llama")
    model = md.models.pretrained(folder)
    right, kernel = model.prepare(TEXTS), model.variables["params"]["output"]["kernel"]
    texts = [row[real] for row, real in zip(run(model, right), right["mask"], strict=True)]
    expected = {
        "tokens": np.concatenate(texts),
        "last": [logits[-1] for logits in texts],
        "mean": [logits.mean(0) for logits in texts],
    }
    for kind, logits in expected.items():
        model = md.models.pretrained(folder, features=kind)
        assert "output" not in model.variables["params"]
        for x in (right, padded_on_the_left(right)):
            features = run(model, x)[x["mask"] if kind == "tokens" else ...]
            np.testing.assert_allclose(features @ kernel, logits, atol=1e-4)


def test_texts_are_cut_or_padded_to_a_length(tmp_path):
    model = md.models.pretrained(write_language_model(tmp_path, "gpt2"))
    x = model.prepare(TEXTS, length=3)
    assert x["ids"].tolist() == [[0, 2, 3], [0, 4, 2], [0, 3, 0]]
    assert x["mask"].sum(1).tolist() == [3, 3, 2]
    assert model.prepare(["b"], length=20)["mask"].tolist() == [[True] * 2 + [False] * 18]
    assert model.prepare(["a " * 99])["ids"].shape == (1, tiny.LONGEST)
    with pytest.raises(md.InputError, match="at most 32 tokens"):
        model.prepare(TEXTS, length=33)


def test_each_token_is_labelled_with_the_next(tmp_path):
    model = md.models.pretrained(write_language_model(tmp_path, "gpt2"))
    right = model.prepare(["a b c", "c"], length=4)
    for x, mask in ((right, [1, 0, 0, 0]), (padded_on_the_left(right), [0, 0, 1, 0])):
        rows = model.next_token_rows(x)
        assert rows.mask.tolist() == [[1, 1, 1, 0], mask]
        assert rows.y[rows.mask].tolist() == [2, 3, 4, 4]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gpt2", "qwen2"])
def test_lora_adapts_a_language_model_to_its_next_tokens(case, tmp_path):
    model = md.models.pretrained(write_language_model(tmp_path, case))
    x = padded_on_the_left(model.prepare(TEXTS))
    rows = jax.device_get(model.next_token_rows(jax.tree.map(lambda leaf: leaf[None], x)))
    episodes, support = md.Episodes(rows, rows), take(rows, 0)
    learner = md.learner(
        md.models.lora(model, 2, layers=["*/query", "*/value"]),
        md.classification(model.vocabulary),
        head=False,
        inner=md.InnerLoop(2, 0.3),
        regularizers=md.query_dropout(0.0, sites="layer1"),
    )
    state = md.init(learner, KEY, episodes)

    def loss(variables):
        log_chances = special.log_softmax(apply(model.module, variables, x), axis=-1)
        return -log_chances[support.mask, support.y[support.mask]].mean()

    adapted = md.weights(learner, md.adapt(learner, state, support))
    stepped, info = md.meta_step(learner, state, KEY, episodes)
    np.testing.assert_allclose(info.loss, loss(adapted), rtol=1e-4)
    assert info.loss < 0.98 * loss(model.variables)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(stepped.params))


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"activation_function": "relu"}, "activation_function='relu'"),
        ("gpt2", {"tie_word_embeddings": False}, "lack lm_head.weight"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "rope_type='yarn'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type='dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "without its factor"),
        ("llama", {"rope_parameters": {"mrope_section": [1, 1]}}, "mrope_section"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"attention_bias": True}, "lack layers.0.self_attn.q_proj.bias"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
    ],
)
def test_a_setting_that_would_not_be_followed_is_named(case, changes, message, tmp_path):
    with pytest.raises(md.InputError, match=message):
        md.models.pretrained(write_language_model(tmp_path, case, **changes))


def test_the_tokenizers_two_files_must_agree(tmp_path):
    stated = {"add_bos_token": True, "add_eos_token": False, "padding_side": "left"}
    write_language_model(tmp_path, "mistral")
    write_files(tmp_path, {"tokenizer_config.json": json.dumps(stated)})
    assert md.models.pretrained(tmp_path).prepare(["a"], length=2)["ids"].tolist() == [[0, 2]]
    write_files(tmp_path, {"tokenizer_config.json": json.dumps(stated | {"add_eos_token": True})})
    with pytest.raises(md.InputError, match="add_eos_token=True"):
        md.models.pretrained(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({tiny.INDEX: '{"weight_map": {"a": "../model.safetensors"}}'}, "in its own folder"),
        ({tiny.INDEX: '{"weight_map": {"a": "pytorch_model.bin"}}'}, "must name safetensors"),
        ({tiny.INDEX: "[]"}, "must name safetensors"),
        ({tiny.INDEX: '{"weight_map": {"a": "other.safetensors"}}'}, "has no other.safetensors"),
        ({"model-2-of-2.safetensors": "cut"}, "model-2-of-2.safetensors of .* is damaged"),
    ],
)
def test_damaged_split_weights_are_refused(files, message, tmp_path):
    with pytest.raises(md.InputError, match=message):
        md.models.pretrained(write_files(write_language_model(tmp_path, "split bfloat16"), files))


def test_the_checksum_covers_split_weights(tmp_path):
    checkpoint = Checkpoint(write_language_model(tmp_path, "split bfloat16"), None)
    before = checkpoint.checksum()
    write_files(tmp_path, {"model-2-of-2.safetensors": "other"})
    assert checkpoint.checksum() != before


def test_split_weights_are_downloaded_once(tmp_path, monkeypatch):
    remote, local = write_language_model(tmp_path / "hub", "split bfloat16"), tmp_path / ("a" * 40)
    local.mkdir()
    offered, fetched = [file.name for file in remote.iterdir()], []

    def download(name, file, revision):
        fetched.append(file)
        (local / file).write_bytes((remote / file).read_bytes())

    for file in set(Checkpoint.files) & set(offered):
        (local / file).write_bytes((remote / file).read_bytes())
    monkeypatch.setattr(Checkpoint, "_downloaded", lambda *_: local)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: offered)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: 1 / 0)
    with pytest.raises(md.InputError, match="could not be fetched whole"):
        md.models.pretrained("a/model")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for _ in range(2):
        found = md.models.pretrained("a/model").variables
        chex.assert_trees_all_equal(found, md.models.pretrained(remote).variables)
    assert fetched == [tiny.INDEX, "model-1-of-2.safetensors", "model-2-of-2.safetensors"]


def test_an_argument_for_another_kind_of_model_is_refused(tmp_path):
    gpt2 = write_language_model(tmp_path / "gpt2", "gpt2")
    with pytest.raises(md.InputError, match="no image size"):
        md.models.pretrained(gpt2, image_size=8)
    with pytest.raises(md.InputError, match="first"):
        md.models.pretrained(gpt2, features="first")
    with pytest.raises(md.InputError, match="features is for language models"):
        md.models.pretrained(write_checkpoint(tmp_path / "bert", "bert"), features="mean")


def test_fit_refuses_a_language_model_as_its_encoder(tmp_path):
    lines = [f"shop{row % 20},a b {'c ' * row},{row % 7 / 3}" for row in range(200)]
    write_files(tmp_path, {"table.csv": "\n".join(["shop,review,stars", *lines])})
    arguments = ["fit", str(tmp_path / "table.csv"), "--task=shop", "--target=stars"]
    arguments += ["--text=review", f"--encoder={write_language_model(tmp_path / 'lm', 'gpt2')}"]
    with pytest.raises(SystemExit, match="is a causal language model, and no encoder"):
        cli.main([*arguments, f"--workdir={tmp_path / 'fit'}"])


@pytest.mark.slow
@pytest.mark.parametrize("name", real_models.LANGUAGE_MODELS)
def test_a_real_model_gives_the_logits_that_transformers_gave(name):
    try:
        model = md.models.pretrained(name)
    except UnavailableError as error:
        if "SmolLM2" not in name:
            raise
        pytest.skip(str(error))  # Mirrors of the hub may lack it. The tiny models cover its kind.
    expected = real_models.recorded_logits(name, model.variables["params"]["words"]["embedding"])
    for logits in logits_on_either_side(model, real_models.PROMPTS):
        assert logits.shape == expected.shape
        assert np.abs(logits - expected).max() <= 1e-3 - real_models.LOGIT_ROUNDING
