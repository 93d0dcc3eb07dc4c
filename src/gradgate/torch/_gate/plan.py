"""Agreeing with the other ranks on the totals of a window whose batches are held."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradgate.torch._distributed.ranks import Ranks, uneven_batches
from gradgate.torch._distributed.status import Phase, Status, checksum, gather
from gradgate.torch._gate.weighting import Weights, sorted_keys
from gradgate.torch._passes.random_state import RandomState


@dataclass
class HeldBatch:
    """One micro-batch of a window that the gate runs."""

    value: Any
    weights: Weights
    is_dropped: bool = False
    has_bad_loss: bool = False
    random_state: RandomState | None = None
    """That in which it was first run."""


class WindowPlan(NamedTuple):
    """What all ranks know of a window before they run it."""

    totals: list[float]
    """The weight of each loss over all ranks, in the order of ``sorted_keys``."""
    weight: float
    """That of the first loss."""
    passes: int
    """The most batches that any rank has to run."""
    batches: int
    """The batches of all ranks together."""
    all_have_one: bool = True
    """Whether each rank has a batch, if only an old one, with which to take part in a pass."""
    some_idle: bool = False
    """Whether any rank makes no pass, and so does not learn the names of the losses."""


def failed_elsewhere() -> RuntimeError:
    return RuntimeError(
        "This window failed on another rank, which has the error. All ranks have dropped it, and "
        "nothing has changed."
    )


@contextmanager
def announcing_failure(ranks: Ranks) -> Iterator[None]:
    """Around what comes just before ``agree_on_plan``, which then raises on the other ranks."""
    try:
        yield
    except BaseException:
        if ranks.groups:
            with suppress(RuntimeError):  # the first error says more
                ranks.agree(Status(Phase.HOLD, failed=True))
        raise


def agree_on_plan(ranks: Ranks, held: Sequence[HeldBatch], has_spare: bool) -> WindowPlan:
    """A collective, from the batches that are not dropped."""
    kept = [batch for batch in held if not batch.is_dropped]
    keys = list(held[0].weights) if held else []
    totals = {key: sum([batch.weights[key] for batch in kept]) for key in keys}
    weight, columns = totals[keys[0]] if keys else 0.0, sorted_keys(keys)
    ours = [totals[key] for key in columns]
    if not ranks.groups:
        return WindowPlan(ours or [0.0], weight, len(kept), len(kept))
    status = ranks.agree(
        Status(
            Phase.HOLD,
            has_window=has_spare,
            weight=weight,
            batches=len(kept),
            terms=len(keys),
            keys=checksum(repr([*keys[:1], *columns])),
        )
    )
    if status.failed.any():
        raise failed_elsewhere()
    if len(set(status.keys[status.terms > 0].tolist())) > 1:
        raise ValueError(
            "weight returns other keys on one rank than on another, or another first key. "
            "Return the same on all ranks, with 0 where a loss has nothing to count."
        )
    if ranks.lockstep and not ranks.fsdp and len(set(status.batches)) > 1:
        raise uneven_batches()
    weight, terms = float(status.weight.sum()), int(status.terms.max())
    return WindowPlan(
        gather(ours or [0.0] * terms, ranks.groups).sum(0).tolist() if terms > 1 else [weight],
        weight,
        int(status.batches.max()),
        int(status.batches.sum()),
        bool(status.has_window.all()),
        not (ranks.fsdp or status.batches.all()),
    )
