"""Faults to plant in three models, each with the answer that a diagnosis should give.

A fault in a module acts on one marked row, as a real one acts on one odd sample.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

ROWS, BAD_ROW = 8, 3
Batch = dict[str, torch.Tensor]


class Setting:
    """A model and a batch. Faults spring on the rows whose ``odd`` is true."""

    def __init__(self, model: nn.Module, batch: Batch, loss: Callable[..., torch.Tensor]) -> None:
        self.model, self._loss = model.train(), loss
        self.batch = {**batch, "odd": torch.zeros(ROWS, dtype=torch.bool)}
        self.autocast: torch.dtype | None = None
        self.penalty: Callable[[torch.Tensor], torch.Tensor] | None = None
        self._odd = self.batch["odd"]

    def loss_of(self, batch: Batch) -> torch.Tensor:
        self._odd = batch["odd"]
        with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
            loss, outputs = self._loss(self.model, batch)
        return loss if self.penalty is None else loss + self.penalty(outputs).mean()

    def usual(self, like: torch.Tensor) -> torch.Tensor:
        """1 for each row but the odd ones, for which it is 0."""
        return (~self._odd).to(like.dtype).view(-1, *[1] * (like.ndim - 1))


def language_model(model: nn.Module, length: int) -> Setting:
    tokens = torch.randint(100, (ROWS, length), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(length) < length - torch.arange(ROWS)[:, None]  # padding, so masks matter

    def loss(model: nn.Module, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        result = model(**{key: value for key, value in batch.items() if key != "odd"})
        return result.loss, result.logits[..., :8]

    labels = tokens.masked_fill(~mask, -100)
    return Setting(
        model, {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}, loss
    )


def gpt2(pretrained: bool) -> Setting:
    """distilgpt2, or a tiny model with the same modules."""
    if pretrained:
        model = AutoModelForCausalLM.from_pretrained(
            "distilbert/distilgpt2", dtype=torch.float32, attn_implementation="eager"
        )
    else:
        sizes = {"n_embd": 8, "n_head": 2, "n_layer": 6, "bos_token_id": 0, "eos_token_id": 0}
        model = AutoModelForCausalLM.from_config(GPT2Config(vocab_size=100, **sizes))
    return language_model(model, 32)


def llama(pretrained: bool) -> Setting:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=100, num_hidden_layers=3, **sizes)
    return language_model(AutoModelForCausalLM.from_config(config, attn_implementation="eager"), 16)


def convnet(pretrained: bool) -> Setting:
    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

    def loss(model: nn.Module, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        logits = model(batch["images"])
        return nn.functional.cross_entropy(logits, batch["labels"]), logits

    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    model = nn.Sequential()
    for name, module in {"stem": block(3, 8), "body": block(8, 16), "head": head}.items():
        model.add_module(name, module)
    return Setting(
        model, {"images": torch.randn(ROWS, 3, 16, 16), "labels": torch.arange(ROWS)}, loss
    )


# What is planted. Each takes a module's output, and 1 for its usual rows and 0 for the odd one.


def root_of_zero(x: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
    return x + 0.01 * ((x.square() + 1) * usual).sqrt()


def log_of_zero(x: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
    return x + 0.01 * ((x.square() + 1) * usual).log()


def zero_by_zero(x: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
    return x * usual / usual


def huge_exponent(x: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
    return x * (100 * (1 - usual)).exp()


def guarded_log(x: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
    positive = (x.square() + 1) * usual
    return x + 0.01 * torch.where(positive > 0, positive.log(), 0)


def arccosine_of_one(x: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
    return x + 0.01 * (1 - usual * (0.5 + 0.4 * x.tanh())).acos()


def large_in_float16(x: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
    return ((x.float().abs() + 1) * (1 - usual.float()) * 1e5 + x).half()


class Fault(NamedTuple):
    """``plant`` is a function as above, or the name of another kind."""

    build: Callable[[bool], Setting]
    what: str
    plant: Any
    cause: str
    module: str | None
    operator: str | None = None
    rows: tuple[int, ...] | None = (BAD_ROW,)


_H, _L = "transformer.h", "model.layers"
FAULTS = [
    Fault(gpt2, "root of 0", root_of_zero, "backward", f"{_H}.4.mlp", "sqrt"),
    Fault(gpt2, "log of 0", log_of_zero, "forward", f"{_H}.1.ln_2", "log"),
    Fault(gpt2, "0 / 0", zero_by_zero, "forward", f"{_H}.2.attn.c_proj", "div"),
    Fault(gpt2, "exp of 100", huge_exponent, "forward", f"{_H}.5.mlp.act", "exp"),
    Fault(gpt2, "log of 0 under `where`", guarded_log, "backward", f"{_H}.0.mlp.c_fc", "log"),
    Fault(gpt2, "NaN in a weight", "weight", "weights", f"{_H}.3.attn.c_attn", rows=None),
    Fault(gpt2, "root of 0 in the loss", "penalty", "backward", None, "sqrt"),
    Fault(gpt2, "NaN that does not repeat", "once", "transient", None, rows=None),
    Fault(
        llama, "arccosine of 1", arccosine_of_one, "backward", f"{_L}.1.self_attn.q_proj", "acos"
    ),
    Fault(llama, "exp of 100", huge_exponent, "forward", f"{_L}.0.input_layernorm", "exp"),
    Fault(llama, "root of 0, checkpointed", root_of_zero, "backward", f"{_L}.2.mlp", "sqrt"),
    Fault(llama, "overflow in float16", large_in_float16, "forward", f"{_L}.1.mlp.up_proj", "to"),
    Fault(llama, "NaN in a buffer", "buffer", "weights", "model.rotary_emb", rows=None),
    Fault(llama, "NaN in a weight", "weight", "weights", "model.norm", rows=None),
    Fault(llama, "no label left", "no labels", "empty", "", "nll_loss", rows=None),
    Fault(convnet, "NaN in a pixel", math.nan, "input", None),
    Fault(convnet, "inf in a pixel", math.inf, "input", None),
    Fault(convnet, "pixels beyond float16", "bright", "forward", "stem.0", "to"),
    Fault(convnet, "0 / 0 before batch norm", zero_by_zero, "forward", "body.0", "div"),
    Fault(convnet, "root of 0 before batch norm", root_of_zero, "backward", "stem", "sqrt"),
    Fault(convnet, "log of 0 under `where`", guarded_log, "backward", "head.2", "log"),
    Fault(convnet, "NaN in a weight", "weight", "weights", "body.1", rows=None),
    Fault(convnet, "root of 0 in the loss", "penalty", "backward", None, "sqrt"),
]


def planted(fault: Fault, pretrained: bool) -> Setting:
    """The model with its fault. With ``odd`` set to false, a fault in a module stays quiet."""
    torch.manual_seed(0)
    setting = fault.build(pretrained)
    model, batch, plant = setting.model, setting.batch, fault.plant
    batch["odd"][BAD_ROW] = True
    setting.autocast = torch.float16 if "float16" in fault.what else None
    if "checkpointed" in fault.what:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    if callable(plant):
        _after(model.get_submodule(fault.module), lambda x: plant(x, setting.usual(x)))
    elif plant in ("weight", "buffer"):
        module = model.get_submodule(fault.module)
        next(module.parameters() if plant == "weight" else module.buffers()).data.view(-1)[0] = (
            math.nan
        )
    elif plant == "penalty":
        setting.penalty = lambda x: ((x.square() + 1) * setting.usual(x)).sqrt()
    elif plant == "once":
        flips = [math.nan]
        _after(model.get_submodule(f"{_H}.2.mlp"), lambda x: x * (flips.pop() if flips else 1))
    elif plant == "no labels":
        batch["labels"][:] = -100
    else:
        batch["images"][BAD_ROW, 0, 5, 5] = 1e6 if plant == "bright" else plant
    return setting


def _after(module: nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    forward = module.forward
    module.forward = lambda *args, **kwargs: change(forward(*args, **kwargs))
