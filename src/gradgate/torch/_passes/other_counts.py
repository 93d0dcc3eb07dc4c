"""What else a loss may be a mean of, beside the count that its batch is given.

Each further mean in a sum has a count of its own. Where an operator hides the count, the elements
of its gradient that are not 0 stand in for it, since what a mask leaves out gets no gradient.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from gradgate.torch._gradients.dtensors import local
from gradgate.torch._passes import masks, nodes
from gradgate.torch._passes.compiled_nodes import StandIn
from gradgate.torch._passes.counts import Reduction, reduction_at
from gradgate.torch._passes.nodes import Edge

_MAX_NODES = 64
_TAKE_CONSTANTS = nodes.LOSSES | {"Add", "Sub", "Mul", "Div"}


class Doubt(IntEnum):
    """Why a batch's count may not be that of its whole loss."""

    SEVERAL = 0
    """The loss has further means."""
    NO_MEAN = 1
    """It is some function of the batch's sums, such as a root, or its weights were normalised."""
    HIDDEN = 2
    """A custom function or a checkpoint hides a count."""
    UNKNOWN = 3
    """So it does, and nothing stands in for that count."""


class OtherCounts:
    """Of one pass. Make it before the backward pass, which may add to ``counts``."""

    def __init__(self, losses: Sequence[torch.Tensor]) -> None:
        self.device, self.doubt = losses[0].device, Doubt.SEVERAL
        self.counts: list[float | torch.Tensor] = []
        waiting: list[Edge] = [(each.grad_fn, each.output_nr) for each in losses if each.grad_fn]
        for index in range(_MAX_NODES):
            if waiting and (edge := waiting.pop(0))[0] is not None:
                if (found := reduction_at(edge)) is None:
                    waiting += self._note_unread(edge[0], is_first=not index)
                else:
                    self._note_read(found, is_first=not index)
                    waiting += found.others

    def _note_read(self, found: Reduction, is_first: bool) -> None:
        if found.is_zero or found.is_doubtful or not _sees_the_batch(found.node):
            return
        if nodes.kind(found.node) == "Sum" and not found.is_divided:
            if is_first and (count := masks.estimate_if_normalised(found.node)) is not None:
                self.counts.append(count)
                self.doubt = Doubt.NO_MEAN
        elif not is_first and found.divisor is not None:
            self.counts.append(found.divisor)

    def _note_unread(self, node: Any, is_first: bool) -> Iterable[Edge]:
        """Returns the terms under it."""
        terms = [e for e in node.next_functions if e[0] is not None and nodes.is_one_number(*e)]
        if not _sees_the_batch(node):
            return ()
        if is_first:
            self.doubt = Doubt.NO_MEAN
        if (reducer := _hidden_reducer(node)) is None:
            return terms
        edges = reducer.next_functions
        if wide := [place for place, edge in enumerate(edges) if _is_activation(edge)]:
            reducer.register_hook(partial(_count_gradient, self.counts, wide[0]))
        if wide or terms or is_first:
            self.doubt = max(self.doubt, Doubt.HIDDEN if wide or terms else Doubt.UNKNOWN)
        return terms


def _hidden_reducer(node: Any) -> Any:
    """For a node that hides a count, the one whose inputs' gradients show what is counted."""
    if isinstance(node, StandIn):
        return None
    if isinstance(node, BackwardCFunction) or nodes.kind(node) in nodes.LOSSES:
        return node
    if not nodes.is_divided_by_number(node):
        return None
    # A checkpoint has packed the divisor. The mask is applied just before the sum.
    (total,) = nodes.inputs(node)
    if nodes.kind(total) == "Sum":
        (masking,) = nodes.inputs(total)
        return masking if nodes.inputs(masking) else None
    return total if nodes.kind(total) in nodes.LOSSES else None


def _is_activation(edge: Edge) -> bool:
    is_computed = edge[0] is not None and nodes.kind(edge[0]) != "AccumulateGrad"
    return is_computed and not nodes.is_one_number(*edge)


def _count_gradient(counts: list[Any], place: int, gradients: Any, _: Any) -> None:
    if (gradient := gradients[place]) is not None and gradient.layout == torch.strided:
        values = local(gradient.detach())
        if values.is_floating_point():  # the norm needs no temporary on a device
            dtype = torch.promote_types(values.dtype, torch.float32)
            counts.append(torch.linalg.vector_norm(values, 0, dtype=dtype))


def _sees_the_batch(node: Any) -> bool:
    """Unlike a penalty on the weights, whose small graph takes in no data."""
    waiting, seen = [node], {node}
    while waiting and len(seen) < _MAX_NODES:
        kind, below = nodes.kind(each := waiting.pop()), nodes.inputs(each)
        takes_data = len(below) < len(each.next_functions) and kind not in _TAKE_CONSTANTS
        is_opaque = isinstance(each, StandIn) and not below
        if takes_data or is_opaque or kind.startswith(("Embedding", "Index", "CompiledFunction")):
            return True
        waiting += (new := [found for found in below if found not in seen])
        seen.update(new)
    return bool(waiting)
