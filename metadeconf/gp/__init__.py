"""Gaussian processes: likelihoods, kernels, conditioning and predictive distributions.

The code is written once for NumPy and JAX arrays. JAX trains a model, and NumPy serves it.
"""
