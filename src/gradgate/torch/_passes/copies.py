"""Copies of many small tensors, taken with a launch or two for each dtype."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch

from gradgate._kernels.mixed import grouped

_form, _nbytes = attrgetter("shape", "dtype"), attrgetter("nbytes")
_JOINED_BYTES = 1 << 16
"""A larger tensor is copied by itself."""


class _Group(NamedTuple):
    """Tensors that one ``cat`` or ``stack`` joins."""

    members: Sequence[int]
    tensors: list[torch.Tensor]
    shapes: list[torch.Size]


class Copies(NamedTuple):
    groups: Sequence[_Group] = ()
    joined: Sequence[torch.Tensor] = ()
    """One tensor for each group."""

    def values(self) -> list[torch.Tensor]:
        """A view for each tensor that was copied, in their order."""
        found: dict[int, torch.Tensor] = {}
        for (members, _, shapes), joined in zip(self.groups, self.joined, strict=True):
            parts = joined.reshape(-1).split([shape.numel() for shape in shapes])
            found.update(zip(members, map(torch.Tensor.view, parts, shapes), strict=True))
        return [found[index] for index in range(len(found))]


class Copier:
    """Remembers how to group its tensors, for as long as it is given the same ones."""

    def __init__(self) -> None:
        self._tensors: Sequence[torch.Tensor] = []
        self._sizes: list[int] = []
        self._groups: list[_Group] = []

    def copy(self, tensors: Sequence[torch.Tensor]) -> Copies:
        if not tensors:
            return Copies()
        sizes = list(map(_nbytes, tensors))
        if sizes != self._sizes or not all(map(is_, tensors, self._tensors)):
            self._tensors, self._sizes, self._groups = tensors, sizes, []
            for members in grouped(range(len(tensors)), lambda i: _kind(tensors[i], i)).values():
                chosen = [tensors[index] for index in members]
                self._groups.append(_Group(members, chosen, [each.shape for each in chosen]))
        with torch.no_grad():
            return Copies(self._groups, [_join(group.tensors) for group in self._groups])


class HostCopier:
    """Copies into host memory, which it takes ahead of time and uses again for each copy."""

    def __init__(self) -> None:
        self._memory: dict[Any, list[torch.Tensor]] = defaultdict(list)

    def reserve(self, tensors: Sequence[torch.Tensor]) -> None:
        try:
            for form, alike in grouped(tensors, _form).items():
                # The system would give out the pages of torch.empty only when they are used.
                missing = alike[len(self._memory[form]) :]
                self._memory[form] += [
                    torch.zeros(form[0], dtype=form[1], device="cpu") for _ in missing
                ]
        except (RuntimeError, MemoryError) as error:
            size = sum(map(_nbytes, tensors)) / 1e9
            raise MemoryError(
                f"There is no host memory for two snapshots of {size:.3g} GB each, which recover= "
                "keeps. Free some, or leave recover= out."
            ) from error

    def copy(self, tensors: Sequence[torch.Tensor]) -> Copies:
        self.reserve(tensors)
        free = {form: iter(blocks) for form, blocks in self._memory.items()}
        copies = [next(free[_form(each)]).copy_(each.detach()) for each in tensors]
        return Copies([_Group([i], [], [each.shape]) for i, each in enumerate(copies)], copies)


def put_back(tensor: torch.Tensor, values: torch.Tensor, has_moved: bool = False) -> None:
    """Autograd is not told of the write, since a graph that is yet to be used may hold the tensor.

    A tensor that ``has_moved`` to other memory, which may be another tensor's, gets its own.
    """
    with torch.inference_mode(tensor.is_inference()):
        if has_moved or _form(tensor) != _form(values):
            tensor.data = values.to(tensor.device, copy=True)
        else:
            # An expanded tensor has each element only once, and refuses to be written whole.
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor.data[once].copy_(values[once])


def _kind(tensor: torch.Tensor, index: int) -> Any:
    if tensor.nbytes > _JOINED_BYTES:
        return index
    return tensor.dtype, tensor.device, tensor.ndim == 1 or tensor.shape


def _join(tensors: list[torch.Tensor]) -> torch.Tensor:
    if len(tensors) == 1:
        return tensors[0].clone()
    return torch.cat(tensors) if tensors[0].ndim == 1 else torch.stack(tensors)
