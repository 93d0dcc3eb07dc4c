"""What every framework's ``Clipper`` has in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from gradgate._core import checks
from gradgate._core.arrays import NUMPY
from gradgate._core.engine import Outcome, RuleEngine
from gradgate._core.interface import Gradients
from gradgate._core.names import Names
from gradgate._core.pending import PendingGradients
from gradgate._core.report import Report
from gradgate._core.skips import nonfinite_error
from gradgate._rules.clip import Clip, as_rules

_FORMAT, _VERSION = "gradgate.Clipper", 1
_PICKLE_FORMAT, _PICKLE_VERSION = "gradgate.Clipper.pickle", 2


class BaseClipper:
    """A framework adds ``__call__``, which collects the gradients and passes them to ``_clip``."""

    _engine_type = RuleEngine

    def __init__(self, clip: Clip, *, on_nonfinite: Literal["raise", "skip"] = "raise") -> None:
        self._on_nonfinite = checks.choice("on_nonfinite", on_nonfinite, "raise", "skip")
        self._engine = self._engine_type(as_rules(clip))

    def _clip(self, names: Names, gradients: Gradients) -> Report:
        return self._checked(*self._apply(names, gradients))

    def _run_rules(self, names: Names, pending: PendingGradients) -> Outcome:
        return self._engine.decide(names, pending)

    def _apply(self, names: Names, gradients: Gradients) -> tuple[Report, bool]:
        """The report, and whether the gradients are known to be finite without reading it."""
        with gradients.kernels.backend.quiet():
            pending = PendingGradients(gradients)
            outcome = self._run_rules(names, pending)
            pending.write()
        return outcome.report(), pending.backend is NUMPY and not pending.skip

    def _checked(self, report: Report, finite: bool) -> Report:
        if self._on_nonfinite == "raise" and not finite and report.nonfinite:
            raise nonfinite_error(report)
        return report

    def state_dict(self) -> dict[str, Any]:
        """The step and the rules' state. The rules themselves are not in it.

        Returns:
            Plain Python values, fit for JSON, which the ``Clipper`` of any framework can load.

        Examples:
            >>> from gradgate.numpy import Clipper
            >>> Clipper("ZClip()").state_dict()["rules"]
            [{'rule': 'ZClip', 'state': {'count': 0.0, 'mean': 0.0, 'deviation': 0.0}}]
        """
        return {"format": _FORMAT, "version": _VERSION, **self._engine.state()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state.

        Args:
            state_dict: What ``state_dict`` returned.

        Raises:
            ValueError: If it is damaged, of a later version, or of other rules. Nothing is changed.

        Examples:
            >>> import numpy as np
            >>> from gradgate.numpy import Clipper
            >>> saved, resumed = Clipper("ZClip()"), Clipper("ZClip()")
            >>> _ = saved(np.ones(2))
            >>> resumed.load_state_dict(saved.state_dict())
            >>> resumed(np.ones(2)).step
            1
        """
        checks.stored(state_dict, _FORMAT, _VERSION, "step", "rules", "names")
        self._engine.load(state_dict)

    def __repr__(self) -> str:
        options = f"{list(self._engine.rules) or None}, on_nonfinite={self._on_nonfinite!r}"
        return f"{type(self).__name__}({options})"

    def __getstate__(self) -> dict[str, Any]:
        """``attributes`` holds what a subclass or the user has added."""
        ours = ("_engine", "_on_nonfinite")
        return {
            "format": _PICKLE_FORMAT,
            "version": _PICKLE_VERSION,
            "clip": list(self._engine.rules),
            "on_nonfinite": self._on_nonfinite,
            "state": self.state_dict(),
            "attributes": {name: value for name, value in vars(self).items() if name not in ours},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_runner" in state:  # version 1: the attributes as they were
            attributes = dict(state)
            self._engine = attributes.pop("_runner")
            self._on_nonfinite = "raise" if attributes.pop("_raises") else "skip"
        else:
            checks.stored(state, _PICKLE_FORMAT, _PICKLE_VERSION, "clip", "state", "attributes")
            BaseClipper.__init__(self, state["clip"], on_nonfinite=state["on_nonfinite"])
            self.load_state_dict(state["state"])
            attributes = state["attributes"]
        vars(self).update(attributes)
