"""Bringing a loader to the point at which an epoch was interrupted, exactly or not at all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from gradgate._core.errors import warn
from gradgate.torch._distributed.status import gather
from gradgate.torch._gate import loaders
from gradgate.torch._gate.loaders import LoaderState, Order
from gradgate.torch._gate.reader import LoaderReader, Trail, fingerprint, have_same_rows
from gradgate.torch._passes.random_state import RandomState


class Point(NamedTuple):
    """A place in an epoch, between two batches."""

    used: int = 0
    batches: int = 0
    """The gate's count of all micro-batches."""
    trail: Trail = Trail()
    loader_states: Sequence[LoaderState] = ()
    """A stateful loader's: that from the epoch's start, and perhaps a recent one."""
    random_state: RandomState | None = None
    """Only if the run has since begun a batch that it did not finish, and so must go back."""
    buffers: Mapping[str, torch.Tensor] = {}
    """Those that the unfinished batch has changed, as they were."""


def resume_loader(
    reader: LoaderReader,
    point: Point,
    order: Order | None,
    length: int | None,
    resume: str,
    devices: Sequence[torch.device],
) -> None:
    """A stateful loader gets a state that it had, and must then give the last batch that it gave.

    Not every loader's state is exact. If it is not, ``"skip"`` starts from the epoch's first state.
    """
    loader, trail = reader.loader, point.trail
    states = [s for s in point.loader_states if reader.is_stateful and s.read <= point.used]
    if states and resume == "positioned" and not states[0].has_the_keys_of(loader):
        states = []  # it is another loader, such as the rest of the first
    skips = resume == "skip" and not loaders.has_loaded_a_state(loader)
    if skips and reader.is_stateful and not states and point.used and not trail.last:
        raise ValueError(
            "This loader has a state of its own, and resume='skip' cannot tell whether that was "
            "loaded. Load it and pass resume='positioned'; or to skip, pass iter(loader)."
        )
    found: list[int] = []
    for state in states[::-1] if resume == "skip" else states[-1:]:
        reader.states = [*states[:1], *[state] * (state is not states[0])]
        found = _catch_up(reader, point, order, state, devices)
        is_there = reader.trail.reads >= point.used and reader.trail.ended >= trail.ended
        is_there &= not trail.last or found == fingerprint(trail.last)
        if gather([is_there], [dist.group.WORLD] * state.is_shared).all():
            return
    if states and resume != "skip":
        warn(
            "The loader's own state has not brought it back to the same batches, as with a shuffle "
            "buffer that it does not save. resume='skip' reads the epoch from its start instead."
        )
        return
    if not states:
        found = _catch_up(reader, point, *((order, 0) if skips else (None, point.used)), devices)
        if point.used == length and reader.is_stateful and reader.has(1):
            reader.release(1)  # it has begun its next epoch, which is not this loop's
            reader.trail = trail._replace(ended=True)
    if reader.trail.reads < point.used:
        raise ValueError(
            f"resume='skip' must pass over {point.used} batches, but the loader has "
            f"{reader.trail.reads}. Pass the whole loader of the saved run, or "
            "resume='positioned' with what is left."
        )
    if (states or skips) and found and trail.last:
        has_split = order is None or order.has_the_split_of(loader)
        check_last_batch(found, trail, has_split and loaders.has_known_order(loader))


def _catch_up(
    reader: LoaderReader,
    point: Point,
    order: Order | None,
    start: LoaderState | int,
    devices: Sequence[torch.device],
) -> list[int]:
    """Read from ``start`` to the point. Returns the last batch's fingerprint, if that was read."""
    loader, trail, used = reader.loader, point.trail, point.used
    if order is not None:
        order.give_to(loader)
    with loaders.keeping_random_state(order.random_state if order else None, devices):
        if isinstance(start, LoaderState):
            reader.load(start)
            start = start.read
        loaders.settle_loaded_state(loader)
        found = reader.catch_up(start, used, trail)
        # A DataLoader draws a seed when it is first read. The saved run drew it long before.
        is_first_read = start == used and (not used or loaders.is_data_loader(loader))
        if is_first_read and not any(read and read >= used - 1 for read, _ in trail.draws):
            reader.has(1)
    return fingerprint(found)


def resume_iterator(reader: LoaderReader, used: int, resume: str | None) -> None:
    """For an iterator that this gate has been reading, whose next batches are known."""
    ahead = used - (reader.trail.reads - len(reader.held))
    if ahead < 0 and resume != "positioned":
        raise ValueError(
            f"The state was saved after {used} batches, and this iterator cannot go back to them. "
            "Pass a new one with resume='skip'; or pass resume='positioned' to go on from its next."
        )
    if resume == "positioned":
        reader.trail = reader.trail._replace(reads=reader.trail.reads + ahead)
    for _ in range(0 if resume == "positioned" else ahead):
        reader.has(1)
        reader.release(1)


def check_last_batch(found: Sequence[int], trail: Trail, has_known_order: bool) -> None:
    """Whether skipping has led to the batch that the saved run read last."""
    last, before_last = fingerprint(trail.last), fingerprint(trail.before_last)
    if found == last:
        return
    if not (has_known_order or have_same_rows(found, last, before_last)):
        raise loaders.changed_loader(
            f"its batch {trail.reads - 1} is not the one that it gave then. It may shuffle by a "
            "generator whose state was not saved, come from a random_split with no seed, or have "
            "loaded a state of its own"
        )
    warn(
        "The loader has its order back, but not all its values, so this run may not have the bits "
        "of one that never stopped. It may draw from a generator that cannot be restored, as "
        "persistent workers do: seed each sample by its index and the epoch. Or the program has "
        "not restored a setting of the data, such as a curriculum that it sets at an epoch's start."
    )
