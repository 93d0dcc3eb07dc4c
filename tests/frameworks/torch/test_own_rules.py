"""A user's rule in gates, optimizers and compiled code, on a device and on ranks."""

import dataclasses
import math
import pickle

import numpy as np
import pytest
import torch
from support import ranks, simulated
from support.own_rules import FOLLOWED, ROWS, Following, Giving, Tightening
from support.parallel import gated, weights_of
from support.toy import Rig, Toy, stored
from torch import nn

import gradgate.numpy
from gradgate import Rule, Value
from gradgate.torch import Clipper, Gate, optim

two, device = ranks.fixture(2), simulated.fixture()
TOTAL = pytest.approx(-np.sum([row for row in FOLLOWED if row], axis=0), rel=1e-6)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.zeros(1)) for _ in range(2))

    def forward(self, row):
        return (self.a * row[0] + self.b * row[1]).sum()


def _follow(rank, way, where):
    model = Pair().to(where)
    fused = optim.SGD(model.parameters(), lr=1, clip=Following() if way == "optimizer" else None)
    gate = Gate(model, fused, clip=Following()) if way == "gate" else None
    clipper = Clipper(Following(), on_nonfinite="skip")
    clip = torch.compile(clipper, fullgraph=True, backend="eager") if way == "compiled" else clipper
    waits = 0
    for row in ROWS:
        with simulated.waits() as found:
            if gate is not None:
                gate.update([row], model)
            else:
                model.zero_grad()
                model(row).backward()
                report = fused.step() if way == "optimizer" else clip(model)
        waits += len(found)
        if way in ("compiled", "clipper") and not report.skipped:
            fused.step()
    return weights_of(model.cpu()), waits


@pytest.mark.parametrize("way", ["gate", "optimizer", "compiled"])
def test_a_rule_with_a_state(way):
    assert _follow(0, way, "cpu")[0] == TOTAL


@pytest.mark.parametrize(("way", "waits"), [("gate", len(ROWS)), ("optimizer", 0), ("clipper", 0)])
def test_a_rule_with_no_branch_adds_no_wait(device, way, waits):
    assert device.run(_follow, way, simulated.DEVICE) == [(TOTAL, waits)]


def _wrong_on_a_device(rank):
    model = Pair().to(simulated.DEVICE)
    optimizer = optim.SGD(model.parameters(), lr=1, clip=Giving(-1.0))
    model((1.0, 1.0)).backward()
    optimizer.step()
    with pytest.raises(ValueError, match=r"Giving.*negative"):
        optimizer.report.as_dict()
    return weights_of(model.cpu())


def test_with_no_wait_a_wrong_factor_skips_and_its_report_raises(device):
    assert device.run(_wrong_on_a_device) == [[0, 0]]


@dataclasses.dataclass(frozen=True)
class Holding(Tightening):
    function: object = dataclasses.field(default_factory=lambda: lambda: None)


def _on_ranks(rank, setup):
    model, gate = gated(setup, Toy(2), rate=1, clip=Holding(2.5))
    for _ in range(2):
        gate.update([[6.0 * rank, 4.0]], model)
    return weights_of(model)


@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
def test_on_ranks_it_sees_the_whole_norm(two, setup):
    assert two.run(_on_ranks, setup) == [pytest.approx([-2.25, -3])] * 2


class Recording(Rule):
    def __init__(self):
        self.seen = []

    def start(self):
        return {"count": 0}

    def skip(self, seen, state):
        self.seen.append((range(9)[state["count"]], seen.step, seen.loss, seen.norm, seen.names))
        state["count"] += 1
        return bool(seen.loss > 5), state


@pytest.mark.parametrize("others", [[], [Value(100)]])
def test_what_a_rule_sees_in_a_gate(others):
    rule, scaler = Recording(), torch.amp.GradScaler("cpu")
    rig = Rig(clip=[*others, rule], scaler=scaler, on_nonfinite="drop")
    reports = [
        rig.gate.update(
            [(3.0, loss), (math.nan, 0), (5.0, loss + 2)], lambda b: rig.toy(b[0]) + b[1]
        )
        for loss in (9, 1)
    ]
    assert rule.seen == [(0, 0, 10, 4, ("w",)), (1, 1, 2, 4, ("w",))]
    assert ([report.reason for report in reports], rig.used) == (["spike", None], [[4]])


@pytest.mark.parametrize(
    ("method", "answer", "error", "message"),
    [
        ("factor", lambda state: 1 / 0, ZeroDivisionError, "raised ZeroDivisionError"),
        ("factor", lambda state: 0.5, TypeError, r"the pair \(factor, state\)"),
        ("factor", lambda state: (0.5, {}), ValueError, "keeps its keys and shapes"),
        ("skip", lambda state: (False, {"n": [1, 2]}), ValueError, "keeps its keys and shapes"),
        ("skip", lambda state: ([True, False], state), ValueError, "one truth value"),
    ],
)
def test_a_faulty_rule_is_named_and_changes_nothing(method, answer, error, message):
    members = {"start": lambda _: {"n": 0}, method: lambda _, seen, state: answer(state)}
    rig = Rig(clip=[0.1, type("Faulty", (Rule,), members)()])
    before = rig.gate.state_dict()
    with pytest.raises(error, match=rf"Faulty\(\)\..*{message}"):
        rig.gate.update([1.0], rig.toy)
    assert (rig.gate.state_dict(), rig.toy.w.item()) == (before, 0)


def test_a_rule_needs_factor_or_skip():
    with pytest.raises(TypeError, match="factor_or_skip"):
        type("Misspelt", (Rule,), {"factors": lambda *_: None})()


def test_a_state_is_saved_and_checked():
    rig = Rig(clip=Following())
    rig.feed(3.0)
    state = stored(rig.gate.state_dict())
    (resumed := Rig(clip=Following())).gate.load_state_dict(state)
    resumed.feed(9.0)
    assert resumed.used == [[pytest.approx(3)]]
    state["clip"]["rules"][0]["state"]["pair"].append(0.0)
    with pytest.raises(ValueError, match="'pair' does not fit Following"):
        resumed.gate.load_state_dict(state)
    clipper = gradgate.numpy.Clipper(Following())
    clipper(np.array([3.0]))
    assert pickle.loads(pickle.dumps(clipper)).state_dict() == clipper.state_dict()
