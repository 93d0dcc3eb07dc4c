"""A gate that learns nothing says so, and a healthy one never calls the host."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradgate import TooManySkipsError
from gradgate.jax import _skips, clip, gate, report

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
        ({"on_nonfinite": "drop", "accumulate": 16}, ([1] + [math.nan] * 15) * 200, -200, True),
        ({"on_nonfinite": "drop", "accumulate": 2}, [1, math.nan] * 200, -200, False),
    ],
)
def test_a_scan_that_loses_nearly_all_says_so_once(caplog, options, gradients, weight, is_over):
    found, state = jax.jit(scanned(gate(optax.sgd(1.0), **options)))(jnp.float32(gradients))
    assert (found, is_refused(state), caplog.text.count(SAID)) == (weight, is_over, is_over)


@pytest.mark.parametrize("count", [100, 101])
def test_so_does_a_clip_that_gives_only_zeros(caplog, count):
    weight, state = scanned(optax.chain(clip(1.0), optax.sgd(1.0)))(jnp.full(count, math.nan))
    assert (weight, is_refused(state), SAID in caplog.text) == (0, count > 100, count > 100)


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
    assert jax.export.export(run)(jnp.ones(2)).call(jnp.ones(2)) == -2


def test_a_rate_that_is_not_finite_is_told_at_once_and_counts_as_0(caplog):
    def run(rate):
        inner = optax.adam(lambda count: jnp.where(count == 1, rate, 0.1))
        return float(scanned(gate(inner))(jnp.float32([1, -3, 2]))[0])

    expected = run(0.0)
    assert not caplog.text
    assert run(math.nan) == expected
    assert "learning rate" in caplog.text


def test_a_bad_limit_is_refused():
    with pytest.raises(ValueError, match="max_consecutive_skips"):
        gate(optax.sgd(1.0), max_consecutive_skips=-1)
