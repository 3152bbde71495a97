"""Tiny encoders under the settings that real ones have, and what the references make of them.

With sentence-transformers installed, running this file records those features again.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from tiny_encoders import PATCH, SIDE, WORDS, random_arrays, write_checkpoint

RECORDED = Path(__file__).with_suffix(".json")
TEXTS = ["a b C c", "b", "c a b b " * 40]
PHOTOS = [
    Image.fromarray(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    for shape in ((13, 21, 3), (17, 5, 3))
]
_TODAY = {"embedding_dimension": 8, "pooling_mode": "mean", "include_prompt": True}
_OLDER = {"word_embedding_dimension": 8, "pooling_mode_mean_tokens": False}
_PROMPT = {"prompts": {"topic": "c c "}, "default_prompt_name": "topic"}
TEXT_CASES = {
    "pooling of today": ("bert", {}),
    "first token": ("bert", {"1_Pooling/config.json": _TODAY | {"pooling_mode": "cls"}}),
    "older pooling": ("bert", {"1_Pooling/config.json": _OLDER | {"pooling_mode_cls_token": True}}),
    "tokenizer's limit": ("bert", {"tokenizer_config.json": {"model_max_length": 3}}),
    "cut on the left": (
        "bert",
        {"tokenizer_config.json": {"model_max_length": 3, "truncation_side": "left"}},
    ),
    "older limit": (
        "bert",
        {"sentence_bert_config.json": {"max_seq_length": 5, "do_lower_case": True}},
    ),
    "prompt": ("bert", {"config_sentence_transformers.json": _PROMPT}),
    "fewer features": ("bert", {"config_sentence_transformers.json": {"truncate_dim": 5}}),
    "roberta": ("roberta", {"tokenizer_config.json": {"model_max_length": 150}}),
    "mpnet": ("mpnet", {"tokenizer_config.json": {"model_max_length": 150}}),
}
_VIT, _BIT = ({"image_processor_type": f"{name}ImageProcessor"} for name in ("ViT", "Bit"))
IMAGE_CASES = {
    "whole number for ViT": _VIT | {"size": 8, "do_center_crop": True, "crop_size": 6},
    "whole number for Bit": _BIT | {"size": 8, "crop_size": 6},
    "short edge without a crop": _BIT | {"size": {"shortest_edge": 6}, "do_center_crop": False},
    "no resizing": _BIT | {"do_resize": False, "crop_size": 8},
    "neither": _VIT | {"do_resize": False},
    "no rescaling": _VIT
    | {"size": 6, "do_rescale": False, "image_mean": [99] * 3, "image_std": [60] * 3},
    "another factor": _VIT
    | {"size": {"height": 4, "width": 8}, "rescale_factor": 0.01, "do_normalize": False},
}


def write_case(folder, name):
    if name in IMAGE_CASES:
        files = {"preprocessor_config.json": IMAGE_CASES[name]}
        write_checkpoint(folder, "dinov2", image_size=PATCH * SIDE)
    else:
        kind, files = TEXT_CASES[name]
        positions = len(random_arrays(kind)["embeddings.position_embeddings.weight"])
        sizes = {"vocab_size": len(WORDS), "max_position_embeddings": positions}
        write_checkpoint(folder, kind, **sizes, layer_norm_eps=1e-5)
        (folder / "preprocessor_config.json").unlink()
        steps = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        modules = [
            {
                "idx": at,
                "name": str(at),
                "path": path,
                "type": f"sentence_transformers.models.{step}",
            }
            for at, (step, path) in enumerate(steps.items())
        ]
        tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}
        tokenizer |= files.get("tokenizer_config.json", {})
        files = {"modules.json": modules, "1_Pooling/config.json": _TODAY} | files
        files["tokenizer_config.json"] = tokenizer
    for file, content in files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(content))
    return folder


def texts_of(name):
    """The tiny vocabulary's unknown token has the id at which the later bodies see padding."""
    return TEXTS if TEXT_CASES[name][0] == "bert" else [text.lower() for text in TEXTS]


def by_reference(folder, name):
    import sentence_transformers
    import transformers

    if name in TEXT_CASES:
        return sentence_transformers.SentenceTransformer(str(folder)).encode(texts_of(name))
    model = transformers.AutoModel.from_pretrained(folder)
    prepare = transformers.AutoImageProcessor.from_pretrained(folder)
    return [
        model(**prepare(photo, return_tensors="pt")).pooler_output.detach()[0] for photo in PHOTOS
    ]


if __name__ == "__main__":
    lines = []
    for name in TEXT_CASES | IMAGE_CASES:
        with tempfile.TemporaryDirectory() as place:
            features = np.array(by_reference(write_case(Path(place), name), name), float)
        lines.append(f"{json.dumps(name)}: {json.dumps(features.round(6).tolist())}")
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
