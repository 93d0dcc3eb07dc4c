"""Counting updates where several optimizers take turns."""

from __future__ import annotations

from collections.abc import Sequence

import torch


class UpdateCounter:
    """An update ends when an optimizer that has stepped in it steps again.

    An optimizer is known by its parameters, as some loops make a new one for each step. One that
    comes new to a settled loop, with a pass of its own, begins another phase or another fold.
    """

    def __init__(self) -> None:
        self.applied = 0
        """The updates in which some optimizer has changed its weights."""
        self.decided = 0
        """Those and the skipped ones."""
        self._now: dict[tuple[int, ...], bool] = {}
        self._before: set[tuple[int, ...]] = set()

    def count(self, parameters: Sequence[torch.Tensor], skipped: bool, is_new: bool = False) -> int:
        """Note a step, and return the number of its update, skipped ones included."""
        if self.starts_another(parameters) or (is_new and self._before and self.is_whole):
            self._before, self._now = set(self._now), {}
            self.decided += 1
        self.applied += not skipped and not any(self._now.values())
        self._now[_key(parameters)] = not skipped
        return self.decided

    def starts_another(self, parameters: Sequence[torch.Tensor]) -> bool:
        return not self._now or _key(parameters) in self._now

    @property
    def is_whole(self) -> bool:
        """Whether every optimizer of the last update has stepped in this one."""
        return self._before <= self._now.keys()


def _key(parameters: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return tuple(map(id, [*parameters[:1], *parameters[-1:]]))
