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

    def __init__(self, trainer: Any, parts: Parts) -> None:
        state, self._rows = trainer.state, trainer.get_total_train_batch_size(trainer.args)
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
            if (rows := stored.get("rows", self._rows)) != self._rows:
                _refuse_other_windows(trainer, rows, self._rows)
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
            "rows": self._rows,
            **{key: value for other in self._others for key, value in other.state().items()},
        }


def _refuse_other_windows(trainer: Any, then: int, now: int) -> None:
    """The Trainer finds its place in the data by multiplying its steps by the present size."""
    if trainer.state.global_step and not trainer.args.ignore_data_skip:
        raise ValueError(
            f"The checkpoint's updates had {then} rows each, and this run's have {now}, so the "
            "Trainer would pass over other rows than those that were used. Keep the product of the "
            "batch size, gradient_accumulation_steps and the ranks. To go on from another place "
            "in the data, set ignore_data_skip=True."
        )
