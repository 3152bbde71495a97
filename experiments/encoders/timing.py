"""Times the pretrained encoders beside `transformers` on PyTorch, with their preprocessing."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

import metadeconf as md
from experiments.harness.isolation import in_own_process
from metadeconf.auto.dataset.settings import IMAGE_ENCODER, TEXT_ENCODER

_IMAGES, _TEXTS, _ROUNDS = 64, 3000, 2
_BATCHES = {IMAGE_ENCODER: (4, 16), TEXT_ENCODER: (32, 128)}


def rates(texts: Sequence[str]) -> pd.DataFrame:
    """Returns the examples a second, once compiled. PyTorch gets its best batch size."""
    images = list(np.random.default_rng(0).integers(256, size=(_IMAGES, 32, 32, 3), dtype=np.uint8))
    examples = {IMAGE_ENCODER: images, TEXT_ENCODER: list(texts[:: max(len(texts) // _TEXTS, 1)])}
    contenders = {"metadeconf": _ours, "transformers": _theirs}
    return pd.DataFrame(
        {
            contender: {name: in_own_process(rate, name, some) for name, some in examples.items()}
            for contender, rate in contenders.items()
        }
    )


def _ours(name: str, examples: list[Any]) -> float:
    encoder = md.models.pretrained(name)
    return _rate(lambda: encoder.encode(examples), len(examples))


def _theirs(name: str, examples: list[Any]) -> float:
    import torch
    import transformers

    model, options = transformers.AutoModel.from_pretrained(name).eval(), {"return_tensors": "pt"}
    if name == IMAGE_ENCODER:
        prepare = transformers.AutoImageProcessor.from_pretrained(name)
    else:  # Texts of like length go together, as sentence-transformers arranges them.
        prepare, examples = (
            transformers.AutoTokenizer.from_pretrained(name),
            sorted(examples, key=len),
        )
        options |= {"padding": "longest"}

    @torch.inference_mode()
    def encode(size: int) -> None:
        for start in range(0, len(examples), size):
            model(**prepare(examples[start : start + size], **options))

    return max(_rate(lambda size=size: encode(size), len(examples)) for size in _BATCHES[name])  # type: ignore[misc]


def _rate(work: Callable[[], Any], count: int) -> float:
    seconds = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return count / min(seconds)
