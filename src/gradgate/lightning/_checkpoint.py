"""A gate's state in a checkpoint, which one rank writes and all read."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradgate._core import checks, schema
from gradgate.lightning import _place
from gradgate.lightning._gate import TrainerGate
from gradgate.torch._distributed.watch import Watch
from gradgate.torch._gate import state as gate_state
from gradgate.torch._gradients.collectives import gather_on_first

_FORMAT, _VERSION = "gradgate.lightning.GateCallback", 2
# Where the ranks have saved one mean, only the first has gradients.
_WINDOW = {
    **gate_state.WINDOW_SCHEMA,
    "gradients": schema.OrNone(gate_state.WINDOW_SCHEMA["gradients"]),
}
_SCHEMA = {"gate": Mapping, "windows": [_WINDOW], "updated_at": schema.OrNone(schema.INTEGER)}

MAX_BYTES = 2**31
"""Above this size in all, DDP's ranks save the mean of their open sums instead of each its own."""


def of_this_rank(gate: TrainerGate, place: _place.Place) -> dict[str, Any]:
    """``windows`` and ``places`` hold this rank's alone, until they are gathered."""
    saved = gate.save()
    window = saved["window"]
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "gate": {**saved, "window": None},
        "windows": [] if window is None else [window],
        "updated_at": gate.host.updated_at,
        "places": [place.stored()],
    }


def of_all_ranks(gate: TrainerGate, place: _place.Place) -> dict[str, Any]:
    trainer = gate.trainer
    shared = (
        gate.has_window
        and isinstance(trainer.model, DistributedDataParallel)
        and trainer.world_size * _trained_bytes(trainer.model) > MAX_BYTES
    )
    with _together() if gate.has_window else nullcontext():
        if shared:
            gate.average_open_sums()
        state = of_this_rank(gate, place)
    if shared and not trainer.is_global_zero:
        state["windows"][0]["gradients"] = None
    return gathered(state)


def gathered(state: dict[str, Any]) -> dict[str, Any]:
    """On rank 0, with every rank's window. Between windows nothing is sent."""
    windows = state["windows"]
    if len(windows) != 1 or not dist.is_initialized():
        return state
    _, size = windows[0]["place"]
    if size == 1 or size != dist.get_world_size():
        return state
    with _together():
        every = gather_on_first(windows[0], dist.group.WORLD)
    return {**state, "windows": every or windows}


def with_all_places(state: dict[str, Any]) -> dict[str, Any]:
    """On rank 0. All ranks call it, as they do ``Trainer.save_checkpoint``."""
    places = state.get("places", ())
    if len(places) != 1 or not dist.is_initialized() or dist.get_world_size() == 1:
        return state
    with _together():
        return {**state, "places": gather_on_first(places[0], dist.group.WORLD) or places}


def check(state: Mapping[str, Any]) -> None:
    checks.stored(state, _FORMAT, _VERSION, *_SCHEMA)
    schema.check(state, _SCHEMA | ({"places": [_place.SCHEMA]} if state["version"] > 1 else {}))
    for place in state.get("places", ()):
        schema.check(place, {key: kind for key, kind in _place.OPTIONAL.items() if key in place})
    gate_state.check(state["gate"])


def restore(gate: TrainerGate, state: Mapping[str, Any]) -> None:
    window = None
    if windows := state["windows"]:
        place = [gate.trainer.global_rank, gate.trainer.world_size]
        window = next((saved for saved in windows if saved["place"] == place), None)
        if window is None:
            raise ValueError(
                f"This checkpoint holds an open window of {windows[0]['place'][1]} ranks, and this "
                f"run has {place[1]}. Resume on as many ranks, or from a checkpoint that was saved "
                "at the end of an epoch or by ModelCheckpoint(every_n_train_steps=)."
            )
        if window["gradients"] is None:
            window = {**window, "gradients": windows[0]["gradients"]}
    gate.load({**state["gate"], "window": window})
    gate.host.updated_at = state["updated_at"]


def _together() -> AbstractContextManager[None]:
    """If a rank fails in the block, as for lack of memory, the others raise and do not wait."""
    return Watch([dist.group.WORLD] if dist.is_initialized() else []).together()


def _trained_bytes(model: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
