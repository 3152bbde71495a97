"""The models that `fit` can try, and the wrappers that combine them into one.

A `Predictor` (base.py) is a fitted model, held in a frozen dataclass that can be stored. Its
`predict` adapts to each task's support set, and returns a distribution for each query label.

The meta-learners are in prior.py, mixture.py, networks.py, boosting.py, profiles.py and
prototypes.py. The references, which are baselines without meta-learning, are in references.py,
mixed_model.py and pooled.py. methods.py maps a name such as "prior+noise" to the function that
trains it. The remaining files hold the parts of those models, their training, and the wrappers.

A wrapper is a predictor around other predictors. In a default fit they nest in this order, from the
outside in. `Imputed` is there if the table has numbers or categories, `InPeriod` if it has times,
and `Guarded` if the labels are numbers and a task prior was fitted.

1. `Imputed` (unseen.py) averages over the values that a query's empty cells could have.
2. `InPeriod` (unseen.py) handles dates outside the training period.
3. `Guarded` (guard.py) hides outliers among numeric support labels.
4. `Blend` (ensembles.py) mixes the distributions of several methods.
5. `Calibrated` (calibration.py) corrects the distribution of one method.
6. `Ensemble` (ensembles.py) averages several fits of that method. A task prior's fits are instead
   stacked inside one `ServedPrior`, which predicts with all at once.
7. `Prepared` (preparation.py) scales the inputs and labels for the model inside it.

That model is most often a `ServedPrior` (prior.py), alone or within `Boosted` or `Stacked`
(boosting.py). It conditions on the support set with `metadeconf/gp/prior.py`.
"""
