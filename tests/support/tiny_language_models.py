"""Tiny random language models under real ones' settings, and what transformers makes of them.

With transformers installed, running this file records their logits again.
"""

import json
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

RECORDED = Path(__file__).with_suffix(".json")
WIDTH, HIDDEN, LAYERS, LONGEST = 16, 24, 2, 32
WORDS = ["<s>", "[UNK]", "a", "b", "c"]
TEXTS = ["a b c c a b a", "c a", "b"]
INDEX = "model.safetensors.index.json"
_GPT2 = {"model_type": "gpt2", "n_embd": WIDTH, "n_head": 2, "n_positions": LONGEST}
_GPT2 |= {"n_layer": LAYERS}
_LLAMA = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": HIDDEN}
_LLAMA |= {"num_hidden_layers": LAYERS, "num_attention_heads": 4}
_LLAMA |= {"max_position_embeddings": LONGEST}
_GROUPED = _LLAMA | {"num_key_value_heads": 2}
# Of this head's four waves, one is kept, one is blended and two are stretched.
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 3.0}
_LLAMA3 |= {"original_max_position_embeddings": 24}
CASES = {
    "gpt2": _GPT2,
    "untied gpt2": _GPT2
    | {"tie_word_embeddings": False, "n_inner": HIDDEN, "activation_function": "gelu"}
    | {"layer_norm_epsilon": 0.1},
    "llama": _LLAMA,
    "tied and grouped": _GROUPED | {"tie_word_embeddings": True, "rms_norm_eps": 0.1},
    "biases": _LLAMA | {"attention_bias": True, "mlp_bias": True},
    "older theta": _LLAMA | {"rope_theta": 5.0, "rope_scaling": None},
    "newer theta": _LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 7.0}},
    "linear scaling": _LLAMA | {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "older llama3": _GROUPED | {"head_dim": 8, "rope_theta": 30.0, "rope_scaling": _LLAMA3},
    "newer llama3": _GROUPED | {"head_dim": 8, "rope_parameters": _LLAMA3 | {"rope_theta": 50.0}},
    "split bfloat16": _GROUPED | {"torch_dtype": "bfloat16"},
    "mistral": _GROUPED | {"model_type": "mistral", "sliding_window": 3},
    "qwen2": _GROUPED | {"model_type": "qwen2", "sliding_window": 2, "use_sliding_window": False},
}


def _gpt2_shapes(config):
    hidden = config.get("n_inner", 4 * WIDTH)
    block = {"ln_1": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
    block |= {"ln_2": (WIDTH,), "mlp.c_fc": (WIDTH, hidden), "mlp.c_proj": (hidden, WIDTH)}
    layers = {f"h.{at}.{name}": block[name] for at in range(LAYERS) for name in block}
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (LONGEST, WIDTH)}
    for name, shape in (layers | {"ln_f": (WIDTH,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {f"transformer.{name}": shape for name, shape in shapes.items()}


def _llama_shapes(config):
    heads = config["num_attention_heads"]
    queries, keys = (
        count * config.get("head_dim", WIDTH // heads)
        for count in (heads, config.get("num_key_value_heads", heads))
    )
    dense = {"q": (queries, WIDTH), "k": (keys, WIDTH), "v": (keys, WIDTH), "o": (WIDTH, queries)}
    dense |= {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    biased = {"q", "k", "v"} if config["model_type"] == "qwen2" else set()
    block = {f"{name}_layernorm.weight": (WIDTH,) for name in ("input", "post_attention")}
    for name, shape in dense.items():
        layer = f"{'self_attn' if len(name) == 1 else 'mlp'}.{name}_proj"
        block[f"{layer}.weight"] = shape
        if name in biased or config.get("attention_bias" if len(name) == 1 else "mlp_bias"):
            block[f"{layer}.bias"] = shape[:1]
    shapes = {f"layers.{at}.{name}": block[name] for at in range(LAYERS) for name in block}
    shapes |= {"embed_tokens.weight": (len(WORDS), WIDTH), "norm.weight": (WIDTH,)}
    return {f"model.{name}": shape for name, shape in shapes.items()}


def _weight_files(config):
    is_gpt2, random = config["model_type"] == "gpt2", np.random.default_rng(0)
    shapes = (_gpt2_shapes if is_gpt2 else _llama_shapes)(config)
    if not config.get("tie_word_embeddings", is_gpt2):
        shapes["lm_head.weight"] = (len(WORDS), WIDTH)
    arrays = {
        name: random.normal(len(shape) == 1 and name.endswith("weight"), 0.3, shape).astype("f4")
        for name, shape in shapes.items()
    }
    if "torch_dtype" not in config:
        return {"model.safetensors": safetensors.numpy.save(arrays)}
    places = {name: f"model-{at % 2 + 1}-of-2.safetensors" for at, name in enumerate(arrays)}
    return {INDEX: json.dumps({"metadata": {}, "weight_map": places}).encode()} | {
        file: safetensors.numpy.save(
            {name: arrays[name].astype(jnp.bfloat16) for name in arrays if places[name] == file}
        )
        for file in places.values()
    }


def write_language_model(folder, case, **changes):
    """The `changes` go into the config alone, and leave the weights as the case has them."""
    vocabulary = {word: place for place, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    config = CASES[case] | {"vocab_size": len(WORDS), "bos_token_id": 0, "eos_token_id": 0}
    files = _weight_files(config) | {
        "config.json": json.dumps(config | changes).encode(),
        "tokenizer.json": tokenizer.to_str().encode(),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def by_transformers(name, texts):
    """Returns the logits of all texts' tokens, in turn. Each text is run alone, with no padding."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # The tiny vocabulary is not of the kind that the architectures' own tokenizers expect.
    kind = "PreTrainedTokenizerFast" if isinstance(name, Path) else "AutoTokenizer"
    tokenizer = getattr(transformers, kind).from_pretrained(name)
    ids = (torch.tensor([tokenizer.encode(text)]) for text in texts)
    return np.concatenate([model(text).logits.detach()[0] for text in ids])


if __name__ == "__main__":
    lines = []
    for case in CASES:
        with tempfile.TemporaryDirectory() as place:
            logits = by_transformers(write_language_model(Path(place), case), TEXTS).astype(float)
        lines.append(f"{json.dumps(case)}: {json.dumps(logits.round(5).tolist())}")
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
