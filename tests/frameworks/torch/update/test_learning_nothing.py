"""A run that learns nothing stops and says so, however its batches are lost."""

import math

import pytest
import torch
from support.gates import sgd, the_one_warning
from support.toy import Rig, stored
from torch.utils.checkpoint import checkpoint

from gradgate import Budget, TooManySkipsError
from gradgate.torch import Gate


@pytest.mark.parametrize(("gradient", "weight"), [(math.nan, 1), (1.0, 0)])
def test_a_budget_that_never_fills_ends_the_run(gradient, weight):
    rig = Rig(accumulate=Budget(10), on_nonfinite="drop", max_consecutive_skips=3)
    with pytest.raises(TooManySkipsError):
        [rig.feed(gradient, weight) for _ in range(300)]
    assert not rig.used


def test_a_stream_of_no_weight_ends_the_run():
    rig = Rig(accumulate=Budget(10), max_consecutive_skips=3)
    with pytest.raises(TooManySkipsError):
        list(rig.gate.train(iter(float, 1), rig.toy, weight=lambda _: 0))


def lose(rig, good, of, windows):
    for index in range(windows * rig.gate.window):
        rig.feed(1.0 if index % of < good else math.nan)


@pytest.mark.parametrize(("of", "accumulate"), [(100, 1), (10, 1), (16, 16)])
def test_a_run_that_loses_nearly_all_its_batches_ends(of, accumulate):
    options = {"accumulate": accumulate, "on_nonfinite": "drop"}
    with pytest.raises(TooManySkipsError, match="learns next to nothing"):
        lose(Rig(**options), 1, of, 250)
    lose(rig := Rig(max_consecutive_skips=None, **options), 1, of, 250)
    assert rig.toy.w.item() == -rig.gate.updates < 0


@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_run_that_keeps_a_quarter_goes_on(accumulate):
    lose(rig := Rig(accumulate=accumulate, on_nonfinite="drop"), 1, 4, 400)
    assert rig.gate.updates == 100 * accumulate


def test_what_a_run_has_lost_counts_after_a_resume():
    lose(first := Rig(), 1, 90, 91)
    (second := Rig()).gate.load_state_dict(stored(first.gate.state_dict()))
    with pytest.raises(TooManySkipsError):
        lose(second, 0, 1, 20)


def test_a_window_of_only_drops_has_the_loss_nan():
    rig = Rig(on_nonfinite="drop")
    assert f"{rig.feed(math.nan, 1).loss:.2f}" == "nan"
    assert f"{rig.gate.update([math.nan], rig.toy).loss:.2f}" == "nan"


def test_adapters_that_reentrant_checkpoints_cut_off_are_named():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(4)))

    def loss_of(x):
        with pytest.warns(UserWarning, match="None of the inputs"):
            return model[3](checkpoint(model[:3], x, use_reentrant=True)).mean()

    reports = Gate(model, sgd(model)).train(torch.ones(9, 1, 2), loss_of)
    assert "0.weight" in the_one_warning(lambda: list(reports), "6 of the 8 trained tensors")


def test_heads_that_take_turns_get_no_warning():
    model = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(20))
    gate = Gate(model, sgd(model))
    list(gate.train(range(40), lambda index: model[index // 2](torch.ones(2)).mean()))
    assert gate.updates == 40
