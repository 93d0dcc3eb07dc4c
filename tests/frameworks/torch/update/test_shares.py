"""Each micro-batch is backpropagated at a size that loses no precision."""

import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.gates import in_float16
from support.reference import close
from support.toy import Rig

from gradgate import Budget


def shares(rig, weights):
    """What a hook sees of a gradient of 1, in each backward pass."""
    seen = []
    handle = rig.toy.w.register_hook(lambda grad: seen.append(grad.item()))
    for weight in weights:
        rig.feed(1.0, weight)
    handle.remove()
    return seen


@pytest.mark.parametrize(
    ("first", "share"), [(8, 1 / 2), (2, 1 / 8), (16, 1), (1.9, 1 / 2), (17, 1 / 2)]
)
def test_a_window_is_taken_to_be_like_the_last_unless_it_starts_far_off(first, share):
    rig = Rig(accumulate=2)
    shares(rig, [6, 10])
    shares(rig, [0, 0])  # an empty window says nothing about the usual weight
    assert shares(rig, [first]) == [share]


def test_a_window_of_one_needs_no_guess():
    assert shares(Rig(), [8, 4, 6]) == [1, 1, 1]


def test_a_window_without_weights_does_not_go_by_the_weights_of_the_last():
    rig = Rig(accumulate=Budget(4))
    shares(rig, [2, 2])
    assert shares(rig, [None] * 4) == [1 / 4] * 4


def test_a_budget_expects_batches_of_the_usual_weight():
    rig = Rig(accumulate=Budget(16))
    assert shares(rig, [4] * 4) == [1 / 4] * 4
    assert shares(rig, [6]) == [6 / 16]


@pytest.mark.parametrize(("second", "share"), [(3, 3 / 2), (4, 4 / 5)])
def test_the_total_is_guessed_anew_once_it_is_more_than_twice_the_guess(second, share):
    rig = Rig(accumulate=2)
    assert shares(rig, [1, second]) == pytest.approx([1 / 2, share])
    assert rig.toy.w.item() == pytest.approx(-1)


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 64), (torch.float16, 8)])
def test_a_batch_is_divided_by_only_so_many_of_its_like(dtype, most):
    assert shares(Rig(dtype=dtype, accumulate=1000), [None]) == [1 / most]


def test_a_model_that_is_cast_between_windows_is_divided_as_its_new_dtype():
    rig = Rig(accumulate=1000)
    rig.feed(1.0)
    rig.gate.flush()
    rig.toy.half()
    assert shares(rig, [None]) == [1 / 8]


def test_an_epochs_short_window_has_its_exact_shares():
    rig = Rig(accumulate=4)
    assert [shares(rig, [None])[0] for _ in rig.gate.epoch(range(6))] == [1 / 4] * 4 + [1 / 2] * 2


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
