"""Python's side of what a pass may change, as steps that put it back."""

from __future__ import annotations

import inspect
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from gradgate.torch._diagnosis import _private

_LARGEST_TABLE = 1000
"""A container with more items is data, such as a vocabulary, and not a record of the run."""


def variable_steps(function: Any) -> Iterator[Callable[[], object]]:
    """For the generators that a function names, and the tensors that it carries between calls."""
    if not inspect.isfunction(function := getattr(function, "__func__", function)):
        return
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it has no value yet
            yield from _one_variable(cell.cell_contents, partial(setattr, cell, "cell_contents"))
    names = function.__globals__
    for name in names.keys() & function.__code__.co_names:
        yield from _one_variable(names[name], partial(names.__setitem__, name))


def _one_variable(value: Any, assign: Callable[[Any], object]) -> Iterator[Callable[[], object]]:
    yield from _generator_steps(value)
    if isinstance(value, list | dict) and len(value) <= _LARGEST_TABLE:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from (
            partial(_put_back, value, key, item) for key, item in items if _is_carried(item)
        )
    elif _is_carried(value):
        yield partial(assign, value)


def _is_carried(value: Any) -> bool:
    """A tensor, or a tuple of them as an LSTM's state is."""
    return all(map(torch.is_tensor, value if isinstance(value, tuple) and value else [value]))


def _put_back(container: Any, key: Any, item: Any) -> None:
    with suppress(IndexError):
        container[key] = item


def _generator_steps(value: Any) -> Iterator[Callable[[], object]]:
    if isinstance(value, np.random.Generator):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, np.random.RandomState):
        yield partial(value.set_state, value.get_state())
    elif type(value) is random.Random:
        yield partial(value.setstate, value.getstate())


def _record_steps(value: Any) -> Iterator[Callable[[], object]]:
    """For a small object of the user's, such as a running mean: its numbers and its tensors."""
    if not (callable(value) or inspect.ismodule(value) or isinstance(value, torch.Tensor)):
        fields = getattr(value, "__dict__", {})
        plain = {
            k: v for k, v in fields.items() if isinstance(v, int | float | torch.Tensor | None)
        }
        if plain:
            yield partial(fields.update, plain)


def attribute_steps(owner: object) -> Iterator[Callable[[], object]]:
    attributes = vars(owner)
    tensors = []
    if isinstance(owner, torch.nn.Module):
        tensors = [*owner.parameters(recurse=False), *owner.buffers(recurse=False)]
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            return  # it stays initialized
    yield partial(_refill, attributes, dict(attributes))
    for name, value in attributes.items():
        # FSDP swaps the parameters as it needs, and our own hooks come and go.
        if name not in ("_parameters", "_modules") and "hook" not in name:
            yield from _container_steps(value, depth=3)
            yield from _generator_steps(value)
            if isinstance(owner, torch.nn.Module) and not name.startswith("_"):
                yield from _record_steps(value)
    for tensor in tensors:
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
            yield partial(_point_back, tensor, tensor.data)


def _container_steps(value: Any, depth: int) -> Iterator[Callable[[], object]]:
    if isinstance(value, list | deque):
        yield partial(_refill, value, list(value))
    elif isinstance(value, dict) and depth and len(value) <= _LARGEST_TABLE:
        yield partial(_refill, value, dict(value))
        for item in value.values():
            yield from _container_steps(item, depth - 1)


def _refill(container: Any, items: Any) -> None:
    """One that is unchanged is left alone, as it may be of a class that allows no writes."""
    if isinstance(container, dict):
        same = container.keys() == items.keys() and all(container[k] is v for k, v in items.items())
    else:
        same = len(container) == len(items) and all(
            now is then for now, then in zip(container, items, strict=True)
        )
    if not same:
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(items)


def _point_back(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """``tensor.data = ...`` is no operator, so the dispatcher does not see it."""
    if _private.storage_of(tensor) is not _private.storage_of(data):
        tensor.data = data
