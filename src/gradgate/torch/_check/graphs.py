"""The base of the checks that look for a pattern in a loss's graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradgate.torch._check.base import Check
from gradgate.torch._check.findings import Finding
from gradgate.torch._gradients.sampling import is_sampled
from gradgate.torch._passes.nodes import RESHAPES, inputs, kind
from gradgate.torch._watch.events import Backward
from gradgate.torch._watch.places import line_of
from gradgate.torch._watch.watcher import Watcher

_MOST_SITES = 64
MOVES = RESHAPES | {"Slice", "Transpose", "Permute", "T", "_DDPSink"}
MOVES |= {"Select", "Index", "Resize", "Stack", "Cat"}
"""Operators that change no value."""


@dataclass
class _LinePasses:
    passes: int = 0
    looks: int = 0
    hits: int = 0
    finding: Finding | None = None
    has_line: bool = False


class GraphCheck(Check):
    """It looks at a few passes from each line. Most of those must show the pattern."""

    def __init__(self, watcher: Watcher) -> None:
        self._sites: dict[int, _LinePasses] = {}

    def look(self, nodes: Sequence[Any]) -> tuple[Any, str, str] | None:
        """The node at fault, the evidence and the fix."""
        raise NotImplementedError

    def before_backward(self, backward: Backward, nodes: Sequence[Any]) -> None:
        if backward.place.site not in self._sites and len(self._sites) == _MOST_SITES:
            return
        site = self._sites.setdefault(backward.place.site, _LinePasses())
        site.passes += 1
        if not is_sampled(site.passes - 1):
            return
        site.looks += 1
        if (found := self.look(nodes)) is not None:
            site.hits += 1
            if not site.has_line:
                line = line_of(found[0])
                site.finding = self._found(line or backward.place.where, *found[1:])
                site.has_line = line is not None
                self.wants_lines = line is None

    def finding(self, updates: int) -> Finding | None:
        return next((s.finding for s in self._sites.values() if 2 * s.hits > s.looks), None)


def source_of(node: Any) -> Any:
    """The node that computed this one's first input, whatever has reshaped it since."""
    below = next(iter(inputs(node)), None)
    while kind(below) in MOVES and len({kind(each) for each in inputs(below)}) == 1:
        below = inputs(below)[0]
    return below
