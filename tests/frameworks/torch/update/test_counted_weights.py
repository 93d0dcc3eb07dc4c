"""Without weight=, a batch counts by what its loss is a mean of."""

import copy
import gc
import json
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import ranks, simulated
from support.gates import DOUBLE, assert_same, sgd, sgd_gate
from support.parallel import gated, weights_of
from support.toy import batches, joined, network, stored
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode

from gradgate import Budget
from gradgate.torch import Gate

two, device = ranks.fixture(2), simulated.fixture()
IGNORED = -100


def labelled(sizes, seed=0):
    """Inputs, targets, and labels of which about half are ignored, but never the first."""
    random, result = torch.Generator().manual_seed(seed), []
    for inputs, targets in batches(sizes, DOUBLE, seed):
        labels = torch.randint(3, (len(inputs),), generator=random)
        labels[1:][torch.rand(len(inputs) - 1, generator=random) < 0.5] = IGNORED
        result.append((inputs, targets, labels))
    return result


def masked(outputs, targets, labels):
    mask = labels != IGNORED
    return ((outputs - targets).square().sum(1) * mask).sum() / mask.sum().clamp(min=1)


def kept(outputs, labels):
    return (labels != IGNORED).to(outputs.dtype)[:, None]


def in_traffic_style(outputs, targets, labels):
    mask = kept(outputs, labels).expand_as(outputs)
    errors = (outputs - targets).abs() * (mask / mask.mean())
    return torch.where(errors.isnan(), 0, errors).mean()


LOSSES = {
    "over the mask's mean": lambda o, t, y: (
        ((o - t).square() * kept(o, y)).mean() / kept(o, y).mean() / 4
    ),
    "over the labels' share": lambda o, t, y: (
        F.cross_entropy(o, y, reduction="none").mean() / kept(o, y).mean()
    ),
    "over the weights' mean": lambda o, t, y: (t.exp() * (o - t).abs()).mean() / t.exp().mean(),
    "mask over its mean": in_traffic_style,
    "mask over its sum": lambda o, t, y: (
        (o - t).square() * (kept(o, y) / kept(o, y).sum() / 3)
    ).sum(),
    "rows' mask over its sum": lambda o, t, y: (
        (o - t).square().sum(1, keepdim=True) * (kept(o, y) / kept(o, y).sum())
    ).sum(),
    "masked mean of all": lambda o, t, y: ((o - t).square() * kept(o, y)).mean() / 0.37,
    "weighted mean of all": lambda o, t, y: ((o - t).square() * t.exp()).mean(),
    "cross-entropy": lambda o, t, y: F.cross_entropy(o, y),
    "class weights": lambda o, t, y: F.cross_entropy(o, y, o.new_tensor([1, 2, 5])),
    "smoothed": lambda o, t, y: F.cross_entropy(o, y, label_smoothing=0.1),
    "soft labels": lambda o, t, y: F.cross_entropy(o, t.softmax(1)),
    "summed and divided": lambda o, t, y: F.cross_entropy(o, y, reduction="sum") / (y >= 0).sum(),
    "masked sum": masked,
    "selected": lambda o, t, y: (o - t)[y != IGNORED].abs().mean(),
    "mse": lambda o, t, y: F.mse_loss(o, t),
    "l1": lambda o, t, y: F.l1_loss(o, t),
    "bce": lambda o, t, y: F.binary_cross_entropy_with_logits(o, t.sigmoid()),
    "kl": lambda o, t, y: F.kl_div(o.log_softmax(1), t.softmax(1), reduction="batchmean"),
    "distilled": lambda o, t, y: LOSSES["kl"](o / 2, t / 2, y) * 4,
    "times a reciprocal": lambda o, t, y: 1 / len(o) * (o - t).square().sum(),
    "halved first": lambda o, t, y: (o - t).square().sum() / 2 / len(o),
    "divided first": lambda o, t, y: (
        F.cross_entropy(o, y, reduction="none") / (y >= 0).sum()
    ).sum(),
    "rows first": lambda o, t, y: (o - t).square().mean(0).sum(),
    "rows first, twice": lambda o, t, y: (o - t).square().mean(0).mean(),
    "guarded": lambda o, t, y: F.cross_entropy(o, y).nan_to_num().clamp(max=99),
    "penalty first": lambda o, t, y: 0.5 * (o.sum() * 0 + 1).sum() + F.mse_loss(o, t),
    "heads": lambda o, t, y: sum([F.mse_loss(o, t), F.l1_loss(o, t)]) / 2,
    "stacked heads": lambda o, t, y: torch.stack([F.mse_loss(o, t), o.abs().mean()]).sum(),
    "steps of time": lambda o, t, y: torch.stack(
        [F.mse_loss(o[:, i], t[:, i]) for i in range(3)]
    ).mean(),
    "loop of samples": lambda o, t, y: sum(map(F.mse_loss, o, t)) / len(o),
    "stack of samples": lambda o, t, y: torch.stack(
        [F.mse_loss(o[i], t[i]) for i in range(len(o))]
    ).mean(),
    "two temperatures": lambda o, t, y: torch.stack(
        [F.cross_entropy(o, y), F.cross_entropy(o / 2, y)]
    ).mean(),
    "rows summed first": lambda o, t, y: ((o - t).square().sum(0) / len(o)).mean(),
    "weighted outputs": lambda o, t, y: (
        ((o - t).square().mean(0) * t.new_ones(3)).sum() / t.new_ones(3).sum()
    ),
    "a mean once more": lambda o, t, y: F.cross_entropy(o, y).mean(),
    "a penalty computed first": lambda o, t, y: (lambda p: F.cross_entropy(o, y) + p)(
        o.tanh().mean() * 0
    ),
    "scaled and divided": lambda o, t, y: (o - t).square().sum() / o.new_tensor(3.0) / len(o),
    "two means": lambda o, t, y: 2 * F.mse_loss(o, t) - 0.1 * o.sum(1).tanh().mean(),
}


MASKED = ["over the mask's mean", "mask over its mean", "mask over its sum", "weighted mean of all"]
MASKED += ["over the labels' share"]


def after_large_batch(loss, window):
    model = network(DOUBLE)
    inputs, *rest = joined(window)
    (value := loss(model(inputs), *rest)).backward()
    sgd(model, 0.1).step()
    return model, value.item()


def run(gate, way, window, loss_of):
    if way == "train":
        return list(gate.train(window, loss_of))
    return [r for b in gate.epoch(window) if (r := gate.backward(loss_of(b)) or gate.step())]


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


READ_COMPILED = ["cross-entropy", "class weights", "smoothed", "masked sum", "l1", "mse", "bce"]
READ_COMPILED += ["a mean once more", "a penalty computed first"]
COUNTS_ROWS = ["rows first", "rows first, twice", "loop of samples", "stack of samples"]
COUNTS_ROWS += ["weighted outputs", "scaled and divided", "two means"]


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
@pytest.mark.parametrize(
    ("name", "way", "backend"),
    [
        *((name, "backward", "aot_eager_decomp_partition") for name in READ_COMPILED),
        *((name, "train", "aot_eager") for name in COUNTS_ROWS),
        *((name, "backward", "aot_eager") for name in ("cross-entropy", "mse")),
        pytest.param("cross-entropy", "train", "inductor", marks=pytest.mark.slow),
    ],
)
def test_a_compiled_loss_equals_the_large_batch(name, way, backend):
    """Its graph is compiled for one size, then for any, and then for a single row."""
    torch.compiler.reset()
    window, loss = labelled([6, 4, 1]), LOSSES[name]
    model, gate = sgd_gate(accumulate=3)

    @torch.compile(backend=backend)
    def forward(inputs, targets, labels):
        outputs = model(inputs)
        return outputs, labels + 1, outputs.sum(), loss(outputs, targets, labels)

    run(gate, way, window, lambda batch: forward(*batch)[-1])
    assert_same(model, after_large_batch(loss, window)[0])


def test_reading_a_compiled_count_keeps_no_tensor_alive():
    model, gate = sgd_gate()
    forward = torch.compile(lambda x, y: F.cross_entropy(model(x), y), backend="aot_eager")
    for _ in range(2):  # the compiler itself keeps the first batch for a while
        ((inputs, _, labels),) = labelled([6])
        loss, memory = forward(inputs, labels), StorageWeakRef(inputs.untyped_storage())
        gc.disable()
        try:
            gate.backward(loss)
            del inputs, loss
            is_freed = memory.expired()
        finally:
            gc.enable()
        gate.step()
    assert is_freed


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
