"""Clipping for gradients held in NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gradgate._clipper import BaseClipper
from gradgate._core.arrays import NUMPY
from gradgate._core.interface import Gradients, Kernels, WeightKernels
from gradgate._core.names import Names, as_list, named
from gradgate._core.report import Report
from gradgate._kernels import overlap
from gradgate._kernels.choice import choice
from gradgate._kernels.mixed import KernelPart, MixedKernels
from gradgate._kernels.native import NativeKernels
from gradgate._kernels.portable import PortableKernels

__all__ = ["Clipper"]

_Array: TypeAlias = NDArray[Any]
_Arrays: TypeAlias = _Array | Iterable[Any] | Mapping[Any, Any]


class Clipper(BaseClipper):
    """Applies rules to gradients that are NumPy arrays.

    Args:
        clip: A limit for the joint norm, a rule, a list of these, any of them as text, or None to
            only measure and check.
        on_nonfinite: Whether NaN or inf is an error, or only a skip in the report. Either way all
            gradients are left as found.

    Raises:
        ValueError: If ``clip`` is 0, negative, or text that cannot be read.

    Examples:
        >>> import numpy as np
        >>> from gradgate.numpy import Clipper
        >>> gradients = {"weight": np.array([3.0, 4.0]), "bias": None}
        >>> Clipper(1.0)(gradients)
        Report(step=0, norm=5, norm_after=1, clipped=True, skipped=False)
        >>> gradients["weight"]
        array([0.6, 0.8])
    """

    def __call__(self, gradients: _Arrays, *, params: _Arrays | None = None) -> Report:
        """Clip the arrays, in place.

        Args:
            gradients: One array, a sequence of them or a dict. None is an absent gradient.
            params: The weights, under the same keys or in the same order. ``AGC`` needs them.

        Returns:
            The report. Step the optimizer only if it is not ``skipped``.

        Raises:
            NonFiniteGradientError: If a gradient holds NaN or inf, under ``on_nonfinite="raise"``.
            ValueError: If a rule's pattern matches no name. Also if an array is read-only.
            TypeError: If an array is masked, or not of floats or complex numbers.

        Examples:
            >>> Clipper(10.0)([np.array([3.0]), np.array([4.0])]).norm
            5.0
        """
        keyed = _keyed(gradients)
        names, arrays = named(keyed, _is_array)
        for name, array in zip(names.first, arrays, strict=True):
            _check(name, array)
        kernels = _kernels(arrays)
        if not (isinstance(kernels, NativeKernels) and kernels.table.disjoint()):
            arrays = _drop_duplicate_views(names, arrays)
            kernels = _kernels(arrays)

        def weights() -> WeightKernels:
            keys = {id(array): key for key, array in reversed(keyed)}
            weight_arrays = [
                None if a is None else _weight(keys[id(a)], a, params_by_key) for a in arrays
            ]
            ndims = [0 if array is None else array.ndim for array in weight_arrays]
            return WeightKernels(_kernels(weight_arrays), ndims, [0] * len(weight_arrays))

        params_by_key = None if params is None else dict(_keyed(params))
        present = [array is not None for array in arrays]
        return self._clip(names, Gradients(kernels, present, weights))


def _is_array(item: Any) -> bool:
    return item is None or isinstance(item, np.ndarray)


def _keyed(source: _Arrays) -> list[Any]:
    """(key, array) pairs."""
    if isinstance(source, Mapping):
        return list(source.items())
    items = as_list(source, lambda item: isinstance(item, np.ndarray))
    return [item if isinstance(item, tuple) else (i, item) for i, item in enumerate(items)]


def _check(name: str, array: _Array | None) -> None:
    if array is None:
        return
    if array.dtype.kind not in "fc" and array.dtype.name != "bfloat16":
        raise TypeError(
            f"Gradient {name!r} has dtype {array.dtype}, which cannot be scaled in place. "
            "Convert it with .astype(numpy.float32)."
        )
    if not array.flags.writeable:
        raise ValueError(
            f"Gradient {name!r} is read-only, and clipping is in place. Pass a .copy()."
        )
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"Gradient {name!r} is a masked array. Pass its .filled(0).")


def _weight(key: Any, gradient: _Array, params: Mapping[Any, Any] | None) -> _Array:
    if params is None:
        raise ValueError("AGC needs the weights. Call clipper(gradients, params=weights).")
    weight = params.get(key)
    if not isinstance(weight, np.ndarray) or weight.shape != gradient.shape:
        raise ValueError(
            f"params needs an array of shape {gradient.shape} for gradient {key!r}. Give it the "
            "keys, or the order, of the gradients."
        )
    return weight


def _drop_duplicate_views(names: Names, arrays: Sequence[_Array | None]) -> list[_Array | None]:
    """The arrays, with None for each that views the same elements as an earlier one."""
    views = [
        overlap.View(a.ctypes.data, a.shape, a.strides, a.itemsize, a.dtype)
        if a is not None and a.size
        else None
        for a in arrays
    ]
    remedy = "Pass a .copy(), or the array that they are views of."
    repeats = overlap.repeats(views, names.first, remedy)
    return [None if index in repeats else array for index, array in enumerate(arrays)]


def _kernels(arrays: Sequence[_Array | None]) -> Kernels:
    parts = []
    rest: Iterable[int] = range(len(arrays))
    if choice().native:
        native = NativeKernels(arrays, (np.ndarray, np.memmap))
        if not native.table.rejected:
            return native
        parts.append(KernelPart(tuple(range(len(arrays))), native))
        rest = native.table.rejected
    others = {
        i: np.atleast_1d(np.asarray(a)) for i in rest if (a := arrays[i]) is not None and a.size
    }
    if others:
        parts.append(KernelPart(tuple(others), PortableKernels(list(others.values()), NUMPY)))
    return MixedKernels(len(arrays), parts, NUMPY)
