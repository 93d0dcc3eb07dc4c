"""Checking rows, and sorting them into batches that can each share a back end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgate._kernels.mixed import grouped
from gradgate.torch._kernels.memory import PLAIN, has_memory
from gradgate.torch.optim._formulas import Formula
from gradgate.torch.optim._fused import bucket_bytes, is_fusable
from gradgate.torch.optim._rows import Rows

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DTYPE = attrgetter("dtype")


class StepBatch(NamedTuple):
    """Rows on one device, of one dtype in each column, that share no weights."""

    members: Sequence[int]
    limit: int = 0
    """If they are a bucket for the fused operators: the most bytes of weights to step at once."""
    nbytes: int = 0
    """How many that comes to for these."""


def batches_of(
    formula: Formula, rows: Rows, names: Sequence[str], adapts: bool, may_skip: bool
) -> list[StepBatch]:
    """Raises for a row that cannot be stepped. Each sparse gradient has a batch to itself."""
    kinds: list[tuple[bool, Hashable]] = []
    seen: Counter[Hashable] = Counter()
    for index, (name, *listed) in enumerate(zip(names, *rows.shaped(), strict=True)):
        weights, grad, *_ = row = [tensor for tensor in listed if tensor is not None]
        _check(name, row)
        if grad.layout != torch.strided:
            kinds.append((False, index))
            continue
        memory = (weights.device, weights.data_ptr() if has_memory(weights) else id(weights))
        seen[memory] += 1
        kind = weights.device, tuple(map(_DTYPE, row)), seen[memory]
        count = rows.counts[index] if rows.counts else None
        kinds.append((is_fusable(formula, row, count, adapts, may_skip), kind))

    batches: list[StepBatch] = []
    for (fusable, _), members in grouped(range(len(kinds)), kinds.__getitem__).items():
        if fusable:
            batches += _buckets(rows, members, bucket_bytes(rows.take(members), adapts))
        else:
            batches.append(StepBatch(members))
    return batches


def fingerprint(weights: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Any] | None:
    """What a plan assumes of weights and their gradients. None unless all are plain tensors.

    Weights stay where they are, so another dtype, shape or device shows in an address. Gradients
    move with each step, but PyTorch holds them to their weights' shape and device.
    """
    if not {*map(type, weights), *map(type, grads)}.issubset(PLAIN):
        return None
    try:
        found: list[Any] = [list(map(Tensor.data_ptr, weights)), list(map(_DTYPE, grads))]
        for column in (weights, grads):
            contiguous = all(map(Tensor.is_contiguous, column))
            found.append(contiguous or [(t.layout, t.shape, t.stride()) for t in column])
    except RuntimeError:  # sparse, or on a lazy device
        return None
    return found


def state_addresses(rows: Rows) -> list[list[int]]:
    """As for weights, these show whether the state is still what a plan was made for."""
    columns = [*rows.moments, [t for t in rows.compensations or () if t is not None]]
    return [list(map(Tensor.data_ptr, column)) for column in columns]


def _buckets(rows: Rows, members: Sequence[int], limit: int) -> Iterator[StepBatch]:
    """Runs of rows that fit ``limit`` bytes. A row that is larger stands alone."""
    run: list[int] = []
    total = 0
    for member in members:
        if (size := rows.weights[member].nbytes) > limit:
            yield StepBatch([member], limit, limit)
            continue
        if total + size > limit:
            yield StepBatch(_as_range(run), limit, total)
            run, total = [], 0
        run.append(member)
        total += size
    if run:
        yield StepBatch(_as_range(run), limit, total)


def _as_range(run: list[int]) -> Sequence[int]:
    return range(run[0], run[-1] + 1) if run[-1] - run[0] < len(run) else run


def _check(name: str, row: Sequence[Tensor]) -> None:
    weights, *others = row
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
