"""From a decided update to written weights: plan every job first, then run them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import repeat
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradgate._core.arrays import Array, ArrayBackend
from gradgate.torch._gate.stepper import torn
from gradgate.torch._gate.update import Update
from gradgate.torch._gradients.collect import grads_of
from gradgate.torch.optim import _state
from gradgate.torch.optim._factors import factors_for
from gradgate.torch.optim._formulas import Formula
from gradgate.torch.optim._layout import Layout
from gradgate.torch.optim._options import Group
from gradgate.torch.optim._plan import StepPart, moved
from gradgate.torch.optim._rows import SkipFlag, at
from gradgate.torch.optim._sums import OptimizerSums
from gradgate.torch.optim._trust import trust_ratios

Job: TypeAlias = tuple[Group, StepPart, Array]


def plan(
    optimizer: torch.optim.Optimizer,
    layout: Layout,
    formulas: Sequence[Formula],
    adapts: Callable[[Group], bool],
    update: Update,
    left_out: Collection[int] = (),
) -> list[Job]:
    """Each part with its group and its factors. Any refusal comes here, before a write."""
    own = update.sums if isinstance(update.sums, OptimizerSums) else None  # None under a gate
    # Duplicate gradients of tied weights are None in the sums, and must be read anew.
    is_current = own is not None and all(map(operator.is_not, own.grads, repeat(None)))
    all_grads = update.sums.grads if is_current else grads_of(layout.parameters)
    seen = None if own is None else own.seen
    all_factors = factors_for(update, layout.parameters, all_grads)
    if left_out:  # these are the ids of parameters that are stepped in float32
        pairs = zip(layout.parameters, all_grads, strict=True)
        all_grads, seen = [None if id(p) in left_out else grad for p, grad in pairs], None
    names, may_skip = layout.names.first, update.skip is not False
    jobs, earlier = [], 0
    for group, formula, members, planner in zip(
        optimizer.param_groups, formulas, layout.members, layout.planners, strict=True
    ):
        indices, parameters, grads = _present(members, layout.parameters, all_grads)
        if not indices:
            continue
        rows = _state.rows_of(parameters, grads, optimizer.state, formula, group["kahan"], earlier)
        earlier += len(indices)
        factors = -all_factors if group.get("maximize") else all_factors
        parts = planner.parts(
            formula,
            rows,
            indices,
            names,
            adapts=adapts(group),
            may_skip=may_skip,
            seen=seen,
        )
        jobs += [(group, part, part.share(factors)) for part in parts]
    # The largest temporaries come first, so that memory runs out before a write if it does.
    return sorted(jobs, key=lambda job: -job[1].nbytes)


def run(
    optimizer: torch.optim.Optimizer,
    parameters: Sequence[Tensor],
    jobs: Sequence[Job],
    adapts: Callable[[Group], bool],
    update: Update,
) -> None:
    """Write the weights, and note on ``update`` how far that got."""
    trusts: Iterator[Array | None] = iter(())
    # Even with no job: on shards, the other ranks wait for this one's part of the norms.
    if any(map(adapts, optimizer.param_groups)):
        adapting = [(part, factors) for group, part, factors in jobs if adapts(group)]
        trusts = iter(trust_ratios(parameters, adapting))

    skips: dict[Any, SkipFlag] = {}
    for group, part, factors in jobs:
        rates = _rates(group["lr"], next(trusts) if adapts(group) else None, part)
        backend = part.steps.backend
        if update.skip is not False and backend.device not in skips:
            skips[backend.device] = SkipFlag(_flag(update.skip, backend))
        written = at(parameters, part.indices)
        # Autograd must learn of the writes, or it would differentiate through stale values.
        torch.autograd.graph.increment_version(written)
        try:
            part.steps.step(factors, rates, skips.get(backend.device))
        except BaseException:
            if part.steps.begun:
                update.torn = torn(type(optimizer).__name__, update, written)
            raise
        update.stepped_parameters += written  # in case a later part, a hook or a wrapper fails


def _present(
    members: range, parameters: Sequence[Tensor], grads: Sequence[Any]
) -> tuple[Sequence[int], Sequence[Tensor], Sequence[Tensor]]:
    """The places, parameters and gradients of those members that have a gradient."""
    span = slice(members.start, members.stop)
    if all(map(operator.is_not, grads[span], repeat(None))):
        return members, parameters[span], grads[span]
    indices = [i for i in members if grads[i] is not None]
    return indices, [parameters[i] for i in indices], [grads[i] for i in indices]


def _rates(lr: float | Tensor, trust: Array | None, part: StepPart) -> Array:
    rate = part.take(lr.reshape(())) if isinstance(lr, Tensor) and not lr.is_cpu else float(lr)
    return part.take(rate if trust is None else rate * trust)


def _flag(skip: Array, backend: ArrayBackend) -> Array:
    return skip if skip.device == backend.device else moved(skip, backend) != 0
