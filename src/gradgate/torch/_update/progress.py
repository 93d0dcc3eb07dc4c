"""How far an optimizer had come when its step failed.

PyTorch counts the writes to each tensor in ``_version``, so this reads nothing from a device.
"""

from __future__ import annotations

from operator import attrgetter, sub
from typing import Any, NamedTuple

import torch

_version = attrgetter("_version")


class Damage(NamedTuple):
    """What a failed step has done. Parameters in neither list are as they were."""

    stepped: list[torch.Tensor]
    half_stepped: list[torch.Tensor]


class StepProgress:
    """Watches one optimizer of another library's, from ``start`` to ``finish`` or ``assess``."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._parameters: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._marks: list[Any] = []
        self._usual_writes: list[int] = []
        """How often a whole step writes to each parameter: AdamW, for one, does so twice."""

    def start(self) -> None:
        self._parameters = [p for group in self._optimizer.param_groups for p in group["params"]]
        self._versions = list(map(_version, self._parameters))
        self._marks = list(map(_mark, self._state().values()))

    def finish(self) -> None:
        writes = self._writes()
        known = len(writes) == len(self._usual_writes)
        self._usual_writes = list(map(max, writes, self._usual_writes)) if known else writes

    def assess(self) -> Damage:
        """Also removes the state that the step had made but not used, as it may be incomplete."""
        state, damage = self._state(), Damage([], [])
        marks = dict(zip(map(id, state), self._marks, strict=False))  # new entries come last
        known = len(self._usual_writes) == len(self._parameters)
        for index, (parameter, writes) in enumerate(
            zip(self._parameters, self._writes(), strict=True)
        ):
            entry, before = state.get(parameter), marks.get(id(parameter))
            if not writes and (_mark(entry) or 0) == (before or 0):
                if before is None:
                    state.pop(parameter, None)
            elif writes >= self._usual_writes[index] if known else not entry:
                damage.stepped.append(parameter)
            else:
                damage.half_stepped.append(parameter)
        return damage

    def _writes(self) -> list[int]:
        return list(map(sub, map(_version, self._parameters), self._versions))

    def _state(self) -> Any:
        return getattr(self._optimizer, "state", {})


def _mark(entry: Any) -> Any:
    """A number that changes once a parameter's step begins: that of its state's first value.

    In PyTorch's optimizers that is the count of steps or the momentum, which they write first.
    """
    first = next(iter(entry.values()), None) if isinstance(entry, dict) else None
    if isinstance(first, torch.Tensor):
        return first._version
    return first if isinstance(first, int | float) else None
