"""The network of the workload "lora": distilgpt2's architecture, with seeded random weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import metadeconf as md
from metadeconf.models.hub.decoders import CausalTransformer
from metadeconf.models.hub.transformer import Shape

ADAPTED_LAYERS = ("query", "value")
EPSILON = 1e-5  # GPT-2's epsilon for layer normalisation.


class Gpt2Adapters(NamedTuple):
    """A frozen GPT-2 with LoRA in its last blocks, as in `experiments.examples.language_lora`.

    Its features are the mean over a text's tokens. The default sizes are distilgpt2's.

    Attributes:
        frozen_blocks: The number of blocks before the first adapter.
        rank: The rank of each LoRA adapter.
        words: The size of the vocabulary.
        positions: The greatest number of tokens in a text.
    """

    width: int = 768
    heads: int = 12
    frozen_blocks: int = 4
    adapted_blocks: int = 2
    rank: int = 8
    words: int = 50257
    positions: int = 1024

    @property
    def blocks(self) -> list[str]:
        """The names of all transformer blocks, in order."""
        return [f"block{index}" for index in range(self.frozen_blocks + self.adapted_blocks)]

    def module(self) -> md.Model:
        """Builds the network as a metadeconf model."""
        sizes = self.width, len(self.blocks), self.heads, 4 * self.width
        shape = Shape(*sizes, EPSILON, norm_first=True, activation="gelu_new")
        module = CausalTransformer(shape, self.words, self.positions, tied=True, features="mean")
        model = md.models.from_flax(module, variables={"params": self.base(jax.device_put)})
        adapted = self.blocks[self.frozen_blocks :]
        layers = [f"{block}/{layer}" for block in adapted for layer in ADAPTED_LAYERS]
        return md.models.lora(model, self.rank, layers=layers)

    def base(self, convert: Callable[[np.ndarray], Any]) -> dict[str, Any]:
        """Draws the frozen weights, the same in every process.

        Each array is converted as it is drawn, so that no contender holds the weights twice.
        """
        generator, width = np.random.default_rng(0), self.width

        def draw(*shape: int, mean: float = 0.0) -> Any:
            array = generator.standard_normal(shape, np.float32)
            array *= 0.02
            array += mean
            return convert(array)

        def norm() -> dict[str, Any]:
            return {"scale": draw(width, mean=1.0), "bias": draw(width)}

        layers = dict.fromkeys(("query", "key", "value", "out"), (width, width))
        layers |= {"up": (width, 4 * width), "down": (4 * width, width)}
        weights = {
            "words": {"embedding": draw(self.words, width)},
            "positions": draw(self.positions, width),
            "norm": norm(),
        }
        for block in self.blocks:
            weights[block] = {"attention_norm": norm(), "mlp_norm": norm()} | {
                name: {"kernel": draw(*shape), "bias": draw(shape[1])}
                for name, shape in layers.items()
            }
        return weights

    def products_per_token(self, inner_steps: int) -> tuple[int, int]:
        """Returns the multiplications with frozen matrices for a support and for a query token.

        A block's matrices hold 12 * width**2 weights, and the frozen blocks run once. A matrix
        after an adapter takes 2 products for a gradient, and 4 for one that is differentiated
        again. The first adapted block's query, key and value matrices take only 1, since their
        inputs need no gradient.
        """
        frozen, first, later = 12 * self.frozen_blocks, 3, 12 * self.adapted_blocks - 3
        support, query = frozen + inner_steps * (first + 4 * later), frozen + first + 2 * later
        return support * self.width**2, query * self.width**2
