"""Optimizers as test cases, and their steps worked out with none of the library's code."""

from typing import NamedTuple

import pytest
import torch

from gradgate.torch import optim

"""For tests of the kernels, which run Adam on float16 weights on purpose."""


class Case(NamedTuple):
    kind: str
    options: dict

    def ours(self, parameters, **more):
        return getattr(optim, self.kind)(parameters, **{**self.options, **more})

    def theirs(self, parameters, **more):
        """PyTorch's optimizer, or for LAMB, which it lacks, the paper's steps."""
        kind = PlainLamb if self.kind == "Lamb" else getattr(torch.optim, self.kind)
        return kind(parameters, **{**self.options, **more})


CASES = {
    "sgd": Case("SGD", {"lr": 0.5}),
    "sgd-dampened": Case("SGD", {"lr": 0.5, "momentum": 0.9, "dampening": 0.3, "maximize": True}),
    "nesterov": Case("SGD", {"lr": 0.5, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    "adam": Case("Adam", {"lr": 0.1, "weight_decay": 0.1, "eps": 1e-2}),
    "amsgrad": Case("Adam", {"lr": 0.1, "betas": (0.0, 0.5), "amsgrad": True, "maximize": True}),
    "adamw": Case("AdamW", {"lr": 0.1, "weight_decay": 0.1, "eps": 1e-2}),
    "lamb": Case("Lamb", {"lr": 0.1, "weight_decay": 0.1, "eps": 1e-2}),
}


def cases(*names):
    names = names or list(CASES)
    return pytest.mark.parametrize("case", [CASES[name] for name in names], ids=names)


each_kind = cases("sgd-dampened", "adamw", "lamb")


class PlainLamb(torch.optim.Optimizer):
    def __init__(
        self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01, always_adapt=False
    ):
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**options, "always_adapt": always_adapt})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (b1, b2), decay = group["betas"], group["weight_decay"]
            for p in (p for p in group["params"] if p.grad is not None):
                w, g = (torch.view_as_real(t) if t.is_complex() else t for t in (p, p.grad))
                state = self.state[p]
                t = state["step"] = state.get("step", 0) + 1
                m = state["exp_avg"] = b1 * state.get("exp_avg", 0) + (1 - b1) * g
                v = state["exp_avg_sq"] = b2 * state.get("exp_avg_sq", 0) + (1 - b2) * g * g
                u = m / (1 - b1**t) / ((v / (1 - b2**t)).sqrt() + group["eps"]) + decay * w
                adapts = (decay or group["always_adapt"]) and w.any() and u.any()
                w -= group["lr"] * (w.norm() / u.norm() if adapts else 1) * u


SHAPES = [(5, 7), (), (0, 3), (2, 3, 4), (1,), (67,)]


def randoms(seed, shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]


def parameters(shapes=SHAPES, dtype=torch.float32):
    return [torch.nn.Parameter(values) for values in randoms(1000, shapes, dtype)]


def wide(tensor):
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64), copy=True)


def doubles(own):
    return [torch.nn.Parameter(wide(p)) for p in own]


def give(seed, own, *others, size=1.0):
    """New gradients for `own`, and the same values for the parameters of `others`."""
    for index, (p, *twins) in enumerate(zip(own, *others, strict=True)):
        (values,) = randoms(100 * seed + index, [p.shape], p.dtype)
        p.grad = values * size
        for twin in twins:
            twin.grad = p.grad.to(twin.dtype, copy=True)


def clip_plainly(own, limit):
    grads = [p.grad for p in own if p.grad is not None]
    norm = sum(float(grad.abs().square().sum()) for grad in grads) ** 0.5
    for grad in grads:
        grad *= limit / max(norm, limit)
    return norm


def snapshot(optimizer):
    """Copies of the weights and of all tensors of the state dict."""
    own = [p for group in optimizer.param_groups for p in group["params"]]
    states = sorted(optimizer.state_dict()["state"].items())
    own += [state[key] for _, state in states for key in sorted(state)]
    return [tensor.detach().clone() for tensor in own]


def assert_equal(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0, equal_nan=True)


def assert_near(actual, expected):
    """For weights of about 1, after a few steps: a few dozen roundings."""
    for got, wanted in zip(actual, expected, strict=True):
        bound = 32 * torch.finfo(got.dtype).eps
        torch.testing.assert_close(wide(got), wide(wanted), rtol=bound, atol=bound)
