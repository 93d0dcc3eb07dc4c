"""Tensors that need different kernels, presented as one list."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.interface import Axes, Kernels
from gradgate._core.norms import Norms

K = TypeVar("K", bound=Hashable)

T = TypeVar("T")


class PartKernels(Kernels, Protocol):
    """Kernels that can be a part of a ``MixedKernels``."""

    def count_units(self, axes: Axes) -> int: ...


class KernelPart(NamedTuple):
    """Some of a list's tensors, by their positions in it, and the kernels that handle them."""

    indices: tuple[int, ...]
    kernels: PartKernels


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, tuple[T, ...]]:
    """The items grouped by ``key``, in their original order."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return {kind: tuple(members) for kind, members in groups.items()}


class MixedKernels:
    """Kernels over ``count`` tensors, which pass each operation on to the tensor's ``KernelPart``.

    A tensor that is in no part counts as missing. If it is in several, the last one gives its
    result.
    """

    def __init__(self, count: int, parts: Sequence[KernelPart], backend: ArrayBackend) -> None:
        self.parts = parts
        self.backend = backend
        self.xp = backend.xp
        # Each tensor's position in the concatenation of the parts' results. Position 0 is an extra
        # entry that holds the value for missing tensors.
        positions, start = [0] * count, 1
        for part in parts:
            for offset, index in enumerate(part.indices):
                positions[index] = start + offset
            start += len(part.indices)
        self._positions = tuple(positions)

    def __len__(self) -> int:
        return len(self._positions)

    def measure(self, ord: float) -> Norms:
        norms = [self._received(part.kernels, part.kernels.measure(ord)) for part in self.parts]
        scales = self._gather([n.scale for n in norms], 0.0)
        return Norms(self.xp, scales, self._gather([n.ratio for n in norms], 1.0))

    def scale(self, factors: Array) -> None:
        for part in self.parts:
            part.kernels.scale(self.share(factors, part))

    def exceeds(self, lower: Array, upper: Array) -> Array:
        found = []
        for part in self.parts:
            flags = part.kernels.exceeds(self.share(lower, part), self.share(upper, part))
            found.append(part.kernels.backend.send(flags, self.backend))
        return self._gather(found, 0.0) > 0

    def clamp(self, lower: Array, upper: Array) -> None:
        for part in self.parts:
            part.kernels.clamp(self.share(lower, part), self.share(upper, part))

    def count_units(self, axes: Axes) -> int:
        return sum(kernels.count_units(part_axes) for kernels, part_axes in self._runs(axes))

    def measure_units(self, axes: Axes) -> Norms:
        moved = [self._received(k, k.measure_units(part_axes)) for k, part_axes in self._runs(axes)]
        empty = self.backend.full((0,), 0.0)
        return Norms.concat(self.xp, [Norms(self.xp, empty, empty), *moved])

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        start = 0
        for kernels, part_axes in self._runs(axes):
            end = start + kernels.count_units(part_axes)
            kernels.scale_units(part_axes, self.backend.send(factors[start:end], kernels.backend))
            start = end
        return self.xp.any(factors != 1)

    def share(self, values: Any, part: KernelPart) -> Array:
        """The entries of a per-tensor argument that belong to ``part``, in its backend."""
        if type(values) is float:  # and not NumPy's subclass, which a host may refuse
            return values
        if values.ndim:
            values = self.xp.take(values, self.backend.constant(part.indices, self.xp.int64))
        return self.backend.send(values, part.kernels.backend)

    def _received(self, kernels: PartKernels, norms: Norms) -> Norms:
        send = kernels.backend.send
        return Norms(self.xp, send(norms.scale, self.backend), send(norms.ratio, self.backend))

    def _gather(self, vectors: Sequence[Array], absent: float) -> Array:
        """Merge the parts' results into list order, with ``absent`` for missing tensors."""
        joined = self.xp.concat([self.backend.full((1,), absent), *vectors])
        return self.xp.take(joined, self.backend.constant(self._positions, self.xp.int64))

    def _runs(self, axes: Axes) -> list[tuple[PartKernels, Axes]]:
        """Split ``axes`` into runs of consecutive tensors of one part, to keep units in order."""
        owners = {i: (part, offset) for part in self.parts for offset, i in enumerate(part.indices)}
        runs: list[tuple[PartKernels, list[int | None]]] = []
        for index, axis in enumerate(axes):
            if axis is not None and index in owners:
                part, offset = owners[index]
                if not runs or runs[-1][0] is not part.kernels:
                    runs.append((part.kernels, [None] * len(part.indices)))
                runs[-1][1][offset] = axis
        return list(runs)
