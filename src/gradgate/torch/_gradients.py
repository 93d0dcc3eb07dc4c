"""From what the user passes to one gradient for each parameter, every element counted once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gradgate._errors import warn
from gradgate._interface import Gradients, Weights
from gradgate._kernels import overlap
from gradgate._kernels.mixed import Piece
from gradgate._names import Names, named
from gradgate.torch._kernels import PLAIN, Tensors, TorchNative, is_dense, kernels_for


def is_tensor(item: Any) -> bool:
    return isinstance(item, torch.Tensor)


def named_parameters(source: Any) -> tuple[Names, list[torch.Tensor]]:
    """The distinct parameters of a module, a dict, or an iterable of them or of named ones."""
    if isinstance(source, torch.nn.Module):
        source = list(source.named_parameters(remove_duplicate=False))
    return named(source, is_tensor)


def grads_of(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
    try:
        grads = [parameter.grad for parameter in parameters]
    except AttributeError:
        culprit = next(item for item in parameters if not is_tensor(item))
        raise TypeError(
            f"Expected parameters, but one item is a {type(culprit).__name__}. "
            "Pass model.parameters()."
        ) from None
    if grads and all(grad is None for grad in grads):
        _warn_if_gradients(parameters)
    return grads


def _warn_if_gradients(tensors: Sequence[torch.Tensor]) -> None:
    if not any(t.requires_grad or isinstance(t, torch.nn.Parameter) for t in tensors):
        warn(
            "None of these tensors has or needs a gradient, so nothing is clipped. If they are the "
            "gradients themselves, pass their parameters instead."
        )


def collect(parameters: Sequence[torch.Tensor], grads: list[torch.Tensor | None]) -> Gradients:
    """``grads``, which belong to ``parameters``, as the rules take them."""
    if not torch.compiler.is_compiling():
        _resolve_signs(parameters, grads)
    kernels = distinct_kernels(grads, parameters)

    def weights() -> Weights:
        own = [None if g is None else p for p, g in zip(parameters, grads, strict=True)]
        return Weights(kernels_for(own), [p.ndim for p in parameters], [0] * len(parameters))

    return Gradients(kernels, [grad is not None for grad in grads], weights)


def _resolve_signs(parameters: Sequence[torch.Tensor], grads: list[torch.Tensor | None]) -> None:
    """A lazily conjugated or negated tensor's memory has the wrong signs for a clamp or a step."""
    for index, grad in enumerate(grads):
        if grad is not None and (grad.is_conj() or grad.is_neg()):
            _replace(parameters, grads, index, grad.resolve_conj().resolve_neg())


def _replace(
    parameters: Sequence[torch.Tensor], grads: list[torch.Tensor | None], i: int, copy: torch.Tensor
) -> None:
    if parameters[i].grad is grads[i]:
        parameters[i].grad = copy
    grads[i] = copy


def distinct_kernels(
    grads: list[torch.Tensor | None], parameters: Sequence[torch.Tensor] | None = None
) -> Piece:
    """Kernels under which each element counts once and is scaled once. ``grads`` is brought in line.

    A gradient that is there twice (its parameter listed twice, its weights tied, or one tensor
    assigned to two parameters) gives way to None. Autograd can also hand separate parameters views
    of the same memory. Those are separate gradients, and the later one becomes a copy.
    """
    kernels = kernels_for(grads)
    if isinstance(kernels, TorchNative) and kernels.table.disjoint():
        return kernels
    if hasattr(kernels, "disjoint") and kernels.disjoint():  # Triton's
        return kernels
    changed = _drop_repeats(grads)
    if not torch.compiler.is_compiling() and not _plainly_disjoint(grads):
        changed |= _separate(grads, parameters)
    return kernels_for(grads) if changed else kernels


def _drop_repeats(grads: list[torch.Tensor | None]) -> bool:
    # Not by id(), for which the compiler would build a new graph for each step's new gradients.
    seen, changed, key = set(), False, (lambda t: t) if torch.compiler.is_compiling() else id
    for index, grad in enumerate(grads):
        if grad is not None and key(grad) in seen:
            grads[index], changed = None, True
        seen.add(key(grad))
    return changed


def _separate(grads: list[torch.Tensor | None], parameters: Sequence[torch.Tensor] | None) -> bool:
    views, changed = [_view(grad) for grad in grads], False
    for i, j in overlap.collisions(views):
        tied = parameters is None or _same(_view(parameters[i]), _view(parameters[j]))
        if i != j and tied and _same(views[i], views[j]):
            grads[j], changed = None, True
        elif parameters is not None and (grad := grads[j]) is not None:
            _replace(parameters, grads, j, grad.clone())
            changed = True
    return changed


def _plainly_disjoint(grads: Tensors) -> bool:
    """A quick test for the usual case: dense tensors whose address ranges do not meet."""
    own = [grad for grad in grads if _has_memory(grad) and grad is not None]
    if not all(grad.is_contiguous() or is_dense(grad) for grad in own):
        return False
    starts = np.array([grad.data_ptr() for grad in own], np.uint64)
    return overlap.disjoint(starts, starts + np.array([grad.nbytes for grad in own], np.uint64))


def _has_memory(tensor: torch.Tensor | None) -> bool:
    """Whether the tensor has elements at an address. A lazy device's have none."""
    if tensor is None or type(tensor) not in PLAIN or tensor.layout != torch.strided:
        return False
    return tensor.device.type not in ("meta", "xla", "lazy") and tensor.numel() > 0


def _view(tensor: torch.Tensor | None) -> overlap.View | None:
    if tensor is None or not _has_memory(tensor):
        return None
    size = tensor.element_size()
    strides = tuple(stride * size for stride in tensor.stride())
    return overlap.View(
        tensor.data_ptr(), tuple(tensor.shape), strides, size, tensor.dtype, tensor.device
    )


def _same(first: overlap.View | None, second: overlap.View | None) -> bool:
    return first is not None and second is not None and first.same_elements(second)
