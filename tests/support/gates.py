"""What the tests of a gate in one process have in common."""

import math
import random
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler
from tqdm import tqdm

from gradgate.torch import Gate
from support.toy import Rig, large_batch_step, network

DOUBLE = torch.float64
ROWS = torch.arange(20.0)


def sgd(model, rate=1):
    return torch.optim.SGD(model.parameters(), lr=rate)


def the_one_warning(work, match):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    assert len(caught) == 1, [str(warning.message) for warning in caught]
    assert match in str(caught[0].message)
    assert "/tests/" in caught[0].filename  # the line of the caller, and not one of gradgate
    return str(caught[0].message)


def warns(expected, match):
    return pytest.warns(UserWarning, match=match) if expected else nullcontext()


def in_float16(rig, gradient, weight=None):
    """As under autocast: float32 weights, and a backward pass in float16."""
    rig.gate.backward((rig.toy.w.half() * gradient).float().sum(), weight=weight)
    return rig.gate.step()


def seeded():
    return torch.Generator().manual_seed(3)


LOADERS = {
    "shuffle": lambda: DataLoader(ROWS, 2, shuffle=True),
    "generator": lambda: DataLoader(ROWS, 2, shuffle=True, generator=seeded()),
    "sampler": lambda: DataLoader(ROWS, 2, sampler=RandomSampler(ROWS, generator=seeded())),
    "batch sampler": lambda: DataLoader(
        ROWS, batch_sampler=BatchSampler(RandomSampler(ROWS, generator=seeded()), 2, False)
    ),
    "progress bar": lambda: tqdm(
        DataLoader(ROWS, 2, shuffle=True, generator=seeded()), disable=True
    ),
    "workers": lambda: DataLoader(ROWS, 2, shuffle=True, num_workers=1, persistent_workers=True),
}


def around(layer):
    return nn.Sequential(nn.Linear(4, 8), layer, nn.Linear(8, 1))


def midway():
    rig = Rig(accumulate=4)
    for index, gradient in enumerate(rig.gate.epoch([1.0, 2.0, 3.0, 4.0])):
        rig.feed(gradient)
        if index == 1:
            return rig.gate.state_dict()


def rows(batch):
    return len(batch[0])


def assert_same(model, expected, tolerance=1e-12):
    ours = {name: value.double() for name, value in model.state_dict().items()}
    theirs = {name: value.double() for name, value in expected.state_dict().items()}
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


class Faulty(torch.nn.Module):
    """A network with dropout and batch norm. A batch's last item says how it goes wrong."""

    def __init__(self, dtype=DOUBLE):
        super().__init__()
        self.net = network(dtype)
        self.net.insert(1, torch.nn.BatchNorm1d(8, dtype=dtype))
        self.net.insert(2, torch.nn.Dropout(0.3))
        self.register_buffer("passes", torch.tensor(0))

    def forward(self, batch):
        inputs, targets, fault = batch
        self.passes += 1
        noise = random.random() + np.random.rand()
        outputs = self.net(inputs * (math.nan if fault == "data" else 1)) * noise
        loss = (outputs - targets).float().square().mean().to(inputs.dtype)
        if fault == "forward":
            return loss + (-outputs.abs().sum()).log()
        if fault == "loss alone":
            return loss + math.inf
        return loss + (outputs.sum() * 0).sqrt() if fault == "backward" else loss


def seed_all(value=5):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def sgd_gate(model=None, rate=0.1, **options):
    model = model or network(DOUBLE)
    return model, Gate(model, torch.optim.SGD(model.parameters(), lr=rate), **options)


def after_windows(windows, limit=math.inf):
    model = network(DOUBLE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    doubled = [[tuple(part.double() for part in batch) for batch in window] for window in windows]
    results = [large_batch_step(model, optimizer, window, limit) for window in doubled]
    return model, results
