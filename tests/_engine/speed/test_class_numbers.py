import chex
import jax
import numpy as np
from helpers import KEY, build, make_episodes

import metadeconf as md
from metadeconf._engine.speed.class_numbers import keeps_class_numbers


class Reading(md.Regularizer):
    def row_loss(self, params, output, rows, context):
        chex.assert_shape(rows.y, (None, 1000))
        return 0.0


def test_class_numbers_give_what_one_hot_labels_give():
    episodes = make_episodes(ways=2)
    mask = np.tile([1, 0.5, 0, 2], (3, 1))
    episodes = episodes._replace(support=episodes.support._replace(mask=mask))
    wrong = episodes._replace(query=episodes.query._replace(y=episodes.query.y - 1))
    outcomes = []
    for parts in ((), (Reading(),)):
        learner, state = build(episodes, *parts, ways=1000, inner=md.InnerLoop(2, 1.0))
        assert keeps_class_numbers(learner) == (not parts)
        step = jax.jit(md.meta_step, static_argnums=0)
        outcomes.append(step(learner, state, KEY, episodes)[1])
        assert np.isnan(step(learner, state, KEY, wrong)[1].loss)
    assert outcomes[0].metric > 0
    chex.assert_trees_all_close(*outcomes, rtol=1e-5)
