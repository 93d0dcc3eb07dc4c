"""16-bit weights train as float32 ones do, under the optimizer that the user has."""

import math
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ranks, simulated
from support.gates import the_one_warning
from support.parallel import WRAPS
from support.sharding import full
from support.toy import stored
from torch import nn

from gradgate.torch import Gate, optim
from gradgate.torch._rounding import noise, pieces, rounder

two, device = ranks.fixture(2), simulated.fixture()
BF16, RATE = torch.bfloat16, 1e-4
DIRECTION = torch.randn(40, 32, generator=torch.Generator().manual_seed(0))


class Weights(nn.Module):
    """Its gradients do not depend on it, so that runs differ only by their rounding."""

    def __init__(self, dtype=BF16, start=1.0):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.full((n, 32), start, dtype=dtype)) for n in (33, 7))

    def forward(self, size):
        return (torch.cat([self.a, self.b]).float() * DIRECTION.to(self.a.device) * size).sum()

    def moved(self):
        return torch.cat([full(p.detach()).cpu().float() for p in (self.a, self.b)]) - 1


class Averaging(torch.optim.Optimizer):
    """As Prodigy: a statistic over all parameters, and a count in the group."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "k": 0})

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        group["k"] += 1
        size = sum(p.grad.abs().sum() for p in group["params"]) / 1000
        for p in group["params"]:
            mean = self.state[p].setdefault("mean", torch.zeros_like(p))
            p.sub_(mean.lerp_(p.grad, 0.5) / size * group["lr"])


NAMES = ["SGD", "ASGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adafactor", "Muon"]
KINDS = {name: getattr(torch.optim, name) for name in NAMES if hasattr(torch.optim, name)}
KINDS |= {f"our {name}": getattr(optim, name) for name in ("SGD", "AdamW", "Lamb")}
KINDS |= {
    "Rprop": partial(torch.optim.Rprop, step_sizes=(1e-6, 2e-4)),
    "Adadelta": lambda parameters, lr: torch.optim.Adadelta(parameters, 300 * lr),
    "momentum": partial(torch.optim.SGD, momentum=0.9, dampening=0.5),
    "foreach": partial(torch.optim.Adam, amsgrad=True, foreach=True),
    "fused": partial(torch.optim.AdamW, fused=True),
    "whole": Averaging,
}
KINDS["Adagrad"] = lambda parameters, lr: torch.optim.Adagrad(parameters, 3 * lr)
KINDS["RAdam"] = lambda parameters, lr: torch.optim.RAdam(parameters, 4 * lr)
if "Muon" in KINDS:
    KINDS["Muon"] = lambda parameters, lr: torch.optim.Muon(parameters, 8 * lr)


def trained(kind, updates, dtype=BF16, rate=RATE, model=None, **options):
    model = model or Weights(dtype)
    optimizer = KINDS.get(kind, kind)(model.parameters(), lr=rate)
    gate = Gate(model, optimizer, **options)
    list(gate.train([1.0] * updates, model))
    return model, optimizer, gate


def share(model, reference):
    return ((model.moved() * reference.moved()).sum() / reference.moved().square().sum()).item()


def forms(optimizer):
    state = optimizer.state_dict()
    entries = [{k: (v.shape, v.dtype) for k, v in e.items()} for e in state["state"].values()]
    return entries, state["param_groups"]


@pytest.fixture(params=[256, 1 << 22], ids=["cut", "joined"])
def any_pieces(request, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", request.param)


@pytest.mark.parametrize("kind", KINDS)
def test_any_optimizer_moves_as_in_float32(kind, any_pieces):
    reference, _, _ = trained(kind, 80, torch.float32)
    plain, plain_optimizer, _ = trained(kind, 80, rounding="nearest")
    model, optimizer, _ = trained(kind, 80, rounding="stochastic")
    assert share(plain, reference) < 0.3
    assert share(model, reference) == pytest.approx(1, abs=0.08)
    assert forms(optimizer) == forms(plain_optimizer)


@pytest.mark.parametrize("kind", ["AdamW", "our AdamW", "Adafactor", "momentum"])
def test_the_bits_do_not_depend_on_the_pieces_or_the_random_state(kind, monkeypatch):
    before, (whole, *_) = torch.get_rng_state(), trained(kind, 9, rounding="stochastic")
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(7)
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 128)
    assert torch.equal(whole.moved(), trained(kind, 9, rounding="stochastic")[0].moved())


@pytest.mark.parametrize("kind", ["AdamW", "our AdamW", "our Lamb", "Adafactor", "whole"])
def test_auto_notices_early_and_says_so_once(kind, caplog):
    reference = trained(kind, 120, torch.float32, clip=30.0)[0]
    assert share(trained(kind, 120, clip=30.0)[0], reference) == pytest.approx(110 / 120, abs=0.07)
    assert caplog.text.count("'a', 'b'. From now on") == 1


@pytest.mark.parametrize("kind", ["AdamW", "our AdamW", "momentum", "our SGD", "whole"])
def test_a_run_that_loses_nothing_keeps_its_bits(kind, caplog):
    first, second = (
        trained(kind, 26, rate=0.01, model=Weights(start=0.0), clip=30.0, rounding=rounding)[0]
        for rounding in ("auto", "nearest")
    )
    assert torch.equal(first.a, second.a)
    assert not caplog.text


def test_it_looks_again_as_the_rate_falls():
    model, optimizer, gate = trained("AdamW", 25, rate=0.04)
    assert "ranks" not in gate.state_dict() or "rounding" not in gate.state_dict()["ranks"]["0"][0]
    optimizer.param_groups[0]["lr"], before = RATE, model.moved()
    list(gate.train([1.0] * 130, model))
    assert ((before - model.moved()) * DIRECTION.sign()).mean() == pytest.approx(
        105 * RATE, rel=0.2
    )


@pytest.mark.parametrize("kahan", [False, True])
def test_the_second_moment_decays_in_our_optimizer_without_a_gate(kahan):
    moments = []
    for dtype in (torch.float32, BF16):
        model = Weights(dtype)
        optimizer = optim.AdamW(model.named_parameters(), lr=RATE, kahan=kahan)
        for step in range(1200):
            optimizer.zero_grad()
            model(1.0 if step < 100 else 0.05).backward()
            optimizer.step()
        moments.append((model, optimizer.state[model.a]["exp_avg_sq"].float().sum().item()))
    assert moments[1][1] == pytest.approx(moments[0][1], rel=0.04)
    if kahan:  # all weights move equally far, so their rounding does not average out
        rest = torch.cat([optimizer.state[p]["compensation"] for p in model.parameters()])
        model.moved = partial(torch.add, model.moved(), rest)
    assert share(moments[1][0], moments[0][0]) == pytest.approx(1, abs=0.02 if kahan else 0.1)
    copied = pickle.loads(pickle.dumps(optimizer))
    assert copied.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]


@pytest.mark.parametrize("kind", ["AdamW", "whole", "our AdamW"])
def test_hooks_schedulers_and_counters_see_one_step(kind, any_pieces):
    model, seen = Weights(), []
    optimizer = KINDS[kind](model.parameters(), lr=0.5)
    optimizer.register_step_pre_hook(
        lambda *_: seen.append((model.a.grad.dtype, model.a[0, 0].item()))
    )
    optimizer.register_step_post_hook(
        lambda *_: seen.append((model.a.grad.dtype, model.a[0, 0] < 1))
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    gate = Gate(model, optimizer, scheduler=scheduler, rounding="stochastic")
    gate.update([DIRECTION[0, 0].sign()], model)
    (group,) = optimizer.param_groups
    assert seen == [(BF16, 1), (BF16, True)]
    assert (group["lr"], optimizer.state[model.a].get("step", group.get("k"))) == (0.25, 1)
    assert [id(p) for p in group["params"]] == [id(model.a), id(model.b)]


def test_groups_float32_tensors_scalars_and_channels_last():
    def run(dtype):
        torch.manual_seed(0)
        shapes = {"image": (16, 8, 3, 3), "scalar": (), "empty": (0, 2), "wide": (500,)}
        model = nn.ParameterDict(
            {
                k: nn.Parameter(torch.ones(s, dtype=torch.float32 if k == "wide" else dtype))
                for k, s in shapes.items()
            }
        )
        model.to(memory_format=torch.channels_last)
        groups = [
            {"params": [model["image"]], "lr": 2 * RATE},
            {"params": [model[k] for k in list(shapes)[1:]]},
        ]
        gate = Gate(model, torch.optim.NAdam(groups, RATE), rounding="stochastic")
        list(gate.train(range(60), lambda _: sum(p.float().sum() for p in model.values())))
        return model

    model, reference = run(BF16), run(torch.float32)
    assert torch.equal(model["wide"], reference["wide"])
    assert 1 - model["image"].float().mean().item() == pytest.approx(
        1 - reference["image"].mean().item(), rel=0.06
    )
    assert model["image"].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("kind", ["AdamW", "our AdamW", "whole"])
@pytest.mark.parametrize("stop", [8, 9, 10, 13])
def test_a_resume_has_the_same_bits(kind, stop):
    model, optimizer, gate = trained(kind, stop)
    states = stored([each.state_dict() for each in (model, optimizer, gate)])
    resumed = trained(kind, 0)
    for each, state in zip(resumed, states, strict=True):
        each.load_state_dict(state)
    list(resumed[2].train([1.0] * (20 - stop), resumed[0]))
    assert torch.equal(resumed[0].moved(), trained(kind, 20)[0].moved())
    assert resumed[0].moved().any()


def _on_ranks(rank, setup, kind):
    torch.manual_seed(rank)
    inner = Weights()
    model = WRAPS[setup](inner)
    optimizer = KINDS[kind](model.parameters(), lr=2 * RATE)
    list(Gate(model, optimizer).train([1.0] * 60, model))
    return inner.moved().tolist(), share(inner, trained(kind, 60, torch.float32, 2 * RATE)[0])


@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
@pytest.mark.parametrize("kind", ["AdamW", "our AdamW", "our Lamb"])
def test_on_two_ranks(two, setup, kind):
    first, second = two.run(_on_ranks, setup, kind)
    assert first == second
    assert first[1] == pytest.approx(50 / 60, abs=0.07)


def _on_a_device(rank, kind, has_gate):
    model = Weights().to(simulated.DEVICE)
    optimizer, direction = KINDS[kind](model.parameters(), lr=RATE), DIRECTION.to(simulated.DEVICE)
    gate = Gate(model, optimizer) if has_gate else None
    with simulated.late_copies() as late, simulated.waits() as found:
        for _ in range(30):
            loss = (torch.cat([model.a, model.b]).float() * direction).sum()
            if gate is not None:
                gate.backward(loss)
                gate.step()
            else:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            while late:
                late.pop()()
    return len(found), (model.moved() * DIRECTION.sign()).mean().item()


@pytest.mark.parametrize(
    ("kind", "has_gate"), [("fused", True), ("our AdamW", True), ("our AdamW", False)]
)
def test_it_adds_no_wait(device, kind, has_gate):
    expected = 30 * has_gate, pytest.approx(-20 * RATE, rel=0.15)
    assert device.run(_on_a_device, kind, has_gate) == [expected]


@pytest.mark.parametrize("kind", ["AdamW", "our AdamW"])
def test_a_step_that_runs_out_of_memory_is_finished_by_the_next_call(kind, monkeypatch):
    def fails_once(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return noise.noise_for(*arguments)

    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 33 * 32)
    (model, _, gate), calls = trained(kind, 2, rate=0.01, rounding="stochastic"), []
    gate.backward(model(1.0))
    with mock.patch.object(pieces, "noise_for", fails_once):
        with pytest.raises(torch.OutOfMemoryError):
            gate.step()
        gate.step()
    assert torch.equal(model.moved(), trained(kind, 3, rate=0.01, rounding="stochastic")[0].moved())


def test_a_step_that_fails_within_a_tensor_cannot_be_saved(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 256)
    model, _, gate = trained("AdamW", 1, rounding="stochastic")
    answers = [torch.zeros(256, dtype=torch.int32), torch.OutOfMemoryError]
    with (
        mock.patch.object(pieces, "noise_for", side_effect=answers),
        pytest.raises(torch.OutOfMemoryError),
    ):
        gate.update([1.0], model)
    with pytest.raises(RuntimeError, match="in the middle of stepping 'a'"):
        gate.state_dict()


class Wrapping(Averaging):
    def __init__(self, parameters, lr):
        super().__init__(parameters := list(parameters), lr)
        self.inner = torch.optim.Adam(parameters, lr)

    def step(self, closure=None):
        self.inner.step()


class Keeping(torch.optim.Optimizer):
    """Momentum, with a step whose first argument is not called self."""

    def __init__(self, parameters, lr, where):
        super().__init__(parameters, {"lr": lr})
        self.where, self.kept = where, {}

    @torch.no_grad()
    def step(me, closure=None):
        for i, p in enumerate(me.param_groups[0]["params"]):
            zeros, target = (
                torch.zeros_like(p),
                me.kept.setdefault(i, p.data) if me.where == "alias" else p,
            )
            if me.where == "attribute":
                mean = me.kept.setdefault(i, zeros)
            elif me.where == "list":
                (mean,) = me.state[p].setdefault("means", [zeros])
            else:
                mean = me.state[p].setdefault("mean", zeros.float())
            target.sub_(mean.lerp_(p.grad.to(mean.dtype), 0.5) * me.defaults["lr"])


@pytest.mark.parametrize("where", ["attribute", "list", "alias"])
@pytest.mark.parametrize("rounding", ["auto", "stochastic"])
def test_an_optimizer_with_tensors_of_its_own_gets_the_warning(where, rounding):
    kind = partial(Keeping, where=where)
    the_one_warning(lambda: trained(kind, 14, rounding=rounding), "Keep the weights in float32")


def test_a_state_that_is_meant_to_be_float32_stays_so():
    model = Weights()
    optimizer = Keeping(model.parameters(), RATE, "float32")
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)
    list(
        Gate(model, optimizer, scheduler=scheduler, rounding="stochastic").train([1.0] * 80, model)
    )
    assert optimizer.state[model.a]["mean"].dtype == torch.float32
    reference = trained(partial(Keeping, where="float32"), 80, torch.float32)[0]
    assert share(model, reference) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("heads", [2, 4, 23])
@pytest.mark.parametrize("kind", ["AdamW", "our AdamW"])
def test_heads_that_take_turns_are_all_mended(kind, heads):
    model = nn.ModuleList(Weights() for _ in range(heads))
    gate = Gate(model, KINDS[kind](model.parameters(), lr=5 * RATE))
    list(gate.train(range(10 + heads), lambda i: model[i % heads](1.0)))
    assert all(head.moved().any() for head in model)


def test_an_optimizer_that_cannot_be_widened_gets_one_warning(monkeypatch):
    the_one_warning(lambda: trained(Wrapping, 30), "Keep the weights in float32")
    monkeypatch.setattr(rounder, "_WHOLE_BYTES", 0)
    monkeypatch.setattr(rounder, "_WHOLE_COPIES", 1)
    the_one_warning(lambda: trained("whole", 30), "Pass rounding='stochastic'")
    assert trained("whole", 30, rounding="stochastic")[0].moved().any()


def test_an_optimizer_that_mends_the_rounding_is_left_alone(caplog):
    def mending(parameters, lr):
        return Averaging([{"params": list(parameters), "kahan_sum": True}], lr)

    assert not trained(mending, 30, rounding="stochastic")[0].moved().any()
    assert not caplog.text


@pytest.mark.parametrize("kind", ["AdamW", "RMSprop", "our AdamW"])
def test_float16_under_a_second_moment_is_refused(kind):
    with pytest.raises(ValueError, match="second moment of 'a', 'b' in float16"):
        trained(kind, 1, torch.float16)
    larger = partial(KINDS[kind], eps=1e-3)
    model = trained(larger, 60, torch.float16, 1e-5, rounding="stochastic")[0]
    assert share(model, trained(larger, 60, torch.float32, 1e-5)[0]) == pytest.approx(1, abs=0.08)


def test_our_optimizer_refuses_it_before_its_first_step():
    model = Weights(torch.float16)
    optimizer = optim.Adam(model.named_parameters())
    model(1e-3).backward()
    with pytest.raises(ValueError, match="second moment"):
        optimizer.step()
    assert not model.moved().any()


def test_a_wrong_value_is_refused():
    for make in (partial(trained, "SGD", 0), partial(optim.SGD, Weights().parameters())):
        with pytest.raises(ValueError, match="rounding"):
            make(rounding="random")


@settings(max_examples=60)
@given(
    value=st.floats(-6e4, 6e4, width=32) | st.floats(-(2.0**-13), 2.0**-13, width=32),
    dtype=st.sampled_from([BF16, torch.float16]),
    key=st.integers(0, 2**32 - 1),
)
def test_rounding_goes_to_a_neighbour_and_is_right_on_average(value, dtype, key):
    values = torch.full((20_000,), value)
    noise.round_(values, noise.noise_for([len(values)], [key], values.device), dtype)
    info = torch.finfo(dtype)
    spacing = max(abs(value), info.smallest_normal) * info.eps
    assert torch.equal(values, values.to(dtype).float())
    assert (values.double() - value).abs().max() <= spacing
    assert values.double().mean().item() == pytest.approx(value, abs=0.02 * spacing)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_what_is_not_finite_stays_so(dtype):
    values = torch.tensor([math.inf, -math.inf, 0.0, 0.0])
    values.view(torch.int32)[2:] = torch.tensor([2**31 - 1, -1])
    noise.round_(values, torch.full((4,), 0xFFFF, dtype=torch.int32), dtype)
    assert str(values.tolist()) == "[inf, -inf, nan, nan]"


class Table(nn.Module):
    """Each batch looks up a few of its first 40 rows, some twice. The other rows are never used."""

    def __init__(self, dtype, gathers=False):
        super().__init__()
        self.weight, self.gathers = nn.Parameter(torch.ones(5000, 32, dtype=dtype)), gathers
        self.bias = nn.Parameter(torch.ones(32, dtype=dtype))

    def forward(self, rows):
        if self.gathers:  # which gives a gradient that is sparse along both axes
            found = self.weight.gather(0, rows[:, None].expand(-1, 32), sparse_grad=True)
        else:
            found = nn.functional.embedding(rows, self.weight, sparse=True)
        return (found.float() * DIRECTION[rows]).sum()

    def moved(self):
        return self.weight.detach().float() - 1


class SparseSigns(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                p.sub_(p.grad.to_dense().sign() * self.param_groups[0]["lr"])


SPARSE = {
    "SGD": torch.optim.SGD,
    "Nesterov": partial(torch.optim.SGD, momentum=0.5, nesterov=True),
    "Adagrad": lambda parameters, lr: torch.optim.Adagrad(parameters, 10 * lr),
    "SparseAdam": lambda parameters, lr: torch.optim.SparseAdam(list(parameters), lr),
    "our SGD": optim.SGD,
    "our momentum": partial(optim.SGD, momentum=0.5),
    "whole": SparseSigns,
}


def trained_table(kind, dtype, gathers=False, updates=150, **options):
    model = Table(dtype, gathers)
    optimizer = SPARSE[kind](model.parameters(), lr=2 * RATE)
    rows = torch.randint(40, (updates, 2, 15), generator=torch.Generator().manual_seed(0))
    gate = Gate(model, optimizer, accumulate=2, clip=15.0, **options)
    list(gate.train(rows.flatten(0, 1), model))
    return model, optimizer


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("kind", "gathers"), [*((kind, False) for kind in SPARSE), ("SparseAdam", True)]
)
def test_a_table_with_sparse_gradients_moves_as_in_float32(kind, gathers):
    reference, _ = trained_table(kind, torch.float32, gathers)
    nearest, plain = trained_table(kind, BF16, gathers, rounding="nearest")
    model, optimizer = trained_table(kind, BF16, gathers)
    assert share(nearest, reference) < 0.5
    assert 0.8 < share(model, reference) < 1.1
    assert not model.moved()[40:].any()

    def layouts(optimizer):
        (entry, *_) = optimizer.state_dict()["state"].values() or [{}]
        return {
            k: (v.shape, v.dtype, v.layout) if torch.is_tensor(v) else v for k, v in entry.items()
        }

    assert layouts(optimizer) == layouts(plain)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("kind", SPARSE)
def test_a_sparse_table_is_right_on_average_from_the_first_step(kind):
    reference, _ = trained_table(kind, torch.float32)
    assert abs(share(trained_table(kind, BF16, rounding="stochastic")[0], reference) - 1) < 0.05


def test_only_the_rows_of_a_sparse_gradient_are_widened():
    model = Table(BF16)
    optimizer = torch.optim.SparseAdam([model.weight])
    model.bias.requires_grad_(False)
    gate = Gate(model, optimizer, rounding="stochastic")
    with mock.patch.object(pieces, "noise_for", wraps=pieces.noise_for) as noise_for:
        gate.update([torch.tensor([3, 7, 3]), torch.tensor([], dtype=torch.long)], model)
        gate.update([torch.tensor([], dtype=torch.long)], model)
    assert [call.args[0] for call in noise_for.call_args_list] == [[2 * 32], [0]]
    assert optimizer.state[model.weight]["exp_avg"].any(1).nonzero().ravel().tolist() == [3, 7]
