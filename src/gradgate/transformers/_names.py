"""Names for the tensors that a Trainer trains outside its model, such as a loss module's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from inspect import ismethod
from typing import Any

import torch


def named_elsewhere(trainer: Any, optimizer: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """By the names that the optimizer was given, and then by the Trainer's attributes."""
    for group in optimizer.param_groups:
        yield from zip(group.get("param_names", ()), group["params"], strict=False)
    for name, value in vars(trainer).items():
        if isinstance(value, Mapping):
            held = [(f"{name}.{key}", item) for key, item in value.items()]
        elif isinstance(value, list | tuple):
            # A long list is a data set.
            held = [(f"{name}.{index}", item) for index, item in enumerate(value[:64])]
        else:
            held = [(name, value.__self__ if ismethod(value) else value)]
        for path, item in held:
            if isinstance(item, torch.nn.Module):
                yield from item.named_parameters(path)
            elif isinstance(item, torch.Tensor):
                yield path, item
