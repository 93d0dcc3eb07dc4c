"""The format of a gate's state dict, key by key."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gradgate._core import checks, engine, schema, skips
from gradgate._core.schema import INTEGER, NUMBER, OrNone, Values
from gradgate._core.signals import DeferredSignals
from gradgate._core.windows import FixedLength
from gradgate.torch._update.loop import UpdateLoop, operation
from gradgate.torch._update.window import Window

FORMAT, VERSION = "gradgate.Gate", 1

WINDOW_SCHEMA = {
    "length": INTEGER,
    "expected": INTEGER,
    "weighted": bool,
    "scale": OrNone(NUMBER),
    "divisor": NUMBER,
    "weights": [NUMBER],
    "losses": [NUMBER],
    "awaits_step": bool,
    "due": bool,
    "place": [INTEGER],
    "gradients": Values({"values": torch.Tensor, "placements": [str]}),
    "stale": [str],
}
SCHEMA = {
    "version": INTEGER,
    "parameters": Values([INTEGER]),
    "updates": INTEGER,
    "batches": INTEGER,
    "skips": skips.STATE_SCHEMA,
    "epochs": {"finished": INTEGER, "used": INTEGER, "length": OrNone(INTEGER)},
    "usual_weight": OrNone(NUMBER),
    "clip": engine.STATE_SCHEMA,
    "window": OrNone(WINDOW_SCHEMA),
}


def save(loop: UpdateLoop) -> dict[str, Any]:
    if loop.pipeline.unfinished is not None:
        raise loop.unfinished_error("a state saved now would not resume rightly")
    with DeferredSignals():
        loop.parameters.refresh()
    epochs, window = loop.epochs, loop.source.window
    return {
        "format": FORMAT,
        "version": VERSION,
        "parameters": loop.parameters.signature(),
        "updates": loop.updates,
        "batches": loop.batches,
        "skips": loop.skips.state(),
        "epochs": {"finished": epochs.finished, "used": epochs.used, "length": epochs.length},
        "usual_weight": loop.source.usual_weight,
        "clip": loop.pipeline.engine.state(),
        "window": None if window is None else _saved_window(loop, window),
    }


def check(state: Any) -> None:
    checks.stored(state, FORMAT, VERSION, *SCHEMA)
    schema.check(state, SCHEMA)


@operation
def load(loop: UpdateLoop, state: Mapping[str, Any]) -> None:
    check(state)
    loop.parameters.refresh()
    loop.parameters.check_signature(state["parameters"])
    window, gradients, stale = None, {}, []
    if (saved := state["window"]) is not None:
        loop.ranks.check_place(saved["place"])
        window = _loaded_window(saved, loop.parameters.tensors[0].device)
        gradients, stale = loop.accumulator.unpacked(saved["gradients"]), saved["stale"]
    loop.pipeline.engine.load(state["clip"])  # the last that can fail, and the first to change

    loop.pipeline.reset()
    loop.accumulator.replace(gradients, stale)
    loop.source.window, loop.source.usual_weight = window, state["usual_weight"]
    loop.updates, loop.batches = state["updates"], state["batches"]
    loop.skips.load(state["skips"])
    epochs = state["epochs"]
    loop.epochs.resume_at(epochs["finished"], epochs["used"], epochs["length"])
    loop.ranks.synced = False
    loop.monitor.remember()


def _saved_window(loop: UpdateLoop, window: Window) -> dict[str, Any]:
    gradients, stale = loop.accumulator.packed()
    return {
        "length": window.policy.length,
        "expected": window.expected,
        "weighted": window.weighted,
        "scale": None if window.scale is None else window.scale.item(),
        "divisor": window.divisor,
        "weights": list(window.weights),
        "losses": [float(loss) for loss in window.losses],
        "awaits_step": window.awaits_step,
        "due": window.due,
        "place": list(loop.ranks.place),
        "gradients": gradients,
        "stale": stale,
    }


def _loaded_window(saved: Mapping[str, Any], device: torch.device) -> Window:
    if len(saved["weights"]) != len(saved["losses"]):
        raise schema.damaged("its window has not as many losses as weights")
    scale = saved["scale"]
    return Window(
        policy=FixedLength(saved["length"]),
        expected=saved["expected"],
        weighted=saved["weighted"],
        scale=None if scale is None else torch.tensor(scale, dtype=torch.float32, device=device),
        divisor=saved["divisor"],
        weights=list(saved["weights"]),
        losses=list(saved["losses"]),
        awaits_step=saved["awaits_step"],
        due=saved["due"],
    )
