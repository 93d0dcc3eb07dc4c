"""The clips, the gate and the optimizers on a simulated accelerator, against the CPU."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import simulated
from support.hosts.on_torch import parameter
from support.reference import close
from support.simulated import DEVICE
from support.toy import batches, network
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import gradgate.torch as gg
from gradgate import AGC, AdaGC, GlobalNorm, TensorNorm, Value, ZClip
from gradgate.torch._gradients.collect import collect, grads_of
from gradgate.torch._gradients.collectives import all_reduce_sum
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._kernels.fetched import fetched

one, two = simulated.fixture(1), simulated.fixture(2)

RULES = [1.0, GlobalNorm(1, 3), TensorNorm(1, exclude="1"), Value(0.5), AGC(0.5), ZClip(), AdaGC()]


def on_device(values):
    return torch.tensor(values).to(DEVICE)


def _the_device(rank):
    tensor = on_device([3.0, 4.0])
    with pytest.raises(RuntimeError, match=r"(one|same) device|[Ee]xpected"):
        tensor + torch.ones(2)
    with pytest.raises(TypeError, match="to numpy"):
        tensor.numpy()
    with simulated.waits() as found:
        tensor[1:].mul_(torch.tensor(2.0))
        torch.ones(1).to(DEVICE, non_blocking=True)
        assert not found
        assert (tensor.sum().item(), tensor.tolist()) == (11, [3, 8])
        torch.ones(1).to(DEVICE)
    return len(found)


def test_the_device_holds_values_keeps_apart_and_counts_waits(one):
    assert one.run(_the_device) == [3]


def _clips(rank, like_mps):
    sources = [torch.randn(shape) for shape in [(3, 4)] * 5 + [(6,), ()]]
    with simulated.like_mps() if like_mps else contextlib.nullcontext():
        for rule in RULES:
            for mode in ("skip", "raise"):
                ours, twins = (
                    [parameter(g.to(d, copy=True)) for g in sources] for d in (DEVICE, "cpu")
                )
                clipper = gg.Clipper(rule, on_nonfinite=mode)
                with simulated.waits() as found:
                    report = clipper(ours)
                assert like_mps or len(found) == (mode == "raise"), (rule, mode, found)
                assert report.norm_after == close(gg.Clipper(rule)(twins).norm_after)
                torch.testing.assert_close([p.grad.cpu() for p in ours], [p.grad for p in twins])
        ours, twins = ([parameter(g.to(d, copy=True)) for g in sources] for d in (DEVICE, "cpu"))
        with simulated.waits() as found:
            norm = gg.clip_grad_norm_(ours, 1.0)
            gg.clip_grad_value_(ours, 0.1)
        assert like_mps or not found
        assert norm.item() == close(torch.nn.utils.clip_grad_norm_(twins, 1.0).item())
        torch.nn.utils.clip_grad_value_(twins, 0.1)
        torch.testing.assert_close([p.grad.cpu() for p in ours], [p.grad for p in twins])


@pytest.mark.parametrize("like_mps", [False, True])
def test_the_clips(one, like_mps):
    one.run(_clips, like_mps)


def _handles(rank):
    """On MPS, ``data_ptr()`` of separate buffers may lie closer than their sizes."""
    shared = on_device([3.0, 4.0])
    gradients = [on_device([12.0] * 16), on_device([0.0] * 16), shared, shared[:]]
    parameters = list(map(parameter, gradients))
    with simulated.like_mps(), mock.patch.object(torch.Tensor, "data_ptr", return_value=64):
        report = gg.Clipper(1.0)(parameters)
    assert report.norm == close(math.sqrt(48**2 + 50))
    return [p.grad is gradient for p, gradient in zip(parameters, gradients, strict=True)]


def test_only_gradients_that_share_a_buffer_are_copied_where_addresses_are_handles(one):
    assert one.run(_handles) == [[True, True, True, False]]


def _uploads(rank):
    device = on_device(0.0).device
    with simulated.like_mps(), simulated.waits() as found:
        backend_on(device).array([1.0, 2.0])
    return found


def test_a_copy_from_a_temporary_blocks_where_it_might_read_it_too_late(one):
    assert one.run(_uploads) == [["blocking copy from the CPU"]]


def _beside_the_cpu(rank, sparse, order):
    results = []
    calls = [
        gg.Clipper(1.0),
        gg.Clipper([TensorNorm(9), Value(9), AGC(9), 1.0], on_nonfinite="skip"),
    ]
    for clip in [*calls, lambda parameters: gg.clip_grad_norm_(parameters, 1.0)]:
        rows = torch.tensor([3.0, 0.0])
        parameters = [parameter(rows.to_sparse() if sparse else rows), parameter(on_device([4.0]))]
        clip(parameters[::order])
        results += [p.grad.to_dense()[0].item() for p in parameters]
    return results


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_an_embedding_on_the_cpu_beside_a_model_on_the_device(one, sparse, order):
    assert one.run(_beside_the_cpu, sparse, order) == [close([0.6, 0.8] * 3)]


OPTIMIZERS = {
    "SGD": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
    "fused AdamW": lambda p: torch.optim.AdamW(p, fused=True),
    "our SGD": lambda p: gg.optim.SGD(p, lr=0.1, momentum=0.9),
    "our AdamW": gg.optim.AdamW,
    "our Lamb": gg.optim.Lamb,
}


def _training(rank, optimizer):
    trained = []
    for device in ("cpu", DEVICE):
        model = network().to(device)
        gate = gg.Gate(model, OPTIMIZERS[optimizer](model.parameters()), clip=0.1, accumulate=2)
        data = [[tensor.to(device) for tensor in batch] for batch in batches([4, 2, 3, 5])]
        with simulated.waits() as found:
            for inputs, targets in data:
                loss = torch.nn.functional.mse_loss(model(inputs), targets)
                gate.backward(loss, weight=len(inputs))
                gate.step()
        trained.append([p.detach().cpu() for p in model.parameters()])
    torch.testing.assert_close(*trained)
    return len(found)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_gate_trains_as_on_the_cpu_with_one_wait_for_each_update(one, optimizer):
    assert one.run(_training, optimizer) == [2]


def _replicas(rank):
    trained = []
    for device, group in (("cpu", None), (DEVICE, dist.group.WORLD)):
        model = network().to(device)
        inputs, targets = (tensor.to(device) for tensor in next(iter(batches([8]))))
        rows = slice(None) if group is None else [slice(3), slice(3, 8)][rank]
        with simulated.backends(DEVICE):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            gate = gg.Gate(model, optimizer, clip=0.1, data_group=group)
            loss = torch.nn.functional.mse_loss(model(inputs[rows]), targets[rows])
            gate.backward(loss, weight=len(inputs[rows]))
            assert gate.step().clipped
        trained.append([p.detach().cpu() for p in model.parameters()])
    torch.testing.assert_close(*trained)


def test_a_gate_on_two_ranks_equals_the_large_batch(two):
    two.run(_replicas)


def spread(values, placement, device=DEVICE, gradient=None):
    """A parameter across both ranks, whose gradient is ``values`` here."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    local = torch.tensor(values).to(device)
    made = torch.nn.Parameter(DTensor.from_local(torch.ones_like(local), mesh, [placement]))
    made.grad = DTensor.from_local(local, mesh, [gradient or placement])
    return made


def _shards(rank, device, served):
    parameters = [
        spread([[3.0], [4.0]][rank], Shard(0), device),
        spread([12.0], Replicate(), device),
    ]
    with simulated.backends(*served) as calls, simulated.waits() as found:
        report = gg.Clipper(6.5, on_nonfinite="skip")(parameters)
    return report.norm, [p.grad.to_local().item() for p in parameters], calls, len(found)


@pytest.mark.parametrize(
    ("device", "served", "used", "waits"),
    [
        (DEVICE, [DEVICE], DEVICE, 0),
        (DEVICE, ["cpu", DEVICE], DEVICE, 0),
        ("cpu", [DEVICE], DEVICE, 1),  # FSDP's CPU offload, under NCCL alone
        (DEVICE, ["cpu"], "cpu", 1),
    ],
)
def test_shards_take_one_collective_on_a_device_that_the_group_serves(
    two, device, served, used, waits
):
    assert two.run(_shards, device, served) == [
        (close(13), close([share, 6]), [("all_reduce", used)], waits) for share in (1.5, 2)
    ]


def _no_gradient(rank, partial):
    placement = Replicate() if partial else Shard(0)
    made = spread([3.0, 4.0], placement, gradient=Partial() if partial else None)
    if rank == 1:
        made.grad = None
    with simulated.backends(DEVICE):
        report = gg.Clipper([AGC(100), Value(100), 1.0], on_nonfinite="skip")([made])
        norm = gg.clip_grad_norm_([made], 0.5).to_local().item()
    return [report.norm, norm, *([] if made.grad is None else made.grad.to_local().tolist())]


@pytest.mark.parametrize("partial", [False, True])
def test_a_rank_with_no_gradient(two, partial):
    clipped = close([5, 1, 0.3, 0.4], 2e-6)  # with the drop-in's epsilon
    assert two.run(_no_gradient, partial) == [clipped, clipped if partial else close([5, 1])]


def _fetched_shards(rank):
    parameters = [
        spread([[3.0], [4.0]][rank], Shard(0)),
        spread([0.0], Shard(0)).requires_grad_(False),
    ]
    parameters[1].grad, extra = None, on_device(7.0)
    with torch.no_grad(), simulated.backends(DEVICE) as calls, simulated.waits() as found:
        gradients = collect(parameters, grads_of(parameters))
        gradients, (value,) = fetched(gradients, gradients.kernels.measure(2), [extra])
        gradients.kernels.scale(1 / gradients.kernels.measure(2).joint(2).value)
    assert (len(calls), len(found), value, gradients.present.tolist()) == (1, 1, 7, [True, False])
    return parameters[0].grad.to_local().item()


def test_the_norms_of_shards_are_fetched_in_one_wait(two):
    assert two.run(_fetched_shards) == close([0.6, 0.8])


def _stages(rank, other):
    stage = {"a": parameter(on_device([3.0, 4.0]))} if rank == 0 else {}
    if rank == 1 and other != "empty":
        device = "cpu" if other == "on the CPU" else DEVICE
        stage["b"] = parameter(torch.zeros(1, device=device))
        stage["b"].grad = None if other == "frozen" else stage["b"].grad
    clipper = gg.Clipper(1.0, pipeline_group=dist.group.WORLD)
    clipper(stage)
    with simulated.backends("cpu", DEVICE) as calls:
        return clipper(stage).norm, calls


@pytest.mark.parametrize("other", ["empty", "frozen", "on the CPU"])
def test_all_stages_use_the_same_back_end(two, other):
    assert two.run(_stages, other) == [(close(1), [("all_reduce", DEVICE)])] * 2


def _sparse_sum(rank, entries):
    rows = torch.tensor([[[2.0, 4.0], [0.0, 0.0]], [[6.0, 0.0], [8.0, 2.0]]][rank]) * entries[rank]
    gradient = rows.to_sparse(1)
    with simulated.backends(DEVICE):  # which, as NCCL, refuses sparse tensors
        all_reduce_sum([gradient], dist.group.WORLD, divisor=2)
    assert gradient.is_sparse
    return gradient.to_dense().tolist()


@pytest.mark.parametrize(
    ("entries", "mean"),
    [((1, 1), [[4, 2], [4, 1]]), ((1, 0), [[1, 2], [0, 0]]), ((0, 0), [[0, 0], [0, 0]])],
)
def test_sparse_gradients_are_summed_with_dense_collectives(two, entries, mean):
    assert two.run(_sparse_sum, entries) == [mean] * 2
