import dataclasses

import chex
import jax
import numpy as np
import pytest
from helpers import KEY, adapted_scores, make_episodes, take

import metadeconf as md


@dataclasses.dataclass(frozen=True)
class Spy(md.Regularizer):
    """Records the values that leave the parts before it."""

    seen: list

    def at_site(self, params, site, values, context):
        jax.debug.callback(lambda v: self.seen.append((context.role, site, np.array(v))), values)
        return values


def passes(dropout, tasks=2, steps=3):
    """Where values are nonzero on identical tasks of all ones, by role and site."""
    rows = md.Rows(np.ones((tasks, 4, 200), "f4"), np.ones((tasks, 4, 1), "f4"))
    episodes, spy = md.Episodes(rows, rows), Spy([])
    learner = md.learner(
        md.models.mlp((200, 200), activation=jax.nn.sigmoid),
        md.regression(),
        regularizers=(dropout, spy),
        inner=md.InnerLoop(steps, 0.0, step_weights=[1.0] * steps),
    )
    md.meta_loss(learner, md.init(learner, KEY, episodes), KEY, episodes).block_until_ready()
    jax.effects_barrier()
    found = {}
    for role, site, values in spy.seen:
        found.setdefault((role, site), []).append(values)
    return {place: np.stack(values) for place, values in found.items()}


@pytest.mark.parametrize(
    ("sites", "expected"),
    [
        (None, {"layer1", "features"}),
        ("input", {"input"}),
        (("input", "layer1"), {"input", "layer1"}),
    ],
)
def test_only_query_passes_drop_and_only_at_the_chosen_sites(sites, expected):
    seen = passes(md.query_dropout(0.5, sites=sites))
    assert len(seen) == 6
    dropped = {place for place, values in seen.items() if (values == 0).any()}
    assert dropped == {("query", site) for site in expected}


def test_masks_differ_by_task_step_and_site_but_not_by_row():
    seen = passes(md.query_dropout(0.25, sites=("input", "hidden")))
    kept = np.concatenate([values != 0 for (role, _), values in seen.items() if role == "query"])
    chex.assert_shape(kept, (2 * 3 * 3, 4, 200))
    assert (kept == kept[:, :1]).all()
    assert len(np.unique(kept, axis=0)) == len(kept)
    assert kept.mean() == pytest.approx(0.75, abs=0.03)
    np.testing.assert_allclose(np.unique(seen["query", "input"]), [0, 1 / 0.75], rtol=1e-6)


def test_columns_and_row_masks():
    inputs = passes(md.query_dropout(0.5, columns=range(100, 200), per_row=True))["query", "input"]
    assert (inputs[..., :100] == 1).all()
    assert set(np.unique(inputs[..., 100:])) == {0, 2}
    assert len(np.unique(inputs.reshape(-1, 200), axis=0)) == 2 * 3 * 4


def test_rate_zero_and_test_time_equal_no_regularizer():
    episodes = make_episodes()
    plain, zero, half = (
        md.learner(md.models.mlp((8, 8)), md.regression(), regularizers=parts)
        for parts in ((), md.query_dropout(0), md.query_dropout(0.5, sites=("input", "hidden")))
    )

    def loss(learner):
        return md.meta_loss(learner, md.init(learner, KEY, episodes), KEY, episodes)

    def scores(learner):
        return adapted_scores(learner, md.init(learner, KEY, episodes), take(episodes, 0), key=KEY)

    assert loss(zero) == loss(plain) != loss(half)
    np.testing.assert_array_equal(scores(half), scores(plain))
