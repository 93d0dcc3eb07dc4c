"""The shared rules, run over a pytree."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from gradgate._core.arrays import NUMPY, Array
from gradgate._core.chain import RuleChain
from gradgate._core.interface import Gradients, WeightKernels
from gradgate._core.labels import label_of
from gradgate._core.names import Names
from gradgate._core.pending import PendingGradients
from gradgate._core.rule import Rule
from gradgate._rules.clip import Clip, as_rules
from gradgate._rules.global_norm import GlobalNorm
from gradgate._rules.tensor_norm import TensorNorm
from gradgate.jax._arrays import current_backend
from gradgate.jax._header import header_for, is_sorted, marked_sorted
from gradgate.jax._kernels import JaxKernels
from gradgate.jax._mesh import AxisName, Shards, as_names
from gradgate.jax._state import ClipState, Decision
from gradgate.jax._trees import counterparts, is_float, leaf_names, unboxed, unit_axes

# See _with_underflow_guard. Both of its factors are normal float32 numbers (2**-126 or more) for
# norms up to 2**150, far beyond the largest float32, and for limits down to 2**-102, about 2e-31.
_INTERMEDIATE_NORM = 2.0**24


def jit_when_eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jit ``function`` for calls with concrete arrays, and call it directly under a trace.

    Without ``jit``, each ``lax.cond`` in it would be compiled again on every call.
    """
    jitted = jax.jit(function)

    def call(*arguments: Any) -> Any:
        leaves = jax.tree.leaves(arguments)
        concrete = all(_is_concrete(leaf) for leaf in leaves)
        return (jitted if concrete else function)(*arguments)

    return call


def _is_concrete(leaf: Any) -> bool:
    numeric = isinstance(leaf, jax.Array | np.ndarray | np.generic | float | int | complex)
    return numeric and not isinstance(leaf, jax.core.Tracer)


class PytreeRules:
    """Runs the rules over a pytree of gradients, which may be sharded along named axes."""

    def __init__(self, clip: Clip, axis_name: AxisName, specs: Any) -> None:
        self.rules = as_rules(clip)
        self.axes, self._specs = as_names(axis_name), specs
        if specs is not None and not self.axes:
            raise ValueError("specs= is for use under shard_map. Pass its axis_name= too.")
        self._guarded_rules = [step for rule in self.rules for step in _with_underflow_guard(rule)]
        self._slots = _sorted_slots([rule for rule in self.rules if rule._start(NUMPY, 0)])

    def start(self, params: Any) -> ClipState:
        backend, names = current_backend(), self._names(params)
        if jax.tree.leaves(params):  # optax.tree_map_params passes a stand-in with no leaves
            RuleChain(self.rules, names)
        count = len(names.first)
        states = [rule._start(backend, count) for rule in self.rules]
        shapes, kinds = [(), (), (), (), (count,), (count,)], [None, None, bool, bool, None, bool]
        last = Decision(*map(backend.full, shapes, [0] * len(shapes), kinds))
        header = header_for(names.first, as_long_as=leaf_names(params).first)
        return self._stored(header, jnp.int32(0), states, last)

    def _stored(
        self, header: Array, decisions: Array, states: Sequence[dict[str, Array]], last: Decision
    ) -> ClipState:
        rules = _stateful(states)
        if self._slots is not None:
            header = marked_sorted(header)
            rules = tuple(rules[self._slots.index(slot)] for slot in range(len(rules)))
        return ClipState(header, decisions, rules, last)

    def decide(
        self,
        state: ClipState,
        grads: Any,
        params: Any,
        *,
        zero: bool = False,
        force_skip: Any = False,
        loss: Any = None,
    ) -> tuple[Callable[[], Any], ClipState]:
        """Run the rules. Returns a function that gives the clipped gradients, and the new state.

        The function applies the last factors, so the caller chooses where in the graph that
        happens. Call it once. ``force_skip`` skips whatever the gradients hold. With ``zero``, a
        skip gives zeros.
        """
        names, (leaves, structure) = self._names(grads), jax.tree.flatten(grads)
        indices = [index for index, leaf in enumerate(leaves) if is_float(leaf)]
        if state.last.tensor_norms.shape != (len(indices),):
            raise ValueError(
                f"The state was made for {state.last.tensor_norms.shape[-1]} float leaves, but the "
                f"gradients have {len(indices)}. Call init() with a tree like the gradients."
            )
        arrays = [jnp.asarray(leaves[index]) for index in indices]
        shards = Shards(self.axes, names.first, arrays, self._leaf_specs(grads, indices))

        def weights() -> WeightKernels:
            if params is None:
                raise ValueError("AGC needs the weights. Call update(grads, state, params).")
            matching = counterparts(grads, params)
            weight_arrays = [jnp.asarray(matching[index]) for index in indices]
            for name, weight, grad in zip(names.first, weight_arrays, arrays, strict=True):
                if weight.shape != grad.shape:
                    raise ValueError(
                        f"{name!r} has shape {weight.shape}, and its gradient {grad.shape}. Pass "
                        "the params that the gradients belong to."
                    )
            axes = unit_axes(grads)
            return WeightKernels(
                JaxKernels(weight_arrays, shards),
                [weight.ndim for weight in weight_arrays],
                [axes[index] for index in indices],
            )

        kernels, chain = JaxKernels(arrays, shards), RuleChain(self._guarded_rules, names)
        with kernels.backend.quiet():
            pending = _UnmergedFactors(Gradients(kernels, [True] * len(arrays), weights))
            pending.skip = pending.skip | force_skip
            pending.step, pending.loss = state.decisions, None if loss is None else lambda: loss
            states, decision = chain.run(self._states(chain, state), pending)
        for is_wrong, message in pending.refusals:
            tell = partial(jax.debug.callback, partial(_tell, message), is_wrong)
            jax.lax.cond(is_wrong, tell, lambda: None)

        def write() -> Any:
            results = kernels.result(pending.skip if zero else None)
            for index, result in zip(indices, results, strict=True):
                leaves[index] = result
            return jax.tree.unflatten(structure, leaves)

        new = self._stored(state.header, state.decisions + 1, states, Decision.of(decision))
        return write, cast_like(new, state)

    def _names(self, tree: Any) -> Names:
        """Without the ``.value`` of Flax's boxes, unless a pattern spells it out."""
        names = leaf_names(unboxed(tree))
        patterns = [p for rule in self.rules for p in (*(rule.only or ()), *(rule.exclude or ()))]
        if any(pattern.endswith(".value") for pattern in patterns):
            return replace(names, further=tuple(enumerate(leaf_names(tree).first)))
        return names

    def _states(self, chain: RuleChain, state: ClipState) -> list[dict[str, Array]]:
        fresh = jax.eval_shape(lambda: chain.start(current_backend()))
        if _shapes(_stateful(fresh)) != _shapes(state.rules):
            raise ValueError(
                f"The state does not fit the rules {list(self.rules)}. Give clip= the rules of the "
                "saved run, or call init() again."
            )
        saved = iter(state.rules)
        if self._slots is not None:  # releases up to 0.2.0 kept the order of the rules
            by_slot = tuple(state.rules[slot] for slot in self._slots)
            choose = partial(jnp.where, is_sorted(state.header))
            saved = iter(jax.tree.map(choose, by_slot, tuple(state.rules)))
        return [next(saved) if rule_state else {} for rule_state in fresh]

    def _leaf_specs(self, grads: Any, indices: Sequence[int]) -> list[PartitionSpec] | None:
        if self._specs is None:
            return None
        # Each spec stands for the whole subtree below it.
        per_leaf = jax.tree.map(
            lambda spec, subtree: [spec] * len(jax.tree.leaves(subtree)), self._specs, grads
        )
        specs = jax.tree.leaves(per_leaf)
        if not all(isinstance(spec, PartitionSpec) for spec in specs):
            raise TypeError("specs= takes PartitionSpecs, in the tree that in_specs= would take.")
        return [specs[index] for index in indices]


class _UnmergedFactors(PendingGradients):
    """Passes each factor on to the kernels separately, since their product could underflow.

    That costs no extra pass over memory: ``JaxKernels.scale`` only records the factor.
    """

    def scale(self, factors: Array) -> None:
        super().scale(factors)
        self.write()


def _tell(message: str, is_wrong: Any) -> None:
    """A compiled function cannot raise. Under ``vmap`` both branches of a ``cond`` are run."""
    if is_wrong:
        logging.getLogger("gradgate").error(message)


def _sorted_slots(rules: Sequence[Rule]) -> list[int] | None:
    """Where each rule's state is stored, or None if no two states can be mistaken for each other.

    A checkpoint tells states apart only by position and shape. So those of one shape are sorted by
    their rules' patterns, and the order of the rules does not matter.
    """
    forms = _shapes([rule._start(NUMPY, 0) for rule in rules])
    labels = list(map(label_of, rules))
    slots, has_twins = [], False
    for index, form in enumerate(forms):
        alike = [i for i, other in enumerate(forms) if other == form]
        slots.append(alike[sorted(alike, key=labels.__getitem__).index(index)])
        has_twins |= any(labels[i] != labels[index] for i in alike)
    return slots if has_twins else None


def _with_underflow_guard(rule: Rule) -> Iterator[Rule]:
    """Precede a norm clip by one to a much larger limit, so that neither factor underflows.

    Other frameworks compute the factor in float64 and split it with ``split_for_float32`` in
    ``_core/factors.py``. Without x64 JAX has no float64, so a factor that small would already be 0
    before it could be split. Clipping twice gives the same result, and never forms that factor.
    """
    is_ours = not rule._is_users
    if (
        is_ours
        and isinstance(rule, GlobalNorm | TensorNorm)
        and 0 < rule.max_norm < _INTERMEDIATE_NORM
    ):
        yield replace(rule, max_norm=_INTERMEDIATE_NORM)
    yield rule


def cast_like(new: Any, old: Any) -> Any:
    """``new`` in the dtypes of ``old``, so that a state can be scanned and donated."""

    def cast(leaf: Any, reference: Any) -> Any:
        typed = hasattr(reference, "dtype") and is_float(reference)
        return jnp.asarray(leaf, reference.dtype) if typed else leaf

    return jax.tree.map(cast, new, old)


def _stateful(states: Sequence[dict[str, Array]]) -> tuple[dict[str, Array], ...]:
    return tuple(state for state in states if state)


def _shapes(states: Sequence[dict[str, Array]]) -> list[dict[str, Any]]:
    return [{key: value.shape for key, value in state.items()} for state in states]
