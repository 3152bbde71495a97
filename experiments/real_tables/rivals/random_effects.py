"""The mixed model and GPBoost, which both come from the `gpboost` package in the `peers` extra.

Both have a random intercept for each grouping, and a random slope for the task where the rows have
an order. The labels are normal, or negative binomial with a logarithmic link if they are counts.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from experiments.real_tables.rivals.encoding import TableRows

# The Cholesky factor fills in where groupings of many levels are crossed, so above this round
# number an iterative solver takes over.
_MOST_EXACT_LEVELS = 200


class Latent(NamedTuple):
    """A normal distribution for each query row: of its label, or of the log of its expected count.

    Attributes:
        shape: The shape of the negative binomial distribution, if the labels are counts.
    """

    mean: np.ndarray
    variance: np.ndarray
    shape: float | None


def linear(known: TableRows, asked: TableRows, *, counts: bool = False) -> Latent:
    """Predicts with random effects and a linear function of the inputs."""
    independent = linalg.orth(known.x.T)
    # The package starts its search for counts from the intercept, which must be a column of ones.
    design, new = (
        np.column_stack([np.ones(len(rows.x)), rows.x @ independent]) for rows in (known, asked)
    )
    effects = _effects_model(known, counts)
    effects.fit(y=known.y, X=design)
    predicted = effects.predict(
        X_pred=new, predict_response=not counts, **_prediction_options(asked)
    )
    return Latent(predicted["mu"], predicted["var"], _shape(effects) if counts else None)


def boosted(
    known: TableRows,
    asked: TableRows,
    depth: int,
    rate: float,
    rounds: int,
    *,
    counts: bool = False,
) -> Latent:
    """Predicts with random effects and boosted trees on the inputs."""
    import gpboost

    effects = _effects_model(known, counts)
    data = gpboost.Dataset(known.x, known.y)
    trees = gpboost.train(tree_options(depth, rate), data, rounds, gp_model=effects)
    predicted = trees.predict(asked.x, pred_latent=counts, **_prediction_options(asked))
    if not counts:
        return Latent(predicted["response_mean"], predicted["response_var"], None)
    mean = predicted["fixed_effect"] + predicted["random_effect_mean"]
    return Latent(mean, predicted["random_effect_cov"], _shape(effects))


def tree_options(depth: int, rate: float) -> dict[str, Any]:
    """The parameters that GPBoost and LightGBM have in common."""
    return {"max_depth": depth, "learning_rate": rate, "verbose": -1}


def _effects_model(rows: TableRows, counts: bool) -> Any:
    """Builds GPBoost's model of the random effects, not yet fitted."""
    import gpboost

    slope = {"group_rand_coef_data": rows.order, "ind_effect_group_rand_coef": [1]}
    crossed = rows.groups.shape[1] > 1 and rows.groups.max(axis=0).min() > _MOST_EXACT_LEVELS
    return gpboost.GPModel(
        likelihood="negative_binomial" if counts else "gaussian",
        group_data=rows.groups,
        matrix_inversion_method="iterative" if crossed else "cholesky",
        **({} if rows.order is None else slope),
    )


def _prediction_options(rows: TableRows) -> dict[str, Any]:
    """Returns the keyword arguments that ask GPBoost for these rows' means and variances."""
    groups = {"group_data_pred": rows.groups, "group_rand_coef_data_pred": rows.order}
    return groups | {"predict_var": True}


def _shape(effects: Any) -> float:
    """Returns the fitted shape parameter of the negative binomial distribution."""
    return float(np.ravel(effects.get_aux_pars())[0])
