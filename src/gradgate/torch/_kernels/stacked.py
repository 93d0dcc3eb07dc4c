"""The portable kernels on an accelerator, where a launch costs more than a small tensor's copy.

For what no multi-tensor operator does, small tensors of one shape are stacked, worked on as one,
and copied back. A large tensor is worked on where it lies, as a stack of one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from gradgate._core.arrays import Array
from gradgate._core.interface import WHOLE, Axes, units_of
from gradgate._core.norms import Axis, Norms
from gradgate._kernels.mixed import grouped
from gradgate.torch._kernels import foreach
from gradgate.torch._kernels.norms import PlainNorms
from gradgate.torch._kernels.portable import TorchPortable

# In elements. Not tuned on a GPU: at 1 TB/s, copying this much float32 in and out takes 4 µs, which
# is about one launch.
_SMALL = 1 << 18
# A stack costs two launches of its own, so it pays only from this many tensors on.
_MIN_STACK = 4

_Batch = tuple[int, ...]


class StackedKernels(TorchPortable):
    """Real tensors of one dtype on one device."""

    def measure(self, ord: float) -> Norms:
        if self._fits_float64 and ord in foreach.ORDERS:
            return super().measure(ord)
        batches, parts = self._batches(), []
        for batch in batches:
            if len(batch) == 1:
                parts.append(Norms.stack(self.xp, [self._measure_tensor(self._stack(batch), ord)]))
            else:
                parts.append(self._measure_block(self._stack(batch).flatten(1), ord, 1))
        norms = Norms.concat(self.xp, parts)
        return Norms(self.xp, *(self._in_order(v, batches) for v in (norms.scale, norms.ratio)))

    def scale(self, factors: Array) -> None:
        if factors.ndim == 0:
            foreach.multiply(self.tensors, factors)
            return
        batches = self._batches()
        for batch, entries in zip(batches, self._by_batch(factors, batches), strict=True):
            with self._rewriting(batch) as stack:
                stack.mul_(_along_first_axis(entries, stack))

    def exceeds(self, lower: Array, upper: Array) -> Array:
        if isinstance(lower, float) and lower == -upper and self._direct and self._fits_float64:
            return self.measure(torch.inf).scale > upper
        batches, ends = self._batches(), []
        for stack in map(self._stack, batches):
            axes = tuple(range(1, stack.ndim))
            in_one_pass = stack.is_contiguous()
            ends.append(
                stack.flatten(1).aminmax(dim=1)
                if in_one_pass
                else (stack.amin(axes), stack.amax(axes))
            )
        least, greatest = (
            self._widen(self._in_order(torch.cat(end), batches)) for end in zip(*ends, strict=True)
        )
        return (least < lower) | (greatest > upper)

    def clamp(self, lower: Array, upper: Array) -> None:
        if isinstance(lower, float):
            self.clamp_to_floats(lower, upper)
            return
        batches = self._batches()
        lows, highs = (self._by_batch(bound.to(self._dtype), batches) for bound in (lower, upper))
        for batch, low, high in zip(batches, lows, highs, strict=True):
            with self._rewriting(batch) as stack:
                stack.clamp_(_along_first_axis(low, stack), _along_first_axis(high, stack))

    def count_units(self, axes: Axes) -> int:
        return sum(self._counts(axes))

    def measure_units(self, axes: Axes) -> Norms:
        found: dict[int, tuple[Tensor, ...]] = {}
        plain = self._fits_float64
        for batch in self._batches(axes):
            pieces = self._measure_units(batch, axes[batch[0]])
            columns = [[n.scale for n in pieces]] + ([] if plain else [[n.ratio for n in pieces]])
            rows = ((torch.cat(c) if len(c) > 1 else c[0]).chunk(len(batch)) for c in columns)
            found.update(zip(batch, zip(*rows, strict=True), strict=True))
        if not found:
            return super().measure_units(axes)
        joined = [torch.cat(c) for c in zip(*(found[i] for i in sorted(found)), strict=True)]
        return PlainNorms(*joined) if plain else Norms(self.xp, *joined)

    def scale_units(self, axes: Axes, factors: Array) -> Array:
        by_tensor = factors.split(self._counts(axes))
        for batch in self._batches(axes):
            entries = [by_tensor[index] for index in batch]
            with self._rewriting(batch) as stack:
                shape, axis = [len(batch)] + [1] * (stack.ndim - 1), axes[batch[0]]
                if axis is not None and axis != WHOLE:
                    shape[1 + axis] = -1
                stack.mul_((torch.cat(entries) if len(batch) > 1 else entries[0]).view(shape))
        return (factors != 1).any()

    def _measure_units(self, batch: _Batch, axis: Any) -> list[Norms]:
        """The norms of the batch's units, tensor after tensor, in pieces."""
        stack = self._stack(batch)
        rows = stack if axis == WHOLE else stack.movedim(1 + axis, 1).flatten(0, 1)[..., None]
        if (step := self.block // rows[0].numel()) > 0:
            axes = tuple(range(1, rows.ndim))
            return [self._measure_block(block, 2, axes) for block in rows.split(step)]
        kernels = TorchPortable(rows.unbind(), dense=False)  # each unit is larger than a block
        return [kernels.measure(2)]

    def _measure_block(self, block: Any, ord: float, axis: Axis = None) -> Norms:
        if self._fits_float64 and ord in foreach.ORDERS:
            return PlainNorms(torch.linalg.vector_norm(self._widen(block), ord, axis))
        return super()._measure_block(block, ord, axis)

    def _counts(self, axes: Axes) -> list[int]:
        return [units_of(t.shape, axis) for t, axis in zip(self.tensors, axes, strict=True)]

    def _batches(self, axes: Axes | None = None) -> list[_Batch]:
        """The tensors to work on together. With ``axes``, only those that have units."""
        keys = list(zip((t.shape for t in self.tensors), axes or [WHOLE] * len(self), strict=True))
        batches: list[_Batch] = []
        for (shape, axis), members in grouped(range(len(keys)), keys.__getitem__).items():
            size = shape.numel()
            stacks = size <= _SMALL and len(members) >= _MIN_STACK
            step = max(1, self.block // size) if stacks else 1
            if axis is not None:
                batches += [members[i : i + step] for i in range(0, len(members), step)]
        return batches

    def _stack(self, batch: _Batch) -> Tensor:
        members: list[Tensor] = [self.tensors[index] for index in batch]
        return torch.stack(members) if len(members) > 1 else members[0][None]

    @contextmanager
    def _rewriting(self, batch: _Batch) -> Iterator[Tensor]:
        stack = self._stack(batch)
        yield stack
        if len(batch) > 1:
            torch._foreach_copy_([self.tensors[index] for index in batch], stack.unbind())

    def _by_batch(self, values: Tensor, batches: Sequence[_Batch]) -> Sequence[Tensor]:
        """Each batch's entries of a vector over the tensors, or of a 0-d tensor for all."""
        if values.ndim == 0:
            return [values] * len(batches)
        return self._take(values, tuple(chain(*batches))).split_with_sizes(list(map(len, batches)))

    def _in_order(self, values: Tensor, batches: Sequence[_Batch]) -> Tensor:
        """From entries that come batch after batch, a vector over the tensors."""
        order = list(chain(*batches))
        return self._take(values, tuple(sorted(range(len(order)), key=order.__getitem__)))

    def _take(self, values: Tensor, indices: tuple[int, ...]) -> Tensor:
        if indices == tuple(range(len(indices))):
            return values
        return values.index_select(0, self.backend.constant(indices, torch.int64))


def _along_first_axis(entries: Tensor, stack: Tensor) -> Tensor:
    return entries.view([-1] + [1] * (stack.ndim - 1))
