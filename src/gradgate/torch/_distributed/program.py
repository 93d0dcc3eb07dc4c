"""What the watching thread can see of the program in its own process."""

from __future__ import annotations

import gc
import sys
import threading
import traceback
import weakref
from types import CodeType, FrameType
from typing import Any

from gradgate.torch import _private_ranks


class Program:
    """The thread that trains on one group, and the gates that it has made there."""

    def __init__(self) -> None:
        self.thread: int | None = None
        """The last that has waited for the other ranks."""
        self.gates_made = 0
        self.norms: weakref.WeakSet[Any] = weakref.WeakSet()
        """Its ``SyncBatchNorm`` layers, which keep no state that says whether they are running."""
        self._makers: weakref.WeakKeyDictionary[object, CodeType] = weakref.WeakKeyDictionary()

    def add_gate(self, gate: object, maker: CodeType) -> None:
        self.gates_made += 1
        self._makers[gate] = maker

    def frames(self) -> list[FrameType]:
        """The thread's stack, from the innermost frame."""
        top = sys._current_frames().get(self._ident())
        return [frame for frame, _ in traceback.walk_stack(top)] if top else []

    def is_in_norm(self) -> bool:
        """Only in training mode does such a layer communicate."""
        norms = {id(norm): type(norm).forward.__code__ for norm in self.norms if norm.training}
        codes = set(norms.values())
        frames = self.frames() if norms else ()
        return any(f.f_code in codes and id(f.f_locals.get("self")) in norms for f in frames)

    def end(self) -> str:
        """How the program has ended, if it has. The process may live on in other threads."""
        error = uncaught_error()
        # Until the first wait, the main thread may have handed the training to another.
        if not _private_ranks.main_thread_has_ended() or not (self.thread or error):
            return ""
        is_running = self._ident() != threading.main_thread().ident and self.frames()
        return "" if is_running else ending(error)

    def collect_gates(self) -> None:
        """So that all ranks agree on which gates are gone, whenever their collectors last ran."""
        if self._makers:
            gc.collect()

    def gate_lost(self) -> str:
        """Why no gate is left to come back to, if none is.

        An error that is being handled says nothing by itself, as the loop may go on. It counts only
        if it has ended the function that made the gate, as it would have ended a ``with`` block.
        """
        if not (makers := dict(self._makers)):
            return "has let go of its gate" if self.gates_made else ""
        error = _private_ranks.error_in_hand(self._ident())
        if error is None:
            return ""
        for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:]:  # the first handles it
            held = set(map(id, frame.f_locals.values())) if frame.f_code in makers.values() else ()
            makers = {g: c for g, c in makers.items() if c != frame.f_code or id(g) not in held}
        return "" if makers else f"left its gate with {error!r}"

    def _ident(self) -> int:
        return self.thread or threading.main_thread().ident or 0


def uncaught_error() -> BaseException | None:
    return getattr(sys, "last_value", None)


def ending(error: BaseException | None) -> str:
    return "has ended its program" + (f" with {error!r}" if error else "")
