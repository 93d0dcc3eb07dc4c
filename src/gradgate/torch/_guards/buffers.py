"""Giving a buffer its last good value back, after a bad batch has left NaN or inf in it.

Batch norm updates its statistics in the forward pass, where no skip can hold them. Training does
not use them, so it looks healthy while evaluation gives NaN for good.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from gradgate._core.errors import listing, warn
from gradgate._core.names import without_wrappers
from gradgate._core.skips import RateLimitedLog
from gradgate.torch._gate.update import Answer, Observer, Update
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._gradients.sampling import SAMPLE_EVERY
from gradgate.torch._guards.module_state import ModuleState
from gradgate.torch._kernels.dispatch import kernels_for
from gradgate.torch._private import buffer_slots

_COPIED_AT_ONCE = 4 << 20
"""Bytes of the smallest buffers that are copied from the start. Larger ones are mostly constant,
as masks are, and are copied only once they have been seen to change."""
_COPIED_AT_MOST = 256 << 20


class _Buffer:
    """One place in the model, whose tensor a forward pass may write to or replace."""

    def __init__(self, name: str, module: torch.nn.Module, key: str) -> None:
        self.name, self.module, self.key = name, module, key
        self.copies: dict[str, torch.Tensor | None] = {}
        """Its value at several moments, by name. The last finite one is "good"."""
        self.identity = self.current_identity()
        self.excused: float | None = None
        """inf while it holds one that is meant, as a mask does. NaN once that has been reported."""

    @property
    def tensor(self) -> torch.Tensor | None:
        tensor = getattr(self.module, self.key, None)
        return local(tensor) if isinstance(tensor, torch.Tensor) else None

    @property
    def good(self) -> torch.Tensor | None:
        return self.copies.get("good")

    @property
    def is_statistic(self) -> bool:
        return getattr(self.module, "track_running_stats", False) is True

    def current_identity(self) -> tuple[int, int]:
        tensor = getattr(self.module, self.key, None)
        counted = isinstance(tensor, torch.Tensor) and not tensor.is_inference()
        return id(tensor), tensor._version if counted else 0  # type: ignore[union-attr]

    def restore(self, moment: str = "good") -> None:
        tensor, good = self.tensor, self.copies.get(moment)
        if good is None:
            return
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
        self._any_nonfinite = False
        self._marked: list[ModuleState] = []
        self._filled = 0
        """How many buffers were not None at the last mark."""
        self._find()

    def check_now(self, bad_batch: bool = False) -> None:
        """Restore what is spoiled, and copy the rest. On an accelerator this waits."""
        if self._has_floats:
            self._settle(_fetched(_magnitudes(self._copied)), bad_batch)

    def mark(self) -> None:
        """Keep the values for ``rewind``. Which large buffers are constant shows only later."""
        self._marked = list(map(ModuleState, self._owners))
        filled = sum(t is not None for state in self._marked for t in state.buffers.values())
        if filled != self._filled:
            self._filled = filled
            self._find()
        _copy(self._copied if self._windows else self._copied + self._uncopied, "marked")

    def rewind(self) -> None:
        self.restore_marked()
        _copy(self._copied)

    def restore_marked(self) -> None:
        """For a caller that will put the present values back. The good copies stay as they are."""
        for state in self._marked:
            state.restore()
        for buffer in self._copied + self._uncopied if self._marked else ():
            buffer.restore("marked")

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around forward passes that must not count."""
        _copy(self._copied, "aside")
        yield
        for buffer in self._copied:
            buffer.restore("aside")
        _copy(self._copied)

    def start_afresh(self) -> None:
        """The model may have been loaded, after which the copies are of another run."""
        self._copied, self._uncopied = [], []
        self._find()

    def after_batch(self, loss: torch.Tensor | None, weight: float) -> None:
        if self._has_floats and self._on_cpu:
            readable = loss is not None and loss.is_cpu
            self.check_now(bad_batch=readable and not math.isfinite(local(loss.detach())))  # type: ignore[union-attr]

    def verify(self, update: Update) -> None:
        self._asked = None
        if self._has_floats and not self._on_cpu:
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
        self._marked = []
        for buffer in self._uncopied:
            buffer.copies.clear()
        if self._windows == 1 or self._windows % SAMPLE_EVERY == 0:
            self._find()  # a forward pass may register buffers

    def _settle(self, magnitudes: Any, bad_batch: bool) -> None:
        any_nonfinite = not np.isfinite(magnitudes).all()
        if any_nonfinite or self._any_nonfinite:
            pairs = zip(self._copied, magnitudes, strict=True)
            self._restore([b for b, size in pairs if self._is_spoiled(b, size, bad_batch)])
        self._any_nonfinite = any_nonfinite
        _copy(self._copied)

    def _is_spoiled(self, buffer: _Buffer, magnitude: float, bad_batch: bool) -> bool:
        """Whether it is to be restored. If it cannot be, or its inf is meant, that is noted."""
        excused, good = buffer.excused, buffer.good
        if math.isfinite(magnitude):
            buffer.excused = None
        elif math.isnan(magnitude):
            if not math.isnan(excused or 0) and good is not None and not good.isnan().any():
                return True
            self._name_spoiled([buffer])
        elif excused is None:
            # A module may well reset a buffer to inf, as an observer of quantization does.
            if (bad_batch or buffer.is_statistic) and good is not None and good.isfinite().all():
                return True
            buffer.excused = math.inf
        return False

    def _restore(self, restored: Sequence[_Buffer]) -> None:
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
        buffers = [buffer for buffer in buffers if not math.isnan(buffer.excused or 0)]
        if not buffers:
            return
        spoiled = [
            buffer
            for buffer, magnitude in zip(buffers, _fetched(_magnitudes(buffers)), strict=True)
            if math.isnan(magnitude)
        ]
        for buffer in spoiled:
            buffer.excused = math.nan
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
        self._owners = [module for module in self._model.modules() if buffer_slots(module)]
        known = {(id(b.module), b.key) for b in (*self._copied, *self._uncopied)}
        new = [b for b in _buffers_of(self._model) if (id(b.module), b.key) not in known]
        room = _COPIED_AT_ONCE - _bytes(self._copied)
        small: list[_Buffer] = []
        for buffer in sorted(new, key=lambda buffer: _bytes([buffer])):
            room -= _bytes([buffer])
            (small if room >= 0 or buffer.is_statistic else self._uncopied).append(buffer)
        self._add(small)

    def _add(self, buffers: list[_Buffer]) -> None:
        _copy(buffers)
        self._copied += buffers
        tensors = [buffer.tensor for buffer in self._copied]
        self._has_floats = any(map(_can_be_nonfinite, tensors))
        self._on_cpu = all(tensor is None or tensor.is_cpu for tensor in tensors)


def _buffers_of(model: torch.nn.Module) -> Iterator[_Buffer]:
    for path, module in model.named_modules():
        for key, tensor in module.named_buffers(recurse=False):
            if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
                continue
            if not tensor.is_quantized:
                yield _Buffer(without_wrappers(f"{path}.{key}" if path else key), module, key)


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
def _copy(buffers: Sequence[_Buffer], moment: str = "good") -> None:
    by_dtype: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for buffer in buffers:
        tensor, good = buffer.tensor, buffer.copies.get(moment)
        if tensor is None:
            buffer.copies[moment] = None
        elif good is None or _form(good) != _form(tensor):
            with torch.inference_mode(False):
                buffer.copies[moment] = tensor.detach().clone()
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
