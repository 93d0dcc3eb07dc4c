"""Giving a loop the batches that the last one left, if the loader has gone on after them.

Each function gets the ``earlier`` reader, and a new one over the same loader. docs/resume.md has
the order in which a new epoch weighs the signs. Where they are mixed, ``"skip"`` raises.
"""

from __future__ import annotations

from gradgate.torch._gate import loaders
from gradgate.torch._gate.loaders import Order
from gradgate.torch._gate.reader import LoaderReader, fingerprint, have_same_rows
from gradgate.torch._passes.random_state import RandomState


def in_new_epoch(earlier: LoaderReader, reader: LoaderReader) -> bool:
    """Says whether it was the same loader, which a generator around it shows only once it runs."""
    cursors, loader = earlier.cursors, reader.loader
    if not cursors or not (reader.is_one_shot or cursors.are_of(loader)):
        return False
    earlier.before_next_pass()
    has_ended = not reader.has(1)
    if reader.is_one_shot and not cursors.are_of(loader):
        return False
    has_moved = any(cursors.moved_from_start()) or (
        _has_moved_outside(earlier, reader) and not _has_drawn(reader)
    )
    is_new_epoch = cursors.is_touched and loaders.told_the_epoch(loader) and not cursors.has_stream
    if has_ended or (has_moved and not is_new_epoch and not _is_first_again(earlier, reader)):
        reader.put_first(earlier, 0)
    earlier.held = []
    return True


def when_skipping(
    earlier: LoaderReader, fresh: LoaderReader, order: Order | None, used: int
) -> LoaderReader | None:
    """A reader that goes on, or None if the loader starts again and is to be skipped through.

    The loader is tried in the order that it had, in which a new start shows by its first batch.
    """
    cursors, loader = earlier.cursors, fresh.loader
    if not cursors or fresh.is_one_shot or not cursors.are_of(loader):
        return None
    earlier.before_next_pass()
    trial, found = LoaderReader(loader, fresh.holder), Order.of(loader)
    with loaders.keeping_random_state():
        if order is not None:
            order.give_to(loader)
            if order.random_state is not None:
                order.random_state.restore()
        try:
            has_ended = not trial.has(1)
        finally:
            found.give_to(loader)
    moved = cursors.moved_from_start()
    has_moved = any(moved) and (all(moved) or cursors.has_stream or not used)
    has_moved = has_moved or (not used and _has_moved_outside(earlier, trial))
    if has_ended or (has_moved and not _is_first_again(earlier, trial)):
        trial.put_first(earlier, used)
        return trial
    rows = map(fingerprint, (trial.first, earlier.first, earlier.trail.last))
    if not used or not earlier.trail.shows_batches or have_same_rows(*rows):
        return None
    earlier.held += trial.held  # so that resume="positioned" can still go on from here
    cursors.note_leaving()
    raise loaders.changed_loader("its first batch is not the one that it gave then")


def when_positioned(earlier: LoaderReader, reader: LoaderReader, used: int) -> bool:
    """Says whether it has gone on. One that was put back comes to where it was left."""
    cursors = earlier.cursors
    if not cursors:
        return False
    has_ended = not reader.has(len(earlier.held))
    if not cursors.are_of(reader.loader):
        return False
    reader.cursors = cursors
    is_outside = not cursors.have_moved and earlier.is_of(reader.loader) and cursors.may_be_outside
    if not (earlier.held and (has_ended or is_outside or any(cursors.moved_from_end()))):
        return False
    reader.put_first(earlier, used)
    return True


def _has_moved_outside(earlier: LoaderReader, reader: LoaderReader) -> bool:
    """Whether only a place outside, or a global generator, could change its first batch."""
    cursors = earlier.cursors
    if cursors is None or not (earlier.is_of(reader.loader) and earlier.trail.shows_batches):
        return False
    return cursors.may_be_outside and not cursors.can_shuffle


def _has_drawn(reader: LoaderReader) -> bool:
    """In its first read, apart from the seed that every ``DataLoader`` draws for its workers."""
    if not reader.trail.draws:
        return False
    after = RandomState()
    reader.trail.draws[0][1].restore()
    loaders.draw_seed(reader.loader)
    has_drawn = not after.equals(RandomState())
    after.restore()
    return has_drawn


def _is_first_again(earlier: LoaderReader, reader: LoaderReader) -> bool:
    return earlier.trail.shows_batches and fingerprint(reader.first) == fingerprint(earlier.first)
