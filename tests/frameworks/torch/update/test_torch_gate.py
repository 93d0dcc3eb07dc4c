"""Accumulation, skips, optimizers and misuse, in one process."""

import copy
import json
import logging
import math

import pytest
import torch
from support.reference import close
from support.toy import Rig, Toy, batches, large_batch_step, loss_of, network

import gradgate
from gradgate import GlobalNorm, NonFiniteGradientError, SkipSpikes, TooManySkipsError, Value
from gradgate._kernels.native import NativeKernels
from gradgate.torch import Gate

NAN, INF = math.nan, math.inf


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1)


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


def test_an_endless_loop_and_flush():
    rig = Rig(accumulate=2)
    assert rig.gate.flush() is None
    for gradient in (1.0, 3.0, 7.0):
        rig.feed(gradient)
    assert rig.gate.flush().weight == 1
    assert rig.gate.flush() is None
    assert (rig.used, rig.gate.epochs) == ([[2], [7]], 0)


def test_only_running_to_the_end_ends_an_epoch():
    rig = Rig(accumulate=3)
    for gradient in rig.gate.epoch([1.0]):
        assert gradient == 1
        break
    assert rig.feed(1.0) is None
    assert rig.gate.epochs == 0
    rig.epoch([2.0, 3.0, 4.0])
    assert (rig.used, rig.gate.epochs) == ([[2], [4]], 1)


def test_an_epoch_whose_last_batch_is_passed_over_still_closes_its_window():
    rig = Rig(accumulate=4)
    for gradient in rig.gate.epoch([1.0, 3.0, None]):
        if gradient is not None:
            rig.feed(gradient)
    assert rig.used == [[2]]


@pytest.mark.parametrize(("claimed", "used"), [(None, [[2]]), (9, [[2]]), (2, [[1.5], [3]])])
def test_data_loaders_with_no_length_or_a_wrong_one(claimed, used):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([1.0, 2.0, 3.0])

    if claimed:
        Stream.__len__ = lambda self: claimed
    rig = Rig(accumulate=4)
    rig.epoch(Stream() if claimed else torch.utils.data.DataLoader(Stream()))
    assert rig.used == used


def test_sixteen_bit_gradients_summed_in_float32(path):
    rig = Rig(dtype=torch.bfloat16, accumulate=512, accumulate_dtype=torch.float32)
    assert rig.epoch([1.0] * 512)[-1].norm == 1
    assert rig.used == [[1]]


def test_a_mean_that_overflows_float16_never_reaches_the_weights(path):
    rig = Rig(dtype=torch.float16, accumulate=2, accumulate_dtype=torch.float32)
    for _ in range(2):
        rig.gate.backward(rig.toy(50000.0).float() * 2)
        report = rig.gate.step()
    assert (report.reason, report.nonfinite, rig.used) == ("nonfinite", ("w",), [])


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


def test_a_nan_batch_changes_nothing(path):
    rig = Rig(optimizer=lambda p: torch.optim.Adam(p, lr=1), clip=1.0, accumulate=2)
    rig.epoch([1.0, 1.0])
    before = copy.deepcopy([rig.toy.state_dict(), rig.optimizer.state_dict()["state"]])
    report = rig.epoch([1.0, NAN])[-1]
    assert (report.reason, report.nonfinite, report.nonfinite_batches) == (
        "nonfinite",
        ("w",),
        (1,),
    )
    after = [rig.toy.state_dict(), rig.optimizer.state_dict()["state"]]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    rig.epoch([1.0, 1.0])
    assert (rig.used, rig.scheduler.last_epoch, rig.gate.skips) == ([[1], [1]], 2, 1)


def test_our_optimizers_report_shows_a_gates_skip():
    rig = Rig(optimizer=gradgate.torch.optim.SGD)
    rig.epoch([1.0, NAN])
    assert rig.optimizer.report.reason == "nonfinite"


def test_a_spike_holds_the_scheduler():
    rig = Rig(clip=SkipSpikes(warmup=4))
    assert rig.epoch([1.0, 1.1, 0.9, 1.0, 1.0, 500.0])[-1].reason == "spike"
    assert (len(rig.used), rig.scheduler.last_epoch) == (5, 5)


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_on_skip_sees_the_bad_gradients(dtype):
    seen = []
    rig = Rig(
        2, accumulate_dtype=dtype, on_skip=lambda r: seen.append((r, rig.toy.w.grad.tolist()))
    )
    report = rig.feed([INF, 2.0])
    assert seen == [(report, [INF, 2])]


def test_after_raising_the_gradients_are_there_and_the_run_can_go_on():
    rig = Rig(on_nonfinite="raise")
    with pytest.raises(NonFiniteGradientError, match="'w'"):
        rig.feed(NAN)
    assert rig.toy.w.grad.isnan()
    rig.feed(2.0)
    assert rig.used == [[2]]


def test_too_many_skips_in_a_row():
    rig = Rig(max_consecutive_skips=2)
    rig.epoch([NAN, NAN, 1.0, NAN, NAN])
    with pytest.raises(TooManySkipsError, match=r"3 updates in a row.*'w'"):
        rig.feed(NAN)


def test_skips_are_logged_at_a_limited_rate(caplog, monkeypatch):
    rig = Rig()
    with caplog.at_level(logging.WARNING, "gradgate"):
        rig.epoch([NAN] * 5)
        rig.feed(1.0, weight=0)
        monkeypatch.setattr("gradgate._core.skips._SECONDS_BETWEEN_WARNINGS", 0)
        rig.feed(NAN)
    first, empty, later = caplog.messages
    assert "'w' held NaN or inf, and the loss was not finite in micro-batch 0" in first
    assert "no weight" in empty
    assert "4 more times" in later


def test_a_nonfinite_loss_with_finite_gradients_is_applied_and_reported(caplog):
    rig = Rig()
    rig.gate.backward(rig.toy(2.0) + INF)
    assert rig.gate.step().nonfinite_batches == (0,)
    assert rig.used == [[2]]
    assert "loss was not finite" in caplog.text


def test_the_log_has_every_decision(tmp_path):
    rig = Rig(log=tmp_path / "run.jsonl")
    rig.epoch([1.0, NAN, 3.0])
    rig.gate.close()
    records = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records if "step" in record] == [0, 1, 2]


def test_several_optimizers_share_one_norm():
    model = torch.nn.ModuleDict({"a": Toy(), "b": Toy()})
    gate = Gate(model, [sgd(model["a"]), sgd(model["b"])], clip=1.0)
    gate.backward(model["a"](3.0) + model["b"](4.0))
    assert gate.step().tensor_norms == {"a.w": 3, "b.w": 4}
    assert [p.item() for p in model.parameters()] == close([-0.6, -0.8])


@pytest.mark.filterwarnings("ignore:No optimizer holds")
def test_the_parameters_are_the_optimizers():
    model, loose = torch.nn.ModuleDict({"a": Toy(), "b": Toy()}), Toy()
    optimizer = torch.optim.SGD([model["a"].w, loose.w], lr=1)
    gate = Gate(model, optimizer, clip=GlobalNorm(1, exclude="b.*"))
    gate.backward(model["a"](3.0) + model["b"](100.0) + loose(4.0))
    assert gate.step().tensor_norms == {"a.w": 3, "1": 4}


@pytest.mark.parametrize(("joins_at", "moved"), [(2, -2), (3, -1)])
@pytest.mark.filterwarnings("ignore:No optimizer holds")
def test_parameters_frozen_and_added_in_mid_run(joins_at, moved):
    model = torch.nn.ModuleDict({"a": Toy(), "b": Toy()})
    optimizer = sgd(model["a"])
    gate = Gate(model, optimizer, accumulate=2)
    for batch in range(6):
        if batch == joins_at:  # it has been gathering gradients that nothing cleared
            optimizer.add_param_group({"params": [model["b"].w]})
        model["a"].requires_grad_(batch < 4)
        gate.backward(model["a"](1.0) + model["b"](1.0))
        gate.step()
    assert [p.item() for p in model.parameters()] == [-2, moved]


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize(
    ("joins_at", "weights", "moved"),
    [(1, (1, 1, 1), -1), (1, (1, 1, 1000), -1), (2, (1, 1000, 1), 0), (4, (1,) * 6, 0)],
)
@pytest.mark.filterwarnings("ignore:No optimizer holds")
def test_a_parameter_that_joins_in_mid_window_gets_the_mean_or_nothing(
    joins_at, weights, moved, resumed
):
    model = torch.nn.ModuleDict({"a": Toy(), "b": Toy()})
    optimizer = sgd(model["a"])
    gate = Gate(model, optimizer, accumulate=3)
    for batch, weight in enumerate(weights):
        if batch == joins_at:
            optimizer.add_param_group({"params": [model["b"].w]})
        gate.backward(model["a"](1.0) + model["b"](1.0), weight=weight)
        gate.step()
        if resumed and batch == joins_at:
            state, gate = gate.state_dict(), Gate(model, optimizer, accumulate=3)
            gate.load_state_dict(state)
    assert [p.item() for p in model.parameters()] == close([-len(weights) / 3, moved])


def test_an_update_counts_although_its_scheduler_raises():
    model = Toy()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: [1][step])
    gate = Gate(model, optimizer, scheduler=scheduler)
    gate.backward(model(1.0))
    with pytest.raises(IndexError):
        gate.step()
    assert (gate.updates, model.w.item(), model.w.grad) == (1, -1, None)


def test_sparse_and_complex_gradients(path):
    model = torch.nn.ModuleDict(
        {"e": torch.nn.Embedding(3, 1, sparse=True), "z": Toy(1, torch.cfloat)}
    )
    torch.nn.init.zeros_(model["e"].weight)
    scaler = torch.amp.GradScaler("cpu")
    gate = Gate(
        model, sgd(model), clip=1.0, accumulate=2, scaler=scaler, accumulate_dtype=torch.float64
    )
    for rows in gate.epoch([[0] * 20, [0] * 4]):
        gate.backward(model["e"](torch.tensor(rows)).sum() + model["z"](3 - 4j))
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


@pytest.mark.parametrize(
    "spoil", [lambda r: r.optimizer.zero_grad(), lambda r: r.toy(1.0).backward()]
)
def test_meddling_with_an_open_window_warns(spoil):
    rig = Rig(accumulate=2)
    rig.feed(1.0)
    spoil(rig)
    with pytest.warns(UserWarning, match="changed between two micro-batches"):
        rig.feed(1.0)


@pytest.mark.parametrize("then", ["backward", "flush"])
def test_a_clip_left_between_backward_and_step_warns(then):
    rig = Rig(accumulate=2)
    rig.gate.backward(rig.toy(5.0))
    torch.nn.utils.clip_grad_norm_(rig.toy.parameters(), 1)
    rig.gate.step()
    with pytest.warns(UserWarning, match="changed between two micro-batches"):
        rig.feed(1.0) if then == "backward" else rig.gate.flush()


def test_another_loss_that_reaches_only_the_last_parameter_warns():
    model = torch.nn.ModuleList([Toy(), Toy()])
    gate = Gate(model, sgd(model), accumulate=2)
    gate.backward(model[0](1.0) + model[1](1.0))
    gate.step()
    model[1](1.0).backward()
    with pytest.warns(UserWarning, match="changed between two micro-batches"):
        gate.backward(model[0](1.0))


def test_an_update_with_no_gradient_at_all_is_logged(caplog):
    model = Toy()
    gate = Gate(model, sgd(model))
    gate.backward(model(1.0))
    model.zero_grad()
    with pytest.warns(UserWarning, match=r"changed between backward\(\) and step"):
        gate.step()
    assert "had no gradient at all" in caplog.text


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


def test_close():
    rig = Rig(accumulate=2)
    rig.feed(1.0)
    with pytest.warns(UserWarning, match="dropped 1 micro-batches"):
        rig.gate.close()
    rig.gate.close()
    assert rig.toy.w.grad is None
    with pytest.raises(RuntimeError, match="closed"):
        rig.feed(1.0)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, TypeError])
def test_a_backward_pass_that_fails_halfway_drops_its_window(caplog, error):
    def fail(grad):
        raise error

    rig = Rig(accumulate=2)
    rig.feed(1.0)
    failing = torch.ones(1, requires_grad=True).clone()
    failing.register_hook(fail)
    with pytest.raises(error):
        rig.gate.backward(failing.sum() + rig.toy(100.0))
    rig.epoch([2.0, 4.0])
    assert rig.used == [[3]]
    assert "1 earlier micro-batches were dropped" in caplog.text


def test_zero_grad_is_noticed_past_an_unused_parameter_and_after_a_load():
    model = torch.nn.ModuleList([Toy(), Toy()])
    gate = Gate(model, sgd(model), accumulate=4)
    gate.backward(model[1](1.0))
    gate.step()
    gate.load_state_dict(gate.state_dict())
    model.zero_grad()
    with pytest.warns(UserWarning, match="changed between two micro-batches"):
        gate.backward(model[1](1.0))
