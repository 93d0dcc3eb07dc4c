"""Seeing that a resumed run lacks what hooks had set on the data, such as a curriculum's level.

It makes its data anew, and Lightning does not run the hooks of earlier epochs again, nor
``on_train_epoch_start`` in mid-epoch. The values are not given back: a hook that finds its level
already set would leave out whatever else it does for that level. Reads change attributes too, as
a cache does, so only the time between two passes is watched. The run is refused before it trains
on a batch, by when its hooks and a first read have had their turn.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from gradgate._core.errors import warn
from gradgate.lightning._parts import data_parts, settings_of
from gradgate.lightning._private import TrainerInternals
from gradgate.lightning._sources import is_indexed
from gradgate.torch._gate import loaders
from gradgate.torch._gate.attributes import checksum, description
from gradgate.torch._hosts.base import replaced

Changes = Mapping[str, str]
"""By the path of each attribute that hooks have changed, the checksum of its first value."""


class _Part:
    """One object of the data. It is not kept alive, since a hook may drop a shard to make room."""

    def __init__(self, item: Any) -> None:
        can_be_weak = type(item).__weakrefoffset__
        self.item: Callable[[], Any] = weakref.ref(item) if can_be_weak else lambda: item
        self._first = self._checksums(description)
        self.changes: Changes = {}
        self.watch()

    def _checksums(self, of_object: Callable[[Any], Any]) -> dict[str, str]:
        return {name: checksum(x, of_object) for name, x in settings_of(self.item()).items()}

    def checksum_of(self, name: str) -> str:
        """Empty if it has no such attribute."""
        values = settings_of(self.item())
        return checksum(values[name], description) if name in values else ""

    def watch(self) -> None:
        """An object counts by its identity here, since what is inside it is another part."""
        self._before = self._checksums(id)

    def on_assignment(self, name: str, tell: Callable[[], None]) -> AbstractContextManager[None]:
        """Nothing else shows that a hook has assigned the value that was there."""
        kind = type(self.item())
        assign: Any = kind.__setattr__

        def telling(item: Any, key: str, value: Any) -> None:
            if key == name and item is self.item():
                tell()
            assign(item, key, value)

        return replaced(kind, "__setattr__", telling)

    def changes_by_now(self) -> Changes:
        changes = dict(self.changes)
        for name, _ in self._checksums(id).items() - self._before.items():
            first = changes[name] = self._first.get(name, "")
            if self.checksum_of(name) == first:
                del changes[name]
        return changes


class Settings:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._internals = trainer, TrainerInternals(trainer)
        self._parts: dict[str, _Part] = {}
        self._is_watching = False
        self._missing: Changes = {}
        """The checkpoint's changes that this run may lack, until its first batch."""
        self._assigned: set[str] = set()
        """Those of them to which a hook of this run has given a value."""

    def follow(self) -> ExitStack:
        """Until the result is closed."""
        return self._internals.around(
            end_validation=self._end_validation,
            end_epoch=self._watch,
            begin_epoch=self._watch,
            build_loaders=self._build_loaders,
            start_loaders=self._start_loaders,
            begin_batch=self._begin_batch,
        )

    def changes(self) -> Changes:
        changes = dict(self._missing)
        for path, part in self._parts.items():
            own = part.changes_by_now() if self._is_watching else part.changes
            changes.update({f"{path}.{name}": first for name, first in own.items()})
        return changes

    def load(self, saved: Changes) -> None:
        self._missing = saved

    def lost(self) -> str | None:
        """A clause on a saved change that the program has not made again, with the remedy."""
        path = min(self._unchanged(), key=self._assigned.__contains__, default=None)
        return path and (
            f"{path} has its first value again, which a hook of the saved run had changed. "
            "Give it the later value in on_train_start, or save it in a state_dict"
        )

    def _unchanged(self) -> dict[str, tuple[_Part, str]]:
        """Each missing change whose attribute has its first value, with its part and name."""
        found = {}
        for path, first in self._missing.items():
            owner, _, name = path.rpartition(".")
            part = self._parts.get(owner)
            if part and part.item() is not None and part.checksum_of(name) == first:
                found[path] = part, name
        return found

    def _end_validation(self, run_hooks: Callable[[], Any]) -> Any:
        is_last = not self._trainer.sanity_checking and self._internals.epoch_is_over
        return self._watch(run_hooks) if is_last else run_hooks()

    def _watch(self, run_hooks: Callable[[], Any]) -> Any:
        if not self._is_watching:
            for part in self._parts.values():
                part.watch()
            self._is_watching = True
            self._find_parts()
        unchanged = self._unchanged()
        self._missing = {path: self._missing[path] for path in unchanged}
        with ExitStack() as stack:
            for path, (part, name) in unchanged.items():
                with suppress(TypeError):  # a built-in class cannot be changed
                    stack.enter_context(part.on_assignment(name, partial(self._assigned.add, path)))
            return run_hooks()

    def _build_loaders(self, build: Callable[[], None]) -> None:
        old, unchanged = self._internals.combined_loader, self._unchanged()
        build()
        if self._is_watching and self._internals.combined_loader is not old:
            self._find_parts()
            kept = (path for path, _ in unchanged.items() & self._unchanged().items())
            self._missing = {path: self._missing[path] for path in kept}  # a new object lacks none

    def _start_loaders(self, start: Callable[[], None]) -> None:
        for part in self._parts.values() if self._is_watching else ():
            part.changes = part.changes_by_now()
        self._is_watching = False
        start()

    def _begin_batch(self, begin: Callable[[], None]) -> None:
        if self._missing and self.lost():
            for source in self._internals.loaders:
                _read_as_a_hook_may(source)
            if self._unchanged().keys() - self._assigned:
                raise ValueError(f"This run would train on other data than before: {self.lost()}.")
            if lost := self.lost():  # a setting may cycle
                warn(f"This run may train on other data than one that never stopped: {lost}.")
        self._missing = {}
        begin()

    def _find_parts(self) -> None:
        known = {id(part.item()): part for part in self._parts.values()}
        found = data_parts(self._internals.loaders, self._trainer)
        self._parts = {path: known.get(id(item)) or _Part(item) for path, item in found.items()}


def _read_as_a_hook_may(source: Any) -> None:
    """One that shows samples reads in this process, and so may open a file or fill a cache."""
    if is_indexed(source) and source.num_workers:
        size = source.batch_size or (source.batch_sampler and 1)
        with suppress(Exception), loaders.keeping_random_state():  # it may read only in workers
            list(islice(DataLoader(source.dataset, size, collate_fn=source.collate_fn), 2))
