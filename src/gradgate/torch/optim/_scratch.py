"""Temporary tensors in one allocation."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from gradgate._kernels.mixed import grouped
from gradgate.torch._kernels.arrays import backend_on

# In elements. A multi-tensor kernel takes vector loads only from aligned addresses.
_ALIGNMENT = 8


class Scratch:
    """Unset tensors that are laid out as some dense ones of one dtype are.

    Those of one shape lie together, so that a factor for each tensor costs a launch for each shape.
    """

    def __init__(self, like: Sequence[Tensor]) -> None:
        layouts = list(zip(map(Tensor.size, like), map(Tensor.stride, like), strict=True))
        groups = grouped(range(len(like)), layouts.__getitem__)
        rooms = [-(-shape.numel() // _ALIGNMENT) * _ALIGNMENT for shape, _ in groups]
        lengths = [
            room * len(members) for room, members in zip(rooms, groups.values(), strict=True)
        ]
        self.flat = like[0].new_empty(sum(lengths))
        self._stacks = [
            run.as_strided((len(members), *shape), (room, *strides))
            for run, room, ((shape, strides), members) in zip(
                self.flat.split_with_sizes(lengths), rooms, groups.items(), strict=True
            )
        ]
        self._order = tuple(chain(*groups.values()))
        views = dict(zip(self._order, chain(*map(Tensor.unbind, self._stacks)), strict=True))
        self.tensors = list(map(views.__getitem__, range(len(like))))

    @classmethod
    def copy_of(cls, tensors: Sequence[Tensor]) -> Scratch:
        scratch = cls(tensors)
        scratch.load(tensors)
        return scratch

    def load(self, tensors: Sequence[Tensor]) -> None:
        torch._foreach_copy_(self.tensors, list(tensors))

    def zero_nonfinite(self) -> None:
        self.flat.nan_to_num_(0, 0, 0)

    def scale(self, factors: Tensor) -> None:
        """Multiply by a factor for each tensor, or by a 0-d one, in the factors' own precision."""
        if not factors.ndim:
            self.flat.mul_(factors[None])  # with an axis, it takes part in type promotion
            return
        order = backend_on(factors.device).constant(self._order, torch.int64)
        runs = factors.index_select(0, order).split_with_sizes(list(map(len, self._stacks)))
        for stack, entries in zip(self._stacks, runs, strict=True):
            stack.mul_(entries.view([-1] + [1] * (stack.ndim - 1)))
