from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from gradgate._core import checks
from gradgate._core.arrays import Array
from gradgate._core.schedule import Accumulate, Schedule, as_schedule
from gradgate._rules.clip import Clip
from gradgate.jax._kernels import current_backend
from gradgate.jax._mesh import AxisName, varying_axes
from gradgate.jax._rules import Rules, compiled, is_float, like
from gradgate.jax._state import GateState


def gate(
    optimizer: optax.GradientTransformation,
    *,
    clip: Clip = None,
    accumulate: Accumulate = 1,
    axis_name: AxisName = None,
    specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Accumulate, clip, and run ``optimizer`` once for each window that is not skipped.

    ``update(grads, state, params, weight=1, flush=False)`` takes the gradients of a mean loss, and
    how many things it is a mean of. The optimizer gets ``Σ weight × grads / Σ weight``, clipped,
    and any other keywords. ``flush`` closes the window with this batch. While a window is open,
    and when one is skipped, the updates are zeros and the optimizer's state is untouched.

    ``axis_name`` and ``specs`` are as for ``clip``.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an optax transformation, like optax.sgd(0.1), not {optimizer!r}."
        )
    schedule = as_schedule(accumulate)
    if schedule.unit != "update":
        raise ValueError(
            "A gate in JAX sees batches and never an epoch's end, so it cannot follow a schedule "
            'by epoch. Pass gradgate.Schedule({...}, unit="update").'
        )
    own = _Gate(optax.with_extra_args_support(optimizer), Rules(clip, axis_name, specs), schedule)
    return optax.GradientTransformationExtraArgs(own.init, own.update)


class _Gate:
    def __init__(self, optimizer: Any, rules: Rules, schedule: Schedule) -> None:
        self._optimizer, self._rules, self._schedule = optimizer, rules, schedule
        self._accumulates = any(length > 1 for _, length in schedule._changes)
        self._step = compiled(self._add)

    def init(self, params: Any) -> GateState:
        backend = current_backend()
        sums = jax.tree.map(lambda leaf: jnp.zeros_like(_widened(leaf)), params)
        return GateState(
            clip=self._rules.start(params),
            inner=self._optimizer.init(params),
            updates=jnp.int32(0),
            last_weight=backend.full((), 0.0),
            batches=jnp.int32(0),
            weight=backend.full((), 0.0),
            sums=sums if self._accumulates else None,
        )

    def update(
        self,
        updates: Any,
        state: GateState,
        params: Any = None,
        *,
        weight: Any = None,
        flush: Any = False,
        **extra: Any,
    ) -> Any:
        if (state.sums is not None) != self._accumulates:
            raise ValueError(
                "The state was made for another accumulate=. Pass the saved run's, or call init()."
            )
        return self._step(updates, state, params, self._checked(weight), flush, extra)

    def _checked(self, weight: Any) -> Array:
        if weight is None:
            return 1.0
        if np.ndim(weight):
            raise ValueError(f"weight must be one number, not of shape {np.shape(weight)}. Sum it.")
        if not isinstance(weight, jax.core.Tracer):
            if not 0 <= (number := checks.number("weight", weight)) < math.inf:
                raise ValueError(f"weight must be finite and 0 or more, not {number}.")
            return number
        if differing := varying_axes(weight).intersection(self._rules.axes):
            raise ValueError(
                f"weight differs along {sorted(differing)}, but must be that of the whole batch. "
                "Pass jax.lax.psum of it."
            )
        return weight

    def _add(
        self, grads: Any, state: GateState, params: Any, weight: Array, flush: Array, extra: Any
    ) -> tuple[Any, GateState]:
        weight = jnp.asarray(weight, state.weight.dtype)
        # A traced weight cannot be refused, so a bad one spoils its window.
        weight = jnp.where((weight >= 0) & (weight < math.inf), weight, math.nan)
        state = state._replace(batches=state.batches + 1, weight=state.weight + weight)
        idle = self._no_updates(grads, state, params, extra)

        def close(state: GateState) -> tuple[Any, GateState]:
            sums, total = state.sums, state.weight
            mean = _mean(grads, sums, total) if self._accumulates else _only(grads, weight)
            updates, state = self._decide(mean, _handed(grads, params), state, params, extra, idle)
            batches, total, sums = jax.tree.map(jnp.zeros_like, (state.batches, total, sums))
            return updates, state._replace(batches=batches, weight=total, sums=sums)

        if not self._accumulates:
            return close(state)
        state = state._replace(sums=_added(state.sums, grads, weight))
        closes = (state.batches >= self._window(state.updates)) | flush
        return lax.cond(closes, close, lambda state: (idle(), state), state)  # type: ignore[no-any-return]

    def _decide(
        self, mean: Any, dtypes: Any, state: GateState, params: Any, extra: Any, idle: Any
    ) -> tuple[Any, GateState]:
        clipped, clip = self._rules.run(state.clip, mean, params, void=state.weight == 0)

        def step() -> tuple[Any, Any]:
            updates, inner = self._optimizer.update(
                like(clipped, dtypes), state.inner, params, **extra
            )
            return updates, like(inner, state.inner)

        skipped = clip.last.skipped
        updates, inner = lax.cond(skipped, lambda: (idle(), state.inner), step)
        applied = state.updates + ~skipped
        return updates, state._replace(
            clip=clip, inner=inner, updates=applied, last_weight=state.weight
        )

    def _no_updates(self, grads: Any, state: GateState, params: Any, extra: Any) -> Any:
        """A function that makes zeros in the form of the optimizer's updates."""
        handed = like(grads, _handed(grads, params))
        forms = jax.eval_shape(lambda: self._optimizer.update(handed, state.inner, params, **extra))
        return lambda: jax.tree.map(jnp.zeros_like, forms[0])

    def _window(self, updates: Array) -> Array:
        length: Array = 1
        for first, following in self._schedule._changes:
            length = jnp.where(updates >= first, following, length)
        return length


def _widened(leaf: Any) -> Array:
    if not is_float(leaf):
        return leaf
    return jnp.asarray(leaf, jnp.promote_types(jnp.result_type(leaf), jnp.float32))


def _floats(change: Any, tree: Any, *others: Any) -> Any:
    """``jax.tree.map`` over the float leaves."""
    return jax.tree.map(lambda a, *rest: change(a, *rest) if is_float(a) else a, tree, *others)


def _added(sums: Any, grads: Any, weight: Array) -> Any:
    def add(total: Array, grad: Array) -> Array:
        part = jnp.where(weight == 0, 0, weight * _widened(grad))  # weight 0 silences a NaN
        return total + part.astype(total.dtype)

    return _floats(add, sums, grads)


def _mean(grads: Any, sums: Any, weight: Array) -> Any:
    divisor = jnp.where(weight == 0, 1, weight)
    return _floats(lambda _, total: (total / divisor).astype(total.dtype), grads, sums)


def _only(grads: Any, weight: Array) -> Any:
    """The mean of one batch: itself, or 0 or NaN if that is its weight."""
    return _floats(lambda g: jnp.where(weight > 0, _widened(g), weight.astype("float32")), grads)


def _handed(grads: Any, params: Any) -> Any:
    """The dtypes in which the optimizer gets the gradients: theirs, or the parameters' if wider."""

    def form(*leaves: Any) -> Any:
        return jax.ShapeDtypeStruct((), jnp.result_type(*leaves))

    structure: Any = jax.tree.structure(grads)
    same = params is not None and structure == jax.tree.structure(params)
    return _floats(form, grads, *([params] if same else []))
