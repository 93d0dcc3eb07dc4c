"""The format of the callback's state in ``trainer_state.json``."""

from __future__ import annotations

from typing import Any

from gradgate._core import checks, engine, schema, skips
from gradgate._core.errors import warn
from gradgate.torch._gate import recovery
from gradgate.torch._gate.parts import Parts
from gradgate.torch._guards import noise
from gradgate.torch._rounding import rounder

# The format is also the key in that file. Under the name of the class, the Trainer would replace
# the callback by one rebuilt from JSON, without its rules.
_FORMAT, _VERSION = "gradgate.GateCallback", 1
_SCHEMA = {"clip": engine.STATE_SCHEMA, "skips": skips.STATE_SCHEMA}


class StateKeeper:
    """Loads the state that the Trainer has resumed with, and keeps it up to date there."""

    def __init__(self, state: Any, parts: Parts) -> None:
        self._state, self._rules, self._policy = state, parts.engine, parts.skips
        self._others = parts.health.noise, parts.rounder, parts.recovery
        rules, renamed = parts.engine, parts.parameters.outside  # which may be stored by position
        if (stored := state.stateful_callbacks.get(_FORMAT)) is not None:
            checks.stored(stored, _FORMAT, _VERSION, *_SCHEMA)
            schema.check(stored, _SCHEMA)
            schema.check(stored.get("noise"), schema.OrNone(noise.SCHEMA), "state['noise']")
            schema.check(stored.get("rounding", {}), rounder.SCHEMA, "state['rounding']")
            schema.check(
                stored.get("recovery"), schema.OrNone(recovery.SCHEMA), "state['recovery']"
            )
            names = [renamed.get(name, name) for name in stored["clip"]["names"]]
            rules.load({**stored["clip"], "names": names}, other_rules=True)
            parts.skips.load(stored["skips"])
            for other in self._others:
                other.load(stored)
        elif state.global_step and rules.state()["rules"]:
            warn("The checkpoint was saved without a GateCallback, so the rules start afresh.")
        rules.step = state.global_step

    def save(self) -> None:
        """No event comes just before every save, so the state is kept ready for one."""
        self._state.stateful_callbacks[_FORMAT] = {
            "format": _FORMAT,
            "version": _VERSION,
            "clip": self._rules.state(),
            "skips": self._policy.state(),
            **{key: value for other in self._others for key, value in other.state().items()},
        }
