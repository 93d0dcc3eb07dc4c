"""What a check gives back, and how it is printed."""

from __future__ import annotations

import os
import textwrap
from dataclasses import dataclass

from gradgate._log.wording import counted

_WIDTH = 96


@dataclass(frozen=True)
class Finding:
    """One fault of a loop. The lines of ``message`` are the evidence and the remedies."""

    code: str
    message: str
    where: str

    def __str__(self) -> str:
        lines = [_wrapped(line) for line in self.message.splitlines()]
        return "\n".join([f"{short(self.where)}: {self.code}", *lines])


class Findings(list[Finding]):
    """The findings, at most one for each code. Printed, it says what was seen and checked."""

    def __init__(self) -> None:
        super().__init__()
        self.updates = 0
        self.seen: list[str] = []
        """The lines that describe the loop."""
        self.unchecked: dict[str, str] = {}
        """The reason, for each code that could not be checked."""

    def __str__(self) -> str:
        found = counted(len(self), "finding") if self else "no findings"
        summary = [f"gradgate check: {found} in {counted(self.updates, 'update')}."]
        if not (self or self.updates):
            summary = ["gradgate check: nothing was checked."]
        summary += map(_wrapped, self.seen)
        codes_by_reason: dict[str, list[str]] = {}
        for code, reason in self.unchecked.items():
            codes_by_reason.setdefault(reason, []).append(code)
        for reason, codes in codes_by_reason.items():
            summary.append(_wrapped(f"Not checked: {', '.join(codes)} ({reason})."))
        return "\n\n".join([*map(str, self), "\n".join(summary)])


def short(where: str) -> str:
    """Relative to the working directory, if it lies in it."""
    return where.removeprefix(os.path.abspath("") + os.sep)


def _wrapped(line: str) -> str:
    return textwrap.fill(
        line,
        _WIDTH,
        initial_indent="  ",
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
