"""Reading a window's batches, and agreeing with the other ranks on each one's share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gradgate._core.windows import Budget, WindowPolicy
from gradgate.torch._distributed.ranks import DataParallel, uneven_batches
from gradgate.torch._distributed.status import Phase, Status, checksum, gather
from gradgate.torch._gate.batches import HeldBatch, check_together

_END: Any = object()


class Plan(NamedTuple):
    """What all ranks know of a window before they run it."""

    totals: list[float]
    """The weight of each loss over all ranks, in the order of ``sorted_keys``."""
    weight: float
    """That of the first loss."""
    passes: int
    """The most batches that any rank has to run."""
    all_have_one: bool
    """Whether each rank has a batch, if only an old one, with which to take part in a pass."""
    some_idle: bool = False
    """Whether any rank makes no pass, and so does not learn the names of the losses."""


def sorted_keys(keys: Any) -> list[Any]:
    return sorted(keys, key=str)


def failed_elsewhere() -> RuntimeError:
    return RuntimeError(
        "This window failed on another rank, which has the error. All ranks have dropped it, and "
        "nothing has changed."
    )


class Planner:
    """Each call is a collective. An error on one rank is raised on all, so that none waits."""

    def __init__(self, ranks: DataParallel, weight: Callable[[Any], Any] | None) -> None:
        self._ranks, self._weight = ranks, weight
        self.spare: HeldBatch | None = None
        """Under FSDP, the last batch: a rank that has run out must still run the model."""

    def read(
        self, batches: Iterator[Any], policy: WindowPolicy | None
    ) -> tuple[list[HeldBatch], Plan]:
        """Until the window is full, or with no policy all of them."""
        held: list[HeldBatch] = []
        # The ranks share a budget, so they take one batch each and then add up.
        in_turn = isinstance(policy, Budget) and bool(self._ranks.groups)
        read_before = 0.0
        while True:
            try:
                self._fill(held, batches, policy, in_turn)
                check_together(held)
            except Exception as error:
                self.agree([], error)
                raise
            plan = self.agree(held)
            if not in_turn or plan.passes == read_before or policy._is_full(0, plan.weight):  # type: ignore[union-attr]
                return held, plan
            read_before = plan.passes

    def _fill(
        self, held: list[HeldBatch], batches: Iterator[Any], policy: WindowPolicy | None, one: bool
    ) -> None:
        total = 0.0
        while (batch := next(batches, _END)) is not _END:
            held.append(HeldBatch(batch, self._weight))
            total += held[-1].weights.get(next(iter(held[0].weights)), 0.0)
            if self._ranks.fsdp:
                self.spare = held[-1]
            if one or (policy is not None and policy._is_full(len(held), total)):
                return

    def agree(self, held: Sequence[HeldBatch], error: BaseException | None = None) -> Plan:
        """From the batches that are not dropped. With an ``error``, the caller is to raise it."""
        kept = [batch for batch in held if not batch.dropped]
        keys = list(held[0].weights) if held else []
        totals = {key: sum(batch.weights[key] for batch in kept) for key in keys}
        weight, columns = totals[keys[0]] if keys else 0.0, sorted_keys(keys)
        if not self._ranks.groups:
            return Plan([totals[key] for key in columns] or [0.0], weight, len(kept), True)
        ours = Status(
            Phase.HOLD,
            has_window=self.spare is not None,
            weight=weight,
            batches=len(kept),
            terms=len(keys),
            keys=checksum(repr([*keys[:1], *columns])),
            failed=error is not None,
        )
        status = self._ranks.agree(ours)
        weight, terms = float(status.weight.sum()), int(status.terms.max())
        plan = Plan([weight], weight, int(status.batches.max()), bool(status.has_window.all()))
        plan = plan._replace(some_idle=not (self._ranks.fsdp or status.batches.all()))
        if error is not None:
            return plan
        if status.failed.any():
            raise failed_elsewhere()
        if len(set(status.keys[status.terms > 0].tolist())) > 1:
            raise ValueError(
                "weight returns other keys on one rank than on another, or another first key. "
                "Return the same on all ranks, with 0 where a loss has nothing to count."
            )
        if self._ranks.lockstep and not self._ranks.fsdp and len(set(status.batches)) > 1:
            raise uneven_batches()
        if terms > 1:
            rows = gather([totals[key] for key in columns] or [0.0] * terms, self._ranks.groups)
            plan = plan._replace(totals=rows.sum(0).tolist())
        return plan
