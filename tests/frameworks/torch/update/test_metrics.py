"""A metric is the mean over the kept batches, each counted once, by the first loss's weights."""

import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ranks, simulated
from support.gates import DOUBLE, assert_same, sgd, sgd_gate, the_one_warning
from support.parallel import data_of, gated
from support.toy import Rig, batches, joined, loss_of, network, stored

import gradgate
from gradgate._log.reader import read
from gradgate.torch import Gate, explain

two, device = ranks.fixture(2, "spawn"), simulated.fixture()


def measured(model, batch):
    return loss_of(model, batch), {"positive": (batch[1] > 0).double().mean()}


def positive(window):
    return pytest.approx((joined(window)[1] > 0).double().mean().item(), rel=1e-12)


def feed(gate, way, window, function):
    if way == "train":
        return list(gate.train(window, function))
    reports = []
    for batch in gate.epoch(window):
        loss, metrics = function(batch)
        gate.backward(loss, metrics=metrics)
        reports.append(gate.step())
    return list(filter(None, reports))


@settings(max_examples=25)
@given(
    sizes=st.lists(st.integers(1, 9), min_size=2, max_size=5),
    bad=st.none() | st.integers(0, 1),
    capacity=st.sampled_from([2, 9]),
    explains=st.booleans(),
)
def test_across_drops_splits_and_explanations(sizes, bad, capacity, explains):
    def limited(batch):
        if len(batch[0]) > capacity:
            raise torch.OutOfMemoryError
        return measured(model, batch)

    window = batches(sizes, DOUBLE)
    if bad is not None:
        window[bad][0][-1, 0] = math.nan
    model, gate = sgd_gate(on_nonfinite="drop", explain=explains)
    report = gate.update(window, limited, split=True)
    assert report.metrics == {"positive": positive([b for i, b in enumerate(window) if i != bad])}
    assert (report.explanation is not None) == (explains and bad is not None)


@pytest.mark.parametrize("way", ["train", "backward"])
def test_metrics_change_no_weight_and_may_be_absent_or_nan(way):
    def function(index):
        loss = loss_of(model, window[index])
        some = {"some": (np.float32(1), None, torch.tensor([4]))[index]}
        return loss, {"loss again": loss, "nan": math.nan if index else 0, "flag": True, **some}

    window, (model, gate) = batches([1, 5, 2], DOUBLE), sgd_gate(accumulate=3, on_nonfinite="drop")
    (report,) = feed(gate, way, range(3), function)
    expected = {"loss again": report.loss, "nan": math.nan, "flag": 1, "some": 3}
    assert dict(report.metrics) == pytest.approx(expected, nan_ok=True)
    plain, plain_gate = sgd_gate()
    assert plain_gate.update(window, lambda batch: loss_of(plain, batch)).metrics == {}
    assert_same(model, plain, 1e-15)


def test_several_losses_and_a_batch_of_no_weight():
    rig = Rig()
    report = rig.gate.update(
        [(1, 9, 2.0), (3, 0, 6.0), (0, 1, math.nan)],
        lambda b: ({"z": rig.toy(1.0), "a": rig.toy(1.0)}, {"metric": b[2]}),
        weight=lambda b: {"z": b[0], "a": b[1]},
    )
    assert report.metrics == {"metric": 5}


def test_a_resume_in_mid_window():
    first, second = Rig(accumulate=2), Rig(accumulate=2)
    first.gate.backward(first.toy(1.0), weight=3, metrics={"m": torch.tensor(1.0)})
    first.gate.step()
    second.gate.load_state_dict(stored(first.gate.state_dict()))
    second.gate.backward(second.toy(1.0), weight=1, metrics={"m": 5})
    assert second.gate.step().metrics == {"m": 2}


def _on_ranks(rank, setup, way):
    def function(batch):
        loss, metrics = measured(model, batch)
        return loss, metrics | ({f"of {rank}": rank} if gate.updates == 1 else {})

    model, gate = gated(setup, network(DOUBLE), accumulate=2)
    count = 6 if rank == 0 or setup == "FSDP2" else 3
    return [dict(report.metrics) for report in feed(gate, way, data_of(rank, count), function)]


@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
@pytest.mark.parametrize("way", ["train", "backward"])
def test_over_ranks_that_have_different_names(two, setup, way):
    data = data_of(0, 6), data_of(1, 6 if setup == "FSDP2" else 3)
    expected = [{"positive": positive(data[0][i : i + 2] + data[1][i : i + 2])} for i in (0, 2, 4)]
    expected[1] |= {"of 0": 0, "of 1": 1}
    first, second = two.run(_on_ranks, setup, way)
    assert (first, second) == (expected, expected[: len(second)])


def _on_a_device(rank, way):
    def function(labels):
        accuracy = ((labels == 1).sum() / (labels >= 0).sum()).half()
        return F.cross_entropy(model(inputs), labels), {"accuracy": accuracy, "plain": 2}

    model, inputs = network().to(simulated.DEVICE), torch.ones(4, 6).to(simulated.DEVICE)
    rows = [[1, 1, 1, 0], [-100] * 4, [0, -100, -100, -100]]
    window = [torch.tensor(row).to(simulated.DEVICE) for row in rows]
    with simulated.waits() as found:
        (report,) = feed(Gate(model, sgd(model), accumulate=3), way, window, function)
    return len(found), dict(report.metrics)


@pytest.mark.parametrize("way", ["train", "backward"])
def test_metrics_add_no_wait(device, way):
    assert device.run(_on_a_device, way) == [(1, pytest.approx({"accuracy": 0.6, "plain": 2}))]


def test_they_reach_the_log_the_page_the_dict_and_the_pickle(tmp_path):
    with gradgate.Log(tmp_path / "log") as log:
        rig = Rig(log=log)
        report = rig.gate.update([1.0], lambda b: (rig.toy(b), {"accuracy": 0.5}))
        with pytest.raises(ValueError, match="'accuracy' of its own"):
            log.write(report, accuracy=1)
        rig.feed(1.0)
    assert report.as_dict()["metrics"] == pickle.loads(pickle.dumps(report)).metrics
    assert [row["metrics"] for row in gradgate.read_log(tmp_path / "log")] == [
        {"accuracy": 0.5},
        {},
    ]
    with open(tmp_path / "log", "rb") as file:
        assert read(file).series["numbers", "accuracy"].values.tolist() == [0.5]


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        (torch.ones(()), "must be a dict"),
        ({1: 2}, "must be a dict"),
        ({"each": torch.ones(2)}, r"'each' has the shape \(2,\)"),
        ({"text": "0.5"}, "'text' must be a real number"),
        ({"norm": 1}, "has 'norm' already"),
    ],
)
def test_wrong_metrics_are_refused_before_anything_is_written(metrics, message):
    rig = Rig()
    with pytest.raises((TypeError, ValueError), match=message):
        rig.gate.update([1.0], lambda b: (rig.toy(b), metrics))
    with pytest.raises((TypeError, ValueError), match=message):
        rig.gate.backward(rig.toy(1.0), metrics=metrics)
    assert (rig.toy.w.grad, rig.used) == (None, [])


def test_a_metric_may_not_have_the_name_of_a_loss():
    rig = Rig()
    with pytest.raises(ValueError, match="One of the losses has 'kl'"):
        rig.gate.update([1.0], lambda b: ({"kl": rig.toy(b)}, {"kl": 1}))


def test_a_loss_with_no_gradient_gets_one_hint():
    rig, one = Rig(), torch.ones(())
    reports = rig.gate.train([1.0] * 3, lambda b: {"main": rig.toy(b), "accuracy": one})
    the_one_warning(lambda: list(reports), "'accuracy' with no gradient")
    rig = Rig(accumulate=2)
    list(rig.gate.train([0, 1, 0, 0], lambda b: {"a": rig.toy(1), "b": rig.toy(1) if b else one}))


def test_the_function_explain_takes_the_same_loss_of():
    model, (batch,) = network(DOUBLE), batches([3], DOUBLE)
    batch[0][1] = math.nan
    assert explain(model, lambda b: measured(model, b), batch).rows == (1,)
