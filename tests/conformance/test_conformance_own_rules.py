"""A user's rule, in every framework's Clipper on every kernel path."""

import json
import math

import numpy as np
import pytest
from support.own_rules import FOLLOWED, ROWS, Following, Giving, Tightening

from gradgate import GlobalNorm, Value


def after(host, clipper, row):
    parameters = host.make({"a": [row[0]], "other": [7.0], "b": [row[1]]})
    report = host.run(clipper, parameters)
    a, other, b = np.concatenate(host.read(parameters))
    assert other == 7
    return None if report.skipped else (a, b)


def test_a_rule_with_a_state_skips_scales_and_resumes(host):
    state = None
    for row, expected in zip(ROWS, FOLLOWED, strict=True):
        clipper = host.Clipper(Following(exclude="other"), on_nonfinite="skip")
        if state is not None:
            clipper.load_state_dict(state)
        assert after(host, clipper, row) == (expected and pytest.approx(expected, rel=1e-6))
        state = json.loads(json.dumps(clipper.state_dict()))
    assert state["rules"][0]["state"]["skips"] == 1


def test_plain_python_in_a_list_with_ours_and_from_text(host):
    clipper = host.Clipper([Value(8), "Tightening(5, exclude='other')", GlobalNorm(100)])
    assert after(host, clipper, (6, 80)) == pytest.approx((3, 4), rel=1e-6)
    assert after(host, clipper, (6, 80)) == pytest.approx((1.5, 2), rel=1e-6)
    assert repr(Tightening(5, exclude="other")) in repr(clipper)


def test_a_factor_may_be_above_one(host):
    parameters = host.make([[3.0], [4.0]])
    report = host.clip(Giving([2.0, 1.0]), parameters)
    assert np.concatenate(host.read(parameters)).tolist() == [6, 4]
    assert (report.clipped, report.norm_after) == (True, pytest.approx(math.hypot(6, 4)))


@pytest.mark.parametrize("answer", [-1.0, math.nan, math.inf, [0.5, -0.5], [0.5] * 3, None, "1"])
def test_a_wrong_factor_names_the_rule_and_changes_nothing(host, answer):
    parameters = host.make([[3.0], [4.0]])
    with pytest.raises((TypeError, ValueError), match=r"Giving.*\.factor"):
        host.clip([1.0, Giving(answer)], parameters)
    assert np.concatenate(host.read(parameters)).tolist() == [3, 4]
