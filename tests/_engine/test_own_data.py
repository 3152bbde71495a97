"""Pytrees of inputs, labels for each token, weights, and tasks with fewer classes than others."""

import shutil
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from all_methods import METHODS
from flax import linen as nn
from helpers import KEY, ROOT, adapted_scores, build, loss_and_gradient, make_episodes, take

import metadeconf as md


class Tokens(nn.Module):
    """Features for each token, from ids and a number for each row."""

    pooled: bool = False
    outputs: int = 4

    @nn.compact
    def __call__(self, x):
        ids, weight = x.values() if isinstance(x, dict) else x
        tokens = nn.tanh(nn.Dense(4)(nn.Embed(9, 4)(ids) * weight[:, None, None]))
        return nn.Dense(self.outputs)(tokens.mean(1) if self.pooled else tokens)


def sentences(ways=None, pooled=False, tokens=3, tasks=3):
    random = np.random.default_rng(0)

    def rows():
        x = {
            "ids": random.integers(9, size=(tasks, 4, tokens)),
            "weight": random.random((tasks, 4)),
        }
        places = (tasks, 4) if pooled else (tasks, 4, tokens)
        mask = random.random(places) < 0.8
        y = random.integers(ways, size=places) if ways else random.normal(size=(*places, 1))
        y[~mask] = -100 if ways else np.nan
        return md.Rows(x, y, mask)

    return md.Episodes(rows(), rows())


ON_COLUMNS = "gaussian_process task_prior feature_swap input_scale mlti"
REFUSALS = {
    "pytree": ON_COLUMNS,
    "tokens": f"{ON_COLUMNS} metamix query_mixup channel_shuffle",
    "own head": f"{ON_COLUMNS} anil protonet ridge mixture in_context bins ifsl",
}


@pytest.mark.parametrize("kind", REFUSALS)
@pytest.mark.parametrize(
    "name",
    [
        name
        for name in METHODS
        if not METHODS[name].pretrained and name not in ("cavia at a site", "not_adapted")
    ],
)
@pytest.mark.slow
def test_every_method_takes_such_data_or_says_why_not(kind, name):
    case, pooled = METHODS[name], kind != "tokens"
    episodes, options = sentences(case.ways, pooled), {"head": kind != "own head"}
    options |= {"backbone": case.backbone, "regularizers": case.regularizers}

    def trace():
        objective = md.classification(case.ways) if case.ways else md.regression()
        model = Tokens(pooled, 4 if options["head"] else case.ways or 1)
        learner = md.learner(model, objective, inner=case.inner or md.InnerLoop(1), **options)
        return jax.eval_shape(
            lambda: md.meta_loss(learner, md.init(learner, KEY, episodes), KEY, episodes)
        )

    if name in REFUSALS[kind].split() or (name == "task_prior for classes" and kind == "own head"):
        with pytest.raises(md.InputError, match="; "):
            trace()
    else:
        assert trace().shape == ()


@pytest.mark.parametrize(
    "backbone", [md.maml(), md.protonet(), md.task_prior(1, 2)], ids=lambda backbone: backbone.name
)
@pytest.mark.slow
def test_labelled_tokens_are_as_rows_of_their_own(backbone):
    tokens = make_episodes(row=(2, 3), ways=3)
    random = np.random.default_rng(0)
    tokens = md.Episodes(
        *(
            md.Rows(x, random.integers(3, size=x.shape[:3]), random.random(x.shape[:3]) < 0.7)
            for x, *_ in tokens
        )
    )
    rows = jax.tree.map(lambda leaf: leaf.reshape(3, -1, *leaf.shape[3:]), tokens)
    # The prior reads flat inputs directly, so here they are its features.
    model = (lambda key, x: (), lambda _, x: x) if backbone.name == "task_prior" else nn.Dense(4)
    found, expected = (
        loss_and_gradient(*build(episodes, model=model, ways=3, backbone=backbone), episodes)
        for episodes in (tokens, rows)
    )
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "name", ["maml", "ridge", "protonet", "mixture", "gaussian_process", "task_prior for classes"]
)
@pytest.mark.slow
def test_a_weight_of_two_counts_as_the_row_twice(name):
    case = METHODS[name]
    episodes, counts = make_episodes(tasks=1, query=4, ways=case.ways), np.array([2, 0, 1, 3])
    weighted = md.Episodes(*(rows._replace(mask=counts[None] * 1.0) for rows in episodes))
    repeated = jax.tree.map(lambda leaf: leaf.repeat(counts, 1), episodes)
    built = build(episodes, ways=case.ways, backbone=case.backbone)
    assert md.meta_loss(*built, KEY, weighted) == pytest.approx(
        float(md.meta_loss(*built, KEY, repeated)), rel=1e-4
    )


def test_a_mask_may_mark_single_targets():
    episodes = make_episodes(targets=2)
    known = np.random.default_rng(0).random((3, 5, 2)) < 0.7
    masked = episodes._replace(
        query=episodes.query._replace(y=np.where(known, episodes.query.y, np.nan), mask=known)
    )
    built = build(episodes)
    scores = jax.vmap(lambda task: adapted_scores(*built, task))(episodes)
    expected = np.square(scores - episodes.query.y).mean((1, 2), where=known).mean().item()
    assert md.evaluate(*built, masked).mean == pytest.approx(expected, rel=1e-5)
    assert md.meta_loss(*built, KEY, masked) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "backbone", [md.maml(), md.ridge(), md.in_context(4, 1, 1)], ids=lambda backbone: backbone.name
)
def test_a_class_that_a_task_lacks_is_never_predicted_and_one_without_support_may_be(backbone):
    episodes = make_episodes(ways=2)
    classes = np.tile([True, True, True, False], (3, 1))
    episodes = episodes._replace(support=episodes.support._replace(classes=classes))
    learner, state = build(episodes, ways=4, backbone=backbone)
    adapted = md.adapt(learner, state, take(episodes.support, 0))
    chances = md.predict_distribution(learner, adapted, episodes.query.x[0])
    assert (chances[:, 3] == 0).all()
    assert (chances[:, 2] > 0).all()
    with pytest.raises(md.InputError, match="has a class that its task's classes lack"):
        md.meta_loss(
            learner,
            state,
            KEY,
            episodes._replace(query=episodes.query._replace(y=episodes.query.y * 3)),
        )


@pytest.mark.parametrize("head", [(), md.ifsl(2)])
def test_an_absent_class_gets_no_gradient_under_a_users_loss(head):
    episodes, objective = make_episodes(ways=2), md.objective(optax.softmax_cross_entropy, ways=3)
    classes = np.tile([True, True, False], (3, 1))
    episodes = episodes._replace(query=episodes.query._replace(classes=classes))
    learner = md.learner(nn.Dense(4), objective, regularizers=head, inner=md.InnerLoop(1))
    gradient = loss_and_gradient(learner, md.init(learner, KEY, episodes), episodes)[1]
    assert gradient["weights"]["head"]["bias"].any(0).tolist() == [True, True, False]


def test_shuffled_labels_take_their_classes_along():
    episodes = make_episodes(ways=2)
    episodes = episodes._replace(
        query=episodes.query._replace(classes=np.tile([True, True, False], (3, 1)))
    )
    assert md.meta_loss(*build(episodes, md.label_shuffle(), ways=3), KEY, episodes) < 5


def test_a_closed_form_state_serves_any_number_of_ways():
    few, many = make_episodes(ways=2), make_episodes(ways=5)
    _, state = build(few, ways=2, backbone=md.ridge())
    other, other_state = build(many, ways=5, backbone=md.ridge())
    assert md.evaluate(other, state, many) == md.evaluate(other, other_state, many)


def test_rows_may_change_size_where_the_same_weights_serve():
    learner, state = build(sentences(), model=Tokens())
    chex.assert_shape(adapted_scores(learner, state, take(sentences(tokens=7), 0)), (4, 7, 1))
    small, large = (make_episodes(row=(side, side, 1)) for side in (4, 8))
    pooled = build(small, model=md.models.convnet(2, downsample="none", blocks=1))
    assert jax.eval_shape(lambda: md.meta_loss(*pooled, KEY, large)).shape == ()
    with pytest.raises(md.InputError, match=r"expected \[tasks, rows, 4, 4, 1\]"):
        md.meta_loss(*build(small, model=md.models.convnet(2, blocks=1)), KEY, large)


class Sentence(NamedTuple):
    ids: Any
    weight: Any


@pytest.mark.parametrize("container", [dict, list, lambda x: Sentence(**x)])
def test_a_state_for_a_pytree_is_stored(container, tmp_path):
    make = (lambda x: list(x.values())) if container is list else container
    episodes = md.Episodes(*(rows._replace(x=make(rows.x)) for rows in sentences(3)))
    learner, state = build(episodes, model=Tokens(), ways=3)
    md.save(tmp_path, state)
    if isinstance(episodes.query.x, Sentence):
        with pytest.raises(md.InputError, match="data in a Sentence"):
            md.load(tmp_path, learner)
    example = episodes if isinstance(episodes.query.x, Sentence) else None
    chex.assert_trees_all_equal(md.load(tmp_path, learner, episodes=example), state)


def test_a_state_in_format_2_predicts_as_it_did(tmp_path):
    shutil.unpack_archive(ROOT / "tests/state_in_format_2.zip", tmp_path)
    learner = md.learner(Tokens(), md.classification(3))
    scores = adapted_scores(learner, md.load(tmp_path / "state", learner), take(sentences(3), 0))
    np.testing.assert_allclose(scores, np.load(tmp_path / "scores.npy"), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows._replace(x={"ids": rows.x["ids"]}), "rows that the state was built for"),
        (
            lambda rows: rows._replace(x=rows.x | {"weight": rows.x["weight"][:, :2]}),
            "x/weight has shape",
        ),
        (lambda rows: rows._replace(y=rows.y[..., 0], mask=None), "from 0 to 2"),
        (lambda rows: rows._replace(mask=rows.mask[..., :2]), "or the labels' shape"),
        (lambda rows: rows._replace(mask=rows.mask - 2.0), "weights of at least 0"),
        (lambda rows: rows._replace(y=None), "only md.model_objective"),
    ],
)
def test_data_that_does_not_fit_is_named(change, message):
    episodes = sentences(3)
    learner = md.learner(Tokens(), md.classification(3))
    state = jax.eval_shape(lambda: md.init(learner, KEY, episodes))
    with pytest.raises(md.InputError, match=message):
        md.meta_loss(learner, state, KEY, episodes._replace(query=change(episodes.query)))


def products(trace):
    for step in trace.eqns:
        if step.primitive.name == "dot_general":
            yield step.params["precision"]
        for inner in jax.extend.core.jaxprs_in_params(step.params):
            yield from products(inner)


@pytest.mark.parametrize(
    "name",
    ["protonet", "ridge", "mixture", "gaussian_process", "task_prior", "task_prior for classes"],
)
def test_kernels_solves_and_distances_ask_for_the_highest_precision(name):
    case, scaled = METHODS[name], (lambda key, x: jnp.ones(3), lambda weights, x: weights * x)
    episodes = make_episodes(ways=case.ways)
    with jax.default_matmul_precision(None):
        learner = md.learner(
            scaled, md.classification(3) if case.ways else md.regression(), backbone=case.backbone
        )
        trace = jax.make_jaxpr(
            lambda: md.meta_step(learner, md.init(learner, KEY, episodes), KEY, episodes)
        )()
    assert set(products(trace.jaxpr)) == {(jax.lax.Precision.HIGHEST,) * 2}
