"""The portable kernels on an accelerator, where a launch costs more than a small tensor's copy.

For what no multi-tensor operator does, small tensors of one shape are stacked, worked on as one,
and copied back. A large tensor is worked on where it lies, as a stack of one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from gradgate._core.arrays import Array
from gradgate._core.interface import WHOLE, Axes, units_of
from gradgate._core.norms import Axis, Norms
from gradgate._kernels.mixed import grouped
from gradgate._kernels.portable import blocks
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
        batches = self._batches()
        pieces = [list(self._rows(batch)) for batch in batches]
        norms = self._measure_rows(chain(*pieces), ord)
        parts, start = [], 0
        for batch, its_pieces in zip(batches, pieces, strict=True):
            run = slice(start, start := start + len(batch) * len(its_pieces))
            part = Norms(self.xp, norms.scale[run], norms.ratio[run])
            parts.append(part if len(its_pieces) == 1 else Norms.stack(self.xp, [part.joint(ord)]))
        norms = Norms.concat(self.xp, parts)
        return Norms(self.xp, *(self._in_order(v, batches) for v in (norms.scale, norms.ratio)))

    def scale(self, factors: Array) -> None:
        if factors.ndim == 0 and self._direct:
            foreach.multiply(self.tensors, factors)
        elif factors.ndim == 0 and self._dense and foreach.can_unscale(self.tensors[0]):
            foreach.unscale(self.tensors, factors)
        else:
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
            rows = [_by_tensor(column, len(batch)) for column in columns]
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

    def _rows(self, batch: _Batch) -> Iterator[Tensor]:
        """The batch's stack, or each block of a large tensor as a stack of one."""
        if len(batch) > 1:
            yield self._stack(batch)
        else:
            yield from (block[None] for block in blocks(self.tensors[batch[0]], self.block))

    def _measure_rows(self, stacks: Iterable[Tensor], ord: float) -> Norms:
        """Each row's norm, relative to its greatest element. A stack takes five launches."""
        peaks, sums = [], []
        for stack in stacks:
            sizes, axes = self._widen(stack).abs(), tuple(range(1, stack.ndim))
            peaks.append(sizes.amax(axes))
            if ord != torch.inf:
                sums.append(sizes.div_(_along_first_axis(peaks[-1], sizes)).pow_(ord).sum(axes))
        scale = torch.cat(peaks)
        ratio = torch.cat(sums) ** (1 / ord) if sums else torch.ones_like(scale)
        return Norms(self.xp, scale, ratio.where((scale > 0) & (scale < torch.inf), 1.0))

    def _measure_units(self, batch: _Batch, axis: Any) -> list[Norms]:
        """The norms of the batch's units, tensor after tensor, in pieces."""
        if axis == WHOLE:
            rows = self._stack(batch)
        elif len(batch) > 1:
            rows = self._stack(batch).movedim(1 + axis, 1).flatten(0, 1)
        else:
            rows = self.tensors[batch[0]].movedim(axis, 0) if axis else self.tensors[batch[0]]
        if not (step := self.block // rows.shape[1:].numel()):  # each unit is larger than a block
            return [TorchPortable(rows.unbind(), dense=False).measure(2)]
        rows = rows if rows.ndim > 1 else rows[:, None]
        pieces = rows.split(step) if len(rows) > step else [rows]
        return [self._measure_block(piece, 2, tuple(range(1, rows.ndim))) for piece in pieces]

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


def _by_tensor(pieces: list[Tensor], count: int) -> Sequence[Tensor]:
    joined = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
    return joined.chunk(count) if count > 1 else [joined]
