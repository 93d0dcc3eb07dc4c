"""Whether a window that is run again can be trusted: its good batches must give the same losses."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from gradgate.torch._gate.window import Verdict
from gradgate.torch._passes.losses import are_same_losses
from gradgate.torch._passes.reachable import Reachable
from gradgate.torch._passes.snapshot import Snapshot

SCHEMA = {"are_possible": bool, "restore_records": bool}


@dataclass
class Reruns:
    """What a gate has learned of its model and ``loss_of``. It is part of the gate's state."""

    are_possible: bool = True
    restore_records: bool = False
    """Whether the loss depends on the lists and numbers that ``loss_of`` refers to."""


class RerunCheck:
    """Compares the losses of one window's runs. Each pass has a key, which names its rows."""

    def __init__(self, snapshot: Snapshot, reruns: Reruns) -> None:
        self._snapshot, self._reruns = snapshot, reruns
        self._earlier: dict[Hashable, Sequence[Any]] = {}
        self._now: dict[Hashable, Sequence[Any]] = {}
        self._first: Hashable = None
        """The key of the first pass of the first run."""
        self._is_complete = self._is_first_run_kept = True
        self._is_rerun = self._carries_state = self._has_records = False
        self._logs: Reachable | None = None
        """What ``loss_of`` referred to before the last run."""

    def before_first_pass(self, key: Hashable) -> None:
        """If a run begins with other rows, no loss can show whether a list of tensors is a memory
        or only a log. So it is taken to be a memory, and restored."""
        self._first = self._first or key
        if key != self._first:
            self._carries_state |= self._snapshot.reachable.forget_memories()

    def note(self, key: Hashable, losses: Sequence[Any]) -> None:
        self._now[key] = losses

    def before_restoring(self) -> None:
        """Look at what the passes have changed. This may wait for the device."""
        snapshot = self._snapshot
        self._is_complete &= snapshot.is_complete()
        self._has_records |= snapshot.has_changed(records=True)
        self._logs = snapshot.reachable.as_it_is_now()
        self._carries_state |= snapshot.has_changed(self._reruns.restore_records)
        self._earlier, self._now, self._is_rerun = self._earlier or self._now, {}, True

    def verdict(self) -> Verdict:
        """After a run. If the verdict asks for another, that is judged in turn."""
        if not self._is_rerun:
            return Verdict.SOUND
        if not self._is_complete:
            return Verdict.INCOMPLETE
        good = {key: losses for key, losses in self._earlier.items() if _are_finite(losses)}
        comparable = [key for key in self._now if key in good]
        pairs = zip(self._earlier, self._now, strict=False)
        same_start = next((i for i, (a, b) in enumerate(pairs) if a != b), len(self._now))
        witnesses = [key for key in list(self._now)[:same_start] if key in good]
        # With a state, a batch rightly gives another loss if those before it differ.
        if not (self._carries_state or self._snapshot.reachable.statistics):
            witnesses = comparable
        if witnesses:
            return Verdict.SOUND if self._agree(witnesses) else self._after_mismatch()
        if not self._now or (comparable and self._agree(comparable[:1])):
            return Verdict.SOUND
        if not self._reruns.are_possible:
            return Verdict.UNREPEATABLE
        if list(self._earlier) == list(self._now):
            return Verdict.SOUND  # no pass has a finite loss
        if not self._earlier and self._is_first_run_kept and self._logs is not None:
            self._logs.shorten_logs()  # the first pass failed; the run that follows stands for this
        self._earlier, self._is_first_run_kept = (
            {},
            False,
        )  # this run is now the one to compare with
        return Verdict.UNPROVEN

    def _agree(self, keys: Sequence[Hashable]) -> bool:
        earlier = [loss for key in keys for loss in self._earlier[key]]
        return are_same_losses(earlier, [loss for key in keys for loss in self._now[key]])

    def _after_mismatch(self) -> Verdict:
        if self._has_records and not self._reruns.restore_records:
            self._reruns.restore_records = True
            if not self._is_first_run_kept:  # no run at hand began with the records as they were
                self._earlier, self._now = {}, {}
            return Verdict.UNPROVEN
        return Verdict.UNREPEATABLE


def _are_finite(losses: Sequence[Any]) -> bool:
    return bool(losses) and all(map(math.isfinite, losses))
