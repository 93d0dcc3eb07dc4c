"""The format of the callback's state in ``trainer_state.json``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gradgate._core import checks, engine, schema, skips
from gradgate._core.errors import warn
from gradgate.torch._guards import noise
from gradgate.torch._rounding import rounder

# The format is also the key in that file. Under the name of the class, the Trainer would replace
# the callback by one rebuilt from JSON, without its rules.
_FORMAT, _VERSION = "gradgate.GateCallback", 1
_SCHEMA = {"clip": engine.STATE_SCHEMA, "skips": skips.STATE_SCHEMA}


class StateKeeper:
    """Loads the state that the Trainer has resumed with, and keeps it up to date there."""

    def __init__(
        self,
        state: Any,
        rules: engine.RuleEngine,
        policy: skips.SkipPolicy,
        scale: noise.NoiseScale,
        rounding: rounder.Rounder,
        renamed: Mapping[str, str],
    ) -> None:
        """``renamed`` has the present names of tensors that may be stored under their positions."""
        self._state, self._rules, self._policy, self._noise = state, rules, policy, scale
        self._rounding = rounding
        if (stored := state.stateful_callbacks.get(_FORMAT)) is not None:
            checks.stored(stored, _FORMAT, _VERSION, *_SCHEMA)
            schema.check(stored, _SCHEMA)
            schema.check(stored.get("noise"), schema.OrNone(noise.SCHEMA), "state['noise']")
            schema.check(stored.get("rounding", {}), rounder.SCHEMA, "state['rounding']")
            names = [renamed.get(name, name) for name in stored["clip"]["names"]]
            rules.load({**stored["clip"], "names": names}, other_rules=True)
            policy.load(stored["skips"])
            scale.load(stored)
            rounding.load(stored)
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
            **self._noise.state(),
            **self._rounding.state(),
        }
