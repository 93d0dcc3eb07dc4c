"""Telling a gradient that the program has looked at from one that it has only cleared.

SAM, a Fisher estimate and a skipped spike all clear a backward pass that no optimizer has used.
Unlike a misplaced ``zero_grad``, they read it first. So while such a pass is waiting,
``Parameter.grad`` is a property that takes note, up to the first read.
"""

from __future__ import annotations

import dis
import sys
from functools import cache, lru_cache
from types import CodeType
from typing import Any

import torch

from gradgate.torch._watch.places import here

_GRAD: Any = torch.Tensor.grad

_CLEARS = {"zero_", "fill_", "detach_", "requires_grad_", "grad_fn"}

_armed: list[Probe] = []


class Probe:
    def __init__(self) -> None:
        self.read = False
        self.cleared_at: str | None = None

    def arm(self) -> None:
        self.read, self.cleared_at = False, None
        _armed.append(self)
        torch.nn.Parameter.grad = _watched()  # type: ignore[assignment]

    def disarm(self) -> None:
        if self in _armed:
            _armed[:] = [probe for probe in _armed if probe is not self]
            if not _armed:
                del torch.nn.Parameter.grad


def _get(parameter: torch.Tensor) -> Any:
    frame = sys._getframe(1)  # which may be the wrapper that keeps the compiler out
    if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
        frame = frame.f_back or frame
    use = "clear" if "zero_grad" in frame.f_code.co_name else _use(frame.f_code, frame.f_lasti)
    if use == "clear":
        _note_clearing()
    elif use == "read":
        for probe in list(_armed):
            probe.read = True
            probe.disarm()
    return _GRAD.__get__(parameter)


def _set(parameter: torch.Tensor, grad: Any) -> None:
    if grad is None:
        _note_clearing()
    _GRAD.__set__(parameter, grad)


@cache
def _watched() -> property:
    """Made on first use, as ``disable`` imports the compiler."""
    getter, setter = map(torch.compiler.disable, (_get, _set))
    return property(getter, setter, lambda parameter: setter(parameter, None))


def _note_clearing() -> None:
    for probe in _armed:
        probe.cleared_at = probe.cleared_at or here().where


@lru_cache(maxsize=256)
def _use(code: CodeType, offset: int) -> str:
    """What the code does with the ``.grad`` that it is fetching. In doubt, it reads it."""
    for instruction in dis.get_instructions(code):
        name = instruction.argval if instruction.opname.startswith("LOAD_") else ""
        if instruction.offset <= offset or name == "data":
            continue
        if name is None or instruction.opname.endswith("_NONE"):
            return "test"
        return "clear" if isinstance(name, str) and name in _CLEARS else "read"
    return "read"
