"""Argument validation. Each check returns the value as a plain Python type."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_TEXT_IN_YAML = re.compile(r"[-+]?(inf|[\d.]+e[-+]?\d+)", re.IGNORECASE)
_YAML_HINT = " YAML reads that as text: write infinity as .inf, and an exponent as in 1.0e-3."


def is_boolean(value: Any) -> bool:
    return isinstance(value, bool) or "bool" in str(getattr(value, "dtype", ""))


def number(name: str, value: Any) -> float:
    """Any real number but NaN. A framework's scalar counts as one; text and booleans do not."""
    try:
        if isinstance(value, (str, bytes)) or is_boolean(value):
            raise TypeError
        result = float(value)
    except (TypeError, ValueError, RuntimeError):
        hint = _YAML_HINT if isinstance(value, str) and _TEXT_IN_YAML.fullmatch(value) else ""
        raise TypeError(f"{name} must be a number, such as 1.0, not {value!r}.{hint}") from None
    if math.isnan(result):
        raise ValueError(f"{name} is NaN. Pass a number.")
    return result


def limit(name: str, value: Any) -> float:
    """A clipping threshold: 0 or more, where inf never clips."""
    result = number(name, value)
    if result < 0:
        raise ValueError(f"{name} must be 0 or more, not {result}. To never clip, pass inf.")
    return result


def positive(name: str, value: Any) -> float:
    result = number(name, value)
    if not 0 < result < math.inf:
        raise ValueError(f"{name} must be finite and above 0, not {result}.")
    return result


def between(name: str, value: Any, low: float, high: float) -> float:
    result = number(name, value)
    if not low <= result <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {result}.")
    return result


def bounds(lower: Any, upper: Any) -> tuple[float, float]:
    low, high = number("lower", lower), number("upper", upper)
    if low > high:
        raise ValueError(f"lower ({low}) is above upper ({high}). Swap them.")
    if low == math.inf or high == -math.inf:
        raise ValueError(
            f"The bounds {low} and {high} would make every element infinite. "
            "Leave a side open with lower=-inf or upper=inf."
        )
    return low, high


def order(name: str, value: Any) -> float:
    """The order of a norm: a number above 0, inf, or the string ``"inf"``."""
    result = math.inf if isinstance(value, str) and value == "inf" else number(name, value)
    if result <= 0:
        raise ValueError(f"{name} must be above 0, or inf, not {result}. The usual norm is 2.")
    return result


def integer(name: str, value: Any, least: int | None = None) -> int:
    try:
        if is_boolean(value):
            raise TypeError
        result = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if least is not None and result < least:
        raise ValueError(f"{name} must be {least} or more, not {result}.")
    return result


def choice(name: str, value: T, *options: T) -> T:
    if value not in options:
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))}, not {value!r}.")
    return value


def stored(state: Any, kind: str, version: int, *keys: str) -> None:
    """Check that ``state`` is a complete state dict of this ``kind``, in a supported version."""
    found = state.get("format") if isinstance(state, Mapping) else None
    if found != kind:
        what = f"one of a {found}" if found else "something else"
        raise ValueError(f"Expected what {kind}.state_dict() returns, but this is {what}.")
    if isinstance(state.get("version"), int) and state["version"] > version:
        raise ValueError(
            f"This state dict has format version {state['version']}, and this gradgate reads up "
            f"to {version}. Upgrade gradgate to load it."
        )
    if missing := [key for key in ("version", *keys) if key not in state]:
        raise ValueError(f"This {kind} state dict lacks {missing}. Load it whole, as it was saved.")
