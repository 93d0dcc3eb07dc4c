"""The ``gradgate`` command. Each subcommand is a module with an ``add_to``."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from gradgate._cli import check, diff, info, report


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gradgate")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (check, diff, info, report):
        command.add_to(commands)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except (ImportError, OSError, ValueError) as error:
        print(f"gradgate: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130  # 128 + SIGINT, as shells report it
