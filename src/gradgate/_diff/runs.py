"""What is known of one run of a command, over all its processes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradgate._diff.sketches import Floats

ROUNDING = {
    "float32": 2.0**-24,
    "tensorfloat32": 2.0**-11,
    "float16": 2.0**-11,
    "bfloat16": 2.0**-8,
}
"""The greatest relative error of one rounding. Any wider type counts as float32."""
MOST_ROWS = 512
"""An update with more rows keeps only their count and the sum of their hashes."""


def coarsest(*dtypes: str) -> str:
    return max(dtypes, key=ROUNDING.__getitem__)


def nudge_for(dtype: str) -> float:
    """The share by which a second run's first weights are moved, to see what rounding can do.

    In float32 that is 32 roundings, so that it also flips any ReLU that a rounding could flip.
    """
    return max(ROUNDING[dtype], 32 * ROUNDING["float32"])


class Tensor(NamedTuple):
    name: str
    elements: int
    dtype: str


class RowHashes(NamedTuple):
    """A fingerprint of an update's rows, whatever their order and their batches."""

    number: int
    elements: int
    total: int
    """The sum of the whole rows' hashes."""
    hashes: Floats
    """Three for each row: whole, less any padding at its end, and less any at its start."""


@dataclass
class Facts:
    """What may explain a difference in one update. None of it makes two runs differ by itself."""

    ranks: int = 1
    passes: int = 0
    """The backward passes of one rank."""
    lost: int = 0
    """How many of those were cleared before the step."""
    is_stale: bool = False
    """Whether the gradients still held passes of an earlier update."""
    targets: list[int] = field(default_factory=list)
    """What each pass's loss was a mean of, on all ranks."""
    shares: list[float] = field(default_factory=list)
    """What each of those means was multiplied by."""
    kinks: int = 0
    """The elements that went through the model's smallest ReLU or the like, if it has any."""
    outputs: int = 0
    """In a first update, the sum of the hashes of the model's rows of output, if it has any."""
    skips: int = 0
    """The steps that were left out just before it."""
    states: list[int] = field(default_factory=list)
    """Checksums of the global random generators, at each backward pass."""
    drew: bool = False
    """Whether those generators moved in a forward pass."""
    mixes: list[str] = field(default_factory=list)
    """Operations that may mix rows, each as ``kind:rows``."""
    clips: list[str] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)
    """The optimizers' classes and options, but for the rate."""
    has_state: bool = False
    """Whether the optimizers had any state before the step."""
    spread: float = 0.0
    """How far apart, relatively, the gradients are that replicas step on."""
    jump: float | None = None
    """If a new process begins here, how far its weights are from the last one's, relatively."""


@dataclass
class RecordedUpdate:
    """Each array has a line for each of the run's tensors."""

    gradients: Floats
    """Sketches from before the clip, without the loss scale."""
    changes: Floats
    """Sketches of what the weights moved by, up to the next backward pass."""
    rates: Floats
    """NaN for a tensor that was not stepped."""
    kept: Floats
    """What the clip multiplied each gradient by."""
    clamped: Floats | None
    """Coarse sketches from after the clip, if that did more than to multiply."""
    rows: dict[str, RowHashes]
    facts: Facts
    floors: Floats | None = None
    """How far a nudge moved each gradient (column 0) and each change (column 1)."""


@dataclass
class Run:
    tensors: list[Tensor]
    start: Floats
    """Sketches of the first weights."""
    updates: list[RecordedUpdate]
    dtype: str
    """The coarsest that it computes in."""
    is_compiled: bool = False
    pinned: list[str] = field(default_factory=list)
    """The kinds of draw that were pinned, such as ``randn``, and perhaps ``randn in 2 places``."""
    varies_in: str | None = None
    """Why it differs from its own reruns: "" if it does not, and None before the first."""
    backward_floors: Floats | None = None
    """How far each first gradient moved when only the backward pass rounded anew."""


PLACES = " places"

Result = dict[str, Any]
"""What one process saves: see ``Observer.result``."""
