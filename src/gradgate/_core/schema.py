"""Checking a stored state down to its last key, before any of it is used."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

INTEGER, NUMBER = Integral, Real


class OrNone(NamedTuple):
    """A value of this schema, or None."""

    schema: Any


class Values(NamedTuple):
    """A dict with any keys, whose values are all of this schema."""

    schema: Any


def check(value: Any, schema: Any, path: str = "state") -> None:
    """Raise a ``ValueError`` that gives the place where ``value`` departs from ``schema``.

    A schema is a type, a dict of the keys that must be there with their schemas, a list that holds
    the schema of all items, an ``OrNone`` or a ``Values``.
    """
    if isinstance(schema, OrNone):
        if value is not None:
            check(value, schema.schema, path)
    elif isinstance(schema, Values):
        check(value, Mapping, path)
        for key, item in value.items():
            check(item, schema.schema, f"{path}[{key!r}]")
    elif isinstance(schema, dict):
        check(value, Mapping, path)
        if missing := [key for key in schema if key not in value]:
            raise damaged(f"{path} lacks {missing}")
        for key, inner in schema.items():
            check(value[key], inner, f"{path}[{key!r}]")
    elif isinstance(schema, list):
        check(value, list | tuple, path)
        for index, item in enumerate(value):
            check(item, schema[0], f"{path}[{index}]")
    elif not isinstance(value, schema):
        raise damaged(f"{path} cannot be a {type(value).__name__}")


def damaged(problem: str) -> ValueError:
    return ValueError(f"This state dict is damaged: {problem}. Load it whole, as it was saved.")
