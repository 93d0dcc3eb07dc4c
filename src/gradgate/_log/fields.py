"""Checking the fields of a record that has been read, and turning "NaN" back into a number."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from gradgate._log.format import KEYS, LATER_KEYS, USERS_MAY_FILL

_NONFINITE_STRINGS = ("NaN", "Infinity", "-Infinity")
_LAST_STEP = 2**48  # well within the integers that a float64, and so a chart's axis, holds exactly


def check_fields(record: dict[str, Any]) -> None:
    """Convert ``record`` in place, or raise a ``ValueError`` that names the field."""
    step = record.get("step")
    if type(step) is not int or not 0 <= step <= _LAST_STEP:
        raise _error("step", "a whole number from 0 to 2^48", step)
    for key, value in record.items():
        if value is not None and type(value) is not _PLAIN.get(key) and key in _CHECKS:
            record[key] = _CHECKS[key](key, value)
    if is_addition(record):
        return
    if (norm := record.get("norm")) is None or norm < 0:
        raise _error("norm", "a number" if norm is None else "0 or more", norm)
    if record.get("skipped") and record.get("reason") is None:
        raise _error("the reason of a skip", "a string", None)


def is_addition(record: Mapping[str, Any]) -> bool:
    """Whether the line only adds the user's numbers to a step that has been recorded."""
    return "norm" not in record and record.get("numbers") is not None


def brief(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else text[:40] + "..."


def _error(field: str, wanted: str, value: Any) -> ValueError:
    return ValueError(f"{field} must be {wanted}, not {brief(value)}.")


def _number(field: str, value: Any) -> float:
    if (
        type(value) is float
        or value in _NONFINITE_STRINGS
        or (type(value) is int and abs(value) < 1e308)
    ):
        return float(value)
    raise _error(field, "a number", value)


def _count(field: str, value: Any) -> int:
    if type(value) is not int or not 0 <= value <= _LAST_STEP:
        raise _error(field, "a whole number", value)
    return value


def _instance(kind: type, wanted: str) -> Callable[[str, Any], Any]:
    def check(field: str, value: Any) -> Any:
        if type(value) is not kind:
            raise _error(field, wanted, value)
        return value

    return check


_flag, _text = _instance(bool, "true or false"), _instance(str, "a string")
_list, _object = _instance(list, "a list"), _instance(dict, "an object")


def _list_of(item: Callable[[str, Any], Any]) -> Callable[[str, Any], list[Any]]:
    def check(field: str, value: Any) -> list[Any]:
        return [] if value == [] else [item(f"an item of {field}", x) for x in _list(field, value)]

    return check


def _named_numbers(field: str, value: Any) -> dict[str, float]:
    if set(map(type, _object(field, value).values())) == {float}:
        return value  # type: ignore[no-any-return]
    return {name: _number(f"{brief(name)} in {field}", x) for name, x in value.items()}


def _own_numbers(field: str, value: Any) -> dict[str, float]:
    """Integers and booleans keep their type."""
    if taken := _NEVER_OWN.intersection(_object(field, value)):
        raise _error(f"a name in {field}", "the user's own", min(taken))
    return {
        name: x if isinstance(x, int) and abs(x) < 1e308 else _number(brief(name), x)
        for name, x in value.items()
    }


_NEVER_OWN = frozenset(KEYS) - {*USERS_MAY_FILL, *LATER_KEYS}
_FLOATS = ("time", "lr", "loss", "weight", "loss_scale", "norm", "norm_after", "noise_scale")
_PLAIN: dict[str, type] = {**dict.fromkeys(_FLOATS, float), "clipped": bool, "skipped": bool}
"""A value of this type needs no further look, which is most of them."""
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(_FLOATS, _number),
    **dict.fromkeys(("clipped", "skipped"), _flag),
    **dict.fromkeys(("epoch", "drops", "recovered"), _count),
    **dict.fromkeys(("reason", "explanation_text"), _text),
    **dict.fromkeys(("nonfinite", "rules"), _list_of(_text)),
    **dict.fromkeys(("nonfinite_batches", "dropped"), _list_of(_count)),
    **dict.fromkeys(("lrs", "batch_norms"), _list_of(_number)),
    **dict.fromkeys(("losses", "metrics", "tensor_norms", "update_ratios"), _named_numbers),
    **dict.fromkeys(("peaks", "weight_norms"), _named_numbers),
    "lr_factor": _number,
    **dict.fromkeys(("explanation", "versions"), _object),
    "numbers": _own_numbers,
}
