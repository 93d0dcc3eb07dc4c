"""The array namespace of the rules in JAX, with derivatives that stay finite at zeros.

Where a function has no finite derivative, such as a norm at 0, it is taken as 0. The guards are
rules of differentiation, so an update that is not differentiated pays nothing for them.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradgate._core.arrays import Array, ArrayBackend


@jax.custom_jvp
def _quotient(dividend: Array, divisor: Array) -> Array:
    return dividend / divisor


@_quotient.defjvp
def _quotient_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """JAX's own rule squares the divisor, which overflows or underflows long before the result."""
    quotient = _quotient(*primals)
    finite = jnp.isfinite(quotient)
    change = tangents[0] - jnp.where(finite, quotient, 0) * tangents[1]
    return quotient, jnp.where(finite, change / jnp.where(finite, primals[1], 1), 0)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _power(base: Array, exponent: float) -> Array:
    return jnp.sqrt(base) if exponent == 0.5 else base**exponent


@_power.defjvp
def _power_jvp(exponent: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    positive = primals[0] > 0
    slope = exponent * jnp.where(positive, primals[0], 1) ** (exponent - 1)
    return _power(primals[0], exponent), jnp.where(positive, slope * tangents[0], 0)


class _Namespace:
    """``jax.numpy``, with the guards. ``int64`` means int32 unless x64 is enabled."""

    def __getattr__(self, name: str) -> Any:
        return jax.dtypes.canonicalize_dtype(np.int64) if name == "int64" else getattr(jnp, name)

    def guarded_divide(self, dividend: Array, divisor: Array) -> Array:
        return _quotient(jnp.asarray(dividend, divisor.dtype), jnp.where(divisor == 0, 1, divisor))

    def guarded_power(self, base: Array, exponent: float) -> Array:
        return _power(base, exponent)

    def sqrt(self, values: Array) -> Array:
        return _power(values, 0.5)


XP = _Namespace()


def current_backend() -> ArrayBackend:
    return ArrayBackend(XP, jax.dtypes.canonicalize_dtype(np.float64))
