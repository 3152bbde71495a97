"""Writes tiny random checkpoints in the hub's layout, and runs them by a plain NumPy route."""

import json

import numpy as np
import safetensors.numpy
import tokenizers
from scipy import special

WIDTH, HIDDEN, HEADS, PATCH, SIDE = 8, 16, 2, 2, 3
WORDS = ["[PAD]", "[UNK]", "a", "b", "c"]
# A block's query, key and value, then its output, two norms and two dense layers.
NAMES = {
    "vit": "attention.attention layernorm_before layernorm_after intermediate.dense output.dense",
    "dinov2": "attention.attention norm1 norm2 mlp.fc1 mlp.fc2",
    "bert": "attention.self attention.output.LayerNorm output.LayerNorm intermediate.dense "
    "output.dense",
}


def random_arrays(kind):
    if kind in ("roberta", "mpnet"):
        return _later_bert(kind)
    attention, first_norm, second_norm, up, down = NAMES[kind].split()
    block = {f"{attention}.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")}
    block |= {"attention.output.dense": (WIDTH, WIDTH), up: (HIDDEN, WIDTH), down: (WIDTH, HIDDEN)}
    block |= {first_norm: (WIDTH,), second_norm: (WIDTH,)}
    layers = {f"encoder.layer.{at}.{name}": block[name] for at in range(2) for name in block}
    if kind == "bert":
        layers["embeddings.LayerNorm"] = (WIDTH,)
        counts = {"word": len(WORDS), "position": 12, "token_type": 2}
        shapes = {f"embeddings.{name}_embeddings.weight": (counts[name], WIDTH) for name in counts}
    else:
        layers["embeddings.patch_embeddings.projection"] = (WIDTH, 3, PATCH, PATCH)
        layers["layernorm"] = (WIDTH,)
        shapes = {"embeddings.cls_token": (1, 1, WIDTH)}
        shapes["embeddings.position_embeddings"] = (1, 1 + SIDE**2, WIDTH)
    if kind == "dinov2":
        for at, branch in np.ndindex(2, 2):
            shapes[f"encoder.layer.{at}.layer_scale{branch + 1}.lambda1"] = (WIDTH,)
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.5, shape).astype("f4") for name, shape in shapes.items()}


def _later_bert(kind):
    arrays, random = random_arrays("bert"), np.random.default_rng(1)
    arrays["embeddings.position_embeddings.weight"] = random.normal(0, 0.5, (160, WIDTH)).astype(
        "f4"
    )
    if kind == "roberta":
        return arrays
    del arrays["embeddings.token_type_embeddings.weight"]
    arrays["encoder.relative_attention_bias.weight"] = random.normal(size=(32, HEADS)).astype("f4")
    renamed = {f"self.{name}": f"attn.{name[0]}" for name in ("query", "key", "value")}
    renamed |= {"attention.output.dense": "attention.attn.o", "attention.output.": "attention."}
    for old, new in renamed.items():
        arrays = {name.replace(old, new): array for name, array in arrays.items()}
    return arrays


def write_checkpoint(folder, kind, **changes):
    config = {"model_type": kind, "hidden_size": WIDTH, "num_hidden_layers": 2, "mlp_ratio": 2}
    config |= {"num_attention_heads": HEADS, "intermediate_size": HIDDEN, "patch_size": PATCH}
    steps = {"size": {"shortest_edge": 8}, "do_center_crop": True, "crop_size": PATCH * SIDE}
    steps |= {"image_mean": [0.4, 0.5, 0.6], "image_std": 0.25}
    vocabulary = {word: place for place, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    files = {
        "config.json": json.dumps(config | changes),
        "preprocessor_config.json": json.dumps(steps),
        "tokenizer.json": tokenizer.to_str(),
        "model.safetensors": safetensors.numpy.save(random_arrays(kind)),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def features(kind, example):
    """Encodes one uint8 image of the trained size, or one list of ids."""
    arrays = random_arrays(kind)
    attention, first_norm, second_norm, up, down = NAMES[kind].split()

    def dense(name, x):
        return x @ arrays[f"{name}.weight"].reshape(-1, x.shape[-1]).T + arrays[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * arrays[f"{name}.weight"] + arrays[f"{name}.bias"]

    def attend(block, x):
        parts = (dense(f"{block}.{attention}.{name}", x) for name in ("query", "key", "value"))
        heads = zip(*(np.split(part, HEADS, axis=1) for part in parts), strict=True)
        read = [special.softmax(q @ k.T / q.shape[1] ** 0.5, axis=1) @ v for q, k, v in heads]
        return dense(f"{block}.attention.output.dense", np.hstack(read))

    def mlp(block, x):
        hidden = dense(f"{block}.{up}", x)
        return dense(f"{block}.{down}", hidden * special.ndtr(hidden))

    if kind == "bert":
        places = {"word": example, "position": np.arange(len(example)), "token_type": 0}
        x = sum(arrays[f"embeddings.{name}_embeddings.weight"][at] for name, at in places.items())
        x = norm("embeddings.LayerNorm", x)
    else:
        pixels = ((example / 255 - [0.4, 0.5, 0.6]) / 0.25).reshape(SIDE, PATCH, SIDE, PATCH, 3)
        patches = pixels.transpose(0, 2, 4, 1, 3).reshape(SIDE**2, -1)
        x = dense("embeddings.patch_embeddings.projection", patches)
        x = np.vstack([arrays["embeddings.cls_token"][0], x])
        x += arrays["embeddings.position_embeddings"][0]
    for block in ("encoder.layer.0", "encoder.layer.1"):
        for number, branch, name in ((1, attend, first_norm), (2, mlp, second_norm)):
            scale, name = arrays.get(f"{block}.layer_scale{number}.lambda1", 1), f"{block}.{name}"
            if kind == "bert":
                x = norm(name, x + branch(block, x))
            else:
                x = x + scale * branch(block, norm(name, x))
    return x.mean(0) if kind == "bert" else norm("layernorm", x)[0]
