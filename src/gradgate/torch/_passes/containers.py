"""Reading, refilling and copying any container: the one walker over batches and a model's state.

A container's *items* are a shallow copy of what it holds: a list for a sequence, and a dict for a
mapping, an object's fields or a graph of PyTorch Geometric.
"""

from __future__ import annotations

import array
import copy
import ctypes
import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from enum import Enum, auto
from operator import is_
from types import CellType, MappingProxyType, ModuleType, NoneType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

Items: TypeAlias = dict[Any, Any] | list[Any]

ATOMS = frozenset(
    {int, float, complex, bool, str, bytes, NoneType, torch.dtype, torch.device, torch.Size}
)
"""Types that are immutable and hold nothing else."""

_MAX_DEPTH = 10
_MAX_ITEMS_IN_OBJECT = 4096
"""A longer container inside an object is a data set or a vocabulary that the object refers to."""
_ARRAYS = (torch.Tensor, bytearray, memoryview, array.array, ctypes.Array, io.BytesIO)
_DICT_VALUES: Any = type({}.values())
_READ_ONLY = (tuple, MappingProxyType, _DICT_VALUES)
_REFERENCES = (torch.utils.data.Dataset, torch.utils.data.DataLoader, ModuleType, Enum)


class Kind(Enum):
    ATOM = auto()
    ARRAY = auto()
    """A tensor, or anything else whose memory NumPy can read."""
    SEQUENCE = auto()
    MAPPING = auto()
    GRAPH = auto()
    OBJECT = auto()
    OPAQUE = auto()
    """Anything else, such as a function or a data set. It is neither entered nor copied."""


class _Attribute(NamedTuple):
    """A key among a mapping's items that stands for one of its attributes."""

    name: str


_kinds: dict[type, Kind] = {}


def kind_of(item: Any) -> Kind:
    if (kind := _kinds.get(cls := type(item))) is None:
        kind = _kinds[cls] = _classify(cls)
    return kind


def _classify(cls: type) -> Kind:
    members = {name for base in cls.__mro__ for name in vars(base)}
    if cls in ATOMS or issubclass(cls, str | bytes | int | float | np.generic):
        return Kind.ATOM
    if issubclass(cls, _ARRAYS) or members & {"__array_interface__", "to_numpy"}:
        return Kind.ARRAY
    if issubclass(cls, list | tuple | deque | _DICT_VALUES):
        return Kind.SEQUENCE
    if any(base.__module__ == "torch_geometric.data.data" for base in cls.__mro__):
        return Kind.GRAPH
    # Without a ``__copy__``, a copy of a mapping would share the dict inside it.
    if issubclass(cls, dict | MappingProxyType) or (
        issubclass(cls, MutableMapping) and "__copy__" in members
    ):
        return Kind.MAPPING
    if "__call__" in members or issubclass(cls, _REFERENCES):
        return Kind.OPAQUE
    return Kind.OBJECT if "__dict__" in members or slots_of(cls) else Kind.OPAQUE


def items_of(container: Any) -> Items | None:
    """None for anything that is not a container."""
    kind = kind_of(container)
    if kind is Kind.SEQUENCE:
        return list(container)
    if kind is Kind.MAPPING:
        if type(container) is dict:
            return container.copy()
        return {**dict(container.items()), **_arrays_beside(container)}
    if kind is Kind.GRAPH:
        stores = container.stores
        return {(store._key, key): value for store in stores for key, value in store.items()}
    if kind is Kind.OBJECT:
        fields = dict(getattr(container, "__dict__", ()))
        for name in slots_of(type(container)):
            with suppress(AttributeError, ValueError):  # it has no value yet
                fields[name] = getattr(container, name)
        return fields
    return None


def values_of(items: Items) -> Iterable[Any]:
    return items.values() if isinstance(items, dict) else items


def are_same(first: Any, second: Any) -> bool:
    """Whether two containers' items are the very same objects, under the same keys."""
    if len(first) != len(second) or (isinstance(first, dict) and list(first) != list(second)):
        return False
    return all(map(is_, values_of(first), values_of(second)))


def refill(container: Any, items: Any) -> None:
    """Give a container these items, in place. Only what differs is written."""
    kind, now = kind_of(container), items_of(container)
    if now is None or isinstance(container, _READ_ONLY) or are_same(now, items):
        return
    if kind is Kind.SEQUENCE:
        container.clear()
        container.extend(items)
        return
    for key in now:
        if key not in items:
            _remove(container, kind, key)
    for key, value in items.items():
        if key not in now or now[key] is not value:
            put(container, key, value)


def put(container: Any, key: Any, value: Any) -> None:
    kind = kind_of(container)
    if kind is Kind.GRAPH:
        _store(container, key[0])[key[1]] = value
    elif isinstance(key, _Attribute):
        vars(container)[key.name] = value
    elif kind is not Kind.OBJECT:
        container[key] = value
    elif key in slots_of(type(container)):
        object.__setattr__(container, key, value)  # which a frozen dataclass allows too
    else:
        vars(container)[key] = value


def with_items(container: Any, items: Any) -> Any:
    """A new container of the same class, which holds these items."""
    if isinstance(container, tuple):
        return container._make(items) if hasattr(container, "_make") else type(container)(items)
    if isinstance(container, MappingProxyType):
        return MappingProxyType(items)
    if isinstance(container, _DICT_VALUES):
        return dict(enumerate(items)).values()
    result = copy.copy(container)
    refill(result, items)
    return result


def with_each(container: Any, items: Items, function: Callable[[Any], Any]) -> Any:
    """``container`` with ``function`` applied to ``items``; itself if it holds the results."""
    changed: Items
    if isinstance(items, dict):
        changed = {key: function(value) for key, value in items.items()}
    else:
        changed = items if holds_only_atoms(items) else list(map(function, items))
    return container if are_same(changed, items_of(container)) else with_items(container, changed)


def holds_only_atoms(items: Items) -> bool:
    return ATOMS.issuperset(map(type, values_of(items)))


def walk(root: Any) -> Iterator[tuple[tuple[Any, ...], Any, Items | None]]:
    """Everything in ``root``, outermost first: its path, itself, and its items if it has any.

    A path is a tuple of steps, each a container and a key. A sequence of atoms is not entered.
    """
    seen: set[int] = set()
    stack: list[tuple[tuple[Any, ...], Any, bool]] = [((), root, False)]
    while stack:
        path, item, in_object = stack.pop()
        kind = kind_of(item)
        too_long = in_object and isinstance(item, list | dict) and len(item) > _MAX_ITEMS_IN_OBJECT
        items = None if too_long or len(path) > _MAX_DEPTH else items_of(item)
        if items is not None:
            if id(item) in seen:
                continue
            seen.add(id(item))
        yield path, item, items
        if isinstance(items, dict) or (items and not holds_only_atoms(items)):
            pairs = list(items.items() if isinstance(items, dict) else enumerate(items))
            in_object |= kind is Kind.OBJECT
            stack += [((*path, (item, key)), value, in_object) for key, value in reversed(pairs)]


def tensors_in(root: Any) -> list[torch.Tensor]:
    return [item for _, item, _ in walk(root) if isinstance(item, torch.Tensor)]


def name_of(path: Iterable[tuple[Any, Any]], root_name: str) -> str:
    """The expression by which Python would reach the end of a path."""
    name = root_name
    for container, key in path:
        kind = kind_of(container)
        if kind is Kind.GRAPH:
            name += f".{key[1]}" if key[0] is None else f"[{key[0]!r}].{key[1]}"
        elif kind is Kind.OBJECT or isinstance(key, _Attribute):
            name += f".{getattr(key, 'name', key)}"
        elif hasattr(container, "_fields") and not isinstance(container, Mapping):
            name += f".{container._fields[key]}"
        else:
            name += f"[{key!r}]"
    return name


def _remove(container: Any, kind: Kind, key: Any) -> None:
    if kind is Kind.GRAPH:
        del _store(container, key[0])[key[1]]
    elif kind is Kind.MAPPING and not isinstance(key, _Attribute):
        del container[key]
    else:
        with suppress(AttributeError):
            object.__delattr__(container, getattr(key, "name", key))


def _arrays_beside(mapping: Any) -> dict[_Attribute, Any]:
    """The arrays that a subclass of dict has as attributes, and not as items."""
    fields = getattr(mapping, "__dict__", {}) if isinstance(mapping, dict) else {}
    arrays = ((k, v) for k, v in fields.items() if kind_of(v) is Kind.ARRAY and k not in mapping)
    return {_Attribute(name): value for name, value in arrays}


def _store(graph: Any, key: Any) -> Any:
    return graph.stores[0] if key is None else graph[key]


def slots_of(cls: type) -> tuple[str, ...]:
    if cls is CellType:  # a variable of a closure
        return ("cell_contents",)
    declared = (vars(base).get("__slots__", ()) for base in cls.__mro__)
    names = (name for each in declared for name in ([each] if isinstance(each, str) else each))
    return tuple(name for name in names if not name.startswith("__"))
