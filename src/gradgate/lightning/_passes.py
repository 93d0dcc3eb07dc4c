"""Following the Trainer's passes over its loaders, by standing in for their starts and reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import chain, islice
from typing import Any

from gradgate.lightning._drift import Drift, Need, drifts_in_workers
from gradgate.lightning._origin import Origin
from gradgate.lightning._private import TrainerInternals
from gradgate.lightning._reading import Reading
from gradgate.lightning._replay import Replay
from gradgate.lightning._rest import Rest
from gradgate.lightning._sources import data_loaders_of, is_indexed
from gradgate.torch._gate import loaders
from gradgate.torch._gate.reader import fingerprint
from gradgate.torch._passes.batch import Batch
from gradgate.torch._passes.random_state import RandomState
from gradgate.torch._private import drop_workers, keeps_workers


class _Unstarted:
    """It has a loader's length, and none of its batches."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class LoaderPasses:
    """Each pass gets a ``Reading``. After a resume, the first one repeats the saved run's."""

    def __init__(
        self, trainer: Any, around_read: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._trainer, self._internals = trainer, TrainerInternals(trainer)
        self._around_read = around_read
        self.reading: Reading | None = None
        self.moves = 0
        """How often the loaders have been started or read."""
        self.is_waiting = False
        """While a checkpoint is put in place, the loaders are not started: that may move them."""
        self.must_restart = False
        """Whether the present pass was started before the checkpoint was in place."""
        self._replay: Replay | None = None
        self._is_resumed = False
        """Until the first start after a resume."""
        self._early: list[Any] = []
        """A batch that was read to see where the loaders are, and is still to be used."""
        self._skipped = 0
        """How many batches the next start passes over."""
        self._watching = ExitStack()

    def follow(self) -> ExitStack:
        """Until the result is closed."""
        stack = self._internals.around(load_loaders=self._watch)
        stack.enter_context(self._watching)
        self._watch(lambda: None)
        return stack

    def go_on_from(self, rests: Sequence[Rest], origin: Origin) -> None:
        """The next pass follows one of the saved run, which has left these."""
        self.reading = self._new(0, rests, origin)
        self.must_restart |= any(rests) or bool(origin.need)
        self._is_resumed = True

    def repeat(self, replay: Replay) -> None:
        self._replay, self._is_resumed = replay, True
        self._internals.restart_loaders()

    def restart_after(self, used: int) -> None:
        """For a checkpoint that holds only this count."""
        self._skipped = used
        self._internals.restart_loaders()

    def _watch(self, load_states: Callable[[], None]) -> None:
        """Before new loaders are first started. Only a class can change ``iter`` and ``next``."""
        load_states()
        combined = self._internals.combined_loader
        if combined is None or hasattr(combined, "is_watched"):
            return
        found = type(combined)
        start, next_item = partial(found.__iter__, combined), partial(found.__next__, combined)

        def iterate(_: Any) -> Any:
            self._start(start, next_item)
            return combined

        members = {"__iter__": iterate, "__next__": lambda _: self._read(next_item)}
        self._watching.close()  # the last loaders, if the Trainer has made new ones
        combined.__class__ = type(found.__name__, (found,), {**members, "is_watched": True})
        self._watching.callback(setattr, combined, "__class__", found)

    def _start(self, start: Callable[[], None], next_item: Callable[[], Any]) -> None:
        self.must_restart = self.is_waiting
        if self.is_waiting:
            self._start_empty(start)
            return
        self.moves += 1
        if self._replay and self._replay.has_started:
            self._replay = None
        replay = self._replay
        reading = self.reading = self._repeated(replay) if replay else self._following()
        is_resumed, self._is_resumed, self._early = self._is_resumed, False, []
        if is_resumed and reading.may_be_at_origin:
            self._start_after_earlier_passes(reading, start, next_item)
        else:
            start()
        if replay:
            replay.catch_up(reading, partial(self._next, next_item))
        skipped, self._skipped = self._skipped, 0
        for _ in islice(iter(partial(reading.read, next_item), None), skipped):
            pass

    def _start_after_earlier_passes(
        self, reading: Reading, start: Callable[[], None], next_item: Callable[[], Any]
    ) -> None:
        """Only a batch shows that a stream is at its origin. If it is not, that batch is kept."""
        origin, sources = reading.origin, reading.sources
        if origin.is_foreign and origin.need == Need.READS:
            raise ValueError(
                "The training loader changes as it is read, and the checkpoint holds no place in "
                "it for this rank, so it may repeat the earlier epochs' batches. Resume on as many "
                "ranks, from a checkpoint that all have saved. Or position it yourself, and give "
                "it state_dict() and load_state_dict()."
            )
        with_copies = list(filter(drifts_in_workers, sources))
        states = [] if with_copies else list(map(RandomState.loaded, origin.random))
        _drop_workers(sources)  # as at the origin
        with loaders.keeping_random_state(states[0]) if states and origin.values else nullcontext():
            start()
        with loaders.keeping_random_state(states[1]) if states[1:] else nullcontext():
            items = list(islice(iter(next_item, None), 1))
        firsts = [fingerprint(Batch(item[0]).contents) for item in items]
        if origin.is_foreign:
            origin = reading.origin = origin._replace(first_two=firsts)
        if any(map(origin.begins_with, firsts)) or all(map(is_indexed, sources)):
            origin.repeat(start, next_item)
        elif not with_copies:
            self._early = items
            for source in sources if origin.values else ():
                if getattr(source, "generator", None) is None:
                    loaders.draw_seed(source)
            return
        else:
            _drop_workers(with_copies)
        reading.restore_start()
        start()

    def _start_empty(self, start: Callable[[], None]) -> None:
        """Lightning needs a pass to learn the loaders' lengths."""
        combined, sources = self._internals.combined_loader, self._internals.loaders
        combined.flattened = list(map(_Unstarted, sources))
        try:
            start()
        finally:
            combined.flattened = sources

    def _following(self) -> Reading:
        sources, last = self._internals.loaders, self.reading
        rests = last.rests() if last and _are_same(last.sources, sources) else ()
        has_datasets = last and _are_same(_datasets(last.sources), _datasets(sources))
        if not (last and has_datasets):
            return self._new(self._trainer.current_epoch, rests, Origin())
        drift = last.drift if last.trail.reads else None
        return self._new(self._trainer.current_epoch, rests, last.next_origin(), drift)

    def _repeated(self, replay: Replay) -> Reading:
        sources, last, saved = self._internals.loaders, self.reading, replay.saved
        replay.prepare(sources)
        if last and last.trail.reads and all(map(loaders.is_one_shot, sources)):
            return last  # an iterator cannot give again what has been read
        origin = Origin(**saved.get("origin", {}))
        reading = self._new(saved["epoch"], saved.get("start", ()), origin)
        reading.late = saved.get("late", 0)
        return reading

    def _new(
        self, epoch: int, start: Sequence[Rest], origin: Origin, last: Drift | None = None
    ) -> Reading:
        return Reading(self._internals.loaders, self._trainer, epoch, start, origin, last)

    def _read(self, next_item: Callable[[], Any]) -> Any:
        if self.reading is None or self.is_waiting:
            return next_item()
        self.moves += 1
        if self._replay is not None:
            return self._replay.read(self.reading, partial(self._next, next_item))
        return self.reading.read(partial(self._next, next_item))

    def _next(self, next_item: Callable[[], Any]) -> Any:
        with self._around_read():
            return self._early.pop() if self._early else next_item()


def _drop_workers(sources: Sequence[Any]) -> None:
    for loader in filter(keeps_workers, chain(*map(data_loaders_of, sources))):
        drop_workers(loader)


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _datasets(sources: Sequence[Any]) -> list[Any]:
    return [getattr(source, "dataset", source) for source in sources]
