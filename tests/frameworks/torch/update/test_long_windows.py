"""16-bit gradients add up to within 1% in a window of any length."""

import pytest
import torch
from support import ranks
from support.parallel import gated
from support.sharding import full
from support.toy import Rig, Toy, stored
from torch.distributed.fsdp import FullyShardedDataParallel

from gradgate import Budget
from gradgate.torch import Gate

two = ranks.fixture(2)
SIZE = 256


def gradients(count, noise, seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.linspace(1, 4, SIZE) + noise * torch.randn(count, SIZE, generator=random)


def error(weights, data):
    expected = data.double().mean(0)
    return ((torch.as_tensor(weights).double() + expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("noise", [0, 3])
@pytest.mark.parametrize("length", [15, 16, 17, 33, 64, 256, 1024])
@pytest.mark.parametrize("way", ["train", "backward", "budget"])
def test_the_update_is_within_one_percent(way, length, noise, dtype):
    data = gradients(length, noise)
    rig = Rig(SIZE, dtype, accumulate=Budget(length) if way == "budget" else length)
    list(rig.gate.train(data, rig.toy, weight=1)) if way == "train" else rig.epoch(data)
    assert rig.gate.updates == 1
    assert error(rig.toy.w.detach(), data) < 0.01


def test_a_short_window_has_no_buffer_and_a_long_one_always_shows_a_gradient():
    rig, dtypes = Rig(SIZE, torch.bfloat16, accumulate=20), []
    for gradient in gradients(19, 0):
        rig.feed(gradient)
        assert rig.toy.w.grad is not None
        (rank,) = rig.gate.state_dict()["ranks"]["0"]
        dtypes.append(rank["window"]["gradients"]["w"]["values"].dtype)
    assert dtypes == [torch.bfloat16] * 16 + [torch.float32] * 3


@pytest.mark.parametrize("stop", [15, 16, 17, 30])
def test_a_resume_has_the_same_bits(stop):
    data, (whole, first, second) = (
        gradients(40, 3),
        (Rig(SIZE, torch.bfloat16, accumulate=40) for _ in range(3)),
    )
    list(map(whole.feed, data))
    list(map(first.feed, data[:stop]))
    second.gate.load_state_dict(stored(first.gate.state_dict()))
    for rig in (first, second):
        list(map(rig.feed, data[stop:]))
        assert torch.equal(rig.toy.w, whole.toy.w)


def _on_ranks(rank, setup, lengths):
    toy = Toy(SIZE, torch.bfloat16)
    if setup == "FSDP1":
        model = FullyShardedDataParallel(toy, device_id=torch.device("cpu"), use_orig_params=True)
        gate = Gate(model, torch.optim.SGD(model.parameters(), lr=1), accumulate=300)
    else:
        model, gate = gated(setup, toy, rate=1, accumulate=300)
    for gradient in gate.epoch(gradients(lengths[rank], 1, rank)):
        gate.backward(model(gradient))
        gate.step()
    with FullyShardedDataParallel.summon_full_params(model):
        return full(toy.w.detach()).tolist()


@pytest.mark.parametrize(
    ("setup", "lengths"),
    [(setup, (300, 300)) for setup in ("DDP", "bucket views", "no wrapper", "FSDP2", "FSDP1")]
    + [("DDP", (300, 5))],
)
def test_on_two_ranks(two, setup, lengths):
    data = torch.cat([gradients(length, 1, rank) for rank, length in enumerate(lengths)])
    first, second = two.run(_on_ranks, setup, lengths)
    assert first == second
    assert error(first, data) < 0.01
