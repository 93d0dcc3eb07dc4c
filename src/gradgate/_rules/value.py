from dataclasses import dataclass

from gradgate._core import checks
from gradgate._core.pending import RuleScope
from gradgate._core.rule import Patterns, Rule


@dataclass(frozen=True, repr=False, init=False)
class Value(Rule):
    """Clamp each element: ``Value(bound)`` to ±bound, ``Value(lower, upper)`` to that range.

    For each element x::

        x ← min(max(x, lower), upper)

    The two parts of a complex number are clamped separately. Of a sparse gradient, only the stored
    elements are.

    Args:
        bound: The greatest magnitude or, if ``upper`` follows it, the lower bound.
        upper: The upper bound. ``inf`` leaves that side open.
        lower: The lower bound, by name.
        only: A glob pattern of names, or a list. The rule keeps to the tensors that match.
        exclude: The same, for tensors to leave out.

    Raises:
        ValueError: If ``bound`` is negative, or ``lower`` is above ``upper``.
        TypeError: If the arguments are neither one bound nor two.

    Examples:
        >>> import numpy as np
        >>> from gradgate import Value
        >>> from gradgate.numpy import Clipper
        >>> gradient = np.array([-3.0, 0.5, 4.0])
        >>> Clipper(Value(-1, 2))(gradient).clipped
        True
        >>> gradient.tolist()
        [-1.0, 0.5, 2.0]

    References:
        Mikolov, "Statistical language models based on neural networks", PhD thesis, 2012.
    """

    lower: float
    upper: float

    _writes = True

    def __init__(
        self,
        bound: float | None = None,
        upper: float | None = None,
        *,
        lower: float | None = None,
        only: Patterns = None,
        exclude: Patterns = None,
    ) -> None:
        if bound is not None and lower is None and upper is None:
            upper = checks.limit("bound", bound)
            lower = -upper
        elif upper is not None and (bound is None) != (lower is None):
            lower = bound if lower is None else lower
        else:
            raise TypeError("Write Value(bound) or Value(lower, upper).")
        self._set(lower=lower, upper=upper, only=only, exclude=exclude)
        self.__post_init__()

    def __post_init__(self) -> None:
        super().__post_init__()
        lower, upper = checks.bounds(self.lower, self.upper)
        self._set(lower=lower, upper=upper)

    def _write(self, scope: RuleScope) -> None:
        scope.clamp(self.lower, self.upper)
