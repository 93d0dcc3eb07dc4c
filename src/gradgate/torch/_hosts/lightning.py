"""What Fabric and Lightning's Trainer have in common: a strategy with a precision plugin.

Lightning is never imported here. Unless the user has imported it, nothing can be wrapped. The
private names that a ``Gate`` needs of it stand in this file and in ``fabric.py``.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from gradgate._core.errors import warn
from gradgate._core.support import LIGHTNING, Support
from gradgate.torch._hosts.base import Host, replaced

_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning")
# These reduce the gradients, or keep them, where only their own step can get at them.
_ENGINES = {"DeepSpeedStrategy": "DeepSpeed", "XLAStrategy": "XLA", "XLAFSDPStrategy": "XLA"}
_FIXED_ORDERS = (SequentialSampler, DistributedSampler)


def support_of(module_name: str) -> Support:
    """Lightning is published in several packages, whose versions may differ."""
    return LIGHTNING._replace(package=module_name.partition(".")[0])


def instances(items: Iterable[Any], module_names: Sequence[str], name: str) -> list[Any]:
    """Those of ``items`` that are of the class ``name``, in any of these modules that is loaded."""
    classes = []
    for module in filter(None, map(sys.modules.get, module_names)):
        support_of(module.__name__).require(module, name)
        classes.append(getattr(module, name))
    return [item for item in items if isinstance(item, tuple(classes))] if classes else []


def strategy_of(wrapper: Any) -> Any:
    """That of one of Lightning's wrappers, once its version has been checked."""
    home = next(c.__module__ for c in type(wrapper).__mro__ if _is_lightnings(c.__module__))
    support_of(home).check_version()
    support_of(home).require(wrapper, "_strategy")
    return wrapper._strategy


def has_own(owner: Any, method: str) -> bool:
    """Whether this method of a strategy or a plugin is the user's, and not Lightning's."""
    if method in vars(owner):
        return True
    definer = next(base for base in owner.__class__.__mro__ if method in vars(base))
    return not _is_lightnings(definer.__module__)


def refuse_own(owner: Any, *methods: str) -> None:
    for method in methods:
        if has_own(owner, method):
            raise ValueError(
                f"{owner.__class__.__name__}.{method} would never be called, as the gate runs the "
                "backward pass. Remove it. To scale the loss, use the MixedPrecision plugin, whose "
                "scaler the gate drives."
            )


def call_pre_backward(plugin: Any, module: Any, loss: torch.Tensor) -> None:
    """Call that hook of a Trainer's precision plugin, which calls the module's, with no scaling."""
    scaler, writes = getattr(plugin, "scaler", None), getattr(loss, "_version", None)
    with nullcontext() if scaler is None else replaced(scaler, "scale", lambda same: same):
        returned = plugin.pre_backward(loss, module)
    if has_own(plugin, "pre_backward") and (returned is not loss or loss._version != writes):
        raise ValueError(
            f"{type(plugin).__name__}.pre_backward changes the loss, so the gate would measure and "
            "clip gradients that are not the loss's. Return the loss as it came. To scale it, use "
            "the MixedPrecision plugin, whose scaler the gate drives."
        )


class PluginHost(Host):
    """Drives the scaler of a precision plugin, and steps through the plugin without it."""

    def __init__(self, strategies: Sequence[Any], plugins: Sequence[Any]) -> None:
        self._plugins = list({id(plugin): plugin for plugin in plugins}.values())
        for strategy in strategies:
            if engine := next(filter(None, map(_ENGINES.get, _class_names(strategy))), None):
                raise ValueError(
                    f"Under {engine} the true gradients exist only inside its own step, where "
                    f"gradgate cannot measure them or skip. Use DDP or FSDP, or let {engine} clip."
                )
            refuse_own(strategy, "backward")
        for plugin in self._plugins:
            if {"MixedPrecision", "FSDPPrecision"} & set(_class_names(plugin)):
                LIGHTNING.require(plugin, "scaler")
            refuse_own(plugin, "backward")

    def scaler(self, given: Any) -> Any:
        found = (getattr(plugin, "scaler", None) for plugin in self._plugins)
        if not (scalers := [s for s in found if s is not None and s.is_enabled()]):
            return given
        if any(other is not None and other is not scalers[0] for other in (given, *scalers)):
            raise ValueError(
                "Lightning's precision plugin has a loss scaler, and a gate can drive only one. "
                "Leave scaler= out, and set up the model and all optimizers with one plugin."
            )
        return scalers[0]

    def step(self, optimizer: Any) -> None:
        with ExitStack() as stack:
            for plugin in self._plugins:
                stack.enter_context(replaced(plugin, "scaler", None))
            optimizer.step()


class ManualOptimizationHost(PluginHost):
    """For a ``Gate`` on what ``LightningModule.optimizers()`` returns."""

    reads_gradients = True
    unscaling_calls = "optimizer.step and any clipping"
    _warned = False

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._strategy = strategy = strategy_of(optimizers[0])
        super().__init__([strategy], [strategy.precision_plugin])
        # DDP's own would have it reduce all parameters, where a gate averages only its own.
        refuse_own(strategy, "pre_backward", "post_backward")
        if "FSDPStrategy" in _class_names(strategy):
            raise ValueError(
                "A gate in training_step would update inside FSDP's forward pass, where the "
                "gradients are not yet shards. Use DDP, or ModelParallelStrategy with fully_shard "
                "on the module's children."
            )

    def before_backward(self, loss: torch.Tensor) -> None:
        module = self._strategy.lightning_module
        if module.automatic_optimization and not self._warned:
            self._warned = True
            warn(
                "The Trainer also clears the gradients and steps this gate's optimizer, after "
                "every batch. Set self.automatic_optimization = False, or return the loss and use "
                "gradgate.lightning.GateCallback."
            )
        call_pre_backward(self._plugins[0], module, loss)

    def after_backward(self, loss: torch.Tensor) -> None:
        self._plugins[0].post_backward(loss, self._strategy.lightning_module)

    def before_load(self) -> None:
        """In mid-epoch Lightning starts a loader anew, and ends the epoch that much sooner."""
        trainer = self._strategy.lightning_module.trainer
        loop, loader = trainer.fit_loop, trainer.train_dataloader
        epochs, used = loop.epoch_progress.current, loop.epoch_loop.batch_progress.current.ready
        is_in_epoch = epochs.started > epochs.processed and 0 < used < trainer.num_training_batches
        is_fixed = type(loader) is DataLoader and type(loader.sampler) in _FIXED_ORDERS
        if loop.restarting and is_in_epoch and is_fixed:
            raise ValueError(
                f"This checkpoint is from {used} batches into an epoch, and Lightning would start "
                "the loader anew and never reach its last ones. Resume from the end of an epoch, "
                "or train with torchdata's StatefulDataLoader."
            )

    def data_group(self, given: Any) -> Any:
        """DDP wraps the whole module, and the gate may have been given only a part of that."""
        wrapper = self._strategy.model
        is_ddp = isinstance(wrapper, DistributedDataParallel)
        return wrapper.process_group if given is None and is_ddp else given


def host_for(optimizers: Sequence[Any]) -> Host | None:
    modules = ("lightning.pytorch.core.optimizer", "pytorch_lightning.core.optimizer")
    wrapped = instances(optimizers, modules, "LightningOptimizer")
    return ManualOptimizationHost(wrapped) if wrapped else None


def _is_lightnings(module_name: str) -> bool:
    return module_name.partition(".")[0] in _PACKAGES


def _class_names(item: Any) -> list[str]:
    """Of Lightning's own classes. ``__class__`` sees through the proxy that it keeps of some."""
    return [base.__name__ for base in item.__class__.__mro__ if _is_lightnings(base.__module__)]
