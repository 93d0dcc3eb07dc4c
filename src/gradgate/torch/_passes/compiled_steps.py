"""The last steps of a compiled loss, found again in the FX graph of its backward pass.

Each operator's gradient leaves a pattern there: a ``sum`` is an ``expand``, a ``mean`` also
divides, and a sum of terms hands one gradient to several users. The steps have autograd's names.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from gradgate.torch._passes.nodes import MEAN

_aten = torch.ops.aten
_KEEP_THE_GRADIENT = {"neg", "view", "_to_copy", "convert_element_type", "alias", "clone", "add"}
_KEEP_THE_GRADIENT |= {"where", "masked_fill", "squeeze"}
_BY_CLASS = {"nll_loss_backward", "nll_loss2d_backward"}
_DERIVATIVES = {"pow", "sgn", "sign"}
"""A factor that is worked out with one of these is no mask."""
_FACTORS = ("mul", "sub", "sign", "lt", "gt", "ne", "view", "permute", "gather", "primals")
"""How the names start of those by which PyTorch's own losses multiply their gradient."""
_DEAR = {"mm", "addmm", "bmm", "baddbmm", "convolution"}
_CUT_AXES = {"select_backward": 2, "select_scatter": 2, "stack": 1, "cat": 1}
"""The gradients of indexing, and which of their arguments is the axis."""
_MAX_DEPTH, _MAX_OPERATORS = 24, 64


class Step(NamedTuple):
    kind: str
    inputs: Sequence[Step | int | None] = ()
    """A number stands for that input of the compiled function."""
    saved: dict[str, Any] = {}  # noqa: RUF012
    """Constants, and nodes to work out from what the forward pass has saved."""
    like: Node | None = None
    """A tensor of the shape of its result."""
    source: Node | None = None
    """For a reduction, its first node in the backward graph."""
    is_of_labels: bool = False


_HIDDEN = Step("Hidden")


class StepFinder:
    """``value_of`` and ``shape_of`` work out a node for any one call of the compiled function.

    ``sizes`` are the backward graph's inputs that are no tensors, and ``weights`` the places of the
    function's inputs that are parameters.
    """

    def __init__(
        self,
        sizes: set[Node],
        weights: set[int],
        value_of: Callable[[Any], Any],
        shape_of: Callable[[Any], Any],
    ) -> None:
        self._sizes, self._weights = sizes, weights
        self._value_of, self._shape_of = value_of, shape_of

    def of_number(self, gradient: Node, depth: int = 0, is_divided: bool = False) -> Step | int:
        """What made the one number that has this gradient."""
        users = list(gradient.users)
        if depth > _MAX_DEPTH or not users or self._is_ratio(users):
            return _HIDDEN
        terms = [self._term(gradient, user, depth + 1, is_divided) for user in users]
        terms = sorted([each for each in terms if not self._is_penalty(each)] or terms, key=_rank)
        if _name(gradient) == "div" and _is_list(terms):
            return Step("Add", [Step("Add", [terms[0], None]), *terms[1:]])  # as `sum` builds it
        return terms[0] if len(terms) == 1 else Step("Add", terms)

    def _term(self, gradient: Node, user: Node, depth: int, is_divided: bool) -> Step | int:
        name, other = _name(user), _other(user, gradient)
        if user.op == "output":
            return _place_in(user, gradient)
        if _is_named_loss(user):
            return self._named_loss(user)
        if name in ("mul", "div", "where") and _is_pure(other) and self._has_elements(other, user):
            return self._decomposed_loss(user, other, is_divided)
        if name in ("mul", "div") and _is_pure(other):
            if getattr(other, "target", None) is _aten.mul.Scalar:  # twice a square root
                return _HIDDEN
            is_divided |= name == "div" and self._is_tensor(other)
            return Step(
                name.title(), [self.of_number(user, depth, is_divided), None], {"other": other}
            )
        if name in _KEEP_THE_GRADIENT or name in ("unsqueeze", "permute", "t"):
            return self.of_number(user, depth, is_divided)
        if name in ("mm", "bmm"):  # an inner product is a sum over its other factor's elements
            below = _HIDDEN._replace(like=other if _is_pure(other) else None)
            return Step("MseLoss", [below], {"reduction": None}, source=user)
        if name != "expand":
            return _HIDDEN
        if not user.args[1]:  # the mean of one number
            divided = next((each for each in user.users if each.target is _aten.div.Scalar), user)
            return self.of_number(divided, depth, is_divided)
        terms = [self._reduction(user, each, (), depth) for each in _after(user)]
        return terms[0] if len(terms) == 1 else Step("Add", terms)

    def _reduction(self, expand: Any, gradient: Any, axes: Sequence[int], depth: int) -> Step:
        shape, users = expand.args[1], list(gradient.users)
        if len(shape) == 1 and users and all(_name(each) == "select" for each in users):
            terms = [self.of_number(each, depth) for each in sorted(users, key=lambda x: x.args[2])]
            if not _is_list(terms):
                return Step("Add", [*terms, None])
            below: Step | int = Step("Stack", terms)
        else:
            below = self._of_elements(gradient, self._value_of(shape), depth + 1)
        kind = "Sum" if gradient is expand else "Mean"
        return Step(kind, [below], {"self_sym_sizes": shape, "dim": axes}, source=expand)

    def _of_elements(self, gradient: Any, shape: Sequence[int], depth: int) -> Step | int:
        """What made the many numbers that have this gradient, as far as it bears on their count."""
        if len(gradient.users) != 1 or depth > _MAX_DEPTH:
            return _rest(gradient)
        (user,), axes = gradient.users, list[int]()
        while _name(user) == "unsqueeze" and len(user.users) == 1:
            axes, gradient, (user,) = [*axes, user.args[1]], user, user.users
        name, other = _name(user), _other(user, gradient)
        if user.op == "output":
            return _place_in(user, gradient)
        if name == "expand" and len(after := _after(user)) == 1:
            pairs = enumerate(zip(shape, self._value_of(user.args[1]), strict=False))
            axes = axes or [axis for axis, (kept, whole) in pairs if kept != whole]
            return self._reduction(user, after[0], axes, depth) if axes else _rest(gradient)
        if name in _BY_CLASS:
            return self._named_loss(user)
        is_labels = name == "where" and axes == [1] and user.args[1] is gradient
        if name in _KEEP_THE_GRADIENT and not is_labels:
            return self._of_elements(user, shape, depth + 1)
        if name in ("mul", "div", "where") and _is_pure(other, _DERIVATIVES):
            below = self._of_elements(user, shape, depth + 1)
            if name != "div" or not self._has_elements(other, user):
                return Step("Div" if name == "div" else "Mul", [below, None], {"other": other})
        return _rest(gradient)

    def _named_loss(self, node: Any) -> Step:
        arguments, name = node.args, _name(node)
        if not _is_pure(arguments[1:]):
            return _rest(node)
        below = [_rest(node)._replace(like=arguments[1])]
        if name in _BY_CLASS:
            names = ("target", "weight", "reduction", "ignore_index", "total_weight")
            saved = dict(zip(names, arguments[2:], strict=True))
            return Step("NllLoss", below, saved, source=node, is_of_labels=True)
        place = 4 if name.startswith("binary") else 3
        reduction = arguments[place] if len(arguments) > place else MEAN
        return Step("MseLoss", below, {"reduction": reduction}, source=node)

    def _decomposed_loss(self, node: Node, elements: Any, is_divided: bool) -> Step:
        """Inductor takes PyTorch's losses apart, and multiplies their gradient with no ``expand``.

        That of a mean is then divided by the elements, or has had that folded into its factor.
        """
        size, near = math.prod(self._shape_of(elements)), list(_chain(node))[:4]
        divisors = [each.args[1] for each in near if _name(each) == "div"]
        numbers = [each for each in divisors if not self._is_tensor(each) and _is_pure(each)]
        is_folded = elements.name.startswith("mul") and not {1, 2} & {*elements.args[1:]}
        is_mean = size in self._value_of(numbers)
        is_custom = "autograd" in str(node.meta.get("source_fn_stack"))
        wide = [each for each in elements.args if self._is_tensor(each) and self._shape_of(each)]
        is_custom |= is_folded and len(wide) > 1
        if not (is_mean or is_divided) and (is_custom or not elements.name.startswith(_FACTORS)):
            return _HIDDEN
        is_mean |= is_folded and not is_divided
        saved = {"reduction": MEAN if is_mean else None}
        if is_folded and elements.op == "placeholder" and not (numbers or is_divided):
            saved["errors"] = elements
        below = [_rest(node)._replace(like=elements)]
        is_of_labels = is_divided and "where" in map(_name, near[:2])
        return Step("MseLoss", below, saved, source=node, is_of_labels=is_of_labels)

    def _is_penalty(self, term: Step | int | None) -> bool:
        """Whether each of its reductions has a gradient for only one input, which is a weight."""
        if not isinstance(term, Step):
            return False
        if term.source is None:
            inputs = [each for each in term.inputs if each is not None]
            return bool(inputs) and all(map(self._is_penalty, inputs))
        places = _inputs_reached(term.source)
        return len(places) == 1 and places <= self._weights and not term.is_of_labels

    def _is_ratio(self, users: Sequence[Node]) -> bool:
        """Whether the number is divided by one that has a gradient itself, as in a Dice loss."""
        negated = [each for user in users if _name(user) == "neg" for each in user.users]
        return all(
            any(_name(each) == name and self._is_tensor(each.args[1]) for each in group)
            for name, group in (("div", users), ("mul", negated))
        )

    def _has_elements(self, item: Any, user: Node) -> bool:
        """A tensor of one element that multiplies a loss is summed away again."""
        shape = self._shape_of(item) if self._is_tensor(item) else ()
        is_summed = all(_name(each) in ("sum", "view", "expand") for each in user.users)
        return math.prod(shape) != 1 or (bool(shape) and not is_summed)

    def _is_tensor(self, item: Any) -> bool:
        """A size is a constant, one of the inputs in ``sizes``, or Python's arithmetic on those."""
        if not isinstance(item, Node) or item in self._sizes:
            return False
        is_operator = isinstance(item.target, torch._ops.OpOverload)
        return item.op != "call_function" or (is_operator and not _name(item).startswith("sym_"))


def _after(expand: Node) -> list[Node]:
    """The gradients of the elements of each mean, and of any sum, that share this ``expand``."""
    means = [each for each in expand.users if each.target is _aten.div.Scalar]
    return means + [expand] * (len(means) < len(expand.users))


def _rest(gradient: Node) -> Step:
    """All that lies below a loss: a penalty on a weight, a piece of a tensor, or anything else."""
    for node in _chain(gradient):
        if (name := _name(node)) in _CUT_AXES:
            axis = node.args[_CUT_AXES[name]] if len(node.args) > _CUT_AXES[name] else 0
            return Step("Select", saved={"dim": axis})
        is_elementwise = name in _KEEP_THE_GRADIENT or name == "unsqueeze" or is_pointwise(node)
        if not (is_elementwise or _is_named_loss(node)):
            break
        if output := next((each for each in node.users if each.op == "output"), None):
            return Step("Pow", [_place_in(output, node)])
    return _HIDDEN


def _chain(node: Node) -> Iterator[Node]:
    """The node, its first user, and so on."""
    while node.op != "output":
        yield node
        if not node.users:
            return
        node = next(iter(node.users))


def _inputs_reached(gradient: Node) -> set[int]:
    """The places of those that it adds to, until there are two."""
    waiting, seen, places = [gradient], {gradient}, set[int]()
    while waiting and len(places) < 2:
        for user in (node := waiting.pop()).users:
            if user.op == "output":
                places.add(_place_in(user, node))
            elif user not in seen:
                waiting.append(user)
                seen.add(user)
    return places


def _steps_in(step: Step | int | None) -> Iterator[Step]:
    """The step, its first input, and so on."""
    while isinstance(step, Step):
        yield step
        step = step.inputs[0] if step.inputs else None


def _reduction_in(term: Step | int) -> Step:
    return next((step for step in _steps_in(term) if step.source), _HIDDEN)


def _rank(term: Step | int) -> tuple[float, bool, int]:
    """The graph does not show which term was written first, so the largest coefficient leads.

    Then comes a cross-entropy, and then the term that the backward pass takes last.
    """
    if isinstance(term, int):
        return -1.0, True, term - 2**31
    above = list(takewhile(lambda step: not step.source, _steps_in(term)))
    reduction = _reduction_in(term)
    if above and reduction.kind != "Mean" and reduction.saved.get("reduction") != MEAN:
        above.pop()  # which may divide the sum by its count
    factors = [step.saved["other"] for step in above if step.kind == "Mul"]
    coefficient = math.prod(abs(each) for each in factors if isinstance(each, int | float))
    place = list(source.graph.nodes).index(source) if (source := reduction.source) else 0
    return -coefficient, not reduction.is_of_labels, -place


def _is_list(terms: Sequence[Step | int]) -> bool:
    """Whether they are the losses of samples or of steps of time, and not those of heads."""
    if any(step.kind == "Select" for step in _steps_in(terms[0])):
        return True
    first, last = _reduction_in(terms[0]).source, _reduction_in(terms[-1]).source
    if len(terms) < 3 or not (first and last):
        return False
    shared = set(_chain(first)) & set(_chain(last))
    # Where the model ran once for each, only the gradients of its weights are added up.
    return {*map(_name, shared)} == {"add"} and "output" in (u.op for n in shared for u in n.users)


def _other(user: Node, gradient: Node) -> Any:
    """The operand beside the gradient; of a ``where``, its condition."""
    return next((each for each in user.args if each is not gradient), None)


def _place_in(output: Any, gradient: Node) -> int:
    return list(output.args[0]).index(gradient)


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _is_named_loss(node: Node) -> bool:
    return _name(node).endswith(("loss_backward", "loss2d_backward", "cross_entropy_backward"))


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_harmless(target: Any) -> bool:
    """Whether running it writes nothing, draws no random number and needs no other rank."""
    if not isinstance(target, torch._ops.OpOverload):
        return getattr(target, "__module__", None) in ("_operator", "torch", "math", "builtins")
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    return target.namespace in ("aten", "prims") and not (is_random or target._schema.is_mutable)


def _is_pure(items: Any, without: set[str] | None = None) -> bool:
    """Whether working these out takes only a few cheap operators, and no gradient."""
    waiting: list[Node] = []
    map_arg(items, waiting.append)
    for _ in range(_MAX_OPERATORS):
        if not waiting:
            return True
        node = waiting.pop()
        if node.name.startswith("tangents") or _name(node) in _DEAR | (without or set()):
            return False
        if node.op == "call_function" and not _is_harmless(node.target):
            return False
        waiting += node.all_input_nodes
    return False
