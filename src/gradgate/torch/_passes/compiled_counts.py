"""What a loss is a mean of, where ``torch.compile`` has made one node of its whole graph.

That node keeps its backward pass as an FX graph, which starts by dividing the loss's gradient by
the count. Nearly all of this is private to PyTorch, so whatever is not as expected reads as None.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from gradgate.torch._passes.nodes import MEAN

_KEEPS_ONE_NUMBER = {"mul", "neg", "view", "_to_copy", "convert_element_type", "alias", "clone"}
_WITH_TANGENT = {"non_alias", "unsafe_view_alias", "custom_function_view"}


class _Recipe(NamedTuple):
    """Each is a constant, or a node that can be worked out from what the forward pass has saved."""

    divisor: Any
    elements: Any
    """A shape, or a tensor of that shape."""
    places: dict[Node, int]
    """Of the graph's inputs."""


_recipes: WeakKeyDictionary[type, dict[int, _Recipe | None]] = WeakKeyDictionary()


def compiled_count(node: Any, output: int) -> tuple[int, Any] | None:
    """The elements under this output's mean, and the number or tensor that divides their sum."""
    with suppress(AttributeError, IndexError):
        known = _recipes.setdefault(node._forward_cls, {})
        if output not in known:
            known[output] = _recipe(node._forward_cls, output)
        recipe = known[output]
        if recipe is None or any(each.unpack_hook for each in node._raw_saved_tensors):
            return None
        saved = [*node.symints, *node.saved_tensors, *getattr(node, "_tensors_no_vc_check", ())]

        def value_of(item: Node) -> Any:
            if item.op == "placeholder":
                return saved[recipe.places[item]]
            if item.op == "get_attr":
                return getattr(item.graph.owning_module, str(item.target))
            arguments, options = map_arg((item.args, item.kwargs), value_of)
            return item.target(*arguments, **options)  # type: ignore[operator]

        with torch.no_grad():
            divisor, elements = map_arg((recipe.divisor, recipe.elements), value_of)
        return math.prod(getattr(elements, "shape", elements)), divisor
    return None


def _recipe(function: Any, output: int) -> _Recipe | None:
    info, meta = function._lazy_backward_info, function.metadata
    graph = (getattr(info, "bw_module", None) or info.bw_module_fn()).graph
    inputs = [each for each in graph.nodes if each.op == "placeholder"]
    tangents = [each for each in inputs if each.name.startswith("tangents")]
    mutated = [meta.input_info[index] for index in meta.mutated_inp_runtime_indices]
    has_tangent = [each.mutates_data and each.requires_grad for each in mutated] + [
        each.output_type.name in _WITH_TANGENT
        and getattr(each, "requires_grad_for_backward", each.requires_grad)
        for each in meta.output_info
    ]
    if sum(has_tangent) + meta.num_intermediate_bases != len(tangents) or not has_tangent[output]:
        return None
    sizes = set(inputs[: meta.num_symints_saved_for_bw])
    found = _first_mean(tangents[sum(has_tangent[:output])], sizes)
    if found is None or not _is_pure(found):
        return None
    return _Recipe(found[0], found[1], {each: index for index, each in enumerate(inputs)})


def _first_mean(gradient: Node, sizes: set[Node]) -> Any:
    """Follow the loss's gradient for as long as it is one number, along the loss's first term.

    Returns a recipe's ``divisor`` and ``elements``, or None.
    """
    count: Any = None
    is_divided = False
    while gradient.users:
        if len(gradient.users) > 1 and is_divided:
            return None  # a mean of several losses, which may be those of samples or of heads
        user = max(gradient.users)  # the backward pass comes to the first term last
        name, arguments = _name(user), user.args
        if name in ("nll_loss_backward", "nll_loss2d_backward"):
            count = arguments[6] if arguments[4] == MEAN else count
            return count and (count, arguments[2])
        if name == "where":  # the same loss, decomposed
            return count and (count, arguments[0])
        if name == "expand":
            return _mean_or_sum(user, count)
        has_tensor = any(_is_tensor(each, sizes) for each in arguments if each is not gradient)
        if name == "div" and arguments[0] is gradient:
            count, is_divided = arguments[1] if has_tensor else count, True
        elif name == "mul" and list(map(_name, user.users)) == ["where"]:
            pass  # by the weights of the classes
        elif has_tensor or name not in _KEEPS_ONE_NUMBER:
            return None
        gradient = user
    return None


def _mean_or_sum(expand: Node, count: Any) -> tuple[Any, Any] | None:
    shape, (user, *others) = expand.args[1], expand.users
    if others or user.target is not torch.ops.aten.div.Scalar:
        return count and (count, shape)
    # The elements are not the batch's if they are a stack of losses, or have lost the first axis.
    for each in user.users:
        if _name(each) in ("select", "expand") or (_name(each), *each.args[1:]) == ("unsqueeze", 0):
            return None
    return user.args[1], shape


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _is_tensor(item: Any, sizes: set[Node]) -> bool:
    """A size is a constant, one of the inputs in ``sizes``, or Python's arithmetic on those."""
    if not isinstance(item, Node) or item in sizes:
        return False
    return item.op != "call_function" or isinstance(item.target, torch._ops.OpOverload)


def _is_pure(items: Any) -> bool:
    """Whether working these out takes only a few operators, and draws no random number."""
    waiting: list[Node] = []
    map_arg(items, waiting.append)
    for _ in range(64):
        if not waiting:
            return True
        node = waiting.pop()
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random or node.op not in ("placeholder", "get_attr", "call_function"):
            return False
        waiting += node.all_input_nodes
    return False
