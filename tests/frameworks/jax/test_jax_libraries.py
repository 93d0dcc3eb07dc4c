"""Flax and Equinox, each against one large batch that is clipped in float64."""

import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from support import adaptive
from support.reference import assert_same_bits

from gradgate import AGC, AdaGC, GlobalNorm
from gradgate.jax import clip, gate, report

ROWS = np.random.default_rng(0).standard_normal((8, 3), np.float32)
WINDOW = [ROWS[:2], ROWS[2:]]
SPOILT = [ROWS[:2] * np.nan, ROWS[2:]]


def arrays(tree):
    return [np.array(leaf, float) for leaf in jax.tree.leaves(tree)]


def assert_stepped(after, before, grads, axis):
    """One step of SGD at rate 1, under AGC(0.01) on the matrices."""
    for got, weight, grad in zip(after, before, grads, strict=True):
        clipped = adaptive.agc(grad, weight, 0.01, 1e-3, axis) if grad.ndim > 1 else grad
        assert grad.ndim == 1 or not np.allclose(clipped, grad)
        np.testing.assert_allclose(got, weight - clipped, atol=1e-6)


class Network(nnx.Module):
    def __init__(self):
        self.value = nnx.Linear(3, 4, rngs=nnx.Rngs(0))  # as attention calls one of its layers
        self.head = nnx.Linear(4, 2, rngs=nnx.Rngs(1))

    def loss(self, rows):
        return jnp.mean((self.head(jnp.tanh(self.value(rows))) - 1) ** 2)


@pytest.mark.parametrize("on_nonfinite", ["skip", "drop"])
def test_flax_nnx(on_nonfinite):
    model = Network()
    rules = [AGC(exclude="*.bias"), AdaGC(max_norm=99, only="value.*")]
    inner = gate(optax.sgd(1.0), clip=rules, accumulate=2, on_nonfinite=on_nonfinite)
    optimizer = nnx.Optimizer(model, inner, wrt=nnx.Param)
    before, whole = arrays(nnx.state(model)), arrays(nnx.grad(Network.loss)(model, ROWS))

    @nnx.jit
    def step(model, optimizer, rows):
        models = [model] if hasattr(nnx, "ModelAndOptimizer") else []  # from Flax 0.11
        optimizer.update(*models, nnx.grad(Network.loss)(model, rows), weight=len(rows))

    assert report(optimizer.opt_state) is None
    for rows in WINDOW:
        step(model, optimizer, rows)
    after, seen = arrays(nnx.state(model)), report(optimizer.opt_state)
    assert_stepped(after, before, whole, -1)
    assert list(seen.tensor_norms) == ["head.bias", "head.kernel", "value.bias", "value.kernel"]
    assert (seen.weight, seen.clipped) == (8, True)

    for rows in SPOILT:
        step(model, optimizer, rows)
    seen = report(optimizer.opt_state)
    if on_nonfinite == "drop":
        assert (seen.dropped, seen.weight, seen.skipped) == ((0,), 6, False)
    else:
        assert "head.bias" in seen.nonfinite
        assert_same_bits(arrays(nnx.state(model)), after)


@pytest.mark.parametrize(
    ("pattern", "zeroed"),
    [("*.bias", [0, 2]), ("*value*", [2, 3]), ("*.bias.value", [0, 2])],
)
def test_patterns_on_the_state_of_an_nnx_model(pattern, zeroed):
    grads = jax.tree.map(jnp.ones_like, nnx.state(Network()))
    transformation = clip(GlobalNorm(0, only=pattern))
    updates, _ = transformation.update(grads, transformation.init(grads))
    assert jax.tree.structure(updates) == jax.tree.structure(grads)
    assert [i for i, leaf in enumerate(arrays(updates)) if not leaf.any()] == zeroed


def test_a_checkpoint_with_the_names_of_the_first_release_fits():
    state = clip(1.0).init(nnx.state(Network().head))
    stored = json.dumps({"version": 1, "names": ["bias.value", "kernel.value"]})
    assert state.header.shape == (len(stored),)


def test_linens_partitioned_parameters_have_plain_names():
    initializer = linen.with_partitioning(linen.initializers.ones, (None, None))
    params = linen.Dense(2, kernel_init=initializer).init(jax.random.key(0), ROWS)["params"]
    transformation = clip(AGC(only="kernel"))
    _, state = transformation.update(params, transformation.init(params), params)
    assert list(report(state).tensor_norms) == ["bias", "kernel"]


def test_equinox():
    def loss(model, rows):
        return jnp.mean((jax.vmap(model)(rows) - 1) ** 2)

    def weights(model):
        return eqx.filter(model, eqx.is_inexact_array)

    model = eqx.nn.MLP(3, 2, 4, 1, jnp.tanh, key=jax.random.key(0))
    optimizer = gate(optax.sgd(1.0), clip=AGC(exclude="*.bias"), accumulate=2)
    state = optimizer.init(weights(model))
    before, whole = arrays(weights(model)), arrays(eqx.filter_grad(loss)(model, ROWS))

    @eqx.filter_jit
    def step(model, state, rows):
        grads = eqx.filter_grad(loss)(model, rows)
        updates, state = optimizer.update(grads, state, weights(model), weight=len(rows))
        return eqx.apply_updates(model, updates), state

    for rows in [*WINDOW, *SPOILT]:
        model, state = step(model, state, rows)
    assert_stepped(arrays(weights(model)), before, whole, 0)
    names = ("layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias")
    assert report(state).nonfinite == names


def equinox_with_a_buffer():
    """A model with functions and integers among its leaves, and its gradients."""
    model = eqx.nn.MLP(3, 2, 4, 1, jnp.tanh, key=jax.random.key(0)), jnp.arange(3)
    return model, eqx.filter_grad(lambda m: jax.vmap(m[0])(ROWS).sum())(model)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_agc_finds_the_weights_in_an_unfiltered_equinox_model(accumulate):
    model, grads = equinox_with_a_buffer()
    floats = eqx.filter(model, eqx.is_inexact_array)
    optimizer = gate(optax.sgd(1.0), clip=AGC(unit_axis=0, exclude="*.bias"), accumulate=accumulate)
    updates, _ = eqx.filter_jit(optimizer.update)(grads, optimizer.init(floats), model, flush=True)
    assert_stepped(arrays(eqx.apply_updates(floats, updates)), arrays(floats), arrays(grads), 0)


def test_a_state_for_another_tree_names_the_filter():
    model, grads = equinox_with_a_buffer()
    optimizer = gate(optax.sgd(1.0), accumulate=2)
    with pytest.raises(TypeError, match=r"'0\.activation' is a .*is_inexact_array"):
        optimizer.init(model)
    with pytest.raises(ValueError, match=r"of 5 leaves.* of 4\..*is_inexact_array"):
        optimizer.update(grads, optimizer.init(eqx.filter(model, eqx.is_array)))
