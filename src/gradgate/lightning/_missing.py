"""Refusing a resumed run whose data would use a setting that it lacks.

The values are not given back: a hook that finds its level already set would leave out whatever
else it does for that level. The decision waits for the first batch, by when the run's hooks have
had their turn, and a first read has shown which attributes the data uses.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from gradgate._core.errors import warn
from gradgate.lightning._parts import Changes, Part
from gradgate.lightning._uses import Access, Use, hides_uses

Parts = Mapping[str, Part]


class Missing:
    def __init__(self) -> None:
        self.changes: Changes = {}
        """Those of the checkpoint that this run may lack, until its first batch."""
        self.following = ExitStack()
        self._set_by_hooks: set[str] = set()
        self._uses: dict[str, Use] = {}

    @contextmanager
    def running_hooks(self, parts: Parts) -> Iterator[None]:
        self.keep(parts, parts)
        self.follow(parts)
        with self.following:
            yield
        self._set_by_hooks |= {path for path, use in self._uses.items() if Access.ASSIGNED in use}

    def keep(self, parts: Parts, earlier: Parts) -> None:
        """Forget what the program has restored, and the changes of objects that it has dropped."""
        kept = dict(self._unchanged(parts).items() & self._unchanged(earlier).items())
        self.changes = {path: first for path, first in self.changes.items() if path in kept}

    def follow(self, parts: Parts) -> None:
        """Until ``following`` is closed."""
        self.following.close()
        unchanged = self._unchanged(parts).items()
        self._uses = {path: Use(part.item(), name) for path, (part, name) in unchanged}
        for use in self._uses.values():
            self.following.enter_context(use.follow())

    def lost(self, parts: Parts, sources: Sequence[Any]) -> str | None:
        """A clause on a setting that the data uses, or may use unseen, with the remedy."""
        is_hidden = any(map(hides_uses, sources))
        for path, use in self._doubts(parts).items():
            is_needless = Access.ANY_OF_ITS_OWNER in use and not (Access.READ in use or is_hidden)
            if not (is_needless or path in self._set_by_hooks):
                return _clause(path)
        return None

    def settle(self, parts: Parts, sources: Sequence[Any]) -> None:
        self.following.close()
        if lost := self.lost(parts, sources):
            raise ValueError(f"This run would train on other data than before: {lost}.")
        if path := next(iter(self._doubts(parts)), None):  # it may cycle, or serve only other rows
            warn(f"This run may train on other data than before: {_clause(path)}.")
        self.changes, self._uses = {}, {}

    def _doubts(self, parts: Parts) -> dict[str, Use]:
        """What a read assigns is no setting, though a hook that shows samples changes it."""
        uses, unchanged = self._uses.items(), self._unchanged(parts)
        return {path: use for path, use in uses if path in unchanged and Access.ASSIGNED not in use}

    def _unchanged(self, parts: Parts) -> dict[str, tuple[Part, str]]:
        """Each attribute that has its first value, with its part and its name."""
        found = {}
        for path, first in self.changes.items():
            owner, _, name = path.rpartition(".")
            part = parts.get(owner)
            if part and part.item() is not None and part.checksum_of(name) == first:
                found[path] = part, name
        return found


def _clause(path: str) -> str:
    return (
        f"{path} has its first value again, which a hook of the saved run had changed. Give it the "
        "later value in on_train_start, or keep it in the state_dict of a data module or a callback"
    )
