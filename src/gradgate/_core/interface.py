"""What the rules need from a framework: kernels over a list of gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.norms import Norms

Axes: TypeAlias = Sequence[int | None]
"""For each tensor, the axis that indexes its units.

A unit is a slice that ``AGC`` clips separately, such as one output row of a weight matrix.
``WHOLE`` makes the whole tensor one unit, and None leaves the tensor out.
"""

WHOLE = -1


def units_of(shape: Sequence[int], axis: int | None) -> int:
    """The number of units in a tensor that is not empty."""
    return 0 if axis is None else 1 if axis == WHOLE else int(shape[axis])


class Kernels(Protocol):
    """Operations on a list of tensors. A missing gradient counts as an empty tensor.

    Vector arguments and results are arrays of ``backend``, with one entry per tensor. An argument
    that is the same for all tensors may be 0-d, and a bound may be a float. No method synchronizes
    with a device.
    """

    @property
    def backend(self) -> ArrayBackend: ...

    def __len__(self) -> int: ...

    def measure(self, ord: float) -> Norms:
        """Each tensor's norm, which also says whether the tensor is finite."""

    def scale(self, factors: Array) -> None:
        """Multiply in place. A factor of 1 leaves the tensor bitwise unchanged."""

    def exceeds(self, lower: Array, upper: Array) -> Array:
        """For each tensor, whether any element is outside the bounds."""

    def clamp(self, lower: Array, upper: Array) -> None:
        """Clamp in place, the two parts of a complex number separately. NaN stays NaN."""

    def measure_units(self, axes: Axes) -> Norms:
        """The 2-norms of all units, tensor after tensor. An empty tensor has no units."""

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        """Multiply each unit in place. Returns whether any factor was not 1."""


@dataclass
class WeightKernels:
    """The parameters, in the order of their gradients. One with no gradient counts as empty."""

    kernels: Kernels
    ndims: Sequence[int]
    output_axes: Sequence[int]
    """For each parameter, the axis that indexes a layer's outputs in this framework."""


@dataclass
class Gradients:
    """One gradient per parameter, in the form that every framework passes to the rules."""

    kernels: Kernels
    present: Sequence[bool] | Array
    weights: Callable[[], WeightKernels]
    """Called only if a rule needs the weights. That is before any write, so it is safe to raise."""
