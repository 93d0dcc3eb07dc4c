from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from gradgate import _checks
from gradgate._flow import Scope
from gradgate._rules.base import Rule, State
from gradgate._rules.history import counted, learnt, pushed
from gradgate._space import Array, Space


@dataclass(frozen=True, repr=False)
class AutoClip(Rule):
    """Clip the joint norm to a ``percentile`` of its last ``history`` values, this one included.

    The values are those before this rule's clip, and the percentile interpolates as NumPy's does.
    Seetharaman, Wichern, Pardo and Le Roux, "AutoClip: adaptive gradient clipping for source
    separation networks", 2020.
    """

    percentile: float = 10.0
    history: int = 10_000

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            percentile=_checks.between("percentile", self.percentile, 0, 100),
            history=_checks.integer("history", self.history, 1),
        )

    def _start(self, space: Space, tensors: int) -> State:
        # The norms by age and by size, which spares a sort at each update. Unused places hold 0.
        return {
            "count": space.full((), 0.0),
            "recent": space.full((self.history,), 0.0),
            "sorted": space.full((self.history,), 0.0),
        }

    def _apply(self, state: State, scope: Scope) -> State:
        xp, joint = scope.space.xp, scope.joint()
        norm = joint.value
        new = {
            "count": counted(xp, state["count"], self.history),
            "recent": pushed(xp, state["recent"], norm),
            "sorted": _replaced(xp, state["sorted"], state["recent"][0], norm),
        }
        new = learnt(xp, norm, new, state)
        limit = self._percentile(scope.space, new["sorted"], new["count"])
        scope.scale(joint.factor_to(xp.where(new["count"] > 0, limit, math.inf)))
        return new

    def _percentile(self, space: Space, ordered: Array, count: Array) -> Array:
        xp = space.xp
        ranks = xp.arange(self.history, dtype=space.dtype, device=space.device)
        ranks = ranks - (self.history - count)
        wanted = (count - 1) * self.percentile / 100
        rank = xp.floor(wanted)
        low = xp.max(xp.where(ranks <= rank, ordered, 0.0))
        high = xp.max(xp.where(ranks <= rank + 1, ordered, 0.0))
        return low + (high - low) * (wanted - rank)


def _replaced(xp: Any, ordered: Array, old: Array, new: Array) -> Array:
    """The ascending vector ``ordered``, with one of its entries ``old`` replaced by ``new``."""
    rest = xp.where(ordered[:-1] < old, ordered[:-1], ordered[1:])
    one = xp.reshape(new, (1,))
    below, above = xp.concat([one, rest]), xp.concat([rest, one])
    return xp.where(below > new, below, xp.where(above < new, above, new))
