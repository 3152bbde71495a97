"""Turns a table of typed cells into tasks of numbers, for fitting and for predicting.

In fitting, `loading` takes the table and the `settings` through these steps:

1. `tasks` finds each row's task (`task_names`) and label (`target_kinds`, `labels`, `label_marks`),
   drops summary rows (`totals`), and assigns the tasks to splits and folds (`splitting`).
2. `schema` infers an encoding for each input column (`features`, `times`, `groupings`, `compounds`,
   `embeddings`, `encoders`, `pictures`), and packs the inputs into an array of "stored rows".
3. `leaks` warns of copied rows and of inputs that restate the label. Later, `identifying` and
   `relevance` find the columns by which a model could recognise a task.
4. `draws` and `scoring_sets` give `episodes` of row numbers, which `batches` turns into inputs.

In predicting, `auto/model/requests.py` reuses the fitted `Schema` and `Target`s. `task_names` pairs
the support rows with the query rows, `labels` and `label_marks` read the labels, and `Schema.read`
gives the stored rows. Those become `episodes`, which `Schema.inputs` expands for the predictor.
Last, `typed_cells` restores the query's numbers for an output file that has types.

Both paths parse cells with `names`, `notation`, `units` and `missing`. Throughout, a "place" is an
index, and `owners` has each row's task, or -1 for a row that is not used.
"""
