"""The fitted model: how it is built and stored, and how it predicts and suggests.

A query takes this path from `Results.predict` in `auto/results.py`, which both the command and
`auto.predict` call:

1. `storage.py` loads the `FittedModel` (`fitted_model.py`), through `migrations/` if it is old.
2. `predicting.py` runs the steps below, from `predict_table`.
3. `requests.py` parses the support and query tables into arrays, with the model's `Schema`. For
   molecules, `origin.py` finds their results in other tasks.
4. `new_tasks.py` packs the rows into padded episodes and calls the model's `Predictor`
   (`auto/predictors/`), which adapts to each support set and returns a distribution.
5. `extrapolation.py` widens that distribution for inputs outside the training range.
6. `predicting.py` takes the distribution's mean, and its 2.5% and 97.5% quantiles as the interval.
   With `explain`, `explaining.py` adds each input's effect. Then it warns, and writes the table
   with `auto/io/writing.py`.

`suggesting.py` parses its tables in the same way, picks rows with `auto/searching/`, and predicts
those. Only `fit` uses `building.py` and `resuming.py`.
"""
