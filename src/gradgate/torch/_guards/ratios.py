"""How far a step has moved each tensor of weights, from a sample of its stored values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gradgate.torch._distributed import tensor_sums
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._gradients.sampling import spread_view

ELEMENTS = 8192
"""Of each tensor at most, which puts the ratio within about 2% where the changes are alike."""
_BUSY_ROWS = 64


class WeightSample:
    """Taken before a step."""

    def __init__(self, parameters: ParameterSet, data_groups: Sequence[Any]) -> None:
        pairs = zip(parameters.names.first, parameters.tensors, strict=True)
        self._named = {name: p for name, p in pairs if p.requires_grad}
        tensors = list(self._named.values())
        self._groups = tensor_sums.shard_groups(tensors, data_groups)
        tables = torch.nn.Embedding | torch.nn.EmbeddingBag
        weights = {id(m.weight) for m in parameters.model.modules() if isinstance(m, tables)}
        self._busy = [_busy_rows(p) if id(p) in weights else None for p in tensors]
        self._before, _ = self._take()

    def ratios_and_norms(self) -> tuple[dict[str, float], dict[str, float]]:
        """After the step. A tensor of zeros has the ratio inf if it has moved, and else 0."""
        squares, tensors = np.zeros((3, len(self._named))), list(self._named.values())
        now, norms = self._take(torch.as_tensor(tensor_sums.local_norms(tensors)))
        for index, (pairs, later) in enumerate(zip(self._before, now, strict=True)):
            for (before, stands_for), (after, _) in zip(pairs, later, strict=False):
                if before.shape == after.shape:
                    change = after - before
                    sums = np.vdot(change, change).real, np.vdot(before, before).real
                    squares[:2, index] += np.multiply(sums, stands_for)
        with np.errstate(all="ignore"):
            squares[2] = norms[0].real ** 2
            squares = tensor_sums.summed(squares, tensors, self._groups)
            ratios = np.where(squares[0] == 0, 0.0, np.sqrt(squares[0] / squares[1]))
        names, norms = list(self._named), np.sqrt(squares[2]).tolist()
        return dict(zip(names, ratios.tolist(), strict=True)), dict(zip(names, norms, strict=True))

    def _take(self, *others: torch.Tensor) -> tuple[list[list[tuple[Any, float]]], list[Any]]:
        """For each tensor its samples, each with the elements that one of its own stands for.

        ``others`` are fetched in the same wait.
        """
        parts = [_samples(*pair) for pair in zip(self._named.values(), self._busy, strict=True)]
        values = iter(_fetched([*(sample for part in parts for sample, _ in part), *others]))
        return [[(next(values), stands_for) for _, stands_for in part] for part in parts], list(
            values
        )


def _busy_rows(table: torch.Tensor) -> torch.Tensor | None:
    """Those with the largest gradients. In an embedding they may be all that moves."""
    if table.grad is None or not local(table).is_contiguous() or local(table).numel() <= ELEMENTS:
        return None
    if (grad := local(table.grad.detach())).is_sparse:
        return grad.coalesce().indices()[0, :_BUSY_ROWS]
    return torch.topk(torch.linalg.vector_norm(grad, dim=1), min(_BUSY_ROWS, len(grad))).indices


def _samples(
    parameter: torch.Tensor, busy: torch.Tensor | None
) -> list[tuple[torch.Tensor, float]]:
    if (view := spread_view(parameter, ELEMENTS)) is None:
        return []
    whole = local(parameter.detach())
    if busy is None:
        return [(view, whole.numel() / len(view))]
    rows = torch.arange(len(view), device=view.device) * view.stride(0) // whole.shape[1]
    others = view.masked_fill(torch.isin(rows, busy), 0)
    return [(others, whole.numel() / len(view)), (whole[busy].flatten(), 1.0)]


def _fetched(vectors: Sequence[torch.Tensor]) -> list[Any]:
    """In double precision, with one copy to the host for each device."""
    arrays: list[Any] = [None] * len(vectors)
    for device in {vector.device for vector in vectors}:
        here = {i: vector for i, vector in enumerate(vectors) if vector.device == device}
        joined = torch.cat(list(here.values())).cpu()
        joined = joined.to(torch.complex128 if joined.is_complex() else torch.float64)
        for index, part in zip(here, joined.split(list(map(len, here.values()))), strict=True):
            arrays[index] = part.numpy()
    return arrays
