"""The files that commands write. A command replaces only its own earlier output."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gradgate._log.format import check_header

_HEAD_BYTES = 2**20  # more than any list of findings, and than a page up to its title
_PAGE_START = re.compile(
    rb"<!doctype html>\s*<html[^>]*>\s*<head>\s*(<meta[^>]*>\s*)*<title>[^<]* gradgate report<"
)


def _is_findings(head: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        found = json.loads(head)
        return isinstance(found, list) and all(
            isinstance(each, dict) and each.keys() == {"code", "message", "where"} for each in found
        )
    return False


def _is_log(head: bytes) -> bool:
    with suppress(ValueError):
        check_header(head.decode("utf-8-sig", "replace").lstrip().partition("\n")[0])
        return True
    return False


class FileKind(NamedTuple):
    name: str
    is_replaceable: Callable[[bytes], object]
    """Judges a file by its first bytes."""


PAGE = FileKind("a page of gradgate report", _PAGE_START.match)
FINDINGS = FileKind("a list of findings", _is_findings)
NEW_LOG = FileKind("a log", lambda head: _is_log(head) and len(head.strip().splitlines()) == 1)


class Output(NamedTuple):
    """A path that a command is to write, with the option that named it."""

    path: Path
    option: str
    kind: FileKind

    def check(self, inputs: Iterable[str | Path] = (), noun: str = "file") -> None:
        """Raise unless writing destroys nothing. No file is made or changed."""
        path = self.path
        if path.is_char_device() or path.is_fifo():
            return
        for other in inputs:
            if _is_same(path, other):
                raise self._refusal(f"it is named twice, and would overwrite the {noun} {other}")
        if self.stream() is not None and self.kind is not NEW_LOG:  # a log opens its path itself
            return
        if os.path.exists(path):
            is_writable = path.is_file() and os.access(path, os.W_OK)
        else:
            target = Path(os.path.realpath(path))  # a loop of links is still a link here
            is_writable = target.parent.is_dir() and os.access(target.parent, os.W_OK)
            is_writable &= not target.is_symlink()
        if not is_writable:
            raise OSError(
                f"Cannot write {path}. Give {self.option} a writable file in a directory that "
                "exists."
            )
        with suppress(FileNotFoundError), path.open("rb") as file:
            if (head := file.read(_HEAD_BYTES)) and not self.kind.is_replaceable(head):
                raise self._refusal(
                    "it holds the log of a run" if _is_log(head) else f"it is not {self.kind.name}"
                )

    def write(self, text: str, at_once: bool = False) -> None:
        """Check again, as the file may have changed since the start, and write.

        ``at_once`` replaces the file in one move, so that a browser never loads half a page.
        """
        self.check()
        if (stream := self.stream()) is not None:
            with open(stream, "wb", closefd=False) as file:
                file.write(text.encode())
        elif not at_once or (self.path.exists() and not self.path.is_file()):
            self.path.write_bytes(text.encode())
        else:
            target = self.path.resolve()
            partial = target.with_name(f".{target.name}.{os.getpid()}")
            try:
                partial.write_bytes(text.encode())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)

    def stream(self) -> int | None:
        """1 or 2 if the path is standard output or error, whose file a new ``open`` would empty."""
        for descriptor in (1, 2):
            with suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), self.path.stat()):
                    return descriptor
        return None

    def _refusal(self, why: str) -> FileExistsError:
        return FileExistsError(
            f"{self.path} is left as it is, since {why}. Give {self.option} a path of its own."
        )


def _is_same(path: Path, other: str | Path) -> bool:
    try:
        return path.samefile(other)
    except OSError:
        return os.path.realpath(path) == os.path.realpath(other)
