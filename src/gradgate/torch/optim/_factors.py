"""From an update's factors, which are in the order of its parameters, to an optimizer's."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from gradgate._core.arrays import NUMPY, Array
from gradgate.torch._gate.update import Update
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._kernels.memory import has_memory
from gradgate.torch.optim._plan import entries


def factors_for(
    update: Update, parameters: Sequence[torch.Tensor], grads: Sequence[torch.Tensor | None]
) -> Array:
    """One for each of ``parameters``, or 0-d for all, in any backend."""
    factors = np.float64(1) if update.factors is None else update.factors
    if not factors.ndim:
        return factors
    if parameters is update.sums.parameters and all(map(operator.is_, grads, update.sums.grads)):
        return factors
    firsts = _firsts([parameter.grad for parameter in update.sums.parameters])
    places = dict(zip(map(id, update.sums.parameters), firsts, strict=True))
    # A parameter without a gradient needs no factor, and a gate need not know of it.
    order = [0 if g is None else places[id(p)] for p, g in zip(parameters, grads, strict=True)]
    backend = backend_on(factors.device) if isinstance(factors, torch.Tensor) else NUMPY
    return entries(factors, order, backend)


def factors_by_id(update: Update) -> dict[int, Any]:
    """For each parameter whose factor may not be 1: a number, or a tensor on its device."""
    parameters = update.sums.parameters
    factors = factors_for(update, parameters, [parameter.grad for parameter in parameters])
    if not isinstance(factors, torch.Tensor):
        pairs = zip(parameters, np.broadcast_to(factors, len(parameters)).tolist(), strict=True)
        return {id(parameter): factor for parameter, factor in pairs if factor != 1}
    each = factors.float().expand(len(parameters)).unbind()
    return {
        id(p): x.to(p.device, non_blocking=not p.is_cpu)
        for p, x in zip(parameters, each, strict=True)
    }


def _firsts(grads: Sequence[torch.Tensor | None]) -> list[int]:
    """For each gradient, the place at which the rules saw it: its own, or an earlier twin's.

    Once they are collected, gradients that start at one address are the same.
    """
    places: dict[Hashable, int] = {}
    return [places.setdefault(_identity(grad), index) for index, grad in enumerate(grads)]


def _identity(grad: torch.Tensor | None) -> Hashable:
    return (grad.device, grad.data_ptr()) if grad is not None and has_memory(grad) else id(grad)
