"""``gradgate diff``."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys
import textwrap
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from gradgate._cli.commands import runnable
from gradgate._cli.options import output, positive
from gradgate._diff import recording
from gradgate._diff.comparison import Judgement
from gradgate._diff.plan import Live, Recorded, judge
from gradgate._diff.wording import does_not_repeat
from gradgate._log.outputs import FileKind

_UPDATES, _FAILED = 10, 2
_STATUS = {"same": 0, "differs": 1, "incomparable": _FAILED}
_KEYS = ("verdict", "message", "update", "cause", "factor", "tensors")
_HEAD_BYTES, _WIDTH = 512, 100


def _is_verdict(head: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(found := json.loads(head), dict) and found.keys() == set(_KEYS)
    return False


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "diff",
        help="say whether two commands train alike, and if not, why",
        usage="%(prog)s [--updates N] [--json FILE] A B\n"
        "       %(prog)s --record FILE [--updates N] A",
        description="Say whether two commands train alike over their first updates, and if not, "
        "name the first thing that differs. Each command runs more than once, with "
        "all its side effects. Some of those runs train on altered weights or random draws, "
        "so point the commands away from checkpoints and logs that you want to keep.",
        epilog="The exit status is 0 if they train alike, 1 if they differ, and 2 if a command "
        "failed or the runs cannot be compared.",
    )
    add = parser.add_argument
    verdict = partial(output, "--json", FileKind("a verdict of gradgate diff", _is_verdict))
    record = partial(output, "--record", FileKind("a recording", recording.is_recording))
    add("--updates", type=positive, metavar="N", help="how many (default: 10, or a recording's)")
    add("--json", type=verdict, metavar="FILE", help="write the verdict to this file")
    add("--record", type=record, metavar="FILE", help="record A in this file, to compare later")
    add("runs", nargs="+", metavar="A B", help="each a shell command in quotes, or a recording")
    parser.set_defaults(run=partial(_run, parser))


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    texts, target = arguments.runs, arguments.record or arguments.json
    if arguments.record and (len(texts) != 1 or arguments.json):
        parser.error("--record takes one command, in quotes, and no --json.")
    if not arguments.record and len(texts) != 2:
        parser.error("name two commands or recordings. Put each command in quotes.")
    try:
        given = [_recording(text) or _shell_line(text) for text in texts]
        if arguments.record and not isinstance(given[0], str):
            raise ValueError(f"{texts[0]} is a recording already. Give --record a command.")
        updates = _updates(arguments.updates, texts, given)
        if target:
            target.check(word for text in texts for word in text.split() if os.path.isfile(word))
        return _carry_out(given, updates, arguments)
    except (ImportError, OSError, ValueError) as error:  # status 1 would say that they differ
        print(f"gradgate diff: {error}", file=sys.stderr)
        return _FAILED


def _carry_out(given: list[Any], updates: int, arguments: argparse.Namespace) -> int:
    from gradgate._diff.command import FailedError, Interrupted, run_command  # needs [torch]

    sources: list[Any] = [
        Live(partial(run_command, name, each), updates) if isinstance(each, str) else Recorded(each)
        for name, each in zip("AB", given, strict=False)
    ]
    try:
        if arguments.record:
            made = sources[0].recording()
            if made.plain.varies_in:
                raise FailedError(does_not_repeat("A", made.plain.varies_in))
            arguments.record.write(recording.as_text(made), at_once=True)
            count = len(made.plain.updates)
            print(
                f"gradgate diff: {arguments.record.path} holds updates 0 to {count - 1}.",
                file=sys.stderr,
            )
            return 0
        verdict = judge(sources[0], sources[1], updates)
        shown = textwrap.fill(
            verdict.message, _WIDTH, break_on_hyphens=False, break_long_words=False
        )
    except FailedError as error:
        verdict = Judgement("incomparable", shown := str(error))
    except Interrupted as interrupted:
        return 128 + int(interrupted.args[0])
    with suppress(BrokenPipeError):
        has_output = arguments.json is not None and arguments.json.stream() == 1
        print(shown, file=sys.stderr if has_output else sys.stdout, flush=True)
    if arguments.json:
        arguments.json.write(json.dumps({k: getattr(verdict, k) for k in _KEYS}, indent=2) + "\n")
    return _STATUS[verdict.verdict]


def _recording(text: str) -> recording.Recording | None:
    if not os.path.isfile(text):
        return None
    with open(text, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if recording.is_recording(head):
        return recording.read(Path(text))
    if not (text.endswith((".py", ".sh")) or head.startswith(b"#!") or os.access(text, os.X_OK)):
        raise ValueError(f"{text} is neither a recording nor a program. Make one with --record.")
    return None


def _shell_line(text: str) -> str:
    """A line may begin with a script, as the words of ``gradgate check`` may."""
    if not text.strip():
        raise ValueError("a command is empty.")
    first = text if os.path.isfile(text) else text.split()[0]
    if not os.path.isfile(first) or not (first == text or first.endswith((".py", ".sh"))):
        return text
    return shlex.join(runnable([first])) + text.lstrip().removeprefix(first)


def _updates(asked: int | None, texts: list[str], given: list[Any]) -> int:
    held = {
        t: each.updates for t, each in zip(texts, given, strict=True) if not isinstance(each, str)
    }
    for text, count in held.items():
        if asked is not None and asked > count:
            raise ValueError(
                f"{text} was recorded with --updates {count}. Ask for no more, or record it again."
            )
    return asked or min(held.values(), default=_UPDATES)
