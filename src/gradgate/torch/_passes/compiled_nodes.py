"""Autograd's nodes for the top of a loss of which ``torch.compile`` has made a single node.

With these stand-ins, one reader serves compiled and eager losses. Nearly all that they are made
from is private to PyTorch, so a graph that is not as expected stays the one node that it was.
"""

from __future__ import annotations

import math
from contextlib import suppress
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from gradgate.torch._passes import nodes
from gradgate.torch._passes.compiled_steps import Step, StepFinder, is_pointwise
from gradgate.torch._passes.nodes import Edge

_WITH_TANGENT = {"non_alias", "unsafe_view_alias", "custom_function_view"}


def unpacked(node: Any, output: int) -> Edge | None:
    """The edge to what made this output of a compiled function."""
    with suppress(AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        if not nodes.has_plain_tensors(node):
            return None
        if (graph := _graphs.get(function := node._forward_cls)) is None:
            graph = _graphs[function] = _Graph(function)
        call = _Call(node, graph)
        if output not in graph.steps:
            graph.steps[output] = None  # if it fails, it is not tried again
            finder = StepFinder(graph.sizes, call.weights(), call.value_of, call.shape_of)
            graph.steps[output] = finder.of_number(graph.tangents[output])
        return call.edge_to(graph.steps[output])
    return None


class _Graph:
    """The backward graph of one compiled function."""

    def __init__(self, function: Any) -> None:
        info, meta = function._lazy_backward_info, function.metadata
        graph = (getattr(info, "bw_module", None) or info.bw_module_fn()).graph
        inputs = [each for each in graph.nodes if each.op == "placeholder"]
        self.places = {each: index for index, each in enumerate(inputs)}
        self.sizes = set(inputs[: meta.num_symints_saved_for_bw])
        self.steps: dict[int, Step | int | None] = {}
        tangents = [each for each in inputs if each.name.startswith("tangents")]
        mutated = [meta.input_info[index] for index in meta.mutated_inp_runtime_indices]
        has_tangent = [each.mutates_data and each.requires_grad for each in mutated] + [
            each.output_type.name in _WITH_TANGENT
            and getattr(each, "requires_grad_for_backward", each.requires_grad)
            for each in meta.output_info
        ]
        has_tangent += [True] * meta.num_intermediate_bases
        self.tangents: list[Any] = []
        """By the outputs of the function."""
        if sum(has_tangent) == len(tangents):
            self.tangents = [tangents.pop(0) if has else None for has in has_tangent]


_graphs: WeakKeyDictionary[type, _Graph] = WeakKeyDictionary()


class _Call:
    """One call of a compiled function, with what it has saved for its backward pass."""

    def __init__(self, node: Any, graph: _Graph) -> None:
        self.node, self._places = node, graph.places
        self._saved = [*node.symints, *node.saved_tensors]
        self._saved += getattr(node, "_tensors_no_vc_check", ())

    def edge_to(self, step: Step | int | None) -> Edge:
        if isinstance(step, Step):
            return _stand_in(step.kind)(step, self), 0
        return (None, 0) if step is None else self._inputs.get(step, (None, 0))

    @cached_property
    def _inputs(self) -> dict[int, Edge]:
        """By its place, the edge of each input that has a gradient."""
        edges = [edge for edge in self.node.next_functions if edge[0] is not None]
        places = [place for place, needs in enumerate(self.node.needs_input_grad) if needs]
        return dict(zip(places, edges, strict=True)) if len(places) == len(edges) else {}

    def weights(self) -> set[int]:
        """The places of the inputs that are parameters."""
        leaves = {place: getattr(edge[0], "variable", None) for place, edge in self._inputs.items()}
        return {place for place, leaf in leaves.items() if isinstance(leaf, torch.nn.Parameter)}

    def value_of(self, item: Any) -> Any:
        with torch.no_grad():
            return map_arg(item, self._worked_out)

    def shape_of(self, node: Node) -> tuple[int, ...]:
        """An elementwise operator is not run for it."""
        if is_pointwise(node):
            return tuple(torch.broadcast_shapes(*map(self.shape_of, node.all_input_nodes)))
        return tuple(getattr(self.value_of(node), "shape", ()))

    def _worked_out(self, node: Node) -> Any:
        if node.op == "placeholder":
            return self._saved[self._places[node]]
        if node.op == "get_attr":
            return getattr(node.graph.owning_module, str(node.target))
        arguments, options = map_arg((node.args, node.kwargs), self._worked_out)
        return node.target(*arguments, **options)  # type: ignore[operator]


class StandIn:
    """It has what ``nodes`` reads of a real node."""

    def __init__(self, step: Step, call: _Call) -> None:
        self._step, self._call, self.compiled = step, call, call.node

    @cached_property
    def next_functions(self) -> list[Edge]:
        return list(map(self._call.edge_to, self._step.inputs))

    @property
    def _input_metadata(self) -> list[Any]:
        like = self._step.like
        return [SimpleNamespace(shape=self._call.shape_of(like) if like else ())]

    def proves_a_sum(self, loss: torch.Tensor, factor: float) -> bool:
        """For a squared error that was taken for a mean. It waits, once for each compiled graph.

        Its errors ``d`` are saved as ``2d`` for a sum and as ``2d / n`` for a mean. So a quarter of
        their squares adds up to the term itself, or to one that is ``n`` times too small.
        """
        if (saved := self._step.saved.get("errors")) is None:
            return False
        errors = self._call.value_of(saved)
        term = errors.float().square().sum().item() / 4 * factor
        if not (0 < term < math.inf and math.isfinite(total := loss.item())):
            return False
        del self._step.saved["errors"]
        if is_sum := errors.numel() > 1 and abs(total) < term * errors.numel() ** 0.5:
            self._step.saved["reduction"] = None
        return bool(is_sum)

    def __getattr__(self, name: str) -> Any:
        if (key := name.removeprefix("_saved_")) not in self._step.saved:
            raise AttributeError(name)
        return self._call.value_of(self._step.saved[key])


@cache
def _stand_in(kind: str) -> type[StandIn]:
    return type(f"{kind}Backward", (StandIn,), {})
