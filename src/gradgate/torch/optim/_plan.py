"""The right back end for each parameter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gradgate._core.arrays import NUMPY, Array, ArrayBackend
from gradgate._kernels.choice import Choice, choice
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._kernels.arrays import to_backend
from gradgate.torch.optim._batches import StepBatch, batches_of, fingerprint, state_addresses
from gradgate.torch.optim._formulas import Formula
from gradgate.torch.optim._fused import FusedSteps
from gradgate.torch.optim._native import NativeSteps
from gradgate.torch.optim._portable import PortableSteps
from gradgate.torch.optim._rows import Rows, Steps, at
from gradgate.torch.optim._sparse import SparseSteps


class StepPart(NamedTuple):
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
    if getattr(values, "ndim", 0):
        return backend.array(values)
    return np.float64(values) if backend is NUMPY else backend.full((), float(values))


def entries(values: Array, indices: Sequence[int], backend: ArrayBackend) -> Array:
    return backend.xp.take(values, backend.constant(tuple(indices), backend.xp.int64))


class Planner:
    """Plans the steps of one parameter group. It keeps the last batches, and never a tensor."""

    def __init__(self) -> None:
        self._key: tuple[Any, ...] = ()
        self._batches: list[StepBatch] = []

    def parts(
        self,
        formula: Formula,
        rows: Rows,
        indices: Sequence[int],
        names: Sequence[str],
        *,
        adapts: bool,
        may_skip: bool,
        seen: list[Any] | None,
    ) -> list[StepPart]:
        """Parts that step each row once. Raises for a row that cannot be stepped.

        ``indices`` are the rows' places among ``names``. ``adapts`` says that the step has trust
        ratios, and ``may_skip`` that only the device knows whether it is skipped. ``seen`` is a
        fingerprint that covers these rows, if one has been taken in this step.
        """
        parts: list[StepPart] = []
        # The usual cases need no look at any one tensor from Python.
        chosen = choice()
        if (steps := _by_triton(chosen, formula, rows)) is not None:
            return [StepPart(indices, steps)]
        rows, indices = _natively(chosen, formula, rows, indices, parts)
        if not indices:
            return parts
        if (seen := seen or fingerprint(rows.weights, rows.grads)) is None:
            rows = rows.viewed(local)
            seen = fingerprint(rows.weights, rows.grads)
        key = seen, seen and state_addresses(rows), indices, formula.counts, adapts, may_skip
        if seen is None or key != self._key:
            self._batches = batches_of(formula, rows, [names[i] for i in indices], adapts, may_skip)
            self._key = key

        for members, limit, nbytes in self._batches:
            batch, places = rows.take(members), at(indices, members)
            if batch.grads[0].layout != torch.strided:
                parts.append(StepPart(places, SparseSteps(formula, batch)))
                continue
            batch, left = _natively(
                chosen, formula, batch if limit else batch.real(), places, parts
            )
            if not left:
                continue
            if (steps := _by_triton(chosen, formula, batch)) is None:
                steps = (
                    FusedSteps(formula, batch, limit) if limit else PortableSteps(formula, batch)
                )
            parts.append(StepPart(left, steps, nbytes))
        return parts


def _by_triton(chosen: Choice, formula: Formula, rows: Rows) -> Steps | None:
    if chosen.path != "triton":
        return None
    from gradgate.torch.optim._triton import TritonSteps

    return TritonSteps.of(formula, rows)


def _natively(
    chosen: Choice, formula: Formula, rows: Rows, indices: Sequence[int], parts: list[StepPart]
) -> tuple[Rows, Sequence[int]]:
    """Add a part for the rows that the native back end takes, and return the others."""
    if not (rows.weights[0].is_cpu and chosen.native):
        return rows, indices
    native = NativeSteps(formula, rows, chosen.isa)
    if not (rejected := native.rejected):
        parts.append(StepPart(indices, native))
        return rows, ()
    if taken := sorted(set(range(len(indices))).difference(rejected)):
        parts.append(
            StepPart(
                [indices[i] for i in taken], NativeSteps(formula, rows.take(taken), chosen.isa)
            )
        )
    return rows.take(rejected), [indices[i] for i in rejected]
