"""What every framework's ``Clipper`` has in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from gradgate._core import checks
from gradgate._core.chain import Clip
from gradgate._core.engine import Runner, nonfinite_error
from gradgate._core.interface import Gradients
from gradgate._core.names import Names
from gradgate._core.report import Report

_FORMAT, _VERSION = "gradgate.Clipper", 1


class BaseClipper:
    """A framework adds ``__call__``, which collects the gradients and passes them to ``_clip``."""

    _runner_type = Runner

    def __init__(self, clip: Clip, *, on_nonfinite: Literal["raise", "skip"] = "raise") -> None:
        self._raises = checks.choice("on_nonfinite", on_nonfinite, "raise", "skip") == "raise"
        self._runner = self._runner_type(clip)

    def _clip(self, names: Names, gradients: Gradients) -> Report:
        return self._checked(self._apply(names, gradients))

    def _apply(self, names: Names, gradients: Gradients) -> Report:
        outcome, flow = self._runner.decide(names, gradients)
        with flow.space.quiet():
            flow.write()
        return outcome.report()

    def _checked(self, report: Report) -> Report:
        if self._raises and report.nonfinite:
            raise nonfinite_error(report)
        return report

    def state_dict(self) -> dict[str, Any]:
        """The step and the rules' state, as plain Python values that any framework's can load."""
        return {"format": _FORMAT, "version": _VERSION, **self._runner.state()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        checks.stored(state_dict, _FORMAT, _VERSION, "step", "rules", "names")
        self._runner.load(state_dict)
