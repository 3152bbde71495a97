"""The records that hooks receive: the current pass, an inner step, the model's layout and more."""

import dataclasses
import functools
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from metadeconf.base.episodes import Episodes, is_array, is_float_array
from metadeconf.base.errors import require
from metadeconf.base.model import INPUT, Linear, is_input
from metadeconf.base.objectives import Objective
from metadeconf.base.predictive import Gaussians
from metadeconf.base.weight_names import HEAD, MODEL


@dataclasses.dataclass(frozen=True)
class Pass:
    """Describes one run of the network. Hooks get it as their `context`.

    Attributes:
        role: Whose rows these are: "support" or "query".
        training: True in meta-training; False in `adapt`, `predict` and evaluation.
        plan: What the part's own `plan` drew for this task. None at test time.
        support_sites: The support set's values at each site, under the same weights. It is there on
            training query passes, for a part that sets `reads_support_sites`.
        supplies: Set on a support pass that runs only to serve a query pass. It gives batch norm's
            "statistics", or "donors" for `support_sites`. A donor pass has the query pass's key.
        step: The number of inner steps that were taken before this pass, as an array. It is 0 in
            the first support pass. At test time it may exceed the steps of training.
        key: A PRNG key that differs by task, inner step, role, part and site.
        trains_on_query: True on the query passes of meta-training, and on their donor passes.
    """

    role: Literal["support", "query"]
    training: bool
    # `key` is this root key with the numbers of `path` folded in.
    root: jax.Array
    path: tuple[Any, ...] = ()
    plan: Any = None
    support_sites: Any = None
    supplies: Literal["statistics", "donors"] | None = None
    step: Any = 0

    @property
    def key(self) -> jax.Array:
        """Returns a PRNG key that differs by task, inner step, role, part and site.

        It is derived from `root` and `path` on demand, since most hooks never ask for it.
        """
        # On a CPU each `fold_in` compiles to a loop, so all Python integers are hashed into one.
        fixed = [step if isinstance(step, int) else None for step in self.path]
        arrays = [step for step in self.path if not isinstance(step, int)]
        numbers = (zlib.crc32(repr(fixed).encode()), *arrays)
        return functools.reduce(jax.random.fold_in, numbers, self.root)

    @property
    def trains_on_query(self) -> bool:
        """Tells whether this is a query pass of meta-training, or the donor pass of one.

        A donor pass counts, since its values are mixed into those of the query rows.
        """
        return self.training and (self.role == "query" or self.supplies == "donors")

    def fold_in(self, number: Any) -> "Pass":
        """Returns a copy whose `key` is independent for each `number`."""
        return dataclasses.replace(self, path=(*self.path, number))


class InnerStep(NamedTuple):
    """Holds one inner step, as a backbone's `inner_update` gets it.

    Attributes:
        fast: The fast weights before the step.
        loss: The support loss under them.
        gradient: Its gradient, after clipping and the regularizers.
        moved: The fast weights after the inner loop's own step, with its rates or its optimizer.
    """

    fast: Mapping[str, jax.Array]
    loss: jax.Array
    gradient: Mapping[str, jax.Array]
    moved: Mapping[str, jax.Array]


class Output(NamedTuple):
    """Holds what a pass computed.

    Any axes of tokens or pixels follow the rows, but the distribution has a row for each label.

    Attributes:
        grid: The head's grid `[rows, M, N]`, or None without the library's head.
        layers: Each linear layer's call, by name.
        predictive: The head's distribution, if it has one.
        scores: The prediction, `[rows, N]`.
    """

    grid: Any
    layers: Mapping[str, Linear]
    predictive: Gaussians | None
    scores: Any


class Layout(NamedTuple):
    """Holds what a part may read to shape its parameters.

    Attributes:
        weights: The network's initial weights, as `{"model": ..., "head": ...}`.
        sites: The shape of one row at each site, from "input" to "features".
        layers: The kernel shape of each linear layer, in the order of the calls.
        task: One example task.
        label_axes: How many axes of tokens or pixels the labels have.
        rates: For a backbone, the inner rate of each weight that may adapt, by name.
        objective: The learner's objective.
        dtype: The type of the network's weights, and at least float32.
    """

    weights: Any
    sites: Mapping[str, tuple[int, ...]]
    layers: Mapping[str, tuple[int, ...]]
    task: Episodes
    objective: Objective
    rates: Mapping[str, float]
    label_axes: int = 0

    @property
    def dtype(self) -> Any:
        """Returns the type of the network's weights, and at least float32."""
        return jnp.result_type(jnp.float32, *jax.tree.leaves(self.weights))

    def check_alterable(self, method: str, sites: Iterable[str]) -> None:
        """Refuses to let `method` alter the input site if the inputs are integers or a pytree."""
        if INPUT in sites:
            self.input_shape(method)
        require(
            INPUT not in sites or not jnp.issubdtype(self.task.query.x.dtype, jnp.integer),
            f"{method} cannot act on inputs that are integers; make them floats, or choose other "
            "sites.",
        )

    def input_shape(self, method: str) -> tuple[int, ...]:
        """Returns the shape of one row of inputs. Refuses a pytree in the name of `method`."""
        require(
            is_array(self.task.query.x),
            f"{method} acts on inputs that are one array, and these are a pytree; choose a method "
            "that acts at a site.",
        )
        return self.sites[INPUT]

    def check_dense_labels(self, method: str, one_for_each_row: bool = False) -> None:
        """Refuses labels that `method` could not alter, or mix between rows, by arithmetic."""
        require(
            all(is_float_array(rows.y) for rows in self.task),
            f"{method} needs labels that are classes or one array of floats, in both the support "
            "and the query set; give md.objective its ways, or choose another method.",
        )
        require(
            not one_for_each_row or not (self.label_axes or self.objective.calls_model),
            f"{method} pairs rows by their labels, so it takes neither a label per token or pixel "
            "nor a loss that runs the model itself; choose another method.",
        )

    def check_inner_sites(self, method: str) -> None:
        """Refuses a model that has no site besides its inputs, naming `method` in the error."""
        require(
            any(not is_input(site) for site in self.sites),
            f"{method} acts inside the model, which shows no place for it; mark one with "
            "md.models.Site, or let the library add the head.",
        )

    def model_layers(self, method: str) -> list[str]:
        """Returns the linear layers before the head.

        Refuses a model whose layers `method` cannot see.
        """
        names = [name for name in self.layers if name != HEAD]
        require(
            names or not jax.tree.leaves(self.weights[MODEL]),
            f"{method} acts on a model's linear layers, and this model shows none; use a Flax "
            "module with Dense, Linear or Conv layers.",
        )
        return names


class TaskContext(NamedTuple):
    """Holds what a part may read to plan one training task.

    Attributes:
        key: A PRNG key that differs by task and part.
        sites: The names of the model's sites, in order.
        earlier_plans: The plans of the regularizers that act before this one.
        outer_step: The number of outer steps taken.
    """

    key: jax.Array
    outer_step: jax.Array
    sites: tuple[str, ...]
    earlier_plans: tuple[Any, ...]
