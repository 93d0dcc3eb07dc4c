"""``gradgate check``."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from gradgate._cli import script
from gradgate._log.outputs import FINDINGS, NEW_LOG, Kind, Output
from gradgate._log.writer import Log

if TYPE_CHECKING:
    from gradgate.torch._check.session import Session

_CLEAN, _FOUND, _FAILED = 0, 1, 2


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="run a PyTorch script, and find the silent bugs in its training loop",
        usage="%(prog)s [--json FILE] [--log FILE] [--updates N] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a PyTorch script as python would, and find the silent bugs in its loop.",
        epilog="The exit status is 0 with no finding, 1 with some, and 2 if the script failed or "
        "never stepped.",
    )
    add = parser.add_argument
    findings, log = partial(_output, "--json", FINDINGS), partial(_output, "--log", NEW_LOG)
    add("--json", type=findings, metavar="FILE", help="write the findings to this file")
    add("--log", type=log, metavar="FILE", help="write a log for `gradgate report`")
    add("--updates", type=_positive, metavar="N", help="end the script after N updates")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("command", nargs=argparse.REMAINDER, help="the script or the module, and its arguments")
    parser.set_defaults(run=partial(_run, parser))


def _output(option: str, kind: Kind, text: str) -> Output:
    return Output(Path(text).absolute(), option, kind)  # the script may change its directory


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1.")
    return int(text)


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        parser.error("name a script, or a module after -m.")
    if not (arguments.is_module or os.path.exists(command[0])):
        parser.error(f"there is no file {command[0]!r}. Name the script itself, without `python`.")
    # Every rank checks, so that none starts the script and waits for one that has refused.
    inputs: list[str | Path] = [word for word in command if os.path.isfile(word)]
    for output in filter(None, (arguments.json, arguments.log)):
        try:
            output.check(inputs)
        except OSError as error:
            parser.error(str(error))
        inputs.append(output.path)
    leads = os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"
    sessions: list[Session] = []

    def start() -> None:
        from gradgate.torch._check.session import Session

        sessions.append(Session(log, arguments.updates, script.Stopped))
        sessions[0].__enter__()

    stdout = sys.stdout  # the script may put something else there
    process, succeeded, interrupted = os.getpid(), False, False
    with ExitStack() as stack:
        try:
            log = stack.enter_context(Log(arguments.log.path)) if arguments.log and leads else None
        except (OSError, RuntimeError, ValueError) as error:
            parser.error(str(error))
        # PyTorch reads OMP_NUM_THREADS and the like as it is imported, and scripts set them first.
        with script.after_import("torch", start):
            try:
                succeeded = script.run(command[0], command[1:], arguments.is_module)
            except KeyboardInterrupt:
                interrupted = True
        if os.getpid() != process:  # a child that the script forked
            return _CLEAN if succeeded else _FAILED
        for session in sessions:
            leads = leads and session.ranks.rank == 0
            session.finish(waits=succeeded and leads)
    findings = sessions[0].findings if sessions else None
    if leads:
        never = "gradgate check: the script never imported PyTorch, so nothing was checked."
        _say(f"\n{never if findings is None else findings}", stdout)
        if arguments.json:
            listed = list(map(dataclasses.asdict, findings or ()))
            try:
                arguments.json.write(json.dumps(listed, indent=2) + "\n")
            except OSError as error:
                print(f"gradgate check: {error}", file=sys.stderr)
                succeeded = False
    if interrupted:
        raise KeyboardInterrupt
    if not leads:  # a launcher would answer a rank's bad status by killing the one that prints
        return _CLEAN if succeeded else _FAILED
    if not succeeded or findings is None or not findings.updates:
        return _FAILED
    return _FOUND if findings else _CLEAN


def _say(text: str, stdout: TextIO) -> None:
    """The script may have closed the stream, or detached its buffer to wrap it anew."""
    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()  # its own last lines come first
    for stream in (stdout, sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            print(text, file=stream, flush=True)
            return
