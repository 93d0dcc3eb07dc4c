"""What a loss is a mean of, where ``torch.compile`` has made one node of its whole graph.

That node keeps its backward pass as an FX graph, which starts by dividing the loss's gradient by
the count. Nearly all of this is private to PyTorch, so whatever is not as expected reads as None.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from gradgate.torch._passes.nodes import MEAN

_KEEP_THE_SHAPE = {"mul", "neg", "view", "_to_copy", "convert_element_type", "alias", "clone"}
_WITH_TANGENT = {"non_alias", "unsafe_view_alias", "custom_function_view"}


class _Term(NamedTuple):
    """One mean in a loss. A value is a constant, or a node to work out from what has been saved."""

    divisor: Any
    """None stands for the number of elements."""
    elements: Any
    """A shape, or a tensor of that shape."""
    is_of_labels: bool = False
    mask: Any = None


_Recipe = tuple[_Term, dict[Node, int]]
"""With the places of the graph's inputs."""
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
        term, places = recipe
        saved = [*node.symints, *node.saved_tensors, *getattr(node, "_tensors_no_vc_check", ())]
        value_of = partial(_value_of, saved, places)
        with torch.no_grad():
            divisor, elements, mask = map_arg((term.divisor, term.elements, term.mask), value_of)
        if mask is not None:  # the count may have been clamped to 1
            divisor = divisor * (mask.any() | (divisor > 1))
        if shape := getattr(elements, "shape", elements):
            return math.prod(shape), math.prod(shape) if divisor is None else divisor
    return None


def _value_of(saved: list[Any], places: dict[Node, int], node: Node) -> Any:
    if node.op == "placeholder":
        return saved[places[node]]
    if node.op == "get_attr":
        return getattr(node.graph.owning_module, str(node.target))
    arguments, options = map_arg((node.args, node.kwargs), partial(_value_of, saved, places))
    return node.target(*arguments, **options)  # type: ignore[operator]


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
    term = _main_term(list(_terms(tangents[sum(has_tangent[:output])], [], sizes)))
    if term is None or not _is_pure((term.divisor, term.elements)):
        return None
    term = term if _is_pure(term.mask) else term._replace(mask=None)
    return term, {each: index for index, each in enumerate(inputs)}


def _main_term(terms: list[_Term | None]) -> _Term | None:
    """The graph does not show which was written first. So only a cross-entropy may have others."""
    chosen = [term for term in terms if term and term.is_of_labels] or terms
    counts = {term and (term.elements if term.divisor is None else term.divisor) for term in chosen}
    return chosen[0] if len(counts) == 1 else None


def _terms(gradient: Node, divisors: list[Any], sizes: set[Node]) -> Iterator[_Term | None]:
    """Follow a gradient for as long as it is one number. A term that is not understood is None."""
    # A second division may be that of a list of losses, which are those of samples or of heads.
    if len(divisors) > 1 or (divisors and len(gradient.users) > 1):
        yield None
        return
    for user in gradient.users:
        name, arguments = _name(user), user.args
        others = [each for each in arguments if each is not gradient and _is_tensor(each, sizes)]
        if name == "div" and arguments[0] is gradient:
            yield from _terms(user, [*divisors, arguments[1]], sizes)
        elif name in _KEEP_THE_SHAPE and not others:
            yield from _terms(user, divisors, sizes)
        elif name == "expand" and not arguments[1]:  # the mean of one number
            divided = next(iter(user.users))
            yield from _terms(divided if _name(divided) == "div" else user, divisors, sizes)
        elif name == "expand":
            yield _mean_or_sum(user, divisors, sizes)
        else:
            yield _named_loss(user, others, divisors[-1] if divisors else None, sizes)


def _named_loss(node: Node, others: list[Any], divisor: Any, sizes: set[Node]) -> _Term | None:
    """One of PyTorch's own, as one operator or in the pieces into which Inductor takes it."""
    name, arguments = _name(node), node.args
    following = next(iter(node.users), node)
    if name in ("nll_loss_backward", "nll_loss2d_backward"):
        if (arguments[4] == MEAN) == (divisor is not None):
            return None
        return _Term(arguments[6] if divisor is None else divisor, arguments[2], is_of_labels=True)
    if name == "mul" and _name(following) == "where":  # by the weights of the classes
        return _named_loss(following, [], divisor, sizes)
    if name == "where" and _is_tensor(divisor, sizes):
        return _Term(divisor, arguments[0], is_of_labels=True)
    if name.endswith("loss_backward") and (arguments[3] == MEAN) == (divisor is None):
        return _Term(divisor, arguments[1])
    # Only a loss with a reduction of its own multiplies by many elements with no ``expand``. Its
    # division is folded into those, so it is taken to be a mean.
    is_loss = name == "mul" and others and following.target is not torch.ops.aten.sum.default
    return _Term(None, others[0]) if is_loss and divisor is None else None


def _mean_or_sum(expand: Node, divisors: list[Any], sizes: set[Node]) -> _Term | None:
    shape, user = expand.args[1], next(iter(expand.users))
    if _spreads_over_rows(expand):
        return None
    if user.target is torch.ops.aten.div.Scalar:
        return None if divisors else _Term(user.args[1], shape)
    if not divisors or _name(user) == "div":
        return None
    masks = [each for each in user.args if each is not expand and _is_tensor(each, sizes)]
    is_masked = _name(user) == "mul" and masks and _is_tensor(divisors[0], sizes)
    return _Term(divisors[0], shape, mask=masks[0] if is_masked else None)


def _spreads_over_rows(node: Node, depth: int = 8) -> bool:
    """Whether these are a stack of losses, or sums over the batch, and so not its own elements."""
    for user in node.users:
        name = _name(user)
        if name in ("select", "expand") or (name, *user.args[1:]) == ("unsqueeze", 0):
            return True
        if name in {"div", *_KEEP_THE_SHAPE} and depth and _spreads_over_rows(user, depth - 1):
            return True
    return False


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
