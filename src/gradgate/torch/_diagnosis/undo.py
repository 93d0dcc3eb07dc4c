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
from gradgate.torch._kernels.memory import PLAIN
from gradgate.torch._passes.reachable import Reachable


class UndoLog(_private.TorchDispatchMode):
    """While it is entered, it notes how to take back each write to memory that was there before."""

    def __init__(
        self,
        model: torch.nn.Module,
        hosts: Iterable[object],
        left_alone: Iterable[torch.Tensor],
        under_fsdp: bool,
    ) -> None:
        """``hosts`` are objects besides the modules in which a pass may collect metrics."""
        super().__init__()
        self._model, self._hosts, self._under_fsdp = model, hosts, under_fsdp
        self._known = set(map(id, model.modules()))
        self.keeps_logs = True
        """Whether a list of plain values may show the passes, as the loss does not depend on it."""
        self._steps: list[Callable[[], object]] = []
        self._temporary: WeakSet[Any] = WeakSet(_storages(list(left_alone)))

    def mark(self, functions: Iterable[Any], batches: Any, records: bool = False) -> int:
        """A moment to go back to. ``records`` is as for ``Reachable.restore``."""
        moment, found = len(self._steps), Reachable(self._under_fsdp)
        found.add_module(self._model)
        for host in self._hosts:
            found.add_host(host)
        for function in functions:
            found.add_function(function)
        found.add_batch(batches)
        self.note(found, self._model, records)
        return moment

    def note(self, found: Reachable, module: torch.nn.Module | None, records: bool) -> None:
        self._steps.append(partial(self._restore, found, records))
        tensors = [] if module is None else [*module.parameters(), *module.buffers()]
        self._steps += [
            partial(_point_back, tensor, tensor.data)
            for tensor in tensors
            if type(tensor) in PLAIN and tensor.layout == torch.strided
        ]

    def _restore(self, found: Reachable, records: bool) -> None:
        found.restore(records, self.keeps_logs)

    def before_forward(self, module: torch.nn.Module, _: Any) -> None:
        """A hook for all modules, which finds those outside the model, such as a loss's."""
        if id(module) not in self._known:
            with _private.unwatched():
                found = Reachable()
                found.add_module(module)
                self.note(found, module, records=False)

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
        if not _private.is_view(func):
            self._temporary.update(_storages(result) - _storages([*args, written]))
        return result


def _point_back(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """``tensor.data = ...`` is no operator, so the dispatcher does not see it."""
    if _private.storage_of(tensor) is not _private.storage_of(data):
        tensor.data = data


def _storages(values: Any) -> set[Any]:
    return set(map(_private.storage_of, _private.tensors_among(values))) - {None}
