"""From what the user passes to one gradient for each parameter, every element counted once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import count
from operator import itemgetter
from typing import Any

import torch

from gradgate._core.errors import warn
from gradgate._core.interface import Gradients, Kernels, WeightKernels
from gradgate._core.names import Names, as_list, named
from gradgate.torch._gradients import layout
from gradgate.torch._gradients.aliases import distinct_kernels, resolve_signs
from gradgate.torch._gradients.shards import collect_shards
from gradgate.torch._kernels.dispatch import kernels_for


def is_tensor(item: Any) -> bool:
    return isinstance(item, torch.Tensor)


def named_parameters(source: Any) -> tuple[Names, list[torch.Tensor]]:
    """The distinct parameters of a module, a dict, or an iterable of them or of named ones."""
    if isinstance(source, torch.nn.Module):
        source = list(source.named_parameters(remove_duplicate=False))
    if torch.compiler.is_compiling():
        return named(source, is_tensor)
    items = list(source.items()) if isinstance(source, Mapping) else as_list(source, is_tensor)
    if (split := _keys_and_tensors(items)) is None:
        return named(items, is_tensor)
    keys, tensors = split
    if len(distinct := dict.fromkeys(ids := list(map(id, tensors)))) == len(tensors):
        return _names(keys, None), tensors
    numbers = dict(zip(distinct, count()))
    names = _names(keys, tuple(map(numbers.__getitem__, ids)))
    return names, list(dict(zip(ids, tensors, strict=True)).values())


def _keys_and_tensors(items: list[Any]) -> tuple[Sequence[Any], list[torch.Tensor]] | None:
    """None unless the items are all tensors, or all pairs of a string and a tensor."""
    keys: Sequence[Any] = range(len(items))
    if (kinds := set(map(type, items))) == {tuple} and set(map(len, items)) == {2}:
        keys, items = tuple(map(itemgetter(0), items)), list(map(itemgetter(1), items))
        kinds = set(map(type, items)) if set(map(type, keys)) == {str} else {object}
    return (keys, items) if all(issubclass(kind, torch.Tensor) for kind in kinds) else None


@lru_cache(maxsize=32)
def _names(keys: Sequence[Any], numbers: tuple[int, ...] | None) -> Names:
    """Names follow from the keys, and from which tensors are one: those with the same number."""
    stand_ins = [object() for _ in keys]
    listed = stand_ins if numbers is None else [stand_ins[number] for number in numbers]
    return named(list(zip(keys, listed, strict=True)), lambda item: type(item) is object)[0]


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


def collect(
    parameters: Sequence[torch.Tensor], grads: list[torch.Tensor | None], source: Any = None
) -> Gradients:
    """``grads``, which belong to ``parameters``, as the rules take them.

    ``source`` is where the parameters came from. Only a module can say how FSDP1 has cut them.
    """
    if not torch.compiler.is_compiling():
        resolve_signs(parameters, grads)
    if rounds := layout.rounds(parameters, source):
        return collect_shards(parameters, grads, rounds)
    return gradients_of(parameters, grads, distinct_kernels(grads, parameters))


def gradients_of(
    parameters: Sequence[torch.Tensor], grads: Sequence[torch.Tensor | None], kernels: Kernels
) -> Gradients:
    """For gradients that are distinct and whole, and their kernels."""

    def weights() -> WeightKernels:
        with_grads = [None if g is None else p for p, g in zip(parameters, grads, strict=True)]
        return WeightKernels(
            kernels_for(with_grads), [p.ndim for p in parameters], [0] * len(parameters)
        )

    return Gradients(kernels, [grad is not None for grad in grads], weights)
