"""Damage to the keys that a state has only at times, and to a state of version 1."""

import math

import pytest
from support.toy import Rig, stored

from gradgate import Budget


@pytest.fixture
def rig():
    rig = Rig(accumulate=Budget(10), on_nonfinite="drop")
    rig.feed(math.nan, 1)
    rig.feed(2.0, 1)
    return rig


def refused(rig, state, key):
    with pytest.raises(ValueError, match=f"damaged.*{key}"):
        rig.gate.load_state_dict(state)
    assert (rig.gate.flush().dropped, rig.toy.w.item()) == ((0,), -2)


@pytest.mark.parametrize("key", ["budget", "dropped", "failed"])
def test_a_windows_optional_key_is_checked(rig, key):
    state = stored(rig.gate.state_dict())
    state["ranks"]["0"][0]["window"][key] = "1"
    refused(rig, state, key)


@pytest.mark.parametrize("key", ["version", "updates", "drops"])
def test_a_state_of_version_1_is_checked(rig, key):
    state = {**Rig().gate.state_dict(), "version": 1, key: "1"}
    refused(rig, state, key)
