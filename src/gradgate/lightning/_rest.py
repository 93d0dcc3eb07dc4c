"""A stateful loader's state between two passes, and giving that back to it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice, repeat
from typing import Any, Literal

from gradgate.lightning._sources import has_library_order, holder_of
from gradgate.torch._gate import loaders
from gradgate.torch._gate.loaders import LoaderState
from gradgate.torch._gate.reader import fingerprint, have_same_rows
from gradgate.torch._passes.batch import Batch
from gradgate.torch._passes.random_state import RandomState
from gradgate.torch._private import as_unfinished, forget_loaded_state

SCHEMA = {"state": loaders.STATE_SCHEMA, "pass": str}
Rest = Mapping[str, Any] | None
Pass = Literal["ended", "cut", "started"]
"""``limit_train_batches`` cuts a pass short. The first pass has started, but has not been read; a
loader that has ended in that same state counts as started too."""


def state_of(source: Any, read: int, may_be_large: bool) -> LoaderState | None:
    """A state that Lightning does not save itself must be plain, so that checkpoints still load."""
    if (holder := holder_of(source)) is None:
        return None
    take = LoaderState.whole if may_be_large and holder is source else LoaderState.of
    return take(holder, read)


def rest_of(source: Any, its_pass: Pass, start: Rest = None) -> Rest:
    """``start`` is the loader's rest before that pass."""
    if (state := state_of(source, 0, may_be_large=True)) is None:
        return None
    if its_pass == "ended" and start and start["pass"] == "started":
        with suppress(RuntimeError, ValueError):  # arrays have no truth value
            its_pass = "started" if start["state"]["values"] == state.values else its_pass
    return {"state": state._asdict(), "pass": its_pass}


def as_loaded(sources: Sequence[Any], states: Sequence[Any]) -> list[Rest]:
    """For loaders to which Lightning has given these states."""
    left, rests = list(states), []
    for source in sources:
        values = left.pop(0) if left and loaders.is_stateful(source) else None
        if values is None or holder_of(source) is not source:
            rests.append(rest_of(source, "started"))
        else:
            state = LoaderState.holding(values, source, 0)
            rests.append({"state": state._asdict(), "pass": "started"})
    return rests


def give(rest: Rest, source: Any) -> None:
    """Leave the loader ready for its next pass.

    A loader goes on from a state that it has loaded, where one that never stopped might have
    started again. Only trying it shows which.
    """
    holder = holder_of(source)
    if rest is None or not (state := LoaderState(**rest["state"])).fits(holder):
        return
    if getattr(holder, "persistent_workers", False):
        state = state._replace(values=as_unfinished(state.values))
    is_cut, has_workers = rest["pass"] == "cut", getattr(holder, "num_workers", 0)
    if rest["pass"] != "started" and not (is_cut and has_workers):
        if not (batches := _first_batches(holder, 1 + is_cut, state)):
            return  # it has now come to its end, as it had then
        # A stream that has come to its end holds nothing back.
        is_open = not has_workers and (is_cut or loaders.length_of(source) is not None)
        if is_open and not (_is_exact(holder, state) or _forgets_its_reads(holder, state)):
            raise _refusal(
                "its state does not bring it back to the same batches, as with a shuffle buffer "
                "that it does not save, or a count that it raises after the yield. Make it exact"
            )
        if is_cut and _starts_again(holder, state, batches):
            _first_batches(holder, 1, state)
            return
    with loaders.keeping_random_state():
        state.give_to(holder)
        if is_cut and loaders.is_data_loader(holder):
            iter(holder)  # the pass that was cut, so that the next one is new


def check_needless(rest: Rest, source: Any, ranks: int) -> None:
    """Another rank's state cannot be used. Raise if the loader then lacks its place in the data."""
    if not rest or rest["pass"] == "started" or has_library_order(source):
        return
    with loaders.keeping_random_state():
        own = rest_of(source, "started")
    if own is None:
        return
    holder, state = holder_of(source), LoaderState(**own["state"])
    if state.kind.split()[0] != rest["state"]["kind"].split()[0]:
        return  # the program has passed another loader
    rest = {**rest, "state": {**rest["state"], "kind": state.kind}}  # a share has another length
    batches = _first_batches(holder, 2, state)
    if len(batches) > 1 and not _forgets_its_reads(holder, state):
        give(rest, source)
        if not _begins_with(_first_batches(holder, 1), *batches):
            raise _refusal(
                "the checkpoint holds no state for this rank, so it would repeat the earlier "
                f"epochs' batches. Resume on {ranks} ranks, from a checkpoint that all have saved"
            )
    give(own, source)


def _starts_again(source: Any, state: LoaderState, batches: list[list[int]]) -> bool:
    """Whether a pass that follows an unfinished one does not give that one's next batch."""
    if len(batches) == 1:  # too near the end to tell, so the next pass is tried
        _first_batches(source, 1)
        state = LoaderState.whole(source, 0) or state
        batches = _first_batches(source, 2, state)
    return not (batches[1:] and _begins_with(_after(source, 1, state), batches[1], batches[0]))


def _forgets_its_reads(source: Any, state: LoaderState) -> bool:
    """Whether a new pass is the same, however far the last was read."""
    return _after(source, 1, state)[:1] == _after(source, 2, state)[:1]


def _is_exact(source: Any, state: LoaderState) -> bool:
    """Whether a state that is taken after one more batch leads to the batch that follows."""
    with _reading(source, state) as batches:
        first, later = next(batches, []), LoaderState.whole(source, 0)
        if later is None or (second := next(batches, None)) is None:
            return True
    return _begins_with(_first_batches(source, 1, later), second, first)


def _after(source: Any, count: int, state: LoaderState) -> list[list[int]]:
    """The first batch of a pass that follows one of ``count`` reads."""
    _first_batches(source, count, state)
    return _first_batches(source, 1)


def _first_batches(source: Any, count: int, state: LoaderState | None = None) -> list[list[int]]:
    with _reading(source, state) as batches:
        return list(islice(batches, count))


@contextmanager
def _reading(source: Any, state: LoaderState | None) -> Iterator[Iterator[list[int]]]:
    """A new pass's fingerprints. Each read gets the same random numbers, so noise hides no row."""
    found = RandomState()

    def read(iterator: Iterator[Any]) -> list[int]:
        found.restore()
        return fingerprint(Batch(next(iterator)).contents)

    with loaders.keeping_random_state():
        if state is not None:
            state.give_to(source)
        yield map(read, repeat(iter(source)))
    forget_loaded_state(source)


def _begins_with(batches: list[list[int]], wanted: list[int], other: list[int]) -> bool:
    return bool(batches) and have_same_rows(batches[0], wanted, other)


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"The training loader goes on from one epoch to the next, but {reason}. Or position it "
        "yourself, and pass it inside an iterable that has no load_state_dict()."
    )
