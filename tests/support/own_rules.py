"""Rules as a user would write them."""

import dataclasses

import numpy as np

from gradgate import Rule


@dataclasses.dataclass(frozen=True)
class Tightening(Rule):
    """Plain Python."""

    first: float = 10.0

    def factor(self, seen, state):
        return min(1.0, self.first / (1 + seen.step) / seen.norm), state


@dataclasses.dataclass(frozen=True)
class Following(Rule):
    """With no branch: each tensor is limited to the last joint norm, and a tenfold one skipped."""

    def start(self):
        return {"last": 1.0, "skips": 0, "pair": np.zeros(2)}

    def skip(self, seen, state):
        is_high = seen.norm > 10 * state["last"]
        return is_high, {**state, "skips": state["skips"] + seen.xp.where(is_high, 1.0, 0.0)}

    def factor(self, seen, state):
        factors = seen.xp.minimum(1.0, state["last"] / seen.norms)
        return factors, {**state, "last": seen.norm + seen.step}


ROWS = [(3.0, 4.0), (6.0, 8.0), (300.0, 400.0), (np.nan, 1.0), (0.0, 12.0), (9.0, 40.0)]
FOLLOWED = [(1, 1), (5, 5), None, None, (0, 11), (9, 16)]
"""What ``Following`` leaves of these two gradients, and None where it skips."""


@dataclasses.dataclass(frozen=True)
class Giving(Rule):
    answer: object = 1.0

    def factor(self, seen, state):
        return self.answer, state
