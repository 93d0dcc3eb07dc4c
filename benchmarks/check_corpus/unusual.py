"""Right loops that look like faulty ones: they clear, keep or rewrite gradients on purpose."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_

from check_corpus.kit import (
    UNEVEN,
    batches,
    loop,
    loss_of,
    mlp,
    start,
    windows,
)


class SAM(torch.optim.Optimizer):
    def __init__(self, parameters: Any) -> None:
        super().__init__(parameters, {"lr": 0.1})
        self.base = torch.optim.SGD(self.param_groups)

    def step(self, closure: Callable[[], object]) -> None:
        weights = self.param_groups[0]["params"]
        moves = [0.05 * p.grad for p in weights]
        torch._foreach_add_([p.data for p in weights], moves)
        self.zero_grad()
        closure()
        torch._foreach_sub_([p.data for p in weights], moves)
        self.base.step()


@loop()
def sam_with_a_closure() -> Any:
    """SAM as an optimizer around another"""
    model = mlp()
    optimizer = SAM(model.parameters())
    for batch in batches():
        loss_of(model, batch).backward()
        optimizer.step(lambda batch=batch: loss_of(model, batch).backward())
        optimizer.zero_grad()
    return model


@loop()
def sam_by_hand() -> Any:
    """SAM written out, with both passes at one line"""
    model, optimizer = start()
    for batch in batches():
        for climbing in (True, False):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            if climbing:
                moves = [0.05 * p.grad for p in model.parameters()]
            for parameter, move in zip(model.parameters(), moves, strict=True):
                parameter.data.add_(move, alpha=1 if climbing else -1)
        optimizer.step()
    return model


@loop()
def adversarial_training() -> Any:
    """An attack backpropagates to its input, and clears the model"""
    model, optimizer = start()
    for x, y in batches():
        loss_of(model, (x.requires_grad_(), y)).backward()
        optimizer.zero_grad()
        loss_of(model, (x.detach() + 0.1 * x.grad.sign(), y)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop()
def fisher_estimate() -> Any:
    """A pass for the Fisher information before each update"""
    model, optimizer = start()
    fisher = [torch.zeros_like(p) for p in model.parameters()]
    for probe, batch in windows(batches(), 2):
        loss_of(model, probe).backward()
        for total, parameter in zip(fisher, model.parameters(), strict=True):
            if parameter.grad is not None:
                total += parameter.grad.data**2
        model.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        model.zero_grad()
    return model


@loop()
def clipped_per_sample() -> Any:
    """DP-SGD by hand: each sample is clipped, and added to a buffer"""
    model, optimizer = start()
    for window in windows(batches([1] * 12)):
        totals = [0.01 * torch.randn_like(p) for p in model.parameters()]
        for sample in window:
            loss_of(model, sample).backward()
            clip_grad_norm_(model.parameters(), 0.1)
            torch._foreach_add_(totals, [p.grad for p in model.parameters()])
            model.zero_grad(set_to_none=False)
        for parameter, total in zip(model.parameters(), totals, strict=True):
            parameter.grad.data.copy_(total / 4)
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()
    return model


@loop()
def gradients_assigned() -> Any:
    """`autograd.grad` overwrites `.grad`, so nothing is ever cleared"""
    model, optimizer = start()
    loss_of(model, batches([8])[0]).backward()
    optimizer.step()
    for batch in batches():
        grads = torch.autograd.grad(loss_of(model, batch), list(model.parameters()))
        for parameter, grad in zip(model.parameters(), grads, strict=True):
            parameter.grad = grad
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model


@loop()
def decayed_gradients() -> Any:
    """Momentum that is kept in `.grad`"""
    model, optimizer = start(torch.optim.SGD)
    for batch in batches():
        loss_of(model, batch).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.data.mul_(0.9)
    return model


@loop()
def running_mean() -> Any:
    """Uneven batches, weighed by rescaling the sum before each"""
    model, optimizer = start()
    for window in windows(batches(UNEVEN)):
        last = None
        for batch in window:
            for parameter in model.parameters() if last else ():
                parameter.grad *= last / len(batch[1])
            loss_of(model, batch).backward()
            last = len(batch[1])
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop()
def master_weights() -> Any:
    """A bfloat16 model, and an optimizer over float32 copies"""
    model = nn.Sequential(nn.LayerNorm(6), mlp()).bfloat16()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.AdamW(masters, 1e-5)
    for x, y in batches():
        loss_of(model, (x.bfloat16(), y)).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        clip_grad_norm_(masters, 1.0)
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)
        model.zero_grad()
    return model


@loop()
def optimizer_in_backward() -> Any:
    """An optimizer for each parameter steps inside the backward pass"""
    model = mlp()
    optimizers = {p: torch.optim.Adam([p]) for p in model.parameters()}

    def step(parameter: Tensor) -> None:
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for batch in batches():
        loss_of(model, batch).backward()
    return model


class Guarded(torch.optim.SGD):
    def step(self, closure: None = None) -> None:
        if all(p.grad.isfinite().all() for p in self.param_groups[0]["params"]):
            super().step()


@loop()
def optimizer_that_skips() -> Any:
    """A subclass of SGD that refuses NaN"""
    start(torch.optim.SGD)  # so that PyTorch hooks the step of the base class too
    model, optimizer = start(Guarded)
    for batch, fault in zip(batches(), [1, 1, math.nan] * 4, strict=True):
        (loss_of(model, batch) * fault).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


class Accumulating(torch.optim.Optimizer):
    def __init__(self, parameters: Any) -> None:
        super().__init__(parameters, {"lr": 0.1})
        self.inner, self.calls = torch.optim.SGD(self.param_groups), 0

    def step(self, closure: None = None) -> None:
        self.calls += 1
        if self.calls % 3 == 0:
            self.inner.step()
            self.inner.zero_grad()


@loop()
def optimizer_that_accumulates() -> Any:
    """A wrapper that passes on every third step"""
    model = mlp()
    optimizer = Accumulating(model.parameters())
    for batch in batches():
        (loss_of(model, batch) / 3).backward()
        optimizer.step()
    return model


@loop()
def reptile() -> Any:
    """Meta-learning, with a new copy and a new optimizer for each task"""
    model, outer = start(torch.optim.SGD)
    for task in windows(batches(), 3):
        learner = copy.deepcopy(model)
        inner = torch.optim.SGD(learner.parameters(), 0.1)
        for batch in task:
            inner.zero_grad()
            loss_of(learner, batch).backward()
            inner.step()
        for ours, theirs in zip(model.parameters(), learner.parameters(), strict=True):
            ours.grad = (ours - theirs).detach()
        outer.step()
    return model


@loop()
def warm_up_and_saliency() -> Any:
    """Passes that only warm up, and others for saliency maps between epochs"""
    model, optimizer = start()
    for batch in batches([8] * 3):
        loss_of(model, batch).backward()
    for epoch in windows(batches()):
        for batch in epoch:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
        for x, _ in epoch:
            model.zero_grad()
            hidden = model[0](x)
            hidden.retain_grad()
            model[1:](hidden).max().backward()
    return model


@loop()
def images_of_many_sizes() -> Any:
    """One image to a micro-batch, each of another size"""
    model = nn.Conv2d(1, 1, 3, padding=1)
    optimizer = torch.optim.Adam(model.parameters())
    for window in windows(UNEVEN):
        for side in window:
            image = torch.randn(1, 1, side, side)
            (F.mse_loss(model(image), image) / 4).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop()
def mixup_and_class_weights() -> Any:
    """Soft labels and class weights, on batches of one size"""
    model, optimizer = start()
    for window in windows(batches([4] * 24), 2):
        for x, y in window:
            soft = torch.lerp(F.one_hot(y, 4).float(), F.one_hot(y.flip(0), 4).float(), 0.3)
            (F.cross_entropy(model(x), soft) / 2).backward()
            (loss_of(model, (x, y), weight=torch.tensor([1.0, 2, 5, 9])) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop()
def masked_and_partly_cleared() -> Any:
    """A pruning mask, and a last layer whose gradient is cancelled in the first steps"""
    model, optimizer = start()
    mask = torch.rand(16, 6) > 0.9
    for index, batch in enumerate(batches()):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        model[0].weight.grad *= mask
        if index < 8:
            model[2].weight.grad = None
        optimizer.step()
    return model


@loop()
def optimizing_the_input() -> Any:
    """An input is optimized through a fixed network, with the clip in two calls"""
    model, x = mlp().eval(), torch.randn(8, 6, requires_grad=True)
    optimizer = torch.optim.Adam([x])
    for _ in range(6):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        nn.utils.clip_grads_with_norm_(x, 0.1, nn.utils.get_total_norm(x.grad))
        optimizer.step()
    return x


@loop()
def clip_turned_on_late() -> Any:
    """Each tensor is clipped from the fifth step on, by when a head is out of use"""
    (model, optimizer), head = start(), nn.Linear(4, 4)
    optimizer.add_param_group({"params": head.parameters()})
    for index, batch in enumerate(batches()):
        optimizer.zero_grad()
        loss_of(nn.Sequential(model, head) if index < 4 else model, batch).backward()
        for parameter in [*model.parameters(), *head.parameters()] if index >= 4 else ():
            clip_grad_norm_(parameter, 1.0)
        optimizer.step()
    return model


@loop()
def episodes_of_any_length() -> Any:
    """Half the squared error is summed over episodes of 1 to 5 steps"""
    model, optimizer = start()
    for length in (1, 2, 3, 2, 5, 1):
        for x, _ in batches([8] * length):
            (0.5 * model(x).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop()
def several_losses_at_one_line() -> Any:
    """One line backpropagates a cross-entropy, an L2 loss and a penalty in turn"""
    model, optimizer = start()
    for x, y in batches():
        penalty = model(x).abs().mean()
        for loss in (loss_of(model, (x, y)), F.mse_loss(model(x), x[:, :4]), penalty):
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop()
def segmentation_at_several_scales() -> Any:
    """Each pixel is classified, in micro-batches of two images at three scales"""
    model = nn.Conv2d(3, 4, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        for side in (4, 8, 12):
            batch = torch.randn(2, 3, side, side), torch.randint(4, (2, side, side))
            (loss_of(model, batch) / 3).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop()
def one_row_of_an_embedding() -> Any:
    """Textual inversion: the gradient of a large embedding is wiped in all rows but one"""
    model = nn.Sequential(nn.Embedding(20_000, 6), mlp().requires_grad_(False))
    optimizer = torch.optim.Adam(model[0].parameters())
    for window in windows(batches(), 2):
        for _, y in window:
            (loss_of(model, (torch.arange(8), y)) / 2).backward()
            model[0].weight.grad.data[torch.arange(20_000) != 7] = 0
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return model
