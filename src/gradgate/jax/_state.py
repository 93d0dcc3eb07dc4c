"""What the transformations keep from one update to the next: plain arrays in named tuples."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradgate._core.arrays import Array
from gradgate._core.chain import Decision
from gradgate._core.report import Report
from gradgate._core.rule import State

_VERSION = 1


class ClipState(NamedTuple):
    header: Array
    """The format's version and the leaves' names, as the bytes of JSON: text cannot pass a jit."""
    decisions: Array
    rules: tuple[State, ...]
    last: Decision


class GateState(NamedTuple):
    clip: ClipState
    inner: Any
    updates: Array
    """How many were applied."""
    last_weight: Array
    batches: Array
    """In the open window, as are the two fields below."""
    weight: Array
    sums: Any
    """Σ weight × gradient, in at least float32. None if every window is one batch."""


def header_for(names: Sequence[str]) -> Array:
    text = json.dumps({"version": _VERSION, "names": list(names)})
    return jnp.asarray(np.frombuffer(text.encode(), np.uint8))


def report(state: Any) -> Report | None:
    """The last decision of the ``clip`` or ``gate`` in an optimizer's state; None before the first.

    It waits for the device, so call it outside ``jit``. The state may be donated afterwards.
    """
    leaves = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, ClipState | GateState))
    found = [leaf for leaf in leaves if isinstance(leaf, ClipState | GateState)]
    if len(found) != 1:
        raise ValueError(
            f"This state holds {len(found)} of gradgate's transformations, and a report is of one. "
            "Pass the state that update() returned, or the part of it that belongs to one."
        )
    (own,) = found
    clip, weight = (own.clip, own.last_weight) if isinstance(own, GateState) else (own, None)
    if isinstance(clip.decisions, jax.core.Tracer):
        raise TypeError("A report is made of Python values. Return the state from jit, then call.")
    if np.ndim(clip.decisions):
        raise ValueError(
            "This state is a stack of states, as from vmap, pmap or scan. Pick one with "
            "jax.tree.map(lambda leaf: leaf[0], state)."
        )
    clip, weight = jax.device_get((clip._replace(rules=()), weight))
    header = json.loads(np.asarray(clip.header, np.uint8).tobytes())
    if header["version"] > _VERSION:
        raise ValueError(
            f"This state has format version {header['version']}, and this gradgate reads up to "
            f"{_VERSION}. Upgrade gradgate to read it."
        )
    if not clip.decisions:
        return None
    names = header["names"]
    fields = {"step": int(clip.decisions) - 1, **clip.last.fields(names, [True] * len(names))}
    if weight is not None:
        fields["weight"] = float(weight)
        if weight == 0:
            fields["reason"] = "empty"
    return Report(fields.copy)
