"""Telling whether a new iterator is only another wrapper around the stream of an earlier one."""

from __future__ import annotations

import gc
import io
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import BuiltinMethodType, CellType, FrameType, FunctionType, GeneratorType, MethodType
from typing import Any

from gradgate.torch._gate.loaders import is_one_shot, source_of

_MAX_DEPTH = _MAX_ITEMS = 12
_COUNTERS = (itertools.count, itertools.repeat, type(iter(range(0))))


class Streams:
    """The innermost iterators that a loader reads from. It keeps no generator alive."""

    def __init__(self, loader: Any) -> None:
        # A wrapper may bring a counter of its own, but a counter may also be the stream itself.
        self._found = [
            list(map(reference, _innermost(loader, ignored))) for ignored in (_COUNTERS, ())
        ]

    def __bool__(self) -> bool:
        return any(self._ids())

    def are_those_of(self, loader: Any) -> bool:
        pairs = zip(self._ids(), Streams(loader)._ids(), strict=True)
        return any(ours and ours == theirs for ours, theirs in pairs)

    def _ids(self) -> Iterator[set[int]]:
        """A set is empty once any of its streams is gone."""
        for references in self._found:
            ids = {id(each()) for each in references}
            yield set() if id(None) in ids else ids


def reference(item: Any) -> Callable[[], Any]:
    """A weak one, but for the iterators of C, which have none."""
    with suppress(TypeError):
        return weakref.ref(item)
    kept = item if isinstance(item, Iterator) else None
    return lambda: kept


def iterables_behind(iterator: Any) -> list[Any]:
    """The objects of other classes that an iterator holds, and that may be its loaders."""
    found, level, seen = [], [iterator], {id(iterator)}
    for _ in range(_MAX_DEPTH):
        held = {id(each): each for item in level for each in _held_by(item)}
        level = [each for key, each in held.items() if key not in seen]
        seen.update(held)
        found += [x for x in level if isinstance(x, Iterable) and attributes(x)]
    sources = (source_of(each) if _is_bar(each) else each for each in found)
    return [each for each in sources if not (isinstance(each, Iterator) and is_one_shot(each))]


def _innermost(loader: Any, ignored: tuple[type, ...]) -> list[Any]:
    seen: dict[int, list[Any]] = {}

    def inside(item: Any, depth: int) -> list[Any]:
        if isinstance(item, MethodType | BuiltinMethodType) and is_queue(item.__self__):
            return [item.__self__]  # as in iter(queue.get, None)
        if id(item := source_of(item) if _is_bar(item) else item) not in seen:
            seen[id(item)] = []
            held = _held_by(item) if depth < _MAX_DEPTH else []
            found = [stream for each in held for stream in inside(each, depth + 1)]
            seen[id(item)] = found or [item] * (is_stream(item) and not isinstance(item, ignored))
        return seen[id(item)]

    return inside(source_of(loader), 0)


def is_queue(item: Any) -> bool:
    return hasattr(type(item), "get_nowait")


def _is_bar(item: Any) -> bool:
    return "iterable" in attributes(item)


def is_stream(item: Any) -> bool:
    if isinstance(item, io.IOBase):
        return not item.closed and item.readable() and not item.writable()
    return isinstance(item, Iterator)


def _held_by(item: Any) -> list[Any]:
    """Weak proxies are left out, since even ``isinstance`` fails on one that is dead."""
    return [each for each in _referents(item) if type(each) not in weakref.ProxyTypes]


def _referents(item: Any) -> list[Any]:
    if type(item) in (tuple, list, dict):
        return gc.get_referents(item) if len(item) <= _MAX_ITEMS else []
    if isinstance(item, FunctionType):  # the names that it uses may be globals
        return [*(item.__closure__ or ()), *map(item.__globals__.get, item.__code__.co_names)]
    if isinstance(item, GeneratorType) and (frame := item.gi_frame) is not None:
        held = [each for each in gc.get_referents(item) if type(each) is not FunctionType]
        # Reading f_locals would keep the present values alive for as long as the generator.
        values = [*held, *_held_by(frame)]
        values += [x for each in values if type(each) is CellType for x in gc.get_referents(each)]
        tables = [frame.f_globals, *map(attributes, values)]
        named = [table.get(name) for table in tables for name in frame.f_code.co_names]
        return held + [each for each in named if type(each) is not FunctionType]
    if isinstance(item, FrameType):  # before Python 3.11, a generator's values are in its frame
        return [each for each in gc.get_referents(item) if each is not item.f_globals]
    is_wrapper = isinstance(item, Iterator | CellType) and not isinstance(item, io.IOBase)
    return [*gc.get_referents(item), *attributes(item).values()] if is_wrapper else []


def attributes(item: Any) -> dict[str, Any]:
    """It runs none of the object's own code."""
    with suppress(AttributeError):
        if type(found := object.__getattribute__(item, "__dict__")) is dict:
            return found
    return {}
