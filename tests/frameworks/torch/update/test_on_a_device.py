"""Gate on a simulated accelerator, with real values, and its counts on the meta device."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import counts, gate_counts, simulated
from support.toy import batches, large_batch_step, loss_of, network
from torch.utils._pytree import tree_leaves

from gradgate import AGC, TensorNorm, Value, ZClip
from gradgate.torch import Gate, optim
from gradgate.torch._gradients import collectives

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


def _measured(rank, layers):
    twin = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(layers)))
    model, reports = copy.deepcopy(twin).to(simulated.DEVICE), []
    for net, device in ((twin, "cpu"), (model, simulated.DEVICE)):
        gate = Gate(net, torch.optim.SGD(net.parameters(), lr=0.1), health=1)
        window = [torch.full((3, 2), float(i)).to(device) for i in range(4)]
        with simulated.waits() as found:
            reports.append(gate.update(window, lambda x, net=net: net(x).square().mean()))
    assert reports[1].batch_norms == pytest.approx(reports[0].batch_norms, rel=1e-5)
    return len(found)


@pytest.mark.parametrize("layers", [1, 50])
def test_a_measured_update_waits_once_for_each_micro_batch_and_three_times_more(one, layers):
    assert one.run(_measured, layers) == [4 + 3]


def _saved_in_mid_window(rank):
    data, ends = list(map(on_device, batches([3, 5]))), []
    start, state = network(), None
    for window in (data, data[1:]):
        model = copy.deepcopy(start).to(simulated.DEVICE)
        gate = Gate(model, torch.optim.SGD(model.parameters(), lr=0.1), accumulate=2)
        if state:
            gate.load_state_dict(state)
        for batch in window:
            gate.backward(loss_of(model, batch))
            gate.step()
            state = state or gate.state_dict()
        ends.append(model.cpu().state_dict())
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    return {leaf.device.type for leaf in tree_leaves(state) if torch.is_tensor(leaf)}


def test_an_open_window_is_saved_with_no_copy_on_the_device(one):
    assert one.run(_saved_in_mid_window) == [{"cpu"}]


def _gathered_on_the_first(rank):
    values, sizes = [torch.arange(3000.0 * each + 700) for each in range(2)], []

    def gather(sent, received, *others):
        sizes.append(sum(tensor.nbytes for tensor in received or ()))
        return served(sent, received, *others)

    collectives.note_device(torch.device(simulated.DEVICE, 0))
    with simulated.backends(simulated.DEVICE), mock.patch.object(collectives, "_BUCKET_BYTES", 999):
        served = dist.gather
        with mock.patch.object(dist, "gather", gather):
            every = collectives.gather_on_first(values[rank], dist.group.WORLD)
    torch.testing.assert_close(every, None if rank else values, rtol=0, atol=0)
    return max(sizes)


def test_the_first_ranks_device_holds_one_bucket_of_what_it_gathers(two):
    assert two.run(_gathered_on_the_first) == [998, 0]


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
