from __future__ import annotations

import math
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from gradgate._core import checks
from gradgate._core.arrays import Array
from gradgate._core.schedule import Accumulate, Schedule, as_schedule
from gradgate._core.windows import Budget
from gradgate._rules.clip import Clip
from gradgate.jax._arrays import current_backend
from gradgate.jax._header import stored_value, with_value
from gradgate.jax._mesh import AxisName, varying_axes, zeros_varying
from gradgate.jax._rules import PytreeRules, cast_like, jit_when_eager
from gradgate.jax._state import DroppingState, GateState
from gradgate.jax._trees import FILTER, check_arrays, is_float

_MAX_POSITIONS = 1024
"""Dropped batches are recorded in an array of fixed size, up to this position in a window."""


def gate(
    optimizer: optax.GradientTransformation,
    *,
    clip: Clip = None,
    accumulate: Accumulate = 1,
    on_nonfinite: Literal["skip", "drop"] = "skip",
    axis_name: AxisName = None,
    specs: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Accumulate, clip, and run ``optimizer`` once for each window that is not skipped.

    The optimizer gets ``Σ weight × grads / Σ weight``, clipped. While a window is open, and when
    one is skipped, the updates are zeros and the optimizer's state is untouched.

    Args:
        optimizer: Any optax transformation.
        clip: A limit for the joint norm, a rule, a list of these, any of them as text, or None to
            only measure and check.
        accumulate: A number of micro-batches, a ``Budget`` or a ``Schedule`` by update, or text.
        on_nonfinite: Whether NaN or inf skips the window, or makes its batch count as of weight 0.
        axis_name: Under ``shard_map``, the axis or axes along which leaves are sharded.
        specs: The leaves' ``PartitionSpec``s, as ``in_specs=`` takes them. They are needed only
            for ``AGC``, and with ``check_vma=False``.

    Returns:
        An optax transformation, with ``update(grads, state, params, weight=1, flush=False)``.
        ``grads`` are those of a mean loss, and ``weight`` is how many things it is a mean of.
        ``flush`` closes the window with this batch, and may be traced. Any other keyword goes to
        the optimizer. It gets ``value``, the loss, as the window's mean by the same weights.

    Raises:
        TypeError: If ``optimizer`` is not an optax transformation.
        ValueError: If ``clip`` cannot be read, or the schedule is by epoch, as a plain dict is.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> import gradgate.jax
        >>> optimizer = gradgate.jax.gate(optax.sgd(1.0), clip=5.0, accumulate=2)
        >>> state = optimizer.init(jnp.zeros(()))
        >>> for gradient, tokens in [(4.0, 1), (0.0, 3)]:
        ...     updates, state = optimizer.update(jnp.float32(gradient), state, weight=tokens)
        ...     print(updates)
        0.0
        -1.0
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
    rules = PytreeRules(clip, axis_name, specs)
    transformation = _Gate(optax.with_extra_args_support(optimizer), rules, schedule)
    if checks.choice("In JAX, on_nonfinite", on_nonfinite, "skip", "drop") == "drop":
        dropping = _DroppingGate(transformation, rules.axes, schedule)
        return optax.GradientTransformationExtraArgs(dropping.init, dropping.update)
    return optax.GradientTransformationExtraArgs(transformation.init, transformation.update)


class _Gate:
    """The ``init`` and ``update`` functions of the transformation that ``gate`` returns."""

    def __init__(self, optimizer: Any, rules: PytreeRules, schedule: Schedule) -> None:
        self._optimizer, self._rules, self._schedule = optimizer, rules, schedule
        self._accumulates = any(length != 1 for _, length in schedule._changes)
        self._step = jit_when_eager(self._accumulate_and_step)

    def init(self, params: Any) -> GateState:
        check_arrays(params)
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
        if not isinstance(state, GateState) or (state.sums is not None) != self._accumulates:
            raise ValueError(
                "The state was made for another accumulate= or on_nonfinite=. Pass the saved "
                "run's, or call init()."
            )
        if self._accumulates and extra.get("value_fn") is not None:
            raise ValueError(
                "value_fn= computes the loss of one micro-batch, and the gradients are those of a "
                "window. Use a line search with accumulate=1."
            )
        return self._step(updates, state, params, self.checked_weight(weight), flush, extra)

    def checked_weight(self, weight: Any) -> Array:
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
        closes = self._is_full(state) | flush if self._accumulates else True
        if self._accumulates and extra.get("value") is not None:
            value, state = _add_value(state, extra["value"], weight, closes)
            extra = {**extra, "value": value}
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
            batches, total, sums = jax.tree.map(
                lambda leaf: zeros_varying(leaf, varying_axes(leaf)), (state.batches, total, sums)
            )
            return updates, state._replace(batches=batches, weight=total, sums=sums)

        if not self._accumulates:
            return close(state)
        state = state._replace(sums=_add_weighted(state.sums, grads, weight))
        return lax.cond(closes, close, lambda state: (zero_updates(), state), state)  # type: ignore[no-any-return]

    def _clip_and_step(
        self, mean: Any, dtypes: Any, state: GateState, params: Any, extra: Any, zero_updates: Any
    ) -> tuple[Any, GateState]:
        write, clip = self._rules.decide(
            state.clip, mean, params, force_skip=state.weight == 0, loss=extra.get("value")
        )

        def step() -> tuple[Any, Any]:
            # XLA cannot fuse across a cond. Scaling inside it becomes part of the optimizer's
            # pass, where scaling outside it would write a copy of the gradients.
            clipped = cast_like(write(), dtypes)
            updates, inner = self._optimizer.update(clipped, state.inner, params, **extra)
            return updates, cast_like(inner, state.inner)

        # The step must be the true branch. With the branches swapped, XLA copies the optimizer's
        # whole state before the cond, even if that state is donated.
        updates, inner = lax.cond(~clip.last.skipped, step, lambda: (zero_updates(), state.inner))
        # Holding the state back as well would make XLA copy it in every step.
        is_finite = _starts_finite(updates)
        updates = jax.tree.map(partial(jnp.where, is_finite), updates, zero_updates())
        last = clip.last
        last = last._replace(
            skipped=last.skipped | ~is_finite, nonfinite=last.nonfinite | ~is_finite
        )
        clip, applies = clip._replace(last=last), ~last.skipped
        return updates, state._replace(
            clip=clip, inner=inner, updates=state.updates + applies, last_weight=state.weight
        )

    def _zero_updates_factory(self, grads: Any, state: GateState, params: Any, extra: Any) -> Any:
        """A function that makes zeros with the shapes and dtypes of the optimizer's updates."""
        optimizer_grads = cast_like(grads, _optimizer_dtypes(grads, params))
        axes: list[frozenset[Any]] = []

        def trace() -> Any:
            updates, _ = self._optimizer.update(optimizer_grads, state.inner, params, **extra)
            axes.extend(map(varying_axes, jax.tree.leaves(updates)))
            return updates

        shapes, structure = jax.tree.flatten(jax.eval_shape(trace))
        return lambda: jax.tree.unflatten(structure, map(zeros_varying, shapes, axes))

    def _is_full(self, state: GateState) -> Array:
        full: Array = True
        for first, length in self._schedule._changes:
            # A weight of NaN closes a budget's window, which would otherwise never end.
            reached = (
                ~(state.weight < length.n)
                if isinstance(length, Budget)
                else state.batches >= length
            )
            full = jnp.where(state.updates >= first, reached, full)
        return full


class _DroppingGate:
    """Gives a batch with NaN or inf in its gradients the weight 0, and records its position."""

    def __init__(self, inner: _Gate, axes: tuple[str, ...], schedule: Schedule) -> None:
        self._inner, self._axes = inner, axes
        lengths = [_MAX_POSITIONS if isinstance(n, Budget) else n for _, n in schedule._changes]
        self._positions = min(max(lengths), _MAX_POSITIONS)
        self._step = jit_when_eager(self._drop_and_step)

    def init(self, params: Any) -> DroppingState:
        dropped, last_dropped = (jnp.zeros(self._positions, bool) for _ in range(2))
        return DroppingState(self._inner.init(params), dropped, last_dropped, jnp.int32(0))

    def update(
        self,
        updates: Any,
        state: DroppingState,
        params: Any = None,
        *,
        weight: Any = None,
        **extra: Any,
    ) -> Any:
        if not isinstance(state, DroppingState):
            raise ValueError(
                'The state was made without on_nonfinite="drop". Pass the saved run\'s, or call '
                "init()."
            )
        return self._step(updates, state, params, self._inner.checked_weight(weight), extra)

    def _drop_and_step(
        self, grads: Any, state: DroppingState, params: Any, weight: Array, extra: Any
    ) -> tuple[Any, DroppingState]:
        leaves = filter(is_float, jax.tree.leaves(grads))
        count = sum((~jnp.isfinite(leaf).all()).astype("int32") for leaf in leaves)
        bad = ((lax.psum(count, self._axes) if self._axes else count) > 0) & (weight > 0)
        dropped = state.dropped | (bad & (jnp.arange(self._positions) == state.gate.batches))
        weight = jnp.where(bad, 0, jnp.asarray(weight, state.gate.weight.dtype))
        updates, inner = self._inner.update(grads, state.gate, params, weight=weight, **extra)
        closed = inner.batches == 0
        last_dropped = jnp.where(closed, dropped, state.last_dropped)
        return updates, DroppingState(inner, dropped & ~closed, last_dropped, state.drops + bad)


def _starts_finite(updates: Any) -> Array:
    """A learning rate that is NaN or inf shows in every element, so one of each leaf will do."""
    leaves = [leaf for leaf in jax.tree.leaves(updates) if is_float(leaf) and jnp.size(leaf)]
    # An array that is explicitly sharded cannot be indexed so.
    firsts = [x if any(jax.typeof(x).sharding.spec) else x[(0,) * jnp.ndim(x)] for x in leaves]
    bad = sum((~jnp.isfinite(first).all()).astype("int32") for first in firsts)
    axes = tuple(varying_axes(bad))
    return jnp.asarray((lax.psum(bad, axes) if axes else bad) == 0)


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

    try:
        jax.tree.structure(sums).flatten_up_to(grads)  # type: ignore[attr-defined]
        same = len(jax.tree.leaves(sums)) == len(jax.tree.leaves(grads))
    except ValueError:
        same = False
    if not same:
        raise ValueError(
            f"The state was made for a tree of {len(jax.tree.leaves(sums))} leaves, and the "
            f"gradients are another, of {len(jax.tree.leaves(grads))}. {FILTER}"
        )
    return _map_floats(add, sums, grads)


def _add_value(
    state: GateState, value: Array, weight: Array, closes: Array
) -> tuple[Array, GateState]:
    """The window's weighted mean of ``value=`` so far. ``state`` counts this batch already."""
    if np.ndim(value):
        raise ValueError(f"value must be one number, not of shape {np.shape(value)}. Average it.")
    header, wide = state.clip.header, jnp.asarray(value, state.weight.dtype)
    is_stored, before = stored_value(header, wide.dtype)
    before = jnp.where(is_stored & (state.weight > weight), before, wide)
    share = weight / jnp.where(state.weight == 0, 1, state.weight)
    mean = jnp.where((weight == 0) | (wide == before), before, before + share * (wide - before))
    clip = state.clip._replace(header=with_value(header, mean, keep=~closes))
    return cast_like(mean, value), state._replace(clip=clip)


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
