"""What the rules need from a framework: kernels over a list of gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.norms import Norms

Axes: TypeAlias = Sequence[int | None]
"""For each tensor, the axis along which its units lie: ``WHOLE`` for one unit, None for none."""

WHOLE = -1


def units_of(shape: Sequence[int], axis: int | None) -> int:
    """The number of units in a tensor that is not empty."""
    return 0 if axis is None else 1 if axis == WHOLE else int(shape[axis])


class Kernels(Protocol):
    """Passes over a list of tensors, in which an absent gradient counts as an empty tensor.

    Vectors are arrays of ``backend``, with one entry for each tensor. Where an argument is the same
    for all tensors it may be 0-d, and a bound may be a float. No method waits for a device.
    """

    @property
    def backend(self) -> ArrayBackend: ...

    def __len__(self) -> int: ...

    def measure(self, ord: float) -> Norms:
        """Each tensor's norm, which also says whether the tensor is finite."""

    def scale(self, factors: Array) -> None:
        """Multiply in place. A factor of 1 keeps the bits."""

    def exceeds(self, lower: Array, upper: Array) -> Array:
        """For each tensor, whether ``clamp`` has anything to do."""

    def clamp(self, lower: Array, upper: Array) -> None:
        """Clamp in place, the two parts of a complex number separately. NaN stays NaN."""

    def measure_units(self, axes: Axes) -> Norms:
        """The 2-norms of all units, tensor after tensor. An empty tensor has no units."""

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        """Multiply each unit in place. Returns whether any factor was not 1."""


@dataclass
class Weights:
    """The parameters beside their gradients, absent where the gradient is."""

    kernels: Kernels
    ndims: Sequence[int]
    output_axes: Sequence[int]
    """For each, the axis along which the framework lays out a layer's outputs."""


@dataclass
class Gradients:
    """One gradient for each parameter, as a framework's module hands them over."""

    kernels: Kernels
    present: Sequence[bool] | Array
    weights: Callable[[], Weights]
    """Called only for rules that need it, and before any write, so it may raise."""
