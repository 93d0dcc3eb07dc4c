"""Backward passes that need a look at the autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gradgate.torch._gradients.dtensors import local


def checked_loss(loss: Any, needs_graph: bool) -> None:
    if not isinstance(loss, torch.Tensor) or not loss.is_floating_point():
        what = loss.dtype if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise TypeError(f"The loss must be a real floating-point tensor, not {what}.")
    if loss.numel() != 1:
        raise ValueError(
            f"The loss must be a scalar, not of shape {tuple(loss.shape)}. Pass its .mean()."
        )
    if needs_graph and not loss.requires_grad:
        raise ValueError(
            "The loss does not require grad. Compute it outside torch.no_grad(), from parameters "
            "that are not all frozen, and do not detach it. Under DDP or FSDP even a loss of "
            "weight 0 must come from the model, as the other ranks wait for its backward pass."
        )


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
    options: Mapping[str, Any],
) -> None:
    """Backpropagate each loss with its share, and the ``silent`` ones as exact zeros.

    A wrapper waits for the gradients of a loss that has no weight on this rank. A seed of 0 would
    not do for it, as the gradients of a mean over nothing are NaN.
    """
    if len(counted) == 1 and not silent:
        loss, share = counted[0]
        loss.backward(seed(loss, share, scale), **options)
        return
    silent = [loss for loss in silent if loss.requires_grad]
    roots = [*(loss for loss, _ in counted), *silent]
    seeds = [*(seed(loss, share, scale) for loss, share in counted), *map(torch.zeros_like, silent)]
    if silent:
        for node in _nodes(silent) - _nodes(roots[: len(counted)]):
            node.register_hook(lambda grads, _: tuple(map(_zeros, grads)))
    torch.autograd.backward(roots, seeds, **options)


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
    leaves = leaves_of(losses)
    if only_parameters:
        leaves = {leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)}
    with ExitStack() as stack:
        for leaf in leaves.union(p for p in known if p.requires_grad):
            stack.enter_context(leaf.register_hook(hook))
        yield


def leaves_of(losses: Iterable[torch.Tensor]) -> set[torch.Tensor]:
    """The tensors whose ``.grad`` a backward pass from these losses would add to."""
    return {node.variable for node in _nodes(losses) if hasattr(node, "variable")}


def _nodes(losses: Iterable[torch.Tensor]) -> set[Any]:
    seen, stack = set(), [loss.grad_fn for loss in losses]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
    return seen


def _zeros(grad: torch.Tensor | None) -> torch.Tensor | None:
    return None if grad is None else torch.zeros_like(grad)
