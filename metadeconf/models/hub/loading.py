"""`pretrained`, which loads a checkpoint as an `Encoder` or a `LanguageModel`."""

import os
from typing import Any

from metadeconf.base.errors import require, require_choice
from metadeconf.models.hub.decoders import DECODERS
from metadeconf.models.hub.encoder import encoder_of
from metadeconf.models.hub.language_model import LanguageModel
from metadeconf.sources.checkpoint import Checkpoint


def pretrained(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    image_size: int | None = None,
    features: str | None = None,
) -> Any:
    """Loads a pretrained encoder or causal language model, and runs no code from its files.

    DINOv2 and ViT give the last state of their class token. BERT, RoBERTa, XLM-R and MPNet pool
    their tokens as their files say, or else take the mean. GPT-2, Llama, Mistral and Qwen2 give the
    logits of each next token, `[rows, tokens, vocabulary]`, for a learner with `head=False`.

    A model with a setting that would not be followed is refused. Weights are held in float32, and
    there is no dropout. The layers are "block0/query", "block0/key", ..., and the sites between the
    blocks are "layer1", "layer2", ... Wrap it in `frozen` or `lora`, or all of its weights will
    adapt.

    Args:
        name: A model on the Hugging Face hub, or a folder. It needs a `model.safetensors`, or
            several such files with their index.
        revision: A commit, tag or branch on the hub; the main branch by default.
        image_size: The height to which `prepare` brings images; the model's own by default. A
            smaller one is quicker, and far less accurate.
        features: What a language model gives in place of logits, for the library's head. "last" is
            the final state of each text's last token, "mean" is the mean over its tokens, and
            "tokens" is the state of each, `[rows, tokens, width]`.

    Returns:
        An `Encoder` or a `LanguageModel`.

    Example:
        >>> import jax, metadeconf as md
        >>> name = "sentence-transformers/all-MiniLM-L6-v2"
        >>> encoder = md.models.pretrained(name)  # doctest: +SKIP
        >>> encoder.encode(["Where is my card?", "I lost it."]).shape  # doctest: +SKIP
        (2, 384)
        >>> gpt = md.models.pretrained("distilbert/distilgpt2")  # doctest: +SKIP
        >>> rows = gpt.next_token_rows(gpt.prepare(["I lost my card."]))  # doctest: +SKIP
        >>> task = jax.tree.map(lambda leaf: leaf[None], md.Episodes(rows, rows))  # doctest: +SKIP
        >>> model, loss = md.models.lora(gpt), md.classification(gpt.vocabulary)  # doctest: +SKIP
        >>> learner = md.learner(model, loss, head=False)  # doctest: +SKIP
        >>> state = md.init(learner, jax.random.key(0), task)  # doctest: +SKIP

    References:
        Oquab et al., "DINOv2", TMLR 2024. Dosovitskiy et al., "An image is worth 16x16 words",
        ICLR 2021. Reimers and Gurevych, "Sentence-BERT", EMNLP 2019. Radford et al., "Language
        models are unsupervised multitask learners", 2019. Touvron et al., "LLaMA", 2023.
    """
    if features is not None:
        require_choice("kind of features", features, ("last", "mean", "tokens"))
    checkpoint = Checkpoint(name, revision)
    if checkpoint.kind in DECODERS:
        require(image_size is None, f"{name} reads text, so it has no image size.")
        return LanguageModel(checkpoint, features)
    require(
        features is None,
        f"features is for language models ({', '.join(DECODERS)}), and {name} is of the kind "
        f"{checkpoint.kind!r}; leave it out.",
    )
    return encoder_of(checkpoint, image_size)
