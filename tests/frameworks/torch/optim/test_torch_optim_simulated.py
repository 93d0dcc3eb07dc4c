"""The optimizers on a simulated accelerator, against their references on the CPU."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from support import simulated
from support.optimizers import CASES, assert_near, clip_plainly, doubles, randoms
from support.simulated import DEVICE
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from gradgate.torch import Gate, optim
from gradgate.torch.optim import _fused

one, two = simulated.fixture(1), simulated.fixture(2)
SHAPES = [(4, 7), (6,), (4, 7), (2, 3, 4)]


@contextlib.contextmanager
def fused_calls():
    with mock.patch.object(_fused, "_fused", wraps=_fused._fused) as calls:
        yield calls


def _steps(rank, like_mps):
    with contextlib.ExitStack() as stack:
        if like_mps:
            stack.enter_context(simulated.like_mps())
            stack.enter_context(mock.patch.object(_fused, "CANNOT_SKIP", {DEVICE}))
        for case in CASES.values():
            for gated in (False, True):
                with fused_calls() as calls:
                    waits = _follow(case, gated)
                assert calls.called == (gated or not like_mps)
                assert like_mps or waits == [int(gated)] * 4, (case, gated, waits)


def _follow(case, gated):
    copies = doubles(randoms(0, SHAPES))
    own = [torch.nn.Parameter(p.detach().float().to(DEVICE)) for p in copies]
    lr = case.options["lr"] if gated else torch.tensor([case.options["lr"]]).to(DEVICE)
    ours, theirs = case.ours(own, clip=2.0, lr=lr), case.theirs(copies)
    gate, waits = gated and Gate(torch.nn.ParameterList(own), ours), []
    for step, size in enumerate([1.0, 0.01, math.nan, 1.0]):
        grads = [size * values for values in randoms(1 + step, SHAPES)]
        loss = sum((p * grad.to(DEVICE)).sum() for p, grad in zip(own, grads, strict=True))
        gate.backward(loss) if gate else (ours.zero_grad(), loss.backward())
        with simulated.waits() as found:
            (gate or ours).step()
        waits.append(len(found))
        assert ours.report.skipped == math.isnan(size)
        if not math.isnan(size):
            for copy, grad in zip(copies, grads, strict=True):
                copy.grad = grad.double()
            clip_plainly(copies, 2.0)
            theirs.step()
        assert_near([p.detach().cpu() for p in own], copies)
    return waits


@pytest.mark.parametrize("like_mps", [False, True])
def test_steps_alone_and_under_a_gate(one, like_mps):
    one.run(_steps, like_mps)


def _changes(rank):
    """Each comes after steps that have left a plan."""
    own = [torch.nn.Parameter(torch.zeros(2).to(DEVICE)) for _ in range(2)]
    ours, norms = optim.SGD(own, lr=1, clip=1.0), []
    for change in ("none", "none", "twins", "none", "absent", "absent", "none", "views"):
        own[0].grad, own[1].grad = (torch.tensor([3.0, 4.0]).to(DEVICE) for _ in range(2))
        first, second = (p.grad for p in own)
        changed = {"twins": first, "absent": None, "views": first[:], "none": second}
        own[1].grad = changed[change]
        ours.step()
        norms.append(round(ours.report.norm**2))
    return norms


def test_gradients_that_change_in_kind_are_collected_anew(one):
    assert one.run(_changes) == [[50, 50, 25, 50, 25, 25, 50, 50]]


def _loaded(rank):
    own = [torch.nn.Parameter(torch.zeros(2).to(DEVICE))]
    own[0].grad, ours = torch.ones(2).to(DEVICE), optim.AdamW(own, lr=1, weight_decay=0)
    for _ in range(3):
        ours.step()
        saved = ours.state_dict()
        saved["state"] = {0: {key: value.cpu() for key, value in saved["state"][0].items()}}
        ours.load_state_dict(saved)
    return [round(value, 4) for value in own[0].tolist()]


def test_a_state_that_is_loaded_from_the_cpu(one):
    assert one.run(_loaded) == [[-3, -3]]


def _shards(rank):
    mesh = DeviceMesh(DEVICE, [0, 1], _init_backend=False)
    mesh._dim_group_names = [torch.distributed.group.WORLD.group_name]

    def sharded(whole):
        part = whole.detach().float().chunk(2)[rank].to(DEVICE)
        return DTensor.from_local(part, mesh, [Shard(0)])

    for case in (CASES["adamw"], CASES["lamb"]):
        copies = doubles(randoms(0, SHAPES))
        own = [torch.nn.Parameter(sharded(p)) for p in copies]
        ours, theirs = case.ours(own, clip=2.0), case.theirs(copies)
        for step in range(3):
            for p, copy, grad in zip(own, copies, randoms(1 + step, SHAPES), strict=True):
                p.grad, copy.grad = sharded(grad), grad.double()
            with simulated.backends(DEVICE), simulated.waits() as found, fused_calls() as calls:
                ours.step()
            assert calls.called
            assert not found
            clip_plainly(copies, 2.0)
            theirs.step()
        assert_near([p.detach().to_local().cpu() for p in own], [p.chunk(2)[rank] for p in copies])


def test_shards_on_two_ranks(two):
    two.run(_shards)
