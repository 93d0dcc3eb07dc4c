"""CUDA's arithmetic for the operators of the fused back end, where the CPU's differs."""

from itertools import chain

import torch

_FUSED_SGD, _MULTIPLY = torch._fused_sgd_, torch._foreach_mul


def _fused_sgd(weights, grads, buffers, **options):
    """On 16 bits, the CPU's kernel in PyTorch 2.13 gives wrong values from 16 elements on."""
    if weights[0].itemsize > 2:
        return _FUSED_SGD(weights, grads, buffers, **options)
    wide = [[tensor.float() for tensor in column] for column in (weights, grads, buffers)]
    _FUSED_SGD(*wide, **options)
    for stored, result in zip([*weights, *grads, *buffers], chain(*wide), strict=True):
        stored.copy_(result)


def _multiply(tensors, factors):
    """CUDA's kernels keep a Python float in float32. The CPU's round it to 16 bits."""
    if torch.is_tensor(factors):
        return _MULTIPLY(tensors, factors)
    factors = factors if isinstance(factors, list) else [factors] * len(tensors)
    return [tensor * factor for tensor, factor in zip(tensors, factors, strict=True)]


def force(monkeypatch):
    monkeypatch.setattr("gradgate.torch.optim._fused.HAS_FUSED", {"cpu"})
    monkeypatch.setattr(torch, "_fused_sgd_", _fused_sgd)
    monkeypatch.setattr(torch, "_foreach_mul", _multiply)
