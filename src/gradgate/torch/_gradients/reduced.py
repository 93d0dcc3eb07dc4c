"""Kernels over local shards whose answers are whole, and the same on every rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradgate._core.arrays import NUMPY, Array, ArrayBackend
from gradgate._core.interface import Axes
from gradgate._core.norms import Norms
from gradgate._kernels.mixed import MixedKernels, Part, PartKernels
from gradgate.torch._gradients import collectives
from gradgate.torch._gradients.layout import Round, distinct_groups
from gradgate.torch._kernels.arrays import backend_on, to_backend


def shared_backend(device: torch.device) -> ArrayBackend:
    """The backend that every rank uses, whatever kernels it needs, so that all round alike."""
    return NUMPY if device.type == "cpu" else backend_on(device)


def reduce_norms(norms: Norms, ord: float, rounds: Sequence[Round], device: torch.device) -> Norms:
    """Two all-reduces a round, or one if the ranks hold only copies. Returns tensors."""
    backend = backend_on(device)
    scale, ratio = backend.array(norms.scale), backend.array(norms.ratio)
    # Back ends disagree on the greatest of NaN and a number, so NaN and inf travel as a code.
    code = scale.isinf() + 2.0 * scale.isnan().to(scale.dtype)
    scale = scale.nan_to_num(0.0, 0.0)
    current = torch.stack([scale, torch.where(scale > 0, ratio, 0.0), code])
    for group, cut, waiting in rounds:
        greatest = collectives.all_reduce_max(current, [group], device)
        if cut:
            sizes = (current[0] / greatest[0] * (current[1] / greatest[1])).nan_to_num(0.0)
            if ord == math.inf:
                total = collectives.all_reduce_max(sizes, [group], device)
            else:
                total = sizes**ord
                dist.all_reduce(total, group=group)
                total = total ** (1 / ord)
            greatest[1] *= torch.where(_mask(backend, cut, len(scale)), total, 1.0)
        current = (
            torch.where(_mask(backend, waiting, len(scale)), current, greatest)
            if waiting
            else greatest
        )
    scale = torch.where(current[2] > 1, math.nan, torch.where(current[2] > 0, math.inf, current[0]))
    return Norms(
        backend.xp, scale, torch.where((current[0] > 0) & (current[2] == 0), current[1], 1.0)
    )


def _mask(backend: ArrayBackend, members: Any, count: int) -> Array:
    if len(members) == count:
        return backend.full((), True, torch.bool)
    return backend.constant(tuple(index in members for index in range(count)), torch.bool)


class ReducedKernels:
    """``local`` kernels, with the collectives of ``rounds`` added. No gradient is communicated."""

    def __init__(self, local: PartKernels, rounds: Sequence[Round], device: torch.device) -> None:
        self.backend = shared_backend(device)
        if local.backend != self.backend:
            local = MixedKernels(len(local), [Part(tuple(range(len(local))), local)], self.backend)
        self._local, self._rounds, self._device = local, rounds, device

    def __len__(self) -> int:
        return len(self._local)

    def measure(self, ord: float) -> Norms:
        return self._reduce(self._local.measure(ord), ord, self._rounds)

    def scale(self, factors: Array) -> None:
        self._local.scale(factors)

    def exceeds(self, lower: Array, upper: Array) -> Array:
        return self.anywhere(self._local.exceeds(lower, upper))

    def clamp(self, lower: Array, upper: Array) -> None:
        self._local.clamp(lower, upper)

    def count_units(self, axes: Axes) -> int:
        return self._local.count_units(axes)

    def measure_units(self, axes: Axes) -> Norms:
        return self._local.measure_units(axes)

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        return self.anywhere(self._local.scale_units(axes, factors))

    def anywhere(self, flags: Any) -> Array:
        found = collectives.all_reduce_max(flags, distinct_groups(self._rounds), self._device)
        return to_backend(self.backend, found) > 0

    def _reduce(self, norms: Norms, ord: float, rounds: Sequence[Round]) -> Norms:
        whole = reduce_norms(norms, ord, rounds, self._device)
        return Norms(
            self.backend.xp,
            to_backend(self.backend, whole.scale),
            to_backend(self.backend, whole.ratio),
        )
