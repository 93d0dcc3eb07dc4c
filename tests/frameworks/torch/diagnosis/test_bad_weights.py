"""Where the weights, the step or the rate are at fault, no batch is blamed."""

import math
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import ranks, simulated
from support.instabilities import PROBLEMS, Regression, Transformer
from support.parallel import WRAPS, weights_of
from support.toy import batches, loss_of, network
from torch import nn

from gradgate import NonFiniteGradientError, TooManySkipsError
from gradgate.torch import Gate, explain, optim

two, device = ranks.fixture(2), simulated.fixture()
DATA = batches([8] * 12)


def first_explained(gate, data, loss):
    return next(report for report in gate.train(data, loss) if report.explanation).explanation


def exploding(wrap=lambda model: model, **options):
    torch.manual_seed(0)
    model = wrap(Regression())
    data = [3 * rows for rows in PROBLEMS["autoencoder"].batches(0, 40)]
    return model, data, Gate(model, torch.optim.SGD(model.parameters(), 1.0), **options)


def test_clean_data_under_too_high_a_rate():
    model, data, gate = exploding(explain=True)
    before = {name: p.norm().item() for name, p in model.named_parameters()}
    found = first_explained(gate, data, model)
    assert (found.cause, found.rows, found.batch) == ("diverged", None, None)
    name, start, now = re.search(r"`(\S+)` grew from (\S+) to (\S+) after", str(found)).groups()
    assert float(start) == pytest.approx(before[name], rel=0.01)
    assert float(now) == pytest.approx(model.get_parameter(name).double().norm().item(), rel=0.01)
    assert "Lower the learning rate, now 1," in str(found)


@pytest.mark.parametrize("explains", [False, True])
@pytest.mark.parametrize("how", ["skip", "drop", "raise"])
def test_the_error_that_ends_the_run_has_the_cause(explains, how):
    model, data, gate = exploding(explain=explains, on_nonfinite=how, max_consecutive_skips=8)
    with pytest.raises(NonFiniteGradientError if how == "raise" else TooManySkipsError) as caught:
        list(gate.train(data, model))
    assert "The weights have diverged" in str(caught.value)
    assert "Look at the data" not in str(caught.value)
    assert gate.report.explanation.cause == "diverged"


def _on_ranks(rank, setup, explains):
    wrap = lambda model: setattr(model, "layers", WRAPS[setup](model.layers)) or model  # noqa: E731
    model, data, gate = exploding(wrap, explain=explains, max_consecutive_skips=2)
    with pytest.raises(TooManySkipsError):
        list(gate.train(data, model))
    return str(gate.report.explanation).split(" and ")[0]


@pytest.mark.parametrize("explains", [False, True])
@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
def test_all_ranks_say_what_one_process_says(two, setup, explains):
    model, data, gate = exploding(explain=True)
    assert (
        two.run(_on_ranks, setup, explains)
        == [str(first_explained(gate, data, model)).split(" and ")[0]] * 2
    )


@pytest.mark.parametrize("health", [None, 10])
def test_logits_that_outgrow_float16(health):
    torch.manual_seed(0)
    model, problem = Transformer(torch.float16), PROBLEMS["transformer"]
    optimizer = torch.optim.Adam(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 150)
    gate = Gate(model, optimizer, scheduler=scheduler, explain=True, health=health)
    found = first_explained(gate, problem.batches(0, 200), model)
    assert (found.cause, found.rows) == ("diverged", None)
    assert f"The logits in `{found.module}` grew from" in str(found)
    assert ("at step 0" in str(found), "65,504" in str(found)) == (bool(health), True)


@pytest.mark.parametrize("fault", [math.nan, 1e30])
def test_a_bad_row_is_still_blamed_after_weights_have_grown_in_good_health(fault):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    data = [torch.ones(4, 1) for _ in range(40)]
    data[35][2] = fault
    gate = Gate(model, torch.optim.SGD(model.parameters(), 0.1), explain=True)
    found = first_explained(gate, data, lambda x: (model(x) - 50).square().mean())
    assert (found.cause != "diverged", found.rows) == (True, (2,))


def test_a_row_that_overflows_only_with_the_grown_weights_is_blamed_if_the_others_are_far_off():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    data = [torch.ones(4, 1) for _ in range(40)]
    data[35][2] = 2000
    gate = Gate(model, torch.optim.SGD(model.parameters(), 0.1), explain=True)
    found = first_explained(gate, data, lambda x: (model(x).half().float() - 50).square().mean())
    assert (found.cause, found.rows) == ("forward", (2,))


def test_data_that_is_all_bad_is_not_called_a_divergence():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    gate = Gate(model, torch.optim.SGD(model.parameters(), 0.1), max_consecutive_skips=3)
    data = [torch.ones(4, 1)] * 30 + [torch.full((4, 1), math.nan)] * 9
    with pytest.raises(TooManySkipsError, match="Look at the data") as caught:
        list(gate.train(data, lambda x: (model(x) - 50).square().mean()))
    assert "diverged" not in str(caught.value)


@pytest.mark.parametrize("rate", [math.nan, math.inf, torch.tensor(math.nan)])
@pytest.mark.parametrize("way", ["train", "backward", "our optimizer"])
def test_a_rate_that_is_not_finite_never_reaches_the_weights(rate, way):
    model = network()
    optimizer = (optim.AdamW if way == "our optimizer" else torch.optim.AdamW)(model.parameters())
    before, optimizer.param_groups[0]["lr"] = weights_of(model), rate
    if way == "our optimizer":
        loss_of(model, DATA[0]).backward()
        step = optimizer.step
    elif way == "backward":
        (gate := Gate(model, optimizer)).backward(loss_of(model, DATA[0]))
        step = gate.step
    else:
        step = partial(Gate(model, optimizer).update, DATA[:1], partial(loss_of, model))
    with pytest.raises(ValueError, match=r"learning rate of AdamW is (nan|inf)"):
        step()
    assert weights_of(model) == before
    optimizer.param_groups[0]["lr"] = 0.1
    step()
    assert weights_of(model) != before


def _rate_on_a_device(rank):
    model = nn.Linear(2, 1).to(simulated.DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.param_groups[0]["lr"] = torch.tensor(math.nan).to(simulated.DEVICE)
    (gate := Gate(model, optimizer)).backward(model.weight.sum())
    with simulated.waits() as found, pytest.raises(ValueError, match="learning rate"):
        gate.step()
    return len(found)


def test_a_rate_on_a_device_is_read_in_the_one_wait(device):
    assert device.run(_rate_on_a_device) == [1]


class Spoiling(torch.optim.SGD):
    def step(self, closure=None):
        super().step()
        self.param_groups[0]["params"][2].data[0, 0] = math.nan


def _with_bad_state(model):
    optimizer = torch.optim.Adam(model.parameters())
    loss_of(model, DATA[0]).backward()
    optimizer.step()
    optimizer.zero_grad()
    optimizer.state[model[2].weight]["exp_avg_sq"][0, 0] = math.nan
    return optimizer


def _without_eps(model):
    model[2].weight.register_hook(lambda grad: grad * torch.arange(8))
    return torch.optim.Adam(model.parameters(), eps=0)


@pytest.mark.parametrize("explains", [False, True])
@pytest.mark.parametrize(
    ("make", "culprit"),
    [
        (_with_bad_state, "Adam's state `exp_avg_sq`"),
        (_without_eps, "Adam's eps is 0"),
        (lambda model: Spoiling(model.parameters()), "Spoiling's step"),
    ],
)
def test_a_step_that_writes_nan(make, culprit, explains):
    model = network()
    gate = Gate(model, make(model), explain=explains, max_consecutive_skips=1)
    with pytest.raises(TooManySkipsError, match=f"step wrote NaN into `2.weight`.*{culprit}"):
        list(gate.train(DATA, partial(loss_of, model)))
    assert (gate.report.explanation.cause, gate.report.explanation.module) == ("step", "2")


def test_a_nan_that_the_user_has_written_is_not_the_steps():
    model = network()
    gate = Gate(model, torch.optim.AdamW(model.parameters()), explain=True)
    list(gate.train(DATA[:3], partial(loss_of, model)))
    model[2].weight.data[0, 0] = math.nan
    assert first_explained(gate, DATA, partial(loss_of, model)).cause == "weights"


@pytest.mark.parametrize("value", [math.nan, 3e38])
@pytest.mark.parametrize("way", ["explain=True", "the error", "the function"])
def test_weights_that_were_bad_from_the_start(value, way):
    model = network()
    model[2].weight.data[1] = value
    gate = Gate(
        model,
        torch.optim.SGD(model.parameters()),
        explain=way == "explain=True",
        max_consecutive_skips=0,
    )
    if way == "the function":
        found = explain(model, partial(loss_of, model), DATA[0])
    else:
        with pytest.raises(TooManySkipsError, match="never initialised"):
            gate.update(DATA[:1], partial(loss_of, model))
        found = gate.report.explanation
    assert (found.cause, found.module, found.rows) == ("weights", "2", None)
    assert "never initialised" in str(found)


@pytest.mark.parametrize(("value", "words"), [(math.nan, "holds NaN"), (0.0, "is all 0")])
def test_one_bad_row_of_an_embedding(value, words):
    def loss(ids):
        vectors = model["table"](ids)
        return model["head"](vectors / vectors.norm(dim=-1, keepdim=True)).square().mean()

    torch.manual_seed(0)
    model = nn.ModuleDict({"table": nn.Embedding(10, 4), "head": nn.Linear(4, 1)})
    model["table"].weight.data[7] = value
    ids = torch.randint(7, (6, 3))
    ids[[1, 4], 2] = 7
    found = explain(model, loss, ids)
    assert (found.cause, found.module, found.rows) == ("weights", "table", (1, 4))
    assert f"Row 7 of the embedding `table` {words}" in str(found)


def test_a_row_of_padding_is_not_blamed_for_another_fault():
    model = nn.Embedding(10, 4, padding_idx=0)
    batch = torch.arange(6), torch.tensor([1.0, 1, 1, 0, 1, 1])
    found = explain(model, lambda b: (model(b[0]).sum(1) + 9).div(b[1]).mean(), batch)
    assert (found.cause, found.operator, found.rows) == ("forward", "div", (3,))


@pytest.mark.parametrize("weight", [None, 1])
@pytest.mark.parametrize("how", ["skip", "drop"])
def test_labels_that_are_all_ignored(weight, how):
    model, batch = network(), (DATA[0][0], torch.full((8,), -100))
    loss = lambda batch: F.cross_entropy(model(batch[0]), batch[1])  # noqa: E731
    gate = Gate(model, torch.optim.SGD(model.parameters()), explain=True, on_nonfinite=how)
    assert gate.update([batch], loss, weight=weight).explanation.cause == "empty"
    assert explain(model, loss, batch).cause == "empty"
    assert explain(model, lambda b: model(b[0]).mean() + loss(b), batch).cause == "empty"


@pytest.mark.parametrize(
    ("function", "is_named"),
    [
        (F.normalize, True),
        (lambda x: x / (x.square().sum(1, keepdim=True) + 1e-12).sqrt(), True),
        (lambda x: x**0.5, False),
        (lambda x: (x + 300) ** 2, True),
    ],
)
def test_float16_is_named_only_where_float32_would_do(function, is_named):
    model = nn.Linear(2, 2, bias=False)
    for dtype, fails in ((torch.float16, True), (torch.float32, not is_named)):
        found = explain(
            model, lambda x, d=dtype: function(model(x).to(d)).float().sum(), torch.zeros(1, 2)
        )
        assert (found is not None, "float16" in str(found)) == (fails, fails and is_named)
