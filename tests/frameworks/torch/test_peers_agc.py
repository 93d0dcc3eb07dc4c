"""AGC against timm's and optax's."""

import importlib.util
import runpy
from pathlib import Path

import numpy as np
import optax
import pytest
import torch
from support.hosts import on_numpy, on_torch

from gradgate import AGC

SHAPES = [(), (7,), (6, 9), (6, 3, 5), (6, 3, 3, 70), (4, 3, 2, 3, 5), (2, 3, 2, 2, 3, 2)]
# Importing the package would need torchvision.
TIMM = runpy.run_path(
    str(Path(importlib.util.find_spec("timm").origin).parent / "utils" / "agc.py")
)


def arrays(shape):
    """A gradient and a weight, of whose units some are above the limit and some below ``eps``."""
    random = np.random.default_rng(len(shape))
    gradient, weight = random.standard_normal((2, *shape)) / 100
    if len(shape) > 1:
        weight[0] = weight[..., 0] = 0
    return np.array(gradient, np.float32), np.array(weight, np.float32)


@pytest.mark.parametrize("ratio", [0.01, 1.1])
@pytest.mark.parametrize("shape", [*SHAPES, (1, 9), (9, 1)], ids=str)
def test_timm(torch_path, shape, ratio):
    gradient, weight = arrays(shape)
    ours, theirs = on_torch.HOST.make([gradient, gradient], weights=[weight, weight])
    on_torch.HOST.clip(AGC(ratio), [ours])
    TIMM["adaptive_clip_grad"]([theirs], ratio)
    torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-6, atol=0)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_optax(path, shape):
    gradient, weight = arrays(shape)
    # Left to itself, optax reads three axes as (input, head, output), and refuses six.
    axis = tuple(range(len(shape) - 1)) if len(shape) in (3, 6) else None
    clip = optax.adaptive_grad_clip(0.9, axis=axis)
    # JAX computes in the background, from the NumPy array's own memory, which ours then changes.
    expected, _ = clip.update(gradient.copy(), clip.init(weight), weight)
    on_numpy.Clipper(AGC(0.9, unit_axis=-1))(gradient, params=weight)
    np.testing.assert_allclose(gradient, expected, rtol=1e-6)
