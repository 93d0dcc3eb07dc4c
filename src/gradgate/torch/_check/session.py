"""One process under the checker, in a ``with`` block or under the command."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

from gradgate._launch.child import LauncherLine
from gradgate._log.writer import Log
from gradgate.torch._check import verdict
from gradgate.torch._check.checks import CHECKS
from gradgate.torch._check.findings import Findings
from gradgate.torch._check.log import StepLog
from gradgate.torch._check.summary import Summary
from gradgate.torch._check.trainers import Trainers
from gradgate.torch._watch.events import Backward, Listener, Step
from gradgate.torch._watch.watch import LoopWatch, failure

_UPDATES_BY_HAND = 2
"""After this many updates with no optimizer, the user is told that nothing can be checked."""


class Session(Listener):
    """Hands each event to all checks. Only rank 0 writes the ``log`` that it is given."""

    def __init__(self, log: Callable[[], StepLog] | None = None, launcher: str = "") -> None:
        self._watch = LoopWatch(self, log is not None, launcher)
        self._watcher = self._watch.watcher
        self._checks = [kind(self._watcher) for kind in CHECKS]
        self._summary, self._trainers = Summary(), Trainers()
        self._parts: dict[str, Listener] = {check.code: check for check in self._checks}
        self._parts |= {"the summary": self._summary, "the trainer's lines": self._trainers}
        self._handlers: dict[str, list[tuple[str, Callable[..., None]]]] = {}
        self._open_log = log
        self._log: StepLog | None = None
        self._failed: dict[str, str] = {}

    def hear(self, event: str, *arguments: Any) -> None:
        if event not in self._handlers:
            self._handlers[event] = [
                (name, getattr(part, event))
                for name, part in self._parts.items()
                if getattr(type(part), event) is not getattr(Listener, event)
            ]
        for name, handler in self._handlers[event]:
            self._attempt(name, handler, *arguments)
        super().hear(event, *arguments)

    def after_backward(self, backward: Backward, slots: Any) -> None:
        self._trace_if_wanted()

    def after_step(self, step: Step) -> None:
        self._trace_if_wanted()
        self.after_skip(step)

    def after_skip(self, step: Step) -> None:
        if self._open_log is not None and self._watcher.job.rank == 0:
            self._log = self._log or self._attempt("the log", self._open_log)
            if self._log is not None:
                self._attempt("the log", self._log.add, step)

    def after_update_by_hand(self, updates: int) -> None:
        if updates == _UPDATES_BY_HAND and self._watcher.job.rank == 0:
            print(f"gradgate check: {verdict.NO_OPTIMIZER}.", file=sys.stderr, flush=True)

    def _trace_if_wanted(self) -> None:
        if any(check.wants_lines for check in self._checks):
            self._watcher.trace_forward()

    def _flush_log(self) -> None:
        if self._log is not None:
            self._attempt("the log", self._log.flush)

    def _result(self) -> dict[str, Any]:
        """All that ``verdict`` needs of this process, as JSON."""
        watcher, findings, unchecked, shared = self._watcher, [], {}, {}
        for check in self._checks:
            if finding := self._attempt(check.code, check.finding, watcher.counter.decided):
                findings.append(astuple(finding))
            elif reason := self._attempt(check.code, check.unchecked):
                unchecked[check.code] = reason
            if watcher.job.size > 1:
                shared[check.code] = self._attempt(check.code, check.shared)
        return {
            "job": watcher.job.name,
            "rank": watcher.job.rank,
            "size": watcher.job.size,
            "groups": sorted(watcher.wrappers.groups),
            "updates": watcher.counter.applied,
            "decided": watcher.counter.decided,
            "by_hand": watcher.by_hand.updates >= _UPDATES_BY_HAND,
            "findings": findings,
            "shared": shared,
            "seen": self._attempt("the summary", self._summary.facts),
            "trainers": self._trainers.calls,
            "unchecked": unchecked | self._failed,
            "handed_over": False,
            "gave_up": self._watch.gave_up,
        }

    def _attempt(self, part: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """A part that fails is left out from then on, and the others go on."""
        if part not in self._failed:
            try:
                return function(*arguments)
            except Exception as error:
                self._failed[part] = failure(error)
        return None


class Block(Session):
    """``with gradgate.torch.check()``. The ranks give each other their results at its end."""

    def __enter__(self) -> Findings:
        self._findings = Findings()
        self._watch.start()
        return self._findings

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._watch.close()
        self._flush_log()
        job = self._watcher.job
        results = job.share(self._result(), range(job.size) if kind is None else ())
        verdict.fill(self._findings, results)


class CheckObserver(Session):
    """``gradgate check``, in one of the command's processes. It saves a list of results.

    Ranks under another command than rank 0's, as on another machine, hand it their results.
    """

    def __init__(self, channel: LauncherLine) -> None:
        self._channel, self._settings = channel, channel.settings
        super().__init__(self._new_log if self._settings["log"] else None, channel.launcher)
        self._earlier: list[Any] | None = None
        """The results of the jobs that had ended when this process began to train."""
        self._is_finished = False
        self._watch.start()

    def after_backward(self, backward: Backward, slots: Any) -> None:
        super().after_backward(backward, slots)
        if backward.number == 1:
            self._channel.save([self._result()])

    def between_updates(self, updates: int) -> None:
        most = self._settings["updates"]
        if most is not None and updates and self._before("updates") + updates >= most:
            self._finish(has_failed=False)
            self._channel.stop(min(len(self._local_ranks()), self._watcher.job.local_size))
        if not self._is_finished:
            self._channel.save_now_and_then(lambda: [self._result()])

    def finish(self) -> None:
        self._finish(has_failed=hasattr(sys, "last_value"))
        self._watch.close()

    def abandon(self) -> None:
        self._watch.close()

    def _finish(self, has_failed: bool) -> None:
        """The hooks stay, so that a script which swallows the stop meets it again."""
        watcher = self._watcher
        if self._is_finished or not (watcher.has_trained or self._watch.gave_up):
            return
        self._is_finished = True
        self._flush_log()
        job, local, results = watcher.job, self._local_ranks(), [self._result()]
        if 0 not in local:
            job.share(results[0], ())
            results[0]["handed_over"] = True
        elif job.rank == 0 and len(local) < job.size and not has_failed:
            results = job.share(results[0], sorted(set(range(job.size)) - set(local)))
        self._channel.save(results)

    def _local_ranks(self) -> list[int]:
        """The ranks under this command. Until all have joined, RANK is used to guess."""
        job = self._watcher.job
        return job.local or ([job.rank] if self._settings["is_rank"] else list(range(job.size)))

    def _before(self, count: str) -> int:
        if self._earlier is None:
            results = [result for saved in self._channel.earlier() for result in saved]
            self._earlier = [each for each in results if each["job"] != self._watcher.job.name]
        return verdict.total(self._earlier, count)

    def _new_log(self) -> StepLog:
        return StepLog(Log(self._settings["log"]), self._before("decided"))
