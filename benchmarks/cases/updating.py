"""The gradient that each update uses, by each tool's documented way to accumulate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import accelerate
import jax.numpy as jnp
import lightning
import optax
import torch
from table import Answer, attempt, header, row

from gradgate.torch import Gate

Batches = Sequence[tuple[float, int]]
"""Each batch's mean gradient, and its number of tokens."""


class Model(lightning.LightningModule):
    def __init__(self, dtype: str) -> None:
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros((), dtype=getattr(torch, dtype)))
        self.used: list[float] = []
        self.sgd = torch.optim.SGD([self.w])
        self.sgd.register_step_post_hook(lambda *_: self.used.append(self.w.grad.item()))

    def training_step(self, batch: Any) -> torch.Tensor:
        return self.w * batch[0]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.sgd


def by_hand(batches: Batches, window: int, dtype: str) -> Answer:
    model = Model(dtype)
    for index, batch in enumerate(batches):
        (model.training_step(batch) / window).backward()
        if (index + 1) % window == 0:
            model.sgd.step()
            model.sgd.zero_grad()
    return model.used


def with_lightning(batches: Batches, window: int, dtype: str) -> Answer:
    model = Model(dtype)
    trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=window, barebones=True)
    trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
    return model.used


def with_accelerate(batches: Batches, window: int, dtype: str) -> Answer:
    accelerator, model = accelerate.Accelerator(gradient_accumulation_steps=window), Model(dtype)
    loader = torch.utils.data.DataLoader(batches)
    _, optimizer, loader = accelerator.prepare(model, model.sgd, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model.training_step(batch).sum())
            optimizer.step()
            optimizer.zero_grad()
    return model.used


def with_optax(batches: Batches, window: int, dtype: str) -> Answer:
    steps = optax.MultiSteps(optax.identity(), window, should_skip_update_fn=optax.skip_not_finite)
    state, used = steps.init(jnp.zeros((), dtype)), []
    for gradient, _ in batches:
        done = state.gradient_step
        update, state = steps.update(jnp.asarray(gradient, dtype), state)
        used += [float(update)] * int(state.gradient_step - done)
    return used


def with_gate(batches: Batches, window: int, dtype: str) -> Answer:
    model = Model(dtype)
    gate = Gate(model, model.sgd, accumulate=window, accumulate_dtype=torch.float32)
    for batch in gate.epoch(batches):
        gate.backward(model.training_step(batch), weight=batch[1])
        gate.step()
    return model.used


def main() -> None:
    tools = {
        "PyTorch, by hand": by_hand,
        "Lightning": with_lightning,
        "Accelerate": with_accelerate,
        "optax": with_optax,
        "gradgate": with_gate,
    }
    header("Batches", "Updates", list(tools))

    def case(
        name: str, right: Answer, batches: Batches, window: int, dtype: str = "float32"
    ) -> None:
        row(name, right, {k: attempt(tool, batches, window, dtype) for k, tool in tools.items()})

    case("gradients 1, 2, 3, 4; window 4", [2.5], [(g, 1) for g in (1.0, 2.0, 3.0, 4.0)], 4)
    case("five of gradient 1; window 4", [1, 1], [(1.0, 1)] * 5, 4)
    case("one token of gradient 4, three of 0", [1], [(4.0, 1), (0.0, 3)], 2)
    case("no tokens (NaN), then two of gradient 3", [3], [(math.nan, 0), (3.0, 2)], 2)
    case("gradients NaN, 1, 1; window 1", [1, 1], [(math.nan, 1), (1.0, 1), (1.0, 1)], 1)
    case("512 of gradient 1, bfloat16", [1], [(1.0, 1)] * 512, 512, "bfloat16")
