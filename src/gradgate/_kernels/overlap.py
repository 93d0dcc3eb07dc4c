"""Finding tensors that share memory. Addresses are never read, so any device is supported."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gradgate._core.arrays import Array


class View(NamedTuple):
    """The memory of a tensor that is not empty. Strides are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    dtype: Any
    device: Any = None

    def span(self) -> tuple[int, int]:
        """The lowest address of the view, and the one just past its highest."""
        extents = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        start = self.address + sum(extent for extent in extents if extent < 0)
        return start, start + sum(map(abs, extents)) + self.itemsize

    def same_elements(self, other: View) -> bool:
        """Whether both cover the same numbers, in whatever order and shape."""
        return (self.span(), self._axes(), self[3:]) == (other.span(), other._axes(), other[3:])

    def overlaps(self, other: View) -> bool:
        return self.device == other.device and np.shares_memory(
            self._address_only_array(), other._address_only_array()
        )

    def overlaps_itself(self) -> bool:
        covered = self.itemsize
        for stride, length in self._axes():
            if stride < covered:
                return self._has_repeated_element()
            covered += (length - 1) * stride
        return False

    def _axes(self) -> list[tuple[int, int]]:
        """(stride, length) of each axis by increasing stride, with contiguous axes merged."""
        axes: list[tuple[int, int]] = []
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if axes and stride == axes[-1][0] * axes[-1][1]:
                axes[-1] = (axes[-1][0], axes[-1][1] * length)
            elif length > 1:
                axes.append((stride, length))
        return axes

    def _has_repeated_element(self) -> bool:
        """Whether two indices have the same address.

        Two such indices have a first axis on which they differ, so each axis is tried as that one.
        """
        array = self._address_only_array()
        for _ in self.shape:
            if np.shares_memory(array[:1], array[1:]):
                return True
            array = array[0, ...]
        return False

    def _address_only_array(self) -> Array:
        """An array at this address, for NumPy's overlap solver. It must never be read."""
        interface = {
            "version": 3,
            "data": (self.address, True),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def disjoint(starts: Array, ends: Array) -> bool:
    """Whether no two address ranges intersect. This is a fast check for the usual case."""
    return bool((np.sort(starts)[1:] >= np.sort(ends)[:-1]).all())


def collisions(views: Sequence[View | None]) -> Iterator[tuple[int, int]]:
    """(i, j) for each view j that shares memory with itself (i = j) or with an earlier view i.

    A view is reported as j at most once, and is left out of the comparisons after that.
    """
    spans = sorted((view.span(), index) for index, view in enumerate(views) if view)
    clusters: list[list[tuple[int, View]]] = []
    cluster_end = -1
    for (start, end), index in spans:
        if start >= cluster_end:
            clusters.append([])
        clusters[-1].append((index, views[index]))  # type: ignore[arg-type]
        cluster_end = max(cluster_end, end)
    for cluster in clusters:
        kept: list[tuple[int, View]] = []
        for index, view in sorted(cluster, key=lambda member: member[0]):
            earlier = next((i for i, other in kept if view.overlaps(other)), None)
            if earlier is not None:
                yield earlier, index
            elif view.overlaps_itself():
                yield index, index
            else:
                kept.append((index, view))


def repeats(views: Sequence[View | None], names: Sequence[str], remedy: str) -> set[int]:
    """The indices of views with the same elements as an earlier one. Other overlaps raise."""
    found = set()
    for i, j in collisions(views):
        first, second = views[i], views[j]
        if i == j or not (first and second and first.same_elements(second)):
            other = "itself" if i == j else f"a part of {names[i]!r}"
            raise ValueError(
                f"Gradient {names[j]!r} shares memory with {other}, so elements would be scaled "
                f"twice. {remedy}"
            )
        found.add(j)
    return found
