"""Healthy runs whose loss rises. Each takes a seed and a gate's options, and gives its gates."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from instabilities import PROBLEMS, Regression, adam, layers, pairs
from torch import Tensor, nn

from gradgate.torch import Gate

Run = list[tuple[nn.Module, Gate]]


def near_zero(seed: int, **options: Any) -> Run:
    """Adam learns 16 rows by heart, and then spikes and comes back by itself, again and again."""
    torch.manual_seed(seed)
    model, rows = Regression(nn.Tanh), pairs(16, torch.default_generator, False)
    gate = Gate(model, adam(model.parameters(), 0.01), **options)
    list(gate.train([rows] * 1200, model))
    return [(model, gate)]


def warm_restarts(seed: int, **options: Any) -> Run:
    torch.manual_seed(seed)
    model = Regression()
    optimizer = adam(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 200)
    gate = Gate(model, optimizer, scheduler=scheduler, **options)
    list(gate.train(PROBLEMS["autoencoder"].batches(seed, 800), model))
    return [(model, gate)]


def changing_data(seed: int, ramp: int, **options: Any) -> Run:
    """From update 300 on, within ``ramp`` updates, the targets become other and noisier ones."""

    def changed(step: int, rows: Tensor) -> Tensor:
        share, (inputs, targets) = min(max(step - 299, 0) / ramp, 1), rows.split([8, 12], 1)
        harder = (2 * targets.flip(1)).sin() + 0.7 * torch.randn_like(targets)
        return torch.cat([inputs, targets.lerp(harder, share)], 1)

    torch.manual_seed(seed)
    model = Regression()
    gate = Gate(model, adam(model.parameters(), 0.01), **options)
    list(gate.train(map(changed, range(700), PROBLEMS["autoencoder"].batches(seed, 700)), model))
    return [(model, gate)]


def gan(seed: int, **options: Any) -> Run:
    """On a ring of eight Gaussians."""
    torch.manual_seed(seed)
    maker, judge = layers(4, 48, 48, 2), layers(2, 48, 48, 1)
    gates = [
        Gate(m, torch.optim.Adam(m.parameters(), 1e-3, (0.5, 0.999), fused=True), **options)
        for m in (maker, judge)
    ]
    for _ in range(900):
        angles = torch.randint(8, (64, 1)) * math.pi / 4
        real = 2 * torch.cat([angles.cos(), angles.sin()], 1) + 0.05 * torch.randn(64, 2) + 2
        fake = maker(torch.randn(64, 4))
        gates[1].backward((F.softplus(-judge(real)) + F.softplus(judge(fake.detach()))).mean())
        gates[1].step()
        gates[0].backward(F.softplus(-judge(fake)).mean(), inputs=list(maker.parameters()))
        gates[0].step()
    return list(zip((maker, judge), gates, strict=True))


def ppo(seed: int, **options: Any) -> Run:
    """It learns to balance a pole. The returns grow, and with them the loss of the values."""
    torch.manual_seed(seed)
    model = nn.ModuleList([layers(2, 32, 32, 2, kind=nn.Tanh), layers(2, 32, 32, 1, kind=nn.Tanh)])
    gate = Gate(model, adam(model.parameters(), 1e-3), **options)
    state = 0.02 * torch.randn(16, 2)

    def policy(states: Tensor) -> torch.distributions.Categorical:
        return torch.distributions.Categorical(logits=model[0](states))

    def loss_of(batch: list[Tensor]) -> Tensor:
        states, actions, before, advantages, returns = batch
        ratio = (policy(states).log_prob(actions) - before).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        return (0.5 * (model[1](states)[:, 0] - returns).square() - gain).mean()

    for _ in range(40):
        steps = []
        with torch.no_grad():
            for _ in range(32):
                action = (choices := policy(state)).sample()
                speed = state[:, 1] + 0.3 * state[:, 0].sin() + 0.3 * (action - 0.5)
                after = torch.stack([state[:, 0] + 0.02 * speed, speed], 1)
                is_up = after[:, 0].abs() < 0.2
                steps.append((state, action, choices.log_prob(action), is_up))
                state = after.where(is_up[:, None], 0.02 * torch.randn(16, 2))
            value, returns = model[1](state)[:, 0], []
            for *_, is_up in reversed(steps):
                returns.insert(0, value := 1 + 0.98 * value * is_up)
            states, actions, before, _ = map(torch.cat, zip(*steps, strict=True))
            advantages = torch.cat(returns) - model[1](states)[:, 0]
            advantages = (advantages - advantages.mean()) / advantages.std()
        columns = states, actions, before, advantages, torch.cat(returns)
        for rows in torch.cat([torch.randperm(512) for _ in range(4)]).split(128):
            gate.update([[column[rows] for column in columns]], loss_of)
    return [(model, gate)]


HEALTHY: dict[str, Callable[..., Run]] = {
    "a loss near 0": near_zero,
    "warm restarts": warm_restarts,
    "a sudden change of data": lambda seed, **options: changing_data(seed, 1, **options),
    "a slow change of data": lambda seed, **options: changing_data(seed, 200, **options),
    "a GAN": gan,
    "PPO": ppo,
}
