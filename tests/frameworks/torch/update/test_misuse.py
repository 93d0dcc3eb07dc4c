"""A wrong call gets a clear error, and loses nothing."""

import copy
import math

import pytest
import torch
from support.gates import Faulty, assert_same, rows, sgd, sgd_gate
from support.reference import close
from support.toy import Rig, Toy, batches

from gradgate import GlobalNorm
from gradgate.torch import Gate

NAN, INF = math.nan, math.inf
DOUBLE = torch.float64


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda r: r.gate.step(), RuntimeError, "no new micro-batch"),
        (lambda r: r.gate.backward(r.toy.w.expand(2), weight=1), ValueError, "must be a scalar"),
        (lambda r: r.gate.backward(1.0, weight=1), TypeError, "not float"),
        (lambda r: r.gate.backward(r.toy(1.0).detach(), weight=1), ValueError, "require grad"),
        (lambda r: r.feed(9.0, weight=-1), ValueError, "0 or more"),
        (lambda r: r.feed(9.0, weight=INF), ValueError, "must be finite"),
        (lambda r: r.feed(9.0, weight=NAN), ValueError, "is NaN"),
        (lambda r: r.feed(9.0, weight=torch.ones(2)), ValueError, "Pass one number"),
        (lambda r: r.feed(9.0), ValueError, "with and without weight="),
        (lambda r: r.gate.backward(r.toy(9.0), weight=99, typo=1), TypeError, "typo"),
        (lambda r: r.gate.backward(r.toy(9.0), weight=99, inputs=[]), ValueError, "is empty"),
        (lambda r: r.gate.epoch([], resume="yes"), ValueError, "resume must be"),
    ],
)
def test_misuse_loses_nothing(misuse, error, message):
    rig = Rig(accumulate=2)
    rig.feed(1.0, weight=1)
    with pytest.raises(error, match=message):
        misuse(rig)
    rig.feed(3.0, weight=1)
    assert rig.used == [close([2])]


def test_backward_into_a_full_window():
    rig = Rig()
    rig.gate.backward(rig.toy(1.0))
    with pytest.raises(RuntimeError, match="window of 1 is full"):
        rig.gate.backward(rig.toy(9.0))
    rig.gate.step()
    assert rig.used == [[1]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda m: {"optimizer": torch.optim.LBFGS(m.parameters())}, TypeError, "needs 'closure'"),
        (
            lambda m: {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(sgd(m))},
            TypeError,
            r"call scheduler\.step\(metrics\) yourself",
        ),
        (lambda m: {"optimizer": m.parameters()}, TypeError, "Expected an optimizer"),
        (lambda m: {"optimizer": []}, ValueError, "no parameters"),
        (lambda m: {"model": [m]}, TypeError, "ModuleDict"),
        (lambda m: {"clip": GlobalNorm(1, only="v")}, ValueError, "matches no parameter"),
        (lambda m: {"accumulate_dtype": torch.int32}, TypeError, "accumulate_dtype"),
        (lambda m: {"scaler": 1024}, TypeError, "GradScaler"),
        (lambda m: {"on_skip": "print"}, TypeError, "on_skip"),
        (lambda m: {"data_group": "world"}, TypeError, "process group"),
    ],
)
def test_refusals_at_construction(options, error, message):
    model = Toy()
    with pytest.raises(error, match=message):
        Gate(**{"model": model, "optimizer": sgd(model), **options(model)})


def mixed_keys(model, batch):
    return {"a" if rows(batch) == 3 else "b": model(batch)}


@pytest.mark.parametrize(
    ("loss", "weight", "error", "message"),
    [
        (lambda m, b: None, None, TypeError, "loss_of returned the wrong thing.*not NoneType"),
        (lambda m, b: (m(b), 3), None, TypeError, "not tuple"),
        (lambda m, b: m(b).expand(2), None, ValueError, "must be a scalar"),
        (lambda m, b: m(b).detach(), None, ValueError, "does not require grad"),
        (lambda m, b: {}, None, ValueError, "empty dict"),
        (lambda m, b: {"loss": m(b), "logits": b[0]}, None, ValueError, "under 'logits'"),
        (lambda m, b: {"a": m(b)}, rows, ValueError, "keys 'a', but weight returned a single"),
        (lambda m, b: m(b), lambda b: {"a": 1}, ValueError, "a single value, but weight"),
        (lambda m, b: {"a": m(b)}, lambda b: {"b": 1}, ValueError, "same keys"),
        (mixed_keys, None, ValueError, r"\['a'\] for one batch and \['b'\]"),
        (mixed_keys, lambda b: {rows(b): 1}, ValueError, "for one batch and"),
        (lambda m, b: m(b), lambda b: None, TypeError, r"weight\(batch\) returned None"),
        (lambda m, b: m(b), lambda b: -1, ValueError, "0 or more"),
        (lambda m, b: m(b), lambda b: b[0], ValueError, "Pass one number"),
        (lambda m, b: m(b), 3, TypeError, "weight must be a function"),
        (lambda m, b: m(b) * (1 // (rows(b) - 4)), None, ZeroDivisionError, "division"),
    ],
)
def test_an_error_leaves_no_half_window(loss, weight, error, message):
    model, gate = sgd_gate(Faulty(), accumulate=2)
    data = [(*batch, None) for batch in batches([3, 4], DOUBLE)]
    before, random_state = copy.deepcopy(model), torch.get_rng_state()
    with pytest.raises(error, match=message):
        list(gate.train(data, lambda batch: loss(model, batch), weight=weight))
    assert_same(model, before, 0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (gate.batches, gate.state_dict()["window"]) == (0, None)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert [report.step for report in gate.train(data, model, resume="skip")] == [0]


def test_misuse():
    rig = Rig(accumulate=2)
    with pytest.raises(TypeError, match="loss_of must be a function"):
        rig.gate.train([1.0], rig.toy(1.0))
    with pytest.raises(TypeError, match=r"pass \[batch\]"):
        rig.gate.update({"x": 1}, rig.toy)
    with pytest.raises(TypeError, match="split must be"):
        rig.gate.update([1.0], rig.toy, split="rows")
    rig.feed(1.0)
    with pytest.raises(RuntimeError, match=r"Call gate\.flush\(\)"):
        rig.gate.update([1.0], rig.toy)
    assert rig.gate.flush().weight == 1


def test_train_refuses_a_window_that_its_loops_body_has_opened():
    rig = Rig(accumulate=2)
    reports = rig.gate.train([1.0] * 4, rig.toy)
    next(reports)
    rig.feed(1.0)
    with pytest.raises(RuntimeError, match="still open"):
        next(reports)


@pytest.mark.parametrize("weight", [{}, {"a": 1, "b": None}])
def test_a_weight_that_is_empty_or_has_a_hole_is_refused(weight):
    rig = Rig()
    with pytest.raises(TypeError, match=r"weight\(batch\) returned"):
        rig.gate.update(
            [1.0], lambda x: {"a": rig.toy(x), "b": rig.toy(x)}, weight=lambda _: weight
        )


def test_a_loss_with_no_graph_is_refused_and_the_window_kept():
    rig = Rig(accumulate=2)
    rig.feed(1.0)
    with pytest.raises(ValueError, match="does not require grad"):
        rig.gate.backward(torch.tensor(1.0))
    rig.feed(3.0)
    assert rig.toy.w.item() == -2
