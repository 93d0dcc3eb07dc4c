"""Differentiating through an update, as meta-learning and the tuning of hyperparameters do."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import gradgate.numpy
from gradgate import AGC, AdaGC, AutoClip, GlobalNorm, SkipSpikes, TensorNorm, Value, ZClip
from gradgate.jax import clip, gate


def total(transformation):
    def of(grads):
        updates, _ = transformation.update(grads, transformation.init(grads))
        return ravel_pytree(updates)[0].sum()

    return of


def test_a_leaf_of_zeros_under_the_limit():
    grads = {"a": jnp.array([0.3, 0.4]), "b": jnp.zeros(1)}
    assert ravel_pytree(jax.jit(jax.grad(total(clip(1.0))))(grads))[0].tolist() == [1, 1, 1]


def test_two_orders_of_derivative_are_optaxs_and_finite_at_zeros():
    def derivatives(transformation):
        def of(flat):
            return total(transformation)({"a": flat[:1], "b": flat[1:]})

        return jax.jit(lambda flat: (jax.grad(of)(flat), jax.hessian(of)(flat)))

    ours, theirs = derivatives(clip(1.0)), derivatives(optax.clip_by_global_norm(1.0))
    point = jnp.array([3.0, 4.0, 0.0])
    for got, wanted in zip(ours(point), theirs(point), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-6)
    first, second = ours(jnp.zeros(3))
    assert first.tolist() == [1, 1, 1]
    assert not second.any()


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_where_squares_overflow_or_underflow(dtype):
    derivative = jax.jit(jax.grad(lambda grads: total(clip(1.0))(grads).real))
    # Of (a + b + c) / ‖(a, b, c)‖, at (3, 4, 0) times a size.
    for size, wanted in [(1e20, np.array([0.032, -0.024, 0.2]) / 1e20), (1e-30, np.ones(3))]:
        got = derivative([jnp.array([3 * size, 4 * size], dtype), jnp.zeros(1, dtype)])
        np.testing.assert_allclose(np.concatenate(got).astype(complex), wanted, rtol=1e-5)


RULES = [
    [GlobalNorm(3, exclude="b"), GlobalNorm(math.inf), Value(0.6), AGC(0.5)],
    [GlobalNorm(4, 1), TensorNorm(3, 0.5), GlobalNorm(0.6, math.inf)],
    [ZClip(0.9, 0.5, warmup=2, max_norm=math.inf), AdaGC(1.1, 0.8, warmup=1, max_norm=2)],
    [SkipSpikes(1, history=3, warmup=2), AutoClip(30, history=3), TensorNorm(0.9)],
]
QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}
SIZES = np.array([0.5, 0.8, 4.0, 1.0])


def as_tree(flat):
    return {"b": flat[:2], "w": flat[2:].reshape(2, 2)}


def on_numpy(rules, steps, weights, mix):
    """The same function as in the test, in float64."""
    clipper, result = gradgate.numpy.Clipper([*rules]), 0
    params = {"b": weights[:2], "w": weights[2:].reshape(2, 2).T}  # NumPy's units are rows
    for step, factors in zip(steps.copy(), mix, strict=True):
        grads = {"b": step[:2], "w": step[2:].reshape(2, 2).T}
        result += 0 if clipper(grads, params=params).skipped else -step @ factors
    return result


@pytest.mark.parametrize("rules", RULES, ids=lambda rules: repr(rules[0]))
def test_through_several_updates_of_every_rule(rules):
    random, optimizer = np.random.default_rng(0), gate(optax.sgd(1.0), clip=rules)
    steps = random.standard_normal((4, 6)) * SIZES[:, None]
    weights, mix = random.standard_normal(6), random.standard_normal((4, 6))

    def function(steps, weights):
        def one(state, step):
            updates, state = optimizer.update(as_tree(step), state, as_tree(weights))
            return state, ravel_pytree(updates)[0]

        return jnp.sum(jax.lax.scan(one, optimizer.init(as_tree(weights)), steps)[1] * mix)

    derivative = jax.jit(jax.grad(function, (0, 1)), compiler_options=QUICK_TO_COMPILE)
    flat = np.concatenate([steps.ravel(), weights])

    def reference(flat):
        return on_numpy(rules, flat[:24].reshape(4, 6), flat[24:], mix)

    differences = [(reference(flat + h) - reference(flat - h)) / 2e-6 for h in np.eye(30) * 1e-6]
    np.testing.assert_allclose(ravel_pytree(derivative(steps, weights))[0], differences, atol=2e-5)

    # Zeros in everything, a leaf, a unit, an element and the first update; and equal norms.
    masks = [0, [0, 0, 1, 1, 1, 1], [1, 1, 0, 1, 0, 1], [1, 0, 1, 1, 1, 1], [[0], [1], [1], [1]]]
    for zeroed in [*(steps * np.array(mask) for mask in masks), np.ones((4, 6))]:
        for params in (weights, np.zeros(6)):
            assert np.isfinite(ravel_pytree(derivative(zeroed, params))[0]).all()


def test_through_a_window_with_a_batch_of_no_weight():
    optimizer = gate(optax.sgd(1.0), clip=1.0, accumulate=3, on_nonfinite="drop")

    def function(grads):
        def one(state, batch):
            return optimizer.update(batch[0], state, weight=batch[1])[::-1]

        return jax.lax.scan(one, optimizer.init(grads[0]), (grads, jnp.array([1, 0, 3])))[1].sum()

    assert jax.jit(jax.grad(function))(jnp.zeros(3)).tolist() == [-0.25, 0, -0.75]
