"""The bundled networks. Each is an ordinary Linen module that ends at the features."""

from collections.abc import Callable, Iterable

import jax
from flax import linen as nn

from metadeconf.base.errors import ShapeError, require_choice, require_count, require_number
from metadeconf.models.layers import Site
from metadeconf.models.pooling import PooledBatchNorm, max_pool

Activation = Callable[[jax.Array], jax.Array]

# The side of the square code in Yin et al.'s pose network.
_CODE_SIDE = 14


class Mlp(nn.Module):
    """A multilayer perceptron on flattened rows; see `mlp`."""

    widths: tuple[int, ...]
    activation: Activation
    batch_norm: bool
    first_bias_range: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = jax.lax.collapse(x, 1)
        for index, width in enumerate(self.widths):
            if index:
                x = Site(name=f"layer{index}")(x)
            bias_init = _symmetric_uniform(0.0 if index else self.first_bias_range)
            x = nn.Dense(width, use_bias=not self.batch_norm, bias_init=bias_init)(x)
            if self.batch_norm:
                x = nn.BatchNorm(use_running_average=False)(x)
            x = self.activation(x)
        return x


class ConvNet(nn.Module):
    """A stack of convolution, batch norm and ReLU blocks; see `convnet`."""

    filters: int
    blocks: int
    downsample: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        pooled = self.downsample == "pool"
        _check_images(x, least_side=2**self.blocks if pooled else 1)
        for index in range(self.blocks):
            if index:
                x = Site(name=f"block{index}")(x)
            # Batch norm would cancel a bias.
            x = _conv(self.filters, 2 if self.downsample == "stride" else 1, use_bias=False)(x)
            normalise = PooledBatchNorm if pooled else nn.BatchNorm
            x = nn.relu(normalise(use_running_average=False, name=f"BatchNorm_{index}")(x))
        return x.mean(axis=(1, 2)) if self.downsample == "none" else jax.lax.collapse(x, 1)


class EncoderDecoder(nn.Module):
    """A convolutional encoder, followed by a `ConvNet` on its code; see `encoder_decoder`."""

    filters: int
    pool: bool = True
    downsample: str = "none"

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        _check_images(x, least_side=5)
        x = Site(name="encoder1")(nn.relu(_conv(32, stride=2)(x)))
        x = nn.relu(_conv(48, stride=2)(x))
        x = Site(name="encoder2")(max_pool(x) if self.pool else x)
        x = Site(name="encoder3")(nn.relu(_conv(64, stride=2)(x)))
        code = nn.Dense(_CODE_SIDE**2)(jax.lax.collapse(x, 1))
        x = Site(name="code")(code.reshape(-1, _CODE_SIDE, _CODE_SIDE, 1))
        return ConvNet(self.filters, blocks=4, downsample=self.downsample, name="decoder")(x)


def mlp(
    widths: Iterable[int],
    *,
    activation: Activation = nn.relu,
    batch_norm: bool = False,
    first_bias_range: float = 0.0,
) -> nn.Module:
    """Builds dense hidden layers, with the sites "layer1", "layer2", ... between them.

    Args:
        widths: The hidden layers' sizes. With none, the learner is a linear model.
        activation: The function after each layer.
        batch_norm: Normalise before each activation.
        first_bias_range: Draw the first layer's biases from ±this, which spreads its kinks over a
            low-dimensional input. With 0 they all start at the origin.

    Returns:
        A Linen module that maps rows to features.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> module, x = md.models.mlp((40, 20)), np.zeros((5, 3))
        >>> jax.eval_shape(module.init_with_output, jax.random.key(0), x)[0].shape
        (5, 20)
    """
    widths = tuple(widths) if isinstance(widths, Iterable) else (widths,)
    for width in widths:
        require_count("A layer's width", width)
    require_number("first_bias_range", first_bias_range)
    return Mlp(widths, activation, batch_norm, first_bias_range)


def convnet(filters: int = 64, *, downsample: str = "stride", blocks: int = 4) -> nn.Module:
    """Builds blocks of 3×3 convolution, batch norm and ReLU.

    It takes images of `[height, width, channels]`, and has the sites "block1", ... between its
    blocks.

    Args:
        filters: The channels of each block.
        downsample: Each block halves the map by "stride" 2 or by max-"pool", and the last map is
            flattened. With "none" the map keeps its size, and the features are its spatial mean.
        blocks: The number of blocks.

    Returns:
        A Linen module that maps rows to features.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> module, x = md.models.convnet(32), np.zeros((5, 28, 28, 1))
        >>> jax.eval_shape(module.init_with_output, jax.random.key(0), x)[0].shape
        (5, 128)
    """
    require_count("filters", filters)
    require_count("blocks", blocks)
    require_choice("downsample", downsample, ("stride", "pool", "none"))
    return ConvNet(filters, blocks, downsample)


def encoder_decoder(filters: int = 64, *, pool: bool = True, downsample: str = "none") -> nn.Module:
    """Builds Yin et al.'s pose network, which Jiang et al. cite for their Table 5.

    Three strided convolutions encode an image as a 14×14 code, which a `convnet` reads. For
    28×28 images, give `pool=False` and `downsample="stride"`, or it hardly learns.
    The sites are "encoder1" to "encoder3", "code", and "decoder/block1" to "decoder/block3".

    Args:
        filters: The channels of that `convnet`.
        pool: Also max-pool in the encoder. That suits 128×128 images, but leaves a 2×2 map of a
            28×28 one.
        downsample: That `convnet`'s, "none" or "stride". With "none" it averages over the code's
            196 places, and learns slowly.

    Returns:
        A Linen module that maps rows to features.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> module, x = md.models.encoder_decoder(32), np.zeros((5, 28, 28, 1))
        >>> jax.eval_shape(module.init_with_output, jax.random.key(0), x)[0].shape
        (5, 32)

    References:
        Yin et al., "Meta-learning without memorization", ICLR 2020.
    """
    require_count("filters", filters)
    require_choice("downsample", downsample, ("none", "stride"))
    return EncoderDecoder(filters, pool, downsample)


def _conv(filters: int, stride: int, use_bias: bool = True) -> nn.Conv:
    """Returns a 3×3 convolution with one pixel of padding."""
    return nn.Conv(filters, (3, 3), stride, padding=1, use_bias=use_bias)


def _symmetric_uniform(limit: float) -> Callable[..., jax.Array]:
    """Returns an initializer that draws uniformly from ±`limit`."""
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -limit, limit)


def _check_images(x: jax.Array, least_side: int) -> None:
    """Raises a `ShapeError` unless `x` is a batch of images of at least `least_side` a side."""
    if x.ndim != 4 or min(x.shape[1:3]) < least_side:
        raise ShapeError(
            f"The network got rows of shape {list(x.shape[1:])}; expected images of [height, "
            f"width, channels], at least {least_side}×{least_side}. For grey images, pass "
            "x[..., None]."
        )
