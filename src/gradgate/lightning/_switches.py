"""What hooks have frozen, thawed or put in another mode, none of which is in a ``state_dict``."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch


class Switches:
    """Changes count from its first use, which must follow the hooks that every fit runs."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._loaded: Mapping[str, bool] = {}
        self._at_last_batch: Mapping[str, bool] = {}

    def changed(self, before_batch: bool) -> Mapping[str, bool]:
        """A module that the last batch had in training mode is only out of it to be evaluated."""
        found, last = {}, self._at_last_batch
        for path, (owner, name, first) in self._switches.items():
            value = getattr(owner, name)
            if name == "training" and not before_batch:
                value = value or last.get(path, first)
            if value != first or path in self._loaded:
                found[path] = bool(value)
        self._at_last_batch = found if before_batch else last
        return found

    def give(self, saved: Mapping[str, bool]) -> None:
        self._loaded = self._at_last_batch = saved
        for path in saved.keys() & self._switches.keys():
            owner, name, _ = self._switches[path]
            setattr(owner, name, saved[path])

    @cached_property
    def _switches(self) -> dict[str, tuple[Any, str, bool]]:
        """By its path, each one's owner, name and first value."""
        found: list[tuple[str, Any, str]] = [
            (path, each, "requires_grad") for path, each in self._module.named_parameters()
        ]
        for name in ("training", "track_running_stats"):
            modules = self._module.named_modules()
            found += [(path, each, name) for path, each in modules if name in vars(each)]
        return {f"{path}.{name}": (each, name, getattr(each, name)) for path, each, name in found}
