"""A loss over all N × N pairs of rows, as a column of N met a row of N.

A ranking loss does that on purpose. It takes both sides from one tensor or makes the column with
``unsqueeze``, and seldom squares the difference straight into a mean.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradgate.torch._check.graphs import GraphCheck
from gradgate.torch._passes.nodes import (
    BY_CLASS,
    LOSSES,
    RESHAPES,
    inputs,
    kind,
    output_shape,
    saved,
)

_BY_ELEMENT = LOSSES - BY_CLASS
_SQUARES = _BY_ELEMENT | {"Pow", "Abs", "Mul"}
_ON_THE_WAY = _SQUARES | RESHAPES | {"Add", "Sub", "Rsub", "Div", "Neg", "Mean", "Sum", "Sqrt"}
_ON_THE_WAY |= {"Minimum", "Maximum", "Where", "Clamp", "Stack", "Exp", "_DDPSink"}
_MOST_NODES = 128
_LEAST_IMAGES = 4
"""A batch of three images may just as well be three channels."""


class LossBroadcast(GraphCheck):
    code = "loss-broadcast"

    def look(self, nodes: Sequence[Any]) -> tuple[Any, str, str] | None:
        waiting = [(node, False) for node in nodes[:1]]
        for node, is_squared in waiting:
            if (shape := _spread_input(node, is_squared)) is not None:
                return (
                    node,
                    f"A tensor of shape {shape} was broadcast to {list(output_shape(node, 0))} in "
                    "the loss, so each row is paired with the targets of all rows.",
                    "give both sides one shape, as with squeeze(1).",
                )
            if kind(node) in _ON_THE_WAY and len(waiting) < _MOST_NODES:
                # The 0.5 of half a square is no product of two tensors.
                squares = kind(node) in _SQUARES and (kind(node) != "Mul" or _is_product(node))
                waiting += [(each, is_squared or squares) for each in dict.fromkeys(inputs(node))]
        return None


def _is_product(node: Any) -> bool:
    return len(inputs(node)) == 2 or bool(getattr(_constant(node), "ndim", 0))


def _constant(product: Any) -> Any:
    return saved(product, "other" if product.next_functions[0][0] is not None else "self")


def _spread_input(node: Any, is_squared: bool) -> list[int] | None:
    name = kind(node)
    if name != "Mul" and not (is_squared and name in ("Add", "Sub", "Rsub", "Expand")):
        return None
    size, *rest = shape = list(output_shape(node, 0)) or [0]
    if rest[:1] != [size] or size < (_LEAST_IMAGES if len(rest) > 1 else 2):
        return None
    column, row = [size, 1, *rest[1:]], rest
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    shapes = [list(output_shape(*edge)) for edge in edges]
    if shape in shapes or any(each not in (column, row) for each in shapes):
        return None
    if name != "Expand" and any(kind(edge[0]) == "Unsqueeze" for edge in edges):
        return None
    if len({_origin(edge[0]) for edge in edges}) < len(edges):
        return None
    if name == "Mul" and len(edges) == 1:  # the other side may be a mask of pairs
        return shapes[0] if list(getattr(_constant(node), "shape", ())) in (column, row) else None
    return shapes[0]


def _origin(node: Any) -> Any:
    while kind(node) in RESHAPES | {"T", "Transpose", "Permute", "Select"} and inputs(node):
        node = inputs(node)[0]
    return node
