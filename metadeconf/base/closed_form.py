"""The base class of the backbones that solve for their head in closed form."""

from typing import Any, ClassVar

from metadeconf.base.parts import Backbone, Need
from metadeconf.base.weight_names import Named


class ClosedForm(Backbone):
    """The base of a backbone that solves for its head, and takes no inner steps.

    A subclass sets `head` to a `Head`. Its `solve`, as in `Backbone`, returns `{"head": weights}`,
    and that head then gets those weights. The objective may be any, and decides the labels' form.

    Attributes:
        fits_targets: Whether it fits an output to each class or target, and so takes no others.
    """

    lacks = frozenset({Need.INNER_STEPS, Need.UNROLLING})
    works_by = "solves for its head in closed form"
    fits_targets: ClassVar[bool] = False

    def start(self, params: Any, adaptable: Named) -> Named:
        return {}

    def merge(self, params: Any, weights: Any, fast: Named) -> tuple[Any, Any]:
        return params, weights | fast
