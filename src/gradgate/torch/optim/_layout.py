"""Where each of an optimizer's parameters stands, kept until the groups change."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from gradgate._core.names import Names
from gradgate.torch._gradients.collect import named_parameters
from gradgate.torch.optim._collector import Collector
from gradgate.torch.optim._options import Group
from gradgate.torch.optim._plan import Planner


class Layout(NamedTuple):
    """The distinct parameters of all groups."""

    listed: list[list[Tensor]]
    names: Names
    parameters: list[Tensor]
    members: list[range]
    """For each group, the places of its parameters."""
    planners: list[Planner]
    collector: Collector

    @classmethod
    def of(cls, groups: Sequence[Group]) -> Layout:
        listed = [list(group["params"]) for group in groups]
        names, parameters = named_parameters(list(_with_names(groups)))
        ends = [0]
        seen: set[int] = set()
        for held in listed:
            seen.update(map(id, held))
            ends.append(len(seen))
        members = list(map(range, ends, ends[1:]))
        return cls(listed, names, parameters, members, [Planner() for _ in listed], Collector())

    def describes(self, groups: Sequence[Group]) -> bool:
        listed = [group["params"] for group in groups]
        return list(map(len, listed)) == list(map(len, self.listed)) and all(
            all(map(operator.is_, *pair)) for pair in zip(listed, self.listed, strict=True)
        )


def _with_names(groups: Sequence[Group]) -> Iterator[Tensor | tuple[str, Tensor]]:
    for group in groups:
        names, parameters = group.get("param_names", ()), group["params"]
        named = len(names) == len(parameters)  # not so, once a wrapper has swapped them
        yield from zip(names, parameters, strict=True) if named else parameters
