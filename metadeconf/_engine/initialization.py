"""`init`, which checks an example batch and builds a learner's first state from it."""

import jax

from metadeconf._engine.first_state import first_state
from metadeconf._engine.input_checks import checked_key
from metadeconf._engine.state_checks import checked_episodes
from metadeconf.base.episodes import Episodes
from metadeconf.base.learner import Learner
from metadeconf.base.state import State


def init(learner: Learner, key: jax.Array, episodes: Episodes) -> State:
    """Draws the initial parameters of a learner.

    Args:
        learner: The learner, as `md.learner` built it.
        key: A PRNG key.
        episodes: An example batch, which sets the shapes. Later batches may have other numbers of
            tasks and rows. They may also have another sequence length or image size, if the same
            weights serve. Each new shape is compiled once.

    Returns:
        A `State` at step 0. It shares any frozen weights with the model, such as the base under
        `lora`, so donating it to a `jit` of your own deletes those in the model too.

    Example:
        >>> import metadeconf as md
        >>> import jax, numpy as np
        >>> rows = md.Rows(np.ones((4, 5, 3)), np.ones((4, 5, 1)))
        >>> episodes, key = md.Episodes(rows, rows), jax.random.key(0)
        >>> learner = md.learner(md.models.mlp(()), md.regression())
        >>> state = md.init(learner, key, episodes)
        >>> {name: array.shape for name, array in md.parameters(state).items()}
        {'head/bias': (1, 1), 'head/kernel': (3, 1)}
    """
    return first_state(learner, checked_key(key), checked_episodes(learner, episodes, None))
