"""Taking back all that a pass has changed: tensors written in place, and attributes.

A forward pass may write to anything, such as batch norm's statistics, a codebook, a queue of
negatives or a metric. Only what it does write to is copied.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from gradgate.torch._diagnosis import _private
from gradgate.torch._diagnosis.attributes import attribute_steps, variable_steps


class UndoLog(_private.TorchDispatchMode):
    """While it is entered, it notes how to take back each write to memory that was there before."""

    def __init__(self, owners: Iterable[object], left_alone: Iterable[torch.Tensor]) -> None:
        """``owners`` are the modules and other objects whose attributes a pass may set."""
        super().__init__()
        self._owners = list(owners)
        self._known = set(map(id, self._owners))
        self._steps: list[Callable[[], object]] = []
        self._temporary: WeakSet[Any] = WeakSet(_storages(list(left_alone)))

    def mark(self, function: Any = None) -> int:
        """A moment to go back to, before ``function`` is called."""
        moment = len(self._steps)
        for owner in self._owners:
            self._steps += attribute_steps(owner)
        self._steps += variable_steps(function)
        return moment

    def before_forward(self, module: torch.nn.Module, _: Any) -> None:
        """A hook for all modules, which finds those outside the model, such as a loss's."""
        if id(module) not in self._known:
            with _private.unwatched():
                self._steps += attribute_steps(module)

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
