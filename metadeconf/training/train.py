"""`train`, the public entry to the training loop, and its check that a run can be resumed."""

import itertools
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metadeconf._engine.input_checks import checked_key
from metadeconf._engine.meshes import mesh_context
from metadeconf._engine.outer_loop import Info, meta_step
from metadeconf._engine.speed.compiling import CompileEffort, program
from metadeconf._engine.speed.devices import full_precision_matmuls
from metadeconf._engine.state_checks import episodes_for_state
from metadeconf.base.episodes import Episodes
from metadeconf.base.errors import disk_errors, require, require_count
from metadeconf.base.files import local_path
from metadeconf.base.learner import Learner
from metadeconf.base.state import State
from metadeconf.training.arrays import named_arrays

if TYPE_CHECKING:
    from metadeconf.training.loop import Training
    from metadeconf.training.workdir import Workdir

# The tasks that are drawn from a validation sampler. It is a round default.
_VALIDATION_TASKS = 200
# Relative tolerances between two probes of one run, since another machine rounds differently. They
# are rules of thumb.
_SAME_RUN = 1e-3
_SAME_IN_16_BITS = 2e-2  # This holds for a run that updated its weights in 16 bits.
# Adam turns rounding errors in a gradient of 0, as of a bias before batch norm, into a full step.
# So the distances that the weights have moved get a wider tolerance.
_SAME_DISTANCE = 0.1
# The indices of those distances in a probe: each follows the three fields of a step's `Info`.
_DISTANCES = (3, 7)


def train(
    learner: Learner,
    batches: Any,
    *,
    key: jax.Array,
    steps: int,
    workdir: str | os.PathLike[str] | None = None,
    validation: Any = None,
    task_batch: int = 16,
    validate_every: int = 100,
    patience: int | None = None,
    state: State | None = None,
    verbose: bool = True,
) -> State:
    """Meta-trains a learner, with a progress bar, validation and checkpoints.

    Args:
        learner: The learner, as `md.learner` built it.
        batches: A sampler, or any iterable of `Episodes`, such as a list, a generator, or a data
            set of Grain or `tf.data`, or a PyTorch `DataLoader`. A batch may also be `((x, y), (x,
            y))`, those four arrays in a row, or a dict of "support" and "query". A list or a data
            set starts again at its end. If a generator ends, so does training, with a warning.
        key: A PRNG key, which decides the initial weights, a sampler's tasks, and all noise.
        steps: The outer step at which to stop.
        workdir: A folder for checkpoints and a TensorBoard log. The same call then resumes bit for
            bit, as long as `batches` gives the same ones from its start. On a GPU, that also needs
            `XLA_FLAGS=--xla_gpu_deterministic_ops=true`. On one host, a Grain iterator goes back to
            its stored state, and any other draws the earlier batches again. `steps` may be raised.
            A folder of another learner or other data is refused, as far as two steps on the first
            batch can tell. Checkpoints leave out the frozen weights that the model brings.
        validation: Held-out `Episodes`, or a sampler, of which 200 tasks are taken.
        task_batch: The tasks that a sampler draws for each step.
        validate_every: The steps between validations, and between checkpoints.
        patience: Stop after this many validations without a new best.
        state: Go on from this state, and not from a new one. It is not itself validated.
        verbose: Whether to show a progress bar on a terminal.

    Returns:
        The state that did best on `validation`, or without it the last one.

    Raises:
        DivergenceError: The loss is no longer finite.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((4, 5, 3)), np.ones((4, 5, 1)))
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> learner = md.learner(md.models.mlp(()), md.regression())
        >>> int(md.train(learner, [episodes], key=key, steps=3).step)
        3
    """
    # These are imported here, so that the rest of the library needs only JAX's own packages.
    from metadeconf.training.loop import Schedule, Training
    from metadeconf.training.workdir import Workdir

    for name, count in {
        "steps": steps,
        "task_batch": task_batch,
        "validate_every": validate_every,
    }.items():
        require_count(name, count)
    if patience is not None:
        require_count("patience", patience)
        require(validation is not None, "patience needs validation tasks to judge by.")
    schedule = Schedule(steps, task_batch, validate_every, patience)
    key, folder = checked_key(key), None
    if workdir is not None:
        settings = {"experiment": "md.train", "key": np.asarray(jax.random.key_data(key)).tolist()}
        folder = Workdir(local_path(workdir), settings | {"validated": validation is not None})
    is_earlier = folder is not None and folder.is_earlier
    training = Training(learner, batches, key, schedule, state, True, is_earlier)
    require(
        steps > int(training.first.step),
        f"The state is at step {int(training.first.step)} already; steps says where to stop.",
    )
    if hasattr(validation, "sample"):
        validation = validation.sample(jax.random.key(0), _VALIDATION_TASKS)
    if validation is not None:
        validation = episodes_for_state(learner, training.first, validation)
    with mesh_context(learner, training.first):
        if folder is None:
            return training.run(validation, None, verbose).best
        return _run_in(folder, learner, training, validation, steps, verbose)


def _run_in(
    folder: "Workdir",
    learner: Learner,
    training: "Training",
    validation: Episodes | None,
    steps: int,
    verbose: bool,
) -> State:
    """Trains in a work directory, which must be new or hold this same run.

    A `_probe` of the first steps identifies the run, and is stored as the folder's data digest.
    """
    stored = json.loads(folder.data_digest or "{}")
    is_plain_list = isinstance(stored, list)  # Such a probe was taken by `_plain_steps`.
    trial = _plain_steps(learner, training) if is_plain_list else training.trial_steps()
    probe = _probe(trial, training.first, validation)
    recorded = folder.data_digest or json.dumps({"probe": probe})
    was_rounded = folder.is_earlier and _has_16_bits(training.first)
    require(
        _is_same_run(stored if is_plain_list else stored.get("probe", probe), probe, was_rounded),
        f"{folder.path} holds a run whose first steps went otherwise, so its learner or data "
        "differ. Repeat those, with any generator seeded, or choose another workdir.",
    )
    with disk_errors(folder.path), folder.claimed(recorded):
        best = training.run(validation, folder, verbose).best
    require(
        int(best.step) <= steps,
        f"{folder.path} has gone on to step {int(best.step)}; give at least as many steps.",
    )
    return best


def _has_16_bits(state: State) -> bool:
    """Tells whether the model came with weights or constants in bfloat16 or float16."""
    types = {leaf.dtype for leaf in jax.tree.leaves(state.constants)}
    return bool(state.signature.narrow_weights or types & {jnp.dtype("bfloat16"), jnp.dtype("f2")})


def _is_same_run(recorded: list[float], probe: list[float], was_rounded: bool) -> bool:
    """Tells whether two probes agree up to rounding.

    With `was_rounded`, the recorded run updated its weights in 16 bits, so only the first loss is
    comparable.
    """
    if was_rounded:
        return bool(np.isclose(recorded[0], probe[0], _SAME_IN_16_BITS))
    tolerances = np.where(np.isin(range(len(probe)), _DISTANCES), _SAME_DISTANCE, _SAME_RUN)
    return len(recorded) == len(probe) and np.allclose(recorded, probe, tolerances, 1e-7, True)


def _plain_steps(learner: Learner, training: "Training") -> Iterator[tuple[State, Info]]:
    """Yields `meta_step`s on the example batch, which is how a probe in a plain list was taken."""
    state = training.first
    for step in itertools.count():
        state, info = meta_step(learner, state, jax.random.key(step), training.example)
        yield state, info


def _probe(
    trial: Iterator[tuple[State, Info]], first: State, validation: Episodes | None
) -> list[float]:
    """Returns a run's fingerprint, since a learner's functions cannot be stored and compared.

    It holds the info of the first two steps, each followed by the distance that the parameters have
    moved, and then the mean magnitude of each validation array.
    """
    numbers = []
    # In TF32, two processes on one GPU may differ by more than is allowed.
    with full_precision_matmuls():
        for state, info in itertools.islice(trial, 2):
            numbers += [*info, _distance(state.params, first.params)]
    numbers += [
        abs(leaf.astype(float)).mean() for leaf in named_arrays(validation).values() if leaf.size
    ]
    return list(map(float, numbers))


@program(CompileEffort.BRIEF)
def _distance(params: Any, others: Any) -> jax.Array:
    """Returns the Euclidean distance between two pytrees of parameters."""
    return optax.tree.norm(optax.tree.sub(params, others))
