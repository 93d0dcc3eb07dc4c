"""The shared rules, run over a pytree."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from gradgate._core.arrays import Array
from gradgate._core.chain import RuleChain
from gradgate._core.interface import Gradients, Weights
from gradgate._core.names import Names, named
from gradgate._core.pending import PendingGradients
from gradgate._core.rule import Rule
from gradgate._rules.clip import Clip, as_rules
from gradgate._rules.global_norm import GlobalNorm
from gradgate._rules.tensor_norm import TensorNorm
from gradgate.jax._kernels import Leaves, current_backend
from gradgate.jax._mesh import AxisName, Shards, as_names
from gradgate.jax._state import ClipState, Decision, header_for

# The ratio of this to any norm of float32 numbers is a normal float32, as is that of 1e-30 to it.
_HALFWAY = 2.0**24


def is_float(leaf: Any) -> bool:
    """Other leaves, such as the gradient of an integer, are passed through."""
    if not hasattr(leaf, "dtype"):
        return isinstance(leaf, float | complex)
    return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function`` under ``jit`` where it can be: outside one, each branch is compiled anew."""
    jitted = jax.jit(function)

    def call(*arguments: Any) -> Any:
        leaves = jax.tree.leaves(arguments)
        concrete = all(_is_concrete(leaf) for leaf in leaves)
        return (jitted if concrete else function)(*arguments)

    return call


def _is_concrete(leaf: Any) -> bool:
    numeric = isinstance(leaf, jax.Array | np.ndarray | np.generic | float | int | complex)
    return numeric and not isinstance(leaf, jax.core.Tracer)


class Rules:
    """Rules, and how the trees that they will see are spread over named axes."""

    def __init__(self, clip: Clip, axis_name: AxisName, specs: Any) -> None:
        self.rules = as_rules(clip)
        self.axes, self._specs = as_names(axis_name), specs
        if specs is not None and not self.axes:
            raise ValueError("specs= is for use under shard_map. Pass its axis_name= too.")
        self._steps = [step for rule in self.rules for step in _in_steps(rule)]

    def start(self, params: Any) -> ClipState:
        backend, names = current_backend(), _names(params)
        if jax.tree.leaves(params):  # optax.tree_map_params passes a stand-in with no leaves
            RuleChain(self.rules, names)
        count = len(names.first)
        states = [rule._start(backend, count) for rule in self.rules]
        shapes, kinds = [(), (), (), (), (count,), (count,)], [None, None, bool, bool, None, bool]
        last = Decision(*map(backend.full, shapes, [0] * len(shapes), kinds))
        return ClipState(header_for(names.first), jnp.int32(0), _stateful(states), last)

    def run(
        self, state: ClipState, grads: Any, params: Any, *, zero: bool = False, void: Any = False
    ) -> tuple[Any, ClipState]:
        """The clipped gradients. ``void`` forces a skip, and a skip gives zeros if ``zero``."""
        names, (leaves, structure) = _names(grads), jax.tree.flatten(grads)
        indices = [index for index, leaf in enumerate(leaves) if is_float(leaf)]
        if state.last.tensor_norms.shape != (len(indices),):
            raise ValueError(
                f"The state was made for {state.last.tensor_norms.shape[-1]} float leaves, but the "
                f"gradients have {len(indices)}. Call init() with a tree like the gradients."
            )
        arrays = [jnp.asarray(leaves[index]) for index in indices]
        shards = Shards(self.axes, names.first, arrays, self._leaf_specs(grads, indices))

        def weights() -> Weights:
            if params is None:
                raise ValueError("AGC needs the weights. Call update(grads, state, params).")
            matching = structure.flatten_up_to(params)  # type: ignore[attr-defined]
            own = [jnp.asarray(matching[index]) for index in indices]
            for name, weight, grad in zip(names.first, own, arrays, strict=True):
                if weight.shape != grad.shape:
                    raise ValueError(
                        f"{name!r} has shape {weight.shape}, and its gradient {grad.shape}. Pass "
                        "the params that the gradients belong to."
                    )
            return Weights(Leaves(own, shards), [weight.ndim for weight in own], [-1] * len(own))

        kernels, chain = Leaves(arrays, shards), RuleChain(self._steps, names)
        with kernels.backend.quiet():
            pending = _Stepwise(Gradients(kernels, [True] * len(arrays), weights))
            pending.skip = pending.skip | void
            states, decision = chain.run(self._states(chain, state), pending)
            results = kernels.result(pending.skip if zero else None)
        for index, result in zip(indices, results, strict=True):
            leaves[index] = result
        new = ClipState(state.header, state.decisions + 1, _stateful(states), Decision.of(decision))
        return jax.tree.unflatten(structure, leaves), like(new, state)

    def _states(self, chain: RuleChain, state: ClipState) -> list[dict[str, Array]]:
        fresh = jax.eval_shape(lambda: chain.start(current_backend()))
        if _shapes(_stateful(fresh)) != _shapes(state.rules):
            raise ValueError(
                f"The state does not fit the rules {list(self.rules)}. Give clip= the rules of the "
                "saved run, or call init() again."
            )
        saved = iter(state.rules)
        return [next(saved) if own else {} for own in fresh]

    def _leaf_specs(self, grads: Any, indices: Sequence[int]) -> list[PartitionSpec] | None:
        if self._specs is None:
            return None
        specs = jax.tree.leaves(jax.tree.broadcast(self._specs, grads))
        if not all(isinstance(spec, PartitionSpec) for spec in specs):
            raise TypeError("specs= takes PartitionSpecs, in the tree that in_specs= would take.")
        return [specs[index] for index in indices]


class _Stepwise(PendingGradients):
    """Hands each factor to the kernels as it comes. They write nothing until the end anyway."""

    def scale(self, factors: Array) -> None:
        super().scale(factors)
        self.write()


def _in_steps(rule: Rule) -> Iterator[Rule]:
    """Clip to a far greater limit first: the same result, by two factors that do not underflow."""
    if isinstance(rule, GlobalNorm | TensorNorm) and 0 < rule.max_norm < _HALFWAY:
        yield replace(rule, max_norm=_HALFWAY)
    yield rule


def like(new: Any, old: Any) -> Any:
    """``new`` in the dtypes of ``old``, so that a state can be scanned and donated."""

    def cast(leaf: Any, model: Any) -> Any:
        typed = hasattr(model, "dtype") and is_float(model)
        return jnp.asarray(leaf, model.dtype) if typed else leaf

    return jax.tree.map(cast, new, old)


def _stateful(states: Sequence[dict[str, Array]]) -> tuple[dict[str, Array], ...]:
    return tuple(state for state in states if state)


def _shapes(states: Sequence[dict[str, Array]]) -> list[dict[str, Any]]:
    return [{key: value.shape for key, value in state.items()} for state in states]


def _names(tree: Any) -> Names:
    """Each float leaf's path, joined with dots."""
    paths = [
        (jax.tree_util.keystr(path, simple=True, separator=".") or "0", is_float(leaf))
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]
    # One array in two places is two parameters, so each gets a token of its own.
    tokens = [(name, object()) for name, kept in paths if kept]
    names, _ = named(tokens, lambda item: type(item) is object)
    return replace(names, outside=tuple(name for name, kept in paths if not kept))
