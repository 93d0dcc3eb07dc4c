"""Norms that neither overflow nor underflow, and the arithmetic on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gradgate._core.arrays import NUMPY, Array, divide, power

Axis: TypeAlias = int | tuple[int, ...] | None


class Norms:
    """An array of norms, each stored as ``scale × ratio`` so that it may exceed the float range.

    ``scale`` has the order of magnitude of the largest element. It is NaN or inf exactly when an
    element is, and ``ratio`` is then 1.
    """

    # A plain class, because torch.compile in PyTorch 2.10 fails on a named tuple's properties.
    def __init__(self, xp: Any, scale: Array, ratio: Array) -> None:
        self.xp, self.scale, self.ratio = xp, scale, ratio

    @classmethod
    def of(cls, xp: Any, magnitudes: Array, ord: float, axis: Axis = None) -> Norms:
        """The norm along ``axis`` of ``magnitudes``, which must not be negative."""
        return cls(xp, magnitudes, None).joint(ord, axis)

    @classmethod
    def stack(cls, xp: Any, parts: Sequence[Norms]) -> Norms:
        return cls(xp, xp.stack([p.scale for p in parts]), xp.stack([p.ratio for p in parts]))

    @classmethod
    def concat(cls, xp: Any, parts: Sequence[Norms]) -> Norms:
        return cls(xp, xp.concat([p.scale for p in parts]), xp.concat([p.ratio for p in parts]))

    @property
    def value(self) -> Array:
        return self.scale * self.ratio

    @property
    def finite(self) -> Array:
        """Whether all elements were finite. ``value`` may overflow to inf even so."""
        return self.xp.isfinite(self.scale)

    @property
    def any_nonfinite(self) -> Array:
        return self.xp.any(~self.finite)

    def times(self, factors: Array) -> Norms:
        return Norms(self.xp, self.scale * factors, self.ratio)

    def factor_to(self, limit: Array, eps: float = 0.0) -> Array:
        """``limit / (norm + eps)`` where that is below 1, else exactly 1. A NaN norm gives NaN."""
        scale = self.scale + eps / self.ratio if eps else self.scale
        # Without the abs, XLA would turn a / b / c into a / (b × c), where the product overflows.
        factor = divide(self.xp, self.xp.abs(divide(self.xp, limit, scale)), self.ratio)
        return self.xp.where(scale * self.ratio <= limit, 1.0, factor)

    def joint(self, ord: float, axis: Axis = None) -> Norms:
        """Combine norms along ``axis`` into the total norm of all the elements behind them."""
        xp = self.xp
        if 0 in self.scale.shape:
            zeros = xp.sum(self.scale, axis=axis)
            return Norms(xp, zeros, zeros + 1)
        scale = xp.max(self.scale, axis=axis)
        magnitudes = divide(xp, self.scale, _unsqueeze(xp, scale, axis))
        if self.ratio is not None:
            magnitudes = magnitudes * self.ratio
        if ord == 2:
            # Not x * x: MegEngine's tracer rewrites that product and undoes the scaling above.
            ratio = xp.sqrt(xp.sum(magnitudes**2, axis=axis))
        elif ord == 1:
            ratio = xp.sum(magnitudes, axis=axis)
        else:
            ratio = xp.max(magnitudes, axis=axis)
            if ord != math.inf:
                powers = power(xp, divide(xp, magnitudes, _unsqueeze(xp, ratio, axis)), ord)
                ratio = ratio * power(xp, xp.sum(powers, axis=axis), 1 / ord)
        return Norms(xp, scale, xp.where((scale > 0) & (scale < math.inf), ratio, 1.0))


class HostNorms(Norms):
    """A vector of norms in NumPy. Its joint 2-norm is worked out once, and in fewer calls."""

    def __init__(self, scale: Array, ratio: Array) -> None:
        self.xp, self.scale, self.ratio = NUMPY.xp, scale, ratio
        self._total: Norms | None = None

    @property
    def any_nonfinite(self) -> Array:
        return np.False_ if self.joint(2).scale < math.inf else np.True_

    def times(self, factors: Array) -> Norms:
        result, total = HostNorms(self.scale * factors, self.ratio), self._total
        if (
            total is not None
            and isinstance(factors, float)
            and 0 < total.scale * factors < math.inf
        ):
            result._total = Norms(self.xp, total.scale * factors, total.ratio)
        return result

    def joint(self, ord: float, axis: Axis = None) -> Norms:
        if ord != 2 or axis is not None:
            return super().joint(ord, axis)
        if self._total is None:
            scale = np.maximum.reduce(self.scale) if self.scale.size else 0.0
            if not 0 < scale < math.inf:
                return super().joint(ord)
            magnitudes = self.scale / scale * self.ratio
            self._total = Norms(self.xp, scale, np.sqrt(np.add.reduce(magnitudes * magnitudes)))
        return self._total


def _unsqueeze(xp: Any, reduced: Array, axis: Axis) -> Array:
    """Restore the axes that a reduction removed, as ``keepdims=True`` would have."""
    if axis is None:
        return reduced
    for index in (axis,) if isinstance(axis, int) else axis:
        reduced = xp.expand_dims(reduced, axis=index)
    return reduced
