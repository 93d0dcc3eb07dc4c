"""One stretch of a program under the hooks, which must never harm it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from gradgate.torch._guards.coverage import parameters_of
from gradgate.torch._watch.events import Listener
from gradgate.torch._watch.hooks import Hooks
from gradgate.torch._watch.watcher import Watcher


class LoopWatch:
    """Tells ``listener`` of each event. After a failure, its own or the listener's, it gives up."""

    def __init__(
        self, listener: Listener, measures_clips: bool = False, launcher: str = ""
    ) -> None:
        """``launcher`` names the command that this process belongs to."""
        self.watcher = Watcher(listener, measures_clips, launcher)
        self.gave_up: str | None = None
        """Why it no longer watches."""
        self._listener = listener
        self._process, self._thread = os.getpid(), threading.current_thread()
        self._has_begun = False
        self._stack = ExitStack()

    def start(self) -> None:
        self._stack.callback(self.watcher.close)
        try:
            Hooks(self.watcher, self._guard, self._guard_aside, self._may_stop).install(self._stack)
        except Exception as error:
            self.gave_up = failure(error)

    def close(self) -> None:
        """Put everything back."""
        self._stack.close()

    def _guard(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For the events of training, which must all come from one thread."""
        return self._guard_aside(self._run, function, *arguments)

    def _guard_aside(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run the watcher's code. After any failure it has lost track, so it watches no more."""
        if self.gave_up is not None or os.getpid() != self._process:
            return None
        try:
            return function(*arguments)
        except _Obstacle as obstacle:
            self.gave_up = str(obstacle)
        except Exception as error:
            self.gave_up = failure(error)
        self.watcher.close()
        return None

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise _Obstacle("a CUDA graph was captured, and its replays cannot be watched")
        thread = threading.current_thread()
        # A device's backward pass runs on a thread of PyTorch's, which Python calls a dummy.
        if thread is not self._thread and not thread.name.startswith("Dummy"):
            if self._has_begun and self._thread.is_alive():
                raise _Obstacle("several threads train")
            self._thread = thread
        self._has_begun = True
        with torch.no_grad():
            return function(*arguments)

    def _may_stop(self, optimizer: Any) -> None:
        """Called with the optimizer before its step, and with None after a step or a pass."""
        if os.getpid() != self._process:
            return
        counter, parameters = self.watcher.counter, parameters_of(optimizer)
        if counter.is_whole if optimizer is None else counter.starts_another(parameters):
            self._listener.between_updates(counter.applied or self.watcher.by_hand.updates)
        if self.gave_up is not None and optimizer is not None:  # the watcher counts no more
            counter.count(parameters, skipped=False)


class _Obstacle(Exception):
    """The program does something that cannot be watched."""


def failure(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"gradgate failed with {type(error).__name__}: {first_line}"
