"""One process's part in watching one group, through the group's store.

A collective cannot say why a rank is absent, but the store can. It holds these notes:

- ``left``: a rank has left its gate, by an error or a ``break``, and has stayed away. Ranks that
  leave together ignore each other's notes.
- ``place``: where a rank is that has waited long. Each rank that has stalled compares its own.
- ``ended``: where a rank was when its process ended.
- ``broken``: why no collective may follow.
"""

from __future__ import annotations

import json
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from gradgate.torch import _private_ranks
from gradgate.torch._distributed.places import EXCHANGE, RankPlace, absent, why_stuck
from gradgate.torch._distributed.program import Program

_LOOKS_IN_PATIENCE = 4
"""A rank that waits for nobody reads the store less often, as it may be idle for hours."""
_LONGEST_PAUSE_SECONDS = 0.25
_lives: Counter[str] = Counter()
"""By a group's name. A group that is destroyed and made again may find its old store."""


class _Stall:
    """The time since this rank last started a collective on the group."""

    def __init__(self, counts: list[int]) -> None:
        self.counts, self.start = counts, time.monotonic()
        self.looked_at, self.has_collected = self.start, False
        self.place: RankPlace | None = None
        self.placed_at = self.start
        self.note: str | None = None
        """The last that this rank has read or written in this place."""


class Channel:
    """All of this process's gates on the group share it."""

    def __init__(self, group: Any) -> None:
        self._group, self._size = weakref.ref(group), dist.get_world_size(group)
        self._rank, self._lock = dist.get_rank(), threading.RLock()
        self._name, self._store = group.group_name, _private_ranks.store_of(group)
        _lives[self._name] += 1
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self._prefix = f"gradgate/{restarts}/{_lives[self._name]}"
        self.program = Program()
        self.siblings: weakref.WeakSet[Channel] = weakref.WeakSet()
        """Those of the groups that a model spans together with this one."""
        self.before_exchange: list[int] | None = None
        """While this rank is in an exchange, the counts of collectives before it."""
        self.broken: str | None = None
        """Why no collective may follow."""
        self.waits = 0
        """The open blocks in which this rank may be waiting for the others."""
        self.probes: list[weakref.WeakMethod[Callable[[], bool]]] = []
        """These say whether a wrapper is in a pass, where it may be waiting too."""
        self.departures = 0
        """How often this rank has left since all ranks were last known to be together."""
        self._away: tuple[float, str] | None = None
        self._notes: list[str] = []
        self._meetings, self._has_store = 0, True
        self._stall = _Stall([])

    def counts(self) -> list[int]:
        return _private_ranks.counts_of_collectives(self._group())

    def enter(self) -> None:
        if self._away is not None:
            with self._lock:
                self._away, notes, self._notes = None, self._notes, []
                for key in notes:
                    self._store.add(key, -1)
        if self.broken is not None:
            raise RuntimeError(self.broken)

    def leave(self, why: str, for_good: bool) -> None:
        if self._away is None or for_good:
            self.departures += 1
            self._away = self._away or (time.monotonic(), f"Rank {self._rank} left its gate {why}")

    def mark_broken(self, why: str) -> Any:
        """Tell the other ranks. Returns the group, if it has yet to be cut."""
        with self._lock:
            if self.broken is not None:
                return None
            self.broken = why
            with suppress(RuntimeError):  # the store's host may be the rank that has gone
                self._store.compare_set(f"{self._prefix}/broken", "", why)
            return self._group()

    def reason_elsewhere(self) -> str | None:
        with suppress(RuntimeError):
            return self._read("broken")
        return None

    def who_has_ended(self) -> str | None:
        with suppress(RuntimeError):
            if note := self._read("ended"):
                return f"Rank {_parsed(note).rank} {_parsed(note).end}"
        return None

    def meet(self, cause: str, seconds: float | None = None) -> bool:
        """Whether all ranks come here with this cause in time, by default the group's time-out."""
        self._meetings += 1
        key = f"{self._prefix}/met/{self._meetings}/{cause}"
        deadline = time.monotonic() + (seconds or _private_ranks.timeout_of(self._group()))
        with suppress(RuntimeError):
            count, pause = self._store.add(key, 1), 0.001
            while count < self._size and time.monotonic() < deadline:
                if self.reason_elsewhere():
                    break
                time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
                count = self._store.add(key, 0)
            return bool(count >= self._size)
        return False

    def note_exit(self, end: str) -> None:
        """Under NCCL, nothing else tells the other ranks that this process has gone."""
        if self._has_store and not self.broken:
            place = self._place(may_wait=False)._replace(end=end)
            with suppress(RuntimeError):
                self._store.compare_set(f"{self._prefix}/ended", "", _written(place))

    def tick(self, patience: float) -> str | None:
        """In the watching thread. Returns why the ranks cannot go on, if they cannot."""
        if self.broken or not self._has_store:
            return None
        try:
            return self._tick(patience)
        except (dist.DistNetworkError, dist.DistStoreError):
            self._has_store = False  # its host has ended, and PyTorch would log each further try
            return None

    @property
    def may_wait(self) -> bool:
        return bool(self.waits or any(map(_ask, self.probes)) or self.program.is_in_norm())

    def _tick(self, patience: float) -> str | None:
        now = time.monotonic()
        with self._lock:
            if (away := self._away) and now - away[0] > patience:
                for count in range(len(self._notes) + 1, self.departures + 1):
                    self._store.set(f"{self._prefix}/why/{count}", away[1])
                    self._store.add(key := f"{self._prefix}/left/{count}", 1)
                    self._notes.append(key)
        self.probes = [probe for probe in self.probes if probe()]
        if (counts := self.counts()) != (stall := self._stall).counts:
            self._stall = _Stall(counts)
            return None
        may_wait = self.may_wait
        if may_wait and (why := self.reason_elsewhere() or self._left_elsewhere()):
            return why
        is_due = may_wait or now - stall.looked_at > patience / _LOOKS_IN_PATIENCE
        if not is_due or now - stall.start < patience / 2:
            return None
        stall.looked_at = now
        # Ranks leave a collective at slightly different times, so only a steady place counts.
        if (place := self._place(may_wait)) != stall.place:
            stall.place, stall.placed_at, stall.note = place, now, None
        return self._compare(place, stall) if now - stall.placed_at >= patience / 2 else None

    def _left_elsewhere(self) -> str | None:
        count = self.departures + 1
        if self._store.add(f"{self._prefix}/left/{count}", 0) <= 0:
            return None
        return _stays_away(self._read(f"why/{count}"))

    def _compare(self, ours: RankPlace, stall: _Stall) -> str | None:
        """All ranks write to one key, each after reading it. Only a note that is new counts."""
        note = self._read("place")
        is_new, stall.note = stall.note not in (None, note), note
        if note and not ours.may_wait and (why := self._read("broken")):
            return why
        if (ours.may_wait or is_new) and not stall.has_collected:
            stall.has_collected = True
            self.program.collect_gates()
            return None
        for other in filter(None, [ours.may_wait and self._read("ended"), is_new and note]):
            if cause := why_stuck(ours, _parsed(str(other)), self._name):
                away = None if ours.may_wait else self._away
                return _stays_away(away[1]) if away else fatal(cause)
        if ours.may_wait:
            stall.note = _written(ours)
            self._store.set(f"{self._prefix}/place", stall.note)
        return None

    def _place(self, may_wait: bool) -> RankPlace:
        program, living, call, group = self.program, _private_ranks.living_groups(), "", ""
        groups = filter(None, [*living, self._group()])
        exact = {g.group_name: _private_ranks.counts_of_collectives(g, exact=True) for g in groups}
        if self.before_exchange not in (None, counts := self.counts()):
            call, group = EXCHANGE, self._name
        elif found := next(map(_private_ranks.collective_of, program.frames()), None):
            call, group = f"{found[0]}()", found[1].group_name
        end = program.end() or ("" if self._group() in living else "has destroyed its group")
        gates = program.gates_made, program.gate_lost()
        return RankPlace(self._rank, counts, exact, may_wait, call, group, end, *gates)

    def _read(self, name: str) -> str:
        key = f"{self._prefix}/{name}"
        return str(self._store.get(key).decode()) if self._store.check([key]) else ""


def _written(place: RankPlace) -> str:
    return json.dumps([time.time(), place])  # the time tells a new note from the last


def _parsed(note: str) -> RankPlace:
    return RankPlace(*json.loads(note)[1])


def _stays_away(who: str) -> str:
    return fatal(absent(f"{who}, and has not come back to the ranks that wait for it"))


def fatal(cause: str) -> str:
    return f"{cause}. The process group cannot be used any more: restart from a checkpoint."


def _ask(probe: Any) -> bool:
    return (is_in_pass := probe()) is not None and bool(is_in_pass())
