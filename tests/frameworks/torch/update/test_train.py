"""Gate.train and Gate.update, against one large batch in float64."""

import copy
import json
import math
import pickle
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.reference import close
from support.toy import Rig, Toy, batches, large_batch_step, loss_of, network, stored
from torch.utils.data import DataLoader, TensorDataset

from gradgate import AutoClip, Budget, Schedule, TooManySkipsError, Value
from gradgate.torch import Gate, optim

DOUBLE = torch.float64


def rows(batch):
    return len(batch[0])


def start(model=None, rate=0.1, **options):
    model = model or network(DOUBLE)
    return model, Gate(model, torch.optim.SGD(model.parameters(), lr=rate), **options)


def reference(windows, limit=math.inf):
    model = network(DOUBLE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    doubled = [[tuple(part.double() for part in batch) for batch in window] for window in windows]
    results = [large_batch_step(model, optimizer, window, limit) for window in doubled]
    return model, results


def assert_same(model, expected, tolerance=1e-12):
    ours = {name: value.double() for name, value in model.state_dict().items()}
    theirs = {name: value.double() for name, value in expected.state_dict().items()}
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@given(
    sizes=st.lists(st.integers(1, 6), min_size=1, max_size=9),
    length=st.integers(1, 4),
    bad=st.sets(st.integers(0, 8), max_size=3),
    sized=st.booleans(),
)
def test_an_epoch_equals_the_large_batches_of_its_good_rows(sizes, length, bad, sized):
    data, bad = batches(sizes, DOUBLE), {index for index in bad if index < len(sizes)}
    for index in bad:
        data[index][0][0, 0] = math.nan
    model, gate = start(clip=2.0, accumulate=length, on_nonfinite="drop")
    reports = list(
        gate.train(data if sized else iter(data), lambda b: loss_of(model, b), weight=rows)
    )
    spans = [range(i, min(i + length, len(data))) for i in range(0, len(data), length)]
    windows = [[data[i] for i in span if i not in bad] for span in spans]
    expected, results = reference(list(filter(None, windows)), 2.0)
    assert_same(model, expected)
    assert [(r.loss, r.norm) for r in reports if not r.skipped] == [
        close(x, 1e-12) for x in results
    ]
    assert [r.dropped for r in reports] == [tuple(i - s[0] for i in s if i in bad) for s in spans]
    assert [r.reason for r in reports] == [None if window else "nonfinite" for window in windows]
    assert (gate.epochs, gate.batches, gate.drops) == (1, len(data), len(bad))


def test_three_percent_of_bad_batches_cost_no_update():
    draw = random.Random(0)
    data = [math.nan if draw.random() < 0.03 else draw.uniform(1, 2) for _ in range(640)]
    rig = Rig(dtype=DOUBLE, accumulate=32, on_nonfinite="drop")
    assert sum(bool(report.dropped) for report in rig.gate.train(data, rig.toy)) > 5
    assert rig.used == [close([np.nanmean(data[i : i + 32])], 1e-12) for i in range(0, 640, 32)]


class Faulty(torch.nn.Module):
    """A network with dropout and batch norm. A batch's last item says how it goes wrong."""

    def __init__(self, dtype=DOUBLE):
        super().__init__()
        self.net = network(dtype)
        self.net.insert(1, torch.nn.BatchNorm1d(8, dtype=dtype))
        self.net.insert(2, torch.nn.Dropout(0.3))
        self.register_buffer("passes", torch.tensor(0))

    def forward(self, batch):
        inputs, targets, fault = batch
        self.passes += 1
        noise = random.random() + np.random.rand()
        outputs = self.net(inputs * (math.nan if fault == "data" else 1)) * noise
        loss = (outputs - targets).float().square().mean().to(inputs.dtype)
        if fault == "forward":
            return loss + (-outputs.abs().sum()).log()
        if fault == "loss alone":
            return loss + math.inf
        return loss + (outputs.sum() * 0).sqrt() if fault == "backward" else loss


def seed(value=5):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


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
    seed()
    for batch in data:
        share = rows(batch) / 9
        copy.deepcopy(expected)(batch) if batch[2] else (expected(batch) * share).backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    afterwards = torch.rand(()), random.random(), np.random.rand()

    model, gate = start(Faulty(), on_nonfinite="drop", **copy.deepcopy(options))
    seed()
    report = gate.update(data, model, weight=rows)
    assert_same(model, expected, 1e-7)
    assert (torch.rand(()), random.random(), np.random.rand()) == afterwards
    assert (report.step, report.weight, report.skipped) == (0, 9, False)
    assert report.dropped == tuple(i for i, kind in enumerate(kinds) if kind)
    assert report.nonfinite_batches == tuple(i for i in report.dropped if kinds[i] != "backward")
    assert "Step 0 dropped micro-batch 1" in caplog.text
    assert "finite gradients" not in caplog.text


def test_a_healthy_window_runs_each_batch_once_and_has_the_bits_of_the_loop():
    data = [(*batch, None) for batch in batches([4] * 8, DOUBLE)]
    (held, held_gate), (looped, gate) = (
        start(Faulty(), accumulate=4, on_nonfinite="drop") for _ in range(2)
    )
    seed()
    list(held_gate.train(data, held))
    seed()
    for batch in gate.epoch(data):
        gate.backward(looped(batch))
        gate.step()
    assert_same(held, looped, 0)
    assert held.passes == 8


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


def test_without_drop_a_bad_batch_skips_its_window():
    rig = Rig(accumulate=2)
    reports = list(rig.gate.train([1.0, math.nan, 1.0, 3.0], rig.toy))
    assert [(r.reason, r.nonfinite_batches, r.dropped) for r in reports] == [
        ("nonfinite", (1,), ()),
        (None, (), ()),
    ]
    assert rig.gate.update([], rig.toy).reason == "empty"
    assert rig.gate.update([math.nan], rig.toy, weight=lambda _: 0).reason == "empty"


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


def test_sixteen_bit_gradients_are_summed_in_float32():
    rig = Rig(dtype=torch.bfloat16, accumulate_dtype=torch.float32, on_nonfinite="drop")
    rig.gate.update([1.0] * 512 + [math.nan], lambda gradient: rig.toy(gradient).float())
    assert rig.used == [[1]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model_and_our_optimizer():
    model, data = network(DOUBLE), batches([4, 4, 4], DOUBLE)
    compiled = torch.compile(model, backend="aot_eager")
    data[1][1][0, 0] = math.inf
    gate = Gate(compiled, optim.SGD(model.parameters(), lr=0.1), clip=0.5, on_nonfinite="drop")
    gate.update(data, lambda batch: loss_of(compiled, batch), weight=rows)
    assert_same(model, reference([data[::2]], 0.5)[0])


# Several losses.


def two_heads(**options):
    model, gate = start(torch.nn.ModuleDict({"b": Toy(), "a": Toy()}), 1, **options)

    def losses(batch):
        return {name: toy(batch[0]) + batch[0] for name, toy in model.items()}

    return model, gate, losses


def test_each_loss_is_a_mean_by_its_own_weights():
    model, gate, losses = two_heads()
    report = gate.update(
        [(4.0, 2, 1), (0.0, 4, 3)], losses, weight=lambda b: {"b": b[1], "a": b[2]}
    )
    assert [p.item() for p in model.parameters()] == close([-4 / 3, -1])
    assert (report.weight, report.loss) == (6, close(7 / 3))
    assert list(report.losses.items()) == [("b", close(4 / 3)), ("a", 1)]


def test_a_loss_with_no_weight_adds_nothing():
    model, gate, losses = two_heads(on_nonfinite="drop")
    report = gate.update(
        [(2.0,), (4.0,)],
        lambda batch: {**losses(batch), "b": model["b"](math.nan)},
        weight=lambda _: {"b": 0, "a": 1},
    )
    assert [p.item() for p in model.parameters()] == [0, -3]
    assert (report.skipped, report.weight, dict(report.losses), report.dropped) == (
        False,
        0,
        {"a": 3},
        (),
    )


def test_losses_without_weights_count_equally_and_one_may_be_constant():
    model, gate, losses = two_heads()
    report = gate.update([(1.0,), (3.0,)], lambda b: {**losses(b), "c": torch.tensor(1.0)})
    assert ([p.item() for p in model.parameters()], report.loss) == ([-2, -2], 5)


def test_a_loss_that_is_injected_in_backward_keeps_its_size():
    class Inject(torch.autograd.Function):
        @staticmethod
        def forward(context, output, auxiliary):
            return output.clone()

        @staticmethod
        def backward(context, grad):
            return grad, torch.tensor(0.5)

    rig = Rig(accumulate=2)
    list(
        rig.gate.train([1, 3, 3, 1], lambda _: Inject.apply(rig.toy(0.0), rig.toy(1.0)), weight=int)
    )
    assert rig.used == [[1], [1]]


# Budgets.


@pytest.mark.parametrize("way", ["train", "backward", "resumed"])
def test_a_budget_closes_a_window_at_the_batch_that_reaches_it(way):
    data = batches([3, 1, 6, 12, 5, 5, 2], DOUBLE)
    model, gate = start(accumulate=Budget(10))
    reports = []
    if way == "train":
        reports = list(gate.train(data, lambda batch: loss_of(model, batch), weight=rows))
    for batch in () if way == "train" else data:
        gate.backward(loss_of(model, batch), weight=rows(batch))
        if way == "resumed":
            state, gate = stored(gate.state_dict()), start(model, accumulate=Budget(10))[1]
            gate.load_state_dict(state)
        reports.append(gate.step())
    assert [report.weight for report in (*reports, gate.flush()) if report] == [10, 12, 10, 2]
    assert_same(model, reference([data[:3], data[3:4], data[4:6], data[6:]])[0])


def test_a_budget_in_a_schedule_and_as_a_value():
    rig = Rig(accumulate=Schedule({0: 2, 1: Budget(3)}, unit="update"))
    assert [report.weight for report in rig.gate.train([1.0] * 6, rig.toy)] == [2, 3, 1]
    assert rig.gate.window == pickle.loads(pickle.dumps(Budget(3.0)))
    assert repr(rig.gate.accumulate) == "Schedule({0: 2, 1: Budget(3)}, unit='update', start=0)"
    with pytest.raises(ValueError, match=r"Under Budget\(3\) .* total weight over the budget"):
        rig.gate.total_updates(6, 1)
    for wrong in (0, math.inf, "4"):
        with pytest.raises((ValueError, TypeError), match="A Budget's n must be"):
            Budget(wrong)


def test_a_great_budget_that_is_flushed_early_loses_no_precision():
    rig = Rig(dtype=torch.float16, accumulate=Budget(10**9))
    rig.feed(0.01, weight=7)
    rig.gate.flush()
    assert rig.used == [close([0.01], 2**-9)]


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


# Resuming.


def test_resuming_between_any_two_updates_gives_the_same_bits():
    def run(saved=None):
        model = Faulty()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        gate = Gate(model, optimizer, clip=AutoClip(50, 4), accumulate=2, on_nonfinite="drop")
        (inputs, targets), parts, states = batches([15], DOUBLE)[0], [model, optimizer, gate], []
        inputs[4] = math.nan
        loader = DataLoader(TensorDataset(inputs, targets), 3, shuffle=True)
        seed()
        if saved:
            for part, state in zip(parts, saved, strict=False):
                part.load_state_dict(state)
            torch.set_rng_state(saved[-1])

        def loss(batch):
            return loss_of(model.net, batch)

        while gate.epochs < 2:
            for _ in gate.train(loader, loss, weight=rows, resume="skip"):
                states.append(
                    stored([*(part.state_dict() for part in parts), torch.get_rng_state()])
                )
        return model, gate, states

    whole, gate, states = run()
    assert (len(states), gate.drops) == (6, 2)
    for state in states:
        resumed, resumed_gate, _ = run(state)
        assert_same(resumed, whole, 0)
        assert resumed_gate.state_dict() == gate.state_dict()


def test_a_failed_step_is_finished_by_step_and_its_batches_are_not_run_again():
    def fail(*_):
        handle.remove()
        raise torch.OutOfMemoryError

    rig, data = Rig(accumulate=2), [1.0, 3.0, 5.0, 7.0]
    handle = rig.optimizer.register_step_post_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        list(rig.gate.train(data, rig.toy))
    rig.gate.step()
    list(rig.gate.train(data, rig.toy, resume="skip"))
    assert (rig.toy.w.item(), rig.gate.batches, rig.gate.updates) == (-8, 4, 2)


# Errors.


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
    model, gate = start(Faulty(), accumulate=2)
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


def test_a_loader_that_reuses_its_memory_is_refused():
    def loader(buffer):
        for value in range(4):
            yield buffer.fill_(value)

    rig = Rig(accumulate=2)
    with pytest.raises(ValueError, match="writes each batch into the memory of an earlier one"):
        list(rig.gate.train(loader(torch.zeros(1)), rig.toy))


@pytest.mark.parametrize("drops", [False, True])
def test_a_loss_that_takes_its_batch_apart(drops):
    rig = Rig(on_nonfinite="drop" if drops else "skip")
    data = [{"x": torch.tensor([value])} for value in (2.0, math.nan if drops else 2.0)]
    rig.gate.update(data, lambda batch: rig.toy(batch.pop("x")))
    assert rig.used == [[2]]
    with pytest.warns(UserWarning, match="writes to its batch") if drops else nullcontext():
        rig.gate.update([torch.ones(1)], lambda batch: rig.toy(batch.mul_(2)))
