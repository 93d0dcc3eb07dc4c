"""Backward passes that need a look at the autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gradgate.torch._gradients.dtensors import local


def seed(loss: torch.Tensor, share: float, scale: torch.Tensor | None) -> torch.Tensor:
    """The gradient to start from, which is cheaper than one more node in the graph."""
    if scale is None:
        return torch.full_like(loss, share)
    if loss.itemsize < 4:  # the share alone may be too small for it, and the scale too large
        return torch.ones_like(loss).mul_((scale.to(loss.device) * share).to(loss.dtype))
    return torch.full_like(loss, share).mul_(scale.to(loss.device))


def backward_terms(
    counted: Sequence[tuple[torch.Tensor, float]],
    silent: Sequence[torch.Tensor],
    scale: torch.Tensor | None,
) -> None:
    """Backpropagate each loss with its share, and the ``silent`` ones as exact zeros.

    A wrapper waits for the gradients of a loss that has no weight on this rank. A seed of 0 would
    not do for it, as the gradients of a mean over nothing are NaN.
    """
    silent = [loss for loss in silent if loss.requires_grad]
    roots = [*(loss for loss, _ in counted), *silent]
    seeds = [*(seed(loss, share, scale) for loss, share in counted), *map(torch.zeros_like, silent)]
    if silent:
        for node in _nodes(silent) - _nodes(roots[: len(counted)]):
            node.register_hook(lambda grads, _: tuple(map(_zeros, grads)))
    torch.autograd.backward(roots, seeds)


def backward_with_zeros(
    losses: Sequence[torch.Tensor], known: Sequence[torch.Tensor], options: Mapping[str, Any]
) -> None:
    """Run the whole backward pass, but add zeros to every gradient."""
    if losses := [loss for loss in losses if loss.requires_grad]:
        with _hooked(losses, known, _zeros):
            torch.autograd.backward(losses, list(map(torch.zeros_like, losses)), **options)


@contextmanager
def noting_nonfinite(
    losses: Iterable[torch.Tensor], known: Sequence[torch.Tensor]
) -> Iterator[list[torch.Tensor]]:
    """After the block, the list has a flag for each device: whether a gradient was not finite."""
    flags: dict[torch.device, torch.Tensor] = {}

    def note(grad: torch.Tensor | None) -> None:
        if grad is not None:
            values = grad.coalesce().values() if grad.is_sparse else local(grad)
            bad = ~values.isfinite().all()
            flags[bad.device] = flags.get(bad.device, bad) | bad

    found: list[torch.Tensor] = []
    with _hooked(losses, known, note, only_parameters=True):
        yield found
    found += flags.values()


@contextmanager
def _hooked(
    losses: Iterable[torch.Tensor],
    known: Sequence[torch.Tensor],
    hook: Callable[[Any], Any],
    only_parameters: bool = False,
) -> Iterator[None]:
    """Under FSDP the leaves are not the optimizer's, and reentrant checkpointing hides some."""
    leaves = {node.variable for node in _nodes(losses) if hasattr(node, "variable")}
    if only_parameters:
        leaves = {leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)}
    with ExitStack() as stack:
        for leaf in leaves.union(p for p in known if p.requires_grad):
            stack.enter_context(leaf.register_hook(hook))
        yield


def _nodes(losses: Iterable[torch.Tensor]) -> set[Any]:
    seen, stack = set(), [loss.grad_fn for loss in losses]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
    return seen


def _zeros(grad: torch.Tensor | None) -> torch.Tensor | None:
    return None if grad is None else torch.zeros_like(grad)
