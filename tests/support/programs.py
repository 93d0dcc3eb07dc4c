"""Running a program in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None, timeout=300, **environment):
    """The standard output of a command that must succeed."""
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_python(program, **options):
    return run(sys.executable, "-c", textwrap.dedent(program), **options)


def run_example(name, *arguments, **options):
    return run(sys.executable, ROOT / "examples" / name, *arguments, **options)
