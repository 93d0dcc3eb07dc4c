"""Ending the wait for a rank that will not come.

A thread on each rank looks at each group's channel. Once it knows that the ranks cannot go on, it
cuts the group's connections, which makes the collectives fail. A rank that is only slow is waited
for, until the group's own time-out.
"""

from __future__ import annotations

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any

import torch.distributed as dist

from gradgate.torch import _private_ranks
from gradgate.torch._distributed.channel import Channel, fatal
from gradgate.torch._distributed.places import absent
from gradgate.torch._distributed.program import ending, uncaught_error

PATIENCE_SECONDS = 10.0
"""How long a rank may stay away from ranks that wait for it, or fail later than they do."""
TICK_SECONDS = 1.0
THREAD_NAME = "gradgate-watch"


class Watch:
    """A gate's view of the channels of its groups."""

    def __init__(self, groups: Sequence[Any]) -> None:
        self._channels = [_channel_of(group) for group in groups if dist.get_world_size(group) > 1]

    def add_model(self, is_in_pass: Callable[[], bool], norms: Sequence[Any]) -> None:
        """``norms`` are its ``SyncBatchNorm`` layers."""
        for channel in self._channels:
            channel.probes.append(weakref.WeakMethod(is_in_pass))
            channel.program.norms.update(norms)
            channel.siblings.update(self._channels)

    def add_gate(self, gate: object, maker: CodeType) -> None:
        for channel in self._channels:
            channel.program.add_gate(gate, maker)

    def enter(self) -> None:
        """This rank is back in its gate. Raises if the ranks can no longer go on."""
        for channel in self._channels:
            channel.enter()

    def leave(self, error: BaseException | None, for_good: bool) -> None:
        is_error = error is not None and not isinstance(error, GeneratorExit)
        for channel in self._channels:
            channel.leave(f"with {error!r}" if is_error else "early", for_good)

    def wait_until_all_have_left(self) -> None:
        """This rank stays away meanwhile, so ranks that are stuck on it end the wait."""
        for channel in self._channels:
            channel.leave("early", for_good=False)
            if not channel.meet("left"):
                why = f"Rank {dist.get_rank()} left an epoch, and not all ranks followed in time"
                self.give_up(self._reason() or fatal(why))
        self.enter()

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Around collectives. If one fails because the ranks cannot go on, the error says why."""
        try:
            yield
        except Exception as error:
            self._raise_reason(error)
            raise

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around work in which this rank may wait for the others."""
        self.enter()
        for channel in self._channels:
            channel.waits += 1
            channel.program.thread = threading.get_ident()
        try:
            yield
        except Exception as error:
            self._raise_reason(error)
            raise
        finally:
            for channel in self._channels:
                channel.waits -= 1
        self.enter()  # a collective that NCCL has aborted ends without an error

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        """Around one collective that holds up this thread until all ranks have come to it."""
        with self.together(meets=True):
            for channel in self._channels:
                channel.before_exchange = channel.counts()
            try:
                yield
            finally:
                for channel in self._channels:
                    channel.before_exchange = None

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
        """Says whether all ranks have failed at the same place. If not, none can go on.

        NCCL only enqueues, so ranks can all fail, and yet leave different collectives behind.
        """
        is_known = isinstance(error, Exception) and not self._reason(error)
        met = (each.meet(f"failed/{each.counts()}", PATIENCE_SECONDS) for each in self._channels)
        if is_known and all(met):
            return True
        self.give_up_after(error)
        return False

    def give_up_after(self, error: BaseException) -> None:
        where = f"Rank {dist.get_rank()} failed among the collectives of an update, with {error!r}"
        self.give_up(self._reason(error) or fatal(f"{where}, but not all ranks failed there"))

    def give_up(self, why: str) -> None:
        _give_up(self._channels, why)

    def _raise_reason(self, error: Exception) -> None:
        if why := self._reason(error):
            self.give_up(why)
            if str(error) != why and repr(error) not in why:
                raise RuntimeError(why) from error

    def _reason(self, error: BaseException | None = None) -> str | None:
        reasons = (channel.broken or channel.reason_elsewhere() for channel in self._channels)
        return next(filter(None, reasons), None) or self._lost_peer(str(error))

    def _lost_peer(self, message: str) -> str | None:
        """gloo notices that a process has ended, but names only its address."""
        if "gloo" not in message or "by peer" not in message:
            return None
        ended = (channel.who_has_ended() for channel in self._channels)
        who = next(filter(None, ended), "Another rank has ended or timed out")
        return fatal(absent(f"{who}, while rank {dist.get_rank()} waits for it"))


def _give_up(channels: Sequence[Channel], why: str) -> None:
    groups = [channel.mark_broken(why) for channel in channels]
    _private_ranks.cut_connections([group for group in groups if group is not None])


_channels: weakref.WeakKeyDictionary[Any, Channel] = weakref.WeakKeyDictionary()
_stop = threading.Event()


def _channel_of(group: Any) -> Channel:
    if group not in _channels:
        _channels[group] = Channel(group)
        if not _threads():
            threading.Thread(target=_watch, name=THREAD_NAME, daemon=True).start()
    return _channels[group]


def _threads() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread.name == THREAD_NAME]


def _living_channels() -> list[Channel]:
    groups = [reference() for reference in _channels.keyrefs()]
    return [_channels[group] for group in groups if group is not None]


def _watch() -> None:
    while not _stop.wait(TICK_SECONDS):
        _look_at(_living_channels())


def _look_at(channels: Sequence[Channel]) -> None:
    for channel in channels:
        with suppress(Exception):  # its group may have ended
            if why := channel.tick(PATIENCE_SECONDS):
                # A collective of the user's own fails with the back end's words.
                logging.getLogger("gradgate").error(why)
                _give_up([channel, *(each for each in channel.siblings if each.may_wait)], why)


@atexit.register  # on import, so that the thread outlasts the handlers that are registered later
def _at_exit() -> None:
    _stop.set()
    for thread in _threads():
        thread.join(PATIENCE_SECONDS)  # Python must not end inside a store
        # Without torchrun, rank 0 may have taken the store with it, and PyTorch would log that.
        if (error := uncaught_error()) or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            for channel in _living_channels():
                channel.note_exit(ending(error))
