"""From the words that a user has typed to a command that can be run."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Sequence

_PYTHON_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz", ".zip")


def runnable(words: Sequence[str], is_module: bool = False) -> list[str]:
    """A Python script or module runs in this Python, and any other program as a shell finds it."""
    if is_module:
        return [sys.executable, "-m", *words]
    name, *arguments = words
    if name.endswith(".ipynb"):
        raise ValueError(
            f"{name} is a notebook. Put `with gradgate.torch.check() as findings:` around its "
            f"loop, or name a command that runs it: -- jupyter execute {shlex.quote(name)}"
        )
    if name.endswith(_PYTHON_SUFFIXES) and os.path.exists(name):
        return [sys.executable, *words]
    interpreter = _interpreter(name) if os.path.isfile(name) else None
    if interpreter:
        # A console script names its own Python by a full path, and another script any Python.
        is_any_python = interpreter[0].endswith("/env") and "python" in interpreter[-1]
        return [sys.executable, *words] if is_any_python else [*interpreter, *words]
    # This Python's own programs are found even if its environment is not active.
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    if program := shutil.which(name, path=path):
        return [program, *arguments]
    if os.path.exists(name):  # a script with no suffix, or a folder with a __main__.py
        return [sys.executable, *words]
    raise ValueError(
        f"there is no file or program {name!r}. Give each word of the command by itself, and put "
        "a shell's syntax inside sh -c '…'."
    )


def _interpreter(path: str) -> list[str] | None:
    with open(path, "rb") as file:
        first_line = file.readline(512)
    if first_line.startswith(b"#!"):
        return os.fsdecode(first_line[2:]).strip().split(None, 1)
    return [shutil.which("bash") or "sh"] if path.endswith(".sh") else None
