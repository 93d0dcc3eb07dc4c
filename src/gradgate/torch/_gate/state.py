"""The format of a gate's state dict, key by key.

Version 1 is what ``save`` and ``load`` deal in, and what Lightning's checkpoints hold. Version 2,
which ``Gate`` gives out, adds the loader's order, and moves all that belongs to one rank under
``"ranks"``. In its place ``"window"`` then has the number of ranks, if a window is open.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gradgate._core import checks, engine, schema, skips
from gradgate._core.schema import INTEGER, NUMBER, OrNone, Values
from gradgate._core.signals import DeferredSignals
from gradgate._core.windows import Budget, FixedLength
from gradgate.torch._gate import shuffling, split_limit
from gradgate.torch._gate.checkpoint_keys import rank_key
from gradgate.torch._gate.loop import UpdateLoop, operation
from gradgate.torch._gate.window import Window
from gradgate.torch._guards import noise

FORMAT, VERSION = "gradgate.Gate", 2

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
RANK_SCHEMA = {
    "window": OrNone(WINDOW_SCHEMA),
    "batches": INTEGER,
    "drops": INTEGER,
    "epochs": SCHEMA["epochs"],
    "order": OrNone(shuffling.SCHEMA),
    "split": split_limit.SCHEMA,
}
# Keys that version 1 has only where they are in use.
_OPTIONAL: dict[str, Any] = {"drops": INTEGER, "noise": noise.SCHEMA}
_OPTIONAL_IN_WINDOW = {"failed": bool, "budget": NUMBER, "dropped": [INTEGER], "norms": [NUMBER]}


def save(loop: UpdateLoop) -> dict[str, Any]:
    if loop.pipeline.unfinished is not None:
        raise loop.unfinished_error("a state saved now would not resume rightly")
    with DeferredSignals():
        loop.parameters.refresh()
        if loop.source.window is not None:
            loop.accumulator.note_joined()
    if loop.ranks.fsdp.holds_gradients:
        raise RuntimeError(
            "FSDP holds gradients of this window that it has not reduced, and they cannot be "
            "saved. Save just after an update."
        )
    epochs, window = loop.epochs, loop.source.window
    return {
        "format": FORMAT,
        "version": 1,
        "parameters": loop.parameters.signature(),
        "updates": loop.updates,
        "batches": loop.batches,
        "skips": loop.skips.state(),
        "epochs": {"finished": epochs.finished, "used": epochs.used, "length": epochs.length},
        "usual_weight": loop.source.usual_weight,
        "clip": loop.pipeline.engine.state(),
        "window": None if window is None else _saved_window(loop, window),
        **({"drops": loop.drops} if loop.drops else {}),
        **loop.health.noise.state(),
    }


def check(state: Any) -> None:
    checks.stored(state, FORMAT, VERSION, *SCHEMA)
    schema.check(state, SCHEMA)
    for part, optional in ((state, _OPTIONAL), (state["window"] or {}, _OPTIONAL_IN_WINDOW)):
        schema.check(part, {key: optional[key] for key in optional if key in part})


@operation
def load(loop: UpdateLoop, state: Mapping[str, Any], local: dict[str, Any] | None = None) -> None:
    check(state)
    loop.parameters.refresh()
    loop.parameters.check_signature(state["parameters"])
    window, gradients, stale = None, {}, []
    if (saved := state["window"]) is not None:
        loop.ranks.check_place(saved["place"])
        window = _loaded_window(saved, loop.parameters.tensors[0].device)
        gradients, stale = loop.accumulator.unpacked(saved["gradients"]), saved["stale"]
    loop.pipeline.engine.load(state["clip"], other_rules=True)  # the last that can fail

    loop.pipeline.reset()
    loop.accumulator.replace(gradients, stale)
    loop.source.window, loop.source.usual_weight = window, state["usual_weight"]
    loop.updates, loop.batches = state["updates"], state["batches"]
    loop.skips.load(state["skips"])
    epochs = state["epochs"]
    loop.epochs.resume_at(
        epochs["finished"], epochs["used"], epochs["length"], local and local["order"]
    )
    limit = (
        {key: local["split"][key] for key in split_limit.SCHEMA}
        if local
        else vars(split_limit.SplitLimit())
    )
    vars(loop.split_limit).update(limit)
    loop.drops = state.get("drops", 0)
    loop.health.noise.load(state)
    loop.health.resume_window(window.weights if window else (), (saved or {}).get("norms", ()))
    loop.ranks.ddp.synced = False
    loop.ranks.fsdp.forget_reduction()
    loop.buffers.start_afresh()
    loop.monitor.remember()


def with_rank_key(loop: UpdateLoop, state: dict[str, Any]) -> dict[str, Any]:
    """From version 1 to version 2."""
    limit, (rank, ranks) = loop.split_limit, loop.ranks.place
    local = {
        "window": state["window"],
        "batches": state["batches"],
        "drops": state.pop("drops", 0),
        "epochs": dict(state["epochs"]),
        "order": loop.epochs.order,
        "split": {key: getattr(limit, key) for key in split_limit.SCHEMA},
    }
    state = {**state, "version": VERSION, "window": None if state["window"] is None else ranks}
    has_content = local["window"] or local["order"] or local["drops"] or limit.size
    if (key := rank_key(rank, bool(has_content))) is not None:
        # torch.distributed.checkpoint stores a tuple whole, whatever keys are inside.
        state["ranks"] = {key: (local,)}
    return state


def without_rank_key(loop: UpdateLoop, state: Any) -> tuple[Any, dict[str, Any] | None]:
    """From either version to version 1 and what belongs to this rank."""
    checks.stored(state, FORMAT, VERSION, *SCHEMA)
    schema.check(state["version"], INTEGER, "state['version']")
    if state["version"] == 1:
        return state, None
    ranks, key = state.get("ranks", {}), str(loop.ranks.place[0])
    schema.check(state["window"], OrNone(INTEGER), "state['window']")
    schema.check(ranks, Values([RANK_SCHEMA]), "state['ranks']")
    if not ranks and state["window"] is not None:
        raise ValueError(
            "This state dict was saved in mid-window, but lacks ['ranks'], which has that window. "
            "Load it whole. To dcp.load, give the gate itself and not its state_dict()."
        )
    schema.check({**state, "window": None}, SCHEMA)
    if not ranks:
        return state, None
    (local,) = ranks.get(key) or next(iter(ranks.values()))
    return {
        **state,
        **{name: local[name] for name in ("window", "batches", "drops", "epochs")},
    }, local


def _saved_window(loop: UpdateLoop, window: Window) -> dict[str, Any]:
    (gradients, stale), policy = loop.accumulator.packed(), window.policy
    return {
        "length": 0 if isinstance(policy, Budget) else policy.length,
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
        **({"failed": True} if window.failed else {}),
        **({"budget": policy.n} if isinstance(policy, Budget) else {}),
        **({"dropped": list(window.dropped)} if window.dropped else {}),
        **({"norms": norms} if (norms := loop.health.norms_so_far()) else {}),
    }


def _loaded_window(saved: Mapping[str, Any], device: torch.device) -> Window:
    if len(saved["weights"]) != len(saved["losses"]):
        raise schema.damaged("its window has not as many losses as weights")
    scale = saved["scale"]
    return Window(
        policy=Budget(saved["budget"]) if "budget" in saved else FixedLength(saved["length"]),
        expected=saved["expected"],
        weighted=saved["weighted"],
        scale=None if scale is None else torch.tensor(scale, dtype=torch.float32, device=device),
        divisor=saved["divisor"],
        weights=list(saved["weights"]),
        losses=list(saved["losses"]),
        awaits_step=saved["awaits_step"],
        due=saved["due"],
        failed=saved.get("failed", False),
        dropped=list(saved.get("dropped", ())),
        dropped_losses=list(saved.get("dropped", ())),
    )
