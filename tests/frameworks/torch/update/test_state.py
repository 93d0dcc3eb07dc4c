"""A gate's state resumes to the same bits, and a damaged one changes nothing."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from support.gates import LOADERS, midway
from support.programs import ROOT
from support.toy import Rig, Toy, batches, loss_of, network, stored

import gradgate
from gradgate import AdaGC, AutoClip, Budget, SkipSpikes, ZClip
from gradgate.torch import Gate

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
ROWS = torch.arange(20.0)


def test_rules_may_be_added_and_removed_on_resuming():
    first = Rig(clip=[AutoClip(0), ZClip()])
    first.feed(2.0)
    second = Rig(clip=[SkipSpikes(), AutoClip(0), 9.0])
    with pytest.warns(UserWarning, match="SkipSpikes is new, and starts afresh; ZClip is gone"):
        second.gate.load_state_dict(first.gate.state_dict())
    assert (second.feed(5.0).step, second.used) == (1, [[2]])


@pytest.mark.parametrize("stop", [0, 3, 4])
@pytest.mark.parametrize("used_before", [False, True])
def test_a_distributed_checkpoint_takes_the_gate_as_it_is(tmp_path, stop, used_before):
    def feed(rig, limit=None):
        for batch in rig.gate.epoch(LOADERS["shuffle"](), resume="skip") if limit != 0 else ():
            rig.feed(batch.mean())
            if rig.gate.batches == limit:
                return

    first, second, idle = (Rig(clip=AutoClip(50, 4), accumulate=2) for _ in range(3))
    feed(first, stop)
    dcp.save({"gate": first.gate, "idle": idle.gate}, checkpoint_id=tmp_path)
    feed(second, used_before * 1)
    dcp.load({"gate": second.gate, "idle": idle.gate}, checkpoint_id=tmp_path)
    for rig in (first, second):
        torch.manual_seed(1)
        feed(rig)
    assert second.used == first.used[stop // 2 :]
    assert second.gate.state_dict() == first.gate.state_dict()


def test_a_window_that_dcp_was_not_asked_for_is_an_error(tmp_path):
    first, second = Rig(accumulate=2), Rig(accumulate=2)
    first.feed(1.0)
    dcp.save({"gate": first.gate}, checkpoint_id=tmp_path)
    state = {"gate": second.gate.state_dict()}
    dcp.load(state, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="give the gate itself"):
        second.gate.load_state_dict(state["gate"])


def test_a_distributed_checkpoint_of_the_first_release_loads():
    """It was saved after an epoch of the gradients 1 and 3."""
    rig = Rig(clip=AutoClip(100, 4), accumulate=2)
    dcp.load({"gate": rig.gate}, checkpoint_id=ROOT / "tests/frozen/gate-1.dcp")
    assert (rig.gate.epochs, rig.epoch([1.0, 1.0])[-1].step) == (1, 1)


def test_the_frozen_state_of_version_2_loads():
    """It was saved after 3 batches of a shuffled loader, in a window of 2."""
    rig = Rig(accumulate=2)
    rig.gate.load_state_dict(torch.load(ROOT / "tests/frozen/gate-2.pt", weights_only=True))
    rest = []
    for batch in rig.gate.epoch(LOADERS["shuffle"](), resume="skip"):
        rest += batch.tolist()
        rig.feed(batch.mean())
    torch.manual_seed(0)
    order = torch.cat(list(LOADERS["shuffle"]()))
    assert (rest, rig.used[0]) == (order[6:].tolist(), [order[4:8].mean()])


@pytest.fixture
def rig():
    rig = Rig(accumulate=Budget(10), on_nonfinite="drop")
    rig.feed(math.nan, 1)
    rig.feed(2.0, 1)
    return rig


def refused(rig, state, key):
    with pytest.raises(ValueError, match=f"damaged.*{key}"):
        rig.gate.load_state_dict(state)
    assert (rig.gate.flush().dropped, rig.toy.w.item()) == ((0,), -2)


@pytest.mark.parametrize("key", ["budget", "dropped", "failed"])
def test_a_windows_optional_key_is_checked(rig, key):
    state = stored(rig.gate.state_dict())
    state["ranks"]["0"][0]["window"][key] = "1"
    refused(rig, state, key)


@pytest.mark.parametrize("key", ["version", "updates", "drops"])
def test_a_state_of_version_1_is_checked(rig, key):
    state = {**Rig().gate.state_dict(), "version": 1, key: "1"}
    refused(rig, state, key)


def test_a_resume_in_mid_window():
    first, second = Rig(accumulate=4), Rig(accumulate=4)
    first.feed(1.0)
    first.feed(2.0)
    state = first.gate.state_dict()
    for rig in (first, second, second):
        if rig is second:
            rig.gate.load_state_dict(state)
        rig.feed(3.0)
        rig.feed(4.0)
    assert (first.used, second.used) == ([[2.5]], [[2.5], [2.5]])


class ResumableRun:
    """Three epochs with all that has a state: weights, a scaler, a schedule, rules, a NaN."""

    def __init__(self, dtype, sized):
        self.data = batches([3, 1, 0, 7, 2, 5, 4], dtype)
        self.data[4][0][0, 0] = math.nan
        self.sized, self.reports = sized, {}
        model = network(dtype)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        self.gate = Gate(
            model,
            optimizer,
            clip=[AdaGC(warmup=2), ZClip(warmup=2), AutoClip(history=4)],
            accumulate={0: 2, 1: 3},
            accumulate_dtype=torch.float32,
            scaler=scaler,
            scheduler=scheduler,
        )
        self.parts = [model, optimizer, scheduler, scaler, self.gate]

    def train(self, resume, checkpoint=lambda: None):
        done = self.gate.batches - self.gate.epochs * len(self.data)
        while self.gate.epochs < 3:
            data, done = self.data[done if resume == "positioned" else 0 :], 0
            for batch in self.gate.epoch(data if self.sized else iter(data), resume=resume):
                self.gate.backward(loss_of(self.parts[0], batch), weight=len(batch[0]))
                if report := self.gate.step():
                    self.reports[report.step] = repr(report.as_dict())
                checkpoint()
            checkpoint()

    def state(self):
        return stored([part.state_dict() for part in self.parts])


@pytest.mark.parametrize("resume", ["skip", "positioned"])
@pytest.mark.parametrize(("dtype", "sized"), [(torch.float32, True), (torch.bfloat16, False)])
def test_a_resume_at_every_batch_gives_the_same_bits(resume, dtype, sized):
    whole, checkpoints = ResumableRun(dtype, sized), []
    whole.train(None, lambda: checkpoints.append(whole.state()))
    assert (whole.gate.updates, whole.gate.skips) == (7, 3)
    for checkpoint in checkpoints:
        run = ResumableRun(dtype, sized)
        for part, state in zip(run.parts, checkpoint, strict=True):
            part.load_state_dict(state)
        run.train(resume)
        assert run.reports.items() <= whole.reports.items()
        assert run.state()[2:] == whole.state()[2:]
        torch.testing.assert_close(run.state()[0], whole.state()[0], rtol=0, atol=0)


def test_a_resume_between_backward_and_step():
    first, second = Rig(), Rig()
    first.gate.backward(first.toy(3.0))
    second.gate.load_state_dict(stored(first.gate.state_dict()))
    assert second.gate.step().norm == 3


def test_sparse_gradients_resume():
    def start():
        table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
        return table, Gate(table, torch.optim.SGD(table.parameters(), lr=1), accumulate=2)

    (table, gate), (resumed_table, resumed) = start(), start()
    gate.backward(table(torch.tensor([0, 0])).sum())
    gate.step()
    resumed.load_state_dict(gate.state_dict())
    resumed.backward(resumed_table(torch.tensor([2])).sum())
    resumed.step()
    assert resumed_table.weight.flatten().tolist() == [-1, 0, -0.5]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: Rig(2).gate.state_dict(), r"another model: 'w' differ \('w' is \[2\] there"),
        (lambda: {**midway(), "version": 4}, "Upgrade gradgate"),
        (lambda: Rig().optimizer.state_dict(), "something else"),
        (lambda: {k: v for k, v in midway().items() if k != "epochs"}, r"lacks \['epochs'\]"),
    ],
)
def test_a_wrong_state_dict_loses_nothing(state, message):
    rig = Rig(accumulate=2)
    rig.feed(1.0)
    with pytest.raises(ValueError, match=message):
        rig.gate.load_state_dict(state())
    rig.feed(5.0)
    assert rig.used == [[3]]


def frozen_rig():
    return Rig(accumulate=4, clip=AutoClip(100, 2), scaler=torch.amp.GradScaler("cpu"))


def test_a_frozen_state_dict_loads():
    """It was saved in the second epoch, after gradients 1 and 2 of weight 3, of a window of 4."""
    rig = frozen_rig()
    path = ROOT / "tests/frozen/gate-1.pt"
    rig.gate.load_state_dict(torch.load(path, weights_only=True))
    assert (rig.gate.epochs, rig.gate.updates, rig.gate.skips, rig.gate.batches) == (1, 1, 1, 7)
    for gradient in rig.gate.epoch([1.0, 2.0, 3.0, 4.0], resume="skip"):
        report = rig.feed(gradient, weight=3)
    assert (report.step, report.weight, rig.used) == (2, 12, [[2.5]])


GRADIENTS = st.lists(st.integers(-50, 50).map(float), min_size=2, max_size=2)


BAD = st.sampled_from([[math.nan, 0.0], [1.0, math.inf]])


class AgainstFloat64(RuleBasedStateMachine):
    @initialize(length=st.integers(1, 4), limit=st.sampled_from([2.0, 30.0]), scaled=st.booleans())
    def start(self, length, limit, scaled):
        self.length, self.limit, self.scaled = length, limit, scaled
        self.rig = self.new_rig()
        self.weights, self.window, self.updates, self.skips = np.zeros(2), [], 0, 0

    def new_rig(self):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=self.scaled)
        return Rig(2, torch.float64, clip=self.limit, accumulate=self.length, scaler=scaler)

    def close_window(self, report):
        window, self.window = [(g, w) for g, w in self.window if w], []
        total = sum(weight for _, weight in window)
        mean = sum(np.array(g) * w / total for g, w in window) if window else np.zeros(2)
        reason = "empty" if not window else None if np.isfinite(mean).all() else "nonfinite"
        assert (report.reason, report.step) == (reason, self.updates + self.skips)
        assert report.weight == pytest.approx(total)
        if reason:
            self.skips += 1
        else:
            self.weights -= mean * self.limit / max(self.limit, np.linalg.norm(mean))
            self.updates += 1

    @rule(gradient=GRADIENTS | GRADIENTS | BAD, weight=st.sampled_from([0, 0.01, 1, 3, 5000]))
    def feed(self, gradient, weight):
        report = self.rig.feed(gradient, weight)
        self.window.append((gradient, weight))
        assert (report is not None) == (len(self.window) == self.length)
        if report:
            self.close_window(report)

    @rule()
    def flush(self):
        report = self.rig.gate.flush()
        assert (report is not None) == bool(self.window)
        if report:
            self.close_window(report)

    @rule()
    def resume(self):
        old, self.rig = self.rig, self.new_rig()
        for part in ("toy", "scheduler", "gate"):
            getattr(self.rig, part).load_state_dict(stored(getattr(old, part).state_dict()))

    @invariant()
    def agrees(self):
        np.testing.assert_allclose(self.rig.toy.w.detach(), self.weights, rtol=0, atol=1e-11)
        gate = self.rig.gate
        assert (gate.updates, gate.skips) == (self.updates, self.skips)
        assert self.rig.scheduler.last_epoch == self.updates


TestAgainstFloat64 = AgainstFloat64.TestCase


TestAgainstFloat64.settings = settings(stateful_step_count=25)


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else ()
    for key, item in enumerate(value) if isinstance(value, list | tuple) else items:
        if isinstance(value, dict):
            yield (*path, key)
        yield from places(item, (*path, key))


@pytest.mark.parametrize("damage", ["delete", "garble"])
def test_a_state_with_any_key_damaged_is_refused_and_changes_nothing(damage):
    def start(*gradients):
        rig = Rig(clip=[SkipSpikes(history=4, warmup=2), gradgate.AdaGC()], accumulate=2)
        for gradient in gradients:
            rig.feed(gradient)
        return rig

    state = start(1.0, 1.0, math.nan, 1.0, 7.0).gate.state_dict()
    for *path, key in places(state):
        rig, damaged = start(1.0), copy.deepcopy(state)
        inner, before = damaged, repr(rig.gate.state_dict())
        for part in path:
            inner = inner[part]
        if damage == "garble":
            inner[key] = object()
        elif path[-1:] == ["gradients"]:
            continue  # a parameter need not have one
        else:
            del inner[key]
        with pytest.raises(ValueError, match=r"state dict|state_dict|saved"):
            rig.gate.load_state_dict(damaged)
        assert repr(rig.gate.state_dict()) == before, (path, key)
        rig.feed(3.0)
        assert rig.toy.w.item() == -1  # AdaGC's limit in its warm-up


def test_a_load_replaces_sums_that_the_saved_window_did_not_have():
    model = torch.nn.ModuleList([Toy(), Toy()])
    gate = Gate(model, torch.optim.SGD(model.parameters(), lr=1), accumulate=3)
    gate.backward(model[0](1.0))
    state = gate.state_dict()
    gate.backward(model[1](5.0))
    gate.load_state_dict(state)
    gate.flush()
    assert [toy.w.item() for toy in model] == [-1, 0]
