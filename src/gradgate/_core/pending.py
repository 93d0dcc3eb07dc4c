"""The gradients on their way through the rules."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from gradgate._core.arrays import Array, Space
from gradgate._core.interface import Axes, Gradients, Weights
from gradgate._core.norms import Norms


class Unscale(NamedTuple):
    """How the stored gradients relate to the true ones."""

    factor: Array
    """true = factor × stored."""
    stored_most: Array
    """For each tensor, the greatest number of its dtype."""
    final_most: Array
    """The same for the dtype in which the optimizer will get it."""
    overflowed: Array | None = None
    """Whether a loss scaler saw NaN or inf: on another rank, say, or before a clamp hid it."""


class Flow:
    """Gradients together with the factors that the rules have asked for and nobody has written.

    Scaling only multiplies small vectors. Memory is written by ``write``, and by the operations on
    elements, which need the factors applied first. Once ``skip`` holds, every write is void.
    """

    def __init__(self, gradients: Gradients, unscale: Unscale | None = None) -> None:
        self.gradients = gradients
        self.kernels = gradients.kernels
        self.space = self.kernels.space
        self.xp = self.space.xp
        self.weights: Weights | None = None
        self._unscale = unscale
        self._pending: Array | None = unscale.factor if unscale else None
        self._measured: dict[float, Norms] = {}
        self.raw = self.norms(2)
        self.nonfinite = ~self.raw.finite
        self.skip = self.xp.any(self.nonfinite)
        if unscale is not None and unscale.overflowed is not None:
            self.skip = self.skip | unscale.overflowed
        self.clipped = self.space.full((), False, self.xp.bool)

    def norms(self, ord: float) -> Norms:
        """Each tensor's norm, as the rules so far have left it."""
        if ord not in self._measured:
            self._measured[ord] = self.kernels.measure(ord)
        stored = self._measured[ord]
        return stored if self._pending is None else stored.times(self._pending)

    def scale(self, factors: Array) -> None:
        self.clipped = self.clipped | self.xp.any(factors < 1)
        self._pending = factors if self._pending is None else self._pending * factors

    def clamp(self, lower: float, upper: float, mask: Array | None) -> None:
        self.write()
        low, high = self._bounds(~self.skip, lower, upper)
        if mask is not None:
            low, high = self.xp.where(mask, low, -math.inf), self.xp.where(mask, high, math.inf)
        exceeding = self.kernels.exceeds(low, high)
        self.kernels.clamp(*self._bounds(exceeding, lower, upper))
        self._changed(self.xp.any(exceeding))

    def limit_units(self, axes: Axes, limits: Array) -> None:
        self.write()
        factors = self.kernels.measure_units(axes).factor_to(limits)
        self._changed(self.kernels.scale_units(axes, self.xp.where(self.skip, 1.0, factors)))

    def settle(self) -> Array | None:
        """Make ``skip`` final, and return the factors still to be applied, if any."""
        if self._pending is None:
            return None
        if self._unscale is not None:
            self._refuse_overflow(self._unscale)
            self._unscale = None  # from here on, factors only shrink the gradients
        return self.xp.where(self.skip, 1.0, self._pending)

    def write(self) -> None:
        factors = self.settle()
        if factors is not None:
            self.kernels.scale(factors)
            self._measured = {ord: norms.times(factors) for ord, norms in self._measured.items()}
            self._pending = None

    def _refuse_overflow(self, unscale: Unscale) -> None:
        """Skip if finite gradients might become inf on being unscaled, or narrowed afterwards."""
        # Both the norm and the stored dtype's range are bounds on the greatest element.
        overflow = (self.norms(2).value > unscale.final_most) & (
            self._pending * unscale.stored_most > unscale.final_most
        )
        self.nonfinite = self.nonfinite | (overflow & ~self.skip)
        self.skip = self.skip | self.xp.any(overflow)

    def _bounds(self, active: Array, lower: float, upper: float) -> tuple[Array, Array]:
        low, high = self.space.full((), lower), self.space.full((), upper)
        return self.xp.where(active, low, -math.inf), self.xp.where(active, high, math.inf)

    def _changed(self, changed: Array) -> None:
        self.clipped = self.clipped | changed
        self._measured = {}


@dataclass(frozen=True)
class Scope:
    """The part of a flow that one rule's ``only=`` and ``exclude=`` select: all that a rule sees.

    Vectors keep an entry for every tensor; those outside the scope have norm 0 and never change.
    """

    flow: Flow
    chosen: tuple[bool, ...] | None

    @property
    def space(self) -> Space:
        return self.flow.space

    @property
    def weights(self) -> Weights:
        assert self.flow.weights is not None, "the rule must declare _needs_weights"
        return self.flow.weights

    def norms(self, ord: float = 2) -> Norms:
        norms, mask = self.flow.norms(ord), self._mask()
        if mask is None:
            return norms
        return Norms(norms.xp, self.flow.xp.where(mask, norms.scale, 0.0), norms.ratio)

    def joint(self, ord: float = 2) -> Norms:
        return self.norms(ord).joint(ord)

    def scale(self, factors: Array) -> None:
        """Multiply by one factor, or by one for each tensor."""
        mask = self._mask()
        self.flow.scale(factors if mask is None else self.flow.xp.where(mask, factors, 1.0))

    def clamp(self, lower: float, upper: float) -> None:
        self.flow.clamp(lower, upper, self._mask())

    def limit_units(self, axes: Axes, limits: Array) -> None:
        """Scale each unit whose 2-norm is above its limit down to it."""
        self.flow.limit_units(axes, limits)

    def includes(self, index: int) -> bool:
        return self.chosen is None or self.chosen[index]

    def _mask(self) -> Array | None:
        return None if self.chosen is None else self.space.constant(self.chosen, self.flow.xp.bool)
