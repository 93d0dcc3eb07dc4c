"""The kernels as custom operators, for ``torch.compile``. Imported only while it traces.

The compiler traces the rules, and sees each pass over the gradients as one opaque call. That call
picks the kernels as any other does, so compiled code has the values and the speed of eager code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from gradgate._core.arrays import Array
from gradgate._core.interface import WHOLE, Axes, units_of
from gradgate._core.norms import Norms
from gradgate._kernels.mixed import PartKernels
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._kernels.eager import eager_kernels
from gradgate.torch._kernels.memory import sharing_memory


class TracedKernels:
    """Tensors on one device, none of them empty."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = list(tensors)
        self.backend = backend_on(tensors[0].device)

    def __len__(self) -> int:
        return len(self._tensors)

    def measure(self, ord: float) -> Norms:
        return Norms(self.backend.xp, *_measure(self._tensors, float(ord)))

    def scale(self, factors: Array) -> None:
        _scale(self._tensors, factors)

    def exceeds(self, lower: Array, upper: Array) -> Array:
        return _exceeds(self._tensors, self.backend.array(lower), self.backend.array(upper))

    def clamp(self, lower: Array, upper: Array) -> None:
        if isinstance(lower, float):
            _clamp_alike(self._tensors, lower, upper)
        else:
            _clamp(self._tensors, lower, upper)

    def count_units(self, axes: Axes) -> int:
        return _count_units(self._tensors, _encoded(axes))

    def measure_units(self, axes: Axes) -> Norms:
        return Norms(self.backend.xp, *_measure_units(self._tensors, _encoded(axes)))

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        _scale_units(self._tensors, _encoded(axes), factors)
        return self.backend.xp.any(factors != 1)


_NO_UNITS = WHOLE - 1  # An operator's list of integers cannot hold None.


def _encoded(axes: Axes) -> list[int]:
    return [_NO_UNITS if axis is None else axis for axis in axes]


def _decoded(axes: list[int]) -> Axes:
    return [None if axis == _NO_UNITS else axis for axis in axes]


def _count_units(tensors: list[torch.Tensor], axes: list[int]) -> int:
    pairs = zip(tensors, axes, strict=True)
    return sum(units_of(t.shape, axis) for t, axis in pairs if axis != _NO_UNITS)


def _operator(name: str, writes: bool = False) -> Any:
    # The kernels cache tables on the device, which the compiler's own CUDA graphs would take for
    # leaks from their memory pool.
    tag = getattr(torch.Tag, "cudagraph_unsafe", None)  # from PyTorch 2.8
    options: dict[str, Any] = {} if tag is None else {"tags": [tag]}
    return torch.library.custom_op(
        f"gradgate::{name}", mutates_args=["tensors"] if writes else [], **options
    )


def _vector(tensors: list[torch.Tensor], length: int, dtype: Any = None) -> torch.Tensor:
    return tensors[0].new_empty(length, dtype=dtype or backend_on(tensors[0].device).dtype)


def _results(tensors: list[torch.Tensor], norms: Norms) -> tuple[torch.Tensor, torch.Tensor]:
    backend = backend_on(tensors[0].device)
    return backend.array(norms.scale), backend.array(norms.ratio)


@contextmanager
def _writing(tensors: list[torch.Tensor]) -> Iterator[PartKernels]:
    """Kernels that change no element twice. A trace has no addresses, so it cannot check that."""
    kernels = eager_kernels(tensors)
    copies = {index: tensors[index].clone() for index in sharing_memory(tensors, kernels)}
    if copies:
        kernels = eager_kernels([copies.get(*pair) for pair in enumerate(tensors)])
    with kernels.backend.quiet():
        yield kernels
    for index, copy in copies.items():
        tensors[index].copy_(copy)


@_operator("measure")
def _measure(tensors: list[torch.Tensor], ord: float) -> tuple[torch.Tensor, torch.Tensor]:
    kernels = eager_kernels(tensors)
    with kernels.backend.quiet():
        return _results(tensors, kernels.measure(ord))


@_operator("measure_units")
def _measure_units(
    tensors: list[torch.Tensor], axes: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    kernels = eager_kernels(tensors)
    with kernels.backend.quiet():
        return _results(tensors, kernels.measure_units(_decoded(axes)))


@_operator("exceeds")
def _exceeds(tensors: list[torch.Tensor], lower: torch.Tensor, upper: torch.Tensor) -> torch.Tensor:
    kernels = eager_kernels(tensors)
    with kernels.backend.quiet():
        found = kernels.exceeds(kernels.backend.array(lower), kernels.backend.array(upper))
    return torch.as_tensor(found)


@_operator("scale", writes=True)
def _scale(tensors: list[torch.Tensor], factors: torch.Tensor) -> None:
    with _writing(tensors) as kernels:
        kernels.scale(kernels.backend.array(factors))


@_operator("scale_units", writes=True)
def _scale_units(tensors: list[torch.Tensor], axes: list[int], factors: torch.Tensor) -> None:
    with _writing(tensors) as kernels:
        kernels.scale_units(_decoded(axes), kernels.backend.array(factors))


@_operator("clamp", writes=True)
def _clamp(tensors: list[torch.Tensor], lower: torch.Tensor, upper: torch.Tensor) -> None:
    with _writing(tensors) as kernels:
        kernels.clamp(kernels.backend.array(lower), kernels.backend.array(upper))


@_operator("clamp_alike", writes=True)
def _clamp_alike(tensors: list[torch.Tensor], lower: float, upper: float) -> None:
    with _writing(tensors) as kernels:
        kernels.clamp(lower, upper)


@_measure.register_fake
def _(tensors: list[torch.Tensor], ord: float) -> tuple[torch.Tensor, torch.Tensor]:
    return _vector(tensors, len(tensors)), _vector(tensors, len(tensors))


@_measure_units.register_fake
def _(tensors: list[torch.Tensor], axes: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    count = _count_units(tensors, axes)
    return _vector(tensors, count), _vector(tensors, count)


@_exceeds.register_fake
def _(tensors: list[torch.Tensor], lower: torch.Tensor, upper: torch.Tensor) -> torch.Tensor:
    return _vector(tensors, len(tensors), torch.bool)
