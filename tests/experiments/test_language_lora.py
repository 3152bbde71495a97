"""The example of LoRA on a language model, with a tiny random model and generated texts."""

import itertools

import numpy as np
import pandas as pd
import pytest
from tiny_language_models import write_language_model

import metadeconf as md
from experiments.examples import language_lora
from experiments.speed.gpt2_adapters import ADAPTED_LAYERS
from experiments.speed.workloads import WORKLOADS


@pytest.fixture
def folder(tmp_path):
    """Each of 27 intents repeats three words of its own, and then adds one at random."""
    random = np.random.default_rng(0)
    for file in ("train.csv.gz", "test.csv"):
        rows = [
            (" ".join([*words * 3, random.choice(list("abc"))]), "_".join(words))
            for words in itertools.product("abc", repeat=3)
            for _ in range(4)
        ]
        pd.DataFrame(rows, columns=["text", "category"]).to_csv(tmp_path / file, index=False)
    return tmp_path


def test_no_intent_is_in_two_splits(folder):
    tables = language_lora.read_intents(folder)
    assert [table.category.nunique() for table in tables] == [15, 6, 6]
    assert pd.concat(tables).category.value_counts().tolist() == [8] * 27


def test_a_folder_without_the_data_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"must hold train.csv and test.csv"):
        language_lora.read_intents(tmp_path)


def test_the_speed_workload_has_the_examples_step(folder):
    gpt = md.models.pretrained(write_language_model(folder / "gpt2", "gpt2"), features="mean")
    table, workload = language_lora.read_intents(folder)[0], WORKLOADS["lora"]
    tasks = language_lora.draw_tasks(gpt, table, language_lora.TASKS_PER_STEP)
    for ours, timed in zip(tasks, workload.episodes(), strict=True):
        assert ours.x["ids"].shape == timed.x["ids"].shape
    model, network = language_lora.with_adapters(gpt, table.text), workload.network
    assert (language_lora.INNER.steps, model.rank) == (workload.inner_steps, network.rank)
    layers = [layer.partition("/")[2] for layer in model.layers]
    assert layers == list(ADAPTED_LAYERS) * network.adapted_blocks


@pytest.mark.slow
def test_new_intents_improve_after_adaptation(folder, monkeypatch, capsys):
    ways = {"idle": md.InnerLoop(1, 0.0), "working": md.InnerLoop(1, 0.1, head_learning_rate=5.0)}
    monkeypatch.setattr(language_lora, "FINE_TUNING", ways)
    name = write_language_model(folder / "gpt2", "gpt2")
    baseline, results = language_lora.main(folder, name, steps=20, tasks=24)
    assert "fine-tuning (working)" in capsys.readouterr().out
    assert baseline.mean > 0.5
    assert len(results) == 2
    for before, after, report in results.values():
        assert before.mean < 0.35 < 0.6 < after.mean
        assert report.verdict == "adapts"
