import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradgate._core import checks
from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.rule import Rule, State
from gradgate._core.seen import Seen
from gradgate._rules.history import clamp_max, increment_up_to, is_informative, shift_in


@dataclass(frozen=True, repr=False)
class AutoClip(Rule):
    """Limit the joint norm to a percentile of its recent values.

    With N the joint 2-norm before this rule's clip, and the percentile interpolated as NumPy's is::

        limit = percentile of the last `history` values of N, this one included
        g ← g × min(1, limit / N)

    Args:
        percentile: From 0 to 100. At 10, about nine in ten updates of a steady run are clipped.
        history: How many norms are kept. The state is twice as many numbers.
        only: A glob pattern of names, or a list. The rule keeps to the tensors that match.
        exclude: The same, for tensors to leave out.

    Raises:
        ValueError: If ``percentile`` is out of its range, or ``history`` is below 1.

    Examples:
        >>> import numpy as np
        >>> from gradgate import AutoClip
        >>> from gradgate.numpy import Clipper
        >>> clipper = Clipper(AutoClip(percentile=50))
        >>> [round(clipper(np.array([norm])).norm_after, 6) for norm in (1.0, 3.0, 9.0)]
        [1.0, 2.0, 3.0]

    References:
        Seetharaman, Wichern, Pardo and Le Roux, "AutoClip: adaptive gradient clipping for source
        separation networks", 2020, arXiv:2007.14469.
    """

    percentile: float = 10.0
    history: int = 10_000

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            percentile=checks.between("percentile", self.percentile, 0, 100),
            history=checks.integer("history", self.history, 1),
        )

    def start(self) -> State:
        # The norms are kept both in order of arrival and sorted, which avoids a sort at each
        # update. Unused entries are 0, and so come first in both.
        return {"count": 0.0, "recent": np.zeros(self.history), "sorted": np.zeros(self.history)}

    def factor(self, seen: Seen, state: State) -> tuple[Array, State]:
        scope = seen._scope
        xp, joint = scope.backend.xp, scope.joint()
        norm, oldest = joint.value, state["recent"][0]
        informative = is_informative(norm)
        new = {
            "count": xp.where(
                informative, increment_up_to(xp, state["count"], self.history), state["count"]
            ),
            "recent": xp.where(informative, shift_in(xp, state["recent"], norm), state["recent"]),
            "sorted": _replace_in_sorted(
                xp, state["sorted"], oldest, xp.where(informative, norm, oldest)
            ),
        }
        limit = self._percentile(scope.backend, new["sorted"], new["count"])
        return joint.factor_to(xp.where(new["count"] > 0, limit, math.inf)), new

    def _percentile(self, backend: ArrayBackend, ordered: Array, count: Array) -> Array:
        xp = backend.xp
        fractional_rank = (count - 1) * self.percentile / 100
        rank = xp.floor(fractional_rank)
        indices = (self.history - count) + xp.stack([rank, rank + 1])
        neighbours = xp.take(
            ordered, xp.astype(clamp_max(xp, indices, self.history - 1.0), xp.int64)
        )
        low, high = neighbours[0], neighbours[1]
        return low + (high - low) * (fractional_rank - rank)


def _replace_in_sorted(xp: Any, ordered: Array, old: Array, new: Array) -> Array:
    """The ascending vector ``ordered``, with one of its entries ``old`` replaced by ``new``."""
    rest = xp.where(ordered[:-1] < old, ordered[:-1], ordered[1:])
    one = xp.reshape(new, (1,))
    padded = xp.concat([one, rest, one])
    below, above = padded[:-1], padded[1:]
    return xp.where(below > new, below, xp.where(above < new, above, new))
