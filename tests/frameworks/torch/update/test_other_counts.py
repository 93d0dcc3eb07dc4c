"""Where one weight for each batch cannot give the large batch, the gate says so, and only there."""

import copy
import logging
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import ranks, simulated
from support.gates import DOUBLE, assert_same, sgd, sgd_gate
from support.means import IGNORED, LOSSES, after_large_batch, kept, labelled, masked, run
from support.parallel import gated
from support.toy import network
from torch.utils.checkpoint import checkpoint

from gradgate.torch import Gate

two, device = ranks.fixture(2), simulated.fixture()
ways = pytest.mark.parametrize("way", ["train", "backward"])
SEVERAL, HIDDEN = "a sum of means", "does not show what it is a mean of"


class Fused(torch.autograd.Function):
    """A cross-entropy whose gradient is worked out in the forward pass."""

    @staticmethod
    def forward(ctx, outputs, labels):
        with torch.enable_grad():
            loss = F.cross_entropy(leaf := outputs.detach().requires_grad_(), labels)
            ctx.save_for_backward(*torch.autograd.grad(loss, leaf))
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0] * gradient, None


def normalised(outputs, targets, labels):
    weights = kept(outputs, labels)[:, 0] * (1 + (labels == 1))
    return ((outputs - targets).square().sum(1) * (weights / weights.sum())).sum()


INEXACT = {
    "two means": (SEVERAL, lambda o, t, y: F.cross_entropy(o, y) + 0.1 * F.mse_loss(o, t)),
    "a masked second": (SEVERAL, lambda o, t, y: F.mse_loss(o, t) + masked(o, t, y)),
    "heads": (SEVERAL, lambda o, t, y: torch.stack([F.cross_entropy(o, y), o.mean()]).mean()),
    "fused": (HIDDEN, lambda o, t, y: Fused.apply(o, y)),
    "fused, and a mean": (HIDDEN, lambda o, t, y: Fused.apply(o, y) + 0.1 * F.mse_loss(o, t)),
    "checkpoint": (HIDDEN, lambda o, t, y: checkpoint(F.cross_entropy, o, y, use_reentrant=False)),
    "reentrant": (HIDDEN, lambda o, t, y: checkpoint(F.cross_entropy, o, y, use_reentrant=True)),
    "masked checkpoint": (HIDDEN, lambda *batch: checkpoint(masked, *batch, use_reentrant=False)),
    "normalised": (HIDDEN, normalised),
}


def padded(*counts):
    """Batches of 12 rows, of which so many have a label."""
    window = labelled([12] * len(counts))
    for (*_, labels), count in zip(window, counts, strict=True):
        labels[:count], labels[count:] = torch.arange(count) % 3, IGNORED
    return window


@ways
@pytest.mark.parametrize("name", INEXACT)
def test_counts_that_differ_are_named_once(caplog, name, way):
    (message, loss), (model, gate) = INEXACT[name], sgd_gate(accumulate=2)
    run(gate, way, padded(11, 3, 2, 9), lambda b: loss(model(b[0]), *b[1:]))
    assert [message in each for each in caplog.messages] == [True]


@ways
@pytest.mark.parametrize("name", INEXACT)
def test_counts_that_are_alike_give_the_large_batch_in_silence(caplog, name, way):
    window, (_, loss), (model, gate) = padded(7, 7), INEXACT[name], sgd_gate(accumulate=2)
    run(gate, way, window, lambda b: loss(model(b[0]), *b[1:]))
    assert_same(model, after_large_batch(loss, window)[0])
    assert not caplog.messages


@ways
@pytest.mark.parametrize("name", [name for name in LOSSES if name != "a penalty computed first"])
def test_a_loss_that_gives_the_large_batch_is_silent(caplog, name, way):
    model, gate = sgd_gate(accumulate=4)
    run(gate, way, labelled([30, 1, 9, 2]), lambda b: LOSSES[name](model(b[0]), *b[1:]))
    assert not caplog.messages


@pytest.mark.parametrize(
    "penalty",
    [
        lambda w: w.square().mean(),
        lambda w: (w @ w.T - torch.eye(len(w))).square().mean(),
        lambda w: (w @ w.T).norm(),
        lambda w: F.mse_loss(w, torch.ones_like(w)),
    ],
)
def test_a_penalty_on_the_weights_is_no_second_count(caplog, penalty):
    model, gate = sgd_gate()
    gate.update(
        padded(11, 3), lambda b: F.cross_entropy(model(b[0]), b[2]) + penalty(model[0].weight)
    )
    assert not caplog.messages


@ways
def test_rows_that_differ_are_named_only_where_the_gate_cannot_count_them(caplog, way):
    model, gate = sgd_gate(accumulate=2)
    run(gate, way, labelled([9, 2]), lambda b: Fused.apply(model(b[0]), b[2].abs() % 3))
    assert (HIDDEN in caplog.text) == (way == "backward")


def test_a_dict_of_losses_is_named_until_each_has_its_count(caplog):
    def losses_of(batch):
        outputs = model(batch[0])
        return {"class": F.cross_entropy(outputs, batch[2]), "fit": F.mse_loss(outputs, batch[1])}

    window, (model, gate) = padded(11, 3), sgd_gate()
    gate.update(window, losses_of, weight=lambda b: {"class": (b[2] >= 0).sum(), "fit": len(b[0])})
    both = lambda o, t, y: F.cross_entropy(o, y) + F.mse_loss(o, t)  # noqa: E731
    assert_same(model, after_large_batch(both, window)[0])
    assert not caplog.messages
    gate.update(window, losses_of)
    assert SEVERAL in caplog.text


def test_unlike_losses_count_alike_in_silence(caplog):
    losses, window = [INEXACT["two means"][1], LOSSES["two means"]], padded(11, 3)
    model, gate = sgd_gate()
    gate.update([0, 1], lambda i: losses[i](model(window[i][0]), *window[i][1:]))
    assert not caplog.messages


def test_counts_that_begin_to_differ_late_are_named(caplog):
    model, gate = sgd_gate(accumulate=2)
    window = padded(7, 7) * 20 + padded(11, 3) * 45
    run(gate, "train", window, lambda b: INEXACT["two means"][1](model(b[0]), *b[1:]))
    assert len(caplog.messages) == 1


@ways
@pytest.mark.parametrize("name", ["fused", "fused, and a mean", "checkpoint", "masked checkpoint"])
def test_a_run_on_hidden_counts_that_differ_is_refused_until_they_are_given(name, way):
    def loss_of(batch):
        return INEXACT[name][1](model(batch[0]), *batch[1:])

    window, (model, gate) = padded(11, 3), sgd_gate(accumulate=2)
    run(gate, way, window * 7, loss_of)
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"8 of the first 8 windows.*its rows for a mean"):
        run(gate, way, window, loss_of)
    assert_same(model, before, 0)
    assert gate.updates == 7
    assert gate.update(window, loss_of, weight=lambda batch: (batch[2] >= 0).sum()).weight == 14


@ways
def test_a_hidden_sum_that_is_divided_by_its_count_is_counted(caplog, way):
    def loss(outputs, _, labels):
        summed = partial(F.cross_entropy, reduction="sum")
        return checkpoint(summed, outputs, labels, use_reentrant=True) / (labels >= 0).sum()

    window, (model, gate) = padded(11, 3), sgd_gate(accumulate=2)
    (report,) = run(gate, way, window, lambda b: loss(model(b[0]), *b[1:]))
    assert_same(model, after_large_batch(loss, window)[0])
    assert (report.weight, caplog.messages) == (14, [])


def dice(outputs, _, labels):
    chances, wanted = outputs.sigmoid(), kept(outputs, labels)
    return 1 - (2 * (chances * wanted).sum() + 1) / (chances.sum() + wanted.sum() + 1)


@pytest.mark.parametrize(
    ("loss", "window"),
    [
        (INEXACT["two means"][1], padded(11, 3) * 20),
        (INEXACT["normalised"][1], padded(11, 3) * 20),
        (INEXACT["fused"][1], (padded(7, 7) * 2 + padded(7, 2)) * 12),
        (INEXACT["fused"][1], padded(7, 7) * 16 + padded(7, 2) * 9),
        (dice, padded(11, 3) * 20),
    ],
    ids=["two means", "normalised", "an odd window", "later", "no mean at all"],
)
def test_any_other_run_goes_on(loss, window):
    model, gate = sgd_gate(accumulate=2)
    run(gate, "backward", window, lambda b: loss(model(b[0]), *b[1:]))
    assert gate.updates == len(window) / 2


def test_a_compiled_sum_of_means_is_named(caplog):
    model, gate = sgd_gate(accumulate=2)
    loss = INEXACT["two means"][1]
    forward = torch.compile(lambda x, *rest: loss(model(x), *rest), backend="aot_eager")
    run(gate, "backward", padded(11, 3), lambda batch: forward(*batch))
    assert SEVERAL in caplog.text


class Traceable(Fused):
    @staticmethod
    def forward(ctx, outputs, labels):
        wanted, mask = F.one_hot(labels.clamp(min=0), 3), kept(outputs, labels)
        ctx.save_for_backward((outputs.softmax(1) - wanted) * (mask / mask.sum()))
        return -(outputs.log_softmax(1) * wanted * mask).sum() / mask.sum()


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")
@pytest.mark.parametrize("loss", [lambda o, _: o.logsumexp((0, 1)), Traceable.apply])
def test_a_compiled_loss_of_which_nothing_shows_is_named(caplog, loss):
    torch.compiler.reset()
    model, gate = sgd_gate(accumulate=2)
    forward = torch.compile(lambda x, y: loss(model(x), y), backend="aot_eager")
    run(gate, "backward", padded(11, 3), lambda batch: forward(batch[0], batch[2]))
    assert "may differ" in caplog.text


def _logged(work):
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("gradgate").addHandler(handler)
    try:
        work()
    finally:
        logging.getLogger("gradgate").removeHandler(handler)
    return messages


def _on_ranks(rank, name, counts):
    model, gate = gated("DDP", network(DOUBLE))
    window, (_, loss) = padded(counts[rank]), INEXACT[name]
    return len(_logged(lambda: run(gate, "backward", window, lambda b: loss(model(b[0]), *b[1:]))))


@pytest.mark.parametrize("name", ["two means", "fused"])
def test_the_ranks_are_compared(two, name):
    assert two.run(_on_ranks, name, (11, 3)) == [1, 1]
    assert two.run(_on_ranks, name, (7, 7)) == [0, 0]


def _until_refused(rank):
    model, gate = gated("DDP", network(DOUBLE))
    with pytest.raises(ValueError, match="hides what the loss"):
        run(gate, "backward", padded(3 + 8 * rank) * 9, lambda b: Fused.apply(model(b[0]), b[2]))
    return gate.updates


def test_all_ranks_are_refused_together(two):
    assert two.run(_until_refused) == [7, 7]


def _on_a_device(rank, name):
    model, (_, loss) = network(DOUBLE).to(simulated.DEVICE), INEXACT[name]
    window = [tuple(part.to(simulated.DEVICE) for part in b) for b in padded(11, 3)]
    gate = Gate(model, sgd(model, 0.1))
    with simulated.waits() as found:
        messages = _logged(lambda: gate.update(window, lambda b: loss(model(b[0]), *b[1:])))
    return len(found), len(messages)


@pytest.mark.parametrize("name", ["two means", "fused", "normalised"])
def test_looking_adds_no_wait(device, name):
    assert device.run(_on_a_device, name) == [(1, 1)]
