"""Builds a learner from its parts, and refuses those that cannot work together."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from metadeconf._engine.hook_checks import check_hook_names
from metadeconf.backbones.maml import maml
from metadeconf.base.errors import require, require_count
from metadeconf.base.head import Head
from metadeconf.base.learner import Devices, InnerLoop, Learner
from metadeconf.base.objectives import Objective
from metadeconf.base.parts import Backbone, Need, Regularizer
from metadeconf.models.adapters import as_model


def learner(
    model: Any,
    objective: Objective,
    *,
    head: bool = True,
    backbone: Backbone | None = None,
    regularizers: Iterable[Regularizer] | Regularizer = (),
    optimizer: optax.GradientTransformation | None = None,
    inner: InnerLoop | None = None,
    transductive: bool = False,
    running_averages: bool = False,
    tasks_at_once: int | None = None,
    devices: Iterable[Any] | None = None,
    compute_dtype: Any = None,
) -> Learner:
    """Bundles a model and a method into a frozen, hashable learner.

    Equal learners share their compiled programs. One that holds a function, class or array of your
    own equals only itself, so build it once.

    `devices`, `tasks_at_once` and `InnerLoop(remat=True)` change speed, memory and rounding, and
    nothing else. The task batch need not divide evenly among the devices. JAX refuses a state or
    episodes that are committed to other devices than the learner's; pass those through
    `jax.device_get`. Without `devices`, all functions follow their arguments' shardings.

    Weights that the model holds in 16 bits are learned and adapted in float32, and rounded for each
    pass.

    Args:
        model: One of `models`, a Flax Linen or NNX module, a `Model`, or a pair `(init(key, x),
            apply(weights, x))`. A pair gets no mask, so it must treat each row on its own. If its
            `apply` has further arguments named `key` or `training`, without defaults, it gets
            those. Integers and Flax collections such as `batch_stats` among its weights stay
            constant.
        objective: `regression()`, `classification(ways)`, `objective(loss)` or another `Objective`.
        head: Whether the library adds the output layer. With False, the model gives the scores.
        backbone: What adapts and how; `maml()` by default.
        regularizers: Parts such as `query_dropout` and `bins`, which act in this order, except that
            those that mix labels come last.
        optimizer: Any optax optimizer for the outer loop, even one that needs the loss;
            `optax.adam(1e-3)` by default.
        inner: The inner loop; `InnerLoop()` by default.
        transductive: Whether batch norm takes its statistics from the query rows themselves, as the
            published benchmarks do. By default it takes the support set's, so that a prediction
            does not depend on the other query rows.
        running_averages: Whether batch norm uses its running averages at test time, as ordinary
            networks do. Training keeps one set for each inner step either way, so a state serves
            both protocols. Until a layer has any, it takes the task's statistics.
        tasks_at_once: The most tasks that a device runs together. It changes speed and memory only.
            By default it is 1 for images on a CPU, and otherwise 64.
        devices: Share the tasks among these, such as `jax.devices()`. They may be several hosts'.
        compute_dtype: `jnp.bfloat16` runs the model in that type. The weights, their updates, a
            task's batch norm statistics, the head and the losses stay in float32, and so does an
            array of inputs from which the model takes ids.

    Returns:
        A `Learner`.

    Raises:
        InputError: The parts cannot work together.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> inner = md.InnerLoop(steps=2, learning_rate=0.25)
        >>> learner = md.learner(md.models.mlp(()), md.regression(), inner=inner)
        >>> rows = md.Rows(np.zeros((4, 5, 3)), np.full((4, 5, 1), 4.0))
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> state = md.init(learner, key, episodes)
        >>> float(md.meta_loss(learner, state, key, episodes))  # Each step halves the error of 4.
        1.0
    """
    built = Learner(
        model=as_model(model),
        objective=objective,
        backbone=maml() if backbone is None else backbone,
        regularizers=_ordered_regularizers(regularizers),
        optimizer=optax.adam(1e-3) if optimizer is None else optimizer,
        inner=InnerLoop() if inner is None else inner,
        transductive=transductive,
        tasks_at_once=tasks_at_once,
        devices=_checked_devices(devices),
        compute_dtype=_checked_dtype(compute_dtype),
        adds_head=head,
        running_averages=running_averages,
    )
    _check_types(built)
    _check_heads(built)
    _check_needs(built)
    for part in built.parts:
        check_hook_names(part)
        part.check(built)
    return built


def _ordered_regularizers(regularizers: Any) -> tuple[Regularizer, ...]:
    """Returns one or several regularizers as a tuple, with those that mix labels moved last."""
    several = isinstance(regularizers, Iterable) and not isinstance(regularizers, str)
    given = regularizers if several else [regularizers]
    return tuple(sorted(given, key=lambda part: getattr(part, "mixes_labels", False)))


def _checked_devices(devices: Any) -> Devices:
    """Returns `devices` as a tuple of distinct JAX devices, or None if none were given."""
    if devices is None:
        return None
    given = tuple(devices) if isinstance(devices, Iterable) else ()
    require(
        given
        and all(isinstance(device, jax.Device) and given.count(device) == 1 for device in given),
        f"devices is {devices!r}; give a list of different devices, such as jax.devices().",
    )
    return given


def _checked_dtype(dtype: Any) -> Any:
    """Returns `compute_dtype` as a dtype, which must be float32 or bfloat16, or None."""
    choices = (None, "float32", jnp.float32, "bfloat16", jnp.bfloat16)
    require(dtype in choices, f"compute_dtype is {dtype!r}; give jnp.bfloat16 or jnp.float32.")
    return None if dtype is None else jnp.dtype(dtype)


def _check_types(built: Learner) -> None:
    """Refuses an argument of the wrong type, such as a factory that was never called."""

    def expect(name: str, value: object, fits: bool, example: str) -> None:
        remedy = "call it, to get" if callable(value) and name != "objective" else "give"
        require(fits, f"{name} is {value!r}; {remedy} a value such as {example}.")

    objective, optimizer = built.objective, built.optimizer
    require(
        not isinstance(built.adds_head, Head),
        "head is True or False; to bring your own, make it the `head` of a md.Backbone subclass.",
    )
    expect(
        "objective",
        objective,
        isinstance(objective, Objective),
        "md.regression() or md.objective(loss)",
    )
    expect("head", built.adds_head, isinstance(built.adds_head, bool), "True or False")
    expect("backbone", built.backbone, isinstance(built.backbone, Backbone), "md.maml()")
    expect("optimizer", optimizer, hasattr(optimizer, "update"), "optax.adam(1e-3)")
    expect("inner", built.inner, isinstance(built.inner, InnerLoop), "md.InnerLoop(steps=5)")
    for part in built.regularizers:
        expect("A regularizer", part, isinstance(part, Regularizer), "md.query_dropout(0.1)")
    if built.tasks_at_once is not None:
        require_count("tasks_at_once", built.tasks_at_once)


def _check_heads(built: Learner) -> None:
    """Refuses two parts that each bring a head, and settings for the head when `head=False`."""
    names = [part.name for part in built.parts if part.head]
    require(
        len(names) <= 1,
        f"{' and '.join(names)} each bring a head, and a learner has only one; keep one of them.",
    )
    if not built.adds_head:
        require(
            not names,
            f"{''.join(names)} brings an output layer, and with head=False the model has its own; "
            "leave it out, or end the model at its features.",
        )
        require(
            built.inner.head_learning_rate is None,
            "head_learning_rate is for the library's head, and head=False adds none; leave it out.",
        )


def _check_needs(built: Learner) -> None:
    """Refuses a regularizer or inner-loop setting that has a `Need` which the backbone lacks."""
    backbone, inner = built.backbone, built.inner
    settings = [
        ("step_weights", inner.step_weights is not None, Need.UNROLLING),
        ("first_order", inner.first_order, Need.UNROLLING),
        ("learn_rates", inner.learn_rates, Need.UNROLLING),
        ("An inner optimizer", inner.optimizer is not None, Need.INNER_STEPS),
        ("An inner objective", inner.objective is not None, Need.INNER_STEPS),
        ("not_adapted", inner.not_adapted, Need.QUERY_LOSS),
    ]
    needs = [(name, need) for name, is_set, need in settings if is_set]
    needs += [
        (part.name, need) for part in built.regularizers for need in Need if need in part.needs
    ]
    for name, need in needs:
        require(
            need not in backbone.lacks,
            f"{name} needs {need.value}, but {backbone.name} {backbone.works_by}; leave it out, "
            "or choose another backbone.",
        )
    require(
        built.train_steps or Need.UNROLLING not in backbone.lacks,
        f"{backbone.name} learns from its inner steps, and there are none; set steps above 0.",
    )
