"""Inputs for real pretrained models, and the outputs that transformers gives for them.

With the extra `peers` installed, running this file records those outputs again.
"""

import hashlib
from pathlib import Path

import numpy as np
import records
from PIL import Image
from tiny_language_models import by_transformers as logits_by_transformers

RECORDED = Path(__file__).with_suffix(".npz")
ENCODERS = [
    "facebook/dinov2-small",
    "google/vit-base-patch16-224",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
]
LANGUAGE_MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
_RANDOM = np.random.default_rng(0)
PHOTOS = [_RANDOM.integers(256, size=shape, dtype=np.uint8) for shape in ((30, 47, 3), (41, 9, 3))]
SENTENCES = ["lost " * 400, "Où est ma carte ?"]
PROMPTS = ["My card has not come, and I ordered it 14 days ago. " * 4, "Où est ma carte ?"]
# No logit of `recorded_logits` is further than this from that of transformers.
LOGIT_ROUNDING = 2e-4
_STATE_STEP = 2**-17  # States are rounded to multiples of this, which keeps within that bound.


def recorded_features(name):
    return records.read_array(RECORDED, name)


def recorded_logits(name, embeddings):
    """Returns every logit of every token of the `PROMPTS`.

    They would fill megabytes, so the record holds the last hidden states. The output layer is the
    model's `embeddings`, which must have the checksum of the one in transformers.
    """
    assert _checksum(embeddings) == records.read_array(RECORDED, f"{name} checksum")
    return _unpacked(records.read_array(RECORDED, name)) @ np.asarray(embeddings).T


def _checksum(matrix):
    return hashlib.sha256(np.ascontiguousarray(matrix, "<f4")).hexdigest()


def _packed(states):
    """Rounds the states, and splits them into planes of bytes, which compress well."""
    steps = np.rint(states / _STATE_STEP).astype(np.int64)
    unsigned = 2 * np.abs(steps) + (steps < 0)
    return np.stack([unsigned.T >> shift & 255 for shift in (0, 8, 16, 24)]).astype(np.uint8)


def _unpacked(planes):
    unsigned = (planes.T * 256 ** np.arange(4)).sum(-1)
    return (np.where(unsigned % 2, -1, 1) * (unsigned // 2) * _STATE_STEP).astype(np.float32)


def features_by_transformers(name):
    import transformers

    model = transformers.AutoModel.from_pretrained(name)
    if model.config.model_type in ("vit", "dinov2"):
        prepare = transformers.AutoImageProcessor.from_pretrained(name)
        inputs = prepare(list(map(Image.fromarray, PHOTOS)), return_tensors="pt")
        return model(**inputs).last_hidden_state.detach()[:, 0].numpy()
    options = {
        "padding": True,
        "truncation": True,
        "max_length": 384 if "mpnet" in name else 256,
        "return_tensors": "pt",
    }
    inputs = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, **options)
    sums = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1).detach()
    return (sums / sums.norm(dim=1, keepdim=True)).numpy()


def states_by_transformers(name):
    """Returns a language model's entries in the record, and checks that they give its logits."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = (torch.tensor([tokenizer.encode(text)]) for text in PROMPTS)
    states = [model.base_model(text).last_hidden_state.detach()[0].numpy() for text in ids]
    planes, output_layer = _packed(np.concatenate(states)), model.lm_head.weight.detach().numpy()
    np.testing.assert_allclose(
        _unpacked(planes) @ output_layer.T,
        logits_by_transformers(name, PROMPTS),
        atol=LOGIT_ROUNDING,
        rtol=0,
    )
    return {name: planes, f"{name} checksum": _checksum(output_layer)}


if __name__ == "__main__":
    arrays = {name: features_by_transformers(name) for name in ENCODERS}
    for name in LANGUAGE_MODELS:
        arrays |= states_by_transformers(name)
    records.write_arrays(RECORDED, arrays, "torch", "transformers", "pillow")
