"""Any loss, any optimizer, and the audit of any predictor."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from helpers import KEY, adapted_scores, build, loss_and_gradient, make_episodes, take

import metadeconf as md

EPISODES, CLASSES = make_episodes(), make_episodes(ways=3)
MODEL, ONE_STEP = md.models.mlp((4,), activation=jnp.tanh), md.InnerLoop(1, 0.1)


def built(objective, episodes=EPISODES, model=MODEL, **options):
    learner = md.learner(model, objective, **{"inner": ONE_STEP} | options)
    return learner, md.init(learner, KEY, episodes)


@pytest.mark.parametrize(
    ("custom", "stock", "episodes"),
    [
        (md.objective(optax.squared_error), md.regression(), EPISODES),
        (md.objective(optax.softmax_cross_entropy, ways=3), md.classification(3), CLASSES),
        (
            md.objective(optax.softmax_cross_entropy_with_integer_labels, outputs=3),
            md.classification(3),
            CLASSES,
        ),
        (
            md.model_objective(lambda model, rows, key: jnp.square(model(rows.x) - rows.y)),
            md.regression(),
            EPISODES,
        ),
    ],
)
def test_a_users_form_of_a_stock_loss_has_its_meta_gradient(custom, stock, episodes):
    ragged = md.Episodes(*(rows._replace(mask=rows.x[..., 0] < 1) for rows in episodes))
    found, expected = (
        loss_and_gradient(*built(objective, episodes), ragged) for objective in (custom, stock)
    )
    chex.assert_trees_all_close(found, expected, rtol=1e-5, atol=1e-6)


def test_the_inner_loss_may_differ_and_need_no_labels():
    def smallness(model, rows, key):
        return jnp.square(model(rows.x + 1))

    inner = md.InnerLoop(1, 0.1, objective=md.model_objective(smallness))
    unlabelled = EPISODES._replace(support=EPISODES.support._replace(y=None))
    learner, state = built(md.regression(), unlabelled, nn.Dense(1), head=False, inner=inner)

    def plain(variables, task):
        gradient = jax.grad(
            lambda weights: smallness(nn.Dense(1).bind(weights), task.support, None).mean()
        )(variables)
        adapted = optax.tree.add_scale(variables, -0.1, gradient)
        return jnp.square(nn.Dense(1).apply(adapted, task.query.x) - task.query.y).mean()

    expected = jax.grad(lambda weights: jax.vmap(plain, (None, 0))(weights, EPISODES).mean())(
        md.weights(learner, state)
    )
    gradient = loss_and_gradient(learner, state, unlabelled)[1]
    chex.assert_trees_all_close(
        md.weights(learner, state.replace(params=gradient)), expected, rtol=1e-4
    )


def test_a_metric_is_what_its_name_says():
    class Absolute(type(md.regression())):
        def loss(self, scores, targets):
            return jnp.abs(scores - targets).mean(-1)

    class Bare(md.Objective):
        loss = Absolute.loss

    for objective, name, power in ((Absolute(), "mse", 2), (Bare(), "loss", 1)):
        pair = built(objective)
        misses = (
            jax.vmap(lambda task, pair=pair: adapted_scores(*pair, task))(EPISODES)
            - EPISODES.query.y
        )
        assert objective.metric_name == name
        assert md.evaluate(*pair, EPISODES).mean == pytest.approx(
            float(np.mean(abs(misses) ** power)), rel=1e-5
        )


@pytest.mark.parametrize(
    ("objective", "episodes", "options", "message"),
    [
        (
            md.objective(lambda s, y: jnp.square(s - y).mean()),
            EPISODES,
            {},
            "leave the mean to the library",
        ),
        (
            md.objective(lambda s, y: jnp.square(s - y), outputs=1),
            make_episodes(ways=2),
            {},
            "has broadcast them",
        ),
        (md.model_objective(lambda f, rows, key: f(rows.x).mean()), EPISODES, {}, "leave the mean"),
        (
            md.objective(lambda s, y: optax.softmax_cross_entropy(s, 0.7 * y + 0.1), ways=3),
            CLASSES._replace(query=CLASSES.query._replace(classes=np.ones((3, 3), bool))),
            {},
            "classes that a task lacks",
        ),
        (md.objective(optax.huber_loss), CLASSES, {}, "give md.objective its outputs"),
        (md.regression(), EPISODES, {"head": False}, r"labels need \[4, 1\]"),
        (
            md.objective(optax.huber_loss, outputs=1),
            CLASSES,
            {"regularizers": md.metamix()},
            "one array of floats",
        ),
        (
            md.objective(optax.huber_loss, outputs=2),
            EPISODES,
            {"backbone": md.ridge()},
            "an output to each target",
        ),
    ],
)
def test_a_loss_that_cannot_mean_what_it_seems_to_is_refused(objective, episodes, options, message):
    with pytest.raises(md.InputError, match=message):
        md.meta_loss(*built(objective, episodes, **options), KEY, episodes)


def test_a_sweep_of_inner_rates_is_one_vmap():
    def loss_at(rate):
        learner = md.learner(MODEL, md.regression(), inner=md.InnerLoop(2, rate))
        return md.meta_step(learner, md.init(learner, KEY, EPISODES), KEY, EPISODES)[1].loss

    swept = jax.vmap(loss_at)(jnp.array([0.3, 0.1]))
    assert swept[0] != swept[1] == pytest.approx(float(loss_at(0.1)), rel=1e-5)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()),
        optax.polyak_sgd(0.3),
        optax.lbfgs(),
        optax.noisy_sgd(0.1, 1e-6, key=0),
    ],
)
def test_any_outer_optimizer_lowers_the_loss_in_a_scan_and_is_stored(optimizer, tmp_path):
    learner, state = built(md.regression(), model=md.models.mlp(()), optimizer=optimizer)
    state, infos = jax.lax.scan(
        lambda state, _: md.meta_step(learner, state, KEY, EPISODES), state, length=4
    )
    assert infos.loss[-1] < infos.loss[0]
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    md.save(tmp_path / "link", state)
    chex.assert_trees_all_equal(md.load(tmp_path / "real", learner), state)


def test_an_address_is_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(md.InputError, match="no local path"):
        md.save("gs://bucket/state", build(EPISODES)[1])
    assert not list(tmp_path.iterdir())


def test_a_user_can_write_a_closed_form_backbone_with_its_own_head():
    class LevelHead(md.Head):
        def apply(self, weights, features, context):
            return jnp.broadcast_to(weights, (len(features), 1, 1))

    class SupportMean(md.ClosedForm):
        head = LevelHead()

        def solve(self, params, features, support):
            return {"head": md.masked_mean(support.y, md.label_weights(support))}

    scores = adapted_scores(*built(md.regression(), backbone=SupportMean()), take(EPISODES, 0))
    np.testing.assert_allclose(scores, EPISODES.support.y[0].mean(), rtol=1e-5)


SLOPES = np.linspace(-2, 2, 8)


def lines(known):
    """The second input names the task, and is misleading in new ones. A last row is padding."""
    random = np.random.default_rng(known)
    codes, u = random.integers(8, size=40), random.uniform(-1, 1, (40, 12, 1))
    y = (SLOPES[codes] if known else random.uniform(-2, 2, 40))[:, None, None] * u
    x, mask = (
        np.concatenate([u, 0 * u + codes[:, None, None]], -1),
        np.tile(np.arange(6) < 5, (40, 1)),
    )
    x[:, 5::6] = np.nan
    return md.Episodes(md.Rows(x[:, :6], y[:, :6], mask), md.Rows(x[:, 6:], y[:, 6:], mask))


def by_heart(support, x):
    return SLOPES[x[:, 1].astype(int), None] * x[:, :1]


def least_squares(support, x):
    return x[:, :1] @ np.linalg.solve(
        support.x[:, :1].T @ support.x[:, :1], support.x[:, :1].T @ support.y
    )


@pytest.mark.parametrize(
    ("predict", "verdict"), [(by_heart, "memorized"), (least_squares, "adapts")]
)
@pytest.mark.parametrize(
    "objective",
    [
        md.regression(),
        md.objective(lambda scores, y: jnp.abs(scores - y) - 5),
        md.objective(optax.huber_loss, lambda scores, y: jnp.abs(scores - y) < 0.1, "hits"),
    ],
)
def test_a_plain_function_is_audited_under_any_objective(predict, verdict, objective):
    report = md.audit_predictor(predict, objective, KEY, lines(True), lines(False))
    assert report.verdict == verdict
    assert ("empty support set" in report.explanation) == (predict is least_squares)


def test_a_learner_and_its_function_get_one_audit_and_the_constant_is_the_best_one():
    objective = md.objective(lambda scores, y: jnp.abs(scores - y), name="mae")
    episodes = make_episodes(tasks=12)
    learner, state = built(objective, episodes)

    def predict(support, x):
        return md.predict(learner, md.adapt(learner, state, support), x)

    report = md.memorization_report(learner, state, KEY, episodes, episodes)
    predictor_report = md.audit_predictor(predict, objective, KEY, episodes, episodes)
    for condition in ("before", "after", "constant"):
        assert getattr(report.test, condition) == pytest.approx(
            getattr(predictor_report.test, condition), rel=1e-4
        )
    y = episodes.query.y
    assert report.train.constant.mean == pytest.approx(np.abs(y - np.median(y)).mean(), rel=1e-3)


def test_a_subclass_for_classes_gets_them_one_hot_and_its_metric_has_no_assumed_direction():
    class Own(md.Objective):
        ways = 3

        def loss(self, scores, targets):
            return optax.softmax_cross_entropy(scores, targets)

        def metric(self, scores, targets, mask):
            return scores.argmax(-1) == targets.argmax(-1)

    square = make_episodes(support=3, query=3, ways=3)  # Integer labels would broadcast.
    custom, stock = (built(objective, square) for objective in (Own(), md.classification(3)))
    chex.assert_trees_all_close(
        md.meta_step(*custom, KEY, square), md.meta_step(*stock, KEY, square)
    )
    assert md.evaluate(*custom, square) == pytest.approx(md.evaluate(*stock, square))
    assert (Own().metric_name, Own().judged_by_loss) == ("metric", True)


class Flat(md.Head):
    def apply(self, weights, features, context):
        return features[:, :1]


class Vague(Flat):
    def predictive(self, weights, features, context):
        return md.Gaussians(jnp.zeros(1), features[:, None, :1], features[:, 0])


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"head": Flat()}, "must define solve"),
        ({"head": Flat(), "solve": lambda *_: jnp.ones(1)}, 'must return {"head"'),
        ({"solve": lambda *_: {"head": jnp.ones(1)}}, "set its `head`"),
        ({"head": Flat(), "solve": lambda *_: {}}, r"return scores\[:, None\]"),
        ({"head": Vague(), "solve": lambda *_: {}}, "predictive returned shapes"),
    ],
)
def test_a_mistake_in_a_users_head_is_named(members, message):
    backbone = type("Own", (md.ClosedForm,), members)()
    with pytest.raises(md.InputError, match=message):
        jax.eval_shape(
            lambda: md.meta_loss(*built(md.regression(), backbone=backbone), KEY, EPISODES)
        )
