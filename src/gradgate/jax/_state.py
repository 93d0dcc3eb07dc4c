"""What the transformations keep from one update to the next: plain arrays in named tuples."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np

from gradgate._core import chain
from gradgate._core.arrays import Array
from gradgate._core.report import Report, report_of
from gradgate._core.rule import State
from gradgate.jax._header import names_in
from gradgate.jax._trees import unboxed


class Decision(NamedTuple):
    """The last decision. Like all fields in this module, these are keys in users' checkpoints."""

    norm: Array
    norm_after: Array
    clipped: Array
    skipped: Array
    tensor_norms: Array
    nonfinite: Array

    @classmethod
    def of(cls, decision: chain.Ruling) -> Decision:
        return cls(*(getattr(decision, name) for name in cls._fields))


class ClipState(NamedTuple):
    """The state of ``clip``."""

    header: Array
    """The format's version and the leaves' names, as the bytes of JSON: text cannot pass a jit."""
    decisions: Array
    rules: tuple[State, ...]
    last: Decision


class GateState(NamedTuple):
    """The state of ``gate``, around that of its rules and its optimizer."""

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


class DroppingState(NamedTuple):
    """The state of ``gate(on_nonfinite="drop")``."""

    gate: GateState
    dropped: Array
    """For each position in the open window, whether its batch was dropped."""
    last_dropped: Array
    drops: Array


_STATES = (ClipState, GateState, DroppingState)


def report(state: Any) -> Report | None:
    """The last decision of the ``clip`` or ``gate`` in an optimizer's state.

    It waits for the device, so call it outside ``jit``. The state may be donated afterwards.

    Args:
        state: Any pytree that holds one such state, such as the ``opt_state`` of Flax's optimizer.

    Returns:
        The report, or None before the first decision. Its ``loss`` is always None.

    Raises:
        ValueError: If there is no such state, or several, or a stack of them as from ``vmap``.
        TypeError: Under ``jit``.

    Examples:
        >>> import jax.numpy as jnp
        >>> import gradgate.jax
        >>> clip, grads = gradgate.jax.clip(1.0), {"kernel": jnp.array([3.0, 4.0])}
        >>> _, state = clip.update(grads, clip.init(grads))
        >>> dict(gradgate.jax.report(state).tensor_norms)
        {'kernel': 5.0}
    """
    leaves = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _STATES))
    found = [leaf for leaf in leaves if isinstance(leaf, _STATES)]
    if len(found) != 1:
        raise ValueError(
            f"This state holds {len(found)} of gradgate's transformations, and a report is of one. "
            "Pass the state that update() returned, or the part of it that belongs to one."
        )
    (ours,) = found
    ours, dropped = (
        (ours.gate, ours.last_dropped) if isinstance(ours, DroppingState) else (ours, ())
    )
    clip, weight = (ours.clip, ours.last_weight) if isinstance(ours, GateState) else (ours, None)
    clip, weight, dropped = unboxed((clip._replace(rules=()), weight, dropped))
    if isinstance(clip.decisions, jax.core.Tracer):
        raise TypeError("A report is made of Python values. Return the state from jit, then call.")
    if np.ndim(clip.decisions):
        raise ValueError(
            "This state is a stack of states, as from vmap, pmap or scan. Pick one with "
            "jax.tree.map(lambda leaf: leaf[0], state)."
        )
    clip, weight, dropped = jax.device_get((clip, weight, dropped))
    names = names_in(clip.header)
    if not clip.decisions:
        return None
    step, weight = int(clip.decisions) - 1, None if weight is None else float(weight)
    decision = chain.Ruling(**clip.last._asdict())
    positions = tuple(np.flatnonzero(dropped).tolist())
    all_dropped = weight == 0 and bool(positions)
    causes = {"empty": weight == 0 and not all_dropped, "overflowed": all_dropped}
    record = decision.record(step, names, [True] * len(names), weight=weight, **causes)
    record.dropped = positions
    return report_of(record)
