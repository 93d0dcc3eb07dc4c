"""The subset of the array API that the rules use, in Paddle's dynamic or static operators.

Paddle's own arithmetic cannot be used as it is: in a graph, and in ``where`` and ``pow``, it rounds
a Python number to float32 whatever the tensor's dtype. Here each number first becomes a tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import paddle

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.norms import Axis

# Kinds of device that are known to compute in float64. The others get float32 throughout.
HAS_FLOAT64 = {"cpu", "gpu"}
# A float32 sum is taken as a tree with this many terms per node, so that its rounding error grows
# with the logarithm of the length.
_FAN_IN = 32


def _binary(operator: Callable[[Any, Any], Any], swap: bool = False) -> Callable[..., Operand]:
    def method(self: Operand, other: Any) -> Operand:
        operands = self.tensor, _tensor(other, self.dtype)
        return Operand(operator(*(operands[::-1] if swap else operands)))

    return method


def _unary(operator: Callable[[Any], Any]) -> Callable[[Operand], Operand]:
    return lambda x: Operand(operator(x.tensor))


@cache
def _name(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2].lower()


def _tensor(value: Any, dtype: Any) -> Any:
    return value.tensor if isinstance(value, Operand) else paddle.full([], float(value), dtype)


class Operand:
    """Wraps a ``paddle.Tensor``, or a value in a graph, to give it the array API's operators."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return len(self.tensor.shape)

    @property
    def dtype(self) -> str:
        return _name(self.tensor.dtype)

    def __getitem__(self, index: Any) -> Operand:
        return Operand(self.tensor[index])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.tensor.numpy(), dtype)

    __add__, __radd__ = _binary(paddle.add), _binary(paddle.add, swap=True)
    __sub__, __rsub__ = _binary(paddle.subtract), _binary(paddle.subtract, swap=True)
    __mul__, __rmul__ = _binary(paddle.multiply), _binary(paddle.multiply, swap=True)
    __truediv__, __rtruediv__ = _binary(paddle.divide), _binary(paddle.divide, swap=True)
    __pow__ = _binary(paddle.pow)
    __lt__, __le__ = _binary(paddle.less_than), _binary(paddle.less_equal)
    __gt__, __ge__ = _binary(paddle.greater_than), _binary(paddle.greater_equal)
    __eq__, __ne__ = _binary(paddle.equal), _binary(paddle.not_equal)  # type: ignore[assignment]
    __and__, __or__ = _binary(paddle.logical_and), _binary(paddle.logical_or)
    __invert__, __neg__ = _unary(paddle.logical_not), _unary(paddle.neg)


class Namespace:
    """The functions of the array API standard, over ``Operand``. Dtypes are given by name."""

    bool, int64 = "bool", "int64"
    abs, sqrt, floor, isfinite, real, imag = (
        staticmethod(_unary(getattr(paddle, name)))
        for name in ("abs", "sqrt", "floor", "isfinite", "real", "imag")
    )

    def __init__(self, default: str) -> None:
        self._default = default

    def full(self, shape: tuple[int, ...], value: float, dtype: str, device: None) -> Operand:
        return Operand(paddle.full(list(shape), value, dtype))

    def astype(self, x: Operand, dtype: str, copy: Any = False) -> Operand:
        return x if x.dtype == dtype else Operand(paddle.cast(x.tensor, dtype))

    def where(self, condition: Operand, x: Any, y: Any) -> Operand:
        dtype = next((side.dtype for side in (x, y) if isinstance(side, Operand)), self._default)
        tensors = [condition.tensor, _tensor(x, dtype), _tensor(y, dtype)]
        shape = np.broadcast_shapes(*(tuple(tensor.shape) for tensor in tensors))
        broadcast = [t if tuple(t.shape) == shape else paddle.expand(t, shape) for t in tensors]
        return Operand(paddle.where(*broadcast))

    def sum(self, x: Operand, axis: Axis = None) -> Operand:
        if x.dtype != "float32" or 0 in x.shape or not x.ndim:
            return Operand(paddle.sum(x.tensor, axis))
        # Paddle adds along an axis one element after another, which costs float32 its last digits.
        summed = range(x.ndim) if axis is None else (axis,) if isinstance(axis, int) else axis
        kept = [other for other in range(x.ndim) if other not in summed]
        shape = [x.shape[other] for other in kept]
        rows = paddle.reshape(paddle.transpose(x.tensor, [*kept, *summed]), [math.prod(shape), -1])
        while rows.shape[1] > _FAN_IN:
            count, length = rows.shape
            if missing := -length % _FAN_IN:
                rows = paddle.concat([rows, paddle.zeros([count, missing], "float32")], 1)
            rows = paddle.sum(paddle.reshape(rows, [count, -1, _FAN_IN]), 2)
        return Operand(paddle.reshape(paddle.sum(rows, 1), shape))

    def any(self, x: Operand, axis: Axis = None) -> Operand:
        return Operand(paddle.any(x.tensor, axis))

    def min(self, x: Operand, axis: Axis = None) -> Operand:
        return Operand(paddle.min(x.tensor, axis))

    def max(self, x: Operand, axis: Axis = None) -> Operand:
        # Detecting NaN gradients relies on max propagating NaN, so do not leave that to the device.
        return self.where(self.any(x != x, axis), math.nan, Operand(paddle.max(x.tensor, axis)))

    def stack(self, parts: Sequence[Operand]) -> Operand:
        return Operand(paddle.stack([part.tensor for part in parts]))

    def concat(self, parts: Sequence[Operand]) -> Operand:
        nonempty = [part.tensor for part in parts if 0 not in part.shape]
        return Operand(paddle.concat(nonempty)) if nonempty else parts[0]

    def take(self, x: Operand, indices: Operand) -> Operand:
        return Operand(paddle.gather(x.tensor, indices.tensor)) if indices.shape[0] else x[:0]

    def reshape(self, x: Operand, shape: tuple[int, ...]) -> Operand:
        return Operand(paddle.reshape(x.tensor, list(shape)))

    def expand_dims(self, x: Operand, axis: int) -> Operand:
        return Operand(paddle.unsqueeze(x.tensor, axis))

    def moveaxis(self, x: Operand, source: int, target: int) -> Operand:
        return x if source == target else Operand(paddle.moveaxis(x.tensor, source, target))


class PaddleBackend(ArrayBackend):
    """Small vectors on Paddle's current device, or in the graph that is being built."""

    def array(self, values: Any, dtype: Any = None) -> Array:
        dtype = dtype or self.dtype
        if not isinstance(values, Operand):
            numpy_values = np.asarray(values, dtype)
            if not numpy_values.size:
                return self.full(numpy_values.shape, 0, dtype)
            # In a graph, to_tensor would round the values to float32.
            make = paddle.to_tensor if paddle.in_dynamic_mode() else paddle.assign
            values = Operand(make(numpy_values))
        return self.xp.astype(values, dtype)

    def join(self, arrays: Sequence[Array]) -> Array:
        """Flatten and concatenate the arrays into one vector of floats."""
        return self.xp.concat([self.xp.reshape(self.array(a), (-1,)) for a in arrays if _size(a)])

    def fetch(self, arrays: Sequence[Array]) -> list[Any]:
        nonempty = any(map(_size, arrays))
        flat = np.asarray(self.join(arrays)) if nonempty else np.zeros(0)
        return split(np, flat, [array.shape for array in arrays])

    def quiet(self) -> AbstractContextManager[Any]:
        return paddle.no_grad() if paddle.in_dynamic_mode() else nullcontext()


def _size(array: Array) -> int:
    return int(math.prod(array.shape))


def split(xp: Any, flat: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Undo ``PaddleBackend.join``."""
    arrays, start = [], 0
    for shape in shapes:
        arrays.append(xp.reshape(flat[start : start + math.prod(shape)], shape))
        start += math.prod(shape)
    return arrays


_BACKENDS = {dtype: PaddleBackend(Namespace(dtype), dtype) for dtype in ("float32", "float64")}


def current_backend() -> PaddleBackend:
    kind = paddle.get_device().partition(":")[0]
    return _BACKENDS["float64" if kind in HAS_FLOAT64 else "float32"]
