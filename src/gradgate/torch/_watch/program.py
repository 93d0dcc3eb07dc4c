"""What only a search of the program's objects can tell: its models, and their names for tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from gradgate.torch._gradients.wrappers import living
from gradgate.torch._kernels.memory import PLAIN


class Owner(NamedTuple):
    name: str
    """The parameter's, in the largest model that has it."""
    training: bool
    """Whether the module that holds it is in training mode."""
    model: torch.nn.Module


def owners(parameters: Iterable[torch.Tensor]) -> dict[int, Owner]:
    """By ``id``, for those that belong to a module."""
    wanted, found = set(map(id, parameters)), {}
    modules = [module for module in living(torch.nn.Module) if "_modules" in vars(module)]
    inner = {id(child) for module in modules for child in module.children()}
    models = [module for module in modules if id(module) not in inner]
    for model in sorted(models, key=lambda model: len(list(model.modules())), reverse=True):
        for prefix, module in model.named_modules():
            for name, parameter in module.named_parameters(prefix, recurse=False):
                if id(parameter) in wanted and id(parameter) not in found:
                    found[id(parameter)] = Owner(name, module.training, model)
    return found


def names_of(parameters: Iterable[torch.Tensor]) -> list[str]:
    listed = list(parameters)
    known = owners(listed)
    return [known[id(p)].name if id(p) in known else nameless(p) for p in listed]


def has_values(leaf: torch.Tensor) -> bool:
    """FSDP frees the memory of its leaves between their uses."""
    is_plain = type(leaf) in PLAIN and leaf.layout == torch.strided and not leaf.is_meta
    return is_plain and leaf.untyped_storage().nbytes() >= leaf.nbytes


def nameless(parameter: torch.Tensor) -> str:
    """What to call one that belongs to no module."""
    return f"<tensor of shape {list(parameter.shape)}>"
