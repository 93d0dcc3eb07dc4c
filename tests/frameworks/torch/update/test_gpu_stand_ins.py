"""What only a GPU would meet, on the nearest thing that a CPU has."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import simulated
from support.gates import sgd
from support.toy import Rig, Toy

from gradgate.torch import Gate
from gradgate.torch._gradients.collectives import gather_objects

two = simulated.fixture(2)


class Graphed(torch.autograd.Function):
    """As ``make_graphed_callables``: each pass gives its results in the same memory."""

    @staticmethod
    def forward(context, weight, value, buffer):
        context.value, context.buffer = value, buffer
        return weight.sum() * value

    @staticmethod
    def backward(context, grad):
        return context.buffer.fill_(context.value).mul_(grad).detach(), None, None


@pytest.mark.parametrize("way", ["train", "backward"])
@pytest.mark.parametrize(("dtype", "repeats"), [(torch.float32, 1), (torch.bfloat16, 8)])
def test_a_backward_pass_that_returns_a_static_buffer(way, dtype, repeats):
    rig, buffer = Rig(dtype=dtype, accumulate=3 * repeats), torch.zeros(1, dtype=dtype)
    values = [1.0, 2.0, 9.0] * 2 * repeats

    def loss_of(value):
        return Graphed.apply(rig.toy.w, value, buffer)

    if way == "train":
        list(rig.gate.train(values, loss_of))
    for value in values if way == "backward" else ():
        rig.gate.backward(loss_of(value))
        rig.gate.step()
    assert rig.used == [[pytest.approx(4, rel=1e-6 if repeats == 1 else 0.01)]] * 2


def test_other_gradients_are_not_copied():
    model = torch.nn.ModuleList([torch.nn.Linear(3, 3), Toy(2), Toy(2)])
    gate, addresses = Gate(model, sgd(model), accumulate=2), {}
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda p: addresses.update({p: p.grad.data_ptr()})
        )
    joined = torch.cat([model[1].w, model[2].w])  # whose gradients are views of one buffer
    gate.backward(model[0](torch.ones(2, 3)).mean() + joined.exp().sum())
    assert {p: p.grad.data_ptr() for p in model.parameters()} == addresses


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "The following operation failed in the TorchScript interpreter.\nCUDA out of memory.",
        "Triton Error [CUDA]: out of memory",
    ],
)
def test_each_librarys_lack_of_memory_cuts_the_batch(message):
    def loss_of(batch):
        if len(batch) > 1:
            raise RuntimeError(message)
        return rig.toy(batch.mean())

    rig = Rig()
    rig.gate.update([torch.tensor([1.0, 5.0])], loss_of, split=True)
    assert rig.used == [[3]]


def _without_set_device(rank):
    def losses_of(batch):
        return {"only": (toy.w * batch).mean()}

    toy = Toy().to(simulated.DEVICE)
    batches = [torch.tensor([value]).to(simulated.DEVICE) for value in (3.0, torch.nan)] * rank
    current = mock.patch.object(torch.sim, "current_device", side_effect=AssertionError)
    with simulated.backends(simulated.DEVICE):
        gate = Gate(toy, sgd(toy), data_group=dist.group.WORLD, on_nonfinite="drop")
        with current:
            report = gate.update(batches, losses_of)
            sent = gather_objects([toy.w.detach(), torch.ones(1)], dist.group.WORLD)[1 - rank]
    return toy.w.item(), dict(report.losses), [each.device.type for each in sent]


def test_no_collective_goes_by_the_current_device(two):
    assert two.run(_without_set_device) == [(-3, {"only": 0}, [simulated.DEVICE, "cpu"])] * 2
