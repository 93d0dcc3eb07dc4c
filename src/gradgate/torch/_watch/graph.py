"""Reading a backward pass off its autograd graph: the leaves, and the reductions in the loss.

The forward pass is not watched, so it does not matter how a loss was spelled or imported. No saved
tensor is unpacked, as that would make a checkpointed block run again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

import torch

from gradgate.torch._gradients.dtensors import local
from gradgate.torch._passes.nodes import (
    BY_CLASS,
    LOSSES,
    MASKS,
    RESHAPES,
    input_shape,
    inputs,
    is_mean,
    kind,
)
from gradgate.torch._watch.events import Term
from gradgate.torch._watch.places import line_of

SCALE_KEY = "gradgate loss scale"
"""In the metadata of the node by which a ``GradScaler`` has multiplied a loss."""

_ARITHMETIC = RESHAPES | {"Add", "Sub", "Mul", "Div", "Neg", "Stack", "_DDPSink"}
_FACTORS = RESHAPES | {"Mul", "Div", "Neg"}
_MOST_TERMS = 16
_IMAGE_AXES = 4


def walk(roots: Sequence[torch.Tensor]) -> tuple[list[Any], list[torch.Tensor], bool]:
    """The nodes and the leaves, nearest to the loss first, and whether a module is hooked."""
    leaves = [root for root in roots if root.grad_fn is None and root.requires_grad]
    nodes: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen, hooked = set(nodes), False
    for node in nodes:
        name = type(node).__name__
        hooked = hooked or name == "BackwardHookFunctionBackward"
        if name == "AccumulateGrad":
            leaves.append(node.variable)
        for following in inputs(node):
            if following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes, leaves, hooked


class LossReader:
    """Hooks the reductions at the top of a graph, and measures the gradient that passes them."""

    def __init__(
        self, roots: Sequence[torch.Tensor], guard: Callable[..., Any], seed: float
    ) -> None:
        """All is measured relative to ``seed``, with which a gate starts the pass."""
        self.scale = self.factor = 1.0
        self.is_divided, self._seed = False, seed
        self._guard, self._hooks = guard, ExitStack()
        self._terms: list[Term | None] = []
        nodes: list[Any] = [r.grad_fn for r in roots if r.grad_fn is not None and r.numel() == 1]
        if len(nodes) == len(roots) == 1:
            self._hook_factor(nodes[0], roots[0].output_nr)
        seen = set(nodes)
        for node in nodes:
            self.scale = node.metadata.get(SCALE_KEY, self.scale)
            name = kind(node)
            reduces_all = node.name() in ("MeanBackward0", "SumBackward0")
            if name in _ARITHMETIC or (reduces_all and math.prod(input_shape(node)) == 1):
                nodes += [each for each in dict.fromkeys(inputs(node)) if each not in seen]
                seen.update(inputs(node))
            elif name in BY_CLASS:
                self._hook(node, _by_class, named=True)
            elif name in LOSSES:
                self._hook(node, _of_mean if is_mean(node) else _of_sum, named=True)
            elif reduces_all and name == "Mean":
                self._hook(node, _of_mean, named=False)
            elif reduces_all:
                self._hook_sum(node)
        if not self._terms:  # a batch of one number, whose mean was passed over above
            for node in islice((each for each in nodes if each.name() == "MeanBackward0"), 1):
                self._hook(node, _of_mean, named=False)

    def close(self) -> list[Term]:
        """Remove the hooks, and give the terms that the pass has run."""
        self._hooks.close()
        return [term for term in self._terms if term is not None and term.targets]

    def _hook_factor(self, node: Any, output: int) -> None:
        while kind(node) in _FACTORS and len(inputs(node)) == 1:
            self.is_divided |= kind(node) == "Div"
            node, output = next(edge for edge in node.next_functions if edge[0] is not None)

        self.is_divided &= kind(node) in LOSSES or kind(node) == "Mean"

        def note(grads: Any) -> None:
            if grads[output] is not None and grads[output].numel() == 1:
                self.factor = float(local(grads[output].detach()).abs()) / self.scale / self._seed

        if kind(node) != "AccumulateGrad":
            self._hooks.enter_context(node.register_prehook(partial(self._guard, note)))

    def _hook_sum(self, node: Any) -> None:
        """A sum's targets are what its mask lets through, so measure below the mask."""
        while kind(below := inputs(node)[0]) in MASKS and len(inputs(below)) == 1:
            node = below
        if kind(below) in BY_CLASS:
            self._hook(below, _by_class, named=True)
        else:
            self._hook(node, _by_mask, named=kind(below) in LOSSES)

    def _hook(self, node: Any, measure: Callable[..., tuple[int, float]], named: bool) -> None:
        if len(self._terms) < _MOST_TERMS:
            term = partial(Term, kind(node), named, where=line_of(node))
            note = partial(
                self._guard, self._note, len(self._terms), measure, term, _by_pixel(node)
            )
            self._terms.append(None)
            self._hooks.enter_context(node.register_hook(note))

    def _note(
        self, index: int, measure: Any, term: Any, by_pixel: bool, leaving: Any, arriving: Any
    ) -> None:
        grads = [grad for grad in leaving if grad is not None]
        if grads and arriving[0] is not None:
            count, share = measure(local(grads[0].detach()), local(arriving[0].detach()))
            if by_pixel and count:
                count = len(local(grads[0]))
            self._terms[index] = term(count, share / self.scale / self._seed)


def _by_class(leaving: torch.Tensor, arriving: torch.Tensor) -> tuple[int, float]:
    """Each target's row holds its weight, and that of an ignored one is zero."""
    weights = leaving.sum(min(1, leaving.ndim - 1)).float().abs()
    return int(weights.count_nonzero()), float(weights.sum())


def _of_mean(leaving: torch.Tensor, arriving: torch.Tensor) -> tuple[int, float]:
    return _count(leaving, leaving.numel()), abs(float(arriving))


def _of_sum(leaving: torch.Tensor, arriving: torch.Tensor) -> tuple[int, float]:
    return _count(leaving, leaving.numel()), abs(float(arriving.mean())) * leaving.numel()


def _by_mask(leaving: torch.Tensor, arriving: torch.Tensor) -> tuple[int, float]:
    """Nothing is counted unless the weights are a mask: all equal but for zeros."""
    weights = leaving.abs().float()
    count, total = int(weights.count_nonzero()), float(weights.sum())
    if not count or not total >= 0.999 * count * float(weights.max()):
        return 0, 0.0
    return _count(leaving, count), total


def _count(values: torch.Tensor, elements: int) -> int:
    """An image counts once, whatever its size."""
    return len(values) if values.ndim >= _IMAGE_AXES else elements


def _by_pixel(node: Any) -> bool:
    """Whether it reduces a loss that classifies each pixel, whose targets are its images."""
    while kind(node) in {"Mean", "Sum", *MASKS} and len(inputs(node)) == 1:
        (node,) = inputs(node)
    if kind(node) != "NllLoss2D":
        return False
    below = inputs(node)[0]  # sequences and volumes come to that operator through a view
    return kind(below) != "View" or len(input_shape(below)) >= _IMAGE_AXES
