"""The format of a gate's state dict, key by key.

Version 1 is the core of the format, and what Lightning's checkpoints hold. Version 2
adds the loader's order, and moves all that belongs to one rank under
``"ranks"``. In its place ``"window"`` then has the number of ranks, if a window is open. Version 3
has more optional keys, which an earlier release would ignore and so go on wrongly.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from gradgate._core import checks, engine, schema, skips
from gradgate._core.schema import INTEGER, NUMBER, OrNone, Values
from gradgate._core.signals import DeferredSignals
from gradgate._core.windows import Budget, FixedLength
from gradgate.torch._gate import loaders, metrics, reader, recovery, reruns, splitting
from gradgate.torch._gate.accumulator import Accumulator
from gradgate.torch._gate.checkpoint_keys import rank_key
from gradgate.torch._gate.counting import ALIKE, Basis
from gradgate.torch._gate.loaders import LoaderState, Order
from gradgate.torch._gate.parts import Parts
from gradgate.torch._gate.position import LoaderPosition
from gradgate.torch._gate.reader import Trail
from gradgate.torch._gate.resuming import Point
from gradgate.torch._gate.runner import WindowRunner
from gradgate.torch._gate.updater import Updater
from gradgate.torch._gate.weighting import GuessedWeighting
from gradgate.torch._gate.window import LossTerm, Verdict, Window
from gradgate.torch._guards import noise
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._passes import random_state
from gradgate.torch._passes.random_state import RandomState
from gradgate.torch._rounding import rounder

FORMAT, VERSION = "gradgate.Gate", 3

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
    "order": OrNone(loaders.ORDER_SCHEMA),
    "split": splitting.SCHEMA,
}
# Keys that are there only where they are in use.
_OPTIONAL: dict[str, Any] = {
    "drops": INTEGER,
    "noise": noise.SCHEMA,
    "rounding": rounder.SCHEMA,
    "recovery": recovery.SCHEMA,
}
_OPTIONAL_IN_WINDOW = {
    "failed": bool,
    "budget": NUMBER,
    "dropped": [INTEGER],
    "norms": [NUMBER],
    "peaks": Values(NUMBER),
    "counts": {"basis": str, "form": INTEGER, "unit": NUMBER, "excess": OrNone(NUMBER)},
    "idle": INTEGER,
    "everywhere": NUMBER,
    "buffers": Values(torch.Tensor),
    "metrics": [metrics.SCHEMA],
}
_COUNTS_ALIKE: dict[str, Any] = {
    "basis": Basis.BATCHES.value,
    "form": ALIKE,
    "unit": 1.0,
    "excess": None,
}
_OPTIONAL_IN_RANK = {
    "next_order": loaders.ORDER_SCHEMA,
    "trail": reader.TRAIL_SCHEMA,
    "rewind": {"random": random_state.SCHEMA, "buffers": Values(torch.Tensor)},
    "rank": str,
    "uneven": bool,
    "origin": {"batch": [INTEGER], "is_left": bool},
    "rounding": rounder.SCHEMA,
    "recovery": recovery.SCHEMA,
    "reruns": reruns.SCHEMA,
    "loader": [loaders.STATE_SCHEMA],
}


def check(state: Any) -> None:
    """Of version 1."""
    checks.stored(state, FORMAT, VERSION, *SCHEMA)
    schema.check(state, SCHEMA)
    _check_optional(state, _OPTIONAL)
    _check_optional(state["skips"], {"debt": NUMBER})
    _check_optional(state["window"] or {}, _OPTIONAL_IN_WINDOW)


class StateFormat:
    """Saves and loads the parts of one gate."""

    def __init__(
        self,
        parts: Parts,
        accumulator: Accumulator,
        updater: Updater,
        position: LoaderPosition,
        runner: WindowRunner,
    ) -> None:
        self._parts, self._accumulator, self._updater = parts, accumulator, updater
        self._position, self._runner = position, runner

    def save(self) -> dict[str, Any]:
        position, runner, (rank, ranks) = self._position, self._runner, self._parts.ranks.place
        with DeferredSignals():
            point = position.point()
            state = self.save_version_1(point)
        local = {
            "window": state["window"],
            "batches": state["batches"],
            "drops": state.pop("drops", 0),
            "epochs": dict(state["epochs"]),
            "order": position.order and position.order.stored(),
            "split": dict(vars(runner.split_limit)),
        }
        optional = {
            "next_order": position.next_order and position.next_order.stored(),
            "trail": point.trail.stored() if point.trail.last or point.trail.draws else None,
            "loader": [each._asdict() for each in point.loader_states] or None,
            "rewind": point.random_state
            and {"random": point.random_state.stored(), "buffers": dict(point.buffers)},
            "rank": str(rank)
            if point.trail.last or point.random_state or point.loader_states or position.is_uneven
            else None,
            "rounding": state.pop("rounding", None),
            "recovery": state.pop("recovery", None),
            "uneven": position.is_uneven or None,
            "origin": {"batch": position.origin, "is_left": position.has_left_origin}
            if position.origin
            else None,
            "reruns": dict(vars(runner.reruns)) if runner.reruns != reruns.Reruns() else None,
        }
        optional = {key: value for key, value in optional.items() if value is not None}
        state.update(version=VERSION, window=None if state["window"] is None else ranks)
        has_content = local["window"] or local["order"] or local["drops"] or optional
        if (key := rank_key(rank, bool(has_content or runner.split_limit.size))) is not None:
            # torch.distributed.checkpoint stores a tuple whole, whatever keys are inside.
            state["ranks"] = {key: ({**local, **optional},)}
        return state

    def load(self, state: Any) -> None:
        self._parts.host.before_load()
        checks.stored(state, FORMAT, VERSION, *SCHEMA)
        schema.check(state["version"], INTEGER, "state['version']")
        ranks, key = state.get("ranks", {}), str(self._parts.ranks.place[0])
        if state["version"] > 1:
            schema.check(state["window"], OrNone(INTEGER), "state['window']")
            schema.check(ranks, Values([RANK_SCHEMA]), "state['ranks']")
            if not ranks and state["window"] is not None:
                raise ValueError(
                    "This state dict was saved in mid-window, but lacks ['ranks'], which has that "
                    "window. Load it whole. To dcp.load, give the gate itself and not its "
                    "state_dict()."
                )
            schema.check({**state, "window": None}, SCHEMA)
        if state["version"] == 1 or not ranks:
            self.load_version_1(state)
            return
        (local,) = ranks.get(key) or next(iter(ranks.values()))
        _check_optional(local, _OPTIONAL_IN_RANK)
        if (
            is_foreign := local.get("rank", key) != key or key not in ranks
        ):  # its batches were another rank's
            local = {k: v for k, v in local.items() if k not in ("trail", "rewind")}
            local["loader"] = [each for each in local.get("loader", ()) if each["is_shared"]]
        moved = ("window", "batches", "drops", "epochs", "rounding", "recovery")
        ours = {name: local[name] for name in moved if name in local}
        self.load_version_1({**state, **ours}, local)
        self._position.is_foreign = is_foreign and self._position.is_uneven

    def save_version_1(self, point: Point | None = None) -> dict[str, Any]:
        parts, position, window = self._parts, self._position, self._accumulator.window
        if self._updater.unfinished is not None:
            raise self._updater.unfinished_error("a state saved now would not resume rightly")
        if self._runner.is_running:
            raise RuntimeError(
                "The gate is in the middle of a window's passes, so a state saved now would not "
                "resume rightly. Save in the body of the loop, or in on_update."
            )
        if parts.ranks.fsdp.holds_gradients:
            raise RuntimeError(
                "FSDP holds gradients of this window that it has not reduced, and they cannot be "
                "saved. Save just after an update."
            )
        parts.parameters.refresh()
        point, drops = point or position.point(), self._updater.drops
        return {
            "format": FORMAT,
            "version": 1,
            "parameters": parts.parameters.signature(),
            "updates": self._updater.updates,
            "batches": point.batches,
            "skips": parts.skips.state(),
            "epochs": {
                "finished": position.finished,
                "used": point.used,
                "length": position.length,
            },
            "usual_weight": self._accumulator.usual_weight,
            "clip": parts.engine.state(),
            "window": None if window is None else self._saved_window(window),
            **({"drops": drops} if drops else {}),
            **parts.health.noise.state(),
            **parts.rounder.state(),
            **parts.recovery.state(),
        }

    def load_version_1(self, state: Any, local: Mapping[str, Any] | None = None) -> None:
        """``local`` is what the later versions have for this rank."""
        parts, accumulator, updater, local = (
            self._parts,
            self._accumulator,
            self._updater,
            local or {},
        )
        check(state)
        parts.parameters.refresh()
        parts.parameters.check_signature(state["parameters"])
        saved, gradients = state["window"], {}
        if saved is not None:
            parts.ranks.check_place(saved["place"])
            if len(saved["weights"]) != len(saved["losses"]):
                raise schema.damaged("its window has not as many losses as weights")
            if any(not 0 <= t["pass"] < len(saved["weights"]) for t in saved.get("metrics", ())):
                raise schema.damaged("its window has metrics of passes that it lacks")
            gradients = accumulator.store.unpacked(saved["gradients"])
        orders = {k: Order.loaded(local[k]) for k in ("order", "next_order") if local.get(k)}
        point = self._loaded_point(state, local)
        parts.engine.load(state["clip"], other_rules=True)  # the last that can fail

        updater.forget()
        updater.updates, updater.drops = state["updates"], state.get("drops", 0)
        parts.schedulers.note_load(updater.updates)
        accumulator.usual_weight = state["usual_weight"]
        window = saved and self._loaded_window(saved)
        accumulator.replace(window, gradients, saved["stale"] if saved else [])
        self._position.load(state["epochs"]["finished"], state["epochs"]["length"], orders, point)
        for part, key in ((self._runner.split_limit, "split"), (self._runner.reruns, "reruns")):
            defaults = vars(type(part)())
            vars(part).update({name: local.get(key, defaults)[name] for name in defaults})
        self._position.is_uneven, self._position.is_foreign = local.get("uneven", False), False
        origin = local.get("origin", {"batch": [], "is_left": False})
        self._position.origin, self._position.has_left_origin = (
            [*origin["batch"]],
            origin["is_left"],
        )
        parts.skips.load(state["skips"])
        parts.health.noise.load(state)
        parts.rounder.load(state)
        parts.recovery.load(state)
        parts.health.resume_window(
            window.weights if window else (),
            (saved or {}).get("norms", ()),
            (saved or {}).get("peaks", {}),
        )
        parts.buffers.start_afresh()
        parts.traces.start_afresh((saved or {}).get("buffers"))
        parts.forget_passes()

    def _loaded_point(self, state: Mapping[str, Any], local: Mapping[str, Any]) -> Point:
        used, rewind = state["epochs"]["used"], local.get("rewind")
        trail = Trail.loaded(local["trail"]) if "trail" in local else Trail(used)
        loader_states = [LoaderState(**each) for each in local.get("loader", ())]
        point = Point(used, state["batches"], trail, loader_states)
        if rewind is None:
            return point
        devices = self._parts.parameters.devices_with_generators()
        random = RandomState.loaded(rewind["random"], devices)
        return point._replace(random_state=random, buffers=rewind["buffers"])

    def _saved_window(self, window: Window) -> dict[str, Any]:
        weighting, policy, parts = window.weighting, window.policy, self._parts
        assert isinstance(weighting, GuessedWeighting)
        gradients, stale = self._accumulator.store.packed()
        losses = {term.position: float(term.loss) for term in window.terms}
        counts: dict[str, Any] = {
            "basis": window.basis.value,
            "form": window.form,
            "unit": window.unit,
        }
        counts["excess"] = None if window.excess is None else window.excess.item()
        is_plain = window.is_weighted or counts == _COUNTS_ALIKE
        is_idle = isinstance(policy, Budget) and window.idle
        buffers = {name: then.clone() for name, then in parts.traces.of_window().items()}
        return {
            **({"metrics": [t.stored() for t in window.metrics]} if window.metrics else {}),
            **({"buffers": buffers} if buffers else {}),
            **({} if is_plain else {"counts": counts}),
            **({"idle": window.idle, "everywhere": window.everywhere} if is_idle else {}),
            "length": 0 if isinstance(policy, Budget) else policy.length,
            "expected": weighting.expected,
            "weighted": window.is_weighted,
            "scale": None if window.scale is None else window.scale.item(),
            "divisor": weighting.divisor,
            "weights": list(window.weights),
            "losses": [losses.get(position, 0.0) for position in range(len(window.weights))],
            "awaits_step": window.awaits_step,
            "due": window.is_due,
            "place": list(parts.ranks.place),
            "gradients": gradients,
            "stale": stale,
            **({"failed": True} if window.verdict is Verdict.FAILED else {}),
            **({"budget": policy.n} if isinstance(policy, Budget) else {}),
            **({"dropped": list(window.dropped)} if window.dropped else {}),
            **({"peaks": parts.health.peaks_so_far()} if parts.health.is_due else {}),
            **({"norms": norms} if (norms := parts.health.norms_so_far()) else {}),
        }

    def _loaded_window(self, saved: Mapping[str, Any]) -> Window:
        policy = Budget(saved["budget"]) if "budget" in saved else FixedLength(saved["length"])
        scale, device = saved["scale"], self._parts.parameters.tensors[0].device
        scale = None if scale is None else torch.tensor(scale, dtype=torch.float32, device=device)
        weighting = self._accumulator.guessed(policy, scale)
        counts = saved.get("counts", _COUNTS_ALIKE)
        excess = counts["excess"] and backend_on(device).array(counts["excess"])
        weighting.expected, weighting.divisor = saved["expected"], saved["divisor"]
        rows = enumerate(zip(saved["weights"], saved["losses"], strict=True))
        return Window(
            policy,
            weighting,
            Basis.GIVEN if saved["weighted"] else Basis(counts["basis"]),
            scale,
            form=0 if saved["weighted"] else counts["form"],
            batches=sum(map(bool, saved["weights"])),
            unit=counts["unit"],
            excess=excess if counts["excess"] else None,
            idle=saved.get("idle", 0),
            everywhere=saved.get("everywhere", 0.0),
            weights=list(saved["weights"]),
            terms=[
                LossTerm(position, 0, weight, loss) for position, (weight, loss) in rows if weight
            ],
            metrics=list(map(metrics.MetricTerm.loaded, saved.get("metrics", ()))),
            dropped=dict.fromkeys(saved.get("dropped", ()), True),
            verdict=Verdict.FAILED if saved.get("failed") else Verdict.SOUND,
            awaits_step=saved["awaits_step"],
            is_due=saved["due"],
            is_full=saved["due"] and policy._is_full(len(saved["weights"]), math.inf),
        )


def _check_optional(part: Mapping[str, Any], optional: Mapping[str, Any]) -> None:
    schema.check(part, {key: optional[key] for key in optional if key in part})
