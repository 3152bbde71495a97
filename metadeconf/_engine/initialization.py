"""`init`, which checks an example batch and builds a learner's first state from it."""

import jax

from metadeconf._engine.first_state import first_state
from metadeconf._engine.input_checks import checked_key
from metadeconf._engine.state_checks import checked_episodes
from metadeconf.base.episodes import Episodes
from metadeconf.base.learner import Learner
from metadeconf.base.state import State


def init(learner: Learner, key: jax.Array, episodes: Episodes) -> State:
    """Draws the initial parameters. `episodes` is an example batch, which sets the shapes."""
    return first_state(learner, checked_key(key), checked_episodes(learner, episodes, None))
