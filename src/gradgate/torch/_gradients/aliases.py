"""Gradients that share memory, or whose memory is not what their values are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch

from gradgate._kernels import overlap
from gradgate._kernels.mixed import MixedKernels, PartKernels
from gradgate.torch._gradients.dtensors import local_parts
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._kernels.dispatch import kernels_for
from gradgate.torch._kernels.grouping import first_present
from gradgate.torch._kernels.memory import known_disjoint, plainly_disjoint, views_of
from gradgate.torch._private import has_cuda_graph_trees, holders_of


def resolve_signs(parameters: Sequence[torch.Tensor], grads: list[torch.Tensor | None]) -> None:
    """A lazily conjugated or negated tensor's memory has the wrong signs for a clamp or a step."""
    present = [grad for grad in grads if grad is not None]
    if not (any(map(torch.Tensor.is_conj, present)) or any(map(torch.Tensor.is_neg, present))):
        return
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


def copy_borrowed(parameters: Sequence[torch.Tensor]) -> None:
    """Replace each gradient whose memory something else holds too, as a CUDA graph does."""
    plain = [p for p in parameters if type(p.grad) is torch.Tensor and not p.grad.is_sparse]
    storages = [p.grad.untyped_storage() for p in plain]  # type: ignore[union-attr]
    holders, are_graphed = list(map(holders_of, storages)), has_cuda_graph_trees()
    if are_graphed or sum(holders) > len(plain):
        ours = Counter(map(id, storages))
        for parameter, storage, count in zip(plain, storages, holders, strict=True):
            if count > ours[id(storage)] or (are_graphed and not parameter.is_cpu):
                parameter.grad = parameter.grad.clone()  # type: ignore[union-attr]


def distinct_kernels(
    grads: list[torch.Tensor | None], parameters: Sequence[torch.Tensor] | None = None
) -> PartKernels:
    """Kernels under which each element counts once and is scaled once. Changes ``grads`` to fit.

    A gradient that is there twice (its parameter listed twice, its weights tied, or one tensor
    assigned to two parameters) gives way to None. Autograd can also hand separate parameters views
    of the same memory. Those are separate gradients, and the later one becomes a copy.
    """
    kernels = kernels_for(local_parts(grads))
    if parameters and not parameters[0].is_cpu and first_present(grads) is None:
        # With no gradient to tell by, the factors must still be taken from the parameters' device.
        return MixedKernels(len(grads), [], backend_on(parameters[0].device))
    if known_disjoint(kernels):
        return kernels
    changed = _drop_repeats(grads)
    if not torch.compiler.is_compiling() and not plainly_disjoint(local_parts(grads)):
        changed |= _separate(grads, parameters)
    return kernels_for(local_parts(grads)) if changed else kernels


def _drop_repeats(grads: list[torch.Tensor | None]) -> bool:
    # Not by id(), for which the compiler would build a new graph for each step's new gradients.
    seen, changed, key = set(), False, (lambda t: t) if torch.compiler.is_compiling() else id
    for index, grad in enumerate(grads):
        if grad is not None and key(grad) in seen:
            grads[index], changed = None, True
        seen.add(key(grad))
    return changed


def _separate(grads: list[torch.Tensor | None], parameters: Sequence[torch.Tensor] | None) -> bool:
    views, changed = views_of(local_parts(grads)), False
    for i, j in overlap.collisions(views):
        tied = parameters is None or _same(*views_of(local_parts([parameters[i], parameters[j]])))
        sparse = any(grad is not None and grad.is_sparse for grad in (grads[i], grads[j]))
        if i != j and tied and not sparse and _same(views[i], views[j]):
            grads[j], changed = None, True
        elif parameters is not None and (grad := grads[j]) is not None:
            replace(parameters, grads, j, grad.clone())
            changed = True
    return changed


def _same(first: overlap.View | None, second: overlap.View | None) -> bool:
    return first is not None and second is not None and first.same_elements(second)
