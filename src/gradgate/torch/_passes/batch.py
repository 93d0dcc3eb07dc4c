"""A batch as the loader gave it, whatever the loader later does to its containers and memory."""

from __future__ import annotations

import copy
import ctypes
import io
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gradgate.torch._kernels.memory import has_memory
from gradgate.torch._passes.containers import Items, Kind, kind_of, walk, with_each

_SMALL_BYTES = 1 << 16
"""An array up to this size is recorded whole, which is quicker than taking a sample of it."""
_SAMPLED_ELEMENTS = 1024
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class Overwritten(Exception):
    """An array has changed, and its first values were not kept."""


class Imprint(NamedTuple):
    """Enough of an array to notice a change, without waiting for a device."""

    shape: tuple[int, ...]
    version: int
    data: bytes
    is_whole: bool


class RecordedArray:
    def __init__(self, array: Any) -> None:
        self.array, self.imprint = array, imprint_of(array)
        self.address = _address(array)
        self.copy: Any = None

    def has_changed(self, exactly: bool = False) -> bool:
        """``exactly`` also compares every element with the copy, if there is one."""
        if imprint_of(self.array) != self.imprint:
            return True
        return exactly and self.copy is not None and not are_equal(self.array, self.copy)

    def alias(self) -> RecordedArray:
        """A record of the same memory that keeps neither the tensor nor its copy alive."""
        other = copy.copy(self)
        other.array = self.array.detach() if torch.is_tensor(self.array) else self.array
        other.copy = None
        return other

    def first_values(self) -> Any:
        """For an array that has changed."""
        if self.copy is not None:
            return self.copy
        array, (shape, _, data, is_whole) = self.array, self.imprint
        if not is_whole:
            raise Overwritten
        if isinstance(array, np.ndarray):
            return np.frombuffer(bytearray(data), array.dtype).reshape(shape)
        values = torch.frombuffer(bytearray(data), dtype=array.dtype).view(shape)
        return values.pin_memory() if array.is_pinned() else values


class Batch:
    """A record of which object stood where in a batch, and of what its arrays held.

    Without ``record`` it only wraps the value, for a batch that nothing can change.
    """

    def __init__(self, value: Any, record: bool = True) -> None:
        self.value = value
        self.arrays: dict[int, RecordedArray] = {}
        self.is_copied = False
        self.contents: list[Any] = []
        """The imprints of its arrays, and its atoms. Unlike the batch, they keep no array alive."""
        self._containers: dict[int, tuple[Any, Items]] = {}
        for _, item, items in walk(value) if record else ():
            kind = kind_of(item)
            if items is not None:
                self._containers[id(item)] = item, items
                if isinstance(items, list) and items and kind_of(items[0]) is Kind.ATOM:
                    self.contents.append([each for each in items if isinstance(each, int | str)])
            elif kind is Kind.ARRAY:
                self.arrays[id(item)] = recorded = RecordedArray(item)
                self.contents.append(recorded.imprint)
            elif kind is Kind.ATOM:
                self.contents.append(item)

    def rebuild(self, replacements: Mapping[int, Any]) -> None:
        """Make ``value`` what was recorded, with these arrays (by ``id``) replaced.

        Containers that still hold the right objects stay. The loader's own are never written to.
        """
        value = self._rebuilt(self.value, dict(replacements))
        if value is not self.value:
            is_own = replacements.keys() >= self.arrays.keys()
            self.__init__(value)  # type: ignore[misc]
            self.is_copied = is_own

    def _rebuilt(self, item: Any, results: dict[int, Any]) -> Any:
        if id(item) not in results and id(item) in self._containers:
            results[id(item)] = item  # until it is done, in case it holds itself
            rebuilt = partial(self._rebuilt, results=results)
            results[id(item)] = with_each(*self._containers[id(item)], rebuilt)
        return results.get(id(item), item)

    def take_over(self) -> None:
        """Copy its arrays and stop watching them, since a pass is going to run before a read."""
        self.replace_where(lambda _: True)
        self.arrays = {}

    def replace_where(self, is_chosen: Callable[[Any], bool]) -> None:
        """Put copies in the place of some arrays, and let go of the originals."""
        chosen = {key: each for key, each in self.arrays.items() if is_chosen(each.array)}
        if chosen:
            others = {key: each.copy for key, each in self.arrays.items() if each.copy is not None}
            changed = {key: copy for key, copy in others.items() if self.arrays[key].has_changed()}
            self.rebuild({**changed, **{key: copy_of(each) for key, each in chosen.items()}})


def copy_of(recorded: RecordedArray) -> Any:
    """A copy of the values that were recorded. Pinned memory stays pinned."""
    if recorded.copy is not None or recorded.has_changed():
        return recorded.first_values()
    array = recorded.array
    if isinstance(array, memoryview):
        return np.array(array).data
    if not isinstance(array, torch.Tensor):
        return copy.deepcopy(array)
    with torch.enable_grad():
        if array.is_cpu and has_memory(array) and array.is_pinned():
            result = torch.empty_like(array, pin_memory=True).copy_(array)
        else:
            result = array.clone()
    for name in vars(array).keys() - vars(result).keys():
        value = vars(array)[name]
        vars(result)[name] = copy_of(RecordedArray(value)) if _is_array(value) else value
    return result


def is_in_shared_memory(array: Any) -> bool:
    """As a worker's tensors are. Each keeps a file descriptor open."""
    return torch.is_tensor(array) and array.is_cpu and has_memory(array) and array.is_shared()


def are_equal(first: Any, second: Any) -> bool:
    """NaN equals NaN here. For tensors on an accelerator this waits."""
    if not isinstance(first, torch.Tensor):
        return bool(_as_array(first).tobytes() == _as_array(second).tobytes())
    if not all(map(are_equal, _inner_arrays(first), _inner_arrays(second))):
        return False
    if not has_memory(first):
        return first.is_nested or first.shape == second.shape
    return first.shape == second.shape and (
        torch.equal(first, second) or bool(((first == second) | (first != first)).all())
    )


def imprint_of(array: Any) -> Imprint:
    if not isinstance(array, torch.Tensor):
        values = _as_array(array)
        is_small = values.nbytes <= _SMALL_BYTES
        is_whole = is_small and type(array) is np.ndarray and not values.dtype.hasobject
        data = (values if is_small else _spread(values)).tobytes()
        return Imprint(values.shape, 0, b"" if values.dtype.hasobject else data, is_whole)
    version = 0 if array.is_inference() else array._version
    inner = b"".join([imprint_of(each).data for each in _inner_arrays(array)])
    if array.is_nested or not (array.is_cpu and has_memory(array)):
        return Imprint(() if array.is_nested else tuple(array.shape), version, inner, False)
    is_small = array.nbytes <= _SMALL_BYTES
    dense = (array if is_small else _spread(array.detach())).resolve_conj().contiguous()
    data = ctypes.string_at(dense.data_ptr(), dense.nbytes)
    is_whole = is_small and not (array.requires_grad or inner)
    return Imprint(tuple(array.shape), version, data + inner, is_whole)


def _inner_arrays(tensor: torch.Tensor) -> list[Any]:
    """The values of a sparse tensor, and the arrays among a tensor's attributes."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._values()]
    if tensor.layout in _COMPRESSED:
        return [tensor.detach().values()]
    arrays = [each for each in vars(tensor).values() if _is_array(each)]
    # One that has arrays of its own may lead back to the tensor.
    return [x for x in arrays if not any(map(_is_array, getattr(x, "__dict__", {}).values()))]


def _is_array(item: Any) -> bool:
    return kind_of(item) is Kind.ARRAY


def _as_array(array: Any) -> Any:
    return np.asarray(memoryview(array.getvalue()) if isinstance(array, io.BytesIO) else array)


def _spread(array: Any) -> Any:
    """A view of elements that are evenly spaced along every axis."""
    long_axes = sum(length > 1 for length in array.shape)
    count = max(2, round(_SAMPLED_ELEMENTS ** (1 / max(long_axes, 1))))
    return array[tuple(slice(None, None, max(1, length // count)) for length in array.shape)]


def _address(array: Any) -> int:
    if isinstance(array, np.ndarray):
        return int(array.__array_interface__["data"][0])
    return array.data_ptr() if torch.is_tensor(array) and has_memory(array) else id(array)
