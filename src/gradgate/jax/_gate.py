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
from gradgate.jax._rules import PytreeRules, cast_like, is_float, jit_when_eager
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
    transformation = _Gate(
        optax.with_extra_args_support(optimizer), PytreeRules(clip, axis_name, specs), schedule
    )
    return optax.GradientTransformationExtraArgs(transformation.init, transformation.update)


class _Gate:
    """The ``init`` and ``update`` functions of the transformation that ``gate`` returns."""

    def __init__(self, optimizer: Any, rules: PytreeRules, schedule: Schedule) -> None:
        self._optimizer, self._rules, self._schedule = optimizer, rules, schedule
        self._accumulates = any(length > 1 for _, length in schedule._changes)
        self._step = jit_when_eager(self._accumulate_and_step)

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
        return self._step(updates, state, params, self._checked_weight(weight), flush, extra)

    def _checked_weight(self, weight: Any) -> Array:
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

    def _accumulate_and_step(
        self, grads: Any, state: GateState, params: Any, weight: Array, flush: Array, extra: Any
    ) -> tuple[Any, GateState]:
        weight = jnp.asarray(weight, state.weight.dtype)
        # A traced weight cannot raise. An invalid one becomes NaN, which skips its window.
        weight = jnp.where((weight >= 0) & (weight < math.inf), weight, math.nan)
        state = state._replace(batches=state.batches + 1, weight=state.weight + weight)
        zero_updates = self._zero_updates_factory(grads, state, params, extra)

        def close(state: GateState) -> tuple[Any, GateState]:
            sums, total = state.sums, state.weight
            mean = (
                _mean(grads, sums, total)
                if self._accumulates
                else _single_batch_mean(grads, weight)
            )
            updates, state = self._clip_and_step(
                mean, _optimizer_dtypes(grads, params), state, params, extra, zero_updates
            )
            batches, total, sums = jax.tree.map(jnp.zeros_like, (state.batches, total, sums))
            return updates, state._replace(batches=batches, weight=total, sums=sums)

        if not self._accumulates:
            return close(state)
        state = state._replace(sums=_add_weighted(state.sums, grads, weight))
        closes = (state.batches >= self._window_length(state.updates)) | flush
        return lax.cond(closes, close, lambda state: (zero_updates(), state), state)  # type: ignore[no-any-return]

    def _clip_and_step(
        self, mean: Any, dtypes: Any, state: GateState, params: Any, extra: Any, zero_updates: Any
    ) -> tuple[Any, GateState]:
        write, clip = self._rules.decide(state.clip, mean, params, force_skip=state.weight == 0)

        def step() -> tuple[Any, Any]:
            # XLA cannot fuse across a cond. Scaling inside it becomes part of the optimizer's
            # pass, where scaling outside it would write a copy of the gradients.
            clipped = cast_like(write(), dtypes)
            updates, inner = self._optimizer.update(clipped, state.inner, params, **extra)
            return updates, cast_like(inner, state.inner)

        # The step must be the true branch. With the branches swapped, XLA copies the optimizer's
        # whole state before the cond, even if that state is donated.
        applies = ~clip.last.skipped
        updates, inner = lax.cond(applies, step, lambda: (zero_updates(), state.inner))
        return updates, state._replace(
            clip=clip, inner=inner, updates=state.updates + applies, last_weight=state.weight
        )

    def _zero_updates_factory(self, grads: Any, state: GateState, params: Any, extra: Any) -> Any:
        """A function that makes zeros with the shapes and dtypes of the optimizer's updates."""
        optimizer_grads = cast_like(grads, _optimizer_dtypes(grads, params))
        shapes = jax.eval_shape(
            lambda: self._optimizer.update(optimizer_grads, state.inner, params, **extra)
        )
        return lambda: jax.tree.map(jnp.zeros_like, shapes[0])

    def _window_length(self, updates: Array) -> Array:
        length: Array = 1
        for first, following in self._schedule._changes:
            length = jnp.where(updates >= first, following, length)
        return length


def _widened(leaf: Any) -> Array:
    if not is_float(leaf):
        return leaf
    return jnp.asarray(leaf, jnp.promote_types(jnp.result_type(leaf), jnp.float32))


def _map_floats(change: Any, tree: Any, *others: Any) -> Any:
    """``jax.tree.map`` over the float leaves."""
    return jax.tree.map(lambda a, *rest: change(a, *rest) if is_float(a) else a, tree, *others)


def _add_weighted(sums: Any, grads: Any, weight: Array) -> Any:
    def add(total: Array, grad: Array) -> Array:
        part = jnp.where(weight == 0, 0, weight * _widened(grad))  # 0 × NaN would be NaN
        return total + part.astype(total.dtype)

    return _map_floats(add, sums, grads)


def _mean(grads: Any, sums: Any, weight: Array) -> Any:
    divisor = jnp.where(weight == 0, 1, weight)
    return _map_floats(lambda _, total: (total / divisor).astype(total.dtype), grads, sums)


def _single_batch_mean(grads: Any, weight: Array) -> Any:
    """The weighted mean of one batch: its gradients, or 0 or NaN if the weight is 0 or NaN."""
    return _map_floats(
        lambda g: jnp.where(weight > 0, _widened(g), weight.astype("float32")), grads
    )


def _optimizer_dtypes(grads: Any, params: Any) -> Any:
    """The dtypes in which the optimizer gets the gradients: theirs, or the parameters' if wider."""

    def dtype_of(*leaves: Any) -> Any:
        return jax.ShapeDtypeStruct((), jnp.result_type(*leaves))

    structure: Any = jax.tree.structure(grads)
    same = params is not None and structure == jax.tree.structure(params)
    return _map_floats(dtype_of, grads, *([params] if same else []))
