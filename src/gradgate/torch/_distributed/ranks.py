"""The ranks that train a model together, and all that a gate has them communicate."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradgate._core.errors import listing
from gradgate.torch._distributed.ddp import DDPControl
from gradgate.torch._distributed.fsdp import FSDPControl
from gradgate.torch._distributed.status import Phase, Status, checksum, exchange
from gradgate.torch._distributed.watch import Watch
from gradgate.torch._gradients import collectives, layout, wrappers
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._passes import graphs
from gradgate.torch._private_ranks import fsdp2_gathered, is_flat_shard

_ABSENT, _DENSE, _SPARSE = range(3)
_numbers = itertools.count(1)
_ALONE = nullcontext()


class Ranks:
    """Read off the model's wrappers and parameters. In one process nothing communicates.

    Making one changes and sends nothing. With ``alone`` it does not look for other ranks.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        parameters: Sequence[torch.Tensor],
        data_group: Any = None,
        alone: bool = False,
    ) -> None:
        self.device, self.model, self._data_group = parameters[0].device, model, data_group
        found = wrappers.find(model, parameters) if layout.running() and not alone else []
        self.wrapped = bool(found)
        self.groups = wrappers.data_groups(found, data_group)
        """The groups whose ranks see different batches."""
        self.size = math.prod(dist.get_world_size(group) for group in self.groups)
        self._ddp_wrappers = [w for w in found if isinstance(w.module, DistributedDataParallel)]
        others = [w for w in found if not isinstance(w.module, DistributedDataParallel)]
        self.fsdp, self.ddp = FSDPControl(model, others), DDPControl([], averages_itself=False)
        self.flat_shard_groups = self.groups if self.fsdp.moves_gradients else []
        """Those over which FSDP1 has cut the parameters, which do not say so themselves."""
        self.is_controlled = self.has_left_epoch = self._may_be_wrapped = False
        collectives.note_device(self.device)

        rounds = [] if alone else layout.rounds(parameters, model)
        spanned = [*self.groups, *layout.distinct_groups(rounds)]
        self.spans_ranks, self._spanned = bool(spanned), spanned
        self.watch: Watch | None = None
        """For a gate that has other ranks."""
        self.model_groups = [
            g for g in spanned[len(self.groups) :] if not _overlaps(g, self.groups)
        ]
        """The groups whose ranks see the same batches, and hold different parts of the model."""
        self.leads = all(dist.get_rank(group) == 0 for group in spanned)
        self.place = [dist.get_rank(), dist.get_world_size()] if spanned else [0, 1]
        self.shares_divisor = bool(self.groups) and bool(self.fsdp or not self._ddp_wrappers)
        """Whether any backward pass may add the ranks' gradients. Under DDP the gate says which."""
        modules = model.modules() if self.groups else ()
        self._norms = [m for m in modules if isinstance(m, torch.nn.SyncBatchNorm)]
        self.lockstep = bool(self.groups) and bool(self.fsdp or self._norms)
        """Whether every micro-batch communicates, so that all ranks need as many."""
        self._ddp_spans_all = all(
            dist.get_world_size(wrapper.groups[0]) == self.size for wrapper in self._ddp_wrappers
        )
        self._first_active = self._number = 0
        self._parameters, self._trained_differ = parameters, False

    def take_control(self, parameters: Sequence[torch.Tensor], has_wide_sums: bool) -> None:
        """From now on the gate tells DDP when to reduce, and averages what no wrapper has."""
        for wrapper in self._ddp_wrappers if self._data_group is not None else ():
            _check_same_ranks(wrapper.groups[0], self._data_group)
        if layout.running():
            wrappers.refuse_gathered(self.model, parameters)
        if not self.groups and layout.running() and dist.get_world_size() > 1:
            wrappers.refuse_outer_wrapper(parameters)
            self._may_be_wrapped = True
            if not self.spans_ranks:
                wrappers.note_that_none_was_found(self.model)
        if self.spans_ranks:
            self.watch = Watch(self._spanned)
            self.watch.add_model(self.fsdp.is_in_pass, self._norms)
            self.fsdp.surround_gathers(self.watch.explaining)
        # With wide sums DDP would average only the last micro-batch, and in a smaller group only
        # over some ranks.
        averages_itself = has_wide_sums or not self._ddp_spans_all
        self.ddp = DDPControl([wrapper.module for wrapper in self._ddp_wrappers], averages_itself)
        self.is_controlled = True

    def belong_to(self, gate: object) -> None:
        """Called by the gate's constructor, whose caller is noted."""
        if self.watch is not None:
            self.watch.add_gate(gate, sys._getframe(2).f_code)

    def restore(self) -> None:
        """Hand the wrappers back as they were found."""
        self.ddp.restore()
        self.fsdp.surround_gathers(None)

    def before_window(self, parameters: Sequence[torch.Tensor]) -> None:
        """A model may have been wrapped since the gate was made."""
        if self._may_be_wrapped:
            wrappers.refuse_outer_wrapper(parameters)
            self._may_be_wrapped = False
        if self.ddp:
            self.ddp.refuse_join()

    def together(self, meets: bool = False) -> AbstractContextManager[None]:
        """As ``Watch.together``."""
        return _ALONE if self.watch is None else self.watch.together(meets)

    def in_lockstep(self) -> AbstractContextManager[None]:
        """Around what leads up to a pass. Where passes communicate, no rank can leave one out."""
        return self.together() if self.watch and self.passes_meet else _ALONE

    def in_pass(self, reduces: bool = False) -> AbstractContextManager[None]:
        """Around a forward or backward pass. If it fails, call ``after_failed_pass``."""
        return self.watch.waiting() if self.watch and (reduces or self.passes_meet) else _ALONE

    @property
    def passes_meet(self) -> bool:
        """Whether every pass has collectives."""
        return self.lockstep or bool(self.model_groups)

    def after_failed_pass(self, error: BaseException, reduces: bool = False) -> None:
        """Leave no rank in the pass's collectives, or raise. ``reduces`` is as DDP was told."""
        if (watch := self.watch) is None:
            return self.fsdp.recover() if self.fsdp else None
        if self.passes_meet and not watch.after_failure(error):
            watch.enter()  # which raises the reason
        try:
            if self.fsdp:
                self.fsdp.recover()
            elif reduces:
                with watch.waiting():
                    self.ddp.finish_failed_backward()
        except BaseException as second:
            if not self.fsdp:  # which has failed on all ranks
                watch.give_up_after(second)
            raise
        return None

    def enter(self) -> None:
        if self.watch is not None:
            self.watch.enter()

    def leave(self, error: BaseException | None = None, for_good: bool = False) -> None:
        """This rank may not come back to its gate. If others go on waiting for it, they raise."""
        if self.watch is not None:
            self.watch.leave(error, for_good)

    @contextmanager
    def attending(self) -> Iterator[None]:
        self.enter()
        try:
            yield
        except GeneratorExit:  # an old loop may be collected at any time
            raise
        except BaseException as error:
            self.leave(error)
            raise

    def agree(self, ours: Status) -> Status:
        """Exchange the ranks' status, and raise on all of them if they cannot go on together."""
        self.ddp.refuse_join()
        will_reduce = ours.before_backward and self.ddp.armed
        number = self._number or -next(_numbers)
        trained = checksum(bytes(map(attrgetter("requires_grad"), self._parameters)))
        ours = ours._replace(will_reduce=will_reduce, gate=number, trained=trained)
        status = exchange(ours, self.groups)
        self._check_same_gate(status.gate)
        self._trained_differ = len(set(status.trained.tolist())) > 1
        if status.before_backward.any() and not status.will_reduce.all():
            if self.ddp.records_static_graph and status.will_reduce.any():
                raise RuntimeError(
                    "With static_graph=True, DDP's first backward pass needs all ranks, and one "
                    "has none. Give each rank at least one batch, or remove static_graph."
                )
            self.ddp.cancel()  # so that the gate averages, once all ranks are there
        if status.any_in(Phase.STUCK):
            if ours.phase == Phase.STUCK:
                return status
            raise RuntimeError(
                "Another rank's optimizer failed, and its loop went on without finishing that "
                "update, so the replicas differ. Load the last checkpoint on all ranks."
            )
        if status.any_in(Phase.HOLD) and status.any_in(Phase.BATCH, Phase.CLOSE, Phase.FLUSH):
            raise RuntimeError(
                "Some ranks are starting a window in train() or update(), and others are not. Call "
                "update() equally often on all ranks, with [] where a rank has no batches."
            )
        if self.lockstep and status.any_in(Phase.FLUSH) and status.any_in(Phase.BATCH, Phase.CLOSE):
            raise uneven_batches()
        counts = status.parameters[status.parameters > 0]
        if counts.size and counts.min() != counts.max():
            raise ValueError(
                f"The ranks' optimizers hold from {counts.min():.0f} to "
                f"{counts.max():.0f} parameters. Give them the same ones on every rank, "
                "frozen ones included."
            )
        return status

    def agree_on_epoch(self, batches: int | None) -> tuple[float, float]:
        """The least and the greatest of the ranks' numbers of batches, with -1 for unknown."""
        if self.has_left_epoch and self.watch:  # or the others may be in a pass's collectives
            self.watch.wait_until_all_have_left()
        status = self.agree(Status(Phase.BATCH, batches=-1 if batches is None else batches))
        return status.batches.min(), status.batches.max()

    def agree_on_batch(self, last: bool) -> None:
        """An epoch's last batch closes its window, so it must be the last on all ranks."""
        if len(set(self.agree(Status(Phase.BATCH, batches=last)).batches)) > 1:
            raise uneven_batches()

    def note_active(self, active: Any) -> None:
        """For each rank, whether it has a batch in this window."""
        self._first_active = int(active.argmax()) if self._ddp_spans_all else 0

    def before_step(self) -> None:
        """Do the collectives of DDP's next forward pass now, while all ranks are sure to be here.

        The buffers are those of rank 0, as under DDP alone, unless it has run out of batches.
        """
        self.ddp.rebuild_buckets()
        self.ddp.broadcast_buffers(self._first_active)

    def _check_same_gate(self, gates: Any) -> None:
        """A gate gets its number in its first exchange, to which each rank brings a new one."""
        if (gates < 0).all():
            self._number = -gates.min()
        elif gates.min() != gates.max():
            raise RuntimeError(
                "The ranks are in the updates of different gates, as happens when one runs out of "
                "batches first. With several gates, give each rank as many batches, and call the "
                "gates in the same order on all."
            )

    def after_backward(self, reduced: bool) -> None:
        self.ddp.after_backward(reduced)
        self.fsdp.after_backward()

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        for group in self.groups:
            collectives.all_reduce(values, dist.ReduceOp.SUM, group)
        return values

    def leaves(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The tensors that a backward pass may give gradients to, as far as they are known."""
        return [*parameters, *fsdp2_gathered(self.model)]

    def backward_with_zeros(
        self,
        losses: Sequence[torch.Tensor],
        parameters: Sequence[torch.Tensor],
        options: Mapping[str, Any],
    ) -> None:
        """For a micro-batch of no weight: the other ranks may be waiting for its backward pass."""
        if self.groups:
            graphs.backward_with_zeros(losses, self.leaves(parameters), options)

    def average(
        self,
        parameters: Sequence[torch.Tensor],
        sums: list[torch.Tensor | None],
        dtype_of: Callable[[torch.Tensor], torch.dtype],
    ) -> list[torch.Tensor | None]:
        """``sums``, averaged in place where no wrapper has done so, and made where absent."""
        self._parameters = parameters
        if self.fsdp:
            self.fsdp.average_replicas(dict(zip(map(id, parameters), sums, strict=True)))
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
        if self._trained_differ:
            self._refuse_frozen_on_some([parameters[i] for i in left], kinds)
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

    def _refuse_frozen_on_some(self, parameters: Sequence[torch.Tensor], kinds: list[int]) -> None:
        """A rank leaves what it has frozen out of the average, so the ranks' sizes would differ."""
        left_out = [
            not (kind or p.requires_grad) for p, kind in zip(parameters, kinds, strict=True)
        ]
        both = collectives.all_reduce_max(kinds + left_out, self.groups, self.device)
        if both.view(2, -1).all(0).any():
            raise ValueError(
                "A parameter is frozen on some ranks, and has a gradient on others. Change "
                "requires_grad on all ranks at the same update, as in on_update."
            )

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


def _overlaps(group: Any, others: Sequence[Any]) -> bool:
    """Whether ``group`` has a rank besides this one in common with any of the others."""
    ranks = set(dist.get_process_group_ranks(group))
    return any(len(ranks.intersection(dist.get_process_group_ranks(g))) > 1 for g in others)


def _kind(total: torch.Tensor | None) -> int:
    return _ABSENT if total is None else _SPARSE if total.is_sparse else _DENSE
