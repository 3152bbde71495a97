"""Finds the cell and the result that a table or a claim refers to."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from experiments.reproduce.budgets import BUDGETS
from experiments.reproduce.cells import AnyCell, Setting, cell_of
from experiments.reproduce.methods import METHODS, READINGS
from experiments.reproduce.records import Record, read_record
from experiments.reproduce.tables import PaperTable


class Study(NamedTuple):
    """One budget's cells, whose result files are in a folder of that name under `results`."""

    budget: str
    results: Path
    reading: str = "primary"

    @property
    def folder(self) -> Path:
        return self.results / self.budget

    @property
    def settings(self) -> Mapping[str, Setting]:
        return BUDGETS[self.budget]

    def under(self, reading: str | None) -> "Study":
        """Returns this study under another reading, or under the same one for None."""
        return self._replace(reading=reading or self.reading)

    def cell(self, setting: str, method: str) -> AnyCell | None:
        """Returns a method's cell, or None where this budget has no stand-in for the setting."""
        if setting not in self.settings:
            return None
        return cell_of(self.settings[setting], METHODS[method], READINGS[self.reading])

    def record(self, setting: str, method: str) -> Record | None:
        """Returns a cell's result under this reading, or None if it has not run."""
        cell = self.cell(setting, method)
        record = cell and read_record(self.folder, cell)
        return record.at_last_step if record and READINGS[self.reading].last_state else record

    def finished(self, setting: str, method: str) -> Record | None:
        """Returns a cell's result, or None if it has not run or has failed."""
        record = self.record(setting, method)
        return None if record is None or record.failure else record

    def cells(self, tables: Iterable[PaperTable], only_core: bool = False) -> dict[AnyCell, str]:
        """Maps each cell of the tables to a label. The smoke budget takes three from each table."""
        found: dict[AnyCell, str] = {}
        for table in tables:
            labelled = [
                (cell, f"{panel.setting}, {row.method}, {row.reading or self.reading}")
                for panel in table.panels
                for row in panel.rows
                if (row.core or not only_core)
                and (cell := self.under(row.reading).cell(panel.setting, row.method))
            ]
            if self.budget == "smoke":
                labelled = [labelled[0], labelled[len(labelled) // 2], labelled[-1]]
            for cell, label in labelled:
                found.setdefault(cell, label)
        return found
