"""A mean over tasks, with its interval."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """A mean over tasks with its 95% interval, as `evaluate` returns it.

    The properties `low` and `high` are the ends of the interval.

    Attributes:
        mean: The mean of the tasks' scores.
        ci95: The half-width of Student's 95% interval, or NaN for a single task.
        tasks: The number of tasks.

    Example:
        >>> import metadeconf as md
        >>> import numpy as np
        >>> print(md.Estimate.of(np.array([0.7, 0.8, 0.9])))
        0.8 ± 0.25
    """

    mean: float
    ci95: float
    tasks: int

    @classmethod
    def of(cls, values: np.ndarray) -> "Estimate":
        """Estimates a mean with Student's interval. One task has no interval, so it gets NaN."""
        from scipy import special  # Slow to import.

        count = len(values)
        with np.errstate(invalid="ignore", over="ignore"):
            error = values.std(ddof=1) / np.sqrt(count) if count > 1 else np.nan
            mean = values.mean() if count else np.nan
            return cls(float(mean), float(special.stdtrit(count - 1, 0.975) * error), count)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Estimate":
        """Reads an estimate from JSON, which has null for what is not finite."""
        return cls._make(np.nan if stored[name] is None else stored[name] for name in cls._fields)

    @property
    def low(self) -> float:
        return self.mean - self.ci95

    @property
    def high(self) -> float:
        return self.mean + self.ci95

    def __str__(self) -> str:
        # Rounding first shows 1600 as such, and not as 1.6e+03.
        margin = f" ± {float(f'{self.ci95:.2g}'):g}" if self.tasks > 1 else ""
        return f"{float(f'{self.mean:.4g}'):g}{margin}"
