"""Seeing that a resumed run lacks what hooks had set on the data, such as a curriculum's level.

It makes its data anew, and Lightning does not run the hooks of earlier epochs again, nor
``on_train_epoch_start`` in mid-epoch. The values are not given back: a hook that finds its level
already set would leave out whatever else it does for that level. Reads change attributes too, as
a cache does, so only the time between two passes is watched.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from gradgate._core.errors import warn
from gradgate.lightning._parts import data_parts, settings_of
from gradgate.lightning._private import TrainerInternals
from gradgate.torch._gate.attributes import checksum, description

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
        self._saved: Changes = {}
        """Those of the checkpoint that was loaded, until its first pass has started."""

    def follow(self) -> ExitStack:
        """Until the result is closed."""
        return self._internals.around(
            end_validation=self._end_validation,
            end_epoch=self._watch,
            begin_epoch=self._watch,
            build_loaders=self._build_loaders,
            start_loaders=self._start_loaders,
        )

    def changes(self) -> Changes:
        changes = {}
        for path, part in self._parts.items():
            own = part.changes_by_now() if self._is_watching else part.changes
            changes.update({f"{path}.{name}": first for name, first in own.items()})
        return changes

    def load(self, saved: Changes) -> None:
        self._saved = saved

    def lost(self) -> str | None:
        """A clause on a saved change that the program has not made again, with the remedy."""
        for path, first in self._saved.items():
            owner, _, name = path.rpartition(".")
            part = self._parts.get(owner)
            if part and part.item() is not None and part.checksum_of(name) == first:
                return (
                    f"{path} has its first value again, which a hook of the saved run had changed. "
                    "Set it in on_train_start too, or save it in a state_dict"
                )
        return None

    def _end_validation(self, run_hooks: Callable[[], Any]) -> Any:
        is_last = not self._trainer.sanity_checking and self._internals.epoch_is_over
        return self._watch(run_hooks) if is_last else run_hooks()

    def _watch(self, run_hooks: Callable[[], Any]) -> Any:
        if not self._is_watching:
            for part in self._parts.values():
                part.watch()
            self._is_watching = True
            self._find_parts()
        return run_hooks()

    def _build_loaders(self, build: Callable[[], None]) -> None:
        old = self._internals.combined_loader
        build()
        if self._is_watching and self._internals.combined_loader is not old:
            self._find_parts()

    def _start_loaders(self, start: Callable[[], None]) -> None:
        for part in self._parts.values() if self._is_watching else ():
            part.changes = part.changes_by_now()
        self._is_watching, is_over = False, self._internals.epoch_is_over
        start()
        if not is_over:  # or the hooks of the next epoch are still to run
            if lost := self.lost():
                warn(f"This run may train on other data than one that never stopped: {lost}.")
            self._saved = {}

    def _find_parts(self) -> None:
        known = {id(part.item()): part for part in self._parts.values()}
        found = data_parts(self._internals.loaders, self._trainer)
        self._parts = {path: known.get(id(item)) or _Part(item) for path, item in found.items()}
