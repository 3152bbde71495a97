"""Image encoders: ViT (Dosovitskiy et al., ICLR 2021) and DINOv2 (Oquab et al., TMLR 2024)."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from metadeconf.base.errors import ShapeError, require
from metadeconf.models.hub.transformer import Shape, TorchWeights, filled_batches, through_blocks
from metadeconf.sources.checkpoint import Checkpoint, require_settings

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
# These three limits are rules of thumb that bound memory.
_MOST_ASPECT = 16  # A thinner image is cut to this aspect ratio before it is resized and cropped.
_MOST_PIXELS = 2**21  # The largest input of a model that does not crop.
_IMAGES_AT_ONCE = 2  # The batch size in `Encoder.encode`.
# The defaults of transformers' ViT processor. Pillow's resampling 2 is bilinear, and 3 is bicubic.
_VIT = {
    **dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "default_to_square"), True),
    **{"size": 224, "resample": 2, "do_center_crop": False, "crop_size": 224},
    **{"rescale_factor": 1 / 255, "image_mean": 0.5, "image_std": 0.5},
}
# The defaults of its BiT and CLIP processors, with CLIP's channel statistics.
_BIT = _VIT | {
    **{"default_to_square": False, "resample": 3, "do_center_crop": True},
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_PROCESSORS: dict[str, Any] = {"ViT": _VIT, "Bit": _BIT, "CLIP": _BIT}
# Settings that need no preprocessing step. The first two name the processor.
_IGNORED = ("image_processor_type", "feature_extractor_type", "processor_class", "do_convert_rgb")
_ALSO_IGNORED = ("data_format", "return_tensors", "disable_grouping", "_valid_processor_keys")


class VisionTransformer(nn.Module):
    """Maps images with values from 0 to 1 to the last state of the class token.

    Attributes:
        patch: The side of a patch, in pixels.
        side: The number of patches along one side of the images that it was trained on.
        mean, deviation: The values by which each channel is standardised.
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
        """The height of a prepared image, or its shorter side if only that is fixed."""
        return self._sides("crop_size" if self.settings["do_center_crop"] else "size")[1]

    def __call__(self, images: Iterable[Any]) -> np.ndarray:
        prepared = self._prepared(images)
        require(
            len({image.shape for image in prepared}) == 1,
            "This model's do_resize, size and do_center_crop leave the images of different sizes, "
            "so they cannot be rows of one array; crop them to one shape first.",
        )
        return np.stack(prepared)

    def batches(self, images: Iterable[Any]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields row numbers and their inputs, in batches of one size for each shape of image."""
        prepared = self._prepared(images)
        shapes = np.unique([image.shape for image in prepared], axis=0, return_inverse=True)[1]
        for shape in np.unique(shapes):
            for rows in filled_batches(np.flatnonzero(shapes == shape), _IMAGES_AT_ONCE):
                yield rows, np.stack([prepared[row] for row in rows]) / np.float32(255)

    def _prepared(self, images: Iterable[Any]) -> list[np.ndarray]:
        """Returns each image as a uint8 RGB array, resized and cropped."""
        prepared = [np.asarray(self._cropped(self._scaled(_as_rgb(image)))) for image in images]
        require(prepared, "There are no images to prepare.")
        return prepared

    def _scaled(self, image: Any) -> Any:
        settings, sides = self.settings, self._sides("size")
        if "shortest_edge" in settings["size"] and settings["do_resize"]:
            if settings["do_center_crop"]:
                # Scaling all of a thin strip, only to keep its middle, could exhaust memory.
                image = _centre_crop(image, *np.minimum(image.size, _MOST_ASPECT * min(image.size)))
            sides = tuple(sides[0] * side // min(image.size) for side in image.size)
        sides = sides if settings["do_resize"] else image.size
        require(
            settings["do_center_crop"] or math.prod(sides) <= _MOST_PIXELS,
            f"This model does not crop, and an image would have {sides[0]}×{sides[1]} pixels; the "
            f"limit is {_MOST_PIXELS:,}.",
        )
        return image.resize(sides, settings["resample"])

    def _cropped(self, image: Any) -> Any:
        return (
            _centre_crop(image, *self._sides("crop_size"))
            if self.settings["do_center_crop"]
            else image
        )

    def _sides(self, name: str) -> tuple[int, ...]:
        """Returns the width and height in the setting "size" or "crop_size", times `zoom`."""
        size = self.settings[name]
        sides = (size.get(side) or size["shortest_edge"] for side in ("width", "height"))
        return tuple(round(side * self.zoom) for side in sides)


def image_encoder(checkpoint: Checkpoint) -> tuple[nn.Module, Any, Cropper]:
    """Converts a ViT or DINOv2 checkpoint to a module, its parameters and its preprocessor."""
    config = checkpoint.settings("config.json")
    kind, steps = config["model_type"], _preprocessing_settings(checkpoint, config["model_type"])
    shape = Shape.of(config, norm_first=True, scaled=kind == "dinov2")
    weights = TorchWeights(checkpoint.arrays(), kind)
    params = weights.blocks(shape, _ATTENTION | _PARTS[kind]) | {
        "patches": weights.layer("embeddings.patch_embeddings.projection"),
        "positions": weights["embeddings.position_embeddings"][0],
        "class_token": weights["embeddings.cls_token"][0, 0],
        "norm": weights.layer("layernorm"),
    }
    # The module takes values from 0 to 1, so any other scale goes into its standardisation.
    top = 255 * (steps["rescale_factor"] if steps["do_rescale"] else 1)
    scales = (steps["image_mean"], steps["image_std"]) if steps["do_normalize"] else (0.0, 1.0)
    mean, deviation = (tuple((np.broadcast_to(scale, 3) / top).tolist()) for scale in scales)
    side = math.isqrt(len(params["positions"]) - 1)
    module = VisionTransformer(shape, config["patch_size"], side, mean, deviation)
    return module, params, Cropper(steps)


def _preprocessing_settings(checkpoint: Checkpoint, kind: str) -> dict[str, Any]:
    """Returns the preprocessing settings with defaults filled in, and both sizes as dicts."""
    stated = checkpoint.settings("preprocessor_config.json")
    given = {name: value for name, value in stated.items() if value is not None}
    processor = (
        given.get(_IGNORED[0]) or given.get(_IGNORED[1]) or ("ViT" if kind == "vit" else "Bit")
    )
    defaults = _PROCESSORS.get(re.sub("(ImageProcessor|FeatureExtractor).*", "", processor))
    require(
        defaults,
        f"{checkpoint.name} has image_processor_type={processor!r}, which is not supported.",
    )
    steps = dict(defaults or {}, **given)
    require_settings(checkpoint, given, {}, (*_VIT, *_IGNORED, *_ALSO_IGNORED))
    for name, is_square in (("size", steps["default_to_square"]), ("crop_size", True)):
        size = steps[name]
        if isinstance(size, int):
            size = [size, size] if is_square else {"shortest_edge": size}
        size = dict(zip(("height", "width"), size, strict=True)) if isinstance(size, list) else size
        steps[name] = {side: value for side, value in size.items() if value}
        require_settings(checkpoint, steps[name], {}, ("height", "width", "shortest_edge"))
    return steps


def _as_rgb(image: Any) -> Any:
    """Converts a Pillow image or a uint8 array to a Pillow image in RGB."""
    from PIL import Image  # The core runs with JAX's own packages alone.

    if not isinstance(image, Image.Image):
        pixels = np.asarray(image)
        require(
            pixels.dtype == np.uint8 and pixels.ndim in (2, 3),
            "Give a list of Pillow images, or of uint8 arrays [height, width, channels].",
        )
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    return image.convert("RGB")


def _centre_crop(image: Any, width: int, height: int) -> Any:
    """Crops an image to `width` and `height` around its centre."""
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
