"""The largest magnitudes in a forward pass: in each module's output, and in attention's logits."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradgate._core.names import plain_name
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._kernels.memory import PLAIN
from gradgate.torch._passes.containers import items_of, values_of
from gradgate.torch._passes.logits import READERS
from gradgate.torch._private import is_compiled, without_dispatch_modes

LOGITS = ":logits"
_HAVE_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
"""In ``eval()``, these compute in another way once they have a hook or meet a mode."""


class PeakWatch:
    """From ``start`` to ``stop`` it notes the peaks of passes that have a graph. It only reads.

    It stays out of compiled modules, unless they are known to run eagerly.
    """

    def __init__(self, model: nn.Module, runs_eagerly: bool = False) -> None:
        self._model, self._runs_eagerly = model, runs_eagerly
        self._hooks: ExitStack | None = None
        self._running: list[tuple[str, ExitStack]] = []
        """The modules that are in their ``forward``, each with what ends when it returns."""
        self._has_mode, self._thread = False, 0
        self._extremes: list[tuple[str, Tensor, Tensor]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model, self._runs_eagerly)

    @property
    def is_started(self) -> bool:
        return self._hooks is not None

    def start(self) -> None:
        self.stop()
        self._hooks, self._extremes, self._thread = ExitStack(), [], threading.get_ident()
        self._attach("", self._model, self._hooks)

    def stop(self) -> None:
        while self._running:  # a KeyboardInterrupt passes by the hooks
            self._running.pop()[1].close()
        if self._hooks is not None:
            self._hooks.close()
            self._hooks = None

    def take(self) -> tuple[list[str], Tensor]:
        """The names and values for ``by_name``. The values are on the first one's device."""
        found, self._extremes = self._extremes, []
        if not found:
            return [], torch.zeros(0, device="cpu")
        extremes = torch.stack([x.to(found[0][1].device) for _, *pair in found for x in pair])
        wide = torch.promote_types(extremes.dtype, torch.float32)
        return [name for name, *_ in found], extremes.to(wide).abs().view(-1, 2).amax(1)

    def _attach(self, path: str, module: nn.Module, hooks: ExitStack) -> bool:
        """Says whether all of the module may be watched."""
        is_fast = not module.training and isinstance(module, _HAVE_FAST_PATHS)
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        if is_scripted or (not self._runs_eagerly and (is_fast or is_compiled(module))):
            return False
        children = [self._attach(f"{path}{k}.", each, hooks) for k, each in module.named_children()]
        hook = _Hook(self._enter, module, plain_name(path.removesuffix(".")), all(children))
        hooks.enter_context(module.register_forward_pre_hook(hook))
        return all(children)

    def _enter(self, module: nn.Module, name: str, may_read_logits: bool) -> None:
        if threading.get_ident() != self._thread or not (self._running or torch.is_grad_enabled()):
            return
        self._running.append((name, stack := ExitStack()))
        stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
        if may_read_logits and not self._has_mode:
            stack.enter_context(_LogitsMode(self._note_logits))
            stack.callback(setattr, self, "_has_mode", False)
            self._has_mode = True

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        name, stack = self._running.pop()
        stack.close()
        values = [output] if isinstance(output, Tensor) else values_of(items_of(output) or [])
        floats = (x for x in values if isinstance(x, Tensor) and x.is_floating_point() and x.ndim)
        if (first := next(floats, None)) is not None:
            self._note(name, lambda: first)

    def _note_logits(self, read: Callable[[], Tensor]) -> None:
        self._note(self._running[-1][0] + LOGITS, read)

    def _note(self, name: str, read: Callable[[], Tensor]) -> None:
        # Under vmap, or for a tensor with no plain values, there is no peak.
        with torch.no_grad(), without_dispatch_modes(), suppress(RuntimeError):
            values = local(read().detach())
            if type(values) in PLAIN and values.numel() and not values.is_meta:
                values.data_ptr()
                self._extremes.append((name, *torch.aminmax(values)))


def by_name(names: Sequence[str], values: Any) -> dict[str, float]:
    """In the order in which they were computed. A module may have run several times."""
    peaks = dict.fromkeys(names, 0.0)
    for name, value in zip(names, values.tolist(), strict=True):
        peaks[name] = value if math.isnan(value) else max(peaks[name], value)
    return peaks


class _Hook:
    """In a copy or a pickle of the model it does nothing, and needs nothing of gradgate."""

    def __init__(self, enter: Callable[..., None], module: nn.Module, *arguments: Any) -> None:
        self._enter, self._module, self._arguments = enter, module, arguments

    def __call__(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling() and module is self._module:
            self._enter(module, *self._arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ({}, "get")  # {}.get(module, args) hands the arguments on


class _LogitsMode(TorchFunctionMode):
    def __init__(self, note: Callable[[Callable[[], Tensor]], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not torch.compiler.is_compiling() and (read := READERS.get(func)) is not None:
            self._note(lambda: read(*args, **kwargs))
        return result
