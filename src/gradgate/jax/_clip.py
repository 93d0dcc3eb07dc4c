from __future__ import annotations

from typing import Any

import optax

from gradgate._rules.clip import Clip
from gradgate.jax._mesh import AxisName
from gradgate.jax._rules import PytreeRules, jit_when_eager
from gradgate.jax._state import ClipState


def clip(
    clip: Clip, *, axis_name: AxisName = None, specs: Any = None
) -> optax.GradientTransformation:
    """Apply ``clip`` to the gradients, as a link in an ``optax.chain``.

    A link cannot stop those after it. If any gradient holds NaN or inf, all become zeros and the
    report says so; ``gate`` skips the update instead.

    Under ``shard_map``, ``axis_name`` names the axes along which leaves are sharded. ``specs`` are
    the leaves' ``PartitionSpec``s, needed only for ``AGC`` and with ``check_vma=False``.
    """
    rules = PytreeRules(clip, axis_name, specs)
    for rule in rules.rules:
        if rule._skips:
            raise ValueError(
                f"{rule!r} skips updates, and a link in a chain cannot stop the optimizer after "
                "it. Use gradgate.jax.gate(optimizer, clip=...)."
            )

    @jit_when_eager
    def run(updates: Any, state: ClipState, params: Any) -> tuple[Any, ClipState]:
        write, state = rules.decide(state, updates, params, zero=True)
        return write(), state

    def update(updates: Any, state: ClipState, params: Any = None) -> Any:
        return run(updates, state, params)

    return optax.GradientTransformation(rules.start, update)
