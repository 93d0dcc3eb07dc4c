"""Holding back Ctrl-C until an update is whole."""

from __future__ import annotations

# The functions behind the signal module. Its conversions to enums make a call 15 times as slow,
# and these are called for every micro-batch.
import _signal  # type: ignore[import-not-found]
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

# Ctrl-C, and the signals by which a cluster asks a job to save and stop. Each is held back only if
# it has a handler in Python.
_SIGNALS = [getattr(_signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(_signal, n)]

INSISTS_AFTER_SECONDS = 2.0
"""A signal that is repeated this much later acts at once, so that a hung update can be stopped.
A quicker repeat is the same request: torchrun passes on a Ctrl-C that its workers also get."""


class DeferredSignals:
    """A context whose signals are handled when it ends. Nested ones leave that to the outermost."""

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._received: dict[int, float] = {}
        self._deferring = True

    def __enter__(self) -> None:
        for number in _SIGNALS:
            handler = _signal.getsignal(number)
            if type(handler) is DeferredSignals and handler._deferring:
                return
            if callable(handler):
                self._handlers[number] = handler
                try:
                    _signal.signal(number, self)
                except ValueError:  # Not the main thread, which alone is interrupted by signals.
                    return

    def __exit__(self, *_: object) -> None:
        self._deferring = False
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) is self:  # unless a callback has installed its own
                _signal.signal(number, handler)
        self._deliver()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        """The handler that stands in for the program's."""
        now = time.monotonic()
        waited = now - self._received.setdefault(number, now)
        if waited > INSISTS_AFTER_SECONDS or not self._deferring:
            self._received.pop(number, None)
            self._handlers[number](number, frame)

    def _deliver(self) -> None:
        if self._received:
            number, _ = self._received.popitem()
            try:
                self._handlers[number](number, sys._getframe())
            finally:
                self._deliver()
