"""Picks the adapter for whatever the user passes as a model, and wraps models in others."""

from collections.abc import Iterable, Mapping
from typing import Any

from flax import linen as nn
from flax import nnx

from metadeconf.base.errors import require, require_count
from metadeconf.base.model import Model
from metadeconf.models.call_arguments import CallArguments
from metadeconf.models.frozen_model import Frozen
from metadeconf.models.function_adapter import FunctionModel
from metadeconf.models.linen_adapter import LinenModel
from metadeconf.models.lora_model import Lora
from metadeconf.models.nnx_adapter import NnxModel


def from_flax(
    module: nn.Module | nnx.Module,
    *,
    variables: Any = None,
    at_test: Mapping[str, Any] | None = None,
    wrt: Any = None,
    **call_arguments: Any,
) -> Model:
    """Wraps a Flax module that has trained variables, or whose call takes more than the rows.

    Other modules can go to `learner` as they are. Either way, these rules hold:

    - `Dropout` layers and attention dropout act on all passes of meta-training, and are off at test
      time. Arguments and attributes such as `train` and `deterministic` are turned for testing too.
    - `BatchNorm` layers take their statistics from the task, without its padding or what their
      `mask` leaves out. Training also keeps their running averages, for `md.weights` and for
      tests on them. A layer that uses its running averages in training keeps them, and they
      never change. Statistics from two or three values are noisy, so prefer `LayerNorm` for dense
      networks with so few shots. Only a transductive learner allows `BatchNorm` under `jit`,
      `remat`, `scan` or `vmap`, and it has no running averages there; to save memory, use
      `InnerLoop(remat=True)`.
    - Variables other than parameters are constants. Those that the module updates itself, as
      `SpectralNorm` does, get one update in each outer step.
    - Apart from batch norm, a model must treat each row on its own, since it sees padded rows too.
    - `Conv`, `Dense` and `Linear` layers get the fast paths as they are.

    Args:
        module: A Linen or NNX module.
        variables: The weights to start from: what a Linen module's `apply` takes, or an NNX state.
            By default they are a bound or an NNX module's own, or else drawn from the key.
        at_test: Arguments that replace some of the others at test time. Switches such as `train`
            and `deterministic` are turned without it. A switch that you set here is obeyed:
            `{"train": True}` keeps dropout on, and with `{"train": False}` batch norm uses its
            running averages.
        wrt: An NNX filter of the parameters that learn. By default those are the `nnx.LoRAParam`
            variables if the module has any, and otherwise all. The others are kept as constants.
        call_arguments: Further arguments for each call, as in `from_flax(net, train=True)`. A key
            or `nnx.Rngs` among them is drawn anew for each pass.

    Returns:
        A `Model`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> from flax import linen as nn
        >>> variables = {"params": {"kernel": np.ones((3, 2)), "bias": np.zeros(2)}}
        >>> model = md.models.from_flax(nn.Dense(2), variables=variables)
        >>> learner = md.learner(model, md.regression(), head=False)
        >>> rows = md.Rows(np.ones((1, 5, 3)), np.zeros((1, 5, 2)))
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> start = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]), steps=0)
        >>> md.predict(learner, start, np.array([[1.0, 2.0, 3.0]])).tolist()
        [[6.0, 6.0]]
    """
    require(
        isinstance(module, nn.Module | nnx.Module) and callable(module),
        f"The model is {module!r}; give an instance of a Flax Linen or NNX module, such as "
        "md.models.mlp((40, 40)), or a pair (init(key, x), apply(weights, x)).",
    )
    arguments = CallArguments.of(module, call_arguments, at_test)
    if isinstance(module, nn.Module):
        require(wrt is None, "wrt is for NNX modules; to freeze a part, see md.optimizer_groups.")
        return LinenModel(module, variables, arguments)
    return NnxModel(module, variables, arguments, wrt)


def frozen(model: Any) -> Model:
    """Keeps a model's weights out of both loops, so that only the library's head learns.

    The model always runs as at test time, with any running averages that it has.

    Args:
        model: Anything that `learner` takes.

    Returns:
        A `Model`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> learner = md.learner(md.models.frozen(md.models.mlp((8,))), md.regression())
        >>> rows = md.Rows(np.eye(3)[None], np.ones((1, 3, 1)))
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> def has_changed(part):
        ...     before, after = md.weights(learner, state, part), md.weights(learner, adapted, part)
        ...     return not jax.tree.all(jax.tree.map(np.array_equal, before, after))
        >>> has_changed("model"), has_changed("head")
        (False, True)
    """
    return Frozen(as_model(model))


def lora(
    model: Any,
    rank: int = 4,
    *,
    layers: str | Iterable[str] | None = None,
    whole: str | Iterable[str] = (),
) -> Model:
    """Keeps a model's weights, and learns a low-rank change of its dense kernels in both loops.

    Layers that are stacked by `scan` or `vmap` each get a change of their own. Flax's `Dense`,
    `DenseGeneral`, `Linear`, `LinearGeneral` and attention multiply by the two factors in turn, and
    all tasks share the base. So does an `Einsum` that sums over its kernel's first axes. Any other
    layer, and a kernel that is also tied or normalised, gets the merged kernel, which costs a copy
    for each task.

    Args:
        model: Anything that `learner` takes.
        rank: The rank of each change, which starts at zero.
        layers: Layers, modules or single weights, by their paths, in which `*` matches anything. By
            default every kernel of up to three axes is changed: dense layers, attention and
            1-D convolutions.
        whole: Those that learn all of their weights, such as the model's own output layer.

    Returns:
        A `Model`.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> model = md.models.lora(md.models.mlp((8,)), rank=2, layers="Dense_0")
        >>> learner = md.learner(model, md.regression(), inner=md.InnerLoop(learning_rate=0.1))
        >>> rows = md.Rows(np.eye(6)[None], np.arange(6.0).reshape(1, 6, 1))
        >>> state = md.init(learner, jax.random.key(0), md.Episodes(rows, rows))
        >>> adapted = md.adapt(learner, state, md.Rows(rows.x[0], rows.y[0]))
        >>> before = md.weights(learner, state)["params"]["Dense_0"]["kernel"]
        >>> after = md.weights(learner, adapted)["params"]["Dense_0"]["kernel"]
        >>> after.shape, int(np.linalg.matrix_rank(after - before, tol=1e-5))
        ((6, 8), 2)

    References:
        Hu et al., "LoRA: low-rank adaptation of large language models", ICLR 2022.
    """
    require_count("rank", rank)
    return Lora(as_model(model), rank, None if layers is None else _paths(layers), _paths(whole))


def as_model(model: Any) -> Model:
    """Adapts a Flax module or an `(init, apply)` pair to a `Model`; a `Model` stays as it is."""
    if isinstance(model, Model):
        return model
    if isinstance(model, tuple | list) and len(model) == 2 and all(map(callable, model)):
        require(
            getattr(getattr(model[0], "__self__", None), "scope", None) is None,
            "A bound module's init would draw its variables anew; give the module itself.",
        )
        return FunctionModel(*model)
    return from_flax(model)


def _paths(paths: str | Iterable[str]) -> tuple[str, ...]:
    """Returns one path, or several, as a tuple."""
    return (paths,) if isinstance(paths, str) else tuple(paths)
