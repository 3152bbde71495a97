"""Meta-learns LoRA on distilgpt2, to tell a bank customer's intent from two examples of each.

python -m experiments.examples.language_lora FOLDER

The folder holds train.csv and test.csv of Banking77, gzipped or not. That data set is by Casanueva
et al., "Efficient intent detection with dual sentence encoders", 2020, under CC BY 4.0. Its intents
are split into training, validation and test, and all settings here were chosen on validation tasks.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import pandas as pd

import metadeconf as md

# Tasks and batches are small, so that a CPU can train on them.
WAYS, SHOTS, QUERIES, TOKENS, TASKS_PER_STEP = 5, 2, 2, 16, 2
KEY = jax.random.key(0)
# These steps and rates were chosen on validation tasks.
INNER = md.InnerLoop(2, 0.1, head_learning_rate=10.0)
CURES: dict[str, Any] = {
    "without query dropout": (),
    "with query dropout": md.query_dropout(0.1, sites="features"),
}
# Plain fine-tuning gets whichever of these does best on the validation tasks.
FINE_TUNING = {
    "2 steps of gradient descent": md.InnerLoop(2, 3.0, head_learning_rate=5.0),
    "10 short steps of gradient descent": md.InnerLoop(10, 3.0, head_learning_rate=3.0),
    "10 long steps of gradient descent": md.InnerLoop(10, 3.0, head_learning_rate=10.0),
    "10 steps of Adam": md.InnerLoop(10, optimizer=optax.adam(3e-3)),
}


def read_intents(folder: Path) -> list[pd.DataFrame]:
    """Returns the texts of the training intents, and those of a fifth each to validate and test."""
    files = [file for name in ("train", "test") for file in sorted(folder.glob(f"{name}.csv*"))[:1]]
    if len(files) < 2:
        raise SystemExit(f"{folder} must hold train.csv and test.csv of Banking77.")
    table = pd.concat(map(pd.read_csv, files))
    intents = np.random.default_rng(0).permutation(np.unique(table.category))
    fifth = -(-len(intents) // 5)
    return [table[table.category.isin(part)] for part in np.split(intents, [-2 * fifth, -fifth])]


def draw_tasks(gpt: Any, table: pd.DataFrame, count: int) -> md.Episodes:
    """Draws `count` tokenised tasks of five intents, which get their labels at random."""
    x, places = gpt.prepare(table.text.str.strip(), length=TOKENS), np.arange(len(table))
    sampler = md.data.class_sampler(
        places, table.category.to_numpy(str), ways=WAYS, shots=SHOTS, queries=QUERIES
    )
    return md.Episodes._make(
        rows._replace(x={name: field[np.asarray(rows.x)] for name, field in x.items()})
        for rows in sampler.sample(KEY, count)
    )


def with_adapters(gpt: Any, texts: pd.Series) -> md.Model:
    """Puts LoRA on the queries and values of the last two blocks.

    A few of GPT-2's features dwarf the others, which stalls gradient descent on the head. So the
    last norm is changed to standardise the features of these texts, to a length of about 1.
    """
    x = gpt.prepare(texts.str.strip(), length=TOKENS)
    features, params = jax.jit(gpt.module.apply)(gpt.variables, x), gpt.variables["params"]
    mean, spread = features.mean(0), features.std(0) * gpt.width**0.5
    norm = {
        "scale": params["norm"]["scale"] / spread,
        "bias": (params["norm"]["bias"] - mean) / spread,
    }
    model = md.models.from_flax(gpt.module, variables={"params": params | {"norm": norm}})
    blocks = sum(name.startswith("block") for name in params)
    layers = [f"block{blocks - back}/{layer}" for back in (1, 2) for layer in ("query", "value")]
    return md.models.lora(model, rank=8, layers=layers)


def fine_tuned(model: md.Model, inner: md.InnerLoop, tasks: md.Episodes) -> Any:
    """Scores adapters and a head that start afresh in each task."""
    learner = md.learner(model, md.classification(WAYS), inner=inner)
    return md.evaluate(learner, md.init(learner, KEY, tasks), tasks)


def main(
    folder: Path, name: str | Path = "distilbert/distilgpt2", steps: int = 300, tasks: int = 100
) -> tuple[Any, dict[str, tuple[Any, Any, md.Report]]]:
    """Compares meta-learned LoRA with plain fine-tuning on new intents.

    Returns fine-tuning's accuracy and, for each learner, its accuracy before and after adaptation
    and its audit.
    """
    gpt, tables = md.models.pretrained(name, features="mean"), read_intents(folder)
    model = with_adapters(gpt, tables[0].text.sample(256, replace=True, random_state=0))
    training = draw_tasks(gpt, tables[0], steps * TASKS_PER_STEP)
    validation = draw_tasks(gpt, tables[1], tasks // 2)
    test = draw_tasks(gpt, tables[2], tasks)

    best = max(FINE_TUNING, key=lambda way: fine_tuned(model, FINE_TUNING[way], validation).mean)
    baseline = fine_tuned(model, FINE_TUNING[best], test)
    print(f"Accuracy on new intents after plain fine-tuning ({best}): {baseline}.", flush=True)

    def part(start: int, count: int) -> md.Episodes:
        return jax.tree.map(lambda leaf: leaf[start : start + count], training)

    batches, results = [part(step * TASKS_PER_STEP, TASKS_PER_STEP) for step in range(steps)], {}
    for label, cure in CURES.items():
        learner = md.learner(
            model,
            md.classification(WAYS),
            inner=INNER,
            regularizers=cure,
            optimizer=optax.adam(3e-3),
        )
        state = md.train(learner, batches, key=KEY, steps=steps, validation=validation)
        before, after = (md.evaluate(learner, state, test, steps=count) for count in (0, None))
        report = md.memorization_report(learner, state, KEY, part(0, tasks), test)
        print(f"\nMeta-learned {label}: {before} before adaptation, and {after} after it.")
        print(report, flush=True)
        results[label] = before, after, report
    return baseline, results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a folder with the two files of Banking77")
    main(parser.parse_args().folder)
