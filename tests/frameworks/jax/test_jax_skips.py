"""A gate that learns nothing says so, and a healthy one never calls the host."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import export

from gradgate import TooManySkipsError
from gradgate.jax import _skips, gate, report

SAID = "learns next to nothing"


def scanned(optimizer):
    def step(carry, gradient):
        updates, state = optimizer.update(gradient, carry[1], carry[0])
        return (carry[0] + updates, state), None

    def run(gradients):
        weight = jnp.zeros_like(gradients[0])
        return jax.lax.scan(step, (weight, optimizer.init(weight)), gradients)[0]

    return run


def is_refused(state):
    try:
        report(state)
    except TooManySkipsError:
        return True
    return False


THREE = gate(optax.sgd(1.0), max_consecutive_skips=3)
UPDATE = jax.jit(THREE.update)


@settings(max_examples=20)
@given(st.lists(st.sampled_from([1.0, math.nan, math.inf]), max_size=12))
def test_the_report_raises_after_too_many_in_a_row(gradients):
    state, in_a_row = THREE.init(jnp.zeros(())), 0
    for gradient in gradients:
        updates, state = UPDATE(jnp.float32(gradient), state)
        in_a_row = 0 if gradient == 1 else in_a_row + 1
        assert (float(updates), is_refused(state)) == (-(gradient == 1), in_a_row > 3)


@pytest.mark.parametrize(
    ("options", "gradients", "weight", "is_over"),
    [
        ({}, [math.nan] * 100, 0, False),
        ({}, [math.nan] * 101, 0, True),
        ({}, ([1] + [math.nan] * 99) * 3, -3, True),
        ({}, [1, math.nan] * 500, -500, False),
        ({"max_consecutive_skips": None}, [math.nan] * 300, 0, False),
        ({"on_nonfinite": "drop", "accumulate": 16}, ([1] + [math.nan] * 15) * 200, -199, True),
        ({"on_nonfinite": "drop", "accumulate": 2}, [1, math.nan] * 200, -200, False),
    ],
)
def test_a_scan_that_loses_nearly_all_says_so_once(caplog, options, gradients, weight, is_over):
    found, state = jax.jit(scanned(gate(optax.sgd(1.0), **options)))(jnp.float32(gradients))
    assert (found, is_refused(state), caplog.text.count(SAID)) == (weight, is_over, is_over)


def test_the_limit_adds_no_predicate_to_a_healthy_step():
    def conds(most):
        optimizer, one = gate(optax.sgd(1.0), max_consecutive_skips=most), jnp.ones(2)
        equations = jax.make_jaxpr(optimizer.update)(one, optimizer.init(one)).eqns
        found = [each for each in equations if each.primitive.name == "cond"]
        return len(found), str(found[-1].params["branches"][1]).count("cond[")

    assert conds(100) == conds(None) == (1, 0)


@pytest.mark.parametrize("mapped", [jax.vmap, jax.pmap])
def test_only_a_run_in_trouble_calls_the_host(monkeypatch, mapped):
    calls = []
    monkeypatch.setattr(_skips.SkipLimit, "_tell", lambda _, flags: calls.append(1) or flags)
    run = mapped(scanned(gate(optax.sgd(1.0), max_consecutive_skips=2)))
    assert run(jnp.float32([[1, math.nan, math.nan, 1]]))[0].tolist() == [-2]
    assert not calls
    _, states = jax.block_until_ready(run(jnp.float32([[1, math.nan, math.nan, math.nan]])))
    assert len(calls) == 1
    assert is_refused(jax.tree.map(lambda leaf: np.asarray(leaf)[0], states))


def test_without_a_limit_the_program_can_be_exported():
    run = jax.jit(lambda g: scanned(gate(optax.sgd(1.0), max_consecutive_skips=None))(g)[0])
    assert export.export(run)(jnp.ones(2)).call(jnp.ones(2)) == -2


def test_a_rate_that_is_not_finite_stops_the_run_with_its_last_good_weights(caplog):
    optimizer = gate(optax.sgd(lambda count: jnp.where(count == 1, math.nan, 1.0)))
    weight, state = scanned(optimizer)(jnp.float32([1, 2, 4, 8]))
    assert (weight, caplog.text.count("learning rate")) == (-1, 1)
    with pytest.raises(ValueError, match=r"learning rate.*init\(\)"):
        report(state)


def test_a_bad_limit_is_refused():
    with pytest.raises(ValueError, match="max_consecutive_skips"):
        gate(optax.sgd(1.0), max_consecutive_skips=-1)
