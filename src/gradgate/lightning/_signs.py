"""The signs that a program has itself put its loaders in the middle of an epoch.

A first batch that differs from the saved pass's is none, since noise or a new shuffle does that.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from gradgate.lightning._sources import has_library_order, holder_of
from gradgate.torch._gate import loaders
from gradgate.torch._gate.attributes import checksum, fields

SCHEMA = dict.fromkeys(["counts", "states", "data_module"], str)


class Signs(NamedTuple):
    """Checksums, to compare between two runs of one pass."""

    counts: str = ""
    """Of the integers and the lengths in the loaders' parts, before the start."""
    states: str = ""
    """Of those parts' states, after the first read."""
    data_module: str = ""
    """Of its state then."""

    @classmethod
    def before_start(cls, sources: Sequence[Any]) -> Signs:
        values = [value for part in _parts(sources) for value in fields(part).values()]
        counts = [len(x) if type(x) in (list, range) else x for x in values]
        return cls(checksum(repr([x for x in counts if type(x) is int]))) if values else cls()

    def after_first_read(self, sources: Sequence[Any], data_module: Any) -> Signs:
        parts = _parts(sources)
        return Signs(self.counts, _states(parts), _states([data_module] if parts else []))

    def show_a_move_from(self, saved: Signs) -> bool:
        """A data module's state may only count for a log, so it must have reached a loader too."""
        has_reached = self.data_module != saved.data_module and self.counts != saved.counts
        return self.states != saved.states or has_reached


def _parts(sources: Sequence[Any]) -> list[Any]:
    """None if the callback can position all the loaders."""
    if all(holder_of(x) is not None or has_library_order(x) for x in sources):
        return []
    parts = [part for source in sources for part in loaders.parts_of(source)]
    parts += [getattr(source, "dataset", None) for source in sources]
    return [part for part in parts if not isinstance(part, DataLoader)]


def _states(parts: Sequence[Any]) -> str:
    found = []
    for part in filter(loaders.is_stateful, parts):
        with suppress(Exception):  # a state that cannot be had positions nothing
            found.append(checksum(part.state_dict()))
    return " ".join(found)
