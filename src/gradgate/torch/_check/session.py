"""One run under the checker, from putting the hooks in to the findings."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import astuple
from typing import Any

import torch

from gradgate._core.errors import listing
from gradgate._log.writer import Log
from gradgate.torch._check.checks import LOCAL_CHECKS, ReplicasDiffer
from gradgate.torch._check.events import Check, Step
from gradgate.torch._check.findings import Finding, Findings
from gradgate.torch._check.hooks import Hooks
from gradgate.torch._check.log import StepLog
from gradgate.torch._check.ranks import Exchange
from gradgate.torch._check.watcher import Watcher
from gradgate.torch._guards.coverage import parameters_of


class Session:
    """``stop`` is raised into the program after ``updates`` updates. Only rank 0 writes ``log``."""

    def __init__(
        self,
        log: Log | None = None,
        updates: int | None = None,
        stop: type[BaseException] = SystemExit,
    ) -> None:
        self.findings, self.ranks = Findings(), Exchange()
        self._most_updates, self._stop = updates, stop
        self._log = None if log is None else StepLog(log)
        self._watcher = Watcher(self._notify, self._guard, measures_clips=log is not None)
        self._replicas = ReplicasDiffer(self._watcher.wrappers)
        self._checks: list[Check] = [*(kind() for kind in LOCAL_CHECKS), self._replicas]
        self._failed: dict[str, str] = {}
        self._gave_up: str | None = None
        self._process, self._thread = os.getpid(), threading.current_thread()
        self._has_begun = False
        self._stack = ExitStack()

    def __enter__(self) -> Findings:
        self._stack.callback(self._watcher.close)
        try:
            Hooks(self._watcher, self._guard, self._may_stop).install(self._stack)
        except Exception as error:
            self._gave_up = _failure(error)
        return self.findings

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.finish(waits=kind is None)

    def finish(self, waits: bool) -> None:
        """Put everything back, and fill in the findings. ``waits`` is for the other ranks'."""
        self._stack.close()
        findings, counter = self.findings, self._watcher.counter
        findings.updates = counter.applied
        if self._log is not None:
            self._attempt("the log", self._log.flush)
        own = [self._attempt(c.code, c.finding, counter.decided) for c in self._checks]
        results = {
            "findings": [astuple(finding) for finding in own if finding is not None],
            "replicas": self._attempt(self._replicas.code, self._replicas.samples) or {},
        }
        shared = self.ranks.share(results, waits)
        by_code: dict[str, Finding] = {}
        for rank, each in shared.items():
            for code, message, where in each["findings"]:
                prefix = f"On rank {rank}: " if rank else ""
                by_code.setdefault(code, Finding(code, prefix + message, where))
        findings += by_code.values()
        samples = {rank: each["replicas"] for rank, each in shared.items()}
        if differ := self._attempt(self._replicas.code, self._replicas.compare, samples):
            findings.append(differ)
        self._note_unchecked([rank for rank in range(self.ranks.size) if rank not in shared])

    def _note_unchecked(self, silent_ranks: list[int]) -> None:
        unchecked, found = self.findings.unchecked, {finding.code for finding in self.findings}
        if self._gave_up is not None:
            unchecked["the rest of the run"] = self._gave_up
            return
        if not self.findings.updates:
            unchecked["anything"] = (
                "every step was skipped"
                if self._watcher.steps
                else "no torch.optim.Optimizer stepped in this process"
            )
            return
        for check in self._checks:
            if check.code not in found and (reason := self._attempt(check.code, check.unchecked)):
                unchecked[check.code] = reason
        unchecked.update(self._failed)
        if silent_ranks:
            unchecked[f"rank {listing(silent_ranks)}"] = "no results came from there"

    def _notify(self, event: str, *arguments: Any) -> None:
        self.ranks.join()
        if isinstance(step := arguments[0], Step):
            if self._log is not None and self.ranks.rank == 0:
                self._attempt("the log", self._log.add, step)
            if step.skipped:
                return
        for check in self._checks:
            self._attempt(check.code, getattr(check, event), *arguments)

    def _attempt(self, part: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """A part that fails is left out from then on, and the others go on."""
        if part not in self._failed:
            try:
                return function(*arguments)
            except Exception as error:
                self._failed[part] = _failure(error)
        return None

    def _guard(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run the watcher's code. After any failure it has lost track, so it watches no more."""
        if self._gave_up is not None or os.getpid() != self._process:
            return None
        try:
            self._gave_up = self._obstacle()
            if self._gave_up is None:
                with torch.no_grad():
                    return function(*arguments)
        except Exception as error:
            self._gave_up = _failure(error)
        self._watcher.close()
        return None

    def _obstacle(self) -> str | None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return "a CUDA graph was captured, and its replays cannot be watched"
        thread = threading.current_thread()
        # A device's backward pass runs on a thread of PyTorch's, which Python calls a dummy.
        if thread is not self._thread and not thread.name.startswith("Dummy"):
            if self._has_begun and self._thread.is_alive():
                return "several threads train"
            self._thread = thread
        self._has_begun = True
        return None

    def _may_stop(self, optimizer: Any) -> None:
        """Before a step, stop if it would start another update. After one, if that is whole."""
        counter = self._watcher.counter
        if self._most_updates is not None and counter.applied >= self._most_updates:
            parameters = parameters_of(optimizer)
            if counter.is_whole if optimizer is None else counter.starts_another(parameters):
                raise self._stop
        if self._gave_up is not None and optimizer is not None:  # the watcher counts no more
            counter.count(parameters_of(optimizer), skipped=False)


def _failure(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"the checker failed with {type(error).__name__}: {first_line}"
