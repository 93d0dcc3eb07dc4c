"""Gradients while the rules run on them, with the scaling that has not been written yet."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.interface import Axes, Gradients, WeightKernels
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


class Measurements(NamedTuple):
    """The small arrays from which a decision's report follows. It holds no gradient."""

    raw: Norms
    """The true gradients' 2-norms, before the rules."""
    stored: Norms
    """Those of the gradients as they now lie in memory."""
    factors: Array | None
    """What is still to be multiplied into them."""
    requested: tuple[Array, ...]
    """Each factor that a rule asked for."""
    changed: tuple[Array, ...]
    """For each rule that works on elements, whether it changed any."""
    overflowing: Array | None
    """The tensors that are finite, but would not be once unscaled."""
    skip: Array


class PendingGradients:
    """Gradients, and the scaling factors that rules have requested but that are not applied yet.

    ``scale`` only multiplies the small vector of pending factors. The gradients themselves change
    in ``write``, and in the element-wise operations, which apply the pending factors first. Once
    ``skip`` is true, all of these leave the gradients unchanged.

    A caller that throws a skipped update's gradients away may pass ``keep_on_skip=False``. A clamp
    then does not depend on ``skip``, and a device can do it with multi-tensor operators.
    """

    def __init__(
        self,
        gradients: Gradients,
        unscale: Unscale | None = None,
        norms: Norms | None = None,
        keep_on_skip: bool = True,
    ) -> None:
        """``norms`` are the stored gradients' 2-norms, if the caller has measured them."""
        self.gradients = gradients
        self.kernels = gradients.kernels
        self.backend = self.kernels.backend
        self.xp = self.backend.xp
        self.weights: WeightKernels | None = None
        self.step: Array = 0
        self.loss: Callable[[], Array] | None = None
        """For a user's rule, as is ``step``."""
        self.refusals: list[tuple[Array, str]] = []
        """Errors that could not be raised without a wait, each with whether it has occurred."""
        self.written = False
        """Whether a write has begun. After that, the rules cannot be rerun on these gradients."""
        self._unscale, self._keep_on_skip = unscale, keep_on_skip
        self._factors: Array | None = unscale.factor if unscale else None
        self._measured: dict[float, Norms] = {} if norms is None else {2: norms}
        self._written_since: list[Array] = []
        """The factors that have been written since ``_measured`` was brought up to date."""
        self._requested: list[Array] = []
        self._changed: list[Array] = []
        self._overflowing: Array | None = None
        self.raw = self.norms(2)
        self.skip = self.raw.any_nonfinite
        if unscale is not None and unscale.overflowed is not None:
            self.skip = self.skip | unscale.overflowed

    @property
    def any_nonfinite(self) -> Array:
        """Whether a gradient holds NaN or inf, or would once it is unscaled."""
        found = self.raw.any_nonfinite
        return found if self._overflowing is None else found | self.xp.any(self._overflowing)

    def norms(self, ord: float) -> Norms:
        """Each tensor's norm, with the pending factors taken into account."""
        stored = self._stored_norms(ord)
        return stored if self._factors is None else stored.times(self._factors)

    def findings(self) -> Measurements:
        requested, changed = tuple(self._requested), tuple(self._changed)
        stored = self._stored_norms(2)
        return Measurements(
            self.raw, stored, self._factors, requested, changed, self._overflowing, self.skip
        )

    def scale(self, factors: Array) -> None:
        self._requested.append(factors)
        self._factors = factors if self._factors is None else self._factors * factors

    def refuse(self, is_wrong: Array, message: str) -> None:
        """Raise now if that needs no wait. Otherwise skip, and raise when the report is read."""
        is_wrong = is_wrong & ~self.skip
        if not self.backend.can_read():
            self.refusals.append((is_wrong, message))
            self.skip = self.skip | is_wrong
        elif is_wrong:
            raise ValueError(message)

    def clamp(self, lower: float, upper: float, mask: Array | None) -> None:
        self.write()
        self.written = True
        if mask is None and not self._keep_on_skip:
            exceeding = self.kernels.exceeds(lower, upper)
            self.kernels.clamp(lower, upper)
        else:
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
        self._record_change(
            self.kernels.scale_units(axes, self.backend.ones_where(self.skip, factors))
        )

    def settle_skip(self) -> None:
        """Make ``skip`` final."""
        if self._unscale is not None:
            self._skip_on_overflow(self._unscale)
            self._unscale = None

    def settle(self) -> Array | None:
        """Make ``skip`` final, and return the factors still to be applied, if any."""
        self.settle_skip()
        return None if self._factors is None else self.backend.ones_where(self.skip, self._factors)

    def write(self) -> None:
        """Multiply the pending factors into the gradients."""
        factors = self.settle()
        if factors is not None:
            self.written = True
            self.kernels.scale(factors)
            self._written_since.append(factors)
            self._factors = None

    def _stored_norms(self, ord: float) -> Norms:
        for factors in self._written_since:
            self._measured = {key: norms.times(factors) for key, norms in self._measured.items()}
        self._written_since = []
        if ord not in self._measured:
            self._measured[ord] = self.kernels.measure(ord)
        return self._measured[ord]

    def _skip_on_overflow(self, unscale: Unscale) -> None:
        """Skip if unscaling, or a later cast to a narrower dtype, could overflow to inf."""
        # The norm and the stored dtype's range each bound the largest element, so an overflow is
        # possible only if both are too large.
        overflow = (self.norms(2).value > unscale.final_max) & (
            self._factors * unscale.stored_max > unscale.final_max
        )
        self._overflowing = overflow & ~self.skip
        self.skip = self.skip | self.xp.any(overflow)

    def _bounds(self, active: Array, lower: float, upper: float) -> tuple[Array, Array]:
        """The bounds where ``active`` is true, and elsewhere ±inf, which clamp nothing."""
        low, high = self.backend.full((), lower), self.backend.full((), upper)
        return self.xp.where(active, low, -math.inf), self.xp.where(active, high, math.inf)

    def _record_change(self, changed: Array) -> None:
        self._changed.append(changed)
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
    def weights(self) -> WeightKernels:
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
