"""What the data-parallel ranks tell each other before they reduce.

A rank cannot see that another has run out of batches, has called ``flush``, or has a weight a
thousand times its own. So before any gradient is communicated, all exchange a few numbers.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from contextlib import nullcontext
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from gradgate.torch._distributed.channel import fatal
from gradgate.torch._distributed.places import REMEDY
from gradgate.torch._distributed.watch import Watch
from gradgate.torch._gradients.collectives import collective_device, gather_objects
from gradgate.torch._kernels.arrays import backend_on


class Phase(IntEnum):
    """Where a rank is when it gives its status."""

    BATCH = 0
    """At a micro-batch that is not known to close its window."""
    CLOSE = 1
    FLUSH = 2
    STUCK = 3
    """Its optimizer has failed, and its loop has gone on to the next micro-batch."""
    HOLD = 4
    """It holds a window's batches, and is about to run them."""


class Status(NamedTuple):
    """One rank's numbers. After ``exchange``, each field is an array with those of all ranks."""

    phase: Any
    parameters: Any = 0
    has_window: Any = True
    before_backward: Any = False
    will_reduce: Any = False
    """Whether DDP is set to reduce in the backward pass that follows."""
    divisor: Any = 0.0
    weight: Any = 0.0
    batches: Any = 0
    terms: Any = 0
    """The number of losses, where the gate runs the forward pass. 0 if this rank cannot know."""
    keys: Any = 0
    """A checksum of their names."""
    failed: Any = False
    gate: Any = 0
    """Tells several gates on the same ranks apart."""
    trained: Any = 0
    """A checksum of which parameters require a gradient."""

    def any_in(self, *phases: Phase) -> bool:
        return not set(self.phase.tolist()).isdisjoint(phases)


_FLAGS = ("has_window", "before_backward", "will_reduce", "failed")
"""The fields that travel as the bits of one number."""


def checksum(text: str | bytes) -> int:
    """Of 24 bits, which a float32 holds exactly."""
    return zlib.crc32(text.encode() if isinstance(text, str) else text) & 0xFFFFFF


def exchange(status: Status, groups: Sequence[Any]) -> Status:
    values = status._asdict()
    flags = sum(bool(values.pop(name)) << bit for bit, name in enumerate(_FLAGS))
    *columns, flags_of_all = gather([*values.values(), flags], groups).T
    every = Status(
        **dict(zip(values, columns, strict=True)),
        **{name: flags_of_all // 2**bit % 2 for bit, name in enumerate(_FLAGS)},
    )
    # NCCL pairs any collectives, so what has come may be a piece of another rank's weights.
    if not (set(every.phase.tolist()) <= set(Phase) and every.gate.all()):
        why = fatal(f"Rank {dist.get_rank()}'s gate has met another rank's collective. {REMEDY}")
        Watch(groups).give_up(why)
        raise RuntimeError(why)
    return every


def gather(values: Sequence[float], groups: Sequence[Any]) -> Any:
    """A row for each rank. This waits for the other ranks, and the group's earlier collectives."""
    rows = np.array([values], np.float64)
    for group in groups:
        device = collective_device(group, torch.device("cpu"))
        # A collective waits for the current stream, so on an accelerator it gets an idle one.
        stream = torch.Stream(device) if device.type in ("cuda", "xpu") else nullcontext()
        with Watch([group]).exchanging(), stream:
            ours = backend_on(device).array(rows.ravel().tolist())
            every = ours.new_empty(dist.get_world_size(group), len(ours))
            if _is_gloo(group, device):
                # gloo would pair an all-gather with FSDP's, and abort the process over their sizes.
                dist.all_to_all_single(every, ours.repeat(len(every), 1), group=group)
            else:
                dist.all_gather(list(every), ours, group)
            rows = every.numpy(force=True).reshape(-1, len(values))
    return rows


def _is_gloo(group: Any, device: torch.device) -> bool:
    return device.type == "cpu" and "cpu:gloo" in dist.get_backend_config(group)


def first_given(value: Any, groups: Sequence[Any]) -> Any:
    """The first of the ranks' Python objects that is not None. This waits for the device."""
    for group in groups:
        if (given := gather([value is not None], [group])[:, 0]).any():
            source = int(given.argmax())
            value = gather_objects(value if dist.get_rank(group) == source else None, group)[source]
    return value
