"""What can be read off a learning-rate scheduler."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch.distributed as dist
from torch.optim.lr_scheduler import LRScheduler

from gradgate.torch._gradients import layout
from gradgate.torch._gradients.wrappers import living
from gradgate.torch._watch.events import LoaderRun

_LENGTHS = ("T_max", "total_steps", "total_iters", "num_training_steps", "t_total", "max_steps")


def schedulers_of(optimizer: Any) -> list[Any]:
    """One may have been given a wrapper of the optimizer. The search is slow."""

    def is_ours(scheduler: Any) -> bool:
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
        return groups is optimizer.param_groups and "last_epoch" in vars(scheduler)

    return living(LRScheduler, is_ours)


def counts_micro_batches(scheduler: Any, window: int, epoch: LoaderRun | None) -> bool:
    """Whether its length is whole epochs of micro-batches, or just those that have run."""
    if (length := _length_of(scheduler)) is None or scheduler.last_epoch > length:
        return False
    has_just_ended = length - scheduler.last_epoch <= window
    return has_just_ended or any(length % batches == 0 for batches in _batches_in(epoch))


def _length_of(scheduler: Any) -> int | None:
    """The number of steps for which it was made, if it or its function names that."""
    settings = dict(vars(scheduler))
    for function in settings.get("lr_lambdas", ())[:1]:
        settings |= getattr(function, "keywords", {})
        if inspect.isfunction(function):
            names = inspect.getclosurevars(function)
            settings |= {**names.globals, **names.nonlocals}
    return next((settings[name] for name in _LENGTHS if type(settings.get(name)) is int), None)


def _batches_in(epoch: LoaderRun | None) -> set[int]:
    """With or without a short last batch, and with or without a share for each rank."""
    if epoch is None or not epoch.rows or not epoch.batch_size:
        return set()
    ranks = dist.get_world_size() if layout.running() else 1
    batches = [epoch.rows / epoch.batch_size / each for each in (1, ranks)]
    return {rounded(each) for each in batches for rounded in (math.floor, math.ceil)} - {0}
