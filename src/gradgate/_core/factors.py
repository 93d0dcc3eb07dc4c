"""Applying a scaling factor that is too small for float32."""

from __future__ import annotations

from typing import Any

from gradgate._core.arrays import Array

# Below this a float32 is subnormal: it loses digits, and some devices flush it to 0.
FLOAT32_MIN_NORMAL = 2.0**-126


def split_for_float32(xp: Any, factors: Array) -> tuple[Array, Array]:
    """Split each factor into two that fit float32, to be multiplied in one after the other.

    Clipping a norm of 1e30 to 1e-30 takes a factor of 1e-60. The gradient and the result both fit
    float32, but the factor would round to 0. Such a factor becomes ``(2**-126, factor * 2**126)``,
    which are both normal numbers for factors down to ``2**-252``. The first is a power of two, so
    the split adds no rounding error to a result that is a normal number.

    Every other factor, including 0 and NaN, becomes ``(factor, 1)``.

    This helps only if ``factors`` were computed in float64. JAX computes them in float32, and has a
    different guard in ``jax/_rules.py``.
    """
    too_small = (factors > 0) & (factors < FLOAT32_MIN_NORMAL)
    first = xp.where(too_small, FLOAT32_MIN_NORMAL, factors)
    second = xp.where(too_small, factors / FLOAT32_MIN_NORMAL, 1.0)
    return first, second
