"""A user's rule under jit."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.own_rules import FOLLOWED, ROWS, Following, Giving, Tightening

import gradgate.jax

PARAMS = {"a": jnp.zeros(1), "b": jnp.zeros(1)}


def run(clip, rows, accumulate=1, **extra):
    gate = gradgate.jax.gate(optax.sgd(1.0), clip=clip, accumulate=accumulate)
    state, update, results = gate.init(PARAMS), jax.jit(gate.update), []
    for index, (a, b) in enumerate(rows):
        given = {key: values[index] for key, values in extra.items()}
        updates, state = update({"a": jnp.array([a]), "b": jnp.array([b])}, state, PARAMS, **given)
        results.append(-np.concatenate(list(updates.values())))
    return np.array(results)


def test_a_rule_with_no_branch():
    np.testing.assert_allclose(run(Following(), ROWS), [r or (0, 0) for r in FOLLOWED], rtol=1e-6)


def test_the_loss_is_the_windows_value():
    @dataclasses.dataclass(frozen=True)
    class ByLoss(gradgate.Rule):
        def factor(self, seen, state):
            return 1 / seen.loss, state

    results = run(ByLoss(only="b"), [(1.0, 10.0)] * 2, accumulate=2, value=[9.0, 1.0])
    np.testing.assert_allclose(results[1], [1, 2], rtol=1e-6)


def test_a_branch_gets_the_remedy():
    with pytest.raises(RuntimeError, match=r"Tightening.*seen\.xp\.minimum"):
        run(Tightening(), ROWS)


def test_a_wrong_factor_skips_and_is_named(caplog):
    assert not run(Giving(-1.0), ROWS[:1]).any()
    jax.effects_barrier()
    assert "Giving.factor" in caplog.text
