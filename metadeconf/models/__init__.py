"""Networks that map rows to features, and layers for a user's own Flax modules."""

from metadeconf.models.adapters import from_flax, frozen, lora
from metadeconf.models.convolution import fast_conv
from metadeconf.models.hub.encoder import Encoder
from metadeconf.models.hub.language_model import LanguageModel
from metadeconf.models.hub.loading import pretrained
from metadeconf.models.layers import Site
from metadeconf.models.networks import convnet, encoder_decoder, mlp

__all__ = [
    "Encoder",
    "LanguageModel",
    "Site",
    "convnet",
    "encoder_decoder",
    "fast_conv",
    "from_flax",
    "frozen",
    "lora",
    "mlp",
    "pretrained",
]
