"""The reduce stage, over the data-parallel ranks. In one process nothing communicates."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradgate.torch._gradients import collectives, layout, wrappers
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._private import fsdp2_gathered, is_flat_shard

_ABSENT, _DENSE, _SPARSE = range(3)


class DataParallel:
    """Wrappers average the gradients when they are asked to. Whatever they leave is done here."""

    def __init__(
        self,
        model: torch.nn.Module,
        parameters: Sequence[torch.Tensor],
        data_group: Any,
        widens: bool,
    ) -> None:
        self.device = parameters[0].device
        found = wrappers.find(model, parameters) if layout.running() else []
        self.wrapped = bool(found)
        self.groups = wrappers.data_groups(found, data_group)
        self.size = math.prod(dist.get_world_size(group) for group in self.groups)
        self._ddp = {
            w.module: w.module.require_backward_grad_sync
            for w in found
            if isinstance(w.module, DistributedDataParallel)
        }
        self._in_ddp = {id(p) for module in self._ddp for p in module.parameters()}
        self._in_fsdp = {id(p) for w in found if w.module not in self._ddp for p in w.parameters}
        # With buffers, DDP would average only the last micro-batch. And its record of the used
        # parameters is wrong after a flush or a load, so that it fails or leaves some out.
        self._never_sync = widens or any(module.find_unused_parameters for module in self._ddp)
        self._model = model
        self._started = self.synced = False

        spanned = [*self.groups, *layout.distinct_groups(layout.rounds(parameters, model))]
        self.spans_ranks = bool(spanned)
        self.leads = all(dist.get_rank(group) == 0 for group in spanned)
        self.place = [dist.get_rank(), dist.get_world_size()] if spanned else [0, 1]
        if not spanned and layout.running() and dist.get_world_size() > 1:
            wrappers.note_that_none_was_found(model)

    def set_ddp_sync(self, closing: bool) -> None:
        for module in self._ddp:
            # A static graph is recorded in the first backward pass, which must be a synced one.
            recording = module.static_graph and not self._started
            module.require_backward_grad_sync = recording or (closing and not self._never_sync)

    def note_backward(self) -> None:
        if self._ddp:
            self._started = True
            # DDP sets this in forward, to whether the backward pass will be synced.
            self.synced = all(module.require_forward_param_sync for module in self._ddp)

    def restore(self) -> None:
        for module, found in self._ddp.items():
            module.require_backward_grad_sync = found

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        for group in self.groups:
            dist.all_reduce(values, group=group)
        return values

    def agree_on_weight(self, weight: float) -> float | None:
        """The ranks' mean weight. It is asked for only until there is one."""
        return self._exchange(weight, asking=True, has_window=True)[2]

    def any_has_window(self, has_window: bool) -> tuple[bool, float | None]:
        """Whether any rank has a window, and any weight that they agreed on meanwhile."""
        agreed = None
        while self.groups:
            asked, anywhere, mean = self._exchange(0.0, asking=False, has_window=has_window)
            agreed = agreed or mean
            if not asked:
                return anywhere, agreed
        return has_window, None

    def _exchange(
        self, weight: float, asking: bool, has_window: bool
    ) -> tuple[bool, bool, float | None]:
        """One collective for both questions, so a rank with no batch at all can answer either."""
        local_values = backend_on(self.device).array([weight, weight > 0, asking, has_window])
        total, having, asked, windows = self.sum(local_values).tolist()
        return asked > 0, windows > 0, total / having if having else None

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
        synced, self.synced = self.synced and not self._never_sync, False
        done = self._in_fsdp | self._in_ddp if synced else self._in_fsdp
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
