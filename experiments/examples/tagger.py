"""A transformer tagger with dict inputs, ragged lengths and a label for each token.

python -m experiments.examples.tagger

Each task is a small language. Its words fall into families, and the task decides which family gets
which tag, so the tags must be read from the support sentences.
"""

from collections.abc import Iterator

import jax
import numpy as np
import optax
from flax import linen as nn

import metadeconf as md

# These are the sizes of the vocabulary and of the tag set.
WORDS, TAGS = 30, 3


class Tagger(nn.Module):
    """One transformer block, which returns features for each token."""

    width: int = 16

    @nn.compact
    def __call__(self, x: dict[str, jax.Array]) -> jax.Array:
        tokens = nn.Embed(WORDS, self.width)(x["ids"])
        visible = nn.make_attention_mask(x["real"], x["real"])
        tokens += nn.MultiHeadAttention(2)(nn.LayerNorm()(tokens), mask=visible)
        tokens += nn.Dense(self.width)(nn.gelu(nn.Dense(self.width)(nn.LayerNorm()(tokens))))
        return nn.LayerNorm()(tokens)  # [rows, tokens, features]; the library adds the head.


def sentences(seed: int, tasks: int = 8, longest: int = 8) -> Iterator[md.Episodes]:
    """Yields batches of tasks, with padded sentences and a random tag for each family of words."""
    random = np.random.default_rng(seed)
    while True:
        tags = random.permuted(np.tile(np.arange(TAGS), (tasks, 1)), axis=1)
        halves = []
        for _ in ("support", "query"):
            ids = random.integers(WORDS, size=(tasks, 4, longest))
            real = np.arange(longest) < random.integers(2, longest + 1, size=(tasks, 4, 1))
            y = np.take_along_axis(tags[:, None], ids % TAGS, axis=2)
            halves.append(md.Rows({"ids": ids, "real": real}, np.where(real, y, -100), mask=real))
        yield md.Episodes(*halves)


def build() -> md.Learner:
    """Returns MAML with one inner step, and a classification head on each token."""
    inner = md.InnerLoop(steps=1, learning_rate=0.3)
    return md.learner(Tagger(), md.classification(TAGS), inner=inner, optimizer=optax.adam(1e-2))


def main(learner: md.Learner, steps: int = 300) -> tuple[float, float]:
    """Returns the accuracy before and after adaptation, on longer sentences than in training."""
    state = md.train(learner, sentences(0), key=jax.random.key(0), steps=steps)
    longer = next(sentences(1, tasks=100, longest=12))
    before, after = (md.evaluate(learner, state, longer, steps=count) for count in (0, 1))
    print(f"Tags right on new tasks: {before} before adaptation, and {after} after it.")
    return before.mean, after.mean


if __name__ == "__main__":
    main(build())
