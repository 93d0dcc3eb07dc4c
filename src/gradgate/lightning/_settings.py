"""Noting what hooks set on the data, such as a curriculum's level, since a resume may lack it.

A resumed run makes its data anew, and Lightning does not run the hooks of earlier epochs again, nor
``on_train_epoch_start`` in mid-epoch. Reads change attributes too, as a cache does, so only what
changes between two passes is taken for a setting with no further sign.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gradgate.lightning._changes import Changes, Part
from gradgate.lightning._missing import Missing
from gradgate.lightning._parts import data_parts
from gradgate.lightning._private import TrainerInternals
from gradgate.torch._hosts.base import replaced


class Settings:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._internals = trainer, TrainerInternals(trainer)
        self._parts: dict[str, Part] = {}
        self._is_watching = False
        self._missing = Missing()
        self._before_validation: Changes | None = None
        """All changes by then, while one runs. Its hooks may change the data for that long."""

    def follow(self) -> ExitStack:
        """Until the result is closed."""
        stack = self._internals.around(
            validate=self._validate,
            end_validation=self._end_validation,
            end_epoch=self._watch,
            begin_epoch=self._watch,
            build_loaders=self._build_loaders,
            start_loaders=self._start_loaders,
            begin_batch=self._begin_batch,
        )
        stack.enter_context(self._missing.following)
        return stack

    def changes(self) -> Changes:
        """Those between passes."""
        changes = self._missing.to_save(unexplained=False)
        for path, part in self._parts.items():
            own = part.changes_by_now() if self._is_watching else part.changes
            changes.update({f"{path}.{name}": early for name, early in own.items()})
        return changes

    def all_changes(self) -> Changes:
        """Also those of a batch's hooks. It looks at every attribute."""
        if self._before_validation is not None:
            return self._before_validation
        changes = self._missing.to_save(unexplained=True)
        for path, part in self._parts.items():
            changes.update({f"{path}.{name}": early for name, early in part.all_changes().items()})
        return changes

    def load(self, changes: Changes, all_changes: Changes) -> None:
        self._missing.changes = {**all_changes, **changes}
        self._missing.unexplained = all_changes.keys() - changes.keys()

    def lost(self) -> str | None:
        return self._missing.lost(self._parts, self._internals.loaders)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around whatever reads the data, to tell its bookkeeping from what a hook has it set."""
        before = [(part, part.assignables()) for part in self._parts.values() if part.assignable]
        try:
            yield
        finally:
            for part, values in before:
                part.note_read(values)

    def _validate(self, validate: Callable[[], Any]) -> Any:
        with replaced(self, "_before_validation", self.all_changes()), self.reading():
            return validate()

    def _end_validation(self, run_hooks: Callable[[], Any]) -> Any:
        is_last = not self._trainer.sanity_checking and self._internals.epoch_is_over
        return self._watch(run_hooks) if is_last else run_hooks()

    def _watch(self, run_hooks: Callable[[], Any]) -> Any:
        if not self._is_watching:
            for part in self._parts.values():
                part.watch()
            self._is_watching = True
            self._find_parts()
        with self._missing.running_hooks(self._parts):
            return run_hooks()

    def _build_loaders(self, build: Callable[[], None]) -> None:
        old, parts = self._internals.combined_loader, self._parts
        build()
        if self._is_watching and self._internals.combined_loader is not old:
            self._find_parts()
            self._missing.keep(self._parts, parts)

    def _start_loaders(self, start: Callable[[], None]) -> None:
        for part in self._parts.values() if self._is_watching else ():
            part.changes = part.changes_by_now()
        self._is_watching = False
        self._missing.follow(self._parts)
        with self.reading():
            start()

    def _begin_batch(self, begin: Callable[[], None]) -> None:
        if self._missing.changes:
            self._missing.settle(self._parts, self._internals.loaders)
        begin()

    def _find_parts(self) -> None:
        known = {id(part.item()): part for part in self._parts.values()}
        found = data_parts(self._internals.loaders, self._trainer)
        self._parts = {path: known.get(id(item)) or Part(item) for path, item in found.items()}
