"""Settles what kind of label a fit models, from the data, the settings and any named method."""

import dataclasses

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.selection import plan
from metadeconf.auto.selection.likelihood_choice import Judge, Screening, holds_counts, screen
from metadeconf.auto.selection.search import Choice
from metadeconf.base.errors import require
from metadeconf.gp.likelihoods import Count, Normal
from metadeconf.gp.likelihoods.several import combined, parts_of


def check_method(named: Method | None, dataset: Dataset) -> None:
    """Raises an error, before any work is done, if the method or the likelihood cannot work."""
    targets, kind = dataset.tasks.targets, _kind(dataset, named)
    require(
        not (kind and targets[0].ways) or targets[0].values or not dataset.settings.likelihood,
        f"{targets[0].name!r} holds classes, and --likelihood is for numbers; leave it out.",
    )
    as_classes = targets[0].ways and not (named and "ordered" in named.cures and targets[0].values)
    places = () if as_classes else range(len(targets))
    forms = [Judge.of(dataset, place, kind).forms[0] for place in places]
    if named:
        named.under(combined(forms) if forms else None).check(dataset)


def with_kind_of_label(dataset: Dataset, named: Method | None) -> Dataset:
    """Decides whether a target of a few whole numbers holds counts or ratings.

    Counts win unless ratings predict it clearly better. The dataset that is returned has a note
    that tells the user the decision.
    """
    target, settings = dataset.tasks.targets[0], dataset.settings
    if not (dataset.task_column and target.ways and target.classes) or settings.objective:
        return dataset
    if target.notation.levels:  # The user has declared an order of classes.
        return dataset
    data_decides = settings.likelihood is None and (
        named is None or (named.is_prior and "ordered" not in named.cures)
    )
    opening = f"{target.name!r} has only {target.ways} whole numbers, which are taken as"
    if data_decides and target.values and holds_counts(dataset):
        note = f"{opening} counts; --likelihood=rating would take them as classes in order."
        dataset = dataset.as_amounts()
        dataset = dataclasses.replace(
            dataset, settings=dataclasses.replace(settings, likelihood=Count.name)
        )
    elif target.values:
        note = (
            f"{opening} classes that may be in order; --objective=regression would take them as "
            "amounts."
        )
    else:
        return dataset
    return dataclasses.replace(dataset, notes=[*dataset.notes, note])


def screened(dataset: Dataset, named: Method | None) -> Screening:
    """Screens the likelihoods that the settings and any named method allow."""
    return screen(dataset, _kind(dataset, named))


def fallback_for(choice: Choice, dataset: Dataset) -> Method | None:
    """Returns a prior with normal labels, for new tasks whose labels the likelihood rules out.

    It is None for classes, and if the chosen likelihood is normal already.
    """
    likelihood = choice.parts[0].method.likelihood
    if dataset.tasks.ways or all(
        isinstance(part, Normal) for part in parts_of(likelihood or Normal())
    ):
        return None
    cures = choice.judge.method.cures if choice.judge else plan.lead(dataset).cures
    return Method("prior", cures, screen(dataset, Normal.name).shortlist[0])


def _kind(dataset: Dataset, named: Method | None) -> str | None:
    """Returns the name of the likelihood that is prescribed, or None if the data decides.

    Without `--likelihood`, a named method gets normal labels unless it is a prior that can model
    others. So "maml" stays plain MAML.
    """
    plain = named is not None and (not named.is_prior or named.needs_normal_labels)
    return dataset.settings.likelihood or (Normal.name if plain else None)
