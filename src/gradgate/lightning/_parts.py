"""The objects that make up a Trainer's data: its datasets, samplers, transforms and so on."""

from __future__ import annotations

import dis
import inspect
import sys
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from multiprocessing.sharedctypes import Synchronized
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from gradgate.lightning._packages import package_of
from gradgate.torch._gate import loaders
from gradgate.torch._gate.attributes import UNREADABLE, checksum, description, fields
from gradgate.torch._passes.reachable import has_generator_state

_MAX_PARTS, _MAX_ITEMS = 2000, 64
_ARRAYS = (np.ndarray, np.generic, torch.Tensor)
_FILLED = (list, dict, set, deque, np.ndarray, torch.Tensor)
_OF_A_LOADER = ("dataset", "sampler", "batch_sampler", "collate_fn")
_RECORDS = (Namespace, SimpleNamespace, Synchronized)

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

    def all_changes(self) -> Changes:
        """Without what may be its own bookkeeping: containers, and whatever its methods assign."""
        kind: Any = type(self.item())
        values, changes = settings_of(self.item()), {}
        for name, _ in sorted(self._checksums(id).items() - self._at_first.items()):
            is_own = isinstance(values[name], _FILLED) or name in _assigned_in(kind)
            if not is_own and self.checksum_of(name) != (first := self._first.get(name, "")):
                changes[name] = [first]
        return changes


@cache
def _assigned_in(kind: type) -> set[str]:
    """The attributes that the class's methods assign, other than when they make an object."""
    members = (pair for base in kind.__mro__ for pair in vars(base).items())
    methods = [x for name, x in members if inspect.isfunction(x) and not name.endswith("init__")]
    steps = (step for method in methods for step in dis.get_instructions(method))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def data_parts(sources: Sequence[Any], trainer: Any) -> dict[str, Any]:
    """By their paths. Not the model, nor the objects of Python or Lightning, such as loggers."""
    roots = {f"loaders[{i}]": x for i, x in enumerate(sources) if not loaders.is_inert(x)}
    return parts_under(roots, trainer)


def parts_under(roots: dict[str, Any], trainer: Any, skipped: Sequence[Any] = ()) -> dict[str, Any]:
    """A random generator counts as a part, whoever has made it."""
    foreign = sys.stdlib_module_names | {package_of(trainer).__name__.partition(".")[0]}
    seen = set(map(id, (trainer, *trainer.lightning_module.modules(), *skipped)))
    waiting, parts = deque(roots.items()), dict[str, Any]()
    while waiting and len(parts) < _MAX_PARTS:
        path, item = waiting.popleft()
        with suppress(*UNREADABLE):
            item = item.__self__ if inspect.ismethod(item) else item
            if id(item) in seen:
                continue
            seen.add(id(item))
            home = str(type(item).__module__).partition(".")[0]
            is_kept = isinstance(item, _RECORDS) or has_generator_state(item)
            if isinstance(item, list | tuple | dict):
                waiting += ((f"{path}[{key!r}]", each) for key, each in _items(item))
            elif is_kept or not (home in foreign or isinstance(item, _ARRAYS)):
                parts[path] = item
                waiting += ((f"{path}.{name}", each) for name, each in settings_of(item).items())
    return parts


def settings_of(part: Any) -> dict[str, Any]:
    """Without what looking alone fills: caches, and a data module's ``_hparams``."""
    if isinstance(part, Synchronized):
        return {"value": part.value}
    found = fields(part).items()
    if isinstance(part, DataLoader):
        return {name: value for name, value in found if name in _OF_A_LOADER}
    return {name: value for name, value in found if name != "_hparams" and "cache" not in name}


def _items(container: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> list[tuple[Any, Any]]:
    """A long one holds rows, unless it holds datasets."""
    pairs = dict.items(container) if isinstance(container, dict) else enumerate(container)
    items = list(islice(pairs, _MAX_PARTS if len(container) <= _MAX_PARTS else 0))
    return [each for each in items if len(items) <= _MAX_ITEMS or isinstance(each[1], Dataset)]
