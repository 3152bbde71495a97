"""A convolution whose derivatives, of any order, are fast on a CPU or a GPU."""

from metadeconf.models.convolution.primitive import fast_conv

__all__ = ["fast_conv"]
