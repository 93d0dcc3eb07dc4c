"""``gradgate check``."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradgate._cli.commands import runnable
from gradgate._cli.options import output, positive
from gradgate._log.outputs import FINDINGS, NEW_LOG, Output
from gradgate._log.writer import Log

if TYPE_CHECKING:
    from gradgate._launch.launcher import Launched

_CLEAN, _FAILED = 0, 2
_NOTHING_SEEN = """gradgate check: no process was seen to import PyTorch, so nothing was checked.
  A command that sets PYTHONPATH must keep what is in it, as in PYTHONPATH=.:$PYTHONPATH."""


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="run a PyTorch script, and find the silent bugs in its training loop",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE | -- COMMAND) [ARGS ...]",
        description="Run a PyTorch script, or any command that starts one, and find the silent "
        "bugs in its loop. All the processes that it starts are watched.",
        epilog="The exit status is 0 with no finding, 1 with some, and 2 if the command failed "
        "or never stepped.",
    )
    add = parser.add_argument
    findings, log = partial(output, "--json", FINDINGS), partial(output, "--log", NEW_LOG)
    add("--json", type=findings, metavar="FILE", help="write the findings to this file")
    add("--log", type=log, metavar="FILE", help="write a log for `gradgate report`")
    add("--updates", type=positive, metavar="N", help="end all processes after N updates")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add(
        "command", nargs=argparse.REMAINDER, help="the script, module or command, and its arguments"
    )
    parser.set_defaults(run=partial(_run, parser))


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    from gradgate._launch.launcher import launch  # which needs the [torch] extra

    words = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not words:
        parser.error("name a script, a module after -m, or a command after --.")
    # Under `torchrun -m gradgate check`, each rank has a command of its own, and rank 0's prints.
    is_rank = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    leads = not is_rank or os.environ["RANK"] == "0"
    log = str(arguments.log.path) if arguments.log and leads else None
    try:
        command = runnable(words, arguments.is_module)
        # Every rank checks, so that none starts the script and waits for one that has refused.
        inputs: list[str | Path] = [word for word in words if os.path.isfile(word)]
        for each in filter(None, (arguments.json, arguments.log)):
            each.check(inputs)
            inputs.append(each.path)
        if log is not None and not arguments.log.path.is_fifo() and not arguments.log.stream():
            Log(log).close()
        settings = {"updates": arguments.updates, "log": log, "is_rank": is_rank}
        outcome = launch(command, "gradgate.torch._check.session:CheckObserver", settings)
    except (OSError, RuntimeError, ValueError) as error:
        parser.error(str(error))
    status = _FAILED if outcome.status else _CLEAN
    results = [each for saved in outcome.results for each in saved]
    leads = leads and not (results and all(each["handed_over"] for each in results))
    if leads:  # a launcher would answer another rank's bad status by killing the one that prints
        status = max(status, _report(outcome, results, arguments.json))
    return status if outcome.interrupted_by is None else 128 + outcome.interrupted_by


def _report(outcome: Launched, results: list[Any], json_file: Output | None) -> int:
    findings: Any = []
    if outcome.observers:
        from gradgate.torch._check import verdict
        from gradgate.torch._check.findings import Findings

        verdict.fill(findings := Findings(), results)
    lines = [str(findings) if outcome.observers else _NOTHING_SEEN]
    lines += [f"  Not checked: {each}. Install this gradgate there." for each in outcome.unwatched]
    if outcome.status and outcome.interrupted_by is None:
        how = f"signal {-outcome.status}" if outcome.status < 0 else f"status {outcome.status}"
        lines.append(f"  The command failed, with {how}.")
    status = _FAILED if not (outcome.observers and findings.updates) else int(bool(findings))
    if json_file is not None:
        try:
            json_file.write(json.dumps(list(map(dataclasses.asdict, findings)), indent=2) + "\n")
        except OSError as error:
            print(f"gradgate check: {error}", file=sys.stderr)
            status = _FAILED
    with suppress(BrokenPipeError):
        has_output = json_file is not None and json_file.stream() == 1
        print("", *lines, sep="\n", file=sys.stderr if has_output else sys.stdout, flush=True)
    return status
