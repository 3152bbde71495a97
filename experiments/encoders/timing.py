"""Times the pretrained encoders beside `transformers` on PyTorch, with their preprocessing."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

import metadeconf as md
from experiments.harness.isolation import in_own_process
from metadeconf.auto.dataset.settings import IMAGE_ENCODER, TEXT_ENCODER

# Roughly how many examples are timed. Both are rules of thumb that keep a run short.
_IMAGES, _TEXTS = 64, 3000
_ROUNDS = 2  # The first run includes compiling, so a second is needed.
# The batch sizes that PyTorch tries: a small and a large one, chosen by judgement.
_BATCHES = {IMAGE_ENCODER: (4, 16), TEXT_ENCODER: (32, 128)}


def rates(texts: Sequence[str]) -> pd.DataFrame:
    """Returns the examples encoded per second after warm-up, by encoder and by library."""
    images = list(np.random.default_rng(0).integers(256, size=(_IMAGES, 32, 32, 3), dtype=np.uint8))
    examples = {IMAGE_ENCODER: images, TEXT_ENCODER: list(texts[:: max(len(texts) // _TEXTS, 1)])}
    contenders = {"metadeconf": _metadeconf_rate, "transformers": _transformers_rate}
    return pd.DataFrame(
        {
            contender: {
                name: in_own_process(rate, name, inputs) for name, inputs in examples.items()
            }
            for contender, rate in contenders.items()
        }
    )


def _metadeconf_rate(name: str, examples: list[Any]) -> float:
    """Returns the examples per second that metadeconf's encoder `name` encodes."""
    encoder = md.models.pretrained(name)
    return _rate(lambda: encoder.encode(examples), len(examples))


def _transformers_rate(name: str, examples: list[Any]) -> float:
    """Returns the examples per second that `transformers` encodes, at its better batch size."""
    import torch
    import transformers

    model, options = transformers.AutoModel.from_pretrained(name).eval(), {"return_tensors": "pt"}
    if name == IMAGE_ENCODER:
        prepare = transformers.AutoImageProcessor.from_pretrained(name)
    else:  # Sorting by length reduces padding, as in sentence-transformers.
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
    """Returns `count` divided by the seconds of the fastest of a few runs of `work`."""
    seconds = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return count / min(seconds)
