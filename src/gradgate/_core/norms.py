"""Norms that neither overflow nor underflow, and the arithmetic on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from gradgate._core.arrays import Array

Axis: TypeAlias = int | tuple[int, ...] | None


class Norms:
    """An array of norms, each held as ``scale × ratio`` so that it need not fit a float.

    ``scale`` is of the order of the greatest element. It is NaN or inf exactly where an element is,
    and ``ratio`` is then 1.
    """

    # Not a named tuple, whose properties PyTorch 2.10 cannot compile.
    def __init__(self, xp: Any, scale: Array, ratio: Array) -> None:
        self.xp, self.scale, self.ratio = xp, scale, ratio

    @classmethod
    def of(cls, xp: Any, sizes: Array, ord: float, axis: Axis = None) -> Norms:
        """The norm of ``sizes``, which are magnitudes, along ``axis``."""
        return cls(xp, sizes, None).joint(ord, axis)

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
        """Whether the elements were finite. ``value`` may still be too great for a float."""
        return self.xp.isfinite(self.scale)

    def times(self, factors: Array) -> Norms:
        return Norms(self.xp, self.scale * factors, self.ratio)

    def factor_to(self, limit: Array, eps: float = 0.0) -> Array:
        """``limit / (norm + eps)`` where that is below 1, else exactly 1. A NaN norm gives NaN."""
        scale = self.scale + eps / self.ratio if eps else self.scale
        # Without the abs, XLA would turn a / b / c into a / (b × c), where the product overflows.
        factor = self.xp.abs(limit / scale) / self.ratio
        return self.xp.where(scale * self.ratio <= limit, 1.0, factor)

    def joint(self, ord: float, axis: Axis = None) -> Norms:
        """The norm of these norms along ``axis``, which is that of all their elements together."""
        xp = self.xp
        if 0 in self.scale.shape:
            nothing = xp.sum(self.scale, axis=axis)
            return Norms(xp, nothing, nothing + 1)
        scale = xp.max(self.scale, axis=axis)
        sizes = self.scale / _spread(xp, scale, axis)
        if self.ratio is not None:
            sizes = sizes * self.ratio
        if ord == 2:
            ratio = xp.sqrt(xp.sum(sizes**2, axis=axis))  # MegEngine's tracer unscales x * x
        elif ord == 1:
            ratio = xp.sum(sizes, axis=axis)
        else:
            ratio = xp.max(sizes, axis=axis)
            if ord != math.inf:
                powers = (sizes / _spread(xp, ratio, axis)) ** ord
                ratio = ratio * xp.sum(powers, axis=axis) ** (1 / ord)
        return Norms(xp, scale, xp.where((scale > 0) & (scale < math.inf), ratio, 1.0))


def _spread(xp: Any, reduced: Array, axis: Axis) -> Array:
    """Put back, with length 1, the axes that a reduction took away."""
    if axis is None:
        return reduced
    for index in (axis,) if isinstance(axis, int) else axis:
        reduced = xp.expand_dims(reduced, axis=index)
    return reduced
