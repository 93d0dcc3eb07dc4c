"""What the benchmarks share: shapes, timing in turn, and tables in Markdown."""

from __future__ import annotations

import gc
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

Shapes = Sequence[tuple[int, ...]]

_BLOCK = [(768,), (768,), (768, 2304), (2304,), (768, 768), (768,)]
_BLOCK += [(768,), (768,), (768, 3072), (3072,), (3072, 768), (768,)]
GPT2: Shapes = [(50257, 768), (1024, 768), *_BLOCK * 12, (768,), (768,)]
ADAPTERS: Shapes = [(8, 768)] * 400
TINY: Shapes = [(64,)] * 2000


def in_turn(
    contenders: Mapping[str, Callable[[], object]],
    prepare: Callable[[], object] = lambda: None,
    seconds: float = 10.0,
    least: int = 7,
) -> dict[str, float]:
    """Each contender's median time in ms. They take turns, so that drift hits all of them alike.

    ``prepare`` runs before every call, outside the clock. The first round is a warm-up.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    rounds, end = 0, float("inf")
    gc.collect()
    while rounds <= least or time.perf_counter() < end:
        for name, run in contenders.items():
            prepare()
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
        end = time.perf_counter() + seconds if rounds == 0 else end
        rounds += 1
    return {name: 1000 * statistics.median(own[1:]) for name, own in times.items()}


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def times(ratio: float) -> str:
    return f"{ratio:.1f}×" if ratio >= 2 else f"{ratio:.2f}×"


def header(*columns: str) -> None:
    print()
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells: str | float) -> None:
    shown = [cell if isinstance(cell, str) else figure(cell) for cell in cells]
    print("| " + " | ".join(shown) + " |", flush=True)


def machine(*more: str) -> None:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    print(", ".join([names[0] if names else platform.machine(), *more]))
