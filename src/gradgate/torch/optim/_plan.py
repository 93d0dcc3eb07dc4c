"""The right back end for each parameter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gradgate._core.arrays import NUMPY, Array, ArrayBackend
from gradgate._kernels.choice import choice
from gradgate.torch._gradients import layout
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._kernels.arrays import to_backend
from gradgate.torch.optim._batches import Batch, batches_of, fingerprint
from gradgate.torch.optim._formulas import Formula
from gradgate.torch.optim._fused import FusedSteps
from gradgate.torch.optim._native import NativeSteps
from gradgate.torch.optim._portable import PortableSteps
from gradgate.torch.optim._rows import Rows, Steps
from gradgate.torch.optim._sparse import SparseSteps


class Part(NamedTuple):
    """Some of an optimizer's parameters, and what steps them."""

    indices: Sequence[int]
    steps: Steps
    nbytes: int = 0
    """The size of the weights, if the temporaries grow with it."""

    def take(self, values: Array) -> Array:
        """An array of any backend, or a float, as ``steps`` takes it."""
        return moved(values, self._backend_for(values))

    def share(self, values: Array) -> Array:
        """As ``take``, with only this part's entries of a vector over all parameters."""
        taken = self.take(values)
        return entries(taken, self.indices, self._backend_for(values)) if taken.ndim else taken

    def _backend_for(self, values: Array) -> ArrayBackend:
        stays = self.steps.takes_numpy and not isinstance(values, torch.Tensor)
        return NUMPY if stays else self.steps.backend


def moved(values: Array, backend: ArrayBackend) -> Array:
    """An array of any backend, or a float, as numbers of ``backend``."""
    if isinstance(values, torch.Tensor):
        return to_backend(backend, values)
    return backend.array(values) if getattr(values, "ndim", 0) else backend.full((), float(values))


def entries(values: Array, indices: Sequence[int], backend: ArrayBackend) -> Array:
    return backend.xp.take(values, backend.constant(tuple(indices), backend.xp.int64))


class Planner:
    """Plans the steps of one parameter group. It keeps the last batches, and never a tensor."""

    def __init__(self) -> None:
        self._key: tuple[Any, ...] = ()
        self._batches: list[Batch] = []

    def parts(
        self,
        formula: Formula,
        rows: Rows,
        indices: Sequence[int],
        names: Sequence[str],
        *,
        adapts: bool,
        may_skip: bool,
    ) -> list[Part]:
        """Parts that step each row once. Raises for a row that cannot be stepped.

        ``indices`` are the rows' places among ``names``. ``adapts`` says that the step has trust
        ratios, and ``may_skip`` that only the device knows whether it is skipped.
        """
        parts: list[Part] = []
        # The usual cases need no look at any one tensor from Python.
        if (steps := _by_triton(formula, rows)) is not None:
            return [Part(indices, steps)]
        rows, indices = _natively(formula, rows, indices, parts)
        if not indices:
            return parts
        if layout.running():
            rows = rows.viewed(local)
        found = fingerprint(rows)
        key = found, formula.moments, formula.counts, adapts, may_skip
        if found is None or key != self._key:
            self._batches = batches_of(formula, rows, [names[i] for i in indices], adapts, may_skip)
            self._key = key

        for members, limit, nbytes in self._batches:
            batch, places = rows.take(members), list(map(indices.__getitem__, members))
            if batch.grads[0].layout != torch.strided:
                parts.append(Part(places, SparseSteps(formula, batch)))
                continue
            batch, left = _natively(formula, batch if limit else batch.real(), places, parts)
            if not left:
                continue
            if (steps := _by_triton(formula, batch)) is None:
                steps = (
                    FusedSteps(formula, batch, limit) if limit else PortableSteps(formula, batch)
                )
            parts.append(Part(left, steps, nbytes))
        return parts


def _by_triton(formula: Formula, rows: Rows) -> Steps | None:
    if choice().path != "triton":
        return None
    from gradgate.torch.optim._triton import TritonSteps

    return TritonSteps.of(formula, rows)


def _natively(
    formula: Formula, rows: Rows, indices: Sequence[int], parts: list[Part]
) -> tuple[Rows, Sequence[int]]:
    """Add a part for the rows that the native back end takes, and return the others."""
    if not (rows.weights[0].is_cpu and choice().native):
        return rows, indices
    native = NativeSteps(formula, rows)
    if not (rejected := native.rejected):
        parts.append(Part(indices, native))
        return rows, ()
    if taken := sorted(set(range(len(indices))).difference(rejected)):
        parts.append(Part([indices[i] for i in taken], NativeSteps(formula, rows.take(taken))))
    return rows.take(rejected), [indices[i] for i in rejected]
