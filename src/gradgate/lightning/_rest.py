"""A stateful loader's state between two passes, and giving that back to it."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Any, Literal

from torch.utils.data import DataLoader, IterableDataset

from gradgate.torch._gate import loaders
from gradgate.torch._gate.loaders import LoaderState
from gradgate.torch._gate.reader import fingerprint, have_same_rows
from gradgate.torch._passes.batch import Batch
from gradgate.torch._private import forget_loaded_state

SCHEMA = {"state": loaders.STATE_SCHEMA, "pass": str}
Rest = Mapping[str, Any] | None
Pass = Literal["ended", "cut", "started"]
"""``limit_train_batches`` cuts a pass short. The first pass has started, but has not been read."""


def holder_of(source: Any) -> Any:
    """What has the loader's state, if anything. A plain ``DataLoader`` leaves it to its stream."""
    if loaders.is_stateful(source):
        return source
    dataset = source.dataset if type(source) is DataLoader and not source.num_workers else None
    return (
        dataset if isinstance(dataset, IterableDataset) and loaders.is_stateful(dataset) else None
    )


def state_of(source: Any, read: int, may_be_large: bool) -> LoaderState | None:
    """A state that Lightning does not save itself must be plain, so that checkpoints still load."""
    if (holder := holder_of(source)) is None:
        return None
    take = LoaderState.whole if may_be_large and holder is source else LoaderState.of
    return take(holder, read)


def rest_of(source: Any, its_pass: Pass) -> Rest:
    state = state_of(source, 0, may_be_large=True)
    return None if state is None else {"state": state._asdict(), "pass": its_pass}


def give(rest: Rest, source: Any) -> None:
    """Leave the loader ready for its next pass.

    A loader goes on from a state that it has loaded, where one that never stopped might have
    started again. Only trying it shows which.
    """
    holder = holder_of(source)
    if rest is None or not (state := LoaderState(**rest["state"])).fits(holder):
        return
    is_cut, has_workers = rest["pass"] == "cut", getattr(holder, "num_workers", 0)
    if rest["pass"] != "started" and not (is_cut and has_workers):
        with loaders.keeping_random_state():
            batches = _first_batches(holder, 1 + is_cut, state)
        if not batches:  # it has now come to its end, as it had then
            return
        with loaders.keeping_random_state():
            if is_cut and _starts_again(holder, state, batches):
                _first_batches(holder, 1, state)
                return
    with loaders.keeping_random_state():
        state.give_to(holder)
        if is_cut and loaders.is_data_loader(holder):
            iter(holder)  # the pass that was cut, so that the next one is new


def _starts_again(source: Any, state: LoaderState, batches: list[list[int]]) -> bool:
    """Whether a pass that follows an unfinished one does not give that one's next batch."""
    if len(batches) == 1:  # too near the end to tell, so the next pass is tried
        _first_batches(source, 1)
        state = LoaderState.whole(source, 0) or state
        batches = _first_batches(source, 2, state)
    _first_batches(source, 1, state)
    again = _first_batches(source, 1)
    return not (again and batches[1:] and have_same_rows(again[0], batches[1], batches[0]))


def _first_batches(source: Any, count: int, state: LoaderState | None = None) -> list[list[int]]:
    """The fingerprints of a new pass's first batches."""
    if state is not None:
        state.give_to(source)
    found = [fingerprint(Batch(batch).contents) for batch in islice(source, count)]
    forget_loaded_state(source)
    return found
