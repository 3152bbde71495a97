"""The frequencies of rotary position embeddings (RoPE): Su et al., "RoFormer", 2021."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from metadeconf.base.errors import require
from metadeconf.sources.checkpoint import Checkpoint, require_settings

# Each way of stretching the positions over longer texts, and the settings that it needs.
_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}


def rotary_frequencies(
    checkpoint: Checkpoint, config: Mapping[str, Any], head_width: int
) -> tuple[float, ...]:
    """Returns the angle by which each pair of a head's channels turns from one token to the next.

    Newer configs hold all settings in `rope_parameters`. Older ones have `rope_scaling` beside
    `rope_theta`.
    """
    rope = {
        "rope_theta": config.get("rope_theta", 10_000),
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
        "original_max_position_embeddings": config["max_position_embeddings"],
    } | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    require(
        scaling in _SCALINGS,
        f"{checkpoint.name} sets rope_type={scaling!r}, which is not supported; choose a model "
        f"with {', '.join(_SCALINGS)}.",
    )
    for name in _SCALINGS[scaling]:
        require(name in rope, f"{checkpoint.name} sets rope_type={scaling!r} without its {name}.")
    known = ("rope_type", "type", "rope_theta", "original_max_position_embeddings")
    require_settings(checkpoint, rope, {"partial_rotary_factor": 1}, known + _SCALINGS[scaling])

    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_width, 2) / head_width)
    if scaling == "linear":
        frequencies /= rope["factor"]
    if scaling == "llama3":
        # Frequencies with many turns in the trained length are kept, and low ones are reduced.
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
        bounds = rope["low_freq_factor"], rope["high_freq_factor"]
        frequencies *= np.interp(turns, bounds, (1 / rope["factor"], 1))
    return tuple(frequencies.tolist())
