"""Explanations on two ranks: no hang, the same bits, and the answer on every rank."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from support import ranks
from support.faults import fields, marked, trapped_network
from support.parallel import WRAPS, gated, weights_of
from support.toy import batches, loss_of
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradgate
from gradgate.torch import Gate, explain

two = ranks.fixture(2)


def _train(rank, setup, policy, fault, explains, log=None):
    model = trapped_network(getattr(torch, fault))
    options = {"accumulate": 2, "on_nonfinite": policy, "explain": explains, "log": log}
    model, gate = gated(setup, model, **options)
    data = batches([4, 6, 3, 5, 4, 4, 5][: 6 + rank], seed=rank)
    marked(data, *[[(5, 0)], [(1, 3), (6, 2)]][rank])
    reports = list(gate.train(data, lambda batch: loss_of(model, batch)))
    gate.close()
    has_inputs = [bool(r.explanation and r.explanation.inputs) for r in reports]
    return [fields(r.explanation) for r in reports], has_inputs, weights_of(model)


@pytest.mark.parametrize("setup", [*WRAPS, "static"])
@pytest.mark.parametrize(("policy", "fault"), [("skip", "log"), ("drop", "sqrt")])
def test_all_ranks_get_the_explanation_and_keep_their_bits(two, setup, policy, fault, tmp_path):
    results = two.run(_train, setup, policy, fault, True, tmp_path / "log")
    cause = "forward" if fault == "log" else "backward"
    places = [(1, 1, (3,)), None, (1, 0, (0,)), (0, 1, (2,))]
    expected = [place and (cause, *place, "2", fault) for place in places]
    assert [result[0] for result in results] == [expected] * 2
    assert [result[1] for result in results] == [[0, 0, 1, 0], [1, 0, 0, 1]]
    assert [r[2] for r in results] == [r[2] for r in two.run(_train, setup, policy, fault, False)]
    assert gradgate.read_log(tmp_path / "log")[0]["explanation"]["rank"] == 1


def _gathering(rank):
    """As a contrastive loss does, so that one rank's NaN is in the loss of both."""
    model, gate = gated("DDP", trapped_network(torch.log), explain=True)
    window = marked(batches([4, 4], seed=rank), *[(1, 2)] * rank)
    report = gate.update(window, lambda b: torch.cat(differentiable.all_gather(model(b[0]))).mean())
    return fields(report.explanation)


def test_a_loss_that_communicates(two):
    assert two.run(_gathering) == [("forward", 1, 1, (2,), "2", "log")] * 2


def _sharded_weight(rank):
    model, gate = gated("FSDP2", trapped_network(torch.log), explain=True)
    if rank == 1:
        model[0].weight.data.to_local()[0, 0] = math.nan
    found = gate.update(batches([4]), lambda batch: loss_of(model, batch)).explanation
    return found.cause, found.module, "`0.weight`" in str(found)


def test_a_weight_in_another_ranks_shard(two):
    assert two.run(_sharded_weight) == [("weights", "0", True)] * 2


def _spike(rank, setup):
    model, gate = gated(
        setup, trapped_network(torch.log), 0.01, clip=gradgate.SkipSpikes(warmup=20), explain=True
    )
    for step in range(31):
        window = batches([8, 8], seed=2 * step + rank)
        window[1][1][5] += 1e3 * (step == 30 and rank == 1)
        report = gate.update(window, lambda batch: loss_of(model, batch))
    return fields(report.explanation)


@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
def test_a_spike(two, setup):
    assert two.run(_spike, setup) == [("spike", 1, 1, (5,), None, None)] * 2


def _failing(rank):
    model, gate = gated("DDP", trapped_network(torch.log), explain=True)
    calls = []

    def loss(batch):
        calls.append(1)
        assert rank == 0 or len(calls) != 2
        return loss_of(model, batch)

    bad = gate.update(marked(batches([4], seed=rank), *[(0, 2)] * rank), loss)
    return bad.explanation, gate.update(batches([4], seed=rank), loss).skipped, weights_of(model)


def test_an_error_on_one_rank_costs_only_the_explanation(two):
    first, second = two.run(_failing)
    assert first == second
    assert first[:2] == (None, False)


def _by_itself(rank, setup):
    model = trapped_network(torch.sqrt)
    if setup == "tensor parallel":
        plan = {"0": ColwiseParallel(), "3": RowwiseParallel()}
        model[0]._forward_pre_hooks.clear()
        model.register_forward_pre_hook(lambda m, x: setattr(m[2], "rows", x[0][:, 0] == 7))
        parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    else:
        model = WRAPS[setup](model)
    (batch,) = marked(batches([4]), *[(0, 1)] * (rank or setup == "tensor parallel"))
    found = None
    if rank or setup != "DDP":
        found = explain(model, lambda batch: loss_of(model, batch), batch)
    dist.barrier()
    return fields(found), all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("DDP", [None, (None, (1,))]),
        ("FSDP2", [(1, (1,))] * 2),
        ("tensor parallel", [(0, None)] * 2),
    ],
)
def test_the_function(two, setup, expected):
    whole = [(each and ("backward", None, *each, "2", "sqrt"), True) for each in expected]
    assert two.run(_by_itself, setup) == whole


def _flat(rank):
    model = FullyShardedDataParallel(trapped_network(torch.log), device_id=torch.device("cpu"))
    with pytest.raises(ValueError, match="Use fully_shard"):
        Gate(model, torch.optim.SGD(model.parameters()), explain=True)


def test_flat_shards_are_refused(two):
    two.run(_flat)
