"""The fused back end's buckets, rounding, failures and graphs.

Without a GPU it is forced onto CPU tensors. benchmarks/gpu.py runs these on CUDA ones.
"""

import gc
import math
import weakref
from unittest import mock

import pytest
import torch
from support import paths
from support.devices import capture
from support.optimizers import (
    CASES,
    assert_equal,
    assert_near,
    cases,
    clip_plainly,
    each_kind,
    randoms,
    snapshot,
    wide,
)
from support.paths import DEVICE
from support.reference import close

from gradgate import TensorNorm, ZClip
from gradgate.torch import Gate, optim
from gradgate.torch.optim import _fused

SHAPES = [(5, 7), (), (0, 3), (5, 7), (9, 41), (67,), (2, 3, 4)]
SMALL_BUCKETS = 4 * 80 * 4  # bytes: the largest of SHAPES goes through in pieces


@pytest.fixture(autouse=True)
def fused(monkeypatch):
    paths.force("fused" if DEVICE == "cpu" else "portable", monkeypatch)
    monkeypatch.setattr("gradgate.torch._gate.updater.READS_FREELY", set())
    monkeypatch.setattr(_fused, "SCRATCH_BYTES", SMALL_BUCKETS)


def parameters(dtype=torch.float32, shapes=SHAPES):
    return [torch.nn.Parameter(values.to(DEVICE)) for values in randoms(1000, shapes, dtype)]


def doubles(own):
    return [torch.nn.Parameter(wide(p)) for p in own]


def give(seed, own, copies=(), size=1.0):
    for p, values in zip(own, randoms(seed, [p.shape for p in own]), strict=True):
        p.grad = torch.empty_like(p).copy_(values * size)
    for p, copy in zip(own, copies, strict=False):
        copy.grad = wide(p.grad)


def gated_step(gate, own, seed, copies=()):
    give(seed, own, copies)
    grads = [p.grad for p in own]
    for p in own:
        p.grad = None
    gate.backward(sum((p * grad).sum() for p, grad in zip(own, grads, strict=True)))
    return gate.step()


@cases()
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("limit", [None, 2.0, "each"])
def test_buckets_and_pieces_give_the_references_results(case, limit, gated):
    own = parameters()
    own[4].data = own[4].data.T.contiguous().T
    copies = doubles(own)
    ours = case.ours(own, clip=TensorNorm(3.0) if limit == "each" else limit)
    theirs, gate = case.theirs(copies), gated and Gate(torch.nn.ParameterList(own), ours)
    for step in range(3):
        with mock.patch("gradgate.torch.optim._plan.PortableSteps", None):
            if gate:
                gated_step(gate, own, step, copies)
            else:
                give(step, own, copies)
                ours.step()
                assert_equal([wide(p.grad) for p in own], [p.grad for p in copies])
        for group in [[p] for p in copies] if limit == "each" else [copies] if limit else []:
            clip_plainly(group, 3.0 if limit == "each" else limit)
        theirs.step()
        assert_near(own, copies)
    assert {float(state.get("step", 3)) for state in ours.state.values()} <= {3}


@cases()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kahan", [False, True])
def test_a_skip_keeps_every_bit(case, dtype, kahan):
    own = parameters(dtype)
    ours = case.ours(own, clip=1.0, kahan=kahan, rounding="nearest")
    give(0, own)
    ours.step()
    own[0].data[0, :2] = torch.tensor([-0.0, -math.inf])
    own[5].grad[3] = math.nan
    before = snapshot(ours)
    ours.step()
    assert ours.report.skipped
    assert_equal(snapshot(ours), before)
    assert own[0][0, 0].signbit()


def one_step_in_float64(case, ours, own):
    """Copies of the weights, and a reference that goes on from the same stored state."""
    copies = doubles(own)
    theirs = case.theirs(copies)
    for index, state in ours.state_dict()["state"].items():
        theirs.state[copies[index]] = {key: wide(value) for key, value in state.items()}
    return copies, theirs


@cases("sgd", "nesterov", "adam", "amsgrad", "adamw")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_results_are_rounded_once_after_the_clip(case, dtype):
    """bfloat16 gradients are rounded as PyTorch's clip leaves them, and float16 ones not at all."""
    own = parameters(dtype)
    ours = case.ours(own, clip=2.0, rounding="nearest")
    for step in range(3):
        copies, theirs = one_step_in_float64(case, ours, own)
        give(step, own, copies)
        factor = 2.0 / clip_plainly(copies, 2.0)
        for p, copy in zip(own, copies if dtype == torch.bfloat16 else (), strict=False):
            copy.grad = wide(p.grad * torch.tensor(factor, dtype=dtype).item())
        ours.step()
        theirs.step()
        for p, copy in zip(own, copies, strict=True):
            for key in {"weights", *theirs.state[copy]} - {"step"}:
                got, wanted = ours.state[p].get(key, p), theirs.state[copy].get(key, copy)
                bound = torch.finfo(dtype).eps / 2
                torch.testing.assert_close(wide(got), wide(wanted), rtol=bound, atol=1e-6)


@cases()
def test_kahan_follows_float64_closer_than_bfloat16_can_hold(case):
    own = parameters(torch.bfloat16)
    start, copies = doubles(own), doubles(own)
    options = {"lr": 1e-4} | ({} if case.kind == "SGD" else {"betas": (0.5, 0.5)})
    ours, theirs = case.ours(own, kahan=True, **options), case.theirs(copies, **options)
    give(0, own, copies)
    for _ in range(30):
        ours.step()
        theirs.step()
    true = torch.cat([(wide(p) + wide(ours.state[p]["compensation"])).flatten() for p in own])
    first, wanted = (torch.cat([p.flatten() for p in each]) for each in (start, copies))
    assert (true - wanted).norm() < 0.03 * (wanted - first).norm()


def test_kahan_keeps_a_decay_that_is_far_below_the_update():
    ends = []
    for decay in (0.0, 0.01):
        (weights,) = own = [torch.nn.Parameter(torch.ones(20_000, device=DEVICE).bfloat16())]
        with mock.patch.object(_fused, "SCRATCH_BYTES", 1 << 20):
            ours = optim.AdamW(own, lr=1e-4, betas=(0.5, 0.9), weight_decay=decay, kahan=True)
            for step in range(50):
                give(step, own)
                ours.step()
        ends.append((wide(weights) + wide(ours.state[weights]["compensation"])).mean().item())
    assert ends[0] - ends[1] == pytest.approx(50 * 1e-4 * 0.01, rel=0.1)


@pytest.mark.parametrize("clip", [None, TensorNorm(5e-9)])
def test_float16_gradients_whose_true_values_underflow(clip):
    own = [torch.nn.Parameter(torch.zeros(2, dtype=torch.float16, device=DEVICE)) for _ in "ab"]
    for p, size in zip(own, (1.0, 4.0), strict=True):
        p.grad = torch.tensor([3.0, 4.0]).to(p) * size
    ours = optim.SGD(own, lr=1e9, clip=clip)
    ours.grad_scale, ours.found_inf = (torch.full((), v, device=DEVICE) for v in (1e9, 0.0))
    ours.step()
    assert torch.cat(own).tolist() == ([-3, -4, -3, -4] if clip else [-3, -4, -12, -16])


def test_under_a_gate_a_factor_may_be_too_small_for_float32():
    model = torch.nn.ParameterList([torch.zeros(2, device=DEVICE)])
    gate = Gate(model, optim.SGD(model.parameters(), lr=1, clip=1e-4))
    gate.backward(model[0] @ torch.tensor([2.4e38, 3.2e38], device=DEVICE))
    gate.step()
    assert model[0].tolist() == close([-6e-5, -8e-5])


@each_kind
@pytest.mark.parametrize("change", ["dtype", "order", "gradient", "twins", "absent", "negated"])
def test_a_plan_is_made_anew_when_the_tensors_change(case, change):
    own = parameters(shapes=[(5, 5)] * 3)
    ours = case.ours(own, clip=2.0)
    for step in range(3):
        give(step, own)
        ours.step()
    if change == "dtype":
        own[1].data, own[1].grad = own[1].data.double(), None
        ours.state[own[1]].update({k: v.double() for k, v in ours.state[own[1]].items() if v.ndim})
    if change == "order":
        own[1].data = own[1].data.T
    copies, theirs = one_step_in_float64(case, ours, own)
    give(3, own, copies)
    if change == "gradient":
        own[1].grad = own[1].grad.T.contiguous().T
    if change == "twins":
        own[1].grad, copies[1].grad = own[0].grad[:], copies[0].grad.clone()
    if change == "absent":
        own[1].grad = copies[1].grad = None
    if change == "negated":
        own[1].grad = torch._neg_view(-own[1].grad)
    clip_plainly(copies, 2.0)
    ours.step()
    theirs.step()
    assert_near([p.float() for p in own], copies)
    assert own[1].grad is None or not own[1].grad.is_neg()


def test_state_of_another_shape_is_refused_before_any_write():
    own = parameters()
    ours = optim.AdamW(own)
    give(0, own)
    ours.step()
    ours.state[own[-1]]["exp_avg"] = torch.zeros(3, device=DEVICE)
    before = snapshot(ours)
    with pytest.raises(ValueError, match=r"Parameter '6' has shape"):
        ours.step()
    assert_equal(snapshot(ours), before)


def test_a_plan_keeps_no_gradient_and_no_state_alive():
    own = parameters()
    ours = optim.AdamW(own, clip=1.0)
    for step in range(2):
        give(step, own)
        ours.step()
    held = [weakref.ref(own[0].grad), weakref.ref(ours.state[own[0]]["exp_avg"])]
    gc.disable()
    try:
        ours.zero_grad()
        ours.state.clear()
        assert [reference() for reference in held] == [None, None]
    finally:
        gc.enable()


def out_of_memory(name, call):
    """Have that call of ``torch.<name>`` fail, counted from 0."""
    effects = [mock.DEFAULT] * call + [torch.OutOfMemoryError]
    return mock.patch.object(torch, name, wraps=getattr(torch, name), side_effect=effects)


def gated(shapes):
    own = parameters(shapes=shapes)
    ours = optim.AdamW(own, lr=0.1)
    return own, ours, Gate(torch.nn.ParameterList(own), ours, clip=1.0)


@pytest.mark.parametrize("bucket", [0, 1, 2])
def test_a_gate_finishes_a_step_that_ran_out_of_memory_between_buckets(bucket):
    (own, ours, gate), (twins, undisturbed, other) = (gated([(200,), (300,), (250,)]) for _ in "ab")
    with out_of_memory("_foreach_mul", bucket), pytest.raises(torch.OutOfMemoryError):
        gated_step(gate, own, 0)
    counts = [float(ours.state[p]["step"]) for p in own]
    assert counts == [[0, 0, 0], [0, 1, 0], [0, 1, 1]][bucket]  # the largest comes first
    gate.step()
    gated_step(other, twins, 0)
    assert_equal(snapshot(ours), snapshot(undisturbed))


def test_a_failure_between_the_pieces_of_a_tensor_names_it():
    own, _, gate = gated([(3,), (400,)])
    with out_of_memory("_foreach_mul", 1), pytest.raises(torch.OutOfMemoryError):
        gated_step(gate, own, 0)
    with pytest.raises(RuntimeError, match="AdamW failed in the middle of stepping '1', so"):
        gate.step()


def test_alone_it_takes_its_decision_back_if_the_first_copy_fails():
    own = parameters()
    ours = optim.AdamW(own, clip=ZClip())
    give(0, own)
    with out_of_memory("_foreach_mul", 0), pytest.raises(torch.OutOfMemoryError):
        ours.step()
    assert ours.report is None
    assert_equal(own, parameters())
    ours.step()
    assert ours.report.step == 0


@each_kind
def test_each_replay_of_a_graph_is_one_more_step(case):
    own, twins = parameters(), parameters()
    lr = 0.1 if DEVICE == "cpu" else torch.full((), 0.1, device=DEVICE)
    ours, eager = (case.ours(each, clip=2.0, lr=lr) for each in (own, twins))
    for optimizer, each in ((ours, own), (eager, twins)):
        give(0, each)
        optimizer.step()
    graph, _ = capture(ours.step)
    for step, size in enumerate([1.0, math.nan, 0.01], start=1):
        give(step, twins, size=size)
        torch._foreach_copy_([p.grad for p in own], [p.grad for p in twins])
        graph.replay()
        eager.step()
        assert_equal(snapshot(ours), snapshot(eager))
        for field in ("norm", "clipped", "skipped"):
            assert repr(getattr(ours.report, field)) == repr(getattr(eager.report, field))


@pytest.mark.parametrize(
    ("clip", "warm_up", "message"),
    [(ZClip(), True, "the state of 'ZClip' would not follow"), (1.0, False, "one step before")],
)
def test_a_capture_that_replays_could_not_follow_is_refused(clip, warm_up, message):
    own = parameters()
    ours = CASES["adamw"].ours(own, clip=clip)
    give(0, own)
    if warm_up:
        ours.step()

    def step():
        own[0].grad.mul_(1)  # CUDA warns of an empty graph
        with pytest.raises(RuntimeError, match=message):
            ours.step()

    capture(step)
