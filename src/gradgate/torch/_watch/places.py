"""Where in the user's program something happened."""

from __future__ import annotations

import os
import re
import sys
from types import FrameType
from typing import Any, NamedTuple

from gradgate._core.installed import is_installed
from gradgate.torch._watch import private

_PLUMBING = {"torch", "gradgate", *sys.stdlib_module_names}
_GATE = tuple(f"gradgate.torch.{name}." for name in ("_gate", "_distributed", "_guards", "_hosts"))
TRAINERS = {
    "lightning.pytorch.trainer.trainer": "Lightning",
    "pytorch_lightning.trainer.trainer": "Lightning",
    "transformers.trainer": "Transformers",
}
_FRAME = re.compile(r'\s*File "(.*)", line (\d+), in (.*)')
_PLUMBING_FOLDERS = tuple(
    os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in ("torch", "gradgate")
)
_TRAINER_FILE = re.compile(r"(transformers|lightning|lightning.pytorch).(trainer|loops)")


class CodePlace(NamedTuple):
    where: str
    """The innermost ``file:line`` of the user's own code."""
    site: int
    """Equal for two calls that came through the same lines of it."""
    in_gate: bool
    in_trainer: bool
    """Whether that line only starts a trainer, which has done the rest."""


def here() -> CodePlace:
    """If all of the program is installed, as under ``-m``, the user's code is all but PyTorch."""
    own: list[tuple[str, int]] = []
    installed, in_gate, in_trainer = [], False, False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        in_trainer = in_trainer or (module in TRAINERS and not own)
        in_gate = in_gate or module.startswith(_GATE)
        package = module.partition(".")[0]
        if package not in ("torch", "gradgate") and not is_installed(file):
            own.append((file, frame.f_lineno))
        elif package not in _PLUMBING:
            installed.append((file, frame.f_lineno))
        frame = frame.f_back
    lines = own or installed or [("<unknown>", 0)]
    return CodePlace("{}:{}".format(*lines[0]), hash(tuple(lines)), in_gate, in_trainer)


def line_of(node: Any) -> str | None:
    """The line that made a node in a traced pass: the user's, or else a library's model's."""
    frames = []
    for text in reversed(private.traceback_of(node)):
        if (frame := _FRAME.match(text)) and not frame[1].startswith(_PLUMBING_FOLDERS):
            if is_installed(frame[1]) and _TRAINER_FILE.search(frame[1]):
                break
            frames.append(frame)
    frames.sort(
        key=lambda frame: (is_installed(frame[1]), is_installed(frame[1]) and frame[3] != "forward")
    )
    return f"{frames[0][1]}:{frames[0][2]}" if frames else None
