"""The reduce stage, over the data-parallel ranks. In one process nothing communicates."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradgate._core.errors import listing
from gradgate.torch._gradients import collectives, layout, wrappers
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._private import fsdp2_gathered, is_flat_shard
from gradgate.torch._update.ddp import DDPControl
from gradgate.torch._update.fsdp import FSDPControl
from gradgate.torch._update.status import Phase, Status, exchange

_ABSENT, _DENSE, _SPARSE = range(3)


class DataParallel:
    """The ranks that see different batches. What no wrapper has averaged is averaged here."""

    def __init__(
        self,
        model: torch.nn.Module,
        parameters: Sequence[torch.Tensor],
        data_group: Any,
        widens: bool,
    ) -> None:
        self.device, self._model = parameters[0].device, model
        found = wrappers.find(model, parameters) if layout.running() else []
        self.wrapped = bool(found)
        self.groups = wrappers.data_groups(found, data_group)
        self.size = math.prod(dist.get_world_size(group) for group in self.groups)
        ddp = [w for w in found if isinstance(w.module, DistributedDataParallel)]
        # With wide sums DDP would average only the last micro-batch, and in a smaller group only
        # over some ranks.
        partial = any(dist.get_world_size(w.groups[0]) != self.size for w in ddp)
        self.ddp = DDPControl([wrapper.module for wrapper in ddp], widens or partial)
        self.fsdp = FSDPControl(model, [w for w in found if not any(w is d for d in ddp)])
        self.shares_divisor = bool(self.groups) and bool(self.fsdp or not self.ddp)
        """Whether any backward pass may add the ranks' gradients. Under DDP the gate says which."""
        self.lockstep = bool(self.groups) and (
            bool(self.fsdp) or any(isinstance(m, torch.nn.SyncBatchNorm) for m in model.modules())
        )
        """Whether every micro-batch communicates, so that all ranks need as many."""
        for wrapper in ddp if data_group is not None else ():
            _check_same_ranks(wrapper.groups[0], data_group)

        spanned = [*self.groups, *layout.distinct_groups(layout.rounds(parameters, model))]
        self.spans_ranks = bool(spanned)
        self.leads = all(dist.get_rank(group) == 0 for group in spanned)
        self.place = [dist.get_rank(), dist.get_world_size()] if spanned else [0, 1]
        if not spanned and layout.running() and dist.get_world_size() > 1:
            wrappers.note_that_none_was_found(model)

    def agree(
        self, phase: Phase, parameters: int, has_window: bool, divisor: float, before_backward: bool
    ) -> Status:
        """Exchange the ranks' status, and raise on all of them if they cannot go on together."""
        armed = before_backward and self.ddp.armed
        ours = Status.of(
            phase,
            parameters,
            has_window=has_window,
            before_backward=before_backward,
            will_reduce=armed,
            divisor=divisor,
        )
        status = exchange(ours, self.groups)
        if status.will_not_reduce and status.before_backward:
            self.ddp.cancel()  # so that the gate averages, once all ranks are there
            self.ddp.synced = False
        if status.stuck and phase != Phase.STUCK:
            raise RuntimeError(
                "Another rank's optimizer failed, and its loop went on without finishing that "
                "update, so the replicas differ. Load the last checkpoint on all ranks."
            )
        if self.lockstep and status.flushing and (status.in_batch or status.closing):
            raise uneven_batches()
        if status.min_count != status.max_count:
            raise ValueError(
                f"The ranks' optimizers hold from {status.min_count:.0f} to {status.max_count:.0f} "
                "parameters. Give them the same ones on every rank, frozen ones included."
            )
        return status

    def agree_on_epoch(self, batches: int | None) -> tuple[float, float]:
        """The least and the greatest of the ranks' numbers of batches, with -1 for unknown."""
        status = exchange(Status.of(Phase.BATCH, -1 if batches is None else batches), self.groups)
        return status.min_count, status.max_count

    def after_backward(self, reduced: bool) -> None:
        self.ddp.after_backward(reduced)
        self.fsdp.after_backward()

    def after_window(self, failed: bool) -> None:
        if failed:
            self.ddp.cancel()
        self.ddp.synced = False

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        for group in self.groups:
            collectives.all_reduce(values, dist.ReduceOp.SUM, group)
        return values

    def backward_with_zeros(
        self, loss: torch.Tensor, parameters: Sequence[torch.Tensor], options: Mapping[str, Any]
    ) -> None:
        """Run the backward pass that a wrapper's other ranks wait for, but add zeros.

        Multiplying by 0 would not do: the gradients of a mean over nothing are NaN.
        """
        if not (self.groups and loss.requires_grad):
            return
        # Reentrant checkpointing hides parameters from the graph.
        known = [*parameters, *fsdp2_gathered(self._model)]
        leaves = {*_leaves(loss), *(p for p in known if p.requires_grad)}
        hooks = [leaf.register_hook(_zeros) for leaf in leaves]
        try:
            loss.backward(torch.zeros_like(loss), **options)
        finally:
            for hook in hooks:
                hook.remove()

    def average(
        self,
        parameters: Sequence[torch.Tensor],
        sums: list[torch.Tensor | None],
        dtype_of: Callable[[torch.Tensor], torch.dtype],
    ) -> list[torch.Tensor | None]:
        """``sums``, averaged in place where no wrapper has done so, and made where absent."""
        done = (
            self.fsdp.reduced_ids | self.ddp.reduced_ids
            if self.ddp.synced
            else self.fsdp.reduced_ids
        )
        left = [
            index
            for index, parameter in enumerate(parameters if self.groups else ())
            if id(parameter) not in done and not is_flat_shard(parameter)
        ]
        if not left:
            return sums
        kinds = [_kind(sums[i]) for i in left]
        anywhere = collectives.all_reduce_max(kinds, self.groups, self.device)
        # Only a rank that lacks a gradient has to wait, to learn whether another has it.
        if any(sums[i] is None and parameters[i].requires_grad for i in left):
            for i, kind in zip(left, anywhere.tolist(), strict=True):
                if sums[i] is None and kind != _ABSENT:
                    zeros = torch.zeros_like(parameters[i], dtype=dtype_of(parameters[i]))
                    sums[i] = zeros.to_sparse(1) if kind == _SPARSE else zeros
        for group in self.groups:
            copies = layout.copied_across(group, [sums[i] for i in left if sums[i] is not None])
            tensors = [local(total) for total in copies]
            collectives.all_reduce_sum(tensors, group, divisor=dist.get_world_size(group))
        return sums

    def check_place(self, saved: Sequence[int]) -> None:
        if list(saved) != self.place:
            raise ValueError(
                f"This state dict holds the open window of rank {saved[0]} of {saved[1]}, and this "
                f"is rank {self.place[0]} of {self.place[1]}. Save and load one for each rank, or "
                "save just after an update, when the state is the same on all."
            )


def uneven_batches() -> RuntimeError:
    return RuntimeError(
        "Some ranks have run out of batches before the others, and under FSDP or SyncBatchNorm "
        "every batch needs all ranks. Give each rank as many, as DistributedSampler does, or pad "
        "the short ones with batches of weight 0."
    )


def _check_same_ranks(group: Any, data_group: Any) -> None:
    ours, theirs = map(dist.get_process_group_ranks, (data_group, group))
    if not set(theirs) <= set(ours):
        raise ValueError(
            f"DDP averages over the ranks {listing(theirs)}, but data_group= has {listing(ours)}. "
            "Leave data_group= out, or give both the same group."
        )


def _kind(total: torch.Tensor | None) -> int:
    return _ABSENT if total is None else _SPARSE if total.is_sparse else _DENSE


def _zeros(grad: torch.Tensor | None) -> torch.Tensor | None:
    return None if grad is None else torch.zeros_like(grad)


def _leaves(loss: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensors that ``loss`` gives gradients to. Under FSDP these are not the optimizer's."""
    seen, stack = set(), [loss.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
