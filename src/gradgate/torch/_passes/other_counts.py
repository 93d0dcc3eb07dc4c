"""What else a loss may be a mean of, beside the count that its batch is given.

Each further mean in a sum has a count of its own. Where an operator hides the count, the elements
of its gradient that are not 0 stand in for it, since what a mask leaves out gets no gradient.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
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


class OtherCounts:
    """Of one pass. Make it before the backward pass, which may add to ``counts``."""

    def __init__(self, losses: Sequence[torch.Tensor]) -> None:
        self.device = losses[0].device
        self.counts: list[float | torch.Tensor] = []
        self.is_hidden = False
        """Whether any of them stands in for a count."""
        self.is_unknown = False
        """Whether nothing even stands in for the first loss's count."""
        waiting: list[Edge] = [(loss.grad_fn, loss.output_nr) for loss in losses]
        waiting, self._is_first = [edge for edge in waiting if edge[0] is not None], True
        for _ in range(_MAX_NODES):
            if waiting and (edge := waiting.pop(0))[0] is not None:
                found = reduction_at(edge)
                waiting += self._look_below(edge[0]) if found is None else self._note(found)
                self._is_first = False

    def _note(self, found: Reduction) -> Iterable[Edge]:
        is_bare_sum = nodes.kind(found.node) == "Sum" and not found.is_divided
        if found.is_zero or not _sees_the_batch(found.node):
            return found.others
        if found.divisor is None and self.is_hidden:  # which a hidden count may divide
            self._look_below(nodes.inputs(found.node)[0] if is_bare_sum else found.node)
        elif is_bare_sum and self._is_first:
            if (count := masks.estimate_if_normalised(found.node)) is not None:
                self.counts.append(count)
                self.is_hidden = True
        elif not (self._is_first or found.divisor is None or found.is_doubtful or is_bare_sum):
            self.counts.append(found.divisor)
        return found.others

    def _look_below(self, node: Any) -> Iterable[Edge]:
        """The terms under a node that shows no count. One that takes many elements is watched."""
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        inner = [edge for edge in edges if nodes.kind(edge[0]) != "AccumulateGrad"]
        terms = [edge for edge in inner if nodes.is_one_number(*edge)]
        if isinstance(node, StandIn) or not _sees_the_batch(node):
            return terms
        self.is_hidden = True
        if wide := [edge for edge in inner if edge not in terms]:
            place = node.next_functions.index(wide[0])
            node.register_hook(partial(_count_gradient, self.counts, place))
        elif self._is_first and not terms and isinstance(node, BackwardCFunction):
            self.is_unknown = True
        return terms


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
        is_opaque = isinstance(each, BackwardCFunction | StandIn) and not below
        if takes_data or is_opaque or kind.startswith(("Embedding", "Index", "CompiledFunction")):
            return True
        waiting += (new := [found for found in below if found not in seen])
        seen.update(new)
    return bool(waiting)
