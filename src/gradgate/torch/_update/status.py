"""What the data-parallel ranks tell each other before they reduce.

A rank cannot see that another has run out of batches, has called ``flush``, or has a weight a
thousand times its own. So before any gradient is communicated, all exchange a few numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradgate.torch._gradients.collectives import collective_device
from gradgate.torch._kernels.arrays import backend_on


class Phase(IntEnum):
    """Where a rank is when it gives its status."""

    BATCH = 0
    """At a micro-batch that does not close its window."""
    CLOSE = 1
    FLUSH = 2
    STUCK = 3
    """Its optimizer has failed, and its loop has gone on to the next micro-batch."""


class Status(NamedTuple):
    """One rank's, or the greatest of each field over all ranks."""

    in_batch: bool = False
    closing: bool = False
    flushing: bool = False
    stuck: bool = False
    has_window: bool = False
    before_backward: bool = False
    will_not_reduce: bool = True
    """False if DDP is set to reduce in the backward pass that follows."""
    divisor: float = 0.0
    max_count: float = 0.0
    """Of the parameters; or at the start of an epoch, of the batches."""
    negated_min_count: float = 0.0

    @classmethod
    def of(
        cls,
        phase: Phase,
        count: float,
        *,
        has_window: bool = True,
        before_backward: bool = False,
        will_reduce: bool = False,
        divisor: float = 0.0,
    ) -> Status:
        phases = [phase == each for each in Phase]
        return cls._make(
            [*phases, has_window, before_backward, not will_reduce, divisor, count, -count]
        )

    @property
    def min_count(self) -> float:
        return -self.negated_min_count


def exchange(status: Status, groups: Sequence[Any]) -> Status:
    """The greatest of each field. It waits for the other ranks, but not for queued computation."""
    for group in groups:
        device = collective_device(group, torch.device("cpu"))
        # A collective waits for the current stream, so on an accelerator it gets an idle one.
        with nullcontext() if device.type == "cpu" else torch.Stream(device):
            values = backend_on(device).array(list(status))
            dist.all_reduce(values, dist.ReduceOp.MAX, group)
            status = Status._make(values.tolist())
    return status
