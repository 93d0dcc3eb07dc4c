"""What ``accelerator.prepare`` returns: wrappers that would each do a part of the gate's work.

Accelerate is never imported here. Unless the user has imported it, nothing can be prepared. All
its private names that gradgate uses stand in this file.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from gradgate._core.errors import warn
from gradgate._core.report import Report
from gradgate._core.support import ACCELERATE
from gradgate.torch._hosts.base import Host, replaced

# These reduce the gradients, or keep them, where only their own step can get at them.
_ENGINES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def _is(item: Any, module_name: str, name: str) -> bool:
    if (module := sys.modules.get(f"accelerate.{module_name}")) is None:
        return False
    ACCELERATE.require(module, name)
    return isinstance(item, getattr(module, name))


def _is_optimizer(item: Any) -> bool:
    return _is(item, "optimizer", "AcceleratedOptimizer")


def _is_scheduler(item: Any) -> bool:
    return _is(item, "scheduler", "AcceleratedScheduler")


def is_loader(item: Any) -> bool:
    """Whether this loader looks ahead by itself, and so can say which batch is its last."""
    return _is(item, "data_loader", "DataLoaderStateMixin")


def host_for(optimizers: Sequence[Any], schedulers: Sequence[Any]) -> Host | None:
    prepared = list(filter(_is_optimizer, optimizers)), list(filter(_is_scheduler, schedulers))
    return AccelerateHost(*prepared) if any(prepared) else None


class AccelerateHost(Host):
    """Steps prepared optimizers, and keeps Accelerate from accumulating or unscaling as well."""

    unscaling_calls = "accelerator.clip_grad_norm_, clip_grad_value_ and unscale_gradients"

    def __init__(self, optimizers: Sequence[Any], schedulers: Sequence[Any] = ()) -> None:
        self._optimizers, self._schedulers = optimizers, schedulers
        ACCELERATE.check_version()
        for optimizer in optimizers:
            ACCELERATE.require(optimizer, "_is_overflow", "optimizer", "scaler")
            ACCELERATE.require(optimizer, "accelerator_state", "gradient_state")
            ACCELERATE.require(optimizer.gradient_state, "sync_gradients", "num_steps")
            _check_engine(optimizer)
        for scheduler in schedulers:
            ACCELERATE.require(scheduler, "scheduler", "step_with_optimizer", "split_batches")
        self._check_accumulation()
        if any(item.step_with_optimizer and not item.split_batches for item in schedulers):
            _warn_of_pace(sys.modules["accelerate.state"].PartialState().num_processes)

    def unwrap(self, item: Any) -> Any:
        if _is_optimizer(item):
            return self.unwrap(item.optimizer)
        return self.unwrap(item.scheduler) if _is_scheduler(item) else super().unwrap(item)

    def step(self, optimizer: Any) -> None:
        """The call goes through the wrapper, since a scheduler built on it watches for that."""
        with ExitStack() as stack:
            wrapper = optimizer
            while _is_optimizer(wrapper):  # preparing an optimizer twice wraps it twice
                stack.enter_context(replaced(wrapper, "scaler", None))
                stack.enter_context(replaced(wrapper.gradient_state, "sync_gradients", True))
                wrapper = wrapper.optimizer
            optimizer.step()

    def scaler(self, given: Any) -> Any:
        """Accelerate's, if it has one."""
        scalers = [item.scaler for item in self._optimizers if item.scaler is not None]
        if not (scalers := [scaler for scaler in scalers if scaler.is_enabled()]):
            return given
        if any(other is not None and other is not scalers[0] for other in (given, *scalers)):
            raise ValueError(
                "The prepared optimizer has Accelerate's loss scaler, and with a second one the "
                "gradients would be unscaled twice. Leave scaler= out, as the gate drives "
                "accelerator.scaler, and prepare all optimizers with one Accelerator."
            )
        return scalers[0]

    def before_decision(self) -> None:
        self._check_accumulation()

    def before_step(self, report: Report) -> None:
        self.mark_skipped(report.skipped)

    def mark_skipped(self, skipped: bool) -> None:
        """Set what ``accelerator.optimizer_step_was_skipped`` says. It has no public setter."""
        for optimizer in self._optimizers:
            optimizer._is_overflow = skipped

    def _check_accumulation(self) -> None:
        for item in (*self._optimizers, *self._schedulers):
            if (steps := item.gradient_state.num_steps) != 1:
                raise ValueError(
                    f"The Accelerator has gradient_accumulation_steps={steps}, so with a gate the "
                    "gradients would be accumulated twice. Set it to 1 (in `accelerate config` "
                    f"too), and give the gate accumulate={steps}."
                )


def _check_engine(optimizer: Any) -> None:
    if engine := _ENGINES.get(optimizer.accelerator_state.distributed_type.name):
        raise ValueError(
            f"Under {engine} the true gradients exist only inside its own step, where gradgate "
            f"cannot measure them or skip. Use DDP or FSDP, or leave the clipping to {engine}."
        )


def _warn_of_pace(processes: int) -> None:
    if processes > 1:
        warn(
            f"Accelerate would step this scheduler {processes} times in each update, once for each "
            "process, but the gate steps it once. Size the schedule in updates, as "
            "gate.total_updates(len(prepared_loader), epochs) does, and say so with "
            "Accelerator(step_scheduler_with_optimizer=False)."
        )


def batches_left(loader: Any, by_length: int | None) -> int | None:
    """With a batch in hand. The loader's word goes before ``len``, which may be a guess."""
    return 1 if loader.end_of_dataloader else None if by_length == 1 else by_length


def check_loader(loader: Any) -> None:
    """Refuse, on every rank alike, a loader that would leave some ranks waiting for the others."""
    if not is_loader(loader):
        return
    ACCELERATE.require(loader, "end_of_dataloader")
    shard = loader.batch_sampler if loader.batch_sampler is not None else loader.sampler
    while shard is not None and not _is(shard, "data_loader", "BatchSamplerShard"):
        shard = getattr(shard, "batch_sampler", None)  # skip_first_batches wraps it
    if shard is None or shard.even_batches or shard.drop_last:
        return
    if shard.split_batches:
        rows = len(getattr(shard.batch_sampler, "sampler", loader.dataset)) % shard.batch_size
        uneven = 0 < rows <= shard.batch_size - shard.batch_size // shard.num_processes
    else:
        uneven = shard.total_length % shard.num_processes != 0
    if uneven:
        raise ValueError(
            "With even_batches=False this loader gives some ranks one batch more than the others, "
            "and they would wait for ever. Leave even_batches=True and keep the padding out of the "
            "loss and of weight=, or give the DataLoader drop_last=True."
        )
