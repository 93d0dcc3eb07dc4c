"""Random lengths, alignments and strides, flush with their allocations, for a sanitizer."""

import numpy as np
import pytest
import torch
from support import reference
from support.reference import close

from gradgate import AGC, GlobalNorm, Value
from gradgate.numpy import Clipper
from gradgate.torch import optim

pytestmark = pytest.mark.usefixtures("path")


def scattered(random, dtype):
    shape = tuple(random.integers(0, random.choice([4, 20, 70]), random.integers(0, 4)))
    offset, size = random.integers(16), int(np.prod(shape)) * np.dtype(dtype).itemsize
    array = np.empty(offset + size, np.uint8)[offset:].view(dtype).reshape(shape)
    array[...] = random.standard_normal(shape)
    steps = tuple(slice(None, None, random.choice([1, 1, 1, 1, 2, -1])) for _ in shape)
    return array[(*steps, ...)].transpose(random.permutation(len(shape)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "complex128"])
def test_rules(dtype):
    random = np.random.default_rng(0)
    for _ in range(150):
        arrays = [scattered(random, dtype) for _ in range(random.integers(1, 5))]
        norm = reference.norm([array.astype(complex) for array in arrays])
        rules = [AGC(0.9), Value(1), GlobalNorm(0.5, random.choice([1, 2, 3, np.inf]))]
        report = Clipper(rules)(arrays, params=[array.copy() for array in arrays])
        assert report.norm == close(norm)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW, optim.Lamb])
def test_optimizers(kind, dtype):
    random = np.random.default_rng(0)
    parameters = []
    for length in [*random.integers(1, 300, 60), 65_537, 200_003]:
        parameters.append(torch.nn.Parameter(torch.ones(length + 3, dtype=dtype)[3:]))
        parameters[-1].grad = torch.ones(length + 1, dtype=dtype)[1:]
    optimizer = kind(parameters, lr=0.25, clip=1e6, kahan=True, rounding="nearest")
    optimizer.step()
    assert all((p - 0.75).abs().max() < 0.01 for p in parameters)
