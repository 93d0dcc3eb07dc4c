"""The Trainer's open window: its micro-batches, and what they come to over all ranks."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from gradgate.torch._gate.parts import Parts
from gradgate.torch._guards.shares import SPREAD_LENGTH
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._passes import graphs
from gradgate.torch._private_ranks import fsdp2_gathered
from gradgate.transformers._private import LossCall
from gradgate.transformers._sums import ClosedWindow, TrainerTotals
from gradgate.transformers._weights import Run, Share, Weigher, as_it_is_now, labels_at_most
from gradgate.transformers._wide import WideSums


class TrainerWindow:
    def __init__(self, trainer: Any, parts: Parts) -> None:
        self._trainer, self._parts = trainer, parts
        self._weigher, self._wide = Weigher(trainer, parts), WideSums(parts.parameters, trainer)
        self.start()

    def start(self) -> None:
        self.losses: list[torch.Tensor] = []
        """What each ``training_step`` has returned: its share of this rank's loss."""
        self.closed: ClosedWindow | None = None
        self._batches: list[tuple[Any, Any]] = []
        self._dropped: list[int] = []
        self._length = 1
        self._weigher.start_window()

    def before_batch(self, inputs: Any, total: Any) -> None:
        """``total`` is the Trainer's count of the window's labels, if it has one."""
        if not self.losses:
            self._length = self._trainer.current_gradient_accumulation_steps
            self._parts.shares.start_window()
        self._parts.before_forward(opens_window=not self.losses)
        self._batches[len(self.losses) :] = [(as_it_is_now(inputs), total)]
        if self._trainer.accelerator.sync_gradients:  # this pass averages over the ranks
            self._wide.put_back()

    def weigh(self, call: LossCall, run: Run) -> Any:
        return self._weigher.weigh(len(self.losses), self._length, call, run)

    def backward(self, call: partial[Any]) -> None:
        loss, model = call.args[0], self._trainer.model
        with self._measuring():
            if not self._parts.skips.drops or loss.isfinite().all():
                call()
                return
            self._dropped.append(len(self.losses))
            if self._trainer.accelerator.num_processes > 1:  # the others wait for this pass
                graphs.backward_with_zeros(
                    [loss], [*model.parameters(), *fsdp2_gathered(model)], {}
                )

    def after_batch(self, loss: torch.Tensor) -> None:
        self._parts.traces.note_batch(opens_window=not self.losses)
        if len(self.losses) in self._dropped:
            self._parts.traces.after_batch(may_drop=True, is_dropped=True)
        self.losses.append(loss.detach().float().reshape(()))
        if not self._trainer.accelerator.sync_gradients:
            self._wide.take(self._length)

    def close(self) -> ClosedWindow:
        """One collective, whose result stays on the device."""
        self._wide.put_back()
        losses = torch.stack(self.losses)
        dtype = backend_on(losses.device).dtype
        zero = losses.new_zeros((), dtype=dtype)
        is_weighed = self._weigher.has_weighed
        may_scale = is_weighed or self._parts.skips.drops
        parts, corrections = zero + self._length, zero + self._weigher.has_rescaled
        if may_scale or self._weigher.has_undecided:
            shares = list(map(self._share, range(len(losses))))
            kept = [share for index, share in enumerate(shares) if index not in self._dropped]
            parts = sum((share.part for share in kept), zero)
            corrections = sum((share.is_corrected for share in kept), corrections)
        else:
            parts = parts * ~self._is_empty(losses)
        finite = losses.nan_to_num(0.0, 0.0, 0.0) if self._dropped else losses
        ours = TrainerTotals(
            finite.sum().to(dtype), parts / self._length, zero + len(self._dropped), corrections
        )
        accelerator = self._trainer.accelerator
        spread = self._parts.shares.spread()
        spread = zero.repeat(SPREAD_LENGTH) if spread is None else spread.to(zero)
        both = accelerator.reduce(torch.cat([torch.stack(ours), spread]), "sum")
        sums, spread = TrainerTotals._make(both[: len(ours)]), both[len(ours) :]
        ranks = accelerator.num_processes
        # What the Trainer has divided by itself is whole, unless it is empty or has lost a batch.
        share = (sums.share / ranks).where((sums.drops > 0) | (sums.share == 0) | is_weighed, 1.0)
        totals = torch.stack(sums._replace(loss=sums.loss / ranks, share=share))
        self.closed = ClosedWindow(losses, tuple(self._dropped), totals, spread, ranks, may_scale)
        return self.closed

    def _is_empty(self, losses: torch.Tensor) -> torch.Tensor:
        """Whether a window that was left alone has no labels, and no loss without them."""
        counts = [labels_at_most(*batch) for batch in self._batches]
        has_none = torch.stack([count.to(losses.device) for count in counts]) == 0
        return (has_none & (losses.isnan() | (losses == 0))).all()

    def _share(self, position: int) -> Share:
        return self._weigher.share(position, *self._batches[position])

    def _measuring(self) -> AbstractContextManager[None]:
        """For ``health=``, which divides each gradient by what its loss was multiplied by."""
        if not self._parts.health.is_due:
            return nullcontext()
        weight, part, _ = self._share(position := len(self.losses))
        shares, scale = [float(part) / self._length], self._parts.scale.current()
        return self._parts.health.measuring(position, float(weight), shares, scale)
