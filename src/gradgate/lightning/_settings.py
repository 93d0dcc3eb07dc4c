"""What hooks set on the data between two passes, such as a curriculum's level.

A resumed run makes its data anew, and Lightning does not run the hooks of earlier epochs again, nor
``on_train_epoch_start`` in mid-epoch. Reads change attributes too, as a cache does, so only the
time between the passes is watched.
"""

from __future__ import annotations

import copy
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from gradgate._core import schema
from gradgate.lightning._packages import package_of
from gradgate.lightning._private import TrainerInternals
from gradgate.torch._gate import loaders
from gradgate.torch._gate.attributes import Path, checksum, walk
from gradgate.torch._gate.streams import attributes

SCHEMA = schema.Values({"first": str, "last": str})
"""By an attribute's path, its checksums. A plain one has a ``"value"`` too, which may stand for an
``"array"`` of NumPy's, and may have been changed ``"in_place"``."""
Changes = Mapping[str, Mapping[str, Any]]

_LARGE_ARRAY = 2**24
"""In bytes. It is not copied only to find that it is too large to store."""
_CONTAINERS = (list, tuple, dict, MethodType, Namespace, SimpleNamespace)


class _Look(NamedTuple):
    """One object at one moment. It keeps nothing alive, since a hook may replace a whole shard."""

    identity: int = 0
    identities: Mapping[str, int] = {}
    checksums: Mapping[str, str] = {}
    """These two are by the names of its attributes."""

    @classmethod
    def at(cls, part: Any) -> _Look:
        found = attributes(part).copy()
        identities = {name: id(value) for name, value in found.items()}
        return cls(id(part), identities, {name: checksum(value) for name, value in found.items()})


class Settings:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._internals = trainer, TrainerInternals(trainer)
        self._saved: Changes = {}
        """Those of the checkpoint that was loaded."""
        self._changes: Changes = {}
        self._roots: dict[str, Any] = {}
        self._first: dict[str, _Look] = {}
        """The data as the program has made it, by each part's path."""
        self._before: dict[str, _Look] | None = None
        """The data before the hooks that are running now."""

    def follow(self) -> ExitStack:
        """Until the result is closed."""
        return self._internals.around(
            end_validation=self._end_validation,
            end_epoch=self._watch,
            begin_epoch=self._watch,
            build_loaders=self._build_loaders,
            start_loaders=self._stop_watching,
        )

    def changes(self) -> Changes:
        changes = dict(self._changes)
        if self._before is None:
            return changes
        for at, part in self._parts().items():
            first, before = self._first.get(at, _Look()), self._before.get(at, _Look())
            for name, now in _Look.at(part).checksums.items():
                if now != before.checksums.get(name, ""):
                    change = {"first": first.checksums.get(name, ""), "last": now}
                    changes[f"{at}.{name}"] = change | _stored(part, name, first)
        return changes

    def load(self, saved: Changes) -> None:
        self._saved = saved

    def give(self) -> bool:
        """All or none, since one value may say that another is up to date. True if it gave any."""
        missing = self._missing()
        if not missing or any("value" not in self._saved[path] for path in missing):
            return False
        for path, part in missing.items():
            _set(part, path.rpartition(".")[2], self._saved[path])
        self._changes = {**self._changes, **{path: self._saved[path] for path in missing}}
        return True

    def lost(self) -> str | None:
        """The first that could not be given, and that the program has not set again."""
        if paths := [path for path in self._missing() if "value" not in self._saved[path]]:
            return (
                f"a hook had set {paths[0]}, and a checkpoint holds only small, plain values. Set "
                "it in on_train_start too, or save it in a state_dict"
            )
        return None

    def _missing(self) -> dict[str, Any]:
        """The saved ones that are still as at first, each with the part that has it."""
        parts, missing = self._parts() if self._saved else {}, {}
        for path, change in self._saved.items():
            at, _, name = path.rpartition(".")
            found = attributes(parts.get(at))
            now = checksum(found[name]) if name in found else ""
            if at in parts and now == change["first"] != change["last"]:
                missing[path] = parts[at]
        return missing

    def _end_validation(self, run_hooks: Callable[[], Any]) -> Any:
        is_last = not self._trainer.sanity_checking and self._internals.epoch_is_over
        return self._watch(run_hooks) if is_last else run_hooks()

    def _watch(self, run_hooks: Callable[[], Any]) -> Any:
        if self._before is None:
            self._before = {at: _Look.at(part) for at, part in self._parts().items()}
            self._note_new_roots(self._before)
        return run_hooks()

    def _build_loaders(self, build: Callable[[], None]) -> None:
        build()
        if self._before is not None:
            self._note_new_roots(self._before)

    def _stop_watching(self, start: Callable[[], None]) -> None:
        self._changes, self._before = self.changes(), None
        start()

    def _note_new_roots(self, before: dict[str, _Look]) -> None:
        """Whatever the Trainer has made anew has no changes yet."""
        old, self._roots = self._roots, _roots_of(self._internals.loaders)
        if new := tuple(name for name, root in self._roots.items() if root is not old.get(name)):
            looks = {at: _Look.at(x) for at, x in self._parts().items() if at.startswith(new)}
            self._changes = {at: x for at, x in self._changes.items() if not at.startswith(new)}
            self._first.update(looks)
            before.update(looks)

    def _parts(self) -> dict[str, Any]:
        """Not the objects of Python or Lightning, such as loggers, nor what only they lead to."""
        trainer, parts = self._trainer, dict[Path, Any]()
        hosts = trainer, trainer.lightning_module
        foreign = sys.stdlib_module_names | {package_of(trainer).__name__.partition(".")[0]}
        roots = {(name,): root for name, root in _roots_of(self._internals.loaders).items()}
        for path, item in walk(roots, hosts):
            is_foreign = type(item).__module__.partition(".")[0] in foreign
            is_foreign |= any(item is host for host in hosts)
            is_data = isinstance(item, _CONTAINERS) or not is_foreign
            if is_data and (len(path) == 1 or path[:-1] in parts):
                parts[path] = item
        return {".".join(map(str, path)): part for path, part in parts.items()}


def _roots_of(sources: Sequence[Any]) -> dict[str, Any]:
    roots = {}
    for index, source in enumerate(sources):
        if isinstance(source, DataLoader):
            for name in ("dataset", "sampler", "batch_sampler", "collate_fn"):
                roots[f"loaders[{index}].{name}"] = getattr(source, name)
        elif not loaders.is_inert(source):
            roots[f"loaders[{index}]"] = source
    return roots


def _stored(part: Any, name: str, first: _Look) -> dict[str, Any]:
    """Nothing for a part that a hook has put in, whose values are not for the one before it."""
    value = attributes(part)[name]
    in_place = id(value) == first.identities.get(name)
    with suppress(TypeError, ValueError):
        if is_array := isinstance(value, np.ndarray | np.generic) and value.nbytes < _LARGE_ARRAY:
            value = torch.from_numpy(np.array(value))
        if id(part) == first.identity:
            return {"value": loaders.plain_copy(value), "array": is_array, "in_place": in_place}
    return {}


def _set(part: Any, name: str, change: Mapping[str, Any]) -> None:
    """A value that was changed in place may be shared, with the program or with workers."""
    found, value = attributes(part), copy.deepcopy(change["value"])
    value = value.numpy()[()] if change["array"] else value
    old = found.get(name) if change["in_place"] else None
    if isinstance(old, dict) and isinstance(value, dict):
        old.clear()
        old.update(value)
    elif isinstance(old, list) and isinstance(value, list):
        old[:] = value
    elif isinstance(old, np.ndarray | torch.Tensor) and old.shape == np.shape(value):
        old[...] = value
    else:
        found[name] = value
