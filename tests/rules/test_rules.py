"""Rules as descriptions: their arguments, and the state dict of what runs them."""

import copy
import dataclasses
import json
import math
import pickle

import numpy as np
import pytest
from support.programs import ROOT

from gradgate import GlobalNorm, Rule, TensorNorm, Value
from gradgate.numpy import Clipper

FROZEN = ROOT / "tests/frozen"


@pytest.mark.parametrize("rule", [GlobalNorm, TensorNorm, Value, Clipper])
@pytest.mark.parametrize(
    ("limit", "error", "message"),
    [
        (-1, ValueError, "must be 0 or more"),
        (math.nan, ValueError, "is NaN"),
        (True, TypeError, "not True"),
        (np.False_, TypeError, "False"),
        (b"1.0", TypeError, "not b'1.0'"),
        (1j, TypeError, "not 1j"),
    ],
)
def test_bad_limits(rule, limit, error, message):
    with pytest.raises(error, match=message):
        rule(limit)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Clipper(0), ValueError, "Pass None for no clipping"),
        (lambda: Clipper([1.0, 0.0]), ValueError, "ambiguous"),
        (lambda: Clipper(GlobalNorm), TypeError, "a rule such as"),
        (lambda: Clipper(1.0, on_nonfinite="ignore"), ValueError, "'raise' or 'skip'"),
        (lambda: GlobalNorm("1.0"), TypeError, "not '1.0'"),
        (lambda: Rule(), TypeError, "abstract"),
        (lambda: GlobalNorm(1, ord=0), ValueError, "ord must be above 0"),
        (lambda: GlobalNorm(1, ord=-math.inf), ValueError, "ord must be above 0"),
        (lambda: GlobalNorm(1, ord="fro"), TypeError, "ord must be a number"),
        (lambda: GlobalNorm(1, only=3), TypeError, "pattern of names"),
        (lambda: GlobalNorm(1, only=[]), ValueError, "selects nothing"),
        (lambda: Value(2, 1), ValueError, "Swap them"),
        (lambda: Value(math.inf, math.inf), ValueError, "every element infinite"),
        (lambda: Value(), TypeError, r"Value\(bound\)"),
        (lambda: Value(upper=1), TypeError, r"Value\(bound\)"),
        (lambda: Value(lower=1), TypeError, r"Value\(bound\)"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_rules_are_immutable_values():
    rule = GlobalNorm(np.float32(2), "inf", only=["a"])
    assert repr(rule) == "GlobalNorm(max_norm=2.0, ord=inf, only=('a',))"
    assert rule == copy.deepcopy(rule) == pickle.loads(pickle.dumps(rule))
    assert len({Value(1), Value(-1, 1), Value(bound=1), Value(lower=-1, upper=1)}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        rule.max_norm = 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade gradgate"),
        ({"format": "gradgate.Gate"}, "one of a gradgate.Gate"),
        ({"rules": [{"rule": "ZClip", "state": {}}]}, "rules of the saved run"),
    ],
)
def test_a_foreign_state_dict_changes_nothing(change, message):
    clipper = Clipper(1.0)
    before = clipper.state_dict()
    with pytest.raises(ValueError, match=message):
        clipper.load_state_dict({**before, "step": 7, **change})
    assert clipper.state_dict() == before


def test_a_frozen_state_dict_loads():
    frozen = json.loads((FROZEN / "clipper-1.json").read_text())
    clipper = Clipper(1.0)
    clipper.load_state_dict(frozen)
    assert clipper.state_dict() == frozen
    assert clipper(np.ones(1)).step == 3
