"""Without weight=, a batch counts by what its loss is a mean of."""

import copy
import json
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import ranks, simulated
from support.gates import DOUBLE, assert_same, sgd, sgd_gate
from support.means import IGNORED, LOSSES, MASKED, after_large_batch, kept, labelled, run
from support.parallel import gated, weights_of
from support.toy import batches, joined, network, stored
from torch.utils.flop_counter import FlopCounterMode

from gradgate import Budget
from gradgate.torch import Gate

two, device = ranks.fixture(2), simulated.fixture()


@pytest.mark.parametrize("way", ["train", "backward"])
@pytest.mark.parametrize("name", LOSSES)
@settings(max_examples=3)
@example(sizes=[4, 1, 2, 3, 16])
@given(sizes=st.lists(st.integers(1, 33), min_size=2, max_size=5))
def test_uneven_batches_equal_the_large_one(way, name, sizes):
    window, loss = labelled(sizes), LOSSES[name]
    model, gate = sgd_gate(accumulate=len(sizes))
    (report,) = run(gate, way, window, lambda b: loss(model(b[0]), *b[1:]))
    expected, value = after_large_batch(loss, window)
    assert_same(model, expected)
    assert report.loss == pytest.approx(value, rel=1e-12)


@pytest.mark.parametrize("way", ["train", "backward"])
@pytest.mark.parametrize("name", ["cross-entropy", "masked sum", "selected"])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_batch_with_no_labels_adds_nothing(way, name, place):
    window, loss = labelled([4, 7, 2]), LOSSES[name]
    window[place][2].fill_(IGNORED)
    model, gate = sgd_gate(accumulate=3)
    (report,) = run(gate, way, window, lambda b: loss(model(b[0]), *b[1:]))
    assert_same(model, after_large_batch(loss, window)[0])
    assert math.isfinite(report.loss)


@pytest.mark.parametrize("way", ["train", "backward"])
def test_a_penalty_on_the_weights_gives_no_count_though_it_comes_first(way):
    def loss(model, inputs, _, labels):
        penalty = sum(weight.square().mean() for weight in model.parameters())
        return 0.1 * penalty + F.cross_entropy(model(inputs), labels)

    window, expected = labelled([9, 2, 30]), network(DOUBLE)
    model, gate = sgd_gate(accumulate=3)
    run(gate, way, window, lambda batch: loss(model, *batch))
    loss(expected, *joined(window)).backward()
    sgd(expected, 0.1).step()
    assert_same(model, expected)


@pytest.mark.parametrize("way", ["train", "backward"])
def test_a_masked_sum_that_is_no_mean_keeps_equal_shares(way):
    def loss(outputs, targets, labels):
        return ((outputs - targets).square() * kept(outputs, labels)).sum()

    window = labelled([9, 1, 30])
    model, gate = sgd_gate(accumulate=3)
    run(gate, way, window, lambda b: loss(model(b[0]), *b[1:]))
    assert_same(model, after_large_batch(lambda *batch: loss(*batch) / 3, window)[0])


def test_a_loss_whose_tensors_are_offloaded_is_counted():
    window, loss = labelled([9, 4]), LOSSES["cross-entropy"]
    model, gate = sgd_gate(accumulate=2)
    with torch.autograd.graph.save_on_cpu():
        run(gate, "backward", window, lambda b: loss(model(b[0]), *b[1:]))
    assert_same(model, after_large_batch(loss, window)[0])


@pytest.mark.parametrize("way", ["train", "backward"])
def test_unlike_losses_count_alike(way):
    window, losses = labelled([30, 2]), [LOSSES["cross-entropy"], LOSSES["mse"]]
    model, gate = sgd_gate(accumulate=2)
    expected = copy.deepcopy(model)
    run(gate, way, [0, 1], lambda i: losses[i](model(window[i][0]), *window[i][1:]))
    (sum(f(expected(b[0]), *b[1:]) for f, b in zip(losses, window, strict=True)) / 2).backward()
    sgd(expected, 0.1).step()
    assert_same(model, expected)
    assert "weighting='equal'" in repr(gate)


@pytest.mark.parametrize(
    ("weight", "loss", "basis", "total"),
    [
        (None, lambda o: o.mean(), "loss", 102),
        (None, lambda o: o.square().mean().sqrt(), "rows", 34),
        (1, lambda o: o.mean(), "equal", 2),
        (lambda batch: 1, lambda o: o.mean(), "given", 2),
        (len, lambda o: o.mean(), "given", 34),
    ],
)
def test_the_repr_and_the_log_say_how_batches_count(tmp_path, weight, loss, basis, total):
    model, gate = sgd_gate(log=tmp_path / "log")
    with gate:
        report = gate.update(batches([32, 2], DOUBLE), lambda b: loss(model(b[0])), weight=weight)
    assert report.weight == total
    assert f"weighting={basis!r}" in repr(gate)
    assert json.loads((tmp_path / "log").read_text().splitlines()[-1])["weighting"] == basis


@pytest.mark.parametrize("form", [tuple, list, lambda b: {"x": b[0], "y": b[1]}])
def test_len_means_the_rows(form):
    window = batches([32, 2], DOUBLE)

    def loss_of(batch):
        inputs, targets = batch.values() if isinstance(batch, dict) else batch
        return F.mse_loss(model(inputs), targets)

    model, gate = sgd_gate()
    assert gate.update(map(form, window), loss_of, weight=len).weight == 34
    assert_same(model, after_large_batch(F.mse_loss, window)[0])


def test_len_is_refused_where_it_could_mean_either():
    model, gate = sgd_gate()
    with pytest.raises(ValueError, match="fields or samples"):
        gate.update(
            [[torch.ones(5, 6, dtype=DOUBLE)] * 2], lambda b: model(b[0]).mean(), weight=len
        )
    assert_same(model, network(DOUBLE), 0)


@pytest.mark.parametrize("way", ["train", "backward"])
def test_a_budget_counts_labels(way):
    window = labelled([4, 9, 3, 8, 2])
    counts = [int((labels >= 0).sum()) for *_, labels in window]
    model, gate = sgd_gate(accumulate=Budget(counts[0] + 1))
    report, *_ = run(gate, way, window[:2], lambda b: F.cross_entropy(model(b[0]), b[2]))
    assert report.weight == sum(counts[:2])
    assert_same(model, after_large_batch(LOSSES["cross-entropy"], window[:2])[0])


def test_a_loss_is_counted_under_a_dispatch_mode():
    window = batches([9, 2], DOUBLE)
    model, gate = sgd_gate()
    with FlopCounterMode(display=False):
        assert gate.update(window, lambda b: model(b[0]).sum() / len(b[0])).weight == 11


def test_a_resume_in_mid_window_has_the_same_bits():
    window, results = labelled([4, 9, 3, 8]), []
    for stop in (None, 2):
        model, gate = sgd_gate(accumulate=4)
        for index, (inputs, _, labels) in enumerate(window):
            if index == stop:
                state = stored(gate.state_dict())
                model, gate = sgd_gate(accumulate=4)
                gate.load_state_dict(state)
            gate.backward(F.cross_entropy(model(inputs), labels))
            gate.step()
        results.append(model)
    assert_same(*results, 0)


def _on_ranks(rank, setup, way):
    model, gate = gated(setup, network(DOUBLE), accumulate=2)
    run(gate, way, labelled([3 + 20 * rank, 5], rank), lambda b: F.cross_entropy(model(b[0]), b[2]))
    return weights_of(model)


@pytest.mark.parametrize("way", ["train", "backward"])
@pytest.mark.parametrize("setup", ["DDP", "static", "no wrapper", "FSDP2"])
def test_the_counts_add_up_over_ranks(two, setup, way):
    window = labelled([3, 5], 0) + labelled([23, 5], 1)
    expected = weights_of(after_large_batch(LOSSES["cross-entropy"], window)[0])
    assert two.run(_on_ranks, setup, way) == [pytest.approx(expected, abs=1e-12)] * 2


def _on_a_device(rank, name, way):
    model = network(DOUBLE).to(simulated.DEVICE)
    window = [tuple(part.to(simulated.DEVICE) for part in b) for b in labelled([30, 2, 9])]
    gate = Gate(model, sgd(model, 0.1), accumulate=3)
    with simulated.waits() as found:
        run(gate, way, window, lambda b: LOSSES[name](model(b[0]), *b[1:]))
    return len(found), weights_of(model.cpu())


@pytest.mark.parametrize("way", ["train", "backward"])
@pytest.mark.parametrize("name", ["cross-entropy", "masked sum", "mse", *MASKED])
def test_counting_adds_no_wait(device, name, way):
    expected = weights_of(after_large_batch(LOSSES[name], labelled([30, 2, 9]))[0])
    assert device.run(_on_a_device, name, way) == [(1, pytest.approx(expected, abs=1e-12))]
