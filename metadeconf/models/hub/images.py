"""Image encoders: ViT (Dosovitskiy et al., ICLR 2021) and DINOv2 (Oquab et al., TMLR 2024)."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from metadeconf.base.errors import ShapeError, require
from metadeconf.models.hub.checkpoint import Checkpoint
from metadeconf.models.hub.transformer import Shape, TorchWeights, filled_batches, through_blocks

_ATTENTION = {name: f"attention.attention.{name}" for name in ("query", "key", "value")}
_ATTENTION["out"] = "attention.output.dense"
_PARTS = {
    "vit": {
        "attention_norm": "layernorm_before",
        "mlp_norm": "layernorm_after",
        "up": "intermediate.dense",
        "down": "output.dense",
    },
    "dinov2": {
        "attention_norm": "norm1",
        "mlp_norm": "norm2",
        "up": "mlp.fc1",
        "down": "mlp.fc2",
        "attention_scale": "layer_scale1.lambda1",
        "mlp_scale": "layer_scale2.lambda1",
    },
}
_BILINEAR = 2  # As Pillow numbers it.
_USUAL_SIDE, _MOST_ASPECT, _IMAGES_AT_ONCE = 224, 16, 2


class VisionTransformer(nn.Module):
    """Maps images with values from 0 to 1 to the last state of the class token.

    Attributes:
        side: The patches along one side of the images that it was trained on.
        mean, deviation: How each channel was standardised then.
    """

    shape: Shape
    patch: int
    side: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        if images.ndim != 4 or images.shape[-1] != 3 or min(images.shape[1:3]) < self.patch:
            raise ShapeError(
                f"The encoder got rows of shape {list(images.shape[1:])}; expected [height, width, "
                f"3], at least {self.patch} pixels a side. Its prepare method makes those."
            )
        width, window, zeros = self.shape.width, (self.patch,) * 2, nn.initializers.zeros
        mean, deviation = jnp.array([self.mean, self.deviation], images.dtype)
        grid = nn.Conv(width, window, window, "VALID", name="patches")((images - mean) / deviation)
        positions = self.param("positions", zeros, (1 + self.side**2, width))
        down, across = (_bicubic(self.side, size).astype(grid.dtype) for size in grid.shape[1:3])
        square = positions[1:].reshape(self.side, self.side, width)
        grid += jnp.einsum("ai,bj,ijc->abc", down, across, square, precision="highest")
        first = self.param("class_token", zeros, (width,)) + positions[0]
        first = jnp.broadcast_to(first, (len(images), 1, width))
        tokens = jnp.concatenate([first, jax.lax.collapse(grid, 1, 3)], axis=1)
        return self.shape.norm("norm")(through_blocks(self.shape, tokens, wanted=1)[:, 0])


@dataclasses.dataclass(frozen=True)
class Cropper:
    """Scales and crops images as `preprocessor_config.json` says, with all sizes times `zoom`."""

    settings: Mapping[str, Any]
    zoom: float = 1.0

    @property
    def height(self) -> int:
        return self._sides("crop_size" if self.settings.get("do_center_crop") else "size")[1]

    def __call__(self, images: Iterable[Any]) -> np.ndarray:
        prepared = [np.asarray(self._cropped(self._scaled(_in_colour(some)))) for some in images]
        require(prepared, "There are no images to prepare.")
        return np.stack(prepared)

    def batches(self, images: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields row numbers and their inputs, in batches of one size."""
        for rows in filled_batches(np.arange(len(images)), _IMAGES_AT_ONCE):
            yield rows, images[rows] / np.float32(255)

    def _scaled(self, image: Any) -> Any:
        sides = self._sides("size")
        if self.settings.get("do_center_crop") and "shortest_edge" in str(self.settings["size"]):
            # Scaling all of a thin strip, only to keep its middle, could take any amount of memory.
            image = _middle(image, *np.minimum(image.size, _MOST_ASPECT * min(image.size)))
            sides = tuple(sides[0] * side // min(image.size) for side in image.size)
        return image.resize(sides, self.settings.get("resample", _BILINEAR))

    def _cropped(self, image: Any) -> Any:
        crops = self.settings.get("do_center_crop")
        return _middle(image, *self._sides("crop_size")) if crops else image

    def _sides(self, name: str) -> tuple[int, ...]:
        size = self.settings.get(name, _USUAL_SIDE)
        size = size.get("shortest_edge", size) if isinstance(size, Mapping) else size
        sides = (size["width"], size["height"]) if isinstance(size, Mapping) else (size, size)
        return tuple(round(side * self.zoom) for side in sides)


def image_encoder(checkpoint: Checkpoint) -> tuple[nn.Module, Any, Cropper]:
    """Returns the module, its parameters, and the function that prepares its inputs."""
    config = checkpoint.settings("config.json")
    kind, steps = config["model_type"], checkpoint.settings("preprocessor_config.json")
    shape = Shape.of(config, norm_first=True, scaled=kind == "dinov2")
    weights = TorchWeights(checkpoint.arrays(), kind)
    params = weights.blocks(shape, _ATTENTION | _PARTS[kind]) | {
        "patches": weights.layer("embeddings.patch_embeddings.projection"),
        "positions": weights["embeddings.position_embeddings"][0],
        "class_token": weights["embeddings.cls_token"][0, 0],
        "norm": weights.layer("layernorm"),
    }
    scales = [steps.get(name, 0.5) for name in ("image_mean", "image_std")]
    mean, deviation = (
        tuple(np.broadcast_to(scale, 3).tolist())
        for scale in (scales if steps.get("do_normalize", True) else (0.0, 1.0))
    )
    side = math.isqrt(len(params["positions"]) - 1)
    module = VisionTransformer(shape, config["patch_size"], side, mean, deviation)
    return module, params, Cropper(steps)


def _in_colour(image: Any) -> Any:
    from PIL import Image  # The core runs with JAX's own packages alone.

    if not isinstance(image, Image.Image):
        pixels = np.asarray(image)
        require(
            pixels.dtype == np.uint8 and pixels.ndim in (2, 3),
            "Give a list of Pillow images, or of uint8 arrays [height, width, channels].",
        )
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    return image.convert("RGB")


def _middle(image: Any, width: int, height: int) -> Any:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _bicubic(old: int, new: int) -> np.ndarray:
    """Returns the matrix `[new, old]` of PyTorch's bicubic resizing, which differs from JAX's."""
    sharpness = -0.75
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    gaps = np.abs(centres[:, None] - taps)
    near = np.polyval([sharpness + 2, -sharpness - 3, 0, 1], gaps)
    far = sharpness * np.polyval([1, -5, 8, -4], gaps)
    places = np.eye(old)[np.clip(taps, 0, old - 1).astype(int)]
    return np.einsum("nt,nto->no", np.where(gaps <= 1, near, far), places)
