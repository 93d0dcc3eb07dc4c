"""For a caller that waits for the device anyway: fetch the norms, and run the rules in NumPy.

The factors are then Python floats. They cost no pass where they are 1, are never rounded to 16
bits, and take the multi-tensor operators' fast path even if each tensor has its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gradgate._core.arrays import NUMPY, Array, ArrayBackend
from gradgate._core.interface import Axes, Gradients, Kernels, WeightKernels
from gradgate._core.norms import HostNorms, Norms
from gradgate._core.rule import Rule
from gradgate._kernels.mixed import MixedKernels
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._kernels.norms import FetchedNorms, PlainNorms


def decide_from_norms(rules: Sequence[Rule]) -> bool:
    """Whether to fetch the norms first. A rule that writes would then wait once more, which is
    accepted only for the sake of a user's rule, since that may be plain Python."""
    return not any(rule._writes for rule in rules) or any(rule._is_users for rule in rules)


def fetched(
    gradients: Gradients,
    norms: Norms,
    extras: Sequence[torch.Tensor] = (),
    rules: Sequence[Rule] = (),
) -> tuple[Gradients, list[Array]]:
    """The gradients with kernels in NumPy, and the values of ``extras``, in one wait.

    ``norms`` is ``gradients.kernels.measure(2)``. Norms of any other order that ``rules`` will ask
    for are fetched with them. ``extras`` have at most one axis, and may be on any device.
    """
    kernels, measured = gradients.kernels, {2.0: norms}
    if kernels.backend is not NUMPY:
        for ord in sorted(
            {getattr(rule, "ord", 2.0) for rule in rules if not rule._is_users} - {2.0}
        ):
            measured[ord] = kernels.measure(ord)
    columns = [column for each in measured.values() for column in _columns(each)]
    present, *values = _fetch([gradients.present, *columns, *extras], kernels.backend)
    for ord, each in measured.items():
        scale = values.pop(0)
        plain = isinstance(each, PlainNorms)
        measured[ord] = FetchedNorms(scale) if plain else HostNorms(scale, values.pop(0))

    def weights() -> WeightKernels:
        found = gradients.weights()
        return replace(found, kernels=FetchedKernels(found.kernels, {}))

    present = present if isinstance(present, Sequence) else present > 0
    return Gradients(FetchedKernels(kernels, measured), present, weights), values


class FetchedKernels:
    """Any kernels, with NumPy's vectors. An answer that is not in ``measured`` costs a wait."""

    backend = NUMPY

    def __init__(self, kernels: Kernels, measured: Mapping[float, Norms]) -> None:
        self._kernels, self._measured = kernels, measured

    def __len__(self) -> int:
        return len(self._kernels)

    def measure(self, ord: float) -> Norms:
        if ord in self._measured:
            return self._measured[ord]
        return self._fetch_norms(self._kernels.measure(ord))

    def scale(self, factors: Array) -> None:
        factors = np.asarray(factors)
        if (factors == 1).all() if factors.ndim else factors.item() == 1:
            return
        self._measured = {}
        for kernels, (entries,) in _leaves(self._kernels, [factors]):
            if hasattr(kernels, "scale_by_floats"):
                kernels.scale_by_floats(entries.tolist())
            elif (entries != 1).any():
                kernels.scale(kernels.backend.array(entries))

    def exceeds(self, lower: Array, upper: Array) -> Array:
        found = self._kernels.exceeds(self._upload(lower), self._upload(upper))
        return _fetch([found], self._kernels.backend)[0] > 0

    def clamp(self, lower: Array, upper: Array) -> None:
        self._measured = {}
        for kernels, bounds in _leaves(self._kernels, [lower, upper]):
            if hasattr(kernels, "clamp_to_floats"):
                kernels.clamp_to_floats(*(bound.tolist() for bound in bounds))
            else:
                kernels.clamp(*map(kernels.backend.array, bounds))

    def measure_units(self, axes: Axes) -> Norms:
        return self._fetch_norms(self._kernels.measure_units(axes))

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        self._measured = {}
        changed = self._kernels.scale_units(axes, self._upload(factors))
        return _fetch([changed], self._kernels.backend)[0] > 0

    def _upload(self, values: Array) -> Array:
        return values if isinstance(values, float) else self._kernels.backend.array(values)

    def _fetch_norms(self, norms: Norms) -> Norms:
        return Norms(NUMPY.xp, *_fetch([norms.scale, norms.ratio], self._kernels.backend))


def fetch_single_norms(measured: Sequence[Norms]) -> list[float]:
    """The values of norms that are each of one tensor, on any devices, in one wait."""
    columns = list(map(_columns, measured))
    values = iter(_fetch([column for each in columns for column in each], NUMPY))
    return [math.prod(float(next(values)[0]) for _ in each) for each in columns]


def _columns(norms: Norms) -> list[Array]:
    return [norms.scale] if isinstance(norms, PlainNorms) else [norms.scale, norms.ratio]


def _fetch(items: Sequence[Any], backend: ArrayBackend) -> list[Any]:
    """``items`` with float64 arrays for its tensors. Those that need a wait share one."""
    items = list(items)
    tensors = {i: item for i, item in enumerate(items) if isinstance(item, torch.Tensor)}
    remote = {i: t for i, t in tensors.items() if not t.is_cpu or t.device == backend.device}
    for index in tensors.keys() - remote.keys():
        items[index] = tensors[index].double().numpy(force=True)
    if remote:
        through = backend_on(next(iter(remote.values())).device)
        for index, values in zip(remote, through.fetch(list(remote.values())), strict=True):
            items[index] = values
    return items


def _leaves(kernels: Any, arguments: Sequence[Array]) -> Iterator[tuple[Any, list[Array]]]:
    """The kernels that do the writing, each with its entries of the arguments."""
    arguments = [np.asarray(values, np.float64) for values in arguments]
    if isinstance(kernels, MixedKernels):
        for indices, part in kernels.parts:
            yield from _leaves(part, [v[list(indices)] if v.ndim else v for v in arguments])
    elif hasattr(kernels, "local_for_writing"):  # across ranks, each writes only its own shards
        yield from _leaves(kernels.local_for_writing(), arguments)
    else:
        yield kernels, arguments
