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
    """Apply rules to the gradients, as a link in an ``optax.chain``.

    A link cannot stop those after it. If any gradient holds NaN or inf, all become zeros and the
    report says so; ``gate`` skips the update instead.

    Args:
        clip: A limit for the joint norm, a rule, a list of these, any of them as text, or None to
            only measure and check.
        axis_name: Under ``shard_map``, the axis or axes along which leaves are sharded.
        specs: The leaves' ``PartitionSpec``s, as ``in_specs=`` takes them. They are needed only
            for ``AGC``, and with ``check_vma=False``.

    Returns:
        An optax transformation. Its ``update`` needs ``params`` only for ``AGC``.

    Raises:
        ValueError: If ``clip`` cannot be read or has ``SkipSpikes``, or for ``specs`` without
            ``axis_name``.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> import gradgate.jax
        >>> optimizer = optax.chain(gradgate.jax.clip(1.0), optax.sgd(1.0))
        >>> updates, _ = optimizer.update(jnp.array([3e20, 4e20]), optimizer.init(jnp.zeros(2)))
        >>> [round(x, 5) for x in updates.tolist()]
        [-0.6, -0.8]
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
