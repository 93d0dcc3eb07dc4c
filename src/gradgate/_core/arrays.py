"""The array library and device that hold the small vectors: norms, factors and rule state."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from array_api_compat import numpy as numpy_namespace

Array: TypeAlias = Any
"""An array of any library that follows the array API standard."""


def divide(xp: Any, dividend: Array, divisor: Array) -> Array:
    """A quotient that the caller discards wherever the divisor is 0.

    What ``where`` discards still counts in a derivative, as 0 × inf. So a namespace that gets
    differentiated has a ``guarded_divide`` and a ``guarded_power``, and guards its ``sqrt``.
    """
    guarded = getattr(xp, "guarded_divide", None)
    return dividend / divisor if guarded is None else guarded(dividend, divisor)


def power(xp: Any, base: Array, exponent: float) -> Array:
    """``base ** exponent``, for a base that may be 0. See ``divide``."""
    guarded = getattr(xp, "guarded_power", None)
    return base**exponent if guarded is None else guarded(base, exponent)


@dataclass(frozen=True)
class ArrayBackend:
    """An array API namespace, a device, and the widest float dtype that the device supports.

    This class works for NumPy. A framework that keeps the vectors on its own device subclasses it.
    """

    xp: Any
    dtype: Any
    device: Any = None

    def array(self, values: Any, dtype: Any = None) -> Array:
        """Convert Python numbers, or an array of any backend, to an array of this one."""
        return self.xp.asarray(values, dtype=self.dtype if dtype is None else dtype)

    def constant(self, values: tuple[Any, ...], dtype: Any = None) -> Array:
        """Like ``array``, for read-only values that recur, so that a device may cache them."""
        return self.array(values, dtype)

    def full(self, shape: tuple[int, ...], value: float, dtype: Any = None) -> Array:
        dtype = self.dtype if dtype is None else dtype
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def fetch(self, arrays: Sequence[Array]) -> list[Any]:
        """Copy 0-d and 1-d arrays to NumPy, synchronizing with the device only once."""
        return [np.asarray(array) for array in arrays]

    def ones_where(self, flag: Array, values: Array) -> Array:
        """``values``, or ones in their place if the 0-d ``flag`` is true."""
        return self.xp.where(flag, 1.0, values)

    def send(self, values: Array, to: ArrayBackend) -> Array:
        """An array of this backend as one of another."""
        return to.array(values)

    def can_defer(self) -> bool:
        """Whether arithmetic that only a report needs should be left until the report is read."""
        return self is NUMPY

    def can_read(self) -> bool:
        """Whether Python can look at a value with no wait."""
        return self is NUMPY

    def quiet(self) -> AbstractContextManager[Any]:
        """Silence floating-point warnings, since ``where`` also computes the side it discards."""
        return np.errstate(all="ignore")


def _where(condition: Array, first: Array, second: Array) -> Array:
    if type(condition) is np.bool_ and isinstance(first, float) and isinstance(second, float):
        return np.float64(first if condition else second)
    return np.where(condition, first, second)


def _any(array: Array, **options: Any) -> Array:
    if options:
        return np.any(array, **options)
    return array if type(array) is np.bool_ else np.logical_or.reduce(array, None)


def _abs(array: Array) -> Array:
    return abs(array) if type(array) is np.float64 else np.abs(array)


def _full(shape: Any, value: Any, dtype: Any = None, device: Any = None) -> Array:
    return (
        np.full(shape, value, dtype)
        if shape != () or dtype is None
        else np.dtype(dtype).type(value)
    )


def _numpy_for_small_arrays() -> ModuleType:
    """The array API's NumPy. On a few numbers most of a call's time is spent in Python wrappers, so
    the functions that every decision calls do without them."""
    namespace = ModuleType(numpy_namespace.__name__)
    vars(namespace).update(vars(numpy_namespace), where=_where, any=_any, abs=_abs, full=_full)
    vars(namespace).update(guarded_divide=None, guarded_power=None)  # a failed getattr is slow
    return namespace


NUMPY = ArrayBackend(_numpy_for_small_arrays(), np.float64)
