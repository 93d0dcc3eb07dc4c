"""How far an optimizer had come when its step failed.

PyTorch counts the writes to each tensor in ``_version``, so this reads nothing from a device.
"""

from __future__ import annotations

from contextlib import suppress
from itertools import chain, repeat
from operator import attrgetter, sub
from typing import Any, NamedTuple

import torch

_version = attrgetter("_version")


class Damage(NamedTuple):
    """What a failed step has done. Parameters in neither list are as they were."""

    stepped: list[torch.Tensor]
    half_stepped: list[torch.Tensor]


class StepProgress:
    """Watches one optimizer of another library's, from ``start`` to ``finish`` or ``assess``.

    PyTorch's own treat each parameter by itself, so they can go on with those that are left. Of any
    other that keeps a state, nothing is known: it can try again only if it has changed nothing.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        bases = set(type(optimizer).__mro__) - {torch.optim.Optimizer}
        self._is_pytorchs = any(base.__module__.startswith("torch.optim.") for base in bases)
        self._parameters: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._marks: list[Any] = []
        self._options: list[dict[str, Any]] = []
        self._usual_writes: list[int] = []
        """How often a whole step writes to each parameter: AdamW, for one, does so twice."""

    def start(self) -> None:
        groups = self._optimizer.param_groups
        self._parameters = list(chain.from_iterable(group["params"] for group in groups))
        self._versions = list(map(_version, self._parameters))
        self._marks = self._current_marks()
        self._options = list(map(dict, groups))

    def finish(self) -> None:
        writes = self._writes()
        if writes != self._usual_writes:
            known = len(writes) == len(self._usual_writes)
            self._usual_writes = list(map(max, writes, self._usual_writes)) if known else writes

    def assess(self) -> Damage:
        """Also takes back what the step had prepared but not used, as it may be incomplete."""
        state, groups = self._state(), self._optimizer.param_groups
        # New entries come last, and are unused while all their counts are 0.
        marks = zip(state, self._current_marks(), chain(self._marks, repeat(None)), strict=False)
        begun = {id(key) for key, now, then in marks if (any(now) if then is None else now != then)}
        writes = self._writes()
        touched = [i for i, p in enumerate(self._parameters) if writes[i] or id(p) in begun]
        for key in list(state)[len(self._marks) :]:
            if id(key) not in begun:
                del state[key]
        if not touched and not begun:
            for group, options in zip(groups, self._options, strict=True):
                group.clear()  # many count their steps here
                group.update(options)
            return Damage([], [])

        # On a first step, SGD stores its momentum only after it has written all the weights.
        stateless = not state and not any(g.get("momentum") or g.get("betas") for g in groups)
        stateless &= list(map(_numbers, groups)) == list(map(_numbers, self._options))
        known = len(self._usual_writes) == len(self._parameters)
        whole = {
            i
            for i in touched
            if (writes[i] >= self._usual_writes[i] if known else stateless)
            and (self._is_pytorchs or stateless)
        }
        half_stepped = [self._parameters[i] for i in touched if i not in whole]
        return Damage(
            [self._parameters[i] for i in whole], half_stepped if touched else self._parameters
        )

    def _writes(self) -> list[int]:
        return list(map(sub, map(_version, self._parameters), self._versions))

    def _state(self) -> Any:
        return getattr(self._optimizer, "state", {})

    def _current_marks(self) -> list[tuple[Any, ...]]:
        """For each entry of the state, numbers that change once its parameter's step begins."""
        entries = self._state().values()
        if self._is_pytorchs:
            # The count of steps or the momentum stands first, and is written first.
            with suppress(AttributeError, TypeError):
                firsts = map(next, map(iter, map(dict.values, entries)))
                if len(marks := list(zip(map(_version, firsts)))) == len(entries):
                    return marks  # an empty entry would have ended the list early
            return [_numbers(entry)[:1] for entry in entries]
        return list(map(_numbers, entries))


def _numbers(entry: Any) -> tuple[Any, ...]:
    """The numbers in a dict, with each tensor's count of writes in its place."""
    values = entry.values() if isinstance(entry, dict) else [entry]
    kinds = (torch.Tensor, int, float)
    return tuple(getattr(v, "_version", v) for v in values if isinstance(v, kinds))
