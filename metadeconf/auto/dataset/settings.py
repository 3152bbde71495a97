"""The options of `fit`, checked and held in one object."""

import dataclasses
from collections.abc import Callable, Iterable

from metadeconf.auto.dataset.names import named_columns, split_list
from metadeconf.base.errors import require, require_choice, require_count, require_number
from metadeconf.gp.likelihoods import Likelihood

Missing = str | float | Iterable[str | float] | None
# A round limit on the support set, whose size makes kernel methods slow.
_MOST_SHOTS = 500
# The image sides allowed, in pixels, up to the 224 that is usual for pretrained encoders.
_IMAGE_SIZES = range(16, 225)
# The default side without an encoder. It is small so that a network trains quickly.
_SIZE_FROM_SCRATCH = 32
IMAGE_ENCODER, TEXT_ENCODER = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"
# The value of an option, such as --encoder, that turns its feature off.
NONE = "none"


@dataclasses.dataclass(frozen=True)
class Settings:
    """Holds the options of one fit, and checks them. `fit` documents each field."""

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
    image_size: int | None = None
    decimal: str | None = None
    missing: list[str] | None = None
    text: list[str] | None = None
    encoder: str | None = None
    likelihood: str | None = None
    bound: str | None = None
    weight: str | None = None
    keep: list[str] | None = None
    encoding: str | None = None
    date_format: str | None = None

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
            self.image_size is None or self.image_size in _IMAGE_SIZES,
            f"image_size is {self.image_size!r}; give {_IMAGE_SIZES[0]} to {_IMAGE_SIZES[-1]}.",
        )
        if self.likelihood is not None:
            require_choice("likelihood", self.likelihood, Likelihood.kinds)
        require(
            self.objective != "classification" or not (self.likelihood or self.bound),
            "--likelihood and --bound are for numbers; leave out --objective=classification.",
        )
        for name in ("order", "group", "likelihood", "bound", "weight"):
            require(self.task or not getattr(self, name), f"--{name} needs a --task column.")
        require(not (self.task and self.ways), "--ways is for data without a --task column.")

    def resolved(self, images: bool) -> "Settings":
        """Fills in the default encoder and image size. An `encoder` of None then means none."""
        declined, default = str(self.encoder).lower() == NONE and self.encoder, None
        if images or self.text:
            default = IMAGE_ENCODER if images else TEXT_ENCODER
        require(
            default or declined or not self.encoder,
            "--encoder is for a folder of images, or for the columns that --text names.",
        )
        require(not (declined and self.text), "--text needs an encoder; leave out --encoder=none.")
        encoder = None if declined else self.encoder or default
        size = self.image_size or (None if images and encoder else _SIZE_FROM_SCRATCH)
        return dataclasses.replace(self, encoder=encoder, image_size=size)

    @property
    def asks_for_numbers(self) -> bool:
        """Tells whether the options ask for regression, even on a few whole numbers."""
        named = self.likelihood not in (None, "rating")
        return self.objective == "regression" or named or self.bound is not None

    @property
    def roles(self) -> dict[str, str]:
        """Maps each role that was given, other than the target, to its column or columns."""
        roles = ("task", "smiles", "order", "group", "bound", "weight")
        return {role: getattr(self, role) for role in roles if getattr(self, role) is not None}

    @property
    def wanted(self) -> list[str]:
        """Lists every column name that the options may mention, for finding the header row."""
        given = [*self.targets(lambda _: True), *self.roles.values()]
        parts = [part for text in given for part in split_list(text)]
        return [
            *given,
            *parts,
            *self.ignore,
            *self.categorical,
            *(self.text or ()),
            *(self.keep or ()),
        ]

    def targets(self, is_column: Callable[[str], bool]) -> list[str]:
        """Lists the target columns. `is_column` tells whether a text with commas is one name."""
        if isinstance(self.target, str):
            return named_columns(self.target, is_column)
        return self.target or []


def listed_values(missing: Missing) -> list[str] | None:
    """Returns the `missing` option as a list of strings. A single string is split at commas."""
    if missing is None or isinstance(missing, str):
        return None if missing is None else split_list(missing)
    values = missing if isinstance(missing, Iterable) else [missing]
    return [str(value).removesuffix(".0") for value in values]
