"""Looking through a loader's attributes at a bounded cost, to see later which have changed."""

from __future__ import annotations

import inspect
import io
import mmap
import socket
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from gradgate.torch._gate.loaders import has_known_order
from gradgate.torch._gate.streams import attributes, is_queue, reference
from gradgate.torch._passes.containers import ATOMS, slots_of

_MAX_DEPTH, _MAX_ITEMS, _MAX_VISITS, _SAMPLES = 4, 12, 2000, 64
_MAX_OUTLINED, _MAX_CHARACTERS = 300, 2**16
_CLOSED = (ModuleType, type, torch.Tensor, torch.nn.Module)
UNREADABLE = (ReferenceError, RuntimeError)  # a dead proxy; a dict that a thread fills

Path = tuple[Any, ...]


def walk(roots: Mapping[Any, Any], skipped: Sequence[Any] = ()) -> Iterator[tuple[Path, Any]]:
    """These and their members, nearest first. It does not look into a stream.

    The depth counts anew at each iterable dataset, since pipelines wrap one in another.
    """
    waiting = deque((path, item, len(path)) for path, item in roots.items())
    seen = set(map(id, skipped))
    for _ in range(_MAX_VISITS):
        if not waiting:
            break
        path, item, depth = waiting.popleft()
        with suppress(*UNREADABLE):
            depth = min(depth, 2) if IterableDataset in type(item).__mro__ else depth
            if not callable(place_in(item)) and depth <= _MAX_DEPTH and id(item) not in seen:
                seen.add(id(item))
                waiting += [((*path, name), x, depth + 1) for name, x in members(item).items()]
            yield path, item


def place_in(item: Any) -> Any:
    if isinstance(item, int | str | np.integer):
        return item
    if type(item) in (list, dict, set, deque):
        return len(item)
    if type(item) is np.ndarray and item.dtype.kind in "iu" and item.size <= _MAX_ITEMS:
        return item.tolist()
    if type(item) is torch.Tensor and item.is_cpu and item.dtype is torch.int64:
        return item.tolist() if item.numel() <= _MAX_ITEMS and not item.is_sparse else None
    if isinstance(item, io.IOBase | mmap.mmap):
        try:
            return None if isinstance(item, io.IOBase) and item.writable() else item.tell()
        except OSError:  # a pipe has no position, nor has a text file in mid-iteration
            return reference(item)
        except ValueError:  # it is closed
            return None
    return reference(item) if is_queue(item) or isinstance(item, Iterator | socket.socket) else None


def glimpse_of(item: Any) -> Any:
    """Enough to see that the program has replaced or shuffled it."""
    if type(item) in (int, float, str):
        return item
    if type(item) in (list, deque):
        return len(item), *map(id, islice(item, _MAX_ITEMS))
    if type(item) is np.ndarray or (type(item) is torch.Tensor and item.is_cpu):
        return checksum(item)
    return None if isinstance(item, Iterator) else (id(item),)


def starts_again(item: Any) -> bool:
    """Workers read ahead by themselves, and PyTorch's own samplers start again."""
    return isinstance(item, DataLoader) and bool(item.num_workers or has_known_order(item))


def members(item: Any) -> dict[Any, Any]:
    if type(item) in (list, tuple, dict):
        pairs = item.items() if isinstance(item, dict) else enumerate(item)
        return dict(pairs) if len(item) <= _MAX_ITEMS or _holds_stages(item) else {}
    if isinstance(item, MethodType):
        return {"self": item.__self__}
    if isinstance(item, FunctionType):
        with suppress(ValueError):  # a cell that is empty
            found = inspect.getclosurevars(item)
            return {**found.globals, **found.nonlocals}
    if starts_again(item) or isinstance(item, _CLOSED):
        return {}
    return {**fields(item), "__iter__": getattr(type(item), "__iter__", None)}


def _holds_stages(container: Any) -> bool:
    """Those of a pipeline are of several types, where rows are of one."""
    return len(container) <= _SAMPLES and len(set(map(type, container))) > 1


def fields(item: Any) -> dict[str, Any]:
    return attributes(item) | {name: getattr(item, name, None) for name in slots_of(type(item))}


def checksum(item: Any, of_object: Callable[[Any], Any] = lambda each: type(each).__name__) -> str:
    """Of samples, if it is large. ``of_object`` gives what stands for an object."""
    visits = iter(range(_MAX_OUTLINED))

    def outline(item: Any, depth: int) -> Any:
        if type(item) in (str, bytes):
            return item[:: len(item) // _MAX_CHARACTERS + 1]
        if type(item) in ATOMS or type(item) is range:
            return hex(item) if type(item) is int else item  # repr() refuses a very long one
        if next(visits, None) is None or depth > 2 * _MAX_DEPTH:
            return None
        with suppress(*UNREADABLE, ValueError):  # a tensor with no flat view; an empty cell
            if type(item) is torch.Tensor and item.is_cpu:
                return item.shape, item.view(-1)[:: item.numel() // _SAMPLES + 1].tolist()
            if type(item) is np.ndarray or isinstance(item, np.generic):
                samples = item.flat[:: item.size // _SAMPLES + 1].tolist()
                return item.shape, outline(samples, depth + 1)
            if isinstance(item, set | frozenset):  # whose order differs between processes
                shown = item if len(item) <= _MAX_VISITS else ()
                return len(item), sorted(repr(each) for each in shown if type(each) in ATOMS)
            if isinstance(item, list | tuple | deque | dict):
                items = islice(dict.items(item) if isinstance(item, dict) else item, _SAMPLES)
                return len(item), [outline(each, depth + 1) for each in items]
            return outline(of_object(item), depth + 1)
        return None

    return f"{zlib.crc32(repr(outline(item, 0)).encode()):x}"


def description(item: Any) -> Any:
    """What an object or a function is made of, which is the same in another process."""
    if isinstance(item, FunctionType):
        return item.__code__.co_code, item.__code__.co_consts, item.__defaults__, item.__closure__
    if isinstance(item, partial):
        return item.func, item.args, item.keywords
    if isinstance(item, ModuleType | type | MethodType):
        return getattr(item, "__name__", None)
    return type(item).__name__, fields(item)
