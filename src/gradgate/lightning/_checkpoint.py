"""A gate's state in a checkpoint, which one rank writes and all read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradgate._core import checks
from gradgate.lightning._loop import Loop

_FORMAT, _VERSION = "gradgate.lightning.GateCallback", 1

MOST_BYTES = 2**31
"""Above this size in all, DDP's ranks save the mean of their open sums instead of each its own."""


def of_this_rank(loop: Loop) -> dict[str, Any]:
    """``windows`` holds this rank's open window alone, until it is ``gathered``."""
    gate = loop.gate.state_dict()
    if (window := gate["window"]) is not None:
        for packed in window["gradients"].values():
            packed["values"] = packed["values"].cpu()
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "gate": {**gate, "window": None},
        "windows": [] if window is None else [window],
        "updated_at": loop.updated_at,
    }


def of_all_ranks(loop: Loop) -> dict[str, Any]:
    trainer = loop.trainer
    shared = (
        loop.gate.has_window
        and isinstance(trainer.model, DistributedDataParallel)
        and trainer.world_size * _trained_bytes(trainer.model) > MOST_BYTES
    )
    if shared:
        loop.gate.even_out()
    state = of_this_rank(loop)
    if shared and not trainer.is_global_zero:
        state["windows"][0]["gradients"] = None
    return gathered(state)


def gathered(state: dict[str, Any]) -> dict[str, Any]:
    """On rank 0, with every rank's window. Between windows nothing is sent."""
    windows = state["windows"]
    if len(windows) != 1 or not dist.is_initialized():
        return state
    rank, size = windows[0]["place"]
    if size == 1 or size != dist.get_world_size():
        return state
    every = [None] * size if rank == 0 else None
    dist.gather_object(windows[0], every, dst=0)
    return {**state, "windows": every or windows}


def check(state: Mapping[str, Any]) -> None:
    checks.stored(state, _FORMAT, _VERSION, "gate", "windows", "updated_at")


def restore(loop: Loop, state: Mapping[str, Any]) -> None:
    window = None
    if windows := state["windows"]:
        place = [loop.trainer.global_rank, loop.trainer.world_size]
        window = next((own for own in windows if own["place"] == place), None)
        if window is None:
            raise ValueError(
                f"This checkpoint holds an open window of {windows[0]['place'][1]} ranks, and this "
                f"run has {place[1]}. Resume on as many ranks, or from a checkpoint that was saved "
                "at the end of an epoch or by ModelCheckpoint(every_n_train_steps=)."
            )
        if window["gradients"] is None:
            window = {**window, "gradients": windows[0]["gradients"]}
    loop.gate.load_state_dict({**state["gate"], "window": window})
    loop.updated_at = state["updated_at"]


def _trained_bytes(model: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
