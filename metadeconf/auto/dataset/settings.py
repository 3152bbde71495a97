"""What the user asked `fit` for."""

import dataclasses
from collections.abc import Callable

from metadeconf.errors import require, require_count, require_number

_MOST_SHOTS = 500
_IMAGE_SIZES = range(16, 225)


@dataclasses.dataclass(frozen=True)
class Settings:
    """See `fit`."""

    target: str | list[str] | None = None
    task: str | None = None
    shots: int | None = None
    smiles: str | None = None
    method: str = "auto"
    steps: int | None = None
    seed: int = 0
    objective: str | None = None
    ignore: list[str] = dataclasses.field(default_factory=list)
    categorical: list[str] = dataclasses.field(default_factory=list)
    order: str | None = None
    group: str | None = None
    minutes: float | None = None
    ways: int | None = None
    image_size: int = 32
    decimal: str | None = None

    def __post_init__(self) -> None:
        for name, least in (("shots", 1), ("steps", 1), ("ways", 2), ("seed", 0)):
            if (value := getattr(self, name)) is not None:
                require_count(name, value, least)
                require(value < 2**31, f"{name} is {value}; give a number below {2**31}.")
        if self.minutes is not None:
            require_number("minutes", self.minutes, positive=True)
        require(
            (self.shots or 0) <= _MOST_SHOTS, f"shots is {self.shots}; the limit is {_MOST_SHOTS}."
        )
        require(
            self.image_size in _IMAGE_SIZES,
            f"image_size is {self.image_size!r}; give {_IMAGE_SIZES[0]} to {_IMAGE_SIZES[-1]}.",
        )
        for name in ("order", "group"):
            require(self.task or not getattr(self, name), f"--{name} needs a --task column.")
        require(not (self.task and self.ways), "--ways is for data without a --task column.")

    @property
    def roles(self) -> dict[str, str]:
        """The columns that are named for a purpose, other than the targets."""
        roles = ("task", "smiles", "order", "group")
        return {role: getattr(self, role) for role in roles if getattr(self, role) is not None}

    def targets(self, is_column: Callable[[str], bool]) -> list[str]:
        """Commas separate the names, unless the whole text is a column's name."""
        if not isinstance(self.target, str):
            return self.target or []
        parts = [name.strip() for name in self.target.split(",") if name.strip()]
        return [self.target] if is_column(self.target) else parts
