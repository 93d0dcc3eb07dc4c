"""Numbers that are averaged beside the loss, and that nothing trains on."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from gradgate._log.format import KEYS
from gradgate.torch._gate.losses import loss_value
from gradgate.torch._gradients.collectives import gather_objects
from gradgate.torch._kernels.arrays import backend_on

Metrics: TypeAlias = dict[str, float | torch.Tensor]

SCHEMA = {"name": str, "pass": numbers.Integral, "value": numbers.Real, "ratio": numbers.Real}


class MetricTerm(NamedTuple):
    """One metric of one pass that has weight."""

    name: str
    place: int
    """That of the pass, in the window's weights."""
    value: float | torch.Tensor
    ratio: float | torch.Tensor
    """The pass's true weight over the one that the window has, which may be an estimate."""

    def stored(self) -> dict[str, Any]:
        value, ratio = float(self.value), float(self.ratio)
        return {"name": self.name, "pass": self.place, "value": value, "ratio": ratio}

    @classmethod
    def loaded(cls, stored: Mapping[str, Any]) -> MetricTerm:
        return cls(stored["name"], stored["pass"], stored["value"], stored["ratio"])


def checked_metrics(given: Any, losses: Collection[Any] = ()) -> Metrics:
    """Numbers, or copies on their devices. A metric that is None is left out."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(
            'The metrics must be a dict from names to numbers, such as {"accuracy": 0.5}, not '
            f"this {type(given).__name__}."
        )
    for name in given:
        if name in KEYS or name in losses:
            owner = "One of the losses" if name in losses else "A report or the log"
            raise ValueError(f"{owner} has {name!r} already. Give the metric another name.")
    return {name: _number(name, value) for name, value in given.items() if value is not None}


def _number(name: str, value: Any) -> float | torch.Tensor:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        value = torch.tensor(value.astype(np.float64))
    if isinstance(value, numbers.Real):
        return float(value)
    if not isinstance(value, torch.Tensor) or value.is_complex():
        raise TypeError(f"The metric {name!r} must be a real number, not a {type(value).__name__}.")
    if value.numel() != 1:
        raise ValueError(
            f"The metric {name!r} has the shape {tuple(value.shape)}. Pass one number: its mean."
        )
    return number if torch.is_tensor(number := loss_value(value)) else float(number)


def weighted_sums(terms: Sequence[MetricTerm], weights: Sequence[float], names: list[str]) -> Any:
    """For each name the sum of its weighted values, and then for each that of its weights.

    If any term is on a device, so is the result, and nothing has waited.
    """
    places = [names.index(term.name) for term in terms]
    places += [place + len(names) for place in places]
    columns = [term.value for term in terms], [term.ratio for term in terms]
    device = next((x.device for column in columns for x in column if torch.is_tensor(x)), None)
    sizes = [weights[term.place] for term in terms]
    if device is None:
        shares: list[Any] = [size * term.ratio for size, term in zip(sizes, terms, strict=True)]
        values: list[Any] = [
            s * term.value if s else 0.0 for s, term in zip(shares, terms, strict=True)
        ]
        return np.bincount(places, [*values, *shares], 2 * len(names)).tolist() if terms else []
    backend = backend_on(device)
    value, ratio = (
        torch.stack(list(map(backend.array, column)))
        if any(map(torch.is_tensor, column))
        else backend.array(column)
        for column in columns
    )
    share = ratio * backend.array(sizes)
    both = torch.cat([torch.where(share > 0, value * share, 0.0), share])
    # A product with a mask would spread one NaN, and index_add_ adds in no fixed order.
    is_of = backend.array(places)[None] == backend.array(list(range(2 * len(names))))[:, None]
    return torch.where(is_of, both, 0.0).sum(1)


def by_name(names: Sequence[str], sums: Any) -> dict[str, tuple[float, float]]:
    values = list(map(float, sums))
    return dict(zip(names, zip(values, values[len(names) :], strict=False), strict=False))


def over_ranks(ours: dict[str, tuple[float, float]], groups: Sequence[Any]) -> Any:
    """For metrics whose names not all ranks know yet."""
    for group in groups:
        every, ours = gather_objects(ours, group), {}
        for name, (total, weight) in (item for each in every for item in each.items()):
            before = ours.get(name, (0.0, 0.0))
            ours[name] = before[0] + total, before[1] + weight
    return ours
