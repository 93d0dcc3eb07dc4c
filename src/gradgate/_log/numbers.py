"""Checking the numbers that a user adds to a step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gradgate._core.record import Record
from gradgate._log.format import GATES_FILL, KEYS, LATER_KEYS, USERS_MAY_FILL

_TAKEN = frozenset({*KEYS, "numbers"}).difference(LATER_KEYS)


def checked_numbers(numbers: Mapping[str, Any], record: Record, of_gate: bool) -> dict[str, float]:
    """``numbers`` as Python's own, less those that are None."""
    for name in numbers:
        is_filled = getattr(record, name, None) is not None or (of_gate and name in GATES_FILL)
        if name in record.metrics or (name in _TAKEN and (is_filled or name not in USERS_MAY_FILL)):
            raise ValueError(
                f"The log has {name!r} of its own for this step. Give your number another name, "
                f"such as my_{name}=."
            )
    return {name: _number(name, value) for name, value in numbers.items() if value is not None}


def _number(name: str, value: Any) -> float:
    try:
        # float() warns of a tensor that requires grad, and would lose an integer's type.
        item = value.item() if hasattr(value, "item") else value
        if isinstance(item, str | bytes):
            raise TypeError
        return item if type(item) in (int, bool) and abs(item) < 2**63 else float(item)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        shape = getattr(value, "shape", None)
        given = f"a {type(value).__name__}" + (f" of shape {tuple(shape)}" if shape else "")
        raise TypeError(
            f"{name}= must be one real number, such as a float or a tensor of one element, not "
            f"{given}. Give each number a name of its own."
        ) from None
