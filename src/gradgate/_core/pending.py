"""Gradients while the rules run on them, with the scaling that has not been written yet."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.interface import Axes, Gradients, Weights
from gradgate._core.norms import Norms


class Unscale(NamedTuple):
    """How to turn the stored gradients, which may carry a loss scale, into the true ones."""

    factor: Array
    """true = factor × stored."""
    stored_max: Array
    """For each tensor, the largest finite value of its dtype."""
    final_max: Array
    """The same for the dtype in which the optimizer will get it."""
    overflowed: Array | None = None
    """Whether a loss scaler saw NaN or inf, such as on another rank or before a clamp hid it."""


class PendingGradients:
    """Gradients, and the scaling factors that rules have requested but that are not applied yet.

    ``scale`` only multiplies the small vector of pending factors. The gradients themselves change
    in ``write``, and in the element-wise operations, which apply the pending factors first. Once
    ``skip`` is true, all of these leave the gradients unchanged.
    """

    def __init__(
        self, gradients: Gradients, unscale: Unscale | None = None, norms: Norms | None = None
    ) -> None:
        """``norms`` are the stored gradients' 2-norms, if the caller has measured them."""
        self.gradients = gradients
        self.kernels = gradients.kernels
        self.backend = self.kernels.backend
        self.xp = self.backend.xp
        self.weights: Weights | None = None
        self.written = False
        """Whether a write has begun. After that, the rules cannot be rerun on these gradients."""
        self._unscale = unscale
        self._factors: Array | None = unscale.factor if unscale else None
        self._measured: dict[float, Norms] = {} if norms is None else {2: norms}
        self.raw = self.norms(2)
        self.nonfinite = ~self.raw.finite
        self.skip = self.xp.any(self.nonfinite)
        if unscale is not None and unscale.overflowed is not None:
            self.skip = self.skip | unscale.overflowed
        self.clipped = self.backend.full((), False, self.xp.bool)

    def norms(self, ord: float) -> Norms:
        """Each tensor's norm, with the pending factors taken into account."""
        if ord not in self._measured:
            self._measured[ord] = self.kernels.measure(ord)
        stored = self._measured[ord]
        return stored if self._factors is None else stored.times(self._factors)

    def scale(self, factors: Array) -> None:
        self.clipped = self.clipped | self.xp.any(factors < 1)
        self._factors = factors if self._factors is None else self._factors * factors

    def clamp(self, lower: float, upper: float, mask: Array | None) -> None:
        self.write()
        self.written = True
        low, high = self._bounds(~self.skip, lower, upper)
        if mask is not None:
            low, high = self.xp.where(mask, low, -math.inf), self.xp.where(mask, high, math.inf)
        exceeding = self.kernels.exceeds(low, high)
        self.kernels.clamp(*self._bounds(exceeding, lower, upper))
        self._record_change(self.xp.any(exceeding))

    def limit_units(self, axes: Axes, limits: Array) -> None:
        self.write()
        self.written = True
        factors = self.kernels.measure_units(axes).factor_to(limits)
        self._record_change(self.kernels.scale_units(axes, self.xp.where(self.skip, 1.0, factors)))

    def settle(self) -> Array | None:
        """Make ``skip`` final, and return the factors still to be applied, if any."""
        if self._factors is None:
            return None
        if self._unscale is not None:
            self._skip_on_overflow(self._unscale)
            self._unscale = None  # from here on, factors only shrink the gradients
        return self.xp.where(self.skip, 1.0, self._factors)

    def write(self) -> None:
        """Multiply the pending factors into the gradients."""
        factors = self.settle()
        if factors is not None:
            self.written = True
            self.kernels.scale(factors)
            self._measured = {ord: norms.times(factors) for ord, norms in self._measured.items()}
            self._factors = None

    def _skip_on_overflow(self, unscale: Unscale) -> None:
        """Skip if unscaling, or a later cast to a narrower dtype, could overflow to inf."""
        # The norm and the stored dtype's range each bound the largest element, so an overflow is
        # possible only if both are too large.
        overflow = (self.norms(2).value > unscale.final_max) & (
            self._factors * unscale.stored_max > unscale.final_max
        )
        self.nonfinite = self.nonfinite | (overflow & ~self.skip)
        self.skip = self.skip | self.xp.any(overflow)

    def _bounds(self, active: Array, lower: float, upper: float) -> tuple[Array, Array]:
        """The bounds where ``active`` is true, and elsewhere ±inf, which clamp nothing."""
        low, high = self.backend.full((), lower), self.backend.full((), upper)
        return self.xp.where(active, low, -math.inf), self.xp.where(active, high, math.inf)

    def _record_change(self, changed: Array) -> None:
        self.clipped = self.clipped | changed
        self._measured = {}


@dataclass(frozen=True)
class RuleScope:
    """One rule's view of the gradients: those that its ``only=`` and ``exclude=`` select.

    Vectors keep an entry for every tensor. Those outside the scope have norm 0 and never change.
    """

    pending: PendingGradients
    chosen: tuple[bool, ...] | None

    @property
    def backend(self) -> ArrayBackend:
        return self.pending.backend

    @property
    def weights(self) -> Weights:
        assert self.pending.weights is not None, "the rule must declare _needs_weights"
        return self.pending.weights

    def norms(self, ord: float = 2) -> Norms:
        norms, mask = self.pending.norms(ord), self._mask()
        if mask is None:
            return norms
        return Norms(norms.xp, self.pending.xp.where(mask, norms.scale, 0.0), norms.ratio)

    def joint(self, ord: float = 2) -> Norms:
        return self.norms(ord).joint(ord)

    def scale(self, factors: Array) -> None:
        """Multiply by one factor, or by one for each tensor."""
        mask = self._mask()
        self.pending.scale(factors if mask is None else self.pending.xp.where(mask, factors, 1.0))

    def clamp(self, lower: float, upper: float) -> None:
        self.pending.clamp(lower, upper, self._mask())

    def limit_units(self, axes: Axes, limits: Array) -> None:
        """Scale each unit whose 2-norm is above its limit down to it."""
        self.pending.limit_units(axes, limits)

    def includes(self, index: int) -> bool:
        return self.chosen is None or self.chosen[index]

    def _mask(self) -> Array | None:
        return (
            None
            if self.chosen is None
            else self.backend.constant(self.chosen, self.pending.xp.bool)
        )
