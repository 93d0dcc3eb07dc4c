"""A window that is run again is that of a plain loop over its good batches, or is skipped."""

import copy
import itertools
import math
import os
from functools import partial

import pytest
import torch
from support import ranks
from support.gates import around
from support.parallel import gated
from support.toy import Rig, Toy, stored
from torch import nn

from gradgate.torch import Gate

DOUBLE = torch.float64
two = ranks.fixture(2)


class GrowingCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.grow(3)

    def grow(self, length):
        self.length = length
        self.register_buffer("table", torch.arange(length)[:, None] / length)

    def forward(self, inputs):
        if len(inputs) > self.length:
            self.grow(len(inputs))
        return inputs + self.table[: len(inputs)]


class LateMean(nn.Module):
    """Its buffer is None until the pass numbered `first`."""

    def __init__(self, first):
        super().__init__()
        self.passes, self.first = 0, first
        self.register_buffer("mean", None)

    def forward(self, inputs):
        self.passes += 1
        if self.passes < self.first:
            return inputs
        mean = inputs.detach().mean(0)
        self.mean = mean if self.mean is None else self.mean.lerp_(mean, 0.1)
        return inputs - self.mean


def quantized():
    model = around(nn.ReLU())
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.quantization.prepare_qat(model)


MODELS_WITH_BUFFERS = {
    "cache": lambda: around(GrowingCache()),
    "none": lambda: around(LateMean(1)),
    "none for two windows": lambda: around(LateMean(6)),
    "lazy": lambda: around(nn.LazyBatchNorm1d(affine=False)),
    "quantized": quantized,
}


@pytest.mark.filterwarnings("ignore:.*(quantization is deprecated|reduce_range|Lazy modules)")
@pytest.mark.parametrize("kind", MODELS_WITH_BUFFERS)
def test_a_dropped_batch_leaves_no_trace(kind):
    with torch.random.fork_rng():
        expected = MODELS_WITH_BUFFERS[kind]()
    model = MODELS_WITH_BUFFERS[kind]()
    gate = Gate(model, torch.optim.SGD(model.parameters(), lr=0.1), on_nonfinite="drop")
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for window in range(4):
        first, bad, last = (torch.randn(rows + window, 4) for rows in (3, 9, 5))
        pairs = [(first, 0.0), (bad, math.nan), (last, 0.0)]
        gate.update(pairs, lambda pair: (model(pair[0]) - pair[1]).square().mean(), weight=1)
        for batch in (first, last):
            (expected(batch).square().mean() / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert gate.drops == 4


class Memories:
    def __init__(self):
        self.items = []

    def __call__(self, hidden):
        mixed = hidden + sum(self.items[-3:])
        self.items.append(hidden.detach().mean(0))
        return mixed


class Counter:
    def __init__(self):
        self.n = 0

    def __call__(self, hidden):
        self.n += 1
        return hidden * (1 + self.n / 4)


class Recurrent:
    def __init__(self):
        self.h = None

    def __call__(self, hidden):
        hidden = hidden if self.h is None else hidden + self.h.detach()
        self.h = hidden.mean(0)
        return hidden


class Noisy:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)

    def __call__(self, hidden):
        return hidden + torch.rand(hidden.shape, generator=self.generator)


class Table:
    """Its tensor is written to in place."""

    def __init__(self, rows=2):
        self.table = torch.zeros(rows, 4, dtype=DOUBLE)

    def __call__(self, hidden):
        self.table.data[-1].lerp_(hidden.detach().mean(0), 0.5)
        return hidden + self.table[-1].clone()


def in_module(kind, *arguments, register=None):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            for name, value in vars(kind(*arguments)).items():
                (register or setattr)(self, name, value)

        forward = kind.__call__

    return Layer


class Momentum(nn.Module):
    def __init__(self, swaps):
        super().__init__()
        self.swaps, self.query = swaps, nn.Linear(4, 4, dtype=DOUBLE)
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.key.weight.data += 1

    def forward(self, hidden):
        for query, key in zip(self.query.parameters(), self.key.parameters(), strict=True):
            if self.swaps:
                key.data = key.data * 0.7 + query.data * 0.3
            else:
                key.data.lerp_(query.data, 0.3)
        return self.query(hidden) + self.key(hidden).detach()


def frozen(module, name, value):
    module.register_parameter(name, nn.Parameter(value, requires_grad=False))


KINDS = {"memories": Memories, "counter": Counter, "h": Recurrent, "noise": Noisy, "table": Table}


LAYERS = {
    **{name: in_module(kind) for name, kind in KINDS.items()},
    "codebook of 8 MiB": in_module(Table, 2**18, register=nn.Module.register_buffer),
    "frozen parameter": in_module(Table, register=frozen),
    "momentum encoder": partial(Momentum, False),
    "momentum encoder, swapped": partial(Momentum, True),
}


def data_with(bad, count=12):
    data = list(torch.randn(count, 3, 4, dtype=DOUBLE, generator=torch.Generator().manual_seed(2)))
    for index in bad:
        data[index][0, 0] = math.nan
    return data


def through(model, state, batch):
    return model[1:](state(model[0](batch))).square().mean()


class Task:
    def __init__(self, model, state):
        self.model, self.state = model, state

    def loss(self, batch):
        return through(self.model, self.state, batch)


HOLDERS = {
    "method": lambda model, state: Task(model, state).loss,
    "partial": lambda model, state: partial(through, model, state),
    "closure": lambda model, state: lambda batch: through(model, state, batch),
}


def start(layer=nn.Identity, state=nn.Identity, holder="closure"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), layer(), nn.Linear(4, 1)).double()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.02)
    return model, optimizer, HOLDERS[holder](model, state())


def plain_loop(bad, *setup):
    model, optimizer, loss_of = start(*setup)
    for first in (0, 4, 8):
        good = [data_with([])[i] for i in range(first, first + 4) if i not in bad]
        for batch in good:
            (loss_of(batch) / len(good)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def gated_loop(bad, *setup, **options):
    model, optimizer, loss_of = start(*setup)
    gate = Gate(model, optimizer, accumulate=4, **{"on_nonfinite": "drop", **options})
    return list(gate.train(data_with(bad), loss_of)), model.state_dict()


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("bad", [(0,), (2,), (4,), (9,), (5, 6)], ids=str)
@pytest.mark.parametrize("explain", [False, True])
def test_state_in_a_module(layer, bad, explain):
    reports, found = gated_loop(bad, LAYERS[layer], explain=explain)
    torch.testing.assert_close(found, plain_loop(bad, LAYERS[layer]), rtol=1e-12, atol=1e-12)
    assert [4 * r.step + position for r in reports for position in r.dropped] == list(bad)
    assert [r.explanation.cause for r in reports if r.explanation] == ["input"] * explain


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("bad", [(0,), (6,)], ids=str)
@pytest.mark.parametrize("explain", [False, True])
def test_state_behind_loss_of(kind, holder, bad, explain):
    setup = nn.Identity, KINDS[kind], holder
    _, found = gated_loop(bad, *setup, explain=explain)
    torch.testing.assert_close(found, plain_loop(bad, *setup), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_skipped_window_leaves_no_state(layer):
    _, found = gated_loop((5,), LAYERS[layer], on_nonfinite="skip")
    model, optimizer, loss_of = start(LAYERS[layer])
    data = data_with([])
    list(Gate(model, optimizer, accumulate=4).train(data[:4] + data[8:], loss_of))
    torch.testing.assert_close(found, model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("holder", HOLDERS)
def test_explain_changes_nothing_that_a_skip_leaves_behind(kind, holder):
    setup = nn.Identity, KINDS[kind], holder
    plain, explained = (
        gated_loop((6,), *setup, on_nonfinite="skip", explain=x) for x in (False, True)
    )
    torch.testing.assert_close(plain[1], explained[1], rtol=0, atol=0)
    if kind != "table":  # of the tensors outside the model, a skip copies none
        assert [report.skipped for report in plain[0]] == [False, True, False]


class Replaced(nn.Module):
    """Its codebook is a new parameter after every pass."""

    def __init__(self):
        super().__init__()
        self.book = nn.Parameter(torch.zeros(4, dtype=DOUBLE), requires_grad=False)

    def forward(self, hidden):
        self.book = nn.Parameter(self.book.lerp(hidden.detach().mean(0), 0.5), requires_grad=False)
        return hidden + self.book


class Twice(nn.Module):
    """Its statistics take part in the loss."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4, affine=False, dtype=DOUBLE)

    def forward(self, hidden):
        return self.norm.eval()(hidden.detach()) + self.norm.train()(hidden)


@pytest.mark.parametrize("kind", [partial(Momentum, False), Replaced, Twice, Memories])
@pytest.mark.parametrize("bad", [4, 6])
def test_state_outside_the_model_with_a_bad_target(kind, bad):
    model, optimizer, loss_of = start(nn.Identity, kind)
    pairs = [(batch, math.nan if i == bad else 0.0) for i, batch in enumerate(data_with([]))]
    gate = Gate(model, optimizer, accumulate=4, on_nonfinite="drop")
    list(gate.train(pairs, lambda pair: loss_of(pair[0]) + pair[1]))
    expected = plain_loop((bad,), nn.Identity, kind)
    torch.testing.assert_close(model.state_dict(), expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("sizes", [(4, 2), (2, 4)], ids=str)
def test_a_number_that_a_pass_had_changed_when_memory_ran_out(sizes):
    rig, count = Rig(), 0

    def loss_of(batch):
        nonlocal count
        count += 1
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return rig.toy(count) + count

    rig.gate.update(map(torch.ones, sizes), loss_of, weight=len, split=True)
    assert (rig.used, count) == ([[2]], 3)


def test_a_log_that_the_loss_does_not_depend_on_shows_every_pass():
    rig, seen = Rig(on_nonfinite="drop"), []
    rig.gate.update([1.0, math.nan, 3.0], lambda x: seen.append(str(x)) or rig.toy(x))
    assert seen == ["1.0", "nan", "3.0", "1.0", "3.0"]


def hidden_counter():
    """Its state is in C, where no snapshot can reach."""
    return partial(next, itertools.count(1))


@pytest.mark.parametrize("bad", [0, 1, 2])
def test_a_state_that_cannot_be_restored_costs_one_window(caplog, bad):
    rig, count = Rig(accumulate=3, on_nonfinite="drop"), hidden_counter()
    first = [math.nan if index == bad else 1.0 for index in range(3)]
    report = rig.gate.update(first, lambda x: rig.toy(x) + count())
    assert (report.reason, report.dropped, rig.gate.drops, rig.used) == ("nonfinite", (), 0, [])
    assert "a good batch then gave another loss than before" in caplog.text

    resumed, calls = Rig(on_nonfinite="drop"), hidden_counter()
    resumed.gate.load_state_dict(stored(rig.gate.state_dict()))
    report = resumed.gate.update(
        [1.0, math.nan, 4.0],
        lambda x: resumed.toy(x) + calls(),
        weight=lambda x: 2 if x == 1 else 1,
    )
    assert (report.dropped, report.weight, resumed.used, calls()) == ((1,), 3, [[2]], 4)
    assert report.loss == pytest.approx((2 * 1 + 3) / 3)
    report = resumed.gate.update([1.0], lambda x: (resumed.toy.w * 0).sqrt().sum())
    assert (report.reason, report.dropped) == ("nonfinite", ())


def test_noise_of_the_size_of_rounding_is_allowed():
    rig = Rig(on_nonfinite="drop")
    rig.gate.update([1.0, math.nan, 3.0], lambda x: rig.toy(x) + 1 + os.urandom(1)[0] * 1e-8)
    assert rig.used == [[2]]


@pytest.mark.parametrize("sizes", [(2, 4), (4, 2)], ids=str)
def test_a_cut_window_is_verified_too(caplog, sizes):
    def loss_of(batch):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return rig.toy(batch.mean()) + count()

    rig, count, window = Rig(), hidden_counter(), list(map(torch.ones, sizes))
    assert rig.gate.update(window, loss_of, split=True).reason == "failed"
    assert "in smaller pieces, and a good batch then gave another loss" in caplog.text
    assert not rig.gate.update(window, loss_of, split=True).skipped


def test_a_tensor_that_was_too_large_to_copy_at_first_costs_one_window(caplog, monkeypatch):
    monkeypatch.setattr("gradgate.torch._passes.snapshot._FIRST_WINDOW_BYTES", 0)
    monkeypatch.setattr("gradgate.torch._passes.snapshot.SMALL_BUFFERS_BYTES", 0)
    reports, _ = gated_loop((1, 9), LAYERS["momentum encoder, swapped"])
    assert [(r.skipped, r.dropped) for r in reports] == [(True, ()), (False, ()), (False, (1,))]
    assert "a large tensor of which there was no copy" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_a_large_constant_buffer_is_never_copied(dtype):
    toy = Toy()
    toy.register_buffer("table", torch.zeros(300 * 2**20 // dtype.itemsize, dtype=dtype))
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        gate = Gate(toy, torch.optim.SGD(toy.parameters(), lr=1), on_nonfinite="drop")
        gate.update([1.0, math.nan, 3.0], toy)
    assert max(event.cpu_memory_usage for event in profile.events()) < 2**20
    assert toy.w.item() == -2


@pytest.mark.parametrize("losses", [1, 3])
def test_finite_losses_whose_sum_is_not_end_the_window(losses):
    def loss_of(x):
        return {key: rig.toy(x) + 9e307 for key in range(losses)}

    rig = Rig(dtype=DOUBLE, on_nonfinite="drop")
    report = rig.gate.update([1.0], loss_of, weight=lambda _: dict.fromkeys(range(losses), 2))
    assert (report.loss, report.dropped, rig.used) == (9e307 * losses, (), [[losses]])


def test_explain_stops_if_a_good_batch_does_not_repeat():
    rig, count = Rig(explain=True), hidden_counter()
    first, second = (rig.gate.update([1.0, math.nan], lambda x: rig.toy(x) + count()) for _ in "ab")
    assert (first.explanation.cause, second.explanation) == ("transient", None)
    assert "another loss each time" in str(first.explanation)


def _hidden_on_one_rank(rank, setup):
    model, gate = gated(setup, Toy(2), rate=1, on_nonfinite="drop")
    count = hidden_counter() if rank else int
    window = [2.0, math.nan if rank == 0 else 5.0]
    reports = [gate.update(window, lambda x: model(x) + count()) for _ in range(2)]
    return [(r.skipped, r.weight) for r in reports][1:], reports[0].skipped, reports[1].norm


@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
def test_ranks_skip_and_stop_rerunning_together(two, setup):
    expected = [(False, 3)], True, pytest.approx(3 * 2**0.5)
    assert two.run(_hidden_on_one_rank, setup) == [expected] * 2
