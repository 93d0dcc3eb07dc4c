"""Giving each DTensor gradient its parameter's placements. A ``Partial`` one has no norm before."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist

from gradgate.torch._gradients import collectives
from gradgate.torch._gradients.layout import PLACEMENTS, all_dtensors, dtensor_type

_SUM, _MEAN = 1, 2
_KINDS = {"sum": _SUM, "avg": _MEAN}

PRESENT = 1
"""The code of a gradient that is placed as its parameter is."""
_MISPLACED, _FLAG_BITS = 2, 2


def codes_of(parameters: Sequence[Any], grads: Sequence[Any]) -> list[int]:
    """0 if absent; else two flags, and two bits for each mesh axis: how it is ``Partial`` there."""
    if all_dtensors(grads) and all_dtensors(parameters):
        found, wanted = list(map(PLACEMENTS, grads)), list(map(PLACEMENTS, parameters))
        if found == wanted and found.count(found[0]) == len(found):  # as under FSDP2
            return [_code(found[0], found[0])] * len(found)
    dtensor = dtensor_type()
    return [
        _code(PLACEMENTS(g), PLACEMENTS(p)) if isinstance(g, dtensor) else int(g is not None)
        for p, g in zip(parameters, grads, strict=True)
    ]


@lru_cache
def _code(placements: tuple[Any, ...], of_parameter: tuple[Any, ...]) -> int:
    kinds = [_KINDS.get(p.reduce_op, 0) if p.is_partial() else 0 for p in placements]
    flags = PRESENT + _MISPLACED * (placements != _settled(of_parameter))
    return flags + sum(kind << (_FLAG_BITS + 2 * dim) for dim, kind in enumerate(kinds))


def settle(parameters: Sequence[Any], grads: Sequence[Any], codes: Sequence[int]) -> dict[int, Any]:
    """New gradients, by index, for those that need one. ``codes`` must be the same on all ranks."""
    changed = {}
    buckets: dict[tuple[Any, int], list[torch.Tensor]] = {}
    for index, (parameter, grad, code) in enumerate(zip(parameters, grads, codes, strict=True)):
        if code >> _FLAG_BITS and parameter.device_mesh.get_coordinate() is not None:
            changed[index] = _to_be_summed(parameter, grad, code, buckets)
        elif code & _MISPLACED and grad is not None:
            changed[index] = grad
    for (group, kind), tensors in buckets.items():
        collectives.all_reduce_sum(
            tensors, group, dist.get_world_size(group) if kind == _MEAN else 1
        )
    return {
        index: grad.redistribute(placements=_settled(parameters[index].placements))
        for index, grad in changed.items()
    }


@lru_cache
def _settled(placements: tuple[Any, ...]) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate

    return tuple(Replicate() if placement.is_partial() else placement for placement in placements)


def _to_be_summed(
    parameter: Any, grad: Any, code: int, buckets: dict[tuple[Any, int], list[torch.Tensor]]
) -> Any:
    """A copy of the gradient (or zeros), placed as it will be once ``buckets`` are added up."""
    from torch.distributed.tensor import DTensor, Replicate, zeros

    mesh = parameter.device_mesh
    kinds = [code >> (_FLAG_BITS + 2 * dim) & 3 for dim in range(mesh.ndim)]
    found = (parameter if grad is None else grad).placements
    placements = [Replicate() if kind else old for kind, old in zip(kinds, found, strict=True)]
    if grad is None:
        result = zeros(
            parameter.shape, dtype=parameter.dtype, device_mesh=mesh, placements=placements
        )
    else:
        copy = grad.to_local().clone()
        result = DTensor.from_local(copy, mesh, placements, shape=grad.shape, stride=grad.stride())
    for dim, kind in enumerate(kinds):
        if kind:
            buckets.setdefault((mesh.get_group(dim), kind), []).append(result.to_local())
    return result
