"""What ``fabric.setup`` and ``fabric.setup_dataloaders`` return. Fabric is never imported here."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import torch

from gradgate.torch._hosts.base import Host
from gradgate.torch._hosts.lightning import (
    PluginHost,
    has_own,
    instances,
    refuse_own,
    strategy_of,
    support_of,
)
from gradgate.torch._passes.fabric_guard import FLAG, WRAPPERS, as_fabrics_own

T = TypeVar("T")


def host_for(model: Any, optimizers: Sequence[Any]) -> Host | None:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    found = instances(modules, WRAPPERS, "_FabricModule")
    wrapped = instances(optimizers, WRAPPERS, "_FabricOptimizer")
    return FabricHost(found, wrapped) if found or wrapped else None


class FabricHost(PluginHost):
    """Takes the place of ``fabric.backward``, and steps through Fabric's optimizers."""

    unscaling_calls = "fabric.clip_gradients and optimizer.step"

    def __init__(self, modules: Sequence[Any], optimizers: Sequence[Any]) -> None:
        strategies = list(map(strategy_of, (*modules, *optimizers)))
        super().__init__(strategies, [strategy.precision for strategy in strategies])
        for plugin in self._plugins:
            refuse_own(plugin, "pre_backward", "post_backward")
        for module in filter(None, map(sys.modules.get, WRAPPERS)):
            support_of(module.__name__).require(module, FLAG)
        self.reads_gradients = any(
            has_own(owner, "optimizer_step") for owner in (*strategies, *self._plugins)
        ) or any(map(_has_hook_after_step, optimizers))

    def operating(self) -> AbstractContextManager[None]:
        return as_fabrics_own()


def _has_hook_after_step(optimizer: Any) -> bool:
    support_of(type(optimizer).__module__).require(optimizer, "_callbacks")
    return any(hasattr(callback, "on_after_optimizer_step") for callback in optimizer._callbacks)


def resumable(loader: Iterable[T], finished_epochs: int) -> Iterable[T]:
    """``loader``, in a form whose order a gate can save and restore if it is Fabric's."""
    inner: Any = loader
    while hasattr(inner, "iterable") and inner.iterable is not inner:  # a progress bar
        inner = inner.iterable
    if not instances([inner], WRAPPERS, "_FabricDataLoader"):
        return loader
    return _ResumableLoader(loader, inner, finished_epochs)


class _ResumableLoader(Generic[T]):
    """Fabric shuffles by how often a loader was iterated over, which a new process has forgotten.

    This shows that count as a sampler shows its epoch, and the ``DataLoader`` as tqdm does.
    """

    def __init__(self, given: Iterable[T], wrapper: Any, finished_epochs: int) -> None:
        support_of(type(wrapper).__module__).require(wrapper, "_dataloader", "_num_iter_calls")
        self._given, self._wrapper, self.iterable = given, wrapper, wrapper._dataloader
        self.set_epoch(max(self.epoch, finished_epochs))

    @property
    def epoch(self) -> int:
        return int(self._wrapper._num_iter_calls)

    def set_epoch(self, epoch: int) -> None:
        self._wrapper._num_iter_calls = epoch

    def __len__(self) -> int:
        return len(self._given)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T]:
        return iter(self._given)
