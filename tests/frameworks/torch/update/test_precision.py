"""Neither bad data, nor the window's length, nor swings in weight cost precision or updates."""

import math
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.reference import close
from support.toy import Rig


def in_float16(rig, gradient, weight=None):
    """As under autocast: float32 weights, and a backward pass in float16."""
    rig.gate.backward((rig.toy.w.half() * gradient).float().sum(), weight=weight)
    return rig.gate.step()


def test_bad_data_does_not_drive_the_scale_down():
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=100)
    rig = Rig(scaler=scaler)
    reports = [in_float16(rig, math.nan if i % 10 == 9 else 0.5) for i in range(300)]
    assert {report.norm for report in reports if not report.skipped} == {0.5}
    assert (rig.gate.skips, scaler.get_scale()) == (30, 4096)


def test_a_scale_so_low_that_gradients_vanish_is_reported_once():
    rig = Rig(scaler=torch.amp.GradScaler("cpu", init_scale=2.0**-4))
    in_float16(rig, 0.5)
    with pytest.warns(UserWarning, match=r"fallen to 0.0625, so low") as caught:
        assert [in_float16(rig, 1e-7).norm for _ in range(2)] == [0, 0]
    assert len(caught) == 1
    assert in_float16(Rig(scaler=torch.amp.GradScaler("cpu", init_scale=8.0)), 0.0).norm == 0


@pytest.mark.parametrize("length", [4, 10**6, sys.maxsize])
@pytest.mark.parametrize("weight", [None, 100])
@pytest.mark.parametrize("setup", ["wide sums", "float16 sums", "scaler"])
def test_a_long_window_that_is_flushed_early(length, weight, setup):
    if setup == "scaler":
        rig = Rig(accumulate=length, scaler=torch.amp.GradScaler("cpu", init_scale=1024.0))
    else:
        wide = torch.float32 if setup == "wide sums" else None
        rig = Rig(dtype=torch.float16, accumulate=length, accumulate_dtype=wide)
    for _ in range(4):
        in_float16(rig, 0.01, weight)
    rig.gate.flush()
    assert rig.used == [close([0.01], 2**-9)]


def test_a_long_window_of_large_float16_gradients_does_not_overflow():
    rig = Rig(dtype=torch.float16, accumulate=64)
    rig.epoch([16384.0] * 64)
    assert rig.used == [close([16384], 2**-6)]


@given(
    length=st.integers(1, 4),
    weights=st.lists(st.sampled_from([1, 4, 30, 200, 4096]), min_size=8, max_size=16),
)
def test_swings_in_weight_cost_no_update_and_no_precision(length, weights):
    """The scaled gradients span float16's range, but for a factor of 2 above and 16 below."""
    rig = Rig(2, accumulate=length, scaler=torch.amp.GradScaler("cpu", init_scale=1024.0))
    gradient = torch.tensor([31.0, 2.0**-20], dtype=torch.float16)
    for weight in weights:
        in_float16(rig, gradient, weight)
    assert rig.gate.skips == 0
    assert rig.used == [close(gradient.tolist(), 2**-8)] * (len(weights) // length)
