"""A micro-batch's share of its window: what its loss is multiplied by in the backward pass."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from gradgate._core.windows import WindowPolicy

Weights: TypeAlias = dict[Any, float]
"""By the name of each loss. A single loss, or the same weight for all, has the key None."""

_MAX_EXPECTED, _MAX_EXPECTED_IN_FLOAT16 = 64, 8
"""The divisor assumes at most so many micro-batches, so that gradients do not underflow if the
window is flushed early. Unscaled float16 has the least room."""
_SHORTFALL, _EXCESS = 4, 2
"""The divisor is guessed anew if the weights are this many times smaller, or larger, than guessed.
A new guess in mid-window costs a pass over the sums."""


def sorted_keys(keys: Any) -> list[Any]:
    """The order of the losses in any vector that the ranks exchange."""
    return sorted(keys, key=str)


class Circumstances(NamedTuple):
    """What a guess at a window's total weight goes by. It is fixed when the window opens."""

    usual: float | None
    """The mean weight of the last window's micro-batches."""
    ranks: int
    shares_divisor: bool
    """Whether any backward pass may add the ranks' gradients, which must then be divided alike."""
    has_scaler: bool
    has_float16: bool
    sums_in_float16: bool


class Weighting:
    divisor = 0.0
    """What all shares so far were divided by, where that is a guess; otherwise 0."""

    def forget_usual(self) -> None:
        """The batches count alike, so the last window's weights say nothing of these."""

    def propose(
        self, weights: Sequence[float], weight: float, left: int | None
    ) -> tuple[float, bool]:
        """The divisor for one more micro-batch, and whether the ranks must agree on it first.

        ``weights`` are those so far. ``left`` counts this batch and those that can follow it.
        """
        return 0.0, False

    def shares(self, weights: Weights) -> dict[Any, float]:
        """For the losses that have any weight. ``weights`` has every loss's key."""
        raise NotImplementedError

    def totals(self, weight: float) -> Sequence[float]:
        """Each loss's weight over all ranks, or one for all, if the first's came to ``weight``."""
        return [weight]

    def correction(self, weight: Any, mean_divisor: Any) -> Any:
        """What makes the ranks' averaged sums the true mean. The arguments may be on a device."""
        raise NotImplementedError


class GuessedWeighting(Weighting):
    """For batches that come one at a time: each has the share ``weight / divisor``.

    The divisor is a guess at the window's total weight, put right at the end. A good guess keeps
    the gradients at the size that a loss scale is tuned for, and an exact one saves a write pass.
    """

    def __init__(self, policy: WindowPolicy, known: Circumstances) -> None:
        self._policy, self._known = policy, known
        self.expected = 1
        """The micro-batches that the divisor allows for."""
        self.is_pinned = False
        """Whether the divisor must stay, as FSDP has kept sums where they cannot be rescaled."""

    def forget_usual(self) -> None:
        if not self._known.shares_divisor:  # where the other ranks may not count alike
            self._known = self._known._replace(usual=1.0)

    def propose(
        self, weights: Sequence[float], weight: float, left: int | None
    ) -> tuple[float, bool]:
        known = self._known
        if not self.divisor:
            self._expect(weight, left)
        elif self.is_pinned:
            return self.divisor, False
        if known.shares_divisor and known.usual and not (known.has_scaler or known.has_float16):
            # float32 and bfloat16 have room for any swing, so no exchange is needed.
            return self.divisor or self.expected * known.usual, False
        return self._fitted(weights, weight), known.shares_divisor

    def shares(self, weights: Weights) -> dict[Any, float]:
        return {key: weight / self.divisor for key, weight in weights.items() if weight}

    def correction(self, weight: Any, mean_divisor: Any) -> Any:
        return mean_divisor * self._known.ranks / weight

    def _expect(self, weight: float, left: int | None) -> None:
        known = self._known
        typical = known.usual or weight
        limit = _MAX_EXPECTED_IN_FLOAT16 if known.has_float16 else _MAX_EXPECTED
        # Ranks that share a divisor must expect the same, and their loaders may differ.
        left = None if known.shares_divisor else left
        expected = self._policy._expected_batches(typical * known.ranks)
        self.expected = math.ceil(min(expected, left or limit, limit))

    def _fitted(self, weights: Sequence[float], weight: float) -> float:
        if not weight:
            return self.divisor
        if not self.divisor:
            usual = self._known.usual
            usual = usual if usual and self.expected > 1 else weight
            fits = usual / _SHORTFALL <= weight <= usual * _EXCESS
            return self.expected * (usual if fits else weight)
        count, total = len(weights) + 1, sum(weights) + weight
        # Only a sum in float16 overflows by growing beyond what was expected.
        batches = max(self.expected, count) if self._known.sums_in_float16 else self.expected
        needed = max(total / count * batches, weight)
        return needed if needed > _EXCESS * self.divisor else self.divisor


class ExactWeighting(Weighting):
    """For batches that the gate holds, whose weights are known before the first pass.

    ``totals`` has each loss's weight over all ranks, or one for all losses. With one, a window
    that ``may_shrink`` is still right if batches are dropped while it runs.
    """

    def __init__(self, totals: Sequence[float], ranks: int, may_shrink: bool = False) -> None:
        self._totals, self._ranks, self._may_shrink = totals, ranks, may_shrink

    def shares(self, weights: Mapping[Any, float]) -> dict[Any, float]:
        """The ranks' sums will be averaged, so each share is multiplied by their number."""
        totals, keys = self._totals, sorted_keys(weights) if len(weights) > 1 else weights
        return {
            key: weights[key] / totals[column % len(totals)] * self._ranks
            for column, key in enumerate(keys)
            if weights[key]
        }

    def totals(self, weight: float) -> Sequence[float]:
        return [weight] if self._may_shrink else self._totals

    def correction(self, weight: Any, mean_divisor: Any) -> Any:
        if not any(self._totals):
            return math.inf
        return self._totals[0] / weight if self._may_shrink else 1.0
