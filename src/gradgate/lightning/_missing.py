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
from gradgate.lightning._changes import Changes, Part
from gradgate.lightning._uses import Use, Uses, hides_uses

Parts = Mapping[str, Part]


class Missing:
    def __init__(self) -> None:
        self.changes: Changes = {}
        """Those of the checkpoint that this run may lack, until its first batch."""
        self.unexplained: set[str] = set()
        """Those of them that were made during a pass, and so perhaps by its reads."""
        self.following = ExitStack()
        self._set_by_hooks: set[str] = set()
        self._counted: set[str] = set()
        """Those that a hook has read and then set, as ``level += 1`` does."""
        self._uses = Uses({})

    def to_save(self, unexplained: bool) -> dict[str, Sequence[str]]:
        """A checkpoint from before the first batch lacks them too."""
        changes = self.changes.items()
        return {path: x for path, x in changes if (path in self.unexplained) == unexplained}

    @contextmanager
    def running_hooks(self, parts: Parts) -> Iterator[None]:
        self.keep(parts, parts)
        self.follow(parts)
        with self.following:
            yield
        for path, use in self._uses.found().items():
            if Use.ASSIGNED in use:
                (self._counted if Use.READ in use else self._set_by_hooks).add(path)

    def keep(self, parts: Parts, earlier: Parts) -> None:
        """Forget what the program has restored, and the changes of objects that it has dropped."""
        kept = dict(self._unchanged(parts).items() & self._unchanged(earlier).items())
        self.changes = {path: early for path, early in self.changes.items() if path in kept}

    def follow(self, parts: Parts) -> None:
        """Until ``following`` is closed."""
        self.following.close()
        unchanged = self._unchanged(parts).items()
        self._uses = Uses({path: (part.item(), name) for path, (part, name) in unchanged})
        self._uses.follow(self.following)

    def lost(self, parts: Parts, sources: Sequence[Any]) -> str | None:
        """A clause on a setting that the data uses, or may use unseen, with the remedy."""
        is_hidden = any(map(hides_uses, sources))
        for path, use in self._doubts(parts).items():
            is_unseen = (is_hidden or not use) and path not in self.unexplained
            if (Use.READ in use or is_unseen) and path not in self._set_by_hooks:
                return _clause(path)
        return None

    def settle(self, parts: Parts, sources: Sequence[Any]) -> None:
        self.following.close()
        if lost := self.lost(parts, sources):
            raise ValueError(f"This run would train on other data than before: {lost}.")
        if doubts := self._doubts(parts).keys() - self.unexplained:  # it may cycle, or be unused
            warn(f"This run may train on other data than before: {_clause(min(doubts))}.")
        self.changes, self._uses = {}, Uses({})

    def _doubts(self, parts: Parts) -> dict[str, Use]:
        """What a read assigns is no setting, though a hook that shows samples changes it."""
        uses, unchanged = self._uses.found().items(), self._unchanged(parts)
        return {path: use for path, use in uses if path in unchanged and Use.ASSIGNED not in use}

    def _unchanged(self, parts: Parts) -> dict[str, tuple[Part, str]]:
        """Each attribute that has an early value, with its part and its name."""
        found = {}
        for path, early in self.changes.items():
            owner, _, name = path.rpartition(".")
            part = parts.get(owner)
            values = early if path in self._counted else early[:1]
            if part and part.item() is not None and part.checksum_of(name) in values:
                found[path] = part, name
        return found


def _clause(path: str) -> str:
    return (
        f"{path} has an early value again, which the saved run had changed. Give it the later "
        "value in on_train_start, or keep it in the state_dict of a data module or a callback"
    )
