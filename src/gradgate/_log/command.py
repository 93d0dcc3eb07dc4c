"""``gradgate report``."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np

from gradgate._core.errors import needs_extra
from gradgate._log.analysis import Analysis
from gradgate._log.findings import findings, headline
from gradgate._log.reader import read

with needs_extra("report", "matplotlib", "tqdm"):
    from tqdm import tqdm

    from gradgate._log.page import page


def report(log: Path, output: Path) -> None:
    """Write the page of ``log`` to ``output``, and print its summary."""
    if not log.exists() or log.is_dir():
        raise OSError(f"{log} is not a file. Pass the path that the run was given as log=.")
    if output.is_dir() or not output.parent.is_dir():
        raise OSError(f"Cannot write {output}. Give -o a file in a directory that exists.")
    if output.exists() and output.samefile(log):
        raise ValueError(f"The page would overwrite the log {log}. Give -o another path.")

    size = log.stat().st_size or None
    bar = tqdm(desc="reading", total=size, unit="B", unit_scale=True, leave=False, delay=0.5)
    # NaN, inf and 0 are normal in a log, so NumPy's warnings about them are silenced.
    with bar, log.open("rb") as file, np.errstate(all="ignore"):
        try:
            run = read(file)
        except ValueError as error:
            raise ValueError(f"{log}, {error}") from None
        bar.set_description("drawing", refresh=False)
        bar.update(0)
        analysis = Analysis(run)
        output.write_text(page(analysis, log.name), "utf-8")
        lines = [", ".join(f"{name}: {value}" for name, value in headline(analysis).items())]
        lines += [f"- {sentence}" for sentence in findings(analysis)]

    text, encoding = "\n".join([*lines, f"Wrote {output}"]), sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
