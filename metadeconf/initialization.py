"""`init`, which checks an example batch and builds a learner's first state from it."""

import jax

from metadeconf.episodes import Episodes
from metadeconf.first_state import first_state
from metadeconf.fit_checks import checked_episodes
from metadeconf.inputs import checked_key
from metadeconf.settings import Learner
from metadeconf.state import State


def init(learner: Learner, key: jax.Array, episodes: Episodes) -> State:
    """Draws the initial parameters. `episodes` is an example batch, which sets the shapes."""
    return first_state(learner, checked_key(key), checked_episodes(learner, episodes, None))
