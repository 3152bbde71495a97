"""Chooses which rows to measure next, by Bayesian optimisation over a finite pool of candidates.

A search is a task whose rows are trials, and its surface is the label as a function of the inputs.

In `fit`, `past.py` extracts the past searches and `learning.py` learns a prior from them, the
`Kinds` of `kinds.py`. In `suggest`, `campaign.py` shortlists a task's candidates, `beliefs.py`
builds the surrogate model's posterior over them, and `acquisition.py` scores them and picks a
batch. `surfaces.py` has the Gaussian processes, and `similarity.py` their kernel.

The numeric constants are rules of thumb, unless their comments or docstrings give a source.
"""
