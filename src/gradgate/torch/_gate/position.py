"""Where a run is in its data, under ``Gate.train`` and ``Gate.epoch`` alike."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gradgate._core import checks
from gradgate.torch._gate import going_on, loaders
from gradgate.torch._gate.loaders import LoaderState, Order
from gradgate.torch._gate.reader import LoaderReader, Trail, fingerprint
from gradgate.torch._gate.resuming import Point, resume_iterator, resume_loader
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._guards.buffers import BufferGuard
from gradgate.torch._passes.copies import Copies
from gradgate.torch._passes.holding import BatchHolder
from gradgate.torch._passes.random_state import RandomState

_MAX_LEFT_BEHIND = 64


class LoaderPosition:
    """Counts the epochs and the batches that are used, and knows the point to resume from.

    A batch is used once its backward pass is done, or under ``train`` once its update is decided.
    From when it is read until then, the point to resume from is the *mark* that was set before it.
    """

    def __init__(self, parameters: ParameterSet, buffers: BufferGuard) -> None:
        self._parameters, self._buffers = parameters, buffers
        self.finished = self.used = self.batches = 0
        self.length: int | None = None
        self.order: Order | None = None
        """How the loader was shuffled for this epoch, once it has started."""
        self.next_order: Order | None = None
        """Between epochs, what the last loader carries into its next."""
        self.origin: list[int] = []
        """The fingerprint of the run's first batch, if reading moves something in its loader."""
        self.has_left_origin = False
        """Whether that loader has begun a later epoch with another batch."""
        self.left: int | None = None
        """The batches left in the epoch, the one in hand included, where that is known."""
        self.in_hand: int | None = None
        """The number of the batch that the body of an ``epoch`` loop has been given."""
        self.is_uneven = False
        """Whether the ranks have used different numbers of this epoch's batches."""
        self.is_foreign = False
        """Whether ``used`` was loaded from another rank, for which it differed."""
        self._reader: LoaderReader | None = None
        self._left_behind: list[LoaderReader] = []
        """Earlier readers that hold a batch, in case their stream comes again."""
        self._resting: Point | None = None
        """The point, while no loop is running."""
        self._mark: tuple[Point, Copies] | None = None
        self._window_mark: tuple[Point, Copies] | None = None
        self._was_loaded = False

    def __getstate__(self) -> dict[str, Any]:
        forgotten = dict.fromkeys(["_reader", "_mark", "_window_mark", "left", "in_hand"])
        return {**vars(self), "_resting": self.point(), "_left_behind": [], **forgotten}

    def point(self) -> Point:
        if self._mark is not None:
            point, copies = self._mark
            return point._replace(buffers=self._buffers.changed_since(copies))
        if self._resting is not None:
            return self._resting._replace(batches=self.batches)
        if self._reader is None or self.order is None:
            return Point(self.used, self.batches)
        return Point(
            self.used, self.batches, self._reader.trail, self._reader.states_for(self.used)
        )

    # Starting and leaving a loop.

    def is_in(self, loader: Iterable[Any]) -> bool:
        """Whether an interrupted epoch is this loader's, as far as can be told."""
        if self._was_loaded or self._reader is None or self._reader.is_of(loader):
            return True
        return loaders.is_inert(loader) and loaders.length_of(loader) == self.length

    def check(self, loader: Iterable[Any], resume: str | None) -> None:
        """Raise if this epoch cannot be started or resumed with this loader."""
        checks.choice("resume", resume, "skip", "positioned", None)
        if self._was_loaded and self.used and resume is None:
            raise ValueError(
                f"The state was saved {self.used} batches into an epoch. Pass resume='skip' to "
                "pass over them, or resume='positioned' if the loader starts after them."
            )
        if self.is_foreign and resume == "skip":
            raise ValueError(
                "This state is another rank's, and the ranks had used different numbers of "
                "batches. Save and load a state for each rank, or position the loader yourself and "
                "pass resume='positioned'."
            )
        # The length of a stateful loader may be that of its rest.
        has_length = not (loaders.is_one_shot(loader) or self._is_at_a_state(loader))
        if resume == "skip" and self.used and has_length:
            length = loaders.length_of(loader)
            if None not in (length, self.length) and length != self.length:
                raise loaders.changed_loader(
                    f"it had {self.length} batches, and the loader has {length}"
                )
        if resume == "skip" and self.used and self.order is not None:
            self.order.check_same(loader)

    def reader(
        self,
        current: LoaderReader | None,
        loader: Iterable[Any],
        resume: str | None,
        is_nested: bool = False,
    ) -> LoaderReader:
        """The loop's reader: ``current``, unless the loop is starting or a state has been loaded.

        The loader ``is_nested`` if it is the epoch of another gate.
        """
        if current is None or current.is_stale:
            if current is not None:
                resume = resume if resume and current.is_one_shot else "skip"
                self.check(loader, resume)
            current = self._open(loader, resume, is_nested)
        self._reader, self._resting = current, None
        return current

    def is_reading(self, reader: LoaderReader | None) -> bool:
        """False for the reader of a loop that is long over, and only now collected."""
        return reader is not None and reader is self._reader and not reader.is_stale

    def leave(self, reader: LoaderReader | None) -> None:
        """The loop is over, at its end or before."""
        if self.is_reading(reader):
            self._resting = self._resting if self.order is None else self.point()
            self.used, self.batches = (self._resting or self.point())[:2]
            self._mark = self._window_mark = self.left = self.in_hand = None
        if reader is not None:
            reader.detach()

    def at_end(self) -> None:
        """The loader has ended, so no batch is under way."""
        self._mark = None

    def finish(self) -> None:
        reader, self._mark, self._window_mark = self._reader, None, None
        if reader is not None:
            self._note_origin(reader)
        self.finished, self.used, self.length, self.order = self.finished + 1, 0, None, None
        self.is_uneven = self.is_foreign = False
        self.next_order = Order.after_epoch(reader.loader) if reader else None
        state = LoaderState.of(reader.loader, 0) if reader and reader.states else None
        self._resting = state and Point(0, self.batches, loader_states=[state])

    def close(self) -> None:
        """Free the batches that are held. The point stays, to be saved."""
        if (reader := self._reader) is not None:
            self.leave(reader)
            reader.held, self._reader, self._left_behind = [], None, []

    # Moving on.

    def before_window(self) -> RandomState:
        """Before ``train`` reads a window's batches."""
        return self._set_mark(Copies())

    def after_window(self, batches: int, from_loader: bool) -> None:
        self.batches += batches
        if from_loader and self._reader is not None:
            self.used += batches
            self._reader.release(batches)
            self._mark = None

    def before_batch(self, opens_window: bool) -> None:
        """Before ``epoch`` reads a batch. Any that the loop has passed over counts as used."""
        self.note_used()
        self.in_hand = None
        self._set_mark(self._buffers.copy())
        if opens_window:
            self._window_mark = self._mark

    def note_used(self) -> None:
        if self.in_hand == self.used:
            self.used, self._mark = self.used + 1, None
            if self._reader is not None:
                self._reader.release(1)

    def note_lost_window(self) -> None:
        """A run that stops now resumes at the window's start. One that goes on has lost it."""
        self._mark = self._window_mark or self._mark

    def follow(self, finished: int, index: int, left: int | None) -> None:
        """Take the position from a host that runs the loader itself."""
        self.finished, self.left, self._resting = finished, left, None
        self.used = self.in_hand = index

    def load(
        self, finished: int, length: int | None, orders: Mapping[str, Order | None], point: Point
    ) -> None:
        """A loop that is running goes on from the point, unless it stands there already."""
        order, reader = orders.get("order"), self._reader
        here = (self.finished, self.used, self.order and self.order.stored(), not self._mark)
        there = (finished, point.used, order and order.stored(), point.random_state is None)
        self.batches = point.batches
        if (
            reader is not None
            and reader.loader is not None
            and not reader.is_stale
            and here == there
        ):
            return
        if reader is not None:
            reader.is_stale = True
        self.finished, self.used, self.length = finished, point.used, length
        self.order, self.next_order = order, orders.get("next_order")
        self._resting, self._was_loaded = point, True
        self._mark = self._window_mark = self.left = self.in_hand = None

    def _note_origin(self, reader: LoaderReader) -> None:
        """At an epoch's end. A loader that has a state or a known order is given that back."""
        cursors, first = reader.cursors, fingerprint(reader.first)
        if cursors is None or reader.is_stateful or loaders.has_known_order(reader.loader):
            return
        if loaders.told_the_epoch(reader.loader):  # which may lead it to its first batch again
            return
        cursors.note_leaving()
        if cursors.have_moved and reader.trail.shows_batches:
            self.origin = self.origin if self.finished else first
            self.has_left_origin |= bool(self.origin) and first != self.origin

    def _check_origin(self, reader: LoaderReader) -> None:
        if reader.has(1) and fingerprint(reader.first) == self.origin:
            raise ValueError(
                "The saved run's loader went on from one epoch to the next, and this one starts "
                "with that run's very first batch again. Give it state_dict() and "
                "load_state_dict(), or put it at its place yourself. To start it anew all the "
                "same, pass resume='positioned'."
            )

    def _is_at_a_state(self, loader: Iterable[Any]) -> bool:
        states = self.point().loader_states
        return bool(states) and loaders.is_stateful(loader) and not loaders.is_data_loader(loader)

    def _set_mark(self, copies: Copies) -> RandomState:
        reader, state = self._reader, RandomState(self._parameters.devices_with_generators())
        assert reader is not None
        point = Point(self.used, self.batches, reader.trail, reader.states_for(self.used), state)
        self._mark = point, copies
        return state

    def _open(self, loader: Iterable[Any], resume: str | None, is_nested: bool) -> LoaderReader:
        last, point = self._reader, self.point()
        is_same = last is not None and last.is_of(loader)
        goes_on = last is not None and is_same and last.is_one_shot and self.order is not None
        if not point.used and self.order is not None and (resume or self._was_loaded):
            resume = "skip"  # there is nothing to pass over, but the order is the saved one
        if resume and point.random_state is not None:
            point.random_state.restore()
            self._buffers.load(point.buffers)

        if goes_on and last is not None and not is_nested:
            reader = last.copy_for(loader)
            resume_iterator(reader, point.used, resume)
        else:
            holder = last.holder if last is not None and is_same else BatchHolder()
            reader, has_gone_on = LoaderReader(loader, holder, is_inert=is_nested), False
            if is_nested and (resume or goes_on):  # which passes over batches by itself
                reader.trail = Trail(point.used)
            elif resume and (point.used or self.order is not None):
                reader, has_gone_on = self._resume(reader, point, resume)
            else:
                self._start_epoch(reader, point.loader_states)
                if self._was_loaded and self.has_left_origin and resume != "positioned":
                    self._check_origin(reader)
                point = Point(0, point.batches)
                self._take_over_batches(reader)
            if has_gone_on:
                self.length = None  # its len() may be that of the whole, of the rest or of a pass
            elif not point.used or not (resume == "positioned" or reader.states):
                self.length = loaders.length_of(loader)
        if last is not None and not is_same and last.is_awaited:
            self._left_behind = [*self._left_behind[1 - _MAX_LEFT_BEHIND :], last]
        self.used, self.batches = point[:2]
        self.order = self.order or Order.of(loader)
        self._mark = self._window_mark = self.next_order = None
        self._was_loaded = self.is_foreign = False
        return reader

    def _resume(self, reader: LoaderReader, point: Point, resume: str) -> tuple[LoaderReader, bool]:
        """Also says whether the loader has gone on by itself, so that nothing is passed over."""
        last = None if self._was_loaded or reader.is_stateful else self._reader
        if last is not None and resume == "skip":
            if trial := going_on.when_skipping(last, reader, self.order, point.used):
                return trial, True
            last = None
        if last is not None and last.cursors:
            last.before_next_pass()
        devices = self._parameters.devices_with_generators()
        resume_loader(reader, point, self.order, self.length, resume, devices)
        return reader, last is not None and going_on.when_positioned(last, reader, point.used)

    def _take_over_batches(self, reader: LoaderReader) -> None:
        """Those that an earlier loop has read from the same stream, and has not used."""
        self._left_behind = [each for each in self._left_behind if each.is_awaited]
        loader, last = reader.loader, [self._reader] if self._reader and self._reader.held else []
        for earlier in () if self._was_loaded else (*last, *self._left_behind):
            if earlier.is_one_shot and earlier.is_of(loader):
                earlier.values()
                reader.put_first(earlier, 0)
                return
            # One with a length was not read ahead, and a plain loop would have lost the same.
            if loaders.length_of(loader) is None and going_on.in_new_epoch(earlier, reader):
                return

    def _start_epoch(self, reader: LoaderReader, states: Sequence[LoaderState]) -> None:
        loader = reader.loader
        if self._was_loaded:
            if self.next_order is not None:
                self.next_order.give_to(loader, only_unused=True)
            with loaders.keeping_random_state():
                if states and states[0].fits(loader):
                    reader.load(states[0])
                loaders.settle_loaded_state(loader)
        self.order = Order.of(loader)
