"""A method's name: a backbone or a reference, and any cures, joined by +."""

from typing import NamedTuple

from metadeconf.auto.predictors.preparation import PREPARATIONS
from metadeconf.auto.predictors.recipes import BACKBONES, REGULARIZERS
from metadeconf.auto.predictors.references import REFERENCES
from metadeconf.errors import require, require_choice

CURES = (*REGULARIZERS, *PREPARATIONS)
_PAPER = "maml+dropout+bins"


class Method(NamedTuple):
    base: str
    cures: frozenset[str] = frozenset()

    @classmethod
    def named(cls, name: str) -> "Method":
        """Cures alone are added to MAML."""
        words = [word.strip() for word in str(name).lower().replace("paper", _PAPER).split("+")]
        for word in words:
            require_choice("method", word, ("paper", *BACKBONES, *REFERENCES, *CURES))
        bases = [word for word in words if word not in CURES] or ["maml"]
        require(len(bases) == 1, f"{name!r} joins {' and '.join(bases)}; keep one of them.")
        method = cls(bases[0], frozenset(words) - {bases[0]})
        require(
            not (method.is_reference and method.regularizers),
            f"{method.base} is not meta-trained, so it takes only {', '.join(PREPARATIONS)}.",
        )
        return method

    @property
    def is_reference(self) -> bool:
        return self.base in REFERENCES

    @property
    def regularizers(self) -> list[str]:
        return [cure for cure in REGULARIZERS if cure in self.cures]

    def plus(self, *cures: str) -> "Method":
        return Method(self.base, self.cures | set(cures))

    def __str__(self) -> str:
        words = [self.base, *(cure for cure in CURES if cure in self.cures)]
        return "+".join(words).replace(_PAPER, "paper")
