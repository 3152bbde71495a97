"""CAVIA, which adapts a context vector."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from metadeconf.base.contexts import Layout, Pass
from metadeconf.base.errors import require_choice, require_count
from metadeconf.base.model import Linear, inner_sites
from metadeconf.base.parts import Backbone
from metadeconf.base.weight_names import HEAD, Named

# The context's default lengths are those of CAVIA's published code, for regression and for images.
_APPENDED_SIZE = 5
_MODULATING_SIZE = 100


@dataclasses.dataclass(frozen=True)
class Cavia(Backbone):
    """The backbone that `cavia` builds: its only fast weight is a context vector.

    Its parameters are linear maps of the context. One under "layers" gives a term that is added to
    a dense layer's outputs, and one under "sites" gives a gain and a shift for each channel.
    """

    size: int | None
    site: str | None

    def init(self, key: jax.Array, layout: Layout) -> Any:
        first_layer, shape = next(iter(layout.layers.items()), (HEAD, ()))
        if self.site is None and first_layer != HEAD and len(shape) == 2:
            # Appending the context to the input is the same as adding rows to the kernel.
            size = self.size or _APPENDED_SIZE
            rows = jax.random.normal(key, (size, shape[1]), layout.dtype) / (shape[0] + size) ** 0.5
            return {"layers": {first_layer: rows}, "sites": {}}
        if self.site is None:
            layout.check_inner_sites(self.name)
        site = self.site or inner_sites(layout.sites)[-1]
        require_choice("CAVIA site", site, layout.sites)
        size = self.size or _MODULATING_SIZE
        maps = jax.random.normal(key, (size, 2, layout.sites[site][-1]), layout.dtype) / size**0.5
        return {"layers": {}, "sites": {site: maps}}

    def start(self, params: Any, adaptable: Named) -> Named:
        (maps,) = jax.tree.leaves(params)
        return {"context": jnp.zeros(len(maps), maps.dtype)}

    def merge(self, params: Any, weights: Any, fast: Named) -> tuple[Any, Any]:
        """Applies the maps to the context, so that the hooks get their results as `params`."""
        return jax.tree.map(lambda maps: jnp.tensordot(fast["context"], maps, 1), params), weights

    def at_linear(self, params: Any, layer: Linear, context: Pass) -> jax.Array:
        return layer.outputs + params["layers"].get(layer.name, 0)

    def at_site(self, params: Any, site: str, values: jax.Array, context: Pass) -> jax.Array:
        if site not in params["sites"]:
            return values
        gain, shift = params["sites"][site]
        return (1 + gain) * values + shift


def cavia(size: int | None = None, *, site: str | None = None) -> Backbone:
    """Adapts only a context vector, from zero in each task. It wants an inner rate of about 1.

    If the model starts with a dense layer, the context is appended to that layer's input. Otherwise
    it scales and shifts each channel at the last site inside the model.

    Unlike in its paper, the context acts after the ReLU, and the scale is 1 + γ.

    Args:
        size: The context's length; by default 5 if it is appended, and 100 if not.
        site: Scale and shift at this site, whatever the model.

    Returns:
        A backbone, for the `backbone` argument of `learner`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((1, 1, 1)), np.full((1, 1, 1), 4.0))  # One task: x = 1, y = 4.
        >>> model, inner = md.models.mlp((1,)), md.InnerLoop(steps=1, learning_rate=0.25)
        >>> learner = md.learner(model, md.regression(), backbone=md.cavia(1), inner=inner)
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> # With all weights at 1, the network is relu(x + context + 1) + 1, which starts at 3.
        >>> state = md.with_parameters(state, jax.tree.map(np.ones_like, md.parameters(state)))
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> round(md.predict(learner, adapted, rows.x[0]).item(), 2)  # The context became 0.5.
        3.5

    References:
        Zintgraf et al., "Fast context adaptation via meta-learning", ICML 2019.
    """
    if size is not None:
        require_count("The context's size", size)
    return Cavia(size, site)
