"""The size of each backward pass, and the corners of a window's sums and reports."""

import math

import pytest
import torch
from support.toy import Rig, Toy, stored

from gradgate import Budget, NonFiniteGradientError, Value
from gradgate.torch import Gate


def shares(rig, weights):
    """What a hook sees of a gradient of 1, in each backward pass."""
    seen = []
    handle = rig.toy.w.register_hook(lambda grad: seen.append(grad.item()))
    for weight in weights:
        rig.feed(1.0, weight)
    handle.remove()
    return seen


@pytest.mark.parametrize(
    ("first", "share"), [(8, 1 / 2), (2, 1 / 8), (16, 1), (1.9, 1 / 2), (17, 1 / 2)]
)
def test_a_window_is_taken_to_be_like_the_last_unless_it_starts_far_off(first, share):
    rig = Rig(accumulate=2)
    shares(rig, [6, 10])
    shares(rig, [0, 0])  # an empty window says nothing about the usual weight
    assert shares(rig, [first]) == [share]


def test_a_window_of_one_needs_no_guess():
    assert shares(Rig(), [8, 4, 6]) == [1, 1, 1]


def test_a_window_without_weights_does_not_go_by_the_weights_of_the_last():
    rig = Rig(accumulate=Budget(4))
    shares(rig, [2, 2])
    assert shares(rig, [None] * 4) == [1 / 4] * 4


def test_a_budget_expects_batches_of_the_usual_weight():
    rig = Rig(accumulate=Budget(16))
    assert shares(rig, [4] * 4) == [1 / 4] * 4
    assert shares(rig, [6]) == [6 / 16]


@pytest.mark.parametrize(("second", "share"), [(3, 3 / 2), (4, 4 / 5)])
def test_the_total_is_guessed_anew_once_it_is_more_than_twice_the_guess(second, share):
    rig = Rig(accumulate=2)
    assert shares(rig, [1, second]) == pytest.approx([1 / 2, share])
    assert rig.toy.w.item() == pytest.approx(-1)


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 64), (torch.float16, 8)])
def test_a_batch_is_divided_by_only_so_many_of_its_like(dtype, most):
    assert shares(Rig(dtype=dtype, accumulate=1000), [None]) == [1 / most]


def test_a_model_that_is_cast_between_windows_is_divided_as_its_new_dtype():
    rig = Rig(accumulate=1000)
    rig.feed(1.0)
    rig.gate.flush()
    rig.toy.half()
    assert shares(rig, [None]) == [1 / 8]


def test_an_epochs_short_window_has_its_exact_shares():
    rig = Rig(accumulate=4)
    assert [shares(rig, [None])[0] for _ in rig.gate.epoch(range(6))] == [1 / 4] * 4 + [1 / 2] * 2


def test_a_loss_of_weight_zero_needs_no_graph_and_is_not_a_drop():
    rig = Rig(accumulate=2, on_nonfinite="drop")
    rig.gate.backward(torch.tensor(math.nan), weight=0)
    rig.gate.step()
    report = rig.feed(3.0, 2)
    assert (report.dropped, report.nonfinite_batches, rig.gate.drops) == ((), (), 0)
    assert rig.toy.w.item() == -3


@pytest.mark.parametrize("resumed", [False, True])
def test_a_dropped_loss_is_among_the_nonfinite_batches(resumed):
    rig = Rig(accumulate=3, on_nonfinite="drop")
    rig.feed(1.0)
    rig.feed(math.nan)
    if resumed:
        rig.gate.load_state_dict(stored(rig.gate.state_dict()))
    report = rig.feed(3.0)
    assert (report.dropped, report.nonfinite_batches, rig.toy.w.item()) == ((1,), (1,), -2)


@pytest.mark.parametrize(
    ("weights", "reason", "norm"), [([0, 0], "empty", "0.0"), ([1, 1], "nonfinite", "nan")]
)
def test_a_window_with_nothing_in_it_has_no_tensor_to_blame(weights, reason, norm):
    rig = Rig(accumulate=2, on_nonfinite="drop")
    report = [rig.feed(math.nan, weight) for weight in weights][-1]
    assert (report.reason, str(report.norm), str(report.norm_after)) == (reason, norm, norm)
    assert (report.nonfinite, dict(report.tensor_norms), report.loss) == ((), {}, None)


@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_sparse_and_dense_gradients_add_up_in_one_wide_sum(order):
    table = torch.nn.Embedding.from_pretrained(torch.zeros(2, 2), freeze=False)
    optimizer = torch.optim.SGD(table.parameters(), lr=1)
    gate = Gate(table, optimizer, accumulate=2, accumulate_dtype=torch.float64)
    for row, table.sparse in enumerate(order):
        gate.backward(table(torch.tensor([row])).sum() * (row + 1))
        gate.step()
    assert table.weight.tolist() == [[-0.5, -0.5], [-1, -1]]


def test_wide_sums_are_kept_out_of_grad_and_do_not_outlive_a_load():
    rig = Rig(accumulate=2, dtype=torch.bfloat16, accumulate_dtype=torch.float32)
    rig.feed(5.0)
    assert rig.toy.w.grad is None
    with pytest.raises(RuntimeError, match="no new micro-batch"):
        rig.gate.step()
    rig.gate.load_state_dict(Rig(dtype=torch.bfloat16).gate.state_dict())
    rig.epoch([1.0, 3.0])
    assert rig.toy.w.item() == -2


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


def test_a_loss_with_no_graph_is_refused_and_the_window_kept():
    rig = Rig(accumulate=2)
    rig.feed(1.0)
    with pytest.raises(ValueError, match="does not require grad"):
        rig.gate.backward(torch.tensor(1.0))
    rig.feed(3.0)
    assert rig.toy.w.item() == -2


@pytest.mark.parametrize("when", ["backward", "flush", "state_dict"])
def test_a_parameter_from_outside_the_model_that_joins_with_no_gradient(when):
    toy, extra = Toy(), Toy()
    optimizer = torch.optim.SGD(toy.parameters(), lr=1)
    gate = Gate(toy, optimizer, accumulate=3)
    gate.backward(toy(1.0))
    gate.step()
    optimizer.add_param_group({"params": [extra.w]})
    if when == "state_dict":
        assert len(gate.state_dict()["parameters"]) == 2
    if when != "flush":
        gate.backward(toy(1.0) + extra(4.0))
        gate.step()
    gate.flush()
    assert (toy.w.item(), extra.w.item()) == (-1, 0 if when == "flush" else -2)


def test_the_old_sums_of_a_parameter_that_has_just_joined_are_not_saved():
    toy, extra = Toy(), Toy()
    optimizer = torch.optim.SGD(toy.parameters(), lr=1)
    gate = Gate(toy, optimizer, accumulate=2)
    extra(100.0).backward()
    gate.backward(toy(1.0))
    gate.step()
    optimizer.add_param_group({"params": [extra.w]})
    state = stored(gate.state_dict())
    gate = Gate(toy, optimizer, accumulate=2)
    gate.load_state_dict(state)
    gate.flush()
    assert (toy.w.item(), extra.w.item()) == (-1, 0)


def test_a_state_loads_after_its_group_was_added_to_the_new_gates_optimizer():
    model = torch.nn.ModuleList([Toy(), Toy()])
    whole = Gate(model, torch.optim.SGD(model.parameters(), lr=1), accumulate=2)
    whole.backward(model[0](1.0) + model[1](2.0))
    optimizer = torch.optim.SGD(model[0].parameters(), lr=1)
    gate = Gate(model, optimizer, accumulate=2)
    optimizer.add_param_group({"params": [model[1].w]})
    gate.load_state_dict(whole.state_dict())
    gate.flush()
    assert [toy.w.item() for toy in model] == [-1, -2]


def test_a_load_replaces_sums_that_the_saved_window_did_not_have():
    model = torch.nn.ModuleList([Toy(), Toy()])
    gate = Gate(model, torch.optim.SGD(model.parameters(), lr=1), accumulate=3)
    gate.backward(model[0](1.0))
    state = gate.state_dict()
    gate.backward(model[1](5.0))
    gate.load_state_dict(state)
    gate.flush()
    assert [toy.w.item() for toy in model] == [-1, 0]
