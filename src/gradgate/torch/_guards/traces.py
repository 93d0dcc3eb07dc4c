"""Taking a dropped batch or a skipped window out of the buffers, where the user runs the model.

The gate meets such a batch only after its forward pass. It has an earlier copy of the buffers, but
the user may have written to them since, as by loading the model. So a buffer goes back only if it
has changed in the way that the last good batch changed it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import attrgetter, sub
from typing import NamedTuple

import torch

from gradgate.torch._guards.buffers import BufferGuard
from gradgate.torch._passes.batch import are_equal
from gradgate.torch._passes.copies import Copies

_version = attrgetter("_version")


class _Mark(NamedTuple):
    copies: Copies
    tensors: Sequence[torch.Tensor]
    """The buffers as they were then, and last a weight, which shows whether the model is loaded."""
    versions: list[int]
    is_close: bool
    """Whether it was taken just before the forward pass."""


class _Change(NamedTuple):
    """What has happened from a mark until the backward pass that follows it."""

    copies: Copies
    writes: list[int]
    is_close: bool


class BufferTraces:
    def __init__(self, guard: BufferGuard, weight: torch.Tensor) -> None:
        self._guard, self._weight = guard, weight
        self.start_afresh()

    def start_afresh(self, window: Mapping[str, torch.Tensor] | None = None) -> None:
        """``window`` is what ``of_window`` gave for an open window that has been loaded."""
        self._mark: _Mark | None = None
        self._last: tuple[_Change | None, _Change | None] = None, None
        """The last batch's change, after that of the good batch before it."""
        self._first: tuple[_Change | None, _Change | None] = None, None
        """The same for the open window's first batch."""
        self._loaded = window or {}
        self.mark(self._guard.latest)

    def mark(self, copies: Copies, is_close: bool = False) -> None:
        """The buffers now have the values in ``copies``, and a forward pass is to come."""
        if copies.joined:
            tensors = [t for t in (*self._guard.tensors, self._weight) if not t.is_inference()]
            if len(tensors) == len(self._guard.tensors) + 1:
                self._mark = _Mark(copies, tensors, list(map(_version, tensors)), is_close)

    def note_batch(self, opens_window: bool) -> None:
        """Between a batch's forward pass and its backward pass."""
        mark, self._mark = self._mark, None
        if mark is not None:
            writes = list(map(sub, map(_version, mark.tensors), mark.versions))
            self._last = self._last[1], _Change(mark.copies, writes, mark.is_close)
        if opens_window:
            self._first, self._loaded = (self._last if mark else (None, None)), {}

    def after_batch(self, may_drop: bool, is_dropped: bool) -> None:
        """On an accelerator, only a loop that ``may_drop`` pays for a copy after each batch."""
        guard = self._guard
        if is_dropped:
            self._take_back(self._values(*self._last, is_bad=True))
            self._last = None, self._last[0]
        if guard.is_on_cpu or may_drop:
            self.mark(guard.latest if guard.is_on_cpu else guard.copy())

    def of_window(self, is_bad: bool = True) -> Mapping[str, torch.Tensor]:
        """By name, the values that a skip would give back. This may wait."""
        return self._loaded or self._values(*self._first, is_bad)

    def skip_window(self, is_bad: bool) -> None:
        """A window is not ``is_bad`` if it has only overflowed, as a scaler's first ones do."""
        if self._loaded or self._first[1] is not None:
            self._take_back(self.of_window(is_bad))
            self._last = None, self._first[0]

    def end_window(self, may_have_changed: bool) -> None:
        if self._loaded or self._last[1] is not None or self._first[1] is not None:
            self.mark(self._guard.copy() if may_have_changed else self._guard.latest)
        else:
            self._mark = None  # the gate ran this window itself
        self._first, self._loaded = (None, None), {}

    def _take_back(self, values: Mapping[str, torch.Tensor]) -> None:
        if values:
            self._guard.load(values)
            self._guard.after_batch()

    def _values(
        self, good: _Change | None, change: _Change | None, is_bad: bool
    ) -> dict[str, torch.Tensor]:
        if change is None:
            return {}
        buffers, values = self._guard.copied, change.copies.values()
        if good is not None and len(good.writes) != len(change.writes):
            good = None
        usual, earlier = (good.writes, good.copies.values()) if good else ([0] * len(values), [])
        was_loaded = change.writes[-1] != (good.writes[-1] if good else 0)
        takes_all = is_bad and not was_loaded and (change.is_close or good is None)
        rows = list(zip(buffers, values, change.writes, usual, strict=False))
        # A layer's statistics go back together, however often it has counted a batch.
        reset = {b.module for b, then, n, m in rows if then.is_floating_point() and n not in (0, m)}

        def is_the_passes(index: int) -> bool:
            buffer, then, writes, usual = rows[index]
            if takes_all or buffer.is_statistic:
                return takes_all or buffer.module not in reset
            return bool(good and writes == usual and not are_equal(earlier[index], then))

        return {row[0].name: row[1] for index, row in enumerate(rows) if is_the_passes(index)}
