"""A loss inside torch.compile is counted as it is outside."""

import gc

import pytest
import torch
import torch.nn.functional as F
from support.gates import DOUBLE, assert_same, sgd, sgd_gate
from support.means import LOSSES, after_large_batch, labelled, masked, run
from support.toy import joined, network
from torch.multiprocessing.reductions import StorageWeakRef

pytestmark = pytest.mark.filterwarnings(
    "ignore:`torch.jit.script_method` is deprecated",
    "ignore:The .grad attribute of a Tensor that is not a leaf",  # Dynamo's, after a graph break
)

AS_INDUCTOR = "aot_eager_decomp_partition"
"""It has Inductor's graphs, and compiles no kernel."""
NAMED = {
    "mse": F.mse_loss,
    "smooth l1": F.smooth_l1_loss,
    "huber": F.huber_loss,
    "soft margin": F.soft_margin_loss,
    "bce": lambda o, t, **how: F.binary_cross_entropy(o.sigmoid(), t.sigmoid(), **how),
    "with logits": lambda o, t, **how: F.binary_cross_entropy_with_logits(o, t.sigmoid(), **how),
}


def trained(loss, window, backend=AS_INDUCTOR, outside=lambda loss: loss):
    """The graph is compiled for one size, then for any, and then for a single row."""
    torch.compiler.reset()
    model, gate = sgd_gate(accumulate=len(window))

    @torch.compile(backend=backend)
    def forward(inputs, targets, labels):
        outputs = model(inputs)
        return outputs, labels + 1, outputs.sum(), loss(outputs, targets, labels)

    run(gate, "backward", window, lambda batch: outside(forward(*batch)[-1]))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_every_mean_equals_the_large_batch(name):
    window = labelled([6, 4, 1])
    assert_same(trained(LOSSES[name], window), after_large_batch(LOSSES[name], window)[0])


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "aot_eager") for name in ("cross-entropy", "mse", "over the labels' share")),
        pytest.param("cross-entropy", "inductor", marks=pytest.mark.slow),
    ],
)
def test_other_back_ends(name, backend):
    window = labelled([6, 4, 5, 1])
    assert_same(trained(LOSSES[name], window, backend), after_large_batch(LOSSES[name], window)[0])


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("name", NAMED)
def test_a_named_sum_is_told_from_a_mean(caplog, name, reduction):
    def loss(outputs, targets, _):
        return 0.01 * NAMED[name](outputs, targets, reduction=reduction)

    window, share = labelled([9, 4]), 1 if reduction == "mean" else 1 / 2
    expected, _ = after_large_batch(lambda *batch: loss(*batch) * share / 8, window)
    assert_same(trained(loss, window, outside=lambda loss: loss / 8), expected)
    assert "gradgate" not in [record.name for record in caplog.records]


@pytest.mark.parametrize("weights", [None, torch.tensor([1, 2, 5], dtype=DOUBLE)])
def test_a_summed_cross_entropy_has_equal_shares(caplog, weights):
    def loss(outputs, _, labels):
        return F.cross_entropy(outputs, labels, weights, reduction="sum")

    window = labelled([9, 4])
    assert_same(trained(loss, window), after_large_batch(lambda *b: loss(*b) / 2, window)[0])
    assert "gradgate" not in [record.name for record in caplog.records]


@pytest.mark.parametrize("name", ["cross-entropy", "masked sum", "two means"])
def test_a_graph_break_after_the_loss_hides_nothing(name):
    def loss(*batch):
        first = LOSSES[name](*batch)
        torch._dynamo.graph_break()
        return first * 3 + 1

    window = labelled([9, 4])
    assert_same(trained(loss, window), after_large_batch(loss, window)[0])


def test_a_term_that_is_also_returned_is_counted():
    torch.compiler.reset()
    window, (model, gate) = labelled([9, 4]), sgd_gate(accumulate=2)

    @torch.compile(backend=AS_INDUCTOR)
    def forward(inputs, *rest):
        return (term := masked(model(inputs), *rest)), 2 * term

    run(gate, "backward", window, lambda batch: forward(*batch)[1])
    assert_same(model, after_large_batch(lambda *batch: 2 * masked(*batch), window)[0])


@pytest.mark.parametrize("penalty", [lambda w: w.square().mean(), lambda w: (w @ w.T).abs().mean()])
def test_a_penalty_that_is_computed_first_gives_no_count(caplog, penalty):
    def loss(model, inputs, *rest):
        return 2 * penalty(model[0].weight) + masked(model(inputs), *rest)

    torch.compiler.reset()
    window, expected, (model, gate) = labelled([9, 4]), network(DOUBLE), sgd_gate(accumulate=2)
    forward = torch.compile(loss, backend=AS_INDUCTOR)
    run(gate, "backward", window, lambda batch: forward(model, *batch))
    loss(expected, *joined(window)).backward()
    sgd(expected, 0.1).step()
    assert_same(model, expected)
    assert "gradgate" not in [record.name for record in caplog.records]


def test_the_term_with_the_largest_coefficient_leads():
    def loss(outputs, targets, labels):
        small = 0.001 * F.cross_entropy(outputs, labels)
        return F.mse_loss(outputs, targets) + small

    window, (expected, gate) = labelled([9, 4]), sgd_gate()
    gate.update(window, lambda b: loss(expected(b[0]), *b[1:]), weight=len)
    assert_same(trained(loss, window), expected)


@pytest.mark.parametrize(
    "loss",
    [lambda o, t, _: (o * t).sum() / o.exp().sum(), lambda o, *_: o.square().sum().sqrt()],
    ids=["a ratio of sums", "a root"],
)
def test_a_divisor_that_has_a_gradient_is_no_count(loss):
    window, (expected, gate) = labelled([9, 4]), sgd_gate(accumulate=2)
    gate.update(window, lambda b: loss(expected(b[0]), *b[1:]), weight=1)
    assert_same(trained(loss, window), expected)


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
