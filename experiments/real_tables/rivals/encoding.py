"""Turns a grouped table into the arrays that the rivals learn from."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from experiments.datasets.grouped_tables import GroupedTable

# An input counts as skewed where its skewness exceeds this common rule of thumb.
_SKEWNESS = 1.0


class TableRows(NamedTuple):
    """Rows of a table as arrays.

    Attributes:
        x: The standardised inputs, with a column for each level of a category.
        y: The labels, which are NaN for query rows.
        groups: Each row's task as a number, and then its level of each further grouping.
        order: The standardised order, where the rows have a random slope on it.
    """

    x: np.ndarray
    y: np.ndarray
    groups: np.ndarray
    order: np.ndarray | None

    @property
    def tasks(self) -> np.ndarray:
        return self.groups[:, 0]

    def at(self, places: np.ndarray) -> "TableRows":
        """Returns the rows that an index array or a mask selects."""
        return TableRows._make(None if part is None else part[places] for part in self)

    def standardised(self) -> tuple["TableRows", float, float]:
        """The rows with standardised labels, and the labels' former mean and deviation."""
        center, spread = self.y.mean(), self.y.std()
        return self._replace(y=(self.y - center) / spread), center, spread


def all_rows(table: GroupedTable) -> pd.DataFrame:
    """The known, support and query rows in that order, with the query's labels hidden.

    The labels are numbers. Where the table states its kind of label, each skewed input that is
    never negative is replaced by its logarithm.
    """
    labels = [table.labels(table.train), table.labels(table.support)]
    hidden = np.full(len(table.query), np.nan)
    rows = pd.concat([table.train, table.support, table.query], ignore_index=True)
    rows[table.target] = np.concatenate([*labels, hidden])
    if table.kind is not None:
        for name in numeric_inputs(table):
            column = rows[name]
            if column.min() >= 0 and table.train[name].skew() > _SKEWNESS:
                rows[name] = np.log(column) if column.min() > 0 else np.log1p(column)
    return rows


def numeric_inputs(table: GroupedTable) -> list[str]:
    """The names of the inputs that are numbers, other than the order."""
    roles = (table.task, table.target, table.order, *table.groupings)
    return [name for name in table.train.select_dtypes("number") if name not in roles]


def encoded(table: GroupedTable) -> tuple[TableRows, TableRows]:
    """The labelled rows and the query rows. An empty input gets its column's mean."""
    rows = all_rows(table)
    labelled = np.arange(len(rows)) < len(rows) - len(table.query)
    groupings = [table.task, *table.groupings]
    x = pd.get_dummies(rows.drop(columns=[*groupings, table.target])).astype(float)
    x = ((x - x[labelled].mean()) / x[labelled].std().replace(0, 1)).fillna(0)
    groups = np.column_stack([pd.factorize(rows[name])[0] for name in groupings])
    order = None if table.order is None else x[table.order].to_numpy()
    whole = TableRows(x.to_numpy(), rows[table.target].to_numpy(), groups, order)
    return whole.at(labelled), whole.at(~labelled)
