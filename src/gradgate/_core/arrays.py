"""Where the small vectors live: norms, factors, masks and the rules' state."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from array_api_compat import numpy as numpy_namespace

Array: TypeAlias = Any
"""An array of some namespace of the array API standard."""


@dataclass(frozen=True)
class ArrayBackend:
    """An array namespace, a device, and the widest float that the device has.

    This class serves NumPy. A framework that keeps the vectors on its own device overrides it.
    """

    xp: Any
    dtype: Any
    device: Any = None

    def array(self, values: Any, dtype: Any = None) -> Array:
        """Python numbers, or an array from any backend, as an array here."""
        return self.xp.asarray(values, dtype=self.dtype if dtype is None else dtype)

    def constant(self, values: tuple[Any, ...], dtype: Any = None) -> Array:
        """As ``array``, for values that recur and are never written to: a device may keep them."""
        return self.array(values, dtype)

    def full(self, shape: tuple[int, ...], value: float, dtype: Any = None) -> Array:
        dtype = self.dtype if dtype is None else dtype
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def fetch(self, arrays: Sequence[Array]) -> list[Any]:
        """The values of arrays of at most one axis, as NumPy arrays, in one wait for the device."""
        return [np.asarray(array) for array in arrays]

    def quiet(self) -> AbstractContextManager[Any]:
        """Silence floating-point warnings: with no branches, both sides of a choice are run."""
        return np.errstate(all="ignore")


NUMPY = ArrayBackend(numpy_namespace, np.float64)
