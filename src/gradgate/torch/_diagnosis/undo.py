"""Taking back all that a pass has changed: tensors written in place, and attributes.

A forward pass may write to anything, such as batch norm's statistics, a codebook, a queue of
negatives or a metric. Only what it does write to is copied.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from gradgate.torch._diagnosis import _private

_LARGEST_TABLE = 1000
"""A container with more items is data, such as a vocabulary, and not a record of the run."""


class UndoLog(_private.TorchDispatchMode):
    """While it is entered, it notes how to take back each write to memory that was there before."""

    def __init__(self, owners: Iterable[object], left_alone: Iterable[torch.Tensor]) -> None:
        """``owners`` are the modules and other objects whose attributes a pass may set."""
        super().__init__()
        self._owners = list(owners)
        self._steps: list[Callable[[], object]] = []
        self._temporary: WeakSet[Any] = WeakSet(_storages(list(left_alone)))

    def mark(self) -> int:
        """A moment to go back to."""
        moment = len(self._steps)
        for owner in self._owners:
            self._steps += _attribute_steps(owner)
        return moment

    def rewind(self, moment: int) -> None:
        with _private.unwatched(), torch.no_grad():
            while len(self._steps) > moment:
                self._steps.pop()()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = _private.written_by(func, args, kwargs)
        for tensor in written:
            values = _private.values_of(tensor)
            if values is not None and values.untyped_storage() not in self._temporary:
                self._steps.append(partial(values.data.copy_, values.detach().clone()))
        if (generator := kwargs.get("generator")) is not None:
            self._steps.append(partial(generator.set_state, generator.get_state()))
        result = func(*args, **kwargs)
        if not func.is_view:
            self._temporary.update(_storages(result) - _storages([*args, written]))
        return result


def _storages(values: Any) -> set[Any]:
    return set(map(_private.storage_of, _private.tensors_among(values))) - {None}


def _attribute_steps(owner: object) -> Iterator[Callable[[], object]]:
    attributes = vars(owner)
    tensors = []
    if isinstance(owner, torch.nn.Module):
        tensors = [*owner.parameters(recurse=False), *owner.buffers(recurse=False)]
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            return  # it stays initialized
    yield partial(_refill, attributes, dict(attributes))
    for name, value in attributes.items():
        # FSDP swaps the parameters as it needs, and our own hooks come and go.
        if name not in ("_parameters", "_modules") and "hook" not in name:
            yield from _container_steps(value, depth=3)
    for tensor in tensors:
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
            yield partial(_point_back, tensor, tensor.data)


def _container_steps(value: Any, depth: int) -> Iterator[Callable[[], object]]:
    if isinstance(value, list | deque):
        yield partial(_refill, value, list(value))
    elif isinstance(value, dict) and depth and len(value) <= _LARGEST_TABLE:
        yield partial(_refill, value, dict(value))
        for item in value.values():
            yield from _container_steps(item, depth - 1)


def _refill(container: Any, items: Any) -> None:
    """One that is unchanged is left alone, as it may be of a class that allows no writes."""
    if isinstance(container, dict):
        same = container.keys() == items.keys() and all(container[k] is v for k, v in items.items())
    else:
        same = len(container) == len(items) and all(
            now is then for now, then in zip(container, items, strict=True)
        )
    if not same:
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(items)


def _point_back(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """``tensor.data = ...`` is no operator, so the dispatcher does not see it."""
    if _private.storage_of(tensor) is not _private.storage_of(data):
        tensor.data = data
