"""Right loops in the usual styles."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import gradgate.torch
from check_corpus.kit import (
    UNEVEN,
    batches,
    gan,
    half_loss,
    judged,
    loop,
    loss_of,
    mlp,
    padded,
    start,
    windows,
)


@loop()
def plain() -> Any:
    """Clip and step, with a smaller last batch"""
    model, optimizer = start()
    for batch in batches([8, 8, 8, 3] * 3):
        optimizer.zero_grad(set_to_none=False)
        loss_of(model, batch).backward()
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model


@loop()
def smaller_last_batch() -> Any:
    """Accumulation, where an epoch's last batch is smaller and its last window is short"""
    model, optimizer = start()
    for _ in range(2):
        for window in windows(batches([8] * 10 + [3])):
            for batch in window:
                (loss_of(model, batch) / len(window)).backward()
            optimizer.step()
            model.zero_grad()
    return model


@loop()
def summed_over_a_known_count() -> Any:
    """A summed loss over the window's count of tokens"""
    model, optimizer = start()
    for window in windows(padded((*UNEVEN, 7, 3))):
        tokens = sum((y >= 0).sum() for _, y in window)
        for batch in window:
            (loss_of(model, batch, reduction="sum") / tokens).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad = None
    return model


@loop()
def weighted_means() -> Any:
    """Means that are weighted by their rows, beside a regulariser that is not"""
    model, optimizer = start()
    for window in windows(batches(UNEVEN)):
        rows = sum(len(y) for _, y in window)
        for x, y in window:
            logits = model(x)
            (F.cross_entropy(logits, y) * len(y) / rows + logits.square().mean() / 4).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.data.zero_()
    return model


@loop()
def divided_afterwards() -> Any:
    """Summed losses, whose gradients are divided by the count before the step"""
    model, optimizer = start()
    for window in windows(padded((*UNEVEN, 7))):
        for batch in window:
            loss_of(model, batch, reduction="sum").backward()
        for parameter in model.parameters():
            parameter.grad /= sum((y >= 0).sum() for _, y in window)
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop()
def short_window_put_right() -> Any:
    """A short window is divided by 4, and then multiplied back through `.data`"""
    model, optimizer = start()
    for window in windows(batches([8] * 10)):
        for batch in window:
            (loss_of(model, batch) / 4).backward()
        for parameter in model.parameters():
            parameter.grad.data.mul_(4 / len(window))
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop()
def growing_window() -> Any:
    """A window that grows from 1 to 4"""
    model, optimizer = start()
    for length in (1, 1, 2, 2, 4, 4):
        for batch in batches([8] * length):
            (loss_of(model, batch) / length).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def _scaled(clip: Callable[[Any, Any, Any], object], **options: Any) -> nn.Module:
    model, optimizer = start(**options)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=3)
    for window in windows(batches([8] * 24), 2):
        for batch in window:
            scaler.scale(half_loss(model, batch) / 2).backward()
        clip(model, optimizer, scaler)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


@loop()
def scaler_skips() -> Any:
    """A scaler's routine skips, with `unscale_` before the clip"""

    def clip(model: nn.Module, optimizer: Any, scaler: Any) -> None:
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 0.1)

    return _scaled(clip)


@loop()
def fused_scaler_skips() -> Any:
    """The same skips inside a fused optimizer"""
    return _scaled(lambda *_: None, fused=True)


@loop()
def scaled_limit() -> Any:
    """Scaled gradients are clipped to a limit times the scale"""
    return _scaled(lambda m, _, scaler: clip_grad_norm_(m.parameters(), 0.001 * scaler.get_scale()))


@loop()
def norm_for_logging() -> Any:
    """A clip to infinity measures the norm, in the window and after the step"""
    model, optimizer = start()
    for window in windows(batches()):
        for batch in window:
            (loss_of(model, batch) / 4).backward()
            clip_grad_norm_(model.parameters(), math.inf)
        optimizer.step()
        clip_grad_norm_(model.parameters(), 1e9)
        optimizer.zero_grad()
    return model


@loop()
def bad_batches_skipped() -> Any:
    """NaN and spikes are cleared with no step"""
    model, optimizer = start()
    for batch, fault in zip(batches(), [1, math.nan, 1, 1e3] * 3, strict=True):
        (loss_of(model, batch) * fault).backward()
        if clip_grad_norm_(model.parameters(), 1.0) < 100:
            optimizer.step()
        optimizer.zero_grad()
    return model


@loop()
def loss_spike_skipped() -> Any:
    """A batch is dropped for its loss, after its backward pass"""
    model, optimizer = start()
    for index, batch in enumerate(batches()):
        loss = loss_of(model, batch) * (100 if index % 5 == 4 else 1)
        loss.backward()
        if loss > 50:
            optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop()
def window_given_up() -> Any:
    """A window is given up for a NaN loss, before its backward pass or after it"""
    model, optimizer = start()
    for index, batch in enumerate(batches([8] * 24)):
        loss = loss_of(model, batch) * (math.nan if index in (6, 14) else 0.25)
        if loss.isfinite() or index > 10:
            loss.backward()
        if not loss.isfinite():
            optimizer.zero_grad()
        elif index % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
    return model


@loop()
def generator_accumulates() -> Any:
    """A GAN whose generator sums four passes, which its critic clears one by one"""
    generator, critic, for_generator, for_critic = gan()
    for index, (real, _) in enumerate(batches([8] * 5), start=1):
        (judged(critic(generator(torch.randn(8, 3))), 1) / 4).backward()
        if index % 4 == 0:
            for_generator.step()
            for_generator.zero_grad()
        for_critic.zero_grad()
        judged(critic(real), 1).backward()
        for_critic.step()
    return generator


@loop()
def dcgan() -> Any:
    """A GAN with a pass each for real and fake batches of different sizes"""
    generator, critic, for_generator, for_critic = gan()
    for real, _ in batches(UNEVEN):
        critic.zero_grad()
        judged(critic(real), 1).backward()
        fake = generator(torch.randn(8, 3))
        judged(critic(fake.detach()), 0).backward()
        clip_grad_norm_(critic.parameters(), 0.1)
        for_critic.step()
        generator.zero_grad()
        judged(critic(fake), 1).backward()
        clip_grad_norm_(generator.parameters(), 0.1)
        for_generator.step()
    return generator


@loop()
def gradient_penalty() -> Any:
    """WGAN-GP, with three steps of the critic to one and no `detach`"""
    generator, critic, for_generator, for_critic = gan()
    for index, (real, _) in enumerate(batches(), start=1):
        for_critic.zero_grad()
        fake = generator(torch.randn(8, 3))
        between = torch.lerp(real, fake.detach(), torch.rand(8, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        (critic(fake).mean() - critic(real).mean()).backward()
        (slope.norm(dim=1) - 1).square().mean().backward()
        for_critic.step()
        if index % 3 == 0:
            for_generator.zero_grad()
            (-critic(generator(torch.randn(8, 3))).mean()).backward()
            for_generator.step()
    return generator


@loop()
def actor_and_critic() -> Any:
    """An actor, a critic, a target network and a learned temperature"""
    actor, critic, log_alpha = mlp(6, 2), mlp(8, 1), torch.zeros(1, requires_grad=True)
    target = copy.deepcopy(critic)
    parts = (critic.parameters(), actor.parameters(), [log_alpha])
    for_critic, for_actor, for_alpha = (torch.optim.Adam(part, 0.01) for part in parts)

    def descend(optimizer: Any, loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for index, (state, _) in enumerate(batches()):
        taken = torch.cat([state, torch.randn(8, 2)], 1)
        descend(for_critic, F.mse_loss(critic(taken), 1 + 0.9 * target(taken)))
        if index % 2:
            descend(for_actor, -critic(torch.cat([state, actor(state)], 1)).mean())
            descend(for_alpha, log_alpha.exp().sum())
        for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.05)
    return actor


@loop()
def shared_encoder() -> Any:
    """Two optimizers that both hold an encoder step on one pass"""
    encoder, heads = mlp(), [nn.Linear(4, 4), nn.Linear(4, 4)]
    optimizers = [torch.optim.Adam([*encoder.parameters(), *head.parameters()]) for head in heads]
    for x, y in batches():
        sum(F.cross_entropy(head(encoder(x)), y) for head in heads).backward()
        for optimizer in optimizers:
            optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()
    return encoder


@loop()
def tasks_in_turn() -> Any:
    """Two tasks of different sizes step their own heads, and then their encoder"""
    encoder, heads = mlp(), [nn.Linear(4, 4), nn.Linear(4, 4)]
    for_encoder, *for_heads = (torch.optim.Adam(part.parameters()) for part in (encoder, *heads))
    for _ in range(6):
        for head, optimizer, (x, y) in zip(heads, for_heads, batches([16, 4]), strict=True):
            F.cross_entropy(head(encoder(x)), y).backward()
            optimizer.step()
            optimizer.zero_grad()
        for_encoder.step()
        for_encoder.zero_grad()
    return encoder


@loop()
def two_paces() -> Any:
    """One optimizer steps on every batch, and another on every fourth"""
    model = mlp()
    slow, fast = (torch.optim.SGD(model[i].parameters(), 0.1) for i in (0, 2))
    for index, batch in enumerate(batches(), start=1):
        loss_of(model, batch).backward()
        clip_grad_norm_(model[2].parameters(), 0.1)
        fast.step()
        fast.zero_grad()
        if index % 4 == 0:
            slow.step()
            slow.zero_grad()
    return model


@loop()
def frozen_then_thawed() -> Any:
    """Frozen layers, thawed later into a new group, with an EMA copy and an unused head"""
    model, unused = mlp(), nn.Linear(2, 2)
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW([*model[2].parameters(), *unused.parameters()])
    average = torch.optim.swa_utils.AveragedModel(model)
    for index, batch in enumerate(batches()):
        if index == 5:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(model)
    return average


@loop()
def teacher_in_eval_mode() -> Any:
    """Distillation from a teacher that is in `eval()` mode, but not frozen"""
    (model, optimizer), teacher = start(), mlp().eval()
    for x, _ in batches():
        optimizer.zero_grad()
        F.mse_loss(model(x), teacher(x)).backward()
        optimizer.step()
    return model


@loop()
def lbfgs() -> Any:
    """L-BFGS with a line search"""
    model, optimizer = start(torch.optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")
    (batch,) = batches([16])

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure=closure)
    return model


@loop()
def checkpointed_sparse() -> Any:
    """Both kinds of checkpointing, and a sparse embedding"""
    table, first, second = nn.Embedding(50, 6, sparse=True), mlp(6, 6), mlp()
    model = nn.ModuleList([table, first, second])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def rest(hidden: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(second(hidden), y)

    for window in windows(batches(), 2):
        for _, y in window:
            hidden = checkpoint(first, table(y * 7), use_reentrant=True)
            (checkpoint(rest, hidden, y, use_reentrant=False) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop()
def bfloat16_with_room() -> Any:
    """bfloat16 weights at a rate that moves them, after a long warm-up"""
    model = mlp().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, 10 ** (n / 10 - 5)))
    for x, y in batches([8] * 100):
        loss_of(model, (x.bfloat16(), y)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


@loop()
def through_a_gate() -> Any:
    """A Gate with a scaler, a NaN batch, and our optimizer with `kahan=True`"""
    model = mlp().bfloat16()
    optimizer = gradgate.torch.optim.AdamW(model.parameters(), lr=1e-5, kahan=True)
    scaler, data = torch.amp.GradScaler("cpu"), batches(UNEVEN * 4)[:-1]
    data[5][0][0, 0] = math.nan
    with gradgate.torch.Gate(model, optimizer, clip=0.1, accumulate=4, scaler=scaler) as gate:
        for x, y in gate.epoch(data):
            gate.backward(loss_of(model, (x.bfloat16(), y)), weight=len(y))
            gate.step()
    return model
