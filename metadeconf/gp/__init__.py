"""Gaussian processes: likelihoods, kernels, conditioning and predictive distributions.

Start at `Prior.condition` and `Prior.predictive` in prior.py. They use kernels.py and
conditioning.py, and return a `Predictive` (distributions.py). The process models *latent* values:
labels on the standardised scale of `Likelihood.link`, which `likelihoods/` maps to their own units.

That code is written once for NumPy and JAX arrays, since JAX trains a model and NumPy serves it.
Only linear_algebra.py needs JAX. In shapes, N is the number of classes, or 1 for numbers.
"""
