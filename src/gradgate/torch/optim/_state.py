"""Each parameter's state, under PyTorch's keys."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch
from torch import Tensor

from gradgate.torch._rounding.pieces import COMPENSATION
from gradgate.torch.optim import _graphs
from gradgate.torch.optim._formulas import Formula
from gradgate.torch.optim._rows import Rows

COUNT = "step"
_IS_CPU = attrgetter("is_cpu")


def rows_of(
    parameters: Sequence[Tensor],
    grads: Sequence[Tensor],
    state: Mapping[Tensor, dict[str, Any]],
    formula: Formula,
    kahan: bool,
    first: int,
) -> Rows:
    """The parameters with their gradients and state. Whatever state they lack is made.

    ``first`` is the number of parameters with gradients in the groups before theirs.
    """
    keys = (*formula.moments, *([COUNT] if formula.counts else []))
    # `state` makes an entry for each parameter that it is asked for, and plain SGD has none.
    states = _entries(parameters, state, first) if keys else []
    try:
        columns = [list(map(itemgetter(key), states)) for key in keys]
        # PyTorch loads the counts onto the CPU.
        complete = parameters[0].is_cpu or not (formula.counts and any(map(_IS_CPU, columns[-1])))
    except KeyError:
        complete = False
    if keys and not complete:
        for parameter, entry in zip(parameters, states, strict=True):
            _complete(parameter, entry, formula)
        columns = [list(map(itemgetter(key), states)) for key in keys]
    counts = columns.pop() if formula.counts else None
    compensations = [compensation(p, state) for p in parameters] if kahan else None
    return Rows(parameters, grads, columns, compensations, counts)


def _entries(
    parameters: Sequence[Tensor], state: Mapping[Tensor, dict[str, Any]], first: int
) -> list[dict[str, Any]]:
    """A tensor's hash is computed in Python, so look first where the entries usually stand."""
    end = first + len(parameters)
    if end <= len(state) and all(map(is_, parameters, islice(state, first, end))):
        return list(islice(state.values(), first, end))
    return list(map(state.__getitem__, parameters))


def _complete(parameter: Tensor, state: dict[str, Any], formula: Formula) -> None:
    if formula.counts:
        if COUNT not in state:
            _graphs.refuse_new_state(parameter)
            # SGD's buffer may come without a count, and all that matters then is that it is not 0.
            state[COUNT] = torch.full((), formula.moments[0] in state, dtype=torch.float32)
        # On the weights' device, so that a skip can leave it unchanged with no wait.
        if state[COUNT].device != parameter.device:
            state[COUNT] = state[COUNT].to(parameter.device, non_blocking=not parameter.is_cpu)
    for key in formula.moments:
        if key not in state:
            state[key] = _zeros(parameter)


def compensation(parameter: Tensor, state: Mapping[Tensor, dict[str, Any]]) -> Any:
    if parameter.dtype.itemsize != 2:
        return None
    if COMPENSATION not in (entry := state[parameter]):
        entry[COMPENSATION] = _zeros(parameter)
    return entry[COMPENSATION]


def _zeros(parameter: Tensor) -> Tensor:
    _graphs.refuse_new_state(parameter)
    return torch.zeros_like(parameter)


def adopted(state: Mapping[str, Any]) -> dict[str, Any]:
    """One parameter's loaded state, from any version of PyTorch, in the form that is kept here."""
    converted = {key: value for key, value in state.items() if value is not None}
    for key, value in converted.items():
        if key == COUNT:
            converted[key] = torch.as_tensor(value).to(torch.float32, copy=True).reshape(())
        elif isinstance(value, Tensor) and value.layout != torch.strided:
            converted[key] = value.to_dense()  # SGD's buffer for a sparse gradient
    return converted
