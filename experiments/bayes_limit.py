"""The least MSE that any method can expect on the sinusoid experiment's test tasks.

It is that of the posterior mean under the true prior, and ignores the code. So it is no limit with
--test_code=nearest. With --workdir, it writes results.json there.

python -m experiments.bayes_limit --family=paper --shots=10
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import qmc

import metadeconf as md
from experiments import sinusoid
from experiments.datasets.sinusoids import FAMILIES, Family, curve
from experiments.harness.flags import settings_of
from experiments.harness.launch import all_flags
from experiments.harness.run import EvaluationKeys
from metadeconf.tools import require, short_errors, without_non_finite, write_json
from metadeconf.training.workdir import Workdir

# The posterior mean is a sum over this many Sobol points of the prior, of which only the likeliest
# count. Both are round sizes, and Sobol sequences need a power of 2.
_PRIOR_POINTS, _LIKELIEST = 2**18, 2**13


def bayes_errors(family: Family, episodes: md.Episodes) -> np.ndarray:
    """Returns each task's query MSE under the posterior mean of the family's true prior."""
    require(family.noise, "Without noise the limit is 0; choose another --family.")
    low, high = np.transpose(family.ranges)
    prior = jnp.asarray(low + (high - low) * qmc.Sobol(len(low), rng=0).random(_PRIOR_POINTS))

    def error(task: md.Episodes) -> jax.Array:
        support, query = task
        misses = curve(support.x[:, :1], *prior.T) - support.y
        logits = -jnp.square(misses).sum(0) / (2 * family.noise**2)
        logits, points = jax.lax.top_k(logits, _LIKELIEST)
        mean = curve(query.x[:, :1], *prior[points].T) @ jax.nn.softmax(logits)
        return jnp.square(mean - query.y[:, 0]).mean()

    return np.asarray(jax.lax.map(error, episodes), float)


def main(arguments: Sequence[str]) -> None:
    """Prints the Bayes limit on the test tasks that the sinusoid experiment's flags describe."""
    with short_errors():
        flags = all_flags("sinusoid", sinusoid.define_flags).parse(arguments, __doc__)
        tasks = sinusoid.build(flags).test.sample(EvaluationKeys.fixed().test, flags.test_tasks)
        errors = bayes_errors(FAMILIES[flags.family], tasks)
        print(f"Bayes limit: {md.Estimate.of(errors)}")
        if flags.workdir:
            workdir = Workdir(
                Path(flags.workdir), {"experiment": "bayes_limit"} | settings_of(flags)
            )
            test = {"test": md.Estimate.of(errors), "test_scores": errors.tolist()}
            with workdir.claimed(""):
                write_json(workdir.results, without_non_finite({"metric": "mse", **test}))


if __name__ == "__main__":
    main(sys.argv[1:])
