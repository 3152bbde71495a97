"""Regularizers, which change how a learner trains. Each paper or idea has its own file."""
