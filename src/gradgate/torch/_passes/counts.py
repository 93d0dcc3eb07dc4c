"""What a loss is a mean of, read off the top of its autograd graph without waiting for a device."""

from __future__ import annotations

import math
from collections import deque
from typing import Any, NamedTuple

import torch

from gradgate.torch._gradients.dtensors import whole
from gradgate.torch._passes import nodes
from gradgate.torch._private import without_dispatch_modes

_PASSES_THROUGH = nodes.RESHAPES | {"Neg", "Rsub"}
_WRAPPERS = {"_DDPSink", "BackwardHookFunction"}
_SELECTIONS = nodes.MASKS | {"Index", "MaskedSelect", "Slice", "Expand"}
_MAX_DEPTH, _MAX_TERMS = 16, 4096


class Reduction(NamedTuple):
    """The node that makes one number of a batch's many."""

    node: Any
    elements: int
    divisor: float | torch.Tensor | None
    """What their sum is divided by, or None for a plain sum. A tensor is not on the CPU."""
    is_zero: bool = False
    """Whether it is a sum times 0, which is the usual loss of a batch with no targets."""


def reduction_of(loss: torch.Tensor) -> Reduction | None:
    """None if the graph does not show it. A sum of several means has that of the first."""
    return _read((loss.grad_fn, loss.output_nr), 0)


def form_of(reduction: Reduction) -> tuple[str, torch.Tensor | None]:
    """What tells unlike losses apart: the operator that is reduced, and the nearest leaf."""
    node = reduction.node
    if nodes.kind(node) not in nodes.LOSSES:
        node = _first_input(node)
        while nodes.kind(node) in _SELECTIONS:
            node = _first_input(node)
    waiting, seen = deque([node]), {node}
    while waiting:
        if nodes.kind(each := waiting.popleft()) == "AccumulateGrad":
            return nodes.kind(node).removesuffix("2D"), each.variable
        waiting += (new := [found for found in nodes.inputs(each) if found not in seen])
        seen.update(new)
    return nodes.kind(node).removesuffix("2D"), None


def _read(edge: tuple[Any, int], depth: int) -> Reduction | None:
    node, output = edge
    if node is None or depth > _MAX_DEPTH:
        return None
    kind = nodes.kind(node)
    if kind in nodes.LOSSES:
        return _of_named_loss(node, kind)
    if kind in ("Mean", "Sum"):
        return _of_elements(node, kind, depth)
    if kind in ("Add", "Sub"):
        return _of_terms(node, depth)
    if kind in ("Mul", "Div"):
        return _of_product(node, kind, depth)
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    if kind in _WRAPPERS:  # which return their inputs
        edges = [e for e in [*edges[output : output + 1], *edges] if _is_one_number(*e)]
    elif kind not in _PASSES_THROUGH:
        return None
    return _read(edges[0], depth + 1) if edges else None


def _of_named_loss(node: Any, kind: str) -> Reduction | None:
    shape = nodes.output_shape(*next(edge for edge in node.next_functions if edge[0] is not None))
    elements = math.prod(shape)
    if kind in nodes.BY_CLASS:
        elements //= max(shape[min(1, len(shape) - 1)], 1)
    if not nodes.is_mean(node):
        return Reduction(node, elements, None)
    if kind not in nodes.BY_CLASS:
        return Reduction(node, elements, elements)
    count = _as_count(nodes.saved(node, "total_weight"))
    return None if count is None else Reduction(node, elements, count)


def _of_elements(node: Any, kind: str, depth: int) -> Reduction | None:
    shape = nodes.input_shape(node)
    if shape and 0 not in nodes.reduced_axes(node):
        return None  # within the row of a batch that has only one
    if not shape and (inner := _read(node.next_functions[0], depth + 1)):
        return inner
    elements = math.prod(shape)
    return Reduction(node, elements, elements if kind == "Mean" else None)


def _of_terms(node: Any, depth: int) -> Reduction | None:
    """The first mean among the terms, or else the first sum if all are sums."""
    terms = []
    for edge in _terms(node)[0]:
        if edge[0] is not None:
            terms.append(term := _read(edge, depth + 1))
            if term is not None and term.divisor is not None:
                return term
    return None if None in terms else next((t for t in terms if t and not t.is_zero), terms[0])


def _terms(node: Any) -> tuple[list[Any], bool]:
    """The edges of ``a + b + c`` in order, and whether it starts from a number, as ``sum`` does."""
    later: list[Any] = []
    while True:
        first, *second = node.next_functions
        later += [edge for edge in second if edge[0] is not None]
        if nodes.kind(first[0]) != "Add" or len(later) > _MAX_TERMS:
            return [first, *later[::-1]], len(nodes.inputs(node)) == 1
        node = first[0]


def _of_product(node: Any, kind: str, depth: int) -> Reduction | None:
    first, second = (*node.next_functions, (None, 0))[:2]
    if first[0] is not None and second[0] is not None:
        # Such as a learned weight of a task. A ratio of two sums is no mean.
        terms = (_read(edge, depth + 1) for edge in ([first, second] if kind == "Mul" else [first]))
        return next((term for term in terms if term and term.divisor is not None), None)
    if kind == "Div" and first[0] is None:
        return None
    edge, name = (first, "other") if first[0] is not None else (second, "self")
    number = _as_count(nodes.saved(node, name))
    if kind == "Div" and nodes.kind(edge[0]) == "Add" and isinstance(number, float):
        terms_of_sum, starts_from_number = _terms(edge[0])
        if starts_from_number and len(terms_of_sum) == number:  # sum(losses) / len(losses)
            return Reduction(edge[0], int(number), number)
    if (inner := _read(edge, depth + 1)) is None:
        return None
    if kind == "Mul":
        return _times(inner, number)
    if inner.divisor is not None or inner.is_zero:
        return inner
    if number is None:
        return None
    is_empty = isinstance(number, float) and number <= 1 and _sums_nothing(inner)
    return inner._replace(divisor=0.0 if is_empty else number)


def _times(inner: Reduction, factor: Any) -> Reduction:
    if not isinstance(factor, float):
        return inner
    if inner.divisor is None:
        if not factor:
            return inner._replace(is_zero=True)
        count = round(1 / factor)
        is_mean = 1 < count == inner.elements and abs(count * factor - 1) < 1e-6
        return inner._replace(divisor=float(count)) if is_mean else inner
    is_a_sum_again = isinstance(inner.divisor, int | float) and factor == inner.divisor != 1
    return inner._replace(divisor=None) if is_a_sum_again else inner


def _sums_nothing(total: Reduction) -> bool:
    """For a count that has been clamped to 1, or has had an epsilon added."""
    below = _first_input(total.node)
    if nodes.kind(total.node) != "Sum" or nodes.kind(below) != "Mul" or not total.elements:
        return not total.elements
    masks = [nodes.saved(below, name) for name in ("self", "other")]
    return any(m is not None and m.is_cpu and not m.requires_grad and not m.any() for m in masks)


def _as_count(value: Any) -> float | torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            return None
        if not (value := whole(value)).is_cpu:
            return value.detach().reshape(())
        with without_dispatch_modes():  # which would get a Python number in the tensor's place
            value = value.item()
    return float(value) if isinstance(value, int | float) and 0 <= value < math.inf else None


def _first_input(node: Any) -> Any:
    return next((following for following, _ in node.next_functions if following is not None), None)


def _is_one_number(node: Any, output: int) -> bool:
    return math.prod(nodes.output_shape(node, output)) == 1
