"""Predicts the activity of compounds in a new assay (Appendix D.3 of the paper)."""

import functools
import textwrap
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from absl.flags import FlagValues
from flax import linen as nn

import metadeconf as md
from experiments.datasets.assays import BITS, Assays, in_words
from experiments.harness.flags import Flags
from experiments.harness.learners import build_learner
from experiments.harness.methods import DataFacts
from experiments.harness.run import Benchmark, FinalTest
from metadeconf.base.objectives import pearson
from metadeconf.tools import digest

# This is the network of Appendix D.3.
NETWORK = md.models.mlp((500, 500), activation=nn.leaky_relu, batch_norm=True)
# The paper's Table 2 counts the assays whose R² is above this.
USEFUL_R2 = 0.3


def define_activity_flags(define: Flags) -> None:
    """Defines the flags that the pQSAR and FS-Mol experiments share."""
    define.switch("center_labels", "Subtract the support set's mean activity from a task's labels.")
    define.count("audit_queries", "The most query compounds in validation and the audit.", least=2)
    define.count("test_support_sets", "How many support sets the test draws for each assay.")


def activity_benchmark(flags: FlagValues, title: str, load: Callable[[], Assays]) -> Benchmark:
    """Builds the learner and the task samplers for the assays that `load` returns."""
    assays = load()
    in_split = assays.splits.examples(assays.assays, "assay")
    label_range = _label_range(assays, in_split[0], flags.center_labels)
    facts = DataFacts(md.regression("r2"), (BITS,), label_range, {"fingerprint": range(BITS)})
    learner, method = build_learner(flags, NETWORK, facts)
    sampler = functools.partial(
        md.data.task_sampler,
        jax.device_put(assays.packed),
        assays.activities,
        assays.assays,
        shots=flags.shots,
        in_support=assays.in_support,
        center=flags.center_labels,
        decode=_unpacked,
    )
    known, validation, test = (
        sampler(among=among, queries=flags.audit_queries, in_turn=held_out)
        for among, held_out in zip(in_split, (False, True, True), strict=True)
    )
    whole = sampler(among=in_split[2], queries=len(assays.assays))
    shots = f"{flags.shots}-shot"
    if assays.in_support is not None:
        shots = f"given support sets, sampled down to {flags.shots}"
    return Benchmark(
        description=f"{title}: {shots}, {assays.splits} assays.\n"
        f"{textwrap.fill(f'Data: {in_words(assays.counts)}.', 88)}\n{method}",
        learner=learner,
        train=sampler(among=in_split[0], queries=flags.queries),
        validation=validation,
        test=test,
        audit=known,
        data_digest=digest(assays.packed, assays.activities, assays.in_support, *in_split),
        final_test=functools.partial(
            score_assays, learner, whole, flags.test_support_sets, assays.counts
        ),
    )


def score_assays(
    learner: md.Learner,
    sampler: md.data.TaskSampler,
    draws: int,
    counts: dict[str, int],
    state: md.State,
    key: jax.Array,
) -> FinalTest:
    """Scores each assay on all of its query compounds. Intervals are over assays."""
    scores = [
        [_score(learner, state, task) for task in sampler.every_task(draw_key)]
        for draw_key in jax.random.split(key, draws)
    ]
    r, mse, undefined = np.moveaxis(np.array(scores, float), -1, 0)
    r2 = (r**2).mean(0)
    score, signed, error = map(md.Estimate.of, (r2, r.mean(0), mse.mean(0)))
    summary = {
        "mean_r2": score.mean,
        "median_r2": float(np.median(r2)),
        "above_0.3": int((r2 > USEFUL_R2).sum()),
        "mean_r": signed.mean,
        "mse": error.mean,
        "undefined_correlations": int(undefined.sum()),
    }
    text = (
        f"Test r2: {score} (95% interval, {len(r2)} assays); median {summary['median_r2']:.3g}; "
        f"{summary['above_0.3']} above {USEFUL_R2}.\nSigned r: {signed}. MSE: {error}. "
        f"Undefined correlations, which count as 0: {int(undefined.sum())} of {r.size}."
    )
    return FinalTest(r2, {"assays": summary, "data": counts}, text)


@functools.partial(jax.jit, static_argnums=0)
def _score(learner: md.Learner, state: md.State, task: md.Episodes) -> jax.Array:
    """Returns one assay's Pearson r, its MSE, and 1 if r is undefined or else 0."""
    x, y, mask, *_ = task.query
    predicted = md.predict(learner, md.adapt(learner, state, task.support), x, mask=mask)
    constant = [pearson(values, values, mask)[0] == 0 for values in (predicted, y)]
    mse = md.masked_mean((predicted - y) ** 2, mask)[0]
    return jnp.stack([pearson(predicted, y, mask)[0], mse, constant[0] | constant[1]])


def _unpacked(packed: jax.Array) -> jax.Array:
    """Expands packed fingerprints to zeros and ones."""
    return jnp.unpackbits(packed, axis=-1).astype(jnp.float32)


def _label_range(assays: Assays, known: np.ndarray, centered: bool) -> tuple[float, float]:
    """Returns the lowest and highest training label, after centring each assay if `centered`."""
    labels = pd.Series(assays.activities[known])
    if centered:
        labels -= labels.groupby(assays.assays[known]).transform("mean")
    return labels.min(), labels.max()
