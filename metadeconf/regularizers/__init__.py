"""Regularizers change how a learner trains. Each has a file."""
