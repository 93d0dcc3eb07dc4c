"""``gradgate report``."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any


def add_to(commands: Any) -> None:
    parser = commands.add_parser("report", help="sum up a run's log, and draw it on one page")
    parser.add_argument("log", type=Path, metavar="LOG", help="the file that log= wrote")
    parser.add_argument(
        "-o", "--output", type=Path, default="report.html", help="the page (default: %(default)s)"
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    from gradgate._log.command import report  # needs the [report] extra, which `info` does not

    report(arguments.log, arguments.output)
