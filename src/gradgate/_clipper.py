"""What every framework's ``Clipper`` has in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from gradgate._core import checks
from gradgate._core.chain import Clip
from gradgate._core.engine import RuleEngine, nonfinite_error
from gradgate._core.interface import Gradients
from gradgate._core.names import Names
from gradgate._core.report import Report

_FORMAT, _VERSION = "gradgate.Clipper", 1


class BaseClipper:
    """A framework adds ``__call__``, which collects the gradients and passes them to ``_clip``."""

    _engine_type = RuleEngine

    def __init__(self, clip: Clip, *, on_nonfinite: Literal["raise", "skip"] = "raise") -> None:
        self._raises = checks.choice("on_nonfinite", on_nonfinite, "raise", "skip") == "raise"
        self._engine = self._engine_type(clip)

    def _clip(self, names: Names, gradients: Gradients) -> Report:
        return self._checked(self._apply(names, gradients))

    def _apply(self, names: Names, gradients: Gradients) -> Report:
        outcome, pending = self._engine.decide(names, gradients)
        with pending.backend.quiet():
            pending.write()
        return outcome.report()

    def _checked(self, report: Report) -> Report:
        if self._raises and report.nonfinite:
            raise nonfinite_error(report)
        return report

    def state_dict(self) -> dict[str, Any]:
        """The step and the rules' state, as plain Python values that any framework's can load."""
        return {"format": _FORMAT, "version": _VERSION, **self._engine.state()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        checks.stored(state_dict, _FORMAT, _VERSION, "step", "rules", "names")
        self._engine.load(state_dict)
