"""A gate's state in a checkpoint, which one rank writes and all read."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradgate._core import checks, schema
from gradgate.lightning import _place, _reading
from gradgate.lightning._gate import TrainerGate
from gradgate.lightning._marks import Marks
from gradgate.torch._distributed import watch
from gradgate.torch._gate import state as gate_state
from gradgate.torch._gradients.collectives import gather_on_first
from gradgate.torch._private_ranks import store_of

_FORMAT, _VERSION = "gradgate.lightning.GateCallback", 2
# Where the ranks have saved one mean, only the first has gradients.
_WINDOW = {
    **gate_state.WINDOW_SCHEMA,
    "gradients": schema.OrNone(gate_state.WINDOW_SCHEMA["gradients"]),
}
_SCHEMA = {"gate": Mapping, "windows": [_WINDOW], "updated_at": schema.OrNone(schema.INTEGER)}

MAX_BYTES = 2**31
"""Above this size in all, DDP's ranks save the mean of their open sums instead of each its own."""
_PIECE_BYTES = 2**22
"""A ``TCPStore`` takes at most 8 MiB at a time."""


def of_this_rank(gate: TrainerGate, marks: Marks) -> dict[str, Any]:
    """``windows`` and ``places`` hold this rank's alone, until they are gathered."""
    place, rewound = marks.stored(gate)
    saved = gate.save() | rewound
    window = saved["window"]
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "gate": {**saved, "window": None},
        "windows": [] if window is None else [window],
        "updated_at": gate.host.updated_at,
        "places": [place],
    }


def of_all_ranks(gate: TrainerGate, marks: Marks) -> dict[str, Any]:
    trainer = gate.trainer
    shared = (
        gate.has_window
        and isinstance(trainer.model, DistributedDataParallel)
        and trainer.world_size * _trained_bytes(trainer.model) > MAX_BYTES
    )
    with _together() if gate.has_window else nullcontext():
        if shared:
            gate.average_open_sums()
        state = of_this_rank(gate, marks)
    if shared and state["windows"] and not trainer.is_global_zero:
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


def with_all_places(state: dict[str, Any], has_failed: bool) -> dict[str, Any]:
    """On rank 0. All ranks call it, as they do ``Trainer.save_checkpoint``, unless one failed."""
    places = state.get("places", ())
    if len(places) != 1 or not dist.is_initialized() or dist.get_world_size() == 1:
        return state
    if has_failed:
        return {**state, "places": _gather_by_store(places[0]) or places}
    with _together():
        return {**state, "places": gather_on_first(places[0], dist.group.WORLD) or places}


def _gather_by_store(place: Mapping[str, Any]) -> list[Any]:
    """The other ranks may not be saving, so rank 0 waits only briefly, and in no collective."""
    store, rank = store_of(dist.group.WORLD), dist.get_rank()
    keys = [f"gradgate/place/{_place.moment(place)}/{i}" for i in range(1, dist.get_world_size())]
    torch.save({**place, "buffers": {}}, file := io.BytesIO())
    file.seek(0)
    if rank:
        store.set(f"{keys[rank - 1]}/bytes", "")
        while piece := file.read(_PIECE_BYTES):
            store.append(f"{keys[rank - 1]}/bytes", piece)
        store.set(keys[rank - 1], "")
        return []
    with suppress(RuntimeError, pickle.UnpicklingError):
        store.wait(keys, timedelta(seconds=watch.PATIENCE_SECONDS))
        files = [io.BytesIO(store.get(f"{key}/bytes")) for key in keys]
        for key in keys:
            store.delete_key(key)
            store.delete_key(f"{key}/bytes")
        # Other classes are let in only if this rank's own loader puts some into the checkpoint.
        is_plain = not torch.serialization.get_unsafe_globals_in_checkpoint(file)
        return [place, *(torch.load(each, weights_only=is_plain) for each in files)]
    return []


def check(state: Mapping[str, Any]) -> None:
    checks.stored(state, _FORMAT, _VERSION, *_SCHEMA)
    schema.check(state, _SCHEMA | ({"places": [_place.SCHEMA]} if state["version"] > 1 else {}))
    for place in state.get("places", ()):
        for part, keys in ((place, _place.OPTIONAL), (place["reading"] or {}, _reading.OPTIONAL)):
            schema.check(part, {key: kind for key, kind in keys.items() if key in part})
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
        if len({_place.moment(each) for each in state.get("places", ())}) > 1:
            raise ValueError(
                "The ranks were at different batches of a window when they saved this checkpoint, "
                "so some rows would count twice. Resume from an earlier one."
            )
        if window["gradients"] is None:
            window = {**window, "gradients": windows[0]["gradients"]}
    gate.load({**state["gate"], "window": window})
    gate.host.updated_at = state["updated_at"]


def _together() -> AbstractContextManager[None]:
    """If a rank fails in the block, as for lack of memory, the others raise and do not wait."""
    return watch.Watch([dist.group.WORLD] if dist.is_initialized() else []).together()


def _trained_bytes(model: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
