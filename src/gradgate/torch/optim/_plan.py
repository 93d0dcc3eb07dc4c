"""The right back end for each parameter."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._kernels.choice import choice
from gradgate._kernels.mixed import grouped
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._kernels.arrays import to_backend
from gradgate.torch._kernels.memory import has_memory
from gradgate.torch.optim._formulas import Formula
from gradgate.torch.optim._native import NativeSteps
from gradgate.torch.optim._portable import PortableSteps
from gradgate.torch.optim._rows import Rows, Steps
from gradgate.torch.optim._sparse import SparseSteps

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Part(NamedTuple):
    """Some of an optimizer's parameters, and what steps them."""

    indices: Sequence[int]
    steps: Steps

    def share(self, values: Array) -> Array:
        """This part's entries of a vector over all parameters, or a 0-d array, in its backend."""
        values = moved(values, self.steps.backend)
        return entries(values, self.indices, self.steps.backend) if values.ndim else values


def moved(values: Array, backend: ArrayBackend) -> Array:
    """An array of any backend as numbers of ``backend``."""
    return (
        to_backend(backend, values) if isinstance(values, torch.Tensor) else backend.array(values)
    )


def entries(values: Array, indices: Sequence[int], backend: ArrayBackend) -> Array:
    return backend.xp.take(values, backend.constant(tuple(indices), backend.xp.int64))


def plan(formula: Formula, rows: Rows, indices: Sequence[int], names: Sequence[str]) -> list[Part]:
    """Parts that step each row once. A row that one part counts as empty is in a later one.

    ``indices`` are the rows' places among ``names``. Raises for a row that cannot be stepped.
    """
    parts: list[Part] = []
    # The usual case needs no look at any one tensor from Python.
    if (steps := _by_triton(formula, rows)) is not None:
        return [Part(indices, steps)]
    rows, indices = _natively(formula, rows, indices, parts)
    if not indices:
        return parts
    rows = rows.viewed(local)
    for index, row in zip(indices, zip(*rows.shaped(), strict=True), strict=True):
        _check(names[index], row)

    seen: Counter[Hashable] = Counter()
    for members in grouped(range(len(indices)), lambda i: _kind(rows, i, seen)).values():
        group, places = rows.take(members), [indices[i] for i in members]
        if group.grads[0].layout != torch.strided:
            parts.append(Part(places, SparseSteps(formula, group)))
            continue
        group, left = _natively(formula, group.real(), places, parts)
        if left:
            parts.append(Part(left, _steps_for(formula, group)))
    return parts


def _steps_for(formula: Formula, rows: Rows) -> Steps:
    """For real, strided rows on one device, of one dtype in each column, that share no weights."""
    return _by_triton(formula, rows) or PortableSteps(formula, rows)


def _by_triton(formula: Formula, rows: Rows) -> Steps | None:
    if choice().path != "triton":
        return None
    from gradgate.torch.optim._triton import TritonSteps

    return TritonSteps.of(formula, rows)


def _natively(
    formula: Formula, rows: Rows, indices: Sequence[int], parts: list[Part]
) -> tuple[Rows, Sequence[int]]:
    """Add a part for the rows that the native back end takes, and return the others."""
    if not (choice().native and rows.weights[0].is_cpu):
        return rows, indices
    native = NativeSteps(formula, rows)
    if len(native.rejected) < len(indices):
        parts.append(Part(indices, native))
    return rows.take(native.rejected), [indices[i] for i in native.rejected]


def _kind(rows: Rows, index: int, seen: Counter[Hashable]) -> Hashable:
    """Rows of one kind share a back end. Sparse ones, and those with the same weights, do not."""
    weights = rows.weights[index]
    if rows.grads[index].layout != torch.strided:
        return index
    memory = (weights.device, weights.data_ptr() if has_memory(weights) else id(weights))
    seen[memory] += 1
    dtypes = tuple(None if c[index] is None else c[index].dtype for c in rows.shaped())
    return weights.device, dtypes, seen[memory]


def _check(name: str, row: Sequence[torch.Tensor | None]) -> None:
    weights, *others = (tensor for tensor in row if tensor is not None)
    if weights.layout != torch.strided or weights.is_conj() or weights.is_neg():
        raise TypeError(
            f"Parameter {name!r} is sparse, or a lazily conjugated view, and cannot be stepped in "
            "place. Make it from tensor.to_dense().resolve_conj().resolve_neg()."
        )
    if weights.dtype.to_real() not in _DTYPES:
        raise TypeError(
            f"Parameter {name!r} has dtype {weights.dtype}. Convert it to a float dtype of 16, 32 "
            "or 64 bits."
        )
    for other in others:
        if (other.shape, other.device) != (weights.shape, weights.device):
            raise ValueError(
                f"Parameter {name!r} has shape {tuple(weights.shape)} on {weights.device}, but its "
                f"gradient or state has shape {tuple(other.shape)} on {other.device}. Move the "
                "model before the optimizer steps or loads a state, and load only its own state."
            )
