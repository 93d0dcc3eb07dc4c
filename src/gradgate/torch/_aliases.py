"""Gradients that share memory, or whose memory is not what their values are."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from gradgate._kernels import overlap
from gradgate._kernels.mixed import Piece
from gradgate.torch._kernels import PLAIN, Tensors, is_dense, kernels_for
from gradgate.torch._sharding import local, local_parts


def resolve_signs(parameters: Sequence[torch.Tensor], grads: list[torch.Tensor | None]) -> None:
    """A lazily conjugated or negated tensor's memory has the wrong signs for a clamp or a step."""
    for index, grad in enumerate(grads):
        if grad is not None and (grad.is_conj() or grad.is_neg()):
            replace(parameters, grads, index, grad.resolve_conj().resolve_neg())


def replace(
    parameters: Sequence[torch.Tensor], grads: list[torch.Tensor | None], i: int, copy: torch.Tensor
) -> None:
    """Put ``copy`` in a gradient's place: in the list, and in ``.grad`` if that is where it was."""
    if parameters[i] is not grads[i] and parameters[i].grad is grads[i]:
        parameters[i].grad = copy
    grads[i] = copy


def distinct_kernels(
    grads: list[torch.Tensor | None], parameters: Sequence[torch.Tensor] | None = None
) -> Piece:
    """Kernels under which each element counts once and is scaled once. Changes ``grads`` to fit.

    A gradient that is there twice (its parameter listed twice, its weights tied, or one tensor
    assigned to two parameters) gives way to None. Autograd can also hand separate parameters views
    of the same memory. Those are separate gradients, and the later one becomes a copy.
    """
    kernels = kernels_for(local_parts(grads))
    if _known_disjoint(kernels):
        return kernels
    changed = _drop_repeats(grads)
    if not torch.compiler.is_compiling() and not _plainly_disjoint(grads):
        changed |= _separate(grads, parameters)
    return kernels_for(local_parts(grads)) if changed else kernels


def _known_disjoint(kernels: Piece) -> bool:
    """The native and the Triton kernels have all the addresses at hand."""
    return hasattr(kernels, "disjoint") and kernels.disjoint()


def sharing_memory(tensors: Tensors, kernels: Piece) -> list[int]:
    """The tensors that share memory with an earlier one."""
    if _known_disjoint(kernels) or _plainly_disjoint(tensors):
        return []
    return [j for _, j in overlap.collisions([_view(tensor) for tensor in tensors])]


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
        sparse = any(grad is not None and grad.is_sparse for grad in (grads[i], grads[j]))
        if i != j and tied and not sparse and _same(views[i], views[j]):
            grads[j], changed = None, True
        elif parameters is not None and (grad := grads[j]) is not None:
            replace(parameters, grads, j, grad.clone())
            changed = True
    return changed


def _plainly_disjoint(grads: Tensors) -> bool:
    """A quick test for the usual case: dense tensors whose address ranges do not meet."""
    own = [grad for grad in map(_stored, grads) if has_memory(grad) and grad is not None]
    if not all(grad.is_contiguous() or is_dense(grad) for grad in own):
        return False
    starts = np.array([grad.data_ptr() for grad in own], np.uint64)
    return overlap.disjoint(starts, starts + np.array([grad.nbytes for grad in own], np.uint64))


def has_memory(tensor: torch.Tensor | None) -> bool:
    """Whether the tensor has elements at an address. A lazy device's have none."""
    if tensor is None or type(tensor) not in PLAIN or tensor.layout != torch.strided:
        return False
    return tensor.device.type not in ("meta", "xla", "lazy") and tensor.numel() > 0


def _stored(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """The dense tensor that holds this one's numbers on this rank."""
    return None if tensor is None else tensor._values() if tensor.is_sparse else local(tensor)


def _view(tensor: torch.Tensor | None) -> overlap.View | None:
    if (tensor := _stored(tensor)) is None or not has_memory(tensor):
        return None
    size = tensor.element_size()
    strides = tuple(stride * size for stride in tensor.stride())
    return overlap.View(
        tensor.data_ptr(), tuple(tensor.shape), strides, size, tensor.dtype, tensor.device
    )


def _same(first: overlap.View | None, second: overlap.View | None) -> bool:
    return first is not None and second is not None and first.same_elements(second)
