"""An update is that of one large batch: for uneven batches, several losses and any dtype."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.gates import Faulty, after_windows, around, assert_same, rows, seed_all, sgd, sgd_gate
from support.reference import close
from support.toy import Rig, Toy, batches, large_batch_step, loss_of, network
from torch import nn

from gradgate import Value
from gradgate._kernels.native import NativeKernels
from gradgate.torch import Gate, optim

NAN, INF = math.nan, math.inf
DOUBLE = torch.float64


def test_autocast_around_the_whole_loop_sees_each_update():
    data = [torch.randn(4, 4) for _ in range(4)]

    def run(cache):
        torch.manual_seed(0)
        model = around(nn.Tanh())
        gate = Gate(model, torch.optim.SGD(model.parameters(), lr=0.1))
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=cache):
            list(gate.train(data, lambda batch: model(batch).float().square().mean()))
        return model.state_dict()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_a_short_last_window_has_its_full_weight(path):
    rig = Rig(accumulate=4)
    assert [report is not None for report in rig.epoch([1.0] * 5)] == [0, 0, 0, 1, 1]
    assert rig.used == [[1], [1]]
    assert rig.toy.w.grad is None


def test_uneven_batches_count_by_their_weight(path):
    rig = Rig(accumulate=2)
    rig.feed(4.0, weight=1)
    report = rig.feed(0.0, weight=torch.tensor(3))
    assert rig.used == [[1]]
    assert (report.weight, report.norm, report.loss_scale) == (4, 1, None)


def test_weight_zero_contributes_nothing(path):
    rig = Rig(accumulate=2, on_nonfinite="raise")
    rig.feed(NAN, weight=0)
    report = rig.feed(NAN, weight=0)
    assert (report.skipped, report.reason, report.nonfinite, report.loss) == (
        True,
        "empty",
        (),
        None,
    )
    rig.feed(NAN, weight=0)
    report = rig.feed(3.0, weight=2)
    assert (rig.used, rig.scheduler.last_epoch) == ([[3]], 1)
    assert (report.step, report.loss, report.nonfinite_batches) == (1, 0, ())


@pytest.mark.parametrize("weights", [(1e-30, 1e30, 1e30), (1e30, 1e-30, 1e30), (1, 4096, 4096)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_weights_of_any_size(weights, dtype):
    rig = Rig(dtype=dtype, accumulate=3)
    for scale in (1, 1e-6, 1e6):
        for weight in weights:
            rig.feed(1000.0, weight * scale)
    assert [used for (used,) in rig.used] == close([1000] * 3, 2 * torch.finfo(dtype).eps)


OPTIMIZERS = {
    "SGD": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.01),
    "AdamW": lambda p: torch.optim.AdamW(p, lr=0.01),
    "fused Adam": lambda p: torch.optim.Adam(p, lr=0.01, fused=True),
    "RMSprop": lambda p: torch.optim.RMSprop(p),
    "Adafactor": lambda p: torch.optim.Adafactor(p),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("limit", [0.5, INF])
def test_accumulation_equals_the_large_batch(path, optimizer, limit):
    data = batches([1, 9, 0, 4, 2, 30, 3, 7], torch.float64)
    ours, theirs = network(torch.float64), network(torch.float64)
    gate = Gate(ours, OPTIMIZERS[optimizer](ours.parameters()), clip=limit, accumulate=3)
    reports = []
    for batch in gate.epoch(data):
        gate.backward(loss_of(ours, batch), weight=len(batch[0]))
        if report := gate.step():
            reports += [report.loss, report.norm]
    reference = OPTIMIZERS[optimizer](theirs.parameters())
    expected = [large_batch_step(theirs, reference, data[i : i + 3], limit) for i in (0, 3, 6)]
    assert reports == close([value for pair in expected for value in pair], 1e-12)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-11, atol=0)


def test_a_value_rule_sees_the_mean(path):
    rig = Rig(2, clip=Value(2), accumulate=4)
    rig.feed([1.0, 8.0])
    rig.feed([2.0, 0.0])
    assert rig.gate.flush().norm_after == close(2.5)
    assert rig.used == [[1.5, 2]]


def test_sixteen_bit_gradients_summed_in_float32(path):
    rig = Rig(dtype=torch.bfloat16, accumulate=512, accumulate_dtype=torch.float32)
    assert rig.epoch([1.0] * 512)[-1].norm == 1
    assert rig.used == [[1]]


@pytest.mark.parametrize("first", [None, 0])
def test_parameters_that_autograd_gives_one_buffer_accumulate_separately(first):
    model = torch.nn.ParameterList([torch.zeros(2, 1), torch.zeros(2, 1)])
    gate = Gate(model, sgd(model), accumulate=3)
    for gradient, weight in gate.epoch([(2.0, first), (1.0, 1), (3.0, 1)] * 2):
        loss = ((model[0].view(-1) + model[1].view(-1)) * gradient).sum()
        gate.backward(loss, weight=None if first is None else weight)
        gate.step()
    assert [p.flatten().tolist() for p in model] == [[-4, -4]] * 2


@pytest.mark.parametrize("held", [1, 2])
@pytest.mark.filterwarnings("ignore:No optimizer holds")
def test_a_shared_buffer_that_first_appears_in_a_later_window(held):
    model = torch.nn.ParameterList([torch.zeros(2, 1), torch.zeros(2, 1)])
    gate = Gate(model, torch.optim.SGD(list(model)[:held], lr=1), accumulate=2)
    for batch in range(4):
        model[1].requires_grad_(batch >= 2)
        gate.backward((model[0].view(-1) + model[1].view(-1)).mul(1.0).sum())
        gate.step()
    assert [p.flatten().tolist() for p in model] == [[-2, -2], [1 - held] * 2]


@pytest.mark.parametrize("summed_in", [None, torch.float32, torch.float64])
def test_gradients_of_a_wider_dtype_than_their_parameter(summed_in):
    def start():
        rig = Rig(dtype=torch.bfloat16, accumulate=2, accumulate_dtype=summed_in)
        rig.toy.w.grad_dtype = torch.float32
        return rig

    first, second = start(), start()
    first.feed(512.0)
    second.gate.load_state_dict(first.gate.state_dict())
    second.feed(1.0)
    assert second.used == [[256.5]]


def test_retain_graph():
    rig = Rig(accumulate=2)
    loss = rig.toy(3.0)
    for _ in range(2):
        rig.gate.backward(loss, retain_graph=True)
        rig.gate.step()
    assert rig.used == [[3]]


def test_one_read_and_at_most_one_write(monkeypatch):
    monkeypatch.setenv("GRADGATE_KERNELS", "native")
    rig = Rig(2, clip=[2.0, 1.0], accumulate=2, scaler=torch.amp.GradScaler("cpu"))
    passes = []
    for name in ("measure", "scale", "exceeds", "clamp"):
        kernel = getattr(NativeKernels, name)
        monkeypatch.setattr(
            NativeKernels, name, lambda *a, k=kernel: passes.append(k.__name__) or k(*a)
        )
    rig.feed([3.0, 4.0], weight=2)
    rig.feed([3.0, 4.0], weight=5)
    assert passes == ["measure", "scale"]
    assert rig.used == [close([0.6, 0.8])]


def test_sparse_and_complex_gradients(path):
    model = torch.nn.ModuleDict(
        {"e": torch.nn.Embedding(3, 1, sparse=True), "z": Toy(1, torch.cfloat)}
    )
    torch.nn.init.zeros_(model["e"].weight)
    scaler = torch.amp.GradScaler("cpu")
    gate = Gate(
        model, sgd(model), clip=1.0, accumulate=2, scaler=scaler, accumulate_dtype=torch.float64
    )
    for count in gate.epoch([[0] * 20, [0] * 4]):
        gate.backward(model["e"](torch.tensor(count)).sum() + model["z"](3 - 4j))
        report = gate.step()
    assert report.norm == close(13)
    assert model["e"].weight.flatten().tolist() == close([-12 / 13, 0, 0])
    assert model["z"].w.item() == close(-(3 + 4j) / 13)


def test_two_gates_train_a_gan():
    def players():
        torch.manual_seed(0)
        return torch.nn.Linear(2, 6).double(), network(torch.float64)

    def losses(generator, critic, noise, real):
        fake = generator(noise)
        return critic(fake.detach()).mean() - critic(real).mean(), -critic(fake).mean()

    (generator, critic), (generator0, critic0) = players(), players()
    noise, real = torch.randn(8, 2).double(), torch.randn(8, 6).double()
    gates = [Gate(model, sgd(model), accumulate=2) for model in (critic, generator)]
    for batch in zip(noise.split(4), real.split(4), strict=True):
        for gate, model, loss in zip(
            gates, (critic, generator), losses(generator, critic, *batch), strict=True
        ):
            gate.backward(loss, inputs=list(model.parameters()))
        for gate in gates:
            gate.step()
    pairs = zip((critic0, generator0), losses(generator0, critic0, noise, real), strict=True)
    expected = [
        p - grad
        for model, loss in pairs
        for p, grad in zip(
            model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True
        )
    ]
    torch.testing.assert_close([*critic.parameters(), *generator.parameters()], expected)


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
    model, gate = sgd_gate(clip=2.0, accumulate=length, on_nonfinite="drop")
    reports = list(
        gate.train(data if sized else iter(data), lambda b: loss_of(model, b), weight=rows)
    )
    spans = [range(i, min(i + length, len(data))) for i in range(0, len(data), length)]
    windows = [[data[i] for i in span if i not in bad] for span in spans]
    expected, results = after_windows(list(filter(None, windows)), 2.0)
    assert_same(model, expected)
    assert [(r.loss, r.norm) for r in reports if not r.skipped] == [
        close(x, 1e-12) for x in results
    ]
    assert [r.dropped for r in reports] == [tuple(i - s[0] for i in s if i in bad) for s in spans]
    assert [r.reason for r in reports] == [None if window else "nonfinite" for window in windows]
    assert (gate.epochs, gate.batches, gate.drops) == (1, len(data), len(bad))


def test_a_healthy_window_runs_each_batch_once_and_has_the_bits_of_the_loop():
    data = [(*batch, None) for batch in batches([4] * 8, DOUBLE)]
    (held, held_gate), (looped, gate) = (
        sgd_gate(Faulty(), accumulate=4, on_nonfinite="drop") for _ in range(2)
    )
    seed_all()
    list(held_gate.train(data, held))
    seed_all()
    for batch in gate.epoch(data):
        gate.backward(looped(batch))
        gate.step()
    assert_same(held, looped, 0)
    assert held.passes == 8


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
    assert_same(model, after_windows([data[::2]], 0.5)[0])


def two_heads(**options):
    model, gate = sgd_gate(torch.nn.ModuleDict({"b": Toy(), "a": Toy()}), 1, **options)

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
    with pytest.warns(UserWarning, match="If it is a metric"):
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


def test_a_loss_of_weight_zero_needs_no_graph_and_is_not_a_drop():
    rig = Rig(accumulate=2, on_nonfinite="drop")
    rig.gate.backward(torch.tensor(math.nan), weight=0)
    rig.gate.step()
    report = rig.feed(3.0, 2)
    assert (report.dropped, report.nonfinite_batches, rig.gate.drops) == ((), (), 0)
    assert rig.toy.w.item() == -3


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
