"""What the backbones that solve for their head have in common."""

from typing import Any

from metadeconf.base.parts import Backbone, Need
from metadeconf.base.weight_names import Named


class ClosedForm(Backbone):
    """Is the base of a backbone that takes no inner steps.

    A subclass sets `head` to a `Head`. Its `solve`, as in `Backbone`,
    returns `{"head": weights}`, and that head then
    gets those weights.
    """

    lacks = frozenset({Need.INNER_STEPS, Need.UNROLLING})
    works_by = "solves for its head in closed form"

    def start(self, params: Any, adaptable: Named) -> Named:
        return {}

    def merge(self, params: Any, weights: Any, fast: Named) -> tuple[Any, Any]:
        return params, weights | fast
