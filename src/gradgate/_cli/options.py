"""The kinds of option that several commands have."""

from __future__ import annotations

import argparse
from pathlib import Path

from gradgate._log.outputs import FileKind, Output


def output(option: str, kind: FileKind, text: str) -> Output:
    return Output(Path(text).absolute(), option, kind)  # a process may change its directory


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1.")
    return int(text)
