"""Ending the wait for a rank that will not come.

A collective cannot say why a rank is absent, but the group's store can. A rank that has left its
gate, by an error or a ``break``, and has stayed away, leaves a note there. A thread on each other
rank finds the note once that rank is stuck, and cuts the group's connections, which makes the
collective fail. Ranks that leave together ignore each other's notes. A healthy run writes nothing.
"""

from __future__ import annotations

import atexit
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from gradgate.torch import _private_ranks

PATIENCE_SECONDS = 10.0
"""How long a rank may stay away from ranks that wait for it, or fail later than they do."""
TICK_SECONDS = 1.0
THREAD_NAME = "gradgate-watch"


class Channel:
    """This process's part in watching one group. All of its gates on that group share it."""

    def __init__(self, group: Any) -> None:
        self._group, self._size = weakref.ref(group), dist.get_world_size(group)
        self._rank, self._lock = dist.get_rank(), threading.RLock()
        self._prefix = f"gradgate/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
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
        self._meetings, self._stuck_at = 0, -1

    def enter(self) -> None:
        if self._away is not None:
            with self._lock:
                self._away, notes, self._notes = None, self._notes, []
                for key in notes:
                    self._store().add(key, -1)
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
                self._store().compare_set(f"{self._prefix}/broken", "", why)
            return self._group()

    def reason_elsewhere(self) -> str | None:
        with suppress(RuntimeError):
            if self._store().check([key := f"{self._prefix}/broken"]):
                return str(self._store().get(key).decode())
        return None

    def all_have_failed(self) -> bool:
        """Whether all ranks have failed after the same number of collectives.

        NCCL only enqueues, so ranks can all fail, and yet leave different collectives behind.
        """
        return self._meet("failed", time.monotonic() + PATIENCE_SECONDS)

    def wait_until_all_have_left(self) -> None:
        """This rank stays away meanwhile, so ranks that are stuck on it end the wait."""
        self.leave("early", for_good=False)
        if not self._meet("left", math.inf):
            _give_up([self], self.reason_elsewhere() or _fatal("The group's store has failed"))

    def _meet(self, cause: str, deadline: float) -> bool:
        self._meetings += 1
        place = _private_ranks.count_of_collectives(self._group()) if cause == "failed" else ""
        key = f"{self._prefix}/met/{self._meetings}/{cause}/{place}"
        with suppress(RuntimeError):
            count, pause = self._store().add(key, 1), 0.001
            while count < self._size and time.monotonic() < deadline:
                if self.reason_elsewhere():
                    break
                time.sleep(pause := min(2 * pause, TICK_SECONDS / 4))
                count = self._store().add(key, 0)
            return bool(count >= self._size)
        return False

    def tick(self) -> str | None:
        """In the watching thread. Returns why this rank waits in vain, if it does."""
        with self._lock:
            away = self._away
            if away and time.monotonic() - away[0] > PATIENCE_SECONDS:
                for count in range(len(self._notes) + 1, self.departures + 1):
                    self._store().set(f"{self._prefix}/why/{count}", away[1])
                    self._store().add(key := f"{self._prefix}/left/{count}", 1)
                    self._notes.append(key)
        self.probes = [probe for probe in self.probes if probe()]
        may_wait, before, count = self.may_wait, self._stuck_at, self.departures + 1
        self._stuck_at = _private_ranks.count_of_collectives(self._group()) if may_wait else -1
        if not may_wait or self._stuck_at != before or self.broken:
            return None
        if why := self.reason_elsewhere():
            return why
        if self._store().add(f"{self._prefix}/left/{count}", 0) <= 0:
            return None
        why = self._store().get(f"{self._prefix}/why/{count}").decode()
        return _fatal(f"{why}, and has not come back to the ranks that wait for it")

    @property
    def may_wait(self) -> bool:
        return bool(self.waits or any(map(_ask, self.probes)))

    def _store(self) -> Any:
        if (group := self._group()) is None:
            raise RuntimeError("The process group has been destroyed.")
        return _private_ranks.store_of(group)


class Watch:
    """A gate's view of the channels of its groups."""

    def __init__(self, groups: Sequence[Any]) -> None:
        self._channels = [_channel_of(group) for group in groups if dist.get_world_size(group) > 1]

    def add_probe(self, is_in_pass: Callable[[], bool]) -> None:
        for channel in self._channels:
            channel.probes.append(weakref.WeakMethod(is_in_pass))

    def enter(self) -> None:
        """This rank is back in its gate. Raises if the ranks can no longer go on."""
        for channel in self._channels:
            channel.enter()

    def leave(self, error: BaseException | None, for_good: bool) -> None:
        is_error = error is not None and not isinstance(error, GeneratorExit)
        for channel in self._channels:
            channel.leave(f"with {error!r}" if is_error else "early", for_good)

    def wait_until_all_have_left(self) -> None:
        for channel in self._channels:
            channel.wait_until_all_have_left()
        self.enter()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around work in which this rank may wait for the others."""
        self.enter()
        for channel in self._channels:
            channel.waits += 1
        try:
            yield
        except Exception as error:
            if why := self._reason():
                self.give_up(why)
                if str(error) != why and repr(error) not in why:
                    raise RuntimeError(why) from error
            raise
        finally:
            for channel in self._channels:
                channel.waits -= 1
        self.enter()  # a collective that NCCL has aborted ends without an error

    @contextmanager
    def together(self, meets: bool = False) -> Iterator[None]:
        """Around collectives. All ranks can go on after an error only if all have had it.

        A block that ``meets`` ends only when all ranks have come to it.
        """
        with self.waiting():
            try:
                yield
            except BaseException as error:
                self.after_failure(error)
                raise
        for channel in self._channels if meets else ():
            channel.departures = 0

    def after_failure(self, error: BaseException) -> bool:
        """Says whether all ranks have failed at the same place. If not, none can go on."""
        is_known = isinstance(error, Exception) and not self._reason()
        if is_known and all(channel.all_have_failed() for channel in self._channels):
            return True
        self.give_up_after(error)
        return False

    def give_up_after(self, error: BaseException) -> None:
        where = f"Rank {dist.get_rank()} failed among the collectives of an update, with {error!r}"
        self.give_up(self._reason() or _fatal(f"{where}, but not all ranks failed there"))

    def give_up(self, why: str) -> None:
        _give_up(self._channels, why)

    def _reason(self) -> str | None:
        reasons = (channel.broken or channel.reason_elsewhere() for channel in self._channels)
        return next(filter(None, reasons), None)


def _give_up(channels: Sequence[Channel], why: str) -> None:
    groups = [channel.mark_broken(why) for channel in channels]
    _private_ranks.cut_connections([group for group in groups if group is not None])


def _fatal(cause: str) -> str:
    return f"{cause}. The process group cannot be used any more: restart from a checkpoint."


def _ask(probe: Any) -> bool:
    return (is_in_pass := probe()) is not None and bool(is_in_pass())


_channels: weakref.WeakKeyDictionary[Any, Channel] = weakref.WeakKeyDictionary()
_stop = threading.Event()


def _channel_of(group: Any) -> Channel:
    if group not in _channels:
        _channels[group] = Channel(group)
        if all(thread.name != THREAD_NAME for thread in threading.enumerate()):
            (thread := threading.Thread(target=_watch, name=THREAD_NAME, daemon=True)).start()
            atexit.register(thread.join, PATIENCE_SECONDS)  # Python must not end inside a store
            atexit.register(_stop.set)
    return _channels[group]


def _watch() -> None:
    while not _stop.wait(TICK_SECONDS):
        groups = [reference() for reference in _channels.keyrefs()]
        channels = [_channels[group] for group in groups if group is not None]
        del groups  # or a group that the program destroys would outlive it
        for channel in channels:
            with suppress(Exception):  # its group or its store may have ended
                if why := channel.tick():
                    # A collective in the user's own forward pass fails with the backend's words.
                    logging.getLogger("gradgate").error(why)
                    _give_up([each for each in channels if each.may_wait], why)
