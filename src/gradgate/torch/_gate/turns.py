"""Which passes a window's run makes, and in what order and random state."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch

from gradgate.torch._distributed.status import first_given
from gradgate.torch._gate.parts import Parts
from gradgate.torch._gate.plan import HeldBatch, WindowPlan
from gradgate.torch._gate.reruns import RerunCheck
from gradgate.torch._gate.splitting import Piece
from gradgate.torch._gate.task import Task
from gradgate.torch._passes.random_state import RandomState


class Turn(NamedTuple):
    """One pass to make. A pass that only keeps FSDP company has no position."""

    position: int | None
    piece: Piece
    number: int
    pieces: Sequence[Piece]
    is_last: bool

    @property
    def key(self) -> Hashable:
        """Names the rows of the pass."""
        return self.position, self.number, *[each.size for each in self.pieces]


class Turns:
    """``spare`` is an old batch, with which a rank that has run out can still run FSDP."""

    def __init__(
        self,
        parts: Parts,
        task: Task,
        held: Sequence[HeldBatch],
        spare: HeldBatch | None,
        devices: Sequence[torch.device],
        check: RerunCheck,
        has_budget: bool,
    ) -> None:
        self._parts, self._task, self._held, self.spare = parts, task, held, spare
        self._devices, self._check, self._has_budget = devices, check, has_budget
        self.current: Turn | None = None
        """The last turn of one of this rank's own batches."""
        self.was_cut = False

    def of(self, plan: WindowPlan, made: int) -> Iterator[Turn]:
        """Those after the first ``made``. Under FSDP, passes that add nothing fill a short rank."""
        task, fsdp = self._task, self._parts.ranks.fsdp
        kept = [(i, batch) for i, batch in enumerate(self._held) if not batch.is_dropped]
        spare = self._find_spare(plan) if fsdp else None
        may_close = not (task.splitter.enabled or self._has_budget)
        for count, (position, batch) in enumerate(kept[made:], start=made + 1):
            if batch.random_state is not None:
                batch.random_state.restore()
            elif task.may_repeat:
                batch.random_state = RandomState(self._devices)
            pieces = task.splitter.pieces(batch)
            self.was_cut |= len(pieces) > 1
            # DDP must not reduce in a pass that may be followed by others.
            is_last = count == (plan.passes if fsdp else len(kept)) and may_close
            for index, piece in enumerate(pieces):
                self.current = Turn(position, piece, index, pieces, is_last)
                if count == 1 and not index:
                    self._check.before_first_pass(self.current.key)
                yield self.current
        if spare is not None and len(kept) < plan.passes:
            random_state, snapshots = RandomState(self._devices), self._parts.snapshots
            before = snapshots.take(task.loss_of, aside=True)
            snapshots.add_batch(before, spare.value)
            for count in range(max(len(kept), made) + 1, plan.passes + 1):
                piece = Piece(spare.value, dict.fromkeys(spare.weights, 0.0), 0)
                yield Turn(None, piece, 0, [piece], count == plan.passes and may_close)
                before.restore()
            self._parts.buffers.after_batch()
            random_state.restore()

    def _find_spare(self, plan: WindowPlan) -> HeldBatch | None:
        """A rank that has not had one batch gets a copy of another rank's."""
        if not plan.all_have_one:
            ours = self.spare and (self.spare.value, self.spare.weights)
            found = first_given(ours, self._parts.ranks.groups)
            self.spare = self.spare or (found and HeldBatch(*found))
        return self.spare
