"""Gate on a simulated accelerator, with real values, and its counts on the meta device."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from support import counts, gate_counts, simulated
from support.toy import batches, large_batch_step, loss_of, network

from gradgate import AGC, TensorNorm, Value, ZClip
from gradgate.torch import Gate, optim

one, two = simulated.fixture(), simulated.fixture(2)


def on_device(batch):
    return tuple(part.to(simulated.DEVICE) for part in batch)


def _waits(rank, way, clip, kind):
    model = network()
    model.insert(1, torch.nn.BatchNorm1d(8))
    twin, model = copy.deepcopy(model), model.to(simulated.DEVICE)
    data, results = batches([3, 5]), []
    for net, window in ((model, list(map(on_device, data))), (twin, data)):
        gate = Gate(
            net,
            kind(net.parameters(), lr=0.1),
            clip=clip,
            accumulate=2,
            on_nonfinite="drop" if way == "train" else "skip",
        )
        for _ in range(3):
            with simulated.waits() as found:
                if way == "train":
                    gate.update(
                        window, lambda b, net=net: loss_of(net, b), weight=lambda b: len(b[0])
                    )
                for batch in window if way == "backward" else ():
                    gate.backward(loss_of(net, batch), weight=len(batch[0]))
                    gate.step()
            results.append(len(found))
    torch.testing.assert_close(model.cpu().state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    return results[:3]


@pytest.mark.parametrize("way", ["backward", "train"])
@pytest.mark.parametrize("clip", [0.5, [ZClip(), TensorNorm(0.1)], Value(0.1), AGC()], ids=repr)
@pytest.mark.parametrize("kind", [torch.optim.SGD, optim.SGD], ids=["theirs", "ours"])
def test_an_update_is_that_of_the_cpu_and_waits_once(one, way, clip, kind):
    assert one.run(_waits, way, clip, kind) == [[1, 1, 1]]


def _bad_batch(rank, on_nonfinite):
    model = torch.nn.BatchNorm1d(1).to(simulated.DEVICE)
    gate = Gate(
        model, torch.optim.SGD(model.parameters(), lr=0), accumulate=2, on_nonfinite=on_nonfinite
    )
    data = [torch.tensor([[value], [3.0]]).to(simulated.DEVICE) for value in (1, 1, 1, math.nan)]
    list(gate.train(data, lambda batch: model(batch).square().mean()))
    return round(model.running_mean.item(), 4), model.num_batches_tracked.item(), gate.skips


def test_buffers_survive_a_bad_batch(one):
    assert one.run(_bad_batch, "skip") == [(0.38, 2, 1)]
    assert one.run(_bad_batch, "drop") == [(0.542, 3, 0)]


def _two_ranks(rank, only_device):
    model, expected = network().to(simulated.DEVICE), network()
    data = [batches([2, 3, 4][: 2 + each], seed=each) for each in range(2)]
    with simulated.backends(simulated.DEVICE, *([] if only_device else ["cpu"])):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        gate = Gate(model, optimizer, clip=0.5, accumulate=2, data_group=dist.group.WORLD)
        for batch in gate.epoch(list(map(on_device, data[rank]))):
            gate.backward(loss_of(model, batch), weight=len(batch[0]))
            gate.step()
    for window in (data[0] + data[1][:2], data[1][2:]):
        large_batch_step(expected, torch.optim.SGD(expected.parameters(), lr=0.1), window, 0.5)
    torch.testing.assert_close(model.cpu().state_dict(), expected.state_dict())


@pytest.mark.parametrize("only_device", [False, True])
def test_two_ranks_use_a_device_that_their_group_serves(two, only_device):
    two.run(_two_ranks, only_device)


@pytest.mark.parametrize("shapes", counts.SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_with_fused_adamw_costs_no_more_than_pytorchs(shapes, dtype):
    theirs = gate_counts.of_pytorch(counts.SHAPES[shapes], dtype).count()
    reached, unreached = (
        gate_counts.of_gate(counts.SHAPES[shapes], dtype, 1.0).count(reads) for reads in (1.0, 1e-3)
    )
    assert reached.bytes <= 1.05 * theirs.bytes
    assert unreached.bytes <= 0.85 * theirs.bytes
    assert reached.launches <= 1.25 * theirs.launches
    assert reached.waits == 1
    for clip in (TensorNorm(0.5), Value(0.5)):
        assert (
            gate_counts.of_gate(counts.SHAPES[shapes], dtype, clip).count().launches
            <= 5 * theirs.launches
        )
