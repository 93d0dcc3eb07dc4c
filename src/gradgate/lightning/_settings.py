"""What hooks set on the data between two passes, such as a curriculum's level.

A resumed run makes its data anew, and Lightning does not run the hooks of earlier epochs again, nor
``on_train_epoch_start`` in mid-epoch. Reads change attributes too, as a cache does, so only the
time between the passes is watched.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from gradgate._core import schema
from gradgate._core.errors import warn
from gradgate.lightning._parts import assign, parts_of, settings_of, stored
from gradgate.lightning._private import TrainerInternals
from gradgate.torch._gate.attributes import checksum, description

SCHEMA = schema.Values({"first": str, "last": str})
"""By an attribute's path, its checksums, and whatever ``_parts.stored`` has made of its value."""
Changes = Mapping[str, Mapping[str, Any]]


class _Part:
    """One object's changes since the program made it. A hook may drop it, to make room."""

    def __init__(self, item: Any) -> None:
        can_be_weak = type(item).__weakrefoffset__
        self.item: Callable[[], Any] = weakref.ref(item) if can_be_weak else lambda: item
        self._first = {name: (id(x), checksum(x, description)) for name, x in self._values.items()}
        self._before: dict[str, str] = {}
        self.changes: dict[str, Mapping[str, Any]] = {}
        self.given: dict[str, str] = {}
        """The checksums of the values that a checkpoint has given it."""
        self.watch()

    def watch(self) -> None:
        self._before = {name: checksum(value, id) for name, value in self._values.items()}

    def changes_by_now(self) -> dict[str, Mapping[str, Any]]:
        changes = dict(self.changes)
        for name, value in self._values.items():
            if checksum(value, id) != self._before.get(name):
                identity, first = self._first.get(name, (0, ""))
                sums = {"first": first, "last": checksum(value, description)}
                changes[name] = sums | stored(value, in_place=id(value) == identity)
        return changes

    def checksum_of(self, name: str) -> str:
        values = self._values
        return checksum(values[name], description) if name in values else ""

    @property
    def _values(self) -> dict[str, Any]:
        return settings_of(self.item())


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
        changes = dict[str, Mapping[str, Any]]()
        for path, part in self._parts.items():
            own = part.changes_by_now() if self._is_watching else part.changes
            changes |= {f"{path}.{name}": change for name, change in own.items()}
        return changes

    def load(self, saved: Changes) -> None:
        self._saved = saved

    def give(self, changes: Changes | None = None) -> bool:
        """All or none, since one value may say that another is up to date. True if it gave any."""
        missing = self._missing(self._saved if changes is None else changes)
        if any("value" not in change for _, _, change in missing.values()):
            return False
        for part, name, change in missing.values():
            assign(part.item(), name, change)
            part.changes[name], part.given[name] = change, change["last"]
        return bool(missing)

    def lost(self) -> str | None:
        """The first that could not be given, and that the program has not set again."""
        for path, (_, _, change) in self._missing(self._saved).items():
            if "value" not in change:
                return (
                    f"a hook had set {path}, which the checkpoint cannot give back. Set it in "
                    "on_train_start too, or save it in a state_dict"
                )
        return None

    def _missing(self, changes: Changes) -> dict[str, tuple[_Part, str, Mapping[str, Any]]]:
        """Those that the program has left as they were at first, or as they were last given."""
        missing = {}
        for path, change in changes.items():
            owner, _, name = path.rpartition(".")
            if (part := self._parts.get(owner)) is not None and part.item() is not None:
                untouched = change["first"], part.given.get(name)
                if change["last"] != part.checksum_of(name) in untouched:
                    missing[path] = part, name, change
        return missing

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
        if self._saved and not is_over:  # or the hooks of the next epoch are still to run
            if lost := self.lost():
                warn(f"The data is not as in the saved run: {lost}.")
            self._saved = {}

    def _find_parts(self) -> None:
        known = {id(part.item()): part for part in self._parts.values()}
        found = parts_of(self._internals.loaders, self._trainer)
        self._parts = {path: known.get(id(item)) or _Part(item) for path, item in found.items()}


def shared(each_rank: Sequence[Changes]) -> Changes:
    """For another rank. A value may be one rank's own share, unless several had the same."""
    first, *others = each_rank
    return {
        path: change
        if others and all(each.get(path, {}).get("last") == change["last"] for each in others)
        else {"first": change["first"], "last": change["last"]}
        for path, change in first.items()
    }
