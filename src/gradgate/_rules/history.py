"""Helpers for the rules that keep statistics of past norms."""

from __future__ import annotations

import math
from typing import Any

from gradgate._core.arrays import Array
from gradgate._core.rule import State


def is_informative(norms: Array) -> Array:
    """Which norms may enter a rule's statistics: those that are finite and above 0.

    A layer that was not used in an update has norm 0, and a threshold learned from that would clip
    its gradients to 0 from then on. A norm can be inf even for finite gradients, if it overflows.
    """
    return (norms > 0) & (norms < math.inf)


def update_if_informative(xp: Any, norm: Array, new: State, old: State) -> State:
    """The ``new`` state if the 0-d ``norm`` that it came from is informative, else ``old``."""
    informative = is_informative(norm)
    return {key: xp.where(informative, value, old[key]) for key, value in new.items()}


def shift_in(xp: Any, recent: Array, newest: Array) -> Array:
    """Drop the oldest entry of ``recent``, which is its first, and append the 0-d ``newest``."""
    return xp.concat([recent[1:], xp.reshape(newest, (1,))])


def clamp_max(xp: Any, values: Array, maximum: Array) -> Array:
    return xp.where(values > maximum, maximum, values)


def increment_up_to(xp: Any, count: Array, maximum: int) -> Array:
    """``count + 1``, capped at ``maximum`` because a float32 cannot count beyond 2**24."""
    return xp.where(count < maximum, count + 1, count)
