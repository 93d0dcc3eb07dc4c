"""What a loss is a mean of, read off the top of its autograd graph without waiting for a device."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from gradgate.torch._gradients.dtensors import whole
from gradgate.torch._passes import masks, nodes
from gradgate.torch._passes.compiled_nodes import StandIn, unpacked
from gradgate.torch._passes.nodes import Edge
from gradgate.torch._private import without_dispatch_modes

_PASSES_THROUGH = nodes.RESHAPES | {
    "Neg",
    "Rsub",
    "NanToNum",
    "Clamp",
    "ClampMin",
    "ClampMax",
    "Where",
}
_WRAPPERS = {"_DDPSink", "BackwardHookFunction"}
_SELECTIONS = nodes.MASKS | {"Index", "MaskedSelect", "Slice", "Expand"}
_CUTS = {"Select", "Unbind", "Slice", "Index", "IndexSelect", "MaskedSelect", "Gather"}
_CUTS |= {"Split", "SplitWithSizes", "Mul", "MaskedFill", "Where"}
_INNER_PRODUCTS = {"Dot", "Mv", "Mm", "Bmm", "Nansum"}
_COMPILED = "CompiledFunction"
_NARROW = {each: torch.empty((), dtype=each, device="meta") for each in (torch.half, torch.uint8)}
_MAX_DEPTH, _MAX_TERMS = 16, 4096


class Reduction(NamedTuple):
    """The node that makes one number of a batch's many."""

    node: Any
    elements: int
    divisor: float | torch.Tensor | None
    """What their sum is divided by, or None for a plain sum. A tensor is not on the CPU."""
    is_zero: bool = False
    """Whether it is a sum times 0, which is the usual loss of a batch with no targets."""
    is_divided: bool = False
    """Whether it is a sum that the user has divided, perhaps in several steps."""
    is_doubtful: bool = False
    """Whether it may be a penalty, whose divisor is no count of the batch's."""
    may_hide_count: bool = False
    """Whether it is a bare ``mean`` or ``sum``, so that a mask below it may hold the count."""
    reciprocal: int = 0
    """For a sum times ``1 / n``, that ``n``. It may be a count, or a mere coefficient."""
    others: tuple[Edge, ...] = ()
    """The other terms of a loss that is a sum."""
    factor: float = 1.0
    """The product of the plain numbers by which the loss multiplies a stand-in."""

    @property
    def autograd_node(self) -> Any:
        """For a stand-in, that of the compiled function."""
        return self.node.compiled if isinstance(self.node, StandIn) else self.node

    @property
    def may_be_sum(self) -> bool:
        """Also for one that is multiplied by 1 or by a half."""
        return self.divisor is None or (self.is_doubtful and self.divisor in (1, 2))


def reduction_of(loss: torch.Tensor) -> Reduction | None:
    """None if the graph does not show it. A sum of several means has that of the first."""
    found = reduction_at(edge := (loss.grad_fn, loss.output_nr))
    if found and isinstance(found.node, StandIn) and found.node.proves_a_sum(loss, found.factor):
        return reduction_at(edge)
    return found


def reduction_at(edge: Edge) -> Reduction | None:
    found = _read(edge, 0)
    return found if found is None or found.divisor is None else unfolded(found)


def unfolded(found: Reduction) -> Reduction:
    """With any count that is folded into its mask. On a device a masked sum then has at least 1."""
    if not found.may_hide_count:
        return found
    return _counted(found, masks.count_if_folded(found.node, float(found.divisor or 1)))


def form_of(reduction: Reduction) -> tuple[str, torch.Tensor | None]:
    """What tells unlike losses apart: the operator that is reduced, and the nearest leaf."""
    node = reduction.autograd_node
    if nodes.kind(node) == _COMPILED:  # whose inputs are in the order in which it uses them
        leaves = [each.variable for each in nodes.inputs(node) if hasattr(each, "variable")]
        return _COMPILED, leaves[-1] if leaves else None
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


def _read(edge: Edge, depth: int) -> Reduction | None:
    node, output = edge
    if node is None or depth > _MAX_DEPTH:
        return None
    kind = nodes.kind(node)
    if kind in nodes.LOSSES:
        return _of_named_loss(node, kind)
    if kind in ("Mean", "Sum"):
        return _of_elements(node, kind, depth)
    if kind in ("Add", "Sub"):
        return _first_mean(_terms(node)[0], depth)
    if kind in ("Mul", "Div"):
        return _of_product(node, kind, depth)
    if kind == _COMPILED:
        inner = unpacked(node, output)
        return inner and _read(inner, depth + 1)
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    if kind in _WRAPPERS:  # which return their inputs
        edges = [e for e in [*edges[output : output + 1], *edges] if nodes.is_one_number(*e)]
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
    elements, below = math.prod(shape), _first_input(node)
    divisor = _as_count(nodes.saved(below, "other")) if nodes.is_divided_by_number(below) else None
    while nodes.kind(below) in nodes.RESHAPES | {"Mul", "Neg"} and len(nodes.inputs(below)) == 1:
        below = _first_input(below)
    if nodes.kind(below) == "Stack" and len(below.next_functions) == elements:
        edges = list(below.next_functions)
        return _of_list(edges, depth) if kind == "Mean" else _first_mean(edges, depth)
    if nodes.kind(below) == "Mean" and 0 in (axes := nodes.reduced_axes(below)):
        rows = math.prod(nodes.input_shape(below)[axis] for axis in axes)
        return Reduction(below, rows * elements, rows * elements if kind == "Mean" else rows)
    if kind == "Mean" and divisor is not None and _is_sum_over_rows(total := _first_input(below)):
        return Reduction(total, math.prod(nodes.input_shape(total)), divisor * elements)
    if kind == "Sum":
        is_bare = divisor is None
        return Reduction(node, elements, divisor, is_divided=not is_bare, may_hide_count=is_bare)
    return Reduction(node, elements, elements, is_doubtful=_is_penalty(below), may_hide_count=True)


def _is_penalty(node: Any) -> bool:
    """Whether it is the square or the magnitude of a weight."""
    leaf = _first_input(node) if nodes.kind(node) in ("Pow", "Abs") else None
    return isinstance(getattr(leaf, "variable", None), torch.nn.Parameter)


def _counted(found: Reduction, count: torch.Tensor | None) -> Reduction:
    if (divisor := _as_count(count)) is None:
        return found
    return found._replace(divisor=divisor, may_hide_count=False)


def _is_sum_over_rows(node: Any) -> bool:
    return nodes.kind(node) == "Sum" and 0 in nodes.reduced_axes(node)


def _first_mean(edges: Sequence[Any], depth: int) -> Reduction | None:
    """Among the terms of a sum. If none is a mean, and all are sums, the first of those."""
    terms = []
    for index, edge in enumerate(edges):
        if edge[0] is not None:
            terms.append(term := _read(edge, depth + 1))
            if term is not None and term.divisor is not None and not term.is_doubtful:
                return term._replace(others=(*term.others, *edges[:index], *edges[index + 1 :]))
    if not terms or None in terms:
        return None
    counted = (term for term in terms if term and not term.is_zero)
    return min(counted, key=lambda term: term.divisor is None, default=terms[0])


def _of_list(edges: Sequence[Any], depth: int) -> Reduction | None:
    """The mean of a list of losses: one for each sample, or else for each head or step of time.

    Samples have the same head and operator, and are not cut out along a later axis.
    """
    ends = [edge for edge in edges if edge[0] is not None]
    first, last = (_read(edge, depth + 1) for edge in (ends[0], ends[-1]))
    if first is not None and first.divisor is not None:
        forms = [(name, id(head)) for name, head in map(form_of, (first, last or first))]
        if forms[0] != forms[1] or last is None or _see_the_same_rows(first.node, last.node):
            return first._replace(others=(*first.others, *ends[1:]))
        if _is_cut_across_rows(first.node):
            return Reduction(first.node, first.elements * len(edges), first.divisor * len(edges))
    return Reduction(first.node if first else ends[0][0], len(edges), len(edges))


def _see_the_same_rows(first: Any, second: Any) -> bool:
    """Whether two losses come from one tensor with no indexing, as at two temperatures."""

    def sources(node: Any) -> Iterator[Any]:
        for _ in range(_MAX_DEPTH):
            node = _first_input(node)
            if node is None or nodes.kind(node) in _CUTS | {"AccumulateGrad"}:
                return
            yield node

    return first is not second and not set(sources(first)).isdisjoint(sources(second))


def _is_cut_across_rows(node: Any) -> bool:
    """Whether the indexing that leads up to a loss is all along later axes, as in ``x[:, t]``."""
    found = False
    for _ in range(_MAX_DEPTH):
        if (node := _first_input(node)) is None or nodes.kind(node) == "AccumulateGrad":
            break
        if nodes.kind(node) in ("Select", "Unbind") and not (found := nodes.axis(node) != 0):
            break
    return found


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
    number = _as_count(operand := nodes.saved(node, name))
    if kind == "Div" and nodes.kind(edge[0]) == "Add" and isinstance(number, float):
        terms_of_sum, starts_from_number = _terms(edge[0])
        if starts_from_number and len(terms_of_sum) == number:  # sum(losses) / len(losses)
            return _of_list(terms_of_sum, depth)
    inner = _read(edge, depth + 1)
    if inner is None and kind == "Div":
        inner = _unread_sum(edge[0], operand)
    if inner is None:
        return None
    if isinstance(inner.node, StandIn) and isinstance(number, float) and number:
        inner = inner._replace(factor=inner.factor * (number if kind == "Mul" else 1 / number))
    if kind == "Mul":
        return _times(inner, number)
    if inner.is_zero or (inner.divisor is not None and (number is None or not inner.is_divided)):
        is_whole = isinstance(number, float) and number.is_integer()
        if number is None or is_whole or inner.is_zero or not inner.may_hide_count:
            return inner
        return _counted(inner, masks.count_if_divided_by_mean(inner.node, number))
    if number is None:
        return None
    if inner.reciprocal:  # beside a count that was worked out, it is a coefficient
        earlier = None if _is_worked_out(operand) else float(inner.reciprocal)
        inner = inner._replace(divisor=earlier, reciprocal=0)
    is_empty = isinstance(number, float) and number <= 1 and _sums_nothing(inner)
    return _divided(inner, 0.0 if is_empty else number)._replace(is_doubtful=False)


def _unread_sum(node: Any, divisor: Any) -> Reduction | None:
    """A number that is divided by a count is a sum, whatever has made it."""
    while nodes.kind(node) in nodes.RESHAPES | {"Permute", "Neg"}:
        node = _first_input(node)
    if nodes.kind(node) not in _INNER_PRODUCTS and not _is_worked_out(divisor):
        return None
    edges = (edge for edge in node.next_functions if edge[0] is not None)
    return Reduction(
        node, math.prod(nodes.output_shape(*e)) if (e := next(edges, None)) else 1, None
    )


def _is_worked_out(number: Any) -> bool:
    """Whether it is a tensor. Autograd saves a Python number as one that gives way in a dtype."""
    if not isinstance(number, torch.Tensor):
        return False
    narrow = torch.float16 if number.is_floating_point() else torch.uint8
    return torch.result_type(_NARROW[narrow], number) != narrow or number.dtype == narrow


def _divided(total: Reduction, number: Any) -> Reduction:
    """Of ``sum / 2 / count`` either may be the count. Their product is in proportion to it."""
    divisor = number if total.divisor is None else total.divisor * number
    return total._replace(divisor=divisor, is_divided=True, may_hide_count=False)


def _times(inner: Reduction, factor: Any) -> Reduction:
    if inner.divisor is not None or inner.reciprocal or not isinstance(factor, float):
        return inner
    if not factor:
        return inner._replace(is_zero=True)
    count = round(1 / factor)
    if not abs(count * factor - 1) < 1e-6:
        return inner
    if count > 2 * inner.elements:
        return inner._replace(reciprocal=count)
    return _divided(inner, float(count))._replace(
        is_doubtful=count != inner.elements or count == 1,
        may_hide_count=inner.may_hide_count,
        reciprocal=count,
    )


def _sums_nothing(total: Reduction) -> bool:
    """For a count that has been clamped to 1, or has had an epsilon added."""
    below = _first_input(total.node)
    if nodes.kind(total.node) != "Sum" or nodes.kind(below) != "Mul" or not total.elements:
        return not total.elements
    factors = [nodes.saved(below, name) for name in ("self", "other")]
    return any(m is not None and m.is_cpu and not m.requires_grad and not m.any() for m in factors)


def _as_count(value: Any) -> float | torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            return None
        if not (value := whole(value)).is_cpu:
            return value.detach().reshape(())
        # A mode would get a Python number in a plain tensor's place.
        with without_dispatch_modes() if type(value) is torch.Tensor else nullcontext():
            value = value.item()
    return float(value) if isinstance(value, int | float) and 0 <= value < math.inf else None


def _first_input(node: Any) -> Any:
    return next((following for following, _ in node.next_functions if following is not None), None)
