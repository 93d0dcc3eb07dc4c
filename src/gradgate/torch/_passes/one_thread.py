"""Keeping a pass on the calling thread, where a dispatch mode sees all of its operators."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import DataParallel
from torch.utils.checkpoint import checkpoint

_SCATTER = DataParallel.scatter


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Backward runs on this thread, and ``nn.DataParallel`` runs its chunks in turn on one GPU.

    Autograd numbers its nodes for each thread, so a device's thread would repeat the numbers of
    the forward pass. DataParallel is changed in its class, since a host may keep it out of sight.
    """
    methods = {"scatter": _scatter, "replicate": _replicate, "parallel_apply": _apply_in_turn}
    with ExitStack() as stack:
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        for name, method in methods.items():
            stack.callback(setattr, DataParallel, name, getattr(DataParallel, name))
            setattr(DataParallel, name, method)
        yield


def _scatter(wrapper: Any, inputs: Any, kwargs: Any, device_ids: Sequence[Any]) -> Any:
    return _SCATTER(wrapper, inputs, kwargs, [device_ids[0]] * len(device_ids))


def _replicate(_: Any, module: torch.nn.Module, device_ids: Sequence[Any]) -> list[Any]:
    """Real replicas have no names, and NCCL sums their gradients where no mode sees it."""
    return [module] * len(device_ids)


def _apply_in_turn(_: Any, modules: Sequence[Any], inputs: Any, kwargs: Any) -> list[Any]:
    """With checkpoints, so that the GPU holds one chunk's activations, as it does in training."""
    return [
        checkpoint(partial(_call, module), args, keywords, use_reentrant=False)
        for module, args, keywords in zip(modules, inputs, kwargs, strict=True)
    ]


def _call(module: torch.nn.Module, args: Any, keywords: Any) -> Any:
    return module(*args, **keywords)
