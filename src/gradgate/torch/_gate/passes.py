"""One window's passes, and running them again without the bad batches or in smaller pieces."""

from __future__ import annotations

import gc
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from gradgate._core.errors import warn
from gradgate._core.record import Record
from gradgate._core.report import Report
from gradgate._core.windows import FixedLength
from gradgate.torch._distributed.status import first_given, gather
from gradgate.torch._gate.batches import HeldBatch, checked_losses
from gradgate.torch._gate.loop import UpdateLoop
from gradgate.torch._gate.plan import Plan, Planner, failed_elsewhere, sorted_keys
from gradgate.torch._gate.splitting import Piece, Splitter, is_out_of_memory
from gradgate.torch._gate.window import Shares, Term, Window, loss_value
from gradgate.torch._passes import graphs
from gradgate.torch._passes.random_state import RandomState
from gradgate.torch._passes.rows import disposable

_UNTIL_TOLD = FixedLength(sys.maxsize)


class _RunAgain(Exception):
    """Takes a decision back, before it has changed anything."""

    def __init__(self, record: Record) -> None:
        self.record = record


class Job(NamedTuple):
    """What all windows of one call of ``Gate.train`` or ``Gate.update`` share."""

    loop: UpdateLoop
    loss_of: Callable[[Any], Any]
    weighted: bool
    splitter: Splitter
    planner: Planner

    @property
    def may_repeat(self) -> bool:
        """Whether a batch may be run more than once."""
        return self.splitter.enabled or self.loop.skips.drops or self.loop.explainer is not None


class HeldWindow:
    """One window, from its first pass to its update. If that fails, nothing has changed."""

    def __init__(
        self,
        job: Job,
        held: list[HeldBatch],
        plan: Plan,
        start: RandomState,
        from_loader: bool,
    ) -> None:
        self._job, self._loop = job, job.loop
        self._held, self._plan, self._from_loader = held, plan, from_loader
        self._start, self._devices = start, start.devices
        self.is_empty = not plan.passes
        self._window: Window | None = None
        self._piece: Piece | None = None
        self._keys: list[Any] | None = None
        self._error: Exception | None = None
        self._bad_losses: list[int] = []
        self._probed = self._has_run = self._was_cut = False
        self._last_random_state: RandomState | None = None

    def run(self) -> Report:
        loop = self._loop
        limit = replace(loop.split_limit)
        loop.buffers.mark()
        if loop.explainer is not None:
            loop.explainer.forget()
        try:
            while True:
                self._fill()
                try:
                    return loop.update()
                except _RunAgain as again:
                    record = again.record
                loop.ranks.ddp.rebuild_buckets()
                self._drop(record)
        except BaseException:
            if self._window is None or not self._window.decided:
                self._start_again()
                self._start.restore()
                vars(loop.split_limit).update(vars(limit))
            raise
        finally:
            self._error = self._window = None  # they refer back to this object

    def _fill(self) -> None:
        """Leave the window's sums, or else have all ranks fail when they close it."""
        ranks = self._loop.ranks
        try:
            self._in_memory(self._run_batches)
        except Exception as error:
            if not ranks.groups or ranks.fsdp:
                raise
            self._error, window = error, self._window or self._open()
            self._loop.source.window, window.failed = window, True
        if self._last_random_state is not None:
            self._last_random_state.restore()
        elif self._job.may_repeat:
            self._last_random_state = RandomState(self._devices)

    def _in_memory(self, work: Callable[[], Any]) -> Any:
        """Do all of ``work`` again with smaller pieces, for as long as memory runs out."""
        while True:
            if self._has_run:
                self._start_again()
            self._has_run, self._piece = True, None
            try:
                return work()
            except Exception as error:
                splitter, piece = self._job.splitter, self._piece
                if not (
                    splitter.enabled
                    and piece
                    and is_out_of_memory(error)
                    and splitter.shrink(piece)
                ):
                    raise
                traceback.clear_frames(error.__traceback__)  # which hold the pass's activations
            self._loop.skips.log.warn(
                "split",
                f"Memory ran out in step {self._loop.pipeline.engine.step}, so its batches are cut "
                "into smaller pieces.",
            )
            self._start_again()
            gc.collect()

    def _start_again(self) -> None:
        loop, self._window = self._loop, None
        loop.source.discard(None)
        loop.monitor.remember()
        loop.buffers.rewind()

    def _open(self) -> Window:
        loop = self._loop
        self._window = window = loop.open_window(_UNTIL_TOLD, self._job.weighted)
        window.shares = Shares(self._plan.totals, self._keys, self._review, self._commit)
        window.shares.some_idle = self._plan.some_idle
        window.dropped = [position for position, batch in enumerate(self._held) if batch.dropped]
        window.dropped_losses = list(self._bad_losses)
        loop.source.window = window
        return window

    def _pieces(self) -> Iterator[tuple[int | None, Piece, bool]]:
        """Each piece to run, with its batch's position and whether it is known to be the last.

        Under FSDP a rank with fewer batches fills up with passes that add nothing, of no position.
        """
        job, ranks = self._job, self._loop.ranks
        kept = [(position, batch) for position, batch in enumerate(self._held) if not batch.dropped]
        spare = self._spare() if ranks.fsdp else None
        for count, (position, batch) in enumerate(kept, start=1):
            if batch.random_state is not None:
                batch.random_state.restore()
            elif job.may_repeat:
                batch.random_state = RandomState(self._devices)
            pieces = job.splitter.pieces(batch)
            self._was_cut |= len(pieces) > 1
            last = count == (self._plan.passes if ranks.fsdp else len(kept))
            for self._piece in pieces:
                yield position, self._piece, last and not job.splitter.enabled
            if job.may_repeat and batch.changed_tensors():
                self._warn_of_writes()
        if spare is not None and len(kept) < self._plan.passes:
            random_state = RandomState(self._devices)
            with self._loop.buffers.unchanged():
                for count in range(len(kept) + 1, self._plan.passes + 1):
                    yield (
                        None,
                        Piece(spare.batch, dict.fromkeys(spare.weights, 0.0), 0),
                        count == self._plan.passes,
                    )
            random_state.restore()

    def _spare(self) -> HeldBatch | None:
        """A rank that has not had one batch gets a copy of another rank's."""
        planner = self._job.planner
        if not self._plan.all_have_one:
            ours = planner.spare and (planner.spare.batch, planner.spare.weights)
            found = first_given(ours, self._loop.ranks.groups)
            if planner.spare is None and found:
                planner.spare = HeldBatch(found[0], lambda _: found[1])
        return planner.spare

    def _run_batches(self) -> None:
        loop, window = self._loop, self._open()
        assert window.shares is not None
        if (explainer := loop.explainer) is not None:
            explainer.forget([i for i, held in enumerate(self._held) if not held.dropped])
        for position, piece, last in self._pieces():
            loop.ranks.ddp.set_sync(last)
            if explainer is not None:
                record = explainer.about_to_run(position, piece.batch, self._job.loss_of)
            losses = self._forward(piece)
            window.shares.keys = self._keys
            terms = self._terms(losses, piece)
            shares = self._shares(terms)
            if explainer is not None:
                explainer.keep(record._replace(shares=shares, first_row=piece.first_row))
            backward = partial(self._backward, losses, shares, window.scale)
            weight = (
                piece.weights[next(iter(self._held[0].weights))] if position is not None else 0.0
            )
            with self._measuring(position, weight, shares, window):
                loop.add_batch(window, backward, None, weight, last)
            window.shares.terms += [
                Term(position or 0, column, each, loss_value(losses[key]))
                for key, (column, each) in terms.items()
            ]
            values = [losses[key].detach() for key in terms]
            loop.after_batch(sum(values[1:], values[0]) if values else None, weight)
            del losses, backward

    def _forward(self, piece: Piece) -> dict[Any, torch.Tensor]:
        job, ranks = self._job, self._loop.ranks
        try:
            may_repeat = job.may_repeat or ranks.fsdp
            value = job.loss_of(disposable(piece.batch) if may_repeat else piece.batch)
            losses = checked_losses(value, piece.weights, job.weighted, ranks.wrapped)
            if self._keys is not None and set(losses) != set(self._keys):
                raise ValueError(
                    f"loss_of returned the keys {self._keys} for one batch and {list(losses)} for "
                    "another. Return the same for all, and give weight= to say which count."
                )
        except Exception:
            if ranks.fsdp:
                ranks.fsdp.recover(ranks.groups)
            raise
        self._keys = self._keys or list(losses)
        return losses

    def _terms(self, losses: Mapping[Any, Any], piece: Piece) -> dict[Any, tuple[int, float]]:
        """The losses that have any weight, each with its column and that weight."""
        weights, weighted = piece.weights, self._job.weighted
        rows = ((k, i, weights[k if weighted else None]) for i, k in enumerate(sorted_keys(losses)))
        return {key: (column, weight) for key, column, weight in rows if weight}

    def _shares(
        self, terms: Mapping[Any, tuple[int, float]], factor: float = 1.0
    ) -> dict[Any, float]:
        """What each loss is multiplied by. The ranks' sums will be averaged."""
        ranks, totals = self._loop.ranks, self._plan.totals
        return {
            key: factor * weight / totals[column % len(totals)] * ranks.size
            for key, (column, weight) in terms.items()
        }

    def _measuring(
        self, position: int | None, weight: float, shares: Mapping[Any, float], window: Window
    ) -> AbstractContextManager[None]:
        if position is None:
            return nullcontext()
        absent = sum(map(bool, self._plan.totals)) - len(shares)  # losses that other batches have
        every = [*shares.values(), *[0.0] * absent]
        return self._loop.health.measuring(position, weight, every, window.scale)

    def _backward(
        self,
        losses: Mapping[Any, torch.Tensor],
        shares: Mapping[Any, float],
        scale: torch.Tensor | None,
    ) -> None:
        """One pass for all losses, each with its exact share."""
        ranks = self._loop.ranks
        counted = [(losses[k], share) for k, share in shares.items() if losses[k].requires_grad]
        silent = (
            [loss for key, loss in losses.items() if key not in shares] if ranks.wrapped else []
        )
        if counted:
            graphs.backward_terms(counted, silent, scale)
        else:
            ranks.backward_with_zeros(silent, self._loop.parameters.tensors, {})

    def _review(self, record: Record) -> None:
        """Before the decision takes effect. All ranks have the same record, and so do the same."""
        if record.reason == "failed":
            raise self._error or failed_elsewhere()
        if not self._loop.skips.drops or record.loss is None:
            return
        if not math.isfinite(record.loss) or (record.reason == "nonfinite" and not self._probed):
            raise _RunAgain(record)

    def _commit(self) -> None:
        loop = self._loop
        loop.batches += len(self._held)
        loop.epochs.used += len(self._held) * self._from_loader
        loop.split_limit.after_window(self._was_cut)

    def _drop(self, record: Record) -> None:
        """A bad loss names its batch. If only the gradients are bad, each batch is tried alone."""
        planner, ranks, bad = self._job.planner, self._loop.ranks, record.nonfinite_batches
        if math.isfinite(record.loss or 0.0):
            self._probed = True
            try:
                bad = self._in_memory(self._probe)
            except Exception as error:
                if not ranks.fsdp:
                    planner.agree([], error)
                raise
        else:
            self._bad_losses = list(bad)
        for position in bad:
            self._held[position].dropped = True
        self._plan = planner.agree(self._held)

    def _probe(self) -> list[int]:
        """The batches whose own gradients are not finite, before any are added or communicated.

        Under a scaler the pass starts from 0. Then nothing can overflow, while a NaN or an inf that
        the batch itself makes still comes out as NaN.
        """
        loop, flags = self._loop, []
        factor = 1.0 if loop.scale.current() is None else 0.0
        loop.ranks.ddp.set_sync(False)
        for position, piece, _ in self._pieces():
            losses = self._forward(piece)
            with graphs.noting_nonfinite(
                losses.values(), loop.ranks.leaves(loop.parameters.tensors)
            ) as found:
                self._backward(losses, self._shares(self._terms(losses, piece), factor), None)
            loop.accumulator.clear()
            flags += [] if position is None else [(position, flag) for flag in found]
            del losses
        bad = {position for position, flag in flags if flag}
        # Ranks that hold parts of one model see different gradients of the same batch.
        rows = (
            gather([i in bad for i in range(len(self._held))], loop.ranks.model_groups)
            if self._held
            else []
        )
        return [i for i in range(len(self._held)) if rows[:, i].any()]  # type: ignore[call-overload]

    def _warn_of_writes(self) -> None:
        if not self._loop.warned_of_writes:
            self._loop.warned_of_writes = True
            warn(
                "loss_of writes to its batch's tensors, so a batch that is run again will not be "
                "the same. Use operations that are not in place, such as x / 255 for x.div_(255)."
            )
