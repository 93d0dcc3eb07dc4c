"""Kernels over local shards whose answers are whole, and the same on every rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gradgate._core.arrays import NUMPY, Array, ArrayBackend
from gradgate._core.interface import Axes
from gradgate._core.norms import Norms
from gradgate._kernels.mixed import KernelPart, MixedKernels, PartKernels
from gradgate.torch._gradients import collectives
from gradgate.torch._gradients.layout import Round, distinct_groups
from gradgate.torch._gradients.norms import reduce_norms, reduce_with_codes
from gradgate.torch._kernels.arrays import backend_on, to_backend


def shared_backend(device: torch.device) -> ArrayBackend:
    """The backend that every rank uses, whatever kernels it needs, so that all round alike."""
    return NUMPY if device.type == "cpu" else backend_on(device)


class ReducedKernels:
    """``local`` kernels, with the collectives of ``rounds`` added. No gradient is communicated."""

    def __init__(self, local: PartKernels, rounds: Sequence[Round], device: torch.device) -> None:
        self.backend = shared_backend(device)
        if local.backend != self.backend:
            local = MixedKernels(
                len(local), [KernelPart(tuple(range(len(local))), local)], self.backend
            )
        self._local, self._rounds, self._device = local, rounds, device
        self._measured: Norms | None = None

    def __len__(self) -> int:
        return len(self._local)

    def measure(self, ord: float) -> Norms:
        if ord == 2 and self._measured is not None:
            return self._measured
        return self._reduce(self._local.measure(ord), ord, self._rounds)

    def measure_with_codes(self, codes: Sequence[int] | Array) -> Array:
        """Share each tensor's code (0 if absent) in the all-reduces that the 2-norms need anyway.

        ``measure(2)`` then answers with those norms, until something is written.
        """
        with self.backend.quiet():
            local = self._local.measure(2)
        norms, shared = reduce_with_codes(local, codes, self._rounds, self._device)
        self._measured = self._in_backend(norms)
        return to_backend(self.backend, shared)

    def local_for_writing(self) -> PartKernels:
        self._measured = None
        return self._local

    def scale(self, factors: Array) -> None:
        self.local_for_writing().scale(factors)

    def exceeds(self, lower: Array, upper: Array) -> Array:
        return self.anywhere(self._local.exceeds(lower, upper))

    def clamp(self, lower: Array, upper: Array) -> None:
        self.local_for_writing().clamp(lower, upper)

    def count_units(self, axes: Axes) -> int:
        return self._local.count_units(axes)

    def measure_units(self, axes: Axes) -> Norms:
        return self._local.measure_units(axes)

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        return self.anywhere(self.local_for_writing().scale_units(axes, factors))

    def anywhere(self, flags: Any) -> Array:
        found = collectives.all_reduce_max(flags, distinct_groups(self._rounds), self._device)
        return to_backend(self.backend, found) > 0

    def _reduce(self, norms: Norms, ord: float, rounds: Sequence[Round]) -> Norms:
        return self._in_backend(reduce_norms(norms, ord, rounds, self._device))

    def _in_backend(self, whole: Norms) -> Norms:
        return Norms(
            self.backend.xp,
            to_backend(self.backend, whole.scale),
            to_backend(self.backend, whole.ratio),
        )
