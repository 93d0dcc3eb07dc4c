"""Giving a buffer its last good value back, after a bad batch has left NaN or inf in it.

Batch norm updates its statistics in the forward pass, where no skip can hold them. Training does
not use them, so it looks healthy while evaluation gives NaN for good.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from gradgate._core.errors import listing, warn
from gradgate._core.names import without_wrappers
from gradgate._core.skips import RateLimitedLog
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._kernels.dispatch import kernels_for
from gradgate.torch._update.sampling import SAMPLE_EVERY
from gradgate.torch._update.update import Answer, Observer, Update

_COPIED_AT_ONCE = 4 << 20
"""Bytes of the smallest buffers that are copied from the start. Larger ones are mostly constant,
as masks are, and are copied only once they have been seen to change."""
_COPIED_AT_MOST = 256 << 20


class _Buffer:
    """One place in the model, whose tensor a forward pass may write to or replace."""

    def __init__(self, name: str, module: torch.nn.Module, key: str) -> None:
        self.name, self.module, self.key = name, module, key
        self.good: torch.Tensor | None = None
        self.identity = self.current_identity()
        self.stays_nonfinite = False
        """Whether its present NaN or inf is meant, as a mask's is, or has been reported."""

    @property
    def tensor(self) -> torch.Tensor | None:
        tensor = getattr(self.module, self.key, None)
        return local(tensor) if isinstance(tensor, torch.Tensor) else None

    @property
    def is_statistic(self) -> bool:
        return getattr(self.module, "track_running_stats", False) is True

    def current_identity(self) -> tuple[int, int]:
        tensor = getattr(self.module, self.key, None)
        counted = isinstance(tensor, torch.Tensor) and not tensor.is_inference()
        return id(tensor), tensor._version if counted else 0  # type: ignore[union-attr]

    def restore(self) -> None:
        tensor, good = self.tensor, self.good
        assert good is not None
        if tensor is not None and tensor.shape == good.shape and not tensor.is_inference():
            tensor.data.copy_(good)  # uncounted, as a graph that is yet to be used may hold it
        else:
            setattr(self.module, self.key, good.clone())


class BufferGuard(Observer):
    """Checks the buffers after each micro-batch on the CPU, and elsewhere in each update's wait."""

    def __init__(self, model: torch.nn.Module, log: RateLimitedLog) -> None:
        self._model, self._log = model, log
        self._copied: list[_Buffer] = []
        self._uncopied: list[_Buffer] = []
        self._windows = 0
        self._asked: Answer | None = None
        self._find()

    def check_now(self, bad_batch: bool = False) -> None:
        """Restore what is spoiled, and copy the rest. On an accelerator this waits."""
        if self._copied:
            self._settle(_fetched(_magnitudes(self._copied)), bad_batch)

    def start_afresh(self) -> None:
        """The model may have been loaded, after which the copies are of another run."""
        self._copied, self._uncopied = [], []
        self._find()

    def after_batch(self, loss: torch.Tensor, weight: float) -> None:
        if self._copied and self._on_cpu:
            self.check_now(bad_batch=loss.is_cpu and not math.isfinite(local(loss.detach())))

    def verify(self, update: Update) -> None:
        self._asked = None
        if self._copied and not self._on_cpu:
            magnitudes = _magnitudes(self._copied)
            self._asked = (
                update.ask(magnitudes) if torch.is_tensor(magnitudes) else Answer(magnitudes)
            )

    def before_step(self, update: Update) -> None:
        bad_batch = update.report.reason == "nonfinite" or bool(update.report.nonfinite_batches)
        if self._asked is not None:
            asked, self._asked = self._asked, None
            self._settle(asked.value, bad_batch)
        if self._uncopied:
            if bad_batch:
                self._name_spoiled(self._uncopied)
            self._copy_those_that_change()

    def after_update(self, update: Update) -> None:
        self._windows += 1
        if self._windows == 1 or self._windows % SAMPLE_EVERY == 0:
            self._find()  # a forward pass may register buffers

    def _settle(self, magnitudes: Any, bad_batch: bool) -> None:
        finite = np.isfinite(magnitudes)
        if not finite.all():
            spoiled = [
                buffer
                for buffer, magnitude, fine in zip(self._copied, magnitudes, finite, strict=True)
                if not fine and not buffer.stays_nonfinite
                # A module may well reset a buffer to inf, as an observer of quantization does.
                if bad_batch or buffer.is_statistic or math.isnan(magnitude)
            ]
            self._restore(spoiled)
            for buffer, fine in zip(self._copied, finite, strict=True):
                buffer.stays_nonfinite = not fine and (
                    buffer not in spoiled or buffer.stays_nonfinite
                )
        elif self._any_nonfinite:
            for buffer in self._copied:
                buffer.stays_nonfinite = False
        self._any_nonfinite = not finite.all()
        _copy(self._copied)

    def _restore(self, spoiled: Sequence[_Buffer]) -> None:
        restored = []
        for buffer in spoiled:
            if buffer.good is None or buffer.good.isnan().any():
                self._name_spoiled([buffer])
            elif buffer.good.isfinite().all() or buffer.tensor.isnan().any():  # type: ignore[union-attr]
                restored.append(buffer)
            else:
                buffer.stays_nonfinite = True  # it has had an inf from the start
        # A layer's statistics and its count of batches go back together.
        layers = {buffer.module for buffer in restored if buffer.is_statistic}
        for buffer in self._copied:
            if buffer.good is not None and (buffer in restored or buffer.module in layers):
                buffer.restore()
        if restored:
            self._log.warn(
                "buffers",
                f"A batch left NaN or inf in the buffers {listing([b.name for b in restored])}. "
                "They have their last good values back.",
            )

    def _name_spoiled(self, buffers: Sequence[_Buffer]) -> None:
        spoiled = [
            buffer
            for buffer, magnitude in zip(buffers, _fetched(_magnitudes(buffers)), strict=True)
            if math.isnan(magnitude) and not buffer.stays_nonfinite
        ]
        for buffer in spoiled:
            buffer.stays_nonfinite = True
        if spoiled:
            warn(
                f"The buffers {listing([buffer.name for buffer in spoiled])} hold NaN, and there "
                "is no good copy to restore them from. Reset them, or load the last checkpoint."
            )

    def _copy_those_that_change(self) -> None:
        for buffer in [b for b in self._uncopied if b.current_identity() != b.identity]:
            if _bytes([*self._copied, buffer]) <= _COPIED_AT_MOST:
                self._uncopied.remove(buffer)
                self._add([buffer])

    def _find(self) -> None:
        known = {(id(b.module), b.key) for b in (*self._copied, *self._uncopied)}
        new = [b for b in _buffers_of(self._model) if (id(b.module), b.key) not in known]
        room, small = _COPIED_AT_ONCE - _bytes(self._copied), []
        for buffer in sorted(new, key=lambda buffer: _bytes([buffer])):
            room -= _bytes([buffer])
            (small if room >= 0 or buffer.is_statistic else self._uncopied).append(buffer)
        self._add(small)

    def _add(self, buffers: list[_Buffer]) -> None:
        _copy(buffers)
        self._copied, self._any_nonfinite = self._copied + buffers, True
        tensors = [buffer.tensor for buffer in self._copied]
        self._on_cpu = all(tensor is None or tensor.is_cpu for tensor in tensors)


def _buffers_of(model: torch.nn.Module) -> Iterator[_Buffer]:
    for path, module in model.named_modules():
        for key, tensor in module.named_buffers(recurse=False):
            if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
                continue
            buffer = _Buffer(without_wrappers(f"{path}.{key}" if path else key), module, key)
            if _can_be_nonfinite(tensor) or buffer.is_statistic:
                yield buffer


def _can_be_nonfinite(tensor: torch.Tensor | None) -> bool:
    """Floats of 8 bits are left out: they are quantized constants, which few operators take."""
    if tensor is None:
        return False
    return tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize > 1)


def _magnitudes(buffers: Sequence[_Buffer]) -> Any:
    """A number for each buffer that is NaN or inf exactly where an element is."""
    tensors = [buffer.tensor for buffer in buffers]
    kernels = kernels_for([t.detach() if _can_be_nonfinite(t) else None for t in tensors])  # type: ignore[union-attr]
    with kernels.backend.quiet():
        return kernels.measure(2).scale


def _fetched(values: Any) -> Any:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else values


@torch.no_grad()
def _copy(buffers: Sequence[_Buffer]) -> None:
    by_dtype: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for buffer in buffers:
        tensor, good = buffer.tensor, buffer.good
        if tensor is None:
            buffer.good = None
        elif good is None or _form(good) != _form(tensor):
            with torch.inference_mode(False):
                buffer.good = tensor.detach().clone()
        else:
            copies, sources = by_dtype.setdefault(tensor.dtype, ([], []))
            copies.append(good)
            sources.append(tensor)
    for copies, sources in by_dtype.values():
        torch._foreach_copy_(copies, sources)


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _bytes(buffers: Sequence[_Buffer]) -> int:
    return sum(tensor.nbytes for buffer in buffers if (tensor := buffer.tensor) is not None)
