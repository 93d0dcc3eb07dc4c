"""recover=: going back to the trusted weights, and leaving a healthy run alone."""

import copy
import math
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ranks, simulated
from support.gates import DOUBLE, assert_same
from support.instabilities import HEALTHY, PROBLEMS, Regression, fall
from support.parallel import WRAPS, weights_of
from support.toy import batches, loss_of, network, stored
from torch import nn
from torch.optim.swa_utils import AveragedModel

from gradgate import Recover, TooManySkipsError, ZClip, read_log
from gradgate._core.loss_course import LossCourse
from gradgate.torch import Gate, optim

two, device = ranks.fixture(2), simulated.fixture()
DATA = batches([16] * 80, DOUBLE)
SCHEDULERS = {
    "chained": partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.97),
    "from the start": partial(
        torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda n: 1 / (1 + n / 9)
    ),
}


class Counting(torch.optim.SGD):
    """It keeps a count in its group, as Prodigy does."""

    def step(self, closure=None):
        (group,) = self.param_groups
        group["k"], rate = group.get("k", 0) + 1, group["lr"]
        group["lr"] = rate / group["k"]
        super().step()
        group["lr"] = rate


OPTIMIZERS = {
    "Adam": torch.optim.Adam,
    "our AdamW": optim.AdamW,
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "counting": Counting,
}


class Run:
    def __init__(self, optimizer="Adam", scheduler="chained", wrap=None, every=5, **options):
        self.model = network(DOUBLE).insert(1, nn.BatchNorm1d(8).double())
        self.ema = AveragedModel(self.model)
        self.model = WRAPS[wrap](self.model) if wrap else self.model
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters(), lr=0.01)
        self.scheduler = SCHEDULERS[scheduler](self.optimizer)
        if not wrap:
            options["on_update"] = lambda _: self.ema.update_parameters(self.model)
        options.setdefault("recover", Recover(every, also=[self.ema]))
        self.gate = Gate(self.model, self.optimizer, scheduler=self.scheduler, **options)

    def train(self, data, way="train"):
        if way == "train":
            return list(self.gate.train(data, partial(loss_of, self.model)))
        return [self.gate.backward(loss_of(self.model, b)) or self.gate.step() for b in data]

    @torch.no_grad()
    def spoil(self, factor=math.nan):
        list(self.model.parameters())[-2].mul_(factor)


@pytest.mark.parametrize("way", ["train", "backward"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_it_goes_on_as_a_run_that_stopped_at_the_snapshot_would(optimizer, scheduler, way):
    run = Run(optimizer, scheduler, clip=ZClip(warmup=3))
    run.train(DATA[:17], way)
    run.spoil()
    (report,) = run.train(DATA[17:18], way)
    assert (report.skipped, report.reason, report.recovered) == (True, "diverged", 10)
    assert (run.gate.recoveries, run.gate.lr_factor, run.gate.updates) == (1, 0.3, 17)
    run.train(DATA[18:22], way)

    expected = Run(optimizer, scheduler, clip=ZClip(warmup=3), recover=False)
    expected.train(DATA[:10], way)
    for _ in range(7):
        expected.scheduler.step()
    expected.scheduler.base_lrs[0] *= 0.3
    expected.optimizer.param_groups[0]["lr"] *= 0.3
    expected.train(DATA[18:22], way)
    assert_same(run.model, expected.model)
    assert_same(run.ema, expected.ema)
    assert run.scheduler.get_last_lr()[0] * 0.3 == pytest.approx(
        expected.scheduler.get_last_lr()[0]
    )


def test_going_back_to_before_the_optimizer_had_a_state():
    run = Run()
    run.model.load_state_dict(copy.deepcopy(Run().model).state_dict() | {"0.bias": torch.ones(8)})
    start = copy.deepcopy(run.model)
    run.train(DATA[:4])
    run.spoil()
    assert run.train(DATA[4:5])[0].recovered == 0
    assert_same(run.model, start)
    assert not run.optimizer.state


@pytest.mark.parametrize("how", ["skip", "drop"])
def test_finite_weights_that_make_every_window_fail(how):
    run = Run(on_nonfinite=how)
    run.train(DATA[:12])
    run.spoil(1e200)
    reports = run.train(DATA[12:17])
    assert [report.recovered for report in reports] == [None, None, 5, None, None]
    assert not reports[-1].skipped


def test_an_error_that_the_weights_set_off_in_loss_of():
    def loss(batch):
        return -torch.distributions.Normal(run.model(batch[0]), 1.0, True).log_prob(batch[1]).mean()

    run = Run()
    list(run.gate.train(DATA[:12], loss))
    run.spoil()
    assert run.gate.update(DATA[:2], loss).recovered == 5


def test_bad_batches_alone_lead_to_no_recovery():
    run, bad = Run(), (torch.full((2, 6), math.nan, dtype=DOUBLE), DATA[0][1][:2])
    run.train([*DATA[:12], *[bad] * 60, *DATA[:3]])
    run.train([*[bad] * 10, *DATA[:9], *[bad, bad, DATA[0]] * 20], "backward")
    assert run.gate.recoveries == 0


def test_bad_batches_that_the_gate_cannot_see_do_not_lower_the_rate():
    run, bad = Run(), (torch.full((2, 6), math.nan, dtype=DOUBLE), DATA[0][1][:2])
    run.train([*DATA[:12], *[bad] * 45, *DATA[:2]], "backward")
    assert (run.gate.recoveries, run.gate.lr_factor) == (2, 1)


def regression(model=None, rate=0.01, **options):
    torch.manual_seed(0)
    model = model or Regression()
    gate = Gate(model, optimizer := torch.optim.Adam(model.parameters(), rate), **options)
    return model, optimizer, gate, list(PROBLEMS["autoencoder"].batches(0, 400))


def test_a_layer_that_starts_at_zero_is_no_sign():
    model, _, gate, data = regression(recover=True, rate=0.03)
    nn.init.zeros_(model.layers[-1].bias)
    nn.init.zeros_(model.layers[-1].weight)
    for step, rows in enumerate(data[:50]):
        gate.backward(model(rows + 9) * (math.nan if 40 <= step < 45 else 1))
        gate.step()
    assert gate.recoveries == 0


def test_it_goes_back_again_where_one_lower_rate_is_not_enough():
    model, optimizer, gate, data = regression(recover=True)
    before = list(gate.train(data[:150], model))[-1].loss
    optimizer.param_groups[0]["lr"] *= 100
    reports = list(gate.train(data[150:], model))
    steps = [report.recovered for report in reports if report.skipped]
    assert (steps[0], reports[-1].loss < 2 * before) == (steps[1], True)


def test_a_deliberate_reset_is_not_undone():
    model, _, gate, data = regression(recover=True)
    for report in gate.train(data, model):
        if report.step % 150 == 149:
            for layer in model.layers[2::2]:
                layer.reset_parameters()
    assert gate.recoveries == 0


def test_a_lazy_module():
    model = nn.LazyLinear(1)
    gate = Gate(model, torch.optim.SGD(model.parameters(), 0.1), recover=True)
    gate.update(DATA[:1], loss := lambda batch: model(batch[0].float()).square().mean())
    model.weight.data.fill_(math.nan)
    assert gate.update(DATA[:1], loss).recovered == 0
    assert model.weight.isfinite().all()


def test_a_nan_that_no_batch_meets_is_not_trusted():
    model = nn.Embedding(2, 1)
    gate = Gate(model, torch.optim.SGD(model.parameters(), 0.1), recover=Recover(5))
    for report in gate.train(
        torch.zeros(30, 1, dtype=torch.int64), lambda i: model(i).square().mean()
    ):
        if report.step == 12:
            model.weight.data[1] = math.nan
    assert (gate.recoveries, model.weight.isfinite().all()) == (1, True)


def test_an_optimizer_without_a_rate_to_lower_is_refused():
    model = network()
    with pytest.raises(ValueError, match="Rprop chooses its own step sizes"):
        Gate(model, torch.optim.Rprop(model.parameters()), recover=True)
    Gate(model, torch.optim.Rprop(model.parameters()), recover=Recover(lr_factor=1))


@pytest.mark.parametrize("limit", [100, 4])
def test_it_gives_up_with_good_weights_in_the_model(limit):
    run = Run(recover=Recover(5, tries=2), max_consecutive_skips=limit)
    run.train(DATA[:5])
    good = copy.deepcopy(run.model)
    run.train(DATA[5:12])
    with pytest.raises(TooManySkipsError, match="weights of step 5 2 times"):
        list(run.gate.train(DATA, lambda batch: loss_of(run.model, batch) * math.nan))
    assert (run.gate.recoveries, run.gate.lr_factor) == (2, 0.09)
    assert_same(run.model, good)


def test_a_new_trusted_snapshot_renews_the_tries():
    run = Run(recover=Recover(2, lr_factor=1, tries=1))
    for start in range(0, 30, 6):
        run.train(DATA[start : start + 6])
        run.spoil()
    assert run.gate.recoveries == 4


def test_weights_that_were_bad_from_the_start_are_not_gone_back_to():
    run = Run(max_consecutive_skips=3)
    run.spoil()
    with pytest.raises(TooManySkipsError, match="never initialised"):
        run.train(DATA)
    assert run.gate.recoveries == 0


@pytest.mark.parametrize("recover", [True, False])
def test_the_factor_survives_a_resume_and_the_loaded_weights_are_the_first_snapshot(recover):
    run, resumed = Run(), Run(recover=recover)
    run.train(DATA[:12])
    run.spoil()
    run.train(DATA[12:15])
    for name in ("gate", "model", "optimizer", "scheduler"):
        getattr(resumed, name).load_state_dict(stored(getattr(run, name).state_dict()))
    loaded = copy.deepcopy(run.model)
    assert (resumed.gate.recoveries, resumed.gate.lr_factor) == (1, 0.3)
    for each in (run, resumed):
        each.train(DATA[15:18])
    assert weights_of(resumed.model) == weights_of(run.model)
    resumed.spoil()
    if recover:
        assert resumed.train(DATA[:1])[0].recovered == 15
        assert_same(resumed.model, loaded)


def test_each_recovery_is_a_warning_and_a_record(tmp_path, caplog):
    run = Run(log=tmp_path / "run.jsonl")
    for _ in range(2):
        run.train(DATA[:3])
        run.spoil()
    run.train(DATA[:2])
    assert caplog.text.count("went back to the weights of step 0") == 2
    records = read_log(tmp_path / "run.jsonl")
    assert [record["recovered"] for record in records] == [None] * 3 + [0, None, None, 0, None]
    assert records[-1]["lr_factor"] == pytest.approx(0.09)
    assert records[-1]["lr"] == pytest.approx(0.01 * 0.97**5 * 0.09)


def test_the_loss_scale_goes_back_too():
    scaler = torch.amp.GradScaler("cpu", 1024)
    run = Run(scaler=scaler)
    run.train(DATA[:12])
    with next(run.model.parameters()).register_hook(lambda grad: grad * math.inf):
        while not run.gate.recoveries:
            run.train(DATA[:1])
    assert scaler.get_scale() == 1024


def test_a_lack_of_memory_is_an_error_at_the_start():
    model = network()
    with (
        mock.patch("torch.zeros", side_effect=RuntimeError("can't allocate memory")),
        pytest.raises(MemoryError, match="two snapshots"),
    ):
        Gate(model, torch.optim.Adam(model.parameters()), recover=True)
    run = Run()
    run.train(DATA[:1])
    with mock.patch("torch.zeros", side_effect=RuntimeError):
        run.train(DATA[1:20])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"every": 0}, ValueError),
        ({"lr_factor": 0}, ValueError),
        ({"lr_factor": 2}, ValueError),
        ({"tries": 0}, ValueError),
        ({"also": [1]}, TypeError),
    ],
)
def test_wrong_options(options, error):
    with pytest.raises(error, match=next(iter(options))):
        Recover(**options)
    with pytest.raises(TypeError, match="recover must be"):
        Run(recover=options)


@pytest.mark.parametrize(
    ("name", "multiple"), [("ReLU network, momentum", 30), ("autoencoder", 100)]
)
def test_a_run_that_is_lost_by_itself_is_saved(name, multiple):
    """A run that diverges is chaotic. In float32 its outcome depends on the processor."""
    model, data = PROBLEMS[name][:2]
    problem = PROBLEMS[name]._replace(
        model=lambda: model().double(), data=lambda *arguments: data(*arguments).double()
    )
    best, lost = (fall(problem, each, 5)[0] for each in (1, multiple))
    assert lost < 0.3 * best
    assert fall(problem, multiple, 5, recover=True)[0] > 0.8 * best


@pytest.mark.slow
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_whose_loss_rises_is_left_alone(name):
    assert not any(gate.recoveries for _, gate in HEALTHY[name](5, recover=True))


def test_a_healthy_run_keeps_its_bits():
    runs = Run(recover=False), Run()
    for run in runs:
        run.train(DATA)
    assert_same(runs[0].model, runs[1].model, tolerance=0)


def _diverging(rank, setup):
    torch.manual_seed(0)
    model = Regression().double()
    model.layers = WRAPS[setup](model.layers) if setup else model.layers
    optimizer = torch.optim.SGD(model.parameters(), 1.0, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1.5, n / 70))
    data = (rows.double() for rows in PROBLEMS["autoencoder"].batches(0, 130))
    gate = Gate(model, optimizer, scheduler=scheduler, recover=Recover(10))
    reports = gate.train((rows.chunk(2)[rank] if setup else rows for rows in data), model)
    return [(r.step, r.recovered) for r in reports if r.skipped], weights_of(model)


@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
def test_two_ranks_go_back_as_one_process_does(two, setup):
    recoveries, weights = _diverging(0, None)
    assert recoveries
    assert two.run(_diverging, setup) == [(recoveries, pytest.approx(weights, abs=1e-6))] * 2


def _spoiled_on_one(rank, setup):
    run = Run(wrap=setup)
    run.train(DATA[rank:10:2])
    good = weights_of(run.model)
    run.train(DATA[10 + rank : 24 : 2])
    run.spoil(math.nan if rank else 1)
    return run.train(DATA[:1])[0].recovered, weights_of(run.model) == good


@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
def test_weights_that_are_bad_on_one_rank(two, setup):
    assert two.run(_spoiled_on_one, setup) == [(5, True)] * 2


def _on_a_device(rank):
    model = nn.Linear(2, 1, bias=False).to(simulated.DEVICE)
    gate = Gate(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), recover=Recover(2))
    seen = []
    for step in range(6):
        seen.append(model.weight.detach().cpu().clone())
        if step == 5:
            model.weight.data.mul_(math.nan)
        report = gate.update([0], lambda _: model.weight.square().sum())
    return report.recovered, model.weight.is_cpu, torch.equal(model.weight.cpu(), seen[2])


def test_on_a_device(device):
    assert device.run(_on_a_device) == [(2, False, True)]


@given(
    seed=st.integers(0, 999),
    noise=st.floats(0.01, 0.3),
    shift=st.sampled_from([0, -3, 100]),
    onset=st.integers(30, 200),
)
def test_the_detector_finds_a_rise_at_its_onset_and_none_before(seed, noise, shift, onset):
    draws = torch.randn(onset + 30, generator=torch.Generator().manual_seed(seed)).tolist()
    course = LossCourse()
    for step, draw in enumerate(draws):
        assert step >= onset or not course.stays_up
        course.add(step, shift + 2 / (1 + step / 9) + noise * draw + 10 * (step >= onset))
    assert (course.stays_up, course.since) == (True, pytest.approx(onset, abs=5))
