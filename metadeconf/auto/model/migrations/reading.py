"""Parses cells and runs encoders by the rules that fits in format 2 were trained with."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.encoders import EncodedColumn, open_encoder
from metadeconf.auto.dataset.names import TRUTHS
from metadeconf.auto.dataset.notation import (
    PERCENT,
    Amounts,
    Notation,
    bare_numbers,
    in_percent,
    without_codes,
)
from metadeconf.auto.dataset.units import SECONDS, conversion, seconds_of, spelled_alike
from metadeconf.auto.io.dates import PANDAS_YEARS
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import flags
from metadeconf.sources.checkpoint import WEIGHTS, Checkpoint

if TYPE_CHECKING:
    from metadeconf.models.hub.encoder import Encoder


# The parsing rules of these formats. Text that is not Unicode is always taken as Western.
HABITS = [PANDAS_YEARS, "encoding windows-1252"]
# Numbers that often stand for a missing value, such as -1, -999 and 65535.
_CODE = re.compile(
    r"-[1-9]|-?(?:9+[789]|88+|77+)(?:\.9+|\.25)?|-1111+|-?3276[78]|65535"
    r"|-?(?:1e\+[23]\d|9\.96921e\+36|3\.40282\de\+38)"
)


@dataclasses.dataclass(frozen=True)
class EarlierNotation(Notation):
    """Parses a column of numbers, and resolves an ambiguous cell by the training range.

    Of two readings, such as 45 and 0.45 for a percentage, it takes the one near `known_range`.
    """

    def read(self, table: Table, cells: pd.Series) -> Amounts:
        amounts = self.amounts(table, cells, bare_numbers(table, cells))
        if self.codes is None or table.missing == []:
            return amounts
        (low, high), values = self.known_range, amounts.values
        codes = list(self.codes)
        for value in np.unique(values[(values < low) | (values > high)]).tolist():
            is_far = high > low and max(low - value, value - high) > 3 * (high - low)
            is_code = (is_far and not -9 <= value <= 100) or (value <= -99 and low >= 0)
            codes += [value] * bool(is_code and _CODE.fullmatch(f"{value:.7g}"))
        return without_codes(table, cells, amounts, codes)

    def on_column_scale(self, values: np.ndarray, cells: pd.Series) -> np.ndarray:
        if self.unit is None:
            return values
        other = values / 100 if self.unit == PERCENT else values * 100
        differs = in_percent(cells) != (self.unit == PERCENT)
        is_bare = ~bare_numbers(Table("", cells.to_frame(), decimal="point"), cells).words
        return np.where(differs & is_bare, self._likelier(values, other), values)

    def in_column_unit(self, numbers: np.ndarray, parts: pd.DataFrame) -> np.ndarray:
        own_unit, (codes, units) = self.unit or "", pd.factorize(parts.unit)
        factors, offsets = np.array([conversion(unit, own_unit) for unit in units])[codes].T
        alike = np.array([spelled_alike(unit, own_unit) for unit in units])[codes]
        read = numbers * factors + offsets
        read = np.where(alike, self._likelier(numbers, read), read)
        if not own_unit:
            read = np.where(np.isnan(read) & self._is_usual(numbers), numbers, read)
            multiplied = numbers * parts.multiple.to_numpy()
            read = np.where(np.abs(multiplied) <= self.reach, multiplied, read)
        if parts.duration.any():
            seconds = seconds_of(parts.text[parts.duration], self.hours_first)
            seconds *= conversion(SECONDS, own_unit)[0]
            padded = flags(parts.text[parts.duration].str.fullmatch(r"\d+:\d\d:00"))
            read[parts.duration] = np.where(padded, self._likelier(seconds, seconds / 60), seconds)
        if list(self.known_range) == [0, 1]:
            truths = parts.text.str.lower().map(TRUTHS).to_numpy(float, na_value=np.nan)
            read = np.where(np.isnan(read), truths, read)
        return read

    def _likelier(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns `first`, except where only `second` is near the training range."""
        return np.where(~self._is_usual(first) & self._is_usual(second), second, first)

    def _is_usual(self, values: np.ndarray) -> np.ndarray:
        """Marks the values that lie within half the training range's width of that range.

        If the range is positive, they must also be at least a third of its lower end.
        """
        low, high = self.known_range or (np.nan, np.nan)
        least = max(low - (high - low) / 2, low / 3 if low > 0 else -np.inf)
        return (values >= least) & (values <= high + (high - low) / 2)


class _EarlierCheckpoint(Checkpoint):
    """Exposes only the files and settings of a pretrained checkpoint that format 2 followed."""

    files = (
        *(WEIGHTS, "config.json", "preprocessor_config.json", "tokenizer.json", "modules.json"),
        *("sentence_bert_config.json", "1_Pooling/config.json"),
    )

    def is_fully_cached(self, folder: Any) -> bool:
        return bool((folder / WEIGHTS).exists())

    def settings(self, file: str, default: Any = None) -> Any:
        found = super().settings(file, default)
        if file == "modules.json":
            return [{"type": step["type"], "path": "1_Pooling"} for step in found]
        if file == "1_Pooling/config.json":
            return {name: found[name] for name in found if name.startswith("pooling_mode")}
        if file == "sentence_bert_config.json":
            return {
                name: found[name] for name in ("max_seq_length", "do_lower_case") if name in found
            }
        if file != "preprocessor_config.json":
            return found
        crops, size = bool(found.get("do_center_crop")), found.get("size", 224)
        if not isinstance(size, Mapping) or ("shortest_edge" in size and not crops):
            size = dict.fromkeys(("height", "width"), _side(size))
        kept = {name: found.get(name, 0.5) for name in ("image_mean", "image_std")}
        kept |= {
            "resample": found.get("resample", 2),
            "do_normalize": found.get("do_normalize", True),
        }
        return kept | {
            "size": size,
            "do_center_crop": crops,
            "crop_size": found.get("crop_size", 224),
        }


def _side(size: Any) -> int:
    """Returns the side in pixels from an image processor's `size`, which is a number or a dict."""
    return size["shortest_edge"] if isinstance(size, Mapping) else size


@dataclasses.dataclass(frozen=True)
class EarlierEncodedColumn(EncodedColumn):
    """Encodes a column as format 2 did, which truncates a text at the encoder's token limit."""

    def load(self) -> Encoder:
        return open_encoder(_EarlierCheckpoint(self.encoder, self.revision), self.image_size)

    def encode(self, encoder: Encoder, examples: Any) -> np.ndarray:
        return encoder.encode(examples)

    @property
    def recipe(self) -> int:
        return 1
