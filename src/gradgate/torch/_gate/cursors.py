"""Telling whether a loader that is no iterator has gone on where it was left, or started again.

Its batches cannot show that, since a new shuffle also gives new ones. But a loader that goes on
must keep its place somewhere: in an iterator that outlives the pass, or in a number that keeps
moving in one direction.
"""

from __future__ import annotations

import inspect
import io
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from gradgate.torch._gate.loaders import has_known_order, source_of
from gradgate.torch._gate.streams import attributes, reference

_MAX_DEPTH, _MAX_ITEMS, _MAX_VISITS = 4, 12, 2000
_CLOSED = (ModuleType, type, torch.Tensor, torch.nn.Module)

Path = tuple[Any, ...]
Places = dict[Path, int | Callable[[], Any]]
"""Each is a number, or a reference to a stream."""


class Cursors:
    """Where a loader may keep its place. Make one just after the first read of a pass."""

    def __init__(self, loader: Any) -> None:
        self._keeper = reference(_keeper_of(loader))
        self._first, self._last = _places(loader), Places()

    def note_leaving(self, loader: Any) -> None:
        """Only the streams that it still has, and the numbers that the pass has moved, are kept."""
        places = _places(loader)
        self._last = {
            path: last
            for path, first in self._first.items()
            if (last := places.get(path)) is not None
            and (_is_same_stream(first, last) or _direction(first, last))
        }

    def __bool__(self) -> bool:
        return bool(self._last) and self._keeper() is not None

    def are_of(self, loader: Any) -> bool:
        return bool(self) and self._keeper() is _keeper_of(loader)

    def have_gone_on(self, loader: Any) -> bool:
        """After a read of the loader's next pass."""
        places = _places(loader)
        for path, last in self._last.items():
            first, now = self._first[path], places.get(path)
            if _is_same_stream(last, now) or _direction(first, last) * _direction(last, now) > 0:
                return True
        return False


def _keeper_of(loader: Any) -> Any:
    """A new ``DataLoader`` may be made for each loop over one stream."""
    source = source_of(loader)
    is_streamed = isinstance(source, DataLoader) and isinstance(source.dataset, IterableDataset)
    return source.dataset if is_streamed and not source.num_workers else source


def _direction(first: Any, second: Any) -> int:
    if not (isinstance(first, int) and isinstance(second, int)):
        return 0
    return (second > first) - (second < first)


def _is_same_stream(first: Any, second: Any) -> bool:
    return callable(first) and callable(second) and first() is second() is not None


def _places(loader: Any) -> Places:
    keeper, places, seen = _keeper_of(loader), Places(), set()
    waiting: deque[tuple[Path, Any]] = deque(
        ((name,), each) for name, each in _members(keeper).items()
    )
    for _ in range(_MAX_VISITS):
        if not waiting:
            break
        path, item = waiting.popleft()
        if (place := _place_in(item)) is not None:
            places[path] = place
        if not callable(place) and len(path) < _MAX_DEPTH and id(item) not in seen:
            seen.add(id(item))
            waiting += (((*path, name), each) for name, each in _members(item).items())
    return places


def _place_in(item: Any) -> int | Callable[[], Any] | None:
    if isinstance(item, int | np.integer):
        return int(item)
    if type(item) in (list, dict, set, deque):
        return len(item)
    if isinstance(item, io.IOBase):
        if item.closed or item.writable():
            return None
        with suppress(OSError):  # a pipe has no position, nor has a text file in mid-iteration
            return item.tell()
    is_queue = hasattr(type(item), "get_nowait")
    return reference(item) if is_queue or isinstance(item, Iterator) else None


def _members(item: Any) -> dict[Any, Any]:
    if type(item) in (list, tuple, dict):
        pairs = item.items() if isinstance(item, dict) else enumerate(item)
        return dict(pairs) if len(item) <= _MAX_ITEMS else {}
    if isinstance(item, MethodType):
        return {"self": item.__self__}
    if isinstance(item, FunctionType):
        with suppress(ValueError):  # a cell that is empty
            found = inspect.getclosurevars(item)
            return {**found.globals, **found.nonlocals}
    # Workers read ahead by themselves, and PyTorch's own samplers start again.
    starts_again = isinstance(item, DataLoader) and (item.num_workers or has_known_order(item))
    if starts_again or isinstance(item, _CLOSED):
        return {}
    return {**attributes(item), "__iter__": getattr(type(item), "__iter__", None)}
