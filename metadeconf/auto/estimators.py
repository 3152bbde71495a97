"""`fit` and `predict` as scikit-learn estimators."""

import contextlib
import numbers
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data

from metadeconf.auto.dataset.names import as_names
from metadeconf.auto.dataset.settings import Missing, listed_values
from metadeconf.auto.dataset.target_kinds import MOST_NUMBERED_CLASSES
from metadeconf.auto.fitting import fit
from metadeconf.auto.io.frames import as_pandas, is_frame, ordered_levels
from metadeconf.auto.io.limits import MOST
from metadeconf.auto.model.predicting import DataWarning
from metadeconf.base.errors import InputError, require

# The columns that are added to X. They show in messages, and should not be a user's own.
_TASK, _LABEL, _WEIGHT = "<groups>", "<y>", "<sample_weight>"
_NEEDS_GROUPS = (
    "fit needs each row's task, as in fit(X, y, groups=sites). cross_val_score gives its groups to "
    "the splitter alone, so write cross_val_score(model, X, y, groups=sites, cv=GroupKFold(), "
    'params={"groups": sites}). That scores without support sets; model.results_ has the '
    "score with them."
)
Support = tuple[Any, ...] | None


class _FewShot(BaseEstimator):
    """The base of both estimators, which turns `X`, `y` and `groups` into tables for `auto.fit`."""

    # With scikit-learn's metadata routing turned on, `groups` is requested by default.
    __metadata_request__fit: ClassVar = {"groups": True}
    __metadata_request__score: ClassVar = {"groups": True}
    # An estimator that was pickled before these arguments existed has their defaults.
    likelihood: str | None = None
    keep: Sequence[str | int] = ()
    ignore: Sequence[str | int] = ()
    text: Sequence[str | int] = ()
    missing: Missing = None
    bound: str | int | None = None
    encoder: str | None = None
    decimal: str | None = None
    date_format: str | None = None

    def __init__(
        self,
        shots: int | None = None,
        *,
        method: str = "auto",
        order: str | int | None = None,
        categorical: Sequence[str | int] = (),
        smiles: str | None = None,
        steps: int | None = None,
        minutes: float | None = None,
        random_state: int | np.random.RandomState | None = 0,
        likelihood: str | None = None,
        keep: Sequence[str | int] = (),
        ignore: Sequence[str | int] = (),
        text: Sequence[str | int] = (),
        missing: Missing = None,
        bound: str | int | None = None,
        encoder: str | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
    ) -> None:
        self.shots = shots
        self.method = method
        self.order = order
        self.categorical = categorical
        self.smiles = smiles
        self.steps = steps
        self.minutes = minutes
        self.random_state = random_state
        self.likelihood = likelihood
        self.keep = keep
        self.ignore = ignore
        self.text = text
        self.missing = missing
        self.bound = bound
        self.encoder = encoder
        self.decimal = decimal
        self.date_format = date_format

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Learns from the tasks that `groups` names, one for each row.

        It keeps the rows, so that a task seen here needs no support set in `predict`.
        `sample_weight` says how much each row counts.
        """
        require(groups is not None, _NEEDS_GROUPS)
        inputs, labels = self._inputs(X, groups, reset=True), self._first_labels(y)
        self._known = _joined(inputs, labels, sample_weight)
        options = self.get_params()
        seed = options.pop("random_state")
        given = isinstance(seed, numbers.Integral)
        options["seed"] = seed if given else check_random_state(seed).randint(2**31 - 1)
        weight = None if sample_weight is None else _WEIGHT
        options |= {"task": _TASK, "target": list(labels), "weight": weight} | self._kind_of_label()
        if self.missing is not None:  # A user knows the labels as y.
            named = (
                re.sub("^y=", f"{_LABEL}=", value) for value in listed_values(self.missing) or ()
            )
            options["missing"] = list(named)
        with _worded_for_python():
            self.results_ = fit(self._known, verbose=False, **options)
            doubts = (self.results_.held_out or {})["doubts"]
            # The estimator itself has settled the kind of label.
            for note in (*self.results_.notes, *doubts):
                if "--objective" not in note:
                    warnings.warn(note, DataWarning, stacklevel=1)
        return self

    def _predictions(self, X: Any, groups: Any, support: Support, **options: Any) -> pd.DataFrame:
        """Returns the columns that `Results.predict` adds for the rows of `X`.

        A task that `fit` saw, and that `support` lacks, is adapted to its rows from `fit`.
        """
        check_is_fitted(self)
        query, given = self._inputs(X, groups), self._known[:0]
        if support is not None:
            require(
                isinstance(support, tuple | list) and len(support) in (2, 3, 4),
                "support must be (X, y, groups) or (X, y, groups, sample_weight), or for a single "
                "task (X, y).",
            )
            require(
                (len(support) > 2 and support[2] is not None) == (groups is not None),
                "Name the tasks both in groups and in support=(X, y, groups), or in neither.",
            )
            x, y, *rest = support
            tasks, weights = (*rest, None, None)[:2]
            if _WEIGHT in self._known and weights is None:
                weights = np.full(len(y), self._known[_WEIGHT].mean())
            require(
                weights is None or _WEIGHT in self._known,
                "The support set has weights, and fit had none; give fit a sample_weight too.",
            )
            given = _joined(self._inputs(x, tasks), self._labels(y), weights)
        # A task's own support set is all that it is adapted to, even if fit saw the task too.
        seen = self._known[self._known[_TASK].isin(set(query[_TASK]) - set(given[_TASK]))]
        if self.order is not None and str(self.order) in seen:
            seen = seen.sort_values(str(self.order), kind="stable")
        seen = seen.groupby(_TASK).tail(MOST["support rows"] // len(self._label_names))
        parts = [part for part in (seen, given) if len(part)] or [given]
        support_rows = pd.concat(parts, ignore_index=True)
        with _worded_for_python():
            output = self.results_.predict(support=support_rows, query=query, **options)
        return output.iloc[:, query.shape[1] :]

    def _inputs(self, X: Any, groups: Any, reset: bool = False) -> pd.DataFrame:
        """Validates `X`, and returns it as a frame with a task column. `reset` is for `fit`."""
        X = X.toarray() if hasattr(X, "toarray") else as_pandas(X) if is_frame(X) else X
        require(np.ndim(X) == 2, "X must have a row for each example, and a column for each input.")
        validate_data(self, X, reset=reset, skip_check_array=True)
        frame = pd.DataFrame(X).infer_objects().reset_index(drop=True)
        frame.columns = getattr(self, "feature_names_in_", list(map(str, range(frame.shape[1]))))
        require(
            groups is None or np.shape(groups) == (len(frame),),
            f"groups has shape {list(np.shape(groups))}; give a task for each of X's rows.",
        )
        # Without groups, all rows are one task that fit never saw.
        tasks = "<the new task>" if groups is None else as_names(pd.Series(np.asarray(groups)))
        return frame.assign(**{_TASK: tasks})

    def _kind_of_label(self) -> dict[str, Any]:
        """Returns the arguments of `auto.fit` that say what kind of label `y` is."""
        return {"objective": "regression"}

    def _first_labels(self, y: Any) -> pd.DataFrame:
        """Records the layout of the `y` that `fit` was given, and returns it as a frame."""
        count = np.shape(y)[1] if np.ndim(y) == 2 else 1
        self._label_names = (
            [_LABEL] if count == 1 else [f"{_LABEL}{place}" for place in range(count)]
        )
        return self._labels(y)

    def _labels(self, y: Any) -> pd.DataFrame:
        """Returns `y` as a frame, with the label columns that `fit` recorded."""
        labels = pd.DataFrame(np.asarray(y))
        count = len(self._label_names)
        require(labels.shape[1] == count, f"y has {labels.shape[1]} columns, and fit had {count}.")
        return labels.set_axis(self._label_names, axis=1)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "results_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags


class FewShotRegressor(RegressorMixin, _FewShot):
    """Predicts numbers for a new task from a few of its labelled rows.

    The arguments are those of `auto.fit`, with `random_state` for its seed. Columns of an array are
    named by their place. `y` may have several columns, with NaN where a label is missing. After
    `fit`, `results_` holds the `Results`.

    It can be cloned, pickled and put at the end of a pipeline.

    - A task that `fit` saw needs no support set, since the estimator keeps its rows. So does a
      pickle. If `support` has rows of such a task, they are used instead.
    - All that `fit` leaves out or assumes gives a `DataWarning`.
    - `cross_val_score` needs `params={"groups": groups}`. It gives no support sets, so it scores
      without adaptation; read `results_` instead.
    - A pipeline passes `support` on as it is, so give it `pipeline[:-1].transform(X_support)`.
    """

    def predict(self, X: Any, groups: Any = None, support: Support = None) -> np.ndarray:
        """Predicts each row, after adapting to the rows of its task in `support=(X, y, groups)`."""
        return self._shaped(self._predictions(X, groups, support, intervals=False).to_numpy())

    def predict_interval(self, X: Any, groups: Any = None, support: Support = None) -> np.ndarray:
        """Returns the ends of each prediction's 95% interval, on a last axis of two."""
        output = self._predictions(X, groups, support)
        ends = [output.filter(regex=f"_{end}$").to_numpy() for end in ("low", "high")]
        require(ends[0].size, f"{self.method} gives no intervals; the default method does.")
        return np.stack(list(map(self._shaped, ends)), axis=-1)

    def predict_quantiles(
        self, X: Any, quantiles: Sequence[float], groups: Any = None, support: Support = None
    ) -> np.ndarray:
        """Returns each prediction's quantiles at these levels, on a last axis."""
        output = self._predictions(X, groups, support, quantiles=quantiles, intervals=False)
        columns = (
            output.filter(regex=f"^quantile_{level:.10g}(_|$)").to_numpy() for level in quantiles
        )
        return np.stack(list(map(self._shaped, columns)), axis=-1)

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, support: Support = None
    ) -> float:
        """Returns the R² of `predict`."""
        return metrics.r2_score(y, self.predict(X, groups, support), sample_weight=sample_weight)

    def _shaped(self, columns: np.ndarray) -> np.ndarray:
        """Drops the axis of targets if there is only one, as scikit-learn expects."""
        return columns[:, 0] if columns.shape[1] == 1 else columns


class FewShotClassifier(ClassifierMixin, _FewShot):
    """Predicts classes for a new task from a few of its labelled rows.

    The arguments are as for `FewShotRegressor`. All tasks share the `classes_`. If `y` holds
    ordered categories, the model uses their order.
    """

    _levels: Sequence[Any] = ()

    def predict_proba(self, X: Any, groups: Any = None, support: Support = None) -> np.ndarray:
        """Returns the `classes_`' probabilities, after adapting to `support=(X, y, groups)`."""
        output = self._predictions(X, groups, support)
        # A class that only unused rows had is never predicted.
        names = [f"probability_{place}" for place in range(len(self.classes_))]
        return output.reindex(columns=names, fill_value=0.0).to_numpy()

    def predict(self, X: Any, groups: Any = None, support: Support = None) -> np.ndarray:
        """Returns the likeliest class of each row."""
        likeliest = self.predict_proba(X, groups, support).argmax(1)
        return self.classes_[likeliest]

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, support: Support = None
    ) -> float:
        """Returns the accuracy of `predict`."""
        return metrics.accuracy_score(
            y, self.predict(X, groups, support), sample_weight=sample_weight
        )

    def _kind_of_label(self) -> dict[str, Any]:
        """Takes ordered or a few numbered classes as ratings, and never as counts."""
        require(self.likelihood in (None, "rating"), "A classifier takes no likelihood but rating.")
        numbered = (
            self.classes_.dtype.kind in "iuf" and 2 < len(self.classes_) <= MOST_NUMBERED_CLASSES
        )
        return (
            {"likelihood": "rating"}
            if numbered or self._levels
            else {"objective": "classification", "likelihood": None}
        )

    def _first_labels(self, y: Any) -> pd.DataFrame:
        require(np.ndim(y) == 1, "y must have one class for each row.")
        self.classes_ = np.unique(np.asarray(y)[~pd.isna(np.asarray(y))])
        self._levels = [level for level in ordered_levels(y) if level in self.classes_]
        return super()._first_labels(y)

    def _labels(self, y: Any) -> pd.DataFrame:
        """Returns the classes as indices, so that no class's name is taken for a missing value."""
        cells = super()._labels(y)[_LABEL]
        places = pd.Index(self.classes_).get_indexer(cells)
        unknown = cells[(places < 0) & cells.notna()].unique().tolist()
        require(not unknown, f"y has the classes {unknown}, which fit did not see.")
        labels: Any = np.where(places < 0, np.nan, places)
        if self._levels:
            order = pd.Index(self.classes_).get_indexer(self._levels)
            labels = pd.Categorical(labels, order, ordered=True)
        return pd.DataFrame({_LABEL: labels})


@contextlib.contextmanager
def _worded_for_python() -> Iterator[None]:
    """Rewords the errors and warnings about the data, which name the command's flags."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DataWarning)
            yield
    except InputError as error:
        raise type(error)(_as_arguments(str(error))) from error
    for warning in caught:
        is_ours = warning.category is DataWarning
        message = _as_arguments(str(warning.message)) if is_ours else warning.message
        warnings.warn(message, warning.category, stacklevel=4)


def _as_arguments(text: str) -> str:
    """Rewrites a message's flags and added columns as arguments, such as --task as groups=."""

    def argument(flag: re.Match[str]) -> str:
        name = {"task": "groups", "target": "y"}.get(flag[1], flag[1].replace("-", "_"))
        if flag[2] is None:
            return f"{name}="
        return f'{name}="{flag[2]}"' if flag[2] else f"{name}=[]"

    text = re.sub(r"--([a-z][a-z-]*)(?:=(\w[^=;()]*=-?[\d.]*\d|\S*[^\s.,;)]|))?", argument, text)
    return re.sub(r"<(y|groups|sample_weight)>", r"\1", text)


def _joined(inputs: pd.DataFrame, labels: pd.DataFrame, weights: Any) -> pd.DataFrame:
    """Joins the inputs, the labels and any weights into one table."""
    require(len(inputs) == len(labels), f"X has {len(inputs)} rows, and y has {len(labels)}.")
    rows = pd.concat([inputs, labels], axis=1)
    if weights is None:
        return rows
    require(np.shape(weights) == (len(rows),), "sample_weight needs a number for each of X's rows.")
    return rows.assign(**{_WEIGHT: np.asarray(weights)})
