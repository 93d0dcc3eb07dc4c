"""As much of the array API standard as the rules and kernels use, in MegEngine's operators."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any

import megengine.functional as F
import numpy as np
from megengine import Tensor

bool = np.bool_
int64 = np.int32  # MegEngine has nothing wider

abs, floor, sqrt = F.abs, F.floor, F.sqrt
expand_dims, reshape = F.expand_dims, F.reshape
max, min, sum = F.max, F.min, F.sum


def asarray(values: Any, *, dtype: Any, device: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.to(device).astype(dtype)
    with np.errstate(over="ignore"):
        return Tensor(np.asarray(values, dtype), dtype=dtype, device=device)


def full(shape: tuple[int, ...], value: float, *, dtype: Any, device: str) -> Tensor:
    return asarray(np.full(shape, value), dtype=dtype, device=device)


def astype(x: Tensor, dtype: Any, *, copy: builtins.bool = True) -> Tensor:
    return x.astype(dtype)


def concat(arrays: Sequence[Tensor]) -> Tensor:
    return F.concat(list(arrays))


def stack(arrays: Sequence[Tensor]) -> Tensor:
    """Stack along a new first axis. ``F.stack`` would turn scalars into a matrix, not a vector."""
    return concat([array.reshape((1, *array.shape)) for array in arrays])


def take(x: Tensor, indices: Tensor) -> Tensor:
    return x[indices]


def any(x: Tensor) -> Tensor:
    return (F.sum(x.astype(np.float32)) > 0).reshape(())


def isfinite(x: Tensor) -> Tensor:
    return F.abs(x) < math.inf


def where(condition: Tensor, x: Tensor | float, y: Tensor | float) -> Tensor:
    x, y = (asarray(side, dtype=np.float32, device=condition.device) for side in (x, y))
    # MegEngine gives a comparison of scalars the shape (1,), which must not spread to the result.
    return F.where(condition.reshape(()) if condition.shape == (1,) else condition, x, y)
