"""The numbers by which a loss has been multiplied and divided, read off the top of its graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from gradgate.torch._passes import nodes
from gradgate.torch._passes.rows import guess_rows
from gradgate.torch._private import without_dispatch_modes

_SUMS = ("Add", "Sub")
_MAX_NODES = 256


class Factor(NamedTuple):
    """A number, or a tensor of one element that has no gradient."""

    value: Any
    divides: bool

    def is_near(self, number: Any) -> bool:
        """This waits if either is on a device."""
        with without_dispatch_modes():  # which would get a Python number in the tensor's place
            return abs(float(self.value) - float(number)) <= 1e-6 * float(number)

    def is_tensor(self, tensor: Any) -> bool:
        both = isinstance(self.value, torch.Tensor) and isinstance(tensor, torch.Tensor)
        return both and self.value.data_ptr() == tensor.data_ptr()


class Summand(NamedTuple):
    """One of the things that a loss adds up."""

    factors: tuple[Factor, ...]
    node: Any

    @property
    def is_mean(self) -> bool:
        kind = nodes.kind(self.node)
        is_named = kind == "Mean" or (kind in nodes.LOSSES and nodes.is_mean(self.node))
        return is_named or any(factor.divides for factor in self.factors)


def terms_of(loss: torch.Tensor) -> Iterator[Summand]:
    waiting = [Summand((), loss.grad_fn)] if loss.grad_fn else []
    for _ in range(_MAX_NODES):
        if not waiting:
            return
        term = _below_factors(waiting.pop())
        if nodes.kind(term.node) in (*_SUMS, "Sum", "Stack"):
            waiting += (term._replace(node=node) for node in nodes.inputs(term.node))
        elif nodes.kind(term.node) == "_DDPSink":  # which hands on all the model's outputs
            edges = (edge for edge in term.node.next_functions if edge[0] is not None)
            waiting += (term._replace(node=e[0]) for e in edges if not nodes.output_shape(*e))
        else:
            yield term


def is_divided_by_literal(loss: torch.Tensor, window: int, batch: Any) -> bool:
    """Whether a mean ends in ``/ 4``, in windows of 4. It raises if the 4 may be anything else."""
    factors, node = _below_factors(Summand((), loss.grad_fn))
    if window == 1 or not factors or window <= _addends(node):  # as in (a + b) / 2
        return False
    outer, rest = factors[0], Summand(factors[1:], node)
    is_on_host = not isinstance(outer.value, torch.Tensor) or outer.value.is_cpu
    if not (is_on_host and outer.is_near(window if outer.divides else 1 / window)):
        return False
    if not (rest.is_mean or nodes.kind(node) in _SUMS):
        return False
    if not outer.divides:  # a coefficient, as in 0.25 * focal.mean()
        return False
    may_be_rows = bool(rest.factors) and guess_rows(batch) == window
    if window > 2 and not may_be_rows:
        return True
    raise ValueError(
        f"compute_loss divides a mean by {window}, which is also gradient_accumulation_steps, and "
        "GateCallback cannot tell whether it does so for the accumulation. If so, remove the "
        "division, as the callback gives each batch its share. If it is a part of the loss, apply "
        "it before the mean is taken."
    )


def _below_factors(term: Summand) -> Summand:
    factors, node = term
    while len(inputs := nodes.inputs(node) if node else []) == 1:
        if (kind := nodes.kind(node)) in ("Mul", "Div"):
            is_first = node.next_functions[0][0] is not None
            value = nodes.saved(node, "other" if is_first else "self")
            if value is None or (kind == "Div" and not is_first):
                break
            if not isinstance(value, torch.Tensor) or value.numel() == 1:
                factors = (*factors, Factor(value, kind == "Div"))
        elif kind not in nodes.RESHAPES | {"Neg"}:
            break
        node = inputs[0]
    return Summand(factors, node)


def _addends(node: Any) -> int:
    count = 1
    while nodes.kind(node) == "Add" and len(inputs := nodes.inputs(node)) == 2:
        count, node = count + 1, inputs[0]
    return count
