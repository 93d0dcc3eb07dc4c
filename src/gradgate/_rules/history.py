"""What the rules that learn from past norms have in common."""

from __future__ import annotations

import math
from typing import Any

from gradgate._core.arrays import Array
from gradgate._core.rule import State


def telling(norms: Array) -> Array:
    """Which norms may enter a rule's statistics.

    0 is the norm of a layer that sat an update out, and a limit learnt from it would never let the
    layer in again. Finite gradients can have a norm that is too great for a float.
    """
    return (norms > 0) & (norms < math.inf)


def learnt(xp: Any, norm: Array, new: State, old: State) -> State:
    """The ``new`` state if the 0-d ``norm`` that went into it is telling, else the ``old``."""
    tells = telling(norm)
    return {key: xp.where(tells, value, old[key]) for key, value in new.items()}


def pushed(xp: Any, recent: Array, newest: Array) -> Array:
    """``recent`` without its first entry, and with the 0-d ``newest`` at its end."""
    return xp.concat([recent[1:], xp.reshape(newest, (1,))])


def at_most(xp: Any, values: Array, most: Array) -> Array:
    return xp.where(values > most, most, values)


def counted(xp: Any, count: Array, most: int) -> Array:
    """One more, up to ``most``: a count that went on for ever would outgrow a float32."""
    return xp.where(count < most, count + 1, count)
