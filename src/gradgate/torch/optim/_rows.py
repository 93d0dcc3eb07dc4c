"""The interface between a formula and the back end that runs it.

A back end is a class with the methods of ``Steps``, made from a formula and ``Rows``.
``_plan.Planner`` chooses one for each parameter.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.norms import Norms

T = TypeVar("T")


class Rows(NamedTuple):
    """Columns with one entry for each parameter. The tensors of a row are on one device."""

    weights: Sequence[Tensor]
    grads: Sequence[Tensor]
    moments: Sequence[Sequence[Tensor]]
    """A column for each of ``formula.moments``."""
    compensations: Sequence[Tensor | None] | None
    """Kahan's: the true weights are the 16-bit ones plus these. None for those that have none."""
    counts: Sequence[Tensor] | None
    """If ``formula.counts``, the steps taken so far, each as a 0-d float32 tensor."""

    def take(self, indices: Sequence[int]) -> Rows:
        return self._each(lambda column: at(column, indices))

    def viewed(self, view: Callable[[Tensor], Tensor]) -> Rows:
        return self._each(lambda column: [None if t is None else view(t) for t in column])

    def real(self) -> Rows:
        """The two parts of a complex number are stepped as two real ones."""
        return self.viewed(lambda t: torch.view_as_real(t) if t.is_complex() else t)

    def shaped(self) -> list[Sequence[Any]]:
        """The columns whose tensors have their weights' shape, from the weights on."""
        columns = [self.weights, self.grads, *self.moments]
        return columns if self.compensations is None else [*columns, self.compensations]

    def _each(self, change: Callable[[Sequence[Any]], list[Any]]) -> Rows:
        compensations = change(self.compensations) if self.compensations else []
        return Rows(
            change(self.weights),
            change(self.grads),
            [change(column) for column in self.moments],
            compensations if any(tensor is not None for tensor in compensations) else None,
            change(self.counts) if self.counts else None,
        )


def at(items: Sequence[T], indices: Sequence[int]) -> list[T]:
    if isinstance(indices, range):
        return list(items[indices.start : indices.stop])
    return list(map(items.__getitem__, indices))


def alike(columns: Sequence[Sequence[Tensor]]) -> bool:
    """Whether in each row of dense tensors, the same place in memory means the same element."""
    weights, *others = columns
    shapes, strides = list(map(Tensor.size, weights)), list(map(Tensor.stride, weights))
    return all(
        list(map(Tensor.size, column)) == shapes
        and (
            list(map(Tensor.stride, column)) == strides
            or all(map(_same_order, weights, column))  # the stride of an axis of length 1 is free
        )
        for column in others
    )


def _same_order(first: Tensor, second: Tensor) -> bool:
    axes = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(length < 2 or one == other for length, one, other in axes)


class SkipFlag:
    """Whether a step is skipped, as a 0-d boolean array. The parts on one device share it."""

    def __init__(self, flag: Array) -> None:
        self.flag = flag

    @cached_property
    def found_inf(self) -> Tensor:
        """As the fused operators take it."""
        return self.flag.float()  # type: ignore[no-any-return]

    @cached_property
    def rise(self) -> Tensor:
        """What the step adds to the counts."""
        return torch.rsub(self.found_inf, 1)


class Steps(Protocol):
    """One formula over some rows. Making one writes nothing, and no method waits for a device.

    Arguments are arrays of ``backend``, with one entry for each row, or 0-d for all of them. The
    true gradient is ``factor × grad``, of either sign; ``grads`` are never written. Arithmetic is
    in float32 or the weights' dtype, whichever is wider.
    """

    backend: ArrayBackend
    takes_numpy: bool
    """Whether factors and rates that are in NumPy may stay there."""
    begun: bool
    """Whether a ``step`` that has failed may have written anything."""

    def measure(self, factors: Array) -> tuple[Norms, Norms]:
        """Each row's 2-norm of the weights, and of the direction that ``step`` would take."""

    def step(self, factors: Array, rates: Array, skip: SkipFlag | None) -> None:
        """``weights −= rate × direction``; the moments advance, and the counts rise by 1.

        Where ``skip`` is given and true, everything keeps its bits, although the
        gradients may hold NaN.
        """
