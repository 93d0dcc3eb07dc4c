"""From the rules' decision, an optimizer's own or a gate's, to a factor for each gradient."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from gradgate._core.arrays import NUMPY, Array, ArrayBackend
from gradgate._core.engine import Outcome, RuleEngine
from gradgate._core.interface import Gradients
from gradgate._core.names import Names
from gradgate._core.pending import Unscale
from gradgate._core.report import Report
from gradgate._kernels.native import NativeKernels
from gradgate.torch._gradients.collect import collect, grads_of
from gradgate.torch._handover import Handover
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._kernels.memory import has_memory
from gradgate.torch.optim._plan import entries, moved

# Device types on which reading a value waits for nothing.
READS_FREELY = {"cpu"}


class Verdict(NamedTuple):
    grads: Sequence[torch.Tensor | None]
    factors: Array
    """One for each parameter, or 0-d for all, in any backend."""
    skip: Array | bool
    """An array, where the host could not learn it without waiting."""
    report: Report


class Scaling(NamedTuple):
    """What a ``GradScaler`` leaves on an optimizer for the length of its step."""

    scale: torch.Tensor | None
    found_inf: torch.Tensor | None


def decided(
    engine: RuleEngine,
    names: Names,
    parameters: Sequence[torch.Tensor],
    grads: list[torch.Tensor | None],
    scaling: Scaling,
    check: Callable[[Sequence[torch.Tensor | None]], None],
) -> Verdict:
    """``check`` gets gradients that may not all be dense, and may refuse them."""
    distinct = list(grads)
    gradients = collect(parameters, distinct)
    if not isinstance(gradients.kernels, NativeKernels):
        check(grads)
    if replaced := any(map(operator.is_not, grads, distinct)):
        grads = grads_of(parameters)
    unscale = _unscale(scaling, grads, gradients)
    outcome, pending = engine.decide(names, gradients, unscale)
    backend = pending.backend
    with backend.quiet():
        if any(rule._writes for rule in engine.rules):
            pending.write()  # so that .grad is not left with the work of only some of the rules
        factors = pending.settle()
    if factors is None:
        factors = NUMPY.full((), 1.0)
    elif factors.ndim and replaced:
        factors = entries(factors, _firsts(grads), backend)
    free = backend.device is None or backend.device.type in READS_FREELY
    report = outcome.report() if unscale is None else _report(outcome, unscale)
    return Verdict(grads, factors, bool(pending.skip) if free else pending.skip, report)


def handed(
    handover: Handover, parameters: Sequence[torch.Tensor], grads: list[torch.Tensor | None]
) -> Verdict:
    factors = NUMPY.full((), 1.0) if handover.factors is None else handover.factors
    if factors.ndim:
        firsts = _firsts([parameter.grad for parameter in handover.parameters])
        places = dict(zip(map(id, handover.parameters), firsts, strict=True))
        # A parameter without a gradient needs no factor, and the gate need not know of it.
        own = [0 if g is None else places[id(p)] for p, g in zip(parameters, grads, strict=True)]
        backend = backend_on(factors.device) if isinstance(factors, torch.Tensor) else NUMPY
        factors = entries(factors, own, backend)
    return Verdict(grads, factors, False, handover.report)


def _firsts(grads: Sequence[torch.Tensor | None]) -> list[int]:
    """For each gradient, the place at which the rules saw it: its own, or an earlier twin's.

    Once they are collected, gradients that start at one address are the same.
    """
    places: dict[Hashable, int] = {}
    return [places.setdefault(_identity(grad), index) for index, grad in enumerate(grads)]


def _identity(grad: torch.Tensor | None) -> Hashable:
    return (grad.device, grad.data_ptr()) if grad is not None and has_memory(grad) else id(grad)


def _unscale(
    scaling: Scaling, grads: Sequence[torch.Tensor | None], gradients: Gradients
) -> Unscale | None:
    if scaling.scale is None and scaling.found_inf is None:
        return None
    backend = gradients.kernels.backend
    most = backend.constant(tuple(1.0 if g is None else torch.finfo(g.dtype).max for g in grads))
    factor = 1 / _number(scaling.scale, 1.0, backend)
    return Unscale(factor, most, most, overflowed=_number(scaling.found_inf, 0.0, backend) != 0)


def _number(value: torch.Tensor | None, absent: float, backend: ArrayBackend) -> Array:
    if not isinstance(value, torch.Tensor):  # with no gradients, a scaler's sum of flags is 0
        return backend.full((), absent)
    return moved(value.reshape(()), backend)


def _report(outcome: Outcome, unscale: Unscale) -> Report:
    def fetch() -> dict[str, object]:
        fields, (overflowed,) = outcome.fetch(unscale.overflowed)
        return {**fields, "reason": "nonfinite"} if overflowed else fields

    return Report(fetch)
