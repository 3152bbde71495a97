"""Chooses the model for a dataset, by cross-validation over its tasks.

effort.py sets the number of folds and of training steps. A fit then goes through these steps, of
which `Search` (search.py) runs all but the first:

1. Screen the likelihoods with a quick model (label_kinds.py, likelihood_choice.py).
2. Cross-validate the first method, to decide between close likelihoods, and between shrinking and
   dropping the columns that only identify a task.
3. Try further methods in rounds, each of which depends on the results so far (plan.py).
4. For each method, train all folds in stages and keep the best stage (cross_validation.py,
   training.py). Then calibrate it on its out-of-fold predictions (calibrating.py).
5. Find the methods' weights in the blend, for each size of support set (blending.py).
6. Replace the blend by a reference method, if `auto.evaluation` finds that one clearly better on
   all held-out tasks (`Search.give_way`).
7. Train the chosen methods again on all tasks (`Search.refit`).

The test tasks take no part in the first five steps. scoring.py has the losses that those use, and
workers.py the threads.
"""
