"""Giving a buffer its last good value back, after a bad batch has left NaN or inf in it.

Batch norm updates its statistics in the forward pass, where no skip can hold them. Training does
not use them, so it looks healthy while evaluation gives NaN for good.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from operator import getitem, is_
from typing import Any

import numpy as np
import torch

from gradgate._core.errors import listing, warn
from gradgate._core.names import without_wrappers
from gradgate._core.skips import RateLimitedLog
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._gradients.questions import Answer, Questions
from gradgate.torch._gradients.sampling import SAMPLE_EVERY
from gradgate.torch._kernels.dispatch import kernels_for
from gradgate.torch._passes.batch import are_equal
from gradgate.torch._passes.copies import Copier, Copies, put_back
from gradgate.torch._passes.snapshot import MAX_COPIED_BYTES, SMALL_BUFFERS_BYTES
from gradgate.torch._private import buffers_of

_ABSENT = torch.empty(0)
"""Stands for a buffer that has been set to None, or removed."""


class _Buffer:
    """One place in the model, whose tensor a forward pass may write to or replace."""

    def __init__(self, name: str, module: torch.nn.Module, key: str) -> None:
        self.name, self.module, self.key = name, module, key
        self.table = buffers_of(module)
        self.identity = self.current_identity()
        self.is_statistic = getattr(module, "track_running_stats", False) is True
        self.excused: float | None = None
        """inf while it holds one that is meant, as a mask does. NaN once that has been reported."""

    def tensor(self) -> torch.Tensor:
        try:
            tensor = self.table[self.key]
        except KeyError:
            return _ABSENT
        return _ABSENT if tensor is None else local(tensor)

    def current_identity(self) -> tuple[int, int]:
        tensor = getattr(self.module, self.key, None)
        counted = isinstance(tensor, torch.Tensor) and not tensor.is_inference()
        return id(tensor), tensor._version if counted else 0  # type: ignore[union-attr]

    def restore(self, values: torch.Tensor) -> None:
        tensor = self.tensor()
        if tensor.shape == values.shape and not tensor.is_inference():
            put_back(tensor, values.to(tensor))
        elif values.numel():
            setattr(self.module, self.key, values.clone())


class BufferGuard:
    """Checks the buffers after each micro-batch on the CPU, and elsewhere in each update's wait.

    Large buffers are mostly constant, as masks are, and are copied only once they have changed.
    """

    def __init__(self, model: torch.nn.Module, log: RateLimitedLog) -> None:
        self._model, self._log = model, log
        self._windows = 0
        self._asked: Answer | None = None
        self._any_nonfinite = False
        self.start_afresh()

    def start_afresh(self) -> None:
        """The model may have been loaded, after which the copies are of another run."""
        self.copied: list[_Buffer] = []
        self._uncopied: list[_Buffer] = []
        self._copier, self._good, self.latest = Copier(), Copies(), Copies()
        self.tensors: list[Any] = []
        self._find()

    def check_now(self, bad_batch: bool = False) -> None:
        """Restore what is spoiled, and copy the rest. On an accelerator this waits."""
        if not self._floats:
            self.copy()
            return
        if self.is_on_cpu and not self._any_nonfinite:  # a few sums then show that all is well
            copies = self.copy()
            if all(
                math.isfinite(abs(each.sum().item())) for each in copies.joined if _is_float(each)
            ):
                self._good = copies
                return
        self._settle(_fetched(_magnitudes(self._floats)), bad_batch)

    def after_batch(self, losses: Sequence[Any] = ()) -> None:
        """``losses`` are the batch's. Only those that are numbers are looked at."""
        if self.copied and self.is_on_cpu:
            self.check_now(any(isinstance(x, float) and not math.isfinite(x) for x in losses))

    def look(self, questions: Questions) -> None:
        on_device = self._floats and not self.is_on_cpu
        self._asked = questions.ask(_magnitudes(self._floats)) if on_device else None

    def before_step(self, bad_batch: bool) -> None:
        if self._asked is not None:
            asked, self._asked = self._asked, None
            self._settle(asked.value, bad_batch)
        if self._uncopied:
            if bad_batch:
                self._name_spoiled(self._uncopied)
            self._copy_those_that_change()

    def end_window(self) -> None:
        self._windows += 1
        if self._windows == 1 or self._windows % SAMPLE_EVERY == 0:
            self._find()  # a forward pass may register buffers

    def copy(self) -> Copies:
        if not self.copied:
            return Copies()
        try:  # mostly they are the tensors that they were, and plain
            are_same = all(map(is_, map(getitem, self._tables, self._keys), self.tensors))
        except KeyError:
            are_same = False
        if not are_same:
            self.tensors = list(map(_Buffer.tensor, self.copied))
        self.latest = self._copier.copy(self.tensors)
        return self.latest

    def changed_since(self, copies: Copies) -> dict[str, torch.Tensor]:
        """By name, the values in ``copies`` that the buffers no longer have. This may wait."""
        pairs = zip(self.copied, copies.values(), strict=False)
        return {b.name: then.clone() for b, then in pairs if not are_equal(then, b.tensor())}

    def load(self, values: Mapping[str, torch.Tensor]) -> None:
        for buffer in self.copied + self._uncopied:
            if buffer.name in values:
                buffer.restore(values[buffer.name])

    def _settle(self, magnitudes: Any, bad_batch: bool) -> None:
        any_nonfinite = not np.isfinite(magnitudes).all()
        if any_nonfinite or self._any_nonfinite:
            good = dict(zip(self.copied, self._good.values(), strict=True))
            pairs = zip(self._floats, magnitudes, strict=True)
            self._restore([b for b, x in pairs if self._is_spoiled(b, x, good[b], bad_batch)], good)
        self._any_nonfinite = any_nonfinite
        self._good = self.copy()

    def _is_spoiled(
        self, buffer: _Buffer, magnitude: float, good: torch.Tensor, bad_batch: bool
    ) -> bool:
        """Whether it is to be restored. If it cannot be, or its inf is meant, that is noted."""
        if math.isfinite(magnitude):
            buffer.excused = None
        elif math.isnan(magnitude):
            if not math.isnan(buffer.excused or 0) and good.numel() and not good.isnan().any():
                return True
            self._name_spoiled([buffer])
        elif buffer.excused is None:
            # A module may well reset a buffer to inf, as an observer of quantization does.
            if (bad_batch or buffer.is_statistic) and good.numel() and good.isfinite().all():
                return True
            buffer.excused = math.inf
        return False

    def _restore(self, spoiled: Sequence[_Buffer], good: Mapping[_Buffer, torch.Tensor]) -> None:
        # A layer's statistics and its count of batches go back together.
        layers = {buffer.module for buffer in spoiled if buffer.is_statistic}
        for buffer, values in good.items():
            if buffer in spoiled or buffer.module in layers:
                buffer.restore(values)
        if spoiled:
            self._log.warn(
                "buffers",
                f"A batch left NaN or inf in the buffers {listing([b.name for b in spoiled])}. "
                "They have their last good values back.",
            )

    def _name_spoiled(self, buffers: Sequence[_Buffer]) -> None:
        buffers = [b for b in buffers if not math.isnan(b.excused or 0) and _is_float(b.tensor())]
        if not buffers:
            return
        pairs = zip(buffers, _fetched(_magnitudes(buffers)), strict=True)
        spoiled = [buffer for buffer, magnitude in pairs if math.isnan(magnitude)]
        for buffer in spoiled:
            buffer.excused = math.nan
        if spoiled:
            warn(
                f"The buffers {listing([buffer.name for buffer in spoiled])} hold NaN, and there "
                "is no good copy to restore them from. Reset them, or load the last checkpoint."
            )

    def _copy_those_that_change(self) -> None:
        for buffer in [b for b in self._uncopied if b.current_identity() != b.identity]:
            if _bytes([*self.copied, buffer]) <= MAX_COPIED_BYTES:
                self._uncopied.remove(buffer)
                self._add([buffer])

    def _find(self) -> None:
        known = {(id(b.module), b.key) for b in (*self.copied, *self._uncopied)}
        new = [b for b in _buffers_of(self._model) if (id(b.module), b.key) not in known]
        room = SMALL_BUFFERS_BYTES - _bytes(self.copied)
        small: list[_Buffer] = []
        for buffer in sorted(new, key=lambda buffer: _bytes([buffer])):
            room -= _bytes([buffer])
            (small if room >= 0 or buffer.is_statistic else self._uncopied).append(buffer)
        self._add(small)

    def _add(self, buffers: list[_Buffer]) -> None:
        self.copied += buffers
        self._tables, self._keys = [b.table for b in self.copied], [b.key for b in self.copied]
        self.tensors = list(map(_Buffer.tensor, self.copied))
        if buffers:
            self._good = self.copy()
        self._floats = [buffer for buffer in self.copied if _is_float(buffer.tensor())]
        self.is_on_cpu = all(buffer.tensor().is_cpu for buffer in self.copied)


def _buffers_of(model: torch.nn.Module) -> Iterator[_Buffer]:
    for path, module in model.named_modules():
        for key, tensor in module.named_buffers(recurse=False):
            if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
                continue
            if not tensor.is_quantized:
                yield _Buffer(without_wrappers(f"{path}.{key}" if path else key), module, key)


def _is_float(tensor: torch.Tensor) -> bool:
    """Floats of 8 bits are left out: they are quantized constants, which few operators take."""
    return tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize > 1)


def _magnitudes(buffers: Sequence[_Buffer]) -> Any:
    """A number for each buffer that is NaN or inf exactly where an element is."""
    tensors = map(_Buffer.tensor, buffers)
    kernels = kernels_for([t.detach() if t.requires_grad else t for t in tensors])
    with kernels.backend.quiet():
        return kernels.measure(2).scale


def _fetched(values: Any) -> Any:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else values


def _bytes(buffers: Sequence[_Buffer]) -> int:
    return sum(buffer.tensor().nbytes for buffer in buffers)
