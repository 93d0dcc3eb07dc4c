"""Where in the user's program something happened."""

from __future__ import annotations

import sys
from types import FrameType
from typing import NamedTuple

from gradgate._core.installed import is_installed

_PLUMBING = {"torch", "gradgate", *sys.stdlib_module_names}
_GATE = tuple(f"gradgate.torch.{name}." for name in ("_gate", "_distributed", "_guards", "_hosts"))


class Place(NamedTuple):
    where: str
    """The innermost ``file:line`` of the user's own code."""
    site: int
    """Equal for two calls that came through the same lines of it."""
    in_gate: bool


def here() -> Place:
    """If all of the program is installed, as under ``-m``, the user's code is all but PyTorch."""
    own, installed, in_gate = [], [], False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        if module == "gradgate._cli.script":  # beyond it is only the launcher
            break
        in_gate = in_gate or module.startswith(_GATE)
        package = module.partition(".")[0]
        if package not in ("torch", "gradgate") and not is_installed(file):
            own.append((file, frame.f_lineno))
        elif package not in _PLUMBING:
            installed.append((file, frame.f_lineno))
        frame = frame.f_back
    lines = own or installed or [("<unknown>", 0)]
    return Place("{}:{}".format(*lines[0]), hash(tuple(lines)), in_gate)
