"""Taking the containers of Hydra and OmegaConf where a list, a dict or a rule is expected."""

from __future__ import annotations

from collections.abc import Mapping, MutableSequence
from importlib import import_module
from typing import Any


def plain(value: Any) -> Any:
    """An OmegaConf container as lists, dicts and objects. Any other value is returned as it is.

    OmegaConf takes apart each dataclass that is put into a container, as Hydra's ``instantiate``
    does with a list of rules. This puts them together again.
    """
    # In this order, since torch.compile cannot look up the module of a built-in type.
    foreign = isinstance(value, (MutableSequence, Mapping)) and not isinstance(value, (list, dict))
    if foreign and type(value).__module__.startswith("omegaconf."):
        return import_module("omegaconf").OmegaConf.to_object(value)
    return value


def hint_for(value: Any) -> str:
    """For an error about ``value``: the remedy, if it describes an object that was never built."""
    if isinstance(value, dict) and "_target_" in value:
        return " Build it first, with hydra.utils.instantiate()."
    if isinstance(value, dict) and "class_path" in value:
        return " Only LightningCLI builds a class_path. Elsewhere, write the call as text."
    if isinstance(value, type):
        return f" The class needs its parentheses: {value.__name__}()."
    return ""
