"""Parameter names, and matching them against the patterns of ``only=`` and ``exclude=``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from gradgate._core.errors import listing, warn

_WRAPPERS = frozenset(
    {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
)


@dataclass(frozen=True)
class Names:
    """The names of a list of tensors."""

    first: tuple[str, ...]
    """For each tensor, the name under which it is reported."""
    further: tuple[tuple[int, str], ...] = ()
    """(index, name) for the other names of tied tensors."""
    outside: tuple[str, ...] = ()
    """Names of parameters that are not in the list. A pattern may match only these."""

    def select(self, only: Sequence[str] | None, exclude: Sequence[str]) -> tuple[bool, ...] | None:
        """For each tensor, whether one of its names matches ``only`` and none ``exclude``.

        Returns None if there are no patterns, which selects every tensor.
        """
        if only is None and not exclude:
            return None
        included = set(range(len(self.first))) if only is None else self._matches("only", only)
        chosen = included - self._matches("exclude", exclude)
        return tuple(index in chosen for index in range(len(self.first)))

    def _matches(self, option: str, patterns: Sequence[str]) -> set[int]:
        names = [*enumerate(self.first), *self.further, *((-1, name) for name in self.outside)]
        result: set[int] = set()
        for pattern in patterns:
            found = {i for i, name in names if name == pattern or fnmatchcase(name, pattern)}
            if not found:
                raise ValueError(
                    f"{option}={pattern!r} matches no parameter. Patterns match whole names, "
                    f"as '*.bias' or 'encoder.*' do, and the names are {listing(self.first)}."
                )
            result |= found
        return result


def without_wrappers(name: str) -> str:
    """Remove the parts that DDP, FSDP, ``torch.compile`` and the like add to a name."""
    if "_mod" not in name and "module." not in name:
        return name
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), last])


def plain_name(module_name: str) -> str:
    """As ``without_wrappers``, for the name of a module."""
    return without_wrappers(f"{module_name}.x")[:-2] if module_name else ""


def as_list(source: Any, is_tensor: Callable[[Any], bool]) -> list[Any]:
    """One tensor, or an iterable of them, as a list."""
    if is_tensor(source):
        return [source]
    if not isinstance(source, Iterable) or isinstance(source, (str, bytes)):
        raise TypeError(f"Expected a tensor or an iterable of them, not a {type(source).__name__}.")
    items = list(source)
    if not items and isinstance(source, Iterator):
        warn(
            "The iterator of parameters is empty, so nothing is measured or clipped. If it was "
            "used up, by the optimizer or an earlier step, make one for each call or keep a list."
        )
    return items


def named(source: Any, is_tensor: Callable[[Any], bool]) -> tuple[Names, list[Any]]:
    """Name and deduplicate a tensor, a dict, or an iterable of tensors or (name, tensor) pairs."""
    items = list(source.items()) if isinstance(source, Mapping) else as_list(source, is_tensor)
    index_by_name: dict[str, int] = {}
    index_by_id: dict[int, int] = {}
    first: list[str] = []
    further: list[tuple[int, str]] = []
    tensors: list[Any] = []
    for position, item in enumerate(items):
        key, tensor = item if isinstance(item, tuple) and len(item) == 2 else (position, item)
        if is_tensor(key) or not is_tensor(tensor):
            raise TypeError(
                f"Item {position if is_tensor(key) else key!r} is a {type(tensor).__name__}"
                f"{' pair' * is_tensor(key)}. Pass tensors, (name, tensor) pairs or a flat dict."
            )
        index = len(tensors) if tensor is None else index_by_id.get(id(tensor), len(tensors))
        name = without_wrappers(str(key))
        if index_by_name.get(name, index) != index:
            # A model's own child may be called "module", and two models may use the same names.
            name = str(key) if str(key) not in index_by_name else f"{name}#{position}"
        index_by_name[name] = index
        if index == len(tensors):
            index_by_id[id(tensor)] = index
            first.append(name)
            tensors.append(tensor)
        else:
            further.append((index, name))
    return Names(tuple(first), tuple(further)), tensors
