"""Small vectors as ``mx.np`` arrays on a context."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mxnet as mx
import numpy as np

from gradgate._core.arrays import Array, ArrayBackend


@contextmanager
def autograd_paused_with_np_shapes() -> Iterator[None]:
    """Stop autograd's recording, and allow 0-d and empty arrays, whatever the caller has set."""
    with mx.autograd.pause(), mx.util.np_shape(True):
        yield


class _Namespace:
    """``mx.np``, with what it lacks of the array API standard."""

    bool = np.bool_

    def __getattr__(self, name: str) -> Any:
        return getattr(mx.np, name)

    def concat(self, arrays: Sequence[Array]) -> Array:
        return mx.np.concatenate(list(arrays))

    def astype(self, x: Array, dtype: Any, *, copy: Any = True) -> Array:
        return x.astype(dtype, copy=copy)

    def full(self, shape: tuple[int, ...], value: float, *, dtype: Any, device: Any) -> Array:
        return mx.np.full(shape, value, dtype=dtype, ctx=device)


_XP = _Namespace()


class ContextBackend(ArrayBackend):
    """Keeps the small vectors as ``mx.np`` arrays on one MXNet context."""

    def array(self, values: Any, dtype: Any = None) -> Array:
        dtype = self.dtype if dtype is None else dtype
        if isinstance(values, mx.np.ndarray):
            return values.as_in_ctx(self.device).astype(dtype, copy=False)
        return mx.np.array(np.asarray(values, dtype), dtype=dtype, ctx=self.device)

    def fetch(self, arrays: Sequence[Array]) -> list[Any]:
        with autograd_paused_with_np_shapes():
            return [array.asnumpy() for array in arrays]


def backend_on(context: mx.Context) -> ContextBackend:
    return ContextBackend(_XP, np.float64, context)
