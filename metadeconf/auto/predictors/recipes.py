"""The meta-learners that `fit` can name, and the settings that it gives them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import optax

import metadeconf as md
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.parts import Need

BINS = 5
_WIDE_INPUTS = 256


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What is stored to build a learner again.

    A stored model relies on this file's constants too, and on the methods' defaults. To change one,
    add a field whose default is the present value.

    Attributes:
        widths: The hidden layers' units; or each block's filters, for images.
        swapped, fingerprint: Input columns.
    """

    backbone: str
    regularizers: Sequence[str]
    ways: int | None
    images: bool
    widths: Sequence[int]
    inner_steps: int
    inner_rate: float
    outer_rate: float
    steps: int
    swapped: Sequence[int]
    fingerprint: Sequence[int]
    bins: int = BINS
    heads: int = 16

    def network(self) -> Any:
        if self.images:
            return md.models.convnet(self.widths[0], blocks=len(self.widths))
        return md.models.mlp(self.widths, first_bias_range=1.0)

    def learner(self) -> md.Learner:
        backbone = BACKBONES[self.backbone](self)
        # The mean over M bins divides the head's rate by M.
        head_rate = self.inner_rate * (self.bins if "bins" in self.regularizers else 1)
        schedule = optax.cosine_decay_schedule(self.outer_rate, self.steps)
        return md.learner(
            self.network(),
            md.classification(self.ways) if self.ways else md.regression(),
            backbone=backbone,
            regularizers=[REGULARIZERS[name](self) for name in self.regularizers],
            optimizer=optax.chain(optax.clip_by_global_norm(10.0), optax.adam(schedule)),
            inner=md.InnerLoop(
                self.inner_steps,
                self.inner_rate,
                head_learning_rate=head_rate,
                clip=10.0,
                # Nobody tunes the inner rates here, so they are learned.
                learn_rates=Need.UNROLLING not in backbone.lacks and self.backbone != "meta_sgd",
            ),
        )


def recipe_for(backbone: str, regularizers: Sequence[str], dataset: Dataset, steps: int) -> Recipe:
    schema, ways = dataset.schema, dataset.tasks.target.ways
    width = math.prod(schema.row_shape)
    images, wide = bool(schema.image_size), width > _WIDE_INPUTS
    # A step on the first layer grows with a row's squared length. A molecule sets some 50 bits.
    length = 0 if images else len(schema.numbers) + len(schema.categories) + 50 * bool(schema.bits)
    return Recipe(
        backbone=backbone,
        regularizers=regularizers,
        ways=ways,
        images=images,
        widths=[32] * 4 if images else [128, 128] if wide else [64, 64],
        inner_steps=2 if wide else 3,
        inner_rate=(0.3 if ways else 0.05) / max(1, length / 30),
        outer_rate=1e-3 if wide and not images else 3e-3,
        steps=steps,
        swapped=dataset.identity.inputs(schema, informative=False),
        fingerprint=list(range(width - schema.bits, width)),
    )


BACKBONES: dict[str, Callable[[Recipe], md.Backbone]] = {
    "maml": lambda _: md.maml(),
    "anil": lambda _: md.anil(),
    "meta_sgd": lambda _: md.meta_sgd(),
    "t_net": lambda _: md.t_net(),
    "ridge": lambda _: md.ridge(),
    "protonet": lambda _: md.protonet(),
    "gp": lambda recipe: md.gaussian_process(tanimoto=recipe.fingerprint or None),
    "mixture": lambda recipe: md.mixture(recipe.heads),
}
REGULARIZERS: dict[str, Callable[[Recipe], md.Regularizer]] = {
    "dropout": lambda _: md.query_dropout(0.1),
    # Labels are standardised, so nearly all lie in this range.
    "bins": lambda recipe: md.bins(recipe.bins, 0.2, None if recipe.ways else (-2.5, 2.5)),
    "swap": lambda recipe: md.feature_swap(recipe.swapped or None),
    "label_scale": lambda _: md.label_scale(),
    "mlti": lambda _: md.mlti(),
    "metamix": lambda _: md.metamix(),
}
