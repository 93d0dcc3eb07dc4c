"""An error that a NaN sets off inside loss_of is a bad batch. Any other passes through."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from support import ranks
from support.gates import DOUBLE, assert_same, sgd_gate
from support.parallel import gated, weights_of
from support.toy import batches, network

from gradgate import Budget
from gradgate.torch import explain

two = ranks.fixture(2)


def normal(model, batch):
    return -torch.distributions.Normal(model(batch[0]), 1.0, True).log_prob(batch[1]).mean()


def binary(model, batch):
    return F.binary_cross_entropy(model(batch[0]).sigmoid(), batch[1].sigmoid())


def matched(model, batch):
    outputs = model(batch[0])
    rows, columns = linear_sum_assignment((outputs[:, None] - batch[1]).square().sum(2).detach())
    return (outputs[rows] - batch[1][columns]).square().mean()


def asserting(model, batch):
    loss = (model(batch[0]) - batch[1]).square().mean()
    assert not loss.isnan()
    return loss


every_loss = pytest.mark.parametrize("loss", [normal, binary, matched, asserting])


def spoiled(*positions, seed=1):
    data = batches([4, 5, 3, 6], DOUBLE, seed)
    for position in positions:
        data[position][0][2, 0] = math.nan
    return data


def after(loss, *windows, weight=None):
    model, gate = sgd_gate()
    for window in windows:
        gate.update(window, partial(loss, model), weight=weight)
    return model


@every_loss
@pytest.mark.parametrize("bad", [(0,), (3,), (1, 2)])
@pytest.mark.parametrize("weight", [None, len])
def test_it_is_dropped(loss, bad, weight):
    model, gate = sgd_gate(on_nonfinite="drop", explain=True)
    report = gate.update(data := spoiled(*bad), partial(loss, model), weight=weight)
    found = report.explanation
    assert (report.dropped, found.cause, found.batch, found.rows) == (bad, "input", bad[0], (2,))
    assert_same(model, after(loss, [b for i, b in enumerate(data) if i not in bad], weight=weight))


def test_under_a_budget_and_with_no_batch_left():
    model, gate = sgd_gate(on_nonfinite="drop", accumulate=Budget(21))
    data = spoiled(1, 3)
    first, second = gate.train(data, partial(normal, model))
    assert (first.dropped, second.dropped, second.skipped) == ((1,), (0,), True)
    assert_same(model, after(normal, [data[0], data[2]]))


@every_loss
def test_otherwise_the_error_carries_the_explanation(loss):
    model, gate = sgd_gate()
    with pytest.raises((ValueError, RuntimeError, AssertionError)) as caught:
        gate.update(spoiled(1), partial(loss, model))
    assert caught.value.__notes__ == ["gradgate: Row 2 of micro-batch 1 holds NaN in `batch[0]`."]
    assert_same(model, network(DOUBLE))
    assert explain(model, partial(loss, model), spoiled(1)[1]).rows == (2,)


def test_a_nan_that_the_model_makes_is_traced_to_its_operator():
    model = network(DOUBLE)
    found = explain(model, partial(normal, lambda x: model(x).log()), spoiled()[0])
    assert (found.cause, found.operator) == ("forward", "log")


@pytest.mark.parametrize("how", ["skip", "drop"])
@pytest.mark.parametrize(
    ("error", "bad", "calls"),
    [
        (KeyError("labels"), (), 1),
        (KeyError("labels"), (0,), 3),
        (ValueError("the sum is not finite"), (), 2),
        (RuntimeError("CUDA error: device-side assert triggered"), (0,), 1),
        (torch.OutOfMemoryError(), (0,), 1),
    ],
)
def test_any_other_error_passes_through_untouched(error, bad, calls, how, capsys):
    def failing(batch):
        print(end=".")
        outputs = model(batch[0])  # noqa: F841
        raise error

    model, gate = sgd_gate(on_nonfinite=how)
    with pytest.raises(type(error)) as caught:
        gate.update(spoiled(*bad), failing)
    count = len(capsys.readouterr().out)
    assert (caught.value is error, hasattr(error, "__notes__"), count) == (True, False, calls)
    with pytest.raises(type(error)):
        explain(model, failing, spoiled(*bad)[0])


def _on_ranks(rank, bad, setup):
    model, gate = gated(setup, network(DOUBLE), on_nonfinite="drop", explain=True)
    report = gate.update(spoiled(*[bad] * rank, seed=rank), partial(normal, model))
    gate.update(spoiled(seed=rank), partial(normal, model))
    return weights_of(model), report.explanation.rank, gate.drops


@pytest.mark.parametrize("setup", ["DDP", "static"])
@pytest.mark.parametrize("bad", [0, 3])
def test_on_one_of_two_ranks(two, bad, setup):
    every = spoiled(seed=0) + spoiled(seed=1)
    expected = after(normal, every[: 4 + bad] + every[5 + bad :], every)
    assert two.run(_on_ranks, bad, setup) == [(pytest.approx(weights_of(expected)), 1, 1)] * 2


def _communicating(rank):
    def loss(batch):
        dist.all_reduce(torch.ones(1))
        return normal(model, batch)

    model, gate = gated("DDP", network(DOUBLE), on_nonfinite="drop")
    with pytest.raises((ValueError, RuntimeError)) as caught:
        gate.update(spoiled(*[0] * rank)[:1], loss)
    return caught.type


def test_a_loss_that_communicates_is_not_run_again_by_one_rank(two):
    assert two.run(_communicating) == [RuntimeError, ValueError]
