"""Which host has wrapped what a ``Gate`` is given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradgate.torch._hosts import accelerate, fabric, lightning
from gradgate.torch._hosts.base import Host


def host_for(model: Any, optimizers: Sequence[Any], schedulers: Sequence[Any]) -> Host:
    return (
        accelerate.host_for(optimizers, schedulers)
        or lightning.host_for(optimizers)
        or fabric.host_for(model, optimizers)
        or Host()
    )
