"""What ``accelerator.prepare`` returns: wrappers that would each do a part of the gate's work.

Accelerate is never imported here. Unless the user has imported it, nothing can be prepared.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from gradgate._core.errors import warn

# These reduce the gradients, or keep them, where only their own step can get at them.
_ENGINES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def _is(item: Any, module: str, name: str) -> bool:
    return isinstance(item, getattr(sys.modules.get(f"accelerate.{module}"), name, ()))


def _is_optimizer(item: Any) -> bool:
    return _is(item, "optimizer", "AcceleratedOptimizer")


def _is_scheduler(item: Any) -> bool:
    return _is(item, "scheduler", "AcceleratedScheduler")


def is_loader(item: Any) -> bool:
    """Whether this loader looks ahead by itself, and so can say which batch is its last."""
    return _is(item, "data_loader", "DataLoaderStateMixin")


def unwrapped(item: Any) -> Any:
    """The optimizer or scheduler that was prepared. Anything else is returned as it is."""
    if _is_optimizer(item):
        return unwrapped(item.optimizer)
    return unwrapped(item.scheduler) if _is_scheduler(item) else item


def step(optimizer: Any) -> None:
    """Step on gradients that are already unscaled.

    The call goes through the wrapper, since a scheduler that was built on it watches for that.
    """
    if not _is_optimizer(optimizer):
        optimizer.step()
        return
    shared = optimizer.gradient_state
    found = optimizer.scaler, shared.sync_gradients
    optimizer.scaler, shared.sync_gradients = None, True
    try:
        optimizer.step()
    finally:
        optimizer.scaler, shared.sync_gradients = found


def mark_skipped(optimizer: Any, skipped: bool) -> None:
    """Set what ``accelerator.optimizer_step_was_skipped`` says. It has no public setter."""
    optimizer._is_overflow = skipped


def is_unscaled(optimizer: Any) -> bool:
    """Whether the scaler has unscaled these gradients since its last update. It cannot be asked."""
    return id(unwrapped(optimizer)) in getattr(optimizer.scaler, "_per_optimizer_states", ())


def check_engine(optimizer: Any) -> None:
    if engine := _ENGINES.get(optimizer.accelerator_state.distributed_type.name):
        raise ValueError(
            f"Under {engine} the true gradients exist only inside its own step, where gradgate "
            f"cannot measure them or skip. Use DDP or FSDP, or leave the clipping to {engine}."
        )


class Prepared:
    """Those of a gate's optimizers and schedulers that Accelerate has wrapped: often none."""

    def __init__(self, optimizers: Sequence[Any], schedulers: Sequence[Any]) -> None:
        self._optimizers = list(filter(_is_optimizer, optimizers))
        self._schedulers = list(filter(_is_scheduler, schedulers))
        for optimizer in self._optimizers:
            check_engine(optimizer)
        self._check_accumulation()
        if any(item.step_with_optimizer and not item.split_batches for item in self._schedulers):
            _warn_of_pace(sys.modules["accelerate.state"].PartialState().num_processes)

    def scaler(self, given: Any) -> Any:
        """The one scaler for the gate to drive: Accelerate's, if it has one."""
        own = [item.scaler for item in self._optimizers if item.scaler is not None]
        if not (own := [scaler for scaler in own if scaler.is_enabled()]):
            return given
        if any(other is not None and other is not own[0] for other in (given, *own)):
            raise ValueError(
                "The prepared optimizer has Accelerate's loss scaler, and with a second one the "
                "gradients would be unscaled twice. Leave scaler= out, as the gate drives "
                "accelerator.scaler, and prepare all optimizers with one Accelerator."
            )
        return own[0]

    def check(self) -> None:
        """Before an update: that Accelerate has done none of it."""
        self._check_accumulation()
        if any(map(is_unscaled, self._optimizers)):
            raise RuntimeError(
                "Accelerate has unscaled these gradients, and the gate would unscale them twice. "
                "Remove accelerator.clip_grad_norm_, clip_grad_value_ and unscale_gradients from "
                "the loop, and give the gate clip=."
            )

    def note(self, skipped: bool) -> None:
        for optimizer in self._optimizers:
            mark_skipped(optimizer, skipped)

    def _check_accumulation(self) -> None:
        for item in (*self._optimizers, *self._schedulers):
            if (steps := item.gradient_state.num_steps) != 1:
                raise ValueError(
                    f"The Accelerator has gradient_accumulation_steps={steps}, so with a gate the "
                    "gradients would be accumulated twice. Set it to 1 (in `accelerate config` "
                    f"too), and give the gate accumulate={steps}."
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
