"""The back end in PyTorch's own operators, for any device and layout.

Tensors go through in buckets of a bounded size: a piece of a large one, or many small ones end to
end. A bucket takes a fixed number of operators, and its results are stored unless ``skip`` holds.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.norms import Norms
from gradgate._kernels.portable import blocks
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._kernels.portable import TorchPortable
from gradgate.torch.optim._formulas import Formula
from gradgate.torch.optim._rows import Rows, SkipFlag

# In elements. The CPU's buckets fit its cache; an accelerator's are larger, to hide the launches.
CPU_BUCKET, DEVICE_BUCKET = 1 << 16, 1 << 22


class _Bucket:
    """Pieces of tensors. Each has the row that owns it, and a block of each shaped column."""

    def __init__(
        self, pieces: Sequence[tuple[int, tuple[Tensor, ...]]], backend: ArrayBackend
    ) -> None:
        self.owners = tuple(owner for owner, _ in pieces)
        self._columns = list(zip(*(row for _, row in pieces), strict=True))
        self.sizes = tuple(block.numel() for block in self._columns[0])
        self._wide = torch.promote_types(self._columns[0][0].dtype, torch.float32)
        self._backend = backend

    def read(self) -> list[Tensor]:
        """Each column as one vector, in at least float32. It may be the very memory."""
        flat = ([block.reshape(-1) for block in column] for column in self._columns)
        return [
            (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).to(self._wide) for pieces in flat
        ]

    def write(self, column: int, values: Tensor) -> None:
        targets = list(self._columns[column])
        parts = values.to(targets[0].dtype).split_with_sizes(self.sizes)
        torch._foreach_copy_(
            targets, [part.view_as(b) for part, b in zip(parts, targets, strict=True)]
        )

    def spread(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A number for each row, or one for all, as a vector that broadcasts to the elements."""
        values = values.to(dtype or self._wide)
        if values.ndim == 0:
            return values[None]
        if len(self.owners) == 1:
            return values[self.owners[0]][None]
        by_piece = values.index_select(0, self._backend.constant(self.owners, torch.int64))
        sizes = self._backend.constant(self.sizes, torch.int64)
        return by_piece.repeat_interleave(sizes, output_size=sum(self.sizes))


class PortableSteps:
    """Real, strided rows on one device, of one dtype in each column, that share no weights."""

    takes_numpy, begun = False, True

    def __init__(self, formula: Formula, rows: Rows) -> None:
        self.backend: ArrayBackend = backend_on(rows.weights[0].device)
        self._formula = formula
        self._rows = rows
        self._buckets = list(self._cut())

    def measure(self, factors: Array) -> tuple[Norms, Norms]:
        weights: list[Norms] = []
        directions: list[Norms] = []
        for bucket, old, direction, _ in self._directions(factors):
            for norms, values in ((weights, old[0]), (directions, direction)):
                norms.append(TorchPortable(values.split_with_sizes(bucket.sizes), True).measure(2))
        return self._by_row(weights), self._by_row(directions)

    def step(self, factors: Array, rates: Array, skip: SkipFlag | None) -> None:
        stored = self._rows.weights[0].dtype
        for bucket, old, direction, moments in self._directions(factors):
            weights, change = old[0], bucket.spread(-rates) * direction
            new: dict[int, Tensor] = dict(enumerate(moments, start=2))
            if self._rows.compensations is None:
                new[0] = change.add_(weights)
            else:
                new[0] = (weights + change.add_(old[-1])).to(stored).to(weights.dtype)
                lost = (weights - new[0]).add_(change)
                new[len(old) - 1] = lost.masked_fill_(lost.isnan(), 0)  # a weight of −inf gives NaN
            for column, values in new.items():
                bucket.write(
                    column, values if skip is None else old[column].where(skip.flag, values)
                )
        if counts := self._rows.counts:
            rises: Any = 1 if skip is None else [skip.rise] * len(counts)
            torch._foreach_add_(list(counts), rises)

    def _directions(
        self, factors: Tensor
    ) -> Iterator[tuple[_Bucket, list[Tensor], Tensor, list[Tensor]]]:
        """Each bucket with its columns as they are, its direction and its new moments."""
        formula, coefficients = self._formula, []
        if counts := self._rows.counts:
            coefficients = formula.coefficients(self.backend.array(torch.stack(list(counts))))
        for bucket in self._buckets:
            weights, grads, *state = old = bucket.read()
            # In the factors' dtype: one that clips the greatest floats is too small for float32.
            true = (grads * bucket.spread(factors, factors.dtype)).to(weights.dtype)
            by_element = [bucket.spread(values) for values in coefficients]
            yield bucket, old, *formula.direction(weights, true, state, by_element)

    def _cut(self) -> Iterator[_Bucket]:
        limit = CPU_BUCKET if self._rows.weights[0].is_cpu else DEVICE_BUCKET
        pieces: list[tuple[int, tuple[Tensor, ...]]] = []
        room = limit
        for owner, row in enumerate(zip(*self._rows.shaped(), strict=True)):
            if not (size := row[0].numel()):
                continue
            cut = [row] if size <= limit else zip(*(blocks(t, limit) for t in row), strict=True)
            for piece in cut:
                if piece[0].numel() > room:
                    yield _Bucket(pieces, self.backend)
                    pieces, room = [], limit
                pieces.append((owner, piece))
                room -= piece[0].numel()
        if pieces:
            yield _Bucket(pieces, self.backend)

    def _by_row(self, by_bucket: Sequence[Norms]) -> Norms:
        """From the norms of the pieces to those of the rows."""
        backend, xp = self.backend, self.backend.xp
        empty = Norms(xp, backend.full((1,), 0.0), backend.full((1,), 1.0))
        pieces = Norms.concat(xp, [empty, *by_bucket])
        places: list[list[int]] = [[] for _ in self._rows.weights]
        for place, owner in enumerate((i for b in self._buckets for i in b.owners), start=1):
            places[owner].append(place)
        joined = [pieces]
        for row_places in places:
            if len(row_places) > 1:
                run = slice(row_places[0], row_places[-1] + 1)
                row_places[0] = len(pieces.scale) + len(joined) - 1
                joined.append(
                    Norms(xp, pieces.scale[None, run], pieces.ratio[None, run]).joint(2, 1)
                )
        norms = Norms.concat(xp, joined)
        order = backend.constant(
            tuple(row_places[0] if row_places else 0 for row_places in places), torch.int64
        )
        return Norms(xp, xp.take(norms.scale, order), xp.take(norms.ratio, order))
