"""Which attributes of one object of the data have changed since it was first seen."""

from __future__ import annotations

import dis
import inspect
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from gradgate.lightning._parts import settings_of
from gradgate.torch._gate.attributes import checksum, description, fields

_FILLED = (list, dict, set, deque, np.ndarray, torch.Tensor)

Changes = Mapping[str, Sequence[str]]
"""By the path of each changed attribute, the checksums of values that it has left behind.

They are its first one, and any second: that is where a hook that counts a level up would lead.
"""


class Part:
    """One object of the data. It is not kept alive, since a hook may drop a shard to make room."""

    def __init__(self, item: Any) -> None:
        can_be_weak = type(item).__weakrefoffset__
        self.item: Callable[[], Any] = weakref.ref(item) if can_be_weak else lambda: item
        self._first = self._checksums(description)
        self._seconds: dict[str, str] = {}
        self.changes: Changes = {}
        self.watch()
        self._at_first = self._before
        kind: Any = type(item)
        self.assignable = set(_assigned_in(kind))
        """What its methods assign, but have not yet done so during a read."""

    def _checksums(self, of_object: Callable[[Any], Any]) -> dict[str, str]:
        return {name: checksum(x, of_object) for name, x in settings_of(self.item()).items()}

    def checksum_of(self, name: str) -> str:
        """Empty if it has no such attribute."""
        values = settings_of(self.item())
        return checksum(values[name], description) if name in values else ""

    def watch(self) -> None:
        """An object counts by its identity here, since what is inside it is another part."""
        self._before = self._checksums(id)

    def changes_by_now(self) -> Changes:
        """Those in the times that were watched."""
        changes = dict(self.changes)
        for name, _ in self._checksums(id).items() - self._before.items():
            first, now = self._first.get(name, ""), self.checksum_of(name)
            if now == first:
                changes.pop(name, None)
            else:
                second = self._seconds.setdefault(name, now)
                changes[name] = [first] if now == second else [first, second]
        return changes

    def assignables(self) -> dict[str, Any]:
        values = fields(self.item())
        return {name: values.get(name) for name in self.assignable}

    def note_read(self, before: Mapping[str, Any]) -> None:
        self.assignable -= {name for name, x in self.assignables().items() if x is not before[name]}

    def all_changes(self) -> Changes:
        """Without what may be its own bookkeeping: containers, and what it assigns when read."""
        kind: Any = type(self.item())
        values, changes = settings_of(self.item()), {}
        read_sets = _assigned_in(kind) - self.assignable
        for name, _ in sorted(self._checksums(id).items() - self._at_first.items()):
            is_own = isinstance(values[name], _FILLED) or name in read_sets
            if not is_own and self.checksum_of(name) != (first := self._first.get(name, "")):
                changes[name] = [first]
        return changes


def instructions_in(kind: type) -> Iterator[tuple[str, list[dis.Instruction]]]:
    """Each method's name and bytecode, with those of the base classes."""
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if inspect.isfunction(member):
                yield name, list(dis.get_instructions(member))


@cache
def _assigned_in(kind: type) -> set[str]:
    """The attributes that the class's methods assign, other than when they make an object."""
    methods = (steps for name, steps in instructions_in(kind) if not name.endswith("init__"))
    return {step.argval for steps in methods for step in steps if step.opname == "STORE_ATTR"}
