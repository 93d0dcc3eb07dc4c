"""A window that starts again leaves the model as one clean pass would."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from gradgate.torch import Gate


class GrowingCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.grow(3)

    def grow(self, length):
        self.length = length
        self.register_buffer("table", torch.arange(length)[:, None] / length)

    def forward(self, inputs):
        if len(inputs) > self.length:
            self.grow(len(inputs))
        return inputs + self.table[: len(inputs)]


class LateMean(nn.Module):
    """Its buffer is None until the pass numbered `first`."""

    def __init__(self, first):
        super().__init__()
        self.passes, self.first = 0, first
        self.register_buffer("mean", None)

    def forward(self, inputs):
        self.passes += 1
        if self.passes < self.first:
            return inputs
        mean = inputs.detach().mean(0)
        self.mean = mean if self.mean is None else self.mean.lerp_(mean, 0.1)
        return inputs - self.mean


def around(layer):
    return nn.Sequential(nn.Linear(4, 8), layer, nn.Linear(8, 1))


def quantized():
    model = around(nn.ReLU())
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.quantization.prepare_qat(model)


MODELS = {
    "cache": lambda: around(GrowingCache()),
    "none": lambda: around(LateMean(1)),
    "none for two windows": lambda: around(LateMean(6)),
    "lazy": lambda: around(nn.LazyBatchNorm1d(affine=False)),
    "quantized": quantized,
}


@pytest.mark.filterwarnings("ignore:.*(quantization is deprecated|reduce_range|Lazy modules)")
@pytest.mark.parametrize("kind", MODELS)
def test_a_dropped_batch_leaves_no_trace(kind):
    with torch.random.fork_rng():
        expected = MODELS[kind]()
    model = MODELS[kind]()
    gate = Gate(model, torch.optim.SGD(model.parameters(), lr=0.1), on_nonfinite="drop")
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for window in range(4):
        first, bad, last = (torch.randn(rows + window, 4) for rows in (3, 9, 5))
        pairs = [(first, 0.0), (bad, math.nan), (last, 0.0)]
        gate.update(pairs, lambda pair: (model(pair[0]) - pair[1]).square().mean())
        for batch in (first, last):
            (expected(batch).square().mean() / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert gate.drops == 4


class Augmented(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return index / 16 + torch.randn(4)


@pytest.mark.parametrize("where", ["loss_of", "weight"])
@pytest.mark.parametrize("at", [0, 2])
def test_after_an_error_the_loader_draws_the_same_numbers_again(where, at):
    def run(failing):
        torch.manual_seed(0)
        model = around(nn.Dropout())
        gate = Gate(model, torch.optim.SGD(model.parameters(), lr=0.1), accumulate=2)
        loader = DataLoader(Augmented(), 2, shuffle=True)
        calls = {"loss_of": lambda batch: model(batch).square().mean(), "weight": len}

        def broken(batch):
            return 1 / 0 if gate.updates == at else calls[where](batch)

        if failing:
            with pytest.raises(ZeroDivisionError):
                list(gate.train(loader, **{**calls, where: broken}))
        list(gate.train(loader, **calls, resume="skip"))
        return model.state_dict()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_autocast_around_the_whole_loop_sees_each_update():
    data = [torch.randn(4, 4) for _ in range(4)]

    def run(cache):
        torch.manual_seed(0)
        model = around(nn.Tanh())
        gate = Gate(model, torch.optim.SGD(model.parameters(), lr=0.1))
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=cache):
            list(gate.train(data, lambda batch: model(batch).float().square().mean()))
        return model.state_dict()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)
