"""The set-ups in which a gate would be bypassed, or do its work twice."""

from __future__ import annotations

import inspect
from typing import Any

from gradgate.lightning._packages import overrides, package_of
from gradgate.torch._hosts.lightning import refuse_own


def check(trainer: Any) -> None:
    package, module, strategy = package_of(trainer), trainer.lightning_module, trainer.strategy
    if strategy.handles_gradient_accumulation:
        raise ValueError(
            f"{type(strategy).__name__} accumulates and steps in an engine of its own, where "
            "GateCallback cannot see the gradients. With DeepSpeed, remove the callback and pass "
            "Trainer(gradient_clip_val=, accumulate_grad_batches=), which DeepSpeed applies. To "
            "shard with the callback, use strategy='fsdp'."
        )
    if isinstance(strategy, package.strategies.XLAStrategy):
        raise ValueError(
            "XLAStrategy averages the gradients inside the optimizer's step, after GateCallback "
            "would have measured them. Remove the callback, and pass Trainer(gradient_clip_val=)."
        )
    if trainer.gradient_clip_val:
        raise ValueError(
            f"Trainer(gradient_clip_val={trainer.gradient_clip_val}) would clip a second time. "
            "Remove it, and give the limit to GateCallback(clip=)."
        )
    if module.automatic_optimization and overrides(module, "configure_gradient_clipping"):
        raise ValueError(
            f"{type(module).__name__}.configure_gradient_clipping would clip a second time. "
            "Remove it, and give the rules to GateCallback(clip=)."
        )
    if overrides(module, "backward"):
        raise ValueError(
            f"{type(module).__name__}.backward would never be called, as the gate runs that pass. "
            "Remove it. For options such as retain_graph=, use manual optimization and give them "
            "to GateCallback.backward."
        )
    refuse_own(strategy, "backward")
    refuse_own(strategy.precision_plugin, "backward")
    scheduler = package.callbacks.GradientAccumulationScheduler
    if any(isinstance(callback, scheduler) for callback in trainer.callbacks):
        raise ValueError(
            "GradientAccumulationScheduler would accumulate a second time. Remove it, and give its "
            "dict to GateCallback(accumulate=)."
        )
    check_accumulation(trainer)


def check_wrapped(trainer: Any) -> None:
    """What can be told only once the strategy has wrapped the model."""
    module = trainer.lightning_module
    is_fsdp = isinstance(trainer.strategy, package_of(trainer).strategies.FSDPStrategy)
    if is_fsdp and trainer.model is not module and not module.automatic_optimization:
        raise ValueError(
            "Under manual optimization the update would come inside FSDP's forward pass, where the "
            "gradients are not yet shards. Use automatic optimization, or ModelParallelStrategy "
            "with fully_shard on the module's children."
        )


def check_accumulation(trainer: Any) -> None:
    if (length := trainer.accumulate_grad_batches) != 1:
        raise ValueError(
            f"Trainer(accumulate_grad_batches={length}) would accumulate a second time. Remove it, "
            f"and pass GateCallback(accumulate={length})."
        )


def check_explainable(module: Any) -> None:
    draws_batches = "dataloader_iter" in inspect.signature(module.training_step).parameters
    if draws_batches or not module.automatic_optimization:
        raise ValueError(
            "explain=True runs training_step again, which needs automatic optimization and a "
            "training_step that is given its batch. Leave explain out, and call "
            "gradgate.torch.explain(self, loss_of, batch) after a skip."
        )
