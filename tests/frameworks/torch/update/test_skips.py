"""A skipped update changes nothing, and is reported."""

import copy
import gc
import json
import logging
import math
import weakref

import pytest
import torch
from support.gates import sgd
from support.toy import Rig, Toy, stored

import gradgate
from gradgate import NonFiniteGradientError, SkipSpikes, TooManySkipsError, Value
from gradgate.torch import Gate

NAN, INF = math.nan, math.inf


def test_a_skip_that_has_raised_needs_no_collector_to_free_its_gradients():
    rig = Rig(on_nonfinite="raise")
    gc.disable()
    try:
        with pytest.raises(NonFiniteGradientError):
            rig.feed(math.nan)
        gradient = weakref.ref(rig.toy.w.grad)
        rig.feed(1.0)
        assert gradient() is None
    finally:
        gc.enable()


def test_a_limit_of_no_skips_raises_at_the_first_and_a_negative_one_is_refused():
    with pytest.raises(TooManySkipsError):
        Rig(max_consecutive_skips=0).feed(math.nan)
    with pytest.raises(ValueError, match="max_consecutive_skips"):
        Rig(max_consecutive_skips=-1)


def test_a_mean_that_overflows_float16_never_reaches_the_weights(path):
    rig = Rig(dtype=torch.float16, accumulate=2, accumulate_dtype=torch.float32)
    for _ in range(2):
        rig.gate.backward(rig.toy(50000.0).float() * 2)
        report = rig.gate.step()
    assert (report.reason, report.nonfinite, rig.used) == ("nonfinite", ("w",), [])


def test_a_nan_batch_changes_nothing(path):
    rig = Rig(optimizer=lambda p: torch.optim.Adam(p, lr=1), clip=1.0, accumulate=2)
    rig.epoch([1.0, 1.0])
    before = copy.deepcopy([rig.toy.state_dict(), rig.optimizer.state_dict()["state"]])
    report = rig.epoch([1.0, NAN])[-1]
    assert (report.reason, report.nonfinite, report.nonfinite_batches) == (
        "nonfinite",
        ("w",),
        (1,),
    )
    after = [rig.toy.state_dict(), rig.optimizer.state_dict()["state"]]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    rig.epoch([1.0, 1.0])
    assert (rig.used, rig.scheduler.last_epoch, rig.gate.skips) == ([[1], [1]], 2, 1)


def test_our_optimizers_report_shows_a_gates_skip():
    rig = Rig(optimizer=gradgate.torch.optim.SGD)
    rig.epoch([1.0, NAN])
    assert rig.optimizer.report.reason == "nonfinite"


def test_a_spike_holds_the_scheduler():
    rig = Rig(clip=SkipSpikes(warmup=4))
    assert rig.epoch([1.0, 1.1, 0.9, 1.0, 1.0, 500.0])[-1].reason == "spike"
    assert (len(rig.used), rig.scheduler.last_epoch) == (5, 5)


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_on_skip_sees_the_bad_gradients(dtype):
    seen = []
    rig = Rig(
        2, accumulate_dtype=dtype, on_skip=lambda r: seen.append((r, rig.toy.w.grad.tolist()))
    )
    report = rig.feed([INF, 2.0])
    assert seen == [(report, [INF, 2])]


def test_after_raising_the_gradients_are_there_and_the_run_can_go_on():
    rig = Rig(on_nonfinite="raise")
    with pytest.raises(NonFiniteGradientError, match="'w'"):
        rig.feed(NAN)
    assert rig.toy.w.grad.isnan()
    rig.feed(2.0)
    assert rig.used == [[2]]


def test_too_many_skips_in_a_row():
    rig = Rig(max_consecutive_skips=2)
    rig.epoch([NAN, NAN, 1.0, NAN, NAN])
    with pytest.raises(TooManySkipsError, match=r"3 updates in a row.*'w'"):
        rig.feed(NAN)


def test_skips_are_logged_at_a_limited_rate(caplog, monkeypatch):
    rig = Rig()
    with caplog.at_level(logging.WARNING, "gradgate"):
        rig.epoch([NAN] * 5)
        rig.feed(1.0, weight=0)
        monkeypatch.setattr("gradgate._core.skips._SECONDS_BETWEEN_WARNINGS", 0)
        rig.feed(NAN)
    first, empty, later = caplog.messages
    assert "'w' held NaN or inf, and the loss was not finite in micro-batch 0" in first
    assert "no weight" in empty
    assert "4 more times" in later


def test_a_nonfinite_loss_with_finite_gradients_is_applied_and_reported(caplog):
    rig = Rig()
    rig.gate.backward(rig.toy(2.0) + INF)
    assert rig.gate.step().nonfinite_batches == (0,)
    assert rig.used == [[2]]
    assert "loss was not finite" in caplog.text


def test_the_log_has_every_decision(tmp_path):
    rig = Rig(log=tmp_path / "run.jsonl")
    rig.epoch([1.0, NAN, 3.0])
    rig.gate.close()
    records = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records if "step" in record] == [0, 1, 2]


def test_an_update_with_no_gradient_at_all_is_logged(caplog):
    model = Toy()
    gate = Gate(model, sgd(model))
    gate.backward(Toy()(1.0))  # of another model
    gate.step()
    assert "had no gradient at all" in caplog.text


def test_without_drop_a_bad_batch_skips_its_window():
    rig = Rig(accumulate=2)
    reports = list(rig.gate.train([1.0, math.nan, 1.0, 3.0], rig.toy))
    assert [(r.reason, r.nonfinite_batches, r.dropped) for r in reports] == [
        ("nonfinite", (1,), ()),
        (None, (), ()),
    ]
    assert rig.gate.update([], rig.toy).reason == "empty"
    assert rig.gate.update([math.nan], rig.toy, weight=lambda _: 0).reason == "empty"


def test_the_fatal_skip_is_in_the_log_and_skips_in_a_row_count_across_a_resume(tmp_path):
    first = Rig(max_consecutive_skips=2)
    first.epoch([math.nan] * 2)
    second = Rig(max_consecutive_skips=2, log=tmp_path / "run.jsonl")
    second.gate.load_state_dict(stored(first.gate.state_dict()))
    with pytest.raises(TooManySkipsError, match="3 updates in a row"):
        second.feed(math.nan)
    last = json.loads((tmp_path / "run.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["reason"]) == (2, "nonfinite")


@pytest.mark.parametrize(
    ("weights", "reason", "norm"), [([0, 0], "empty", "0.0"), ([1, 1], "nonfinite", "nan")]
)
def test_a_window_with_nothing_in_it_has_no_tensor_to_blame(weights, reason, norm):
    rig = Rig(accumulate=2, on_nonfinite="drop")
    report = [rig.feed(math.nan, weight) for weight in weights][-1]
    assert (report.reason, str(report.norm), str(report.norm_after)) == (reason, norm, norm)
    assert (report.nonfinite, dict(report.tensor_norms)) == ((), {})
    assert str(report.loss) == ("None" if reason == "empty" else "nan")


def test_a_skip_that_does_not_raise_clears_the_gradients():
    rig = Rig()
    assert rig.feed(math.nan).skipped
    assert rig.toy.w.grad is None


@pytest.mark.parametrize("options", [{"on_nonfinite": "raise"}, {"on_skip": lambda _: 1 / 0}])
def test_a_skip_that_raises_leaves_gradients_that_no_rule_has_clamped(options):
    rig = Rig(2, clip=Value(1), **options)
    with pytest.raises((NonFiniteGradientError, ZeroDivisionError)):
        rig.feed([math.inf, 3.0])
    assert rig.toy.w.grad.tolist() == [math.inf, 3]
