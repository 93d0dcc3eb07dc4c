"""Under `on_nonfinite="drop"`, the update is that of the good batches."""

import copy
import json
import math
import pickle
import random

import numpy as np
import pytest
import torch
from support.gates import Faulty, assert_same, rows, seed_all, sgd_gate
from support.reference import close
from support.toy import Rig, batches, stored

from gradgate import AutoClip, TooManySkipsError, Value

DOUBLE = torch.float64


def test_three_percent_of_bad_batches_cost_no_update():
    draw = random.Random(0)
    data = [math.nan if draw.random() < 0.03 else draw.uniform(1, 2) for _ in range(640)]
    rig = Rig(dtype=DOUBLE, accumulate=32, on_nonfinite="drop")
    assert sum(bool(report.dropped) for report in rig.gate.train(data, rig.toy)) > 5
    assert rig.used == [close([np.nanmean(data[i : i + 32])], 1e-12) for i in range(0, 640, 32)]


@pytest.mark.parametrize(
    "faults",
    [("data",), ("forward",), ("backward",), ("loss alone",), ("backward", "data")],
    ids=str,
)
@pytest.mark.parametrize(
    "options",
    [{}, {"clip": [Value(9), AutoClip(100)]}, {"scaler": torch.amp.GradScaler("cpu")}],
    ids=["plain", "rules", "scaler"],
)
def test_a_drop_gives_the_update_of_the_others_with_their_random_numbers(caplog, faults, options):
    kinds = [None, faults[0], None, *faults[1:]]
    data = [(*b, kind) for b, kind in zip(batches([3, 4, 6, 2], DOUBLE), kinds, strict=False)]
    expected = Faulty()
    seed_all()
    for batch in data:
        share = rows(batch) / 9
        copy.deepcopy(expected)(batch) if batch[2] else (expected(batch) * share).backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    afterwards = torch.rand(()), random.random(), np.random.rand()

    model, gate = sgd_gate(Faulty(), on_nonfinite="drop", **copy.deepcopy(options))
    seed_all()
    report = gate.update(data, model, weight=rows)
    assert_same(model, expected, 1e-7)
    assert (torch.rand(()), random.random(), np.random.rand()) == afterwards
    assert (report.step, report.weight, report.skipped) == (0, 9, False)
    assert report.dropped == tuple(i for i, kind in enumerate(kinds) if kind)
    assert report.nonfinite_batches == tuple(i for i in report.dropped if kinds[i] != "backward")
    assert "Step 0 dropped micro-batch 1" in caplog.text
    assert "finite gradients" not in caplog.text


def test_a_scalers_routine_overflow_drops_nothing_and_a_drop_keeps_the_scale():
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    rig = Rig(accumulate=2, scaler=scaler, on_nonfinite="drop")

    def loss(gradient):
        return (rig.toy.w.half() * gradient).float().sum()

    reports = list(rig.gate.train([1, 200, math.nan, 3, math.nan, math.nan, 1, 200], loss))
    assert [(r.reason, r.dropped, r.loss_scale) for r in reports] == [
        ("nonfinite", (), 1024),
        (None, (0,), 512),
        ("nonfinite", (0, 1), 512),
        (None, (), 512),
    ]
    assert (rig.used, rig.gate.drops) == ([[3], [100.5]], 3)


def test_windows_with_nothing_left_count_as_skips_in_a_row():
    rig = Rig(on_nonfinite="drop", max_consecutive_skips=1)
    with pytest.raises(TooManySkipsError, match="all its micro-batches were dropped"):
        list(rig.gate.train([math.nan] * 2, rig.toy))


def test_a_nan_that_does_not_come_again_costs_nothing():
    rig, faults = Rig(on_nonfinite="drop"), [math.nan]
    rig.toy.w.register_hook(lambda grad: grad * (faults.pop() if faults else 1))
    assert (rig.gate.update([1.0, 3.0], rig.toy).dropped, rig.used) == ((), [[2]])


def test_drops_are_in_the_log_and_the_state(tmp_path):
    rig = Rig(on_nonfinite="drop", log=tmp_path / "run.jsonl")
    report = rig.gate.update([1.0, math.nan], rig.toy)
    record = json.loads((tmp_path / "run.jsonl").read_text().splitlines()[-1])
    assert (record["dropped"], record["drops"]) == ([1], 1)
    assert "dropped=(1,)" in repr(pickle.loads(pickle.dumps(report)))
    resumed = Rig()
    resumed.gate.load_state_dict(stored(rig.gate.state_dict()))
    assert resumed.gate.drops == 1


def test_backward_drops_a_bad_loss_and_skips_for_a_bad_gradient():
    rig = Rig(accumulate=3, on_nonfinite="drop")
    rig.feed(1.0)
    rig.feed(math.nan)
    rig.gate.load_state_dict(stored(rig.gate.state_dict()))
    report = rig.feed(3.0)
    assert (rig.used, report.dropped, report.nonfinite_batches, report.weight) == (
        [[2]],
        (1,),
        (1,),
        2,
    )
    assert rig.epoch([math.nan] * 3)[-1].reason == "nonfinite"
    rig.gate.backward((rig.toy.w * 0).sqrt().sum())
    assert (rig.gate.flush().reason, rig.gate.report.dropped, rig.gate.drops) == (
        "nonfinite",
        (),
        4,
    )


@pytest.mark.parametrize("scaled", [False, True])
def test_a_gradient_that_overflows_is_a_bad_batch_only_without_a_scaler(scaled):
    rig = Rig(on_nonfinite="drop", scaler=torch.amp.GradScaler("cpu") if scaled else None)
    report = rig.gate.update([2.0, 1e30], lambda value: rig.toy(value) * value)
    expected = (True, (), 0) if scaled else (False, (1,), -4)
    assert (report.skipped, report.dropped, rig.toy.w.item()) == expected


def test_the_random_numbers_after_a_window_do_not_depend_on_a_drop_of_its_last_batch():
    def after(last):
        torch.manual_seed(0)
        rig = Rig(on_nonfinite="drop")
        rig.gate.update([1.0, last], lambda value: rig.toy(value * torch.rand(1)))
        return torch.rand(1).item()

    assert after(math.nan) == after(1.0)


@pytest.mark.parametrize("resumed", [False, True])
def test_a_dropped_loss_is_among_the_nonfinite_batches(resumed):
    rig = Rig(accumulate=3, on_nonfinite="drop")
    rig.feed(1.0)
    rig.feed(math.nan)
    if resumed:
        rig.gate.load_state_dict(stored(rig.gate.state_dict()))
    report = rig.feed(3.0)
    assert (report.dropped, report.nonfinite_batches, rig.toy.w.item()) == ((1,), (1,), -2)
