"""What `recover=True` saves, beside other remedies, and whether it leaves healthy runs alone.

`python benchmarks/recovery.py [lost] [healthy] [--seeds 4 5 6]` takes about twenty minutes.
"""

from __future__ import annotations

import argparse
import logging
import math
import statistics
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any
from unittest import mock

import torch
from harness import header, machine, row
from healthy import HEALTHY
from instabilities import PROBLEMS, Problem

import gradgate
from gradgate.torch import Gate
from gradgate.torch._gate.earlier_weights import EarlierWeights

UPDATES, WARM_UP, SAVED = 600, 300, 0.8
MULTIPLES = (1, 3, 10, 30, 100)
LOWER_RATE = "a lower rate alone"
REMEDIES: dict[str, dict[str, Any]] = {
    "`clip=1.0`": {"clip": 1.0},
    "`ZClip()`": {"clip": gradgate.ZClip()},
    "`AdaGC()`": {"clip": gradgate.AdaGC()},
    LOWER_RATE: {"recover": True},
    "`recover=True`": {"recover": True},
}


def fall(problem: Problem, multiple: float, seed: int, **options: Any) -> tuple[float, Gate]:
    """How far the held-out loss falls. The rate rises over the first half of the run."""
    torch.manual_seed(seed)
    before = problem.held_out_loss(model := problem.model())
    optimizer = problem.optimizer(model.parameters(), multiple * problem.best_rate)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / WARM_UP))
    gate = Gate(model, optimizer, scheduler=scheduler, **options)
    with suppress(gradgate.TooManySkipsError):
        list(gate.train(problem.batches(seed, UPDATES), model))
    after = problem.held_out_loss(model)
    return max(before - after, 0.0) if math.isfinite(after) else 0.0, gate


def lost(seeds: Sequence[int]) -> None:
    """A run is lost if it gets less than 80% of the fall that the best rate gets."""
    header("Problem", "Rate", "Lost", "No remedy", *REMEDIES)
    saved, sound = {name: [] for name in REMEDIES}, []
    for name, problem in PROBLEMS.items():
        best = {seed: fall(problem, 1, seed)[0] for seed in seeds}
        for multiple in MULTIPLES:
            shares: dict[str | None, list[float]] = {each: [] for each in (None, *REMEDIES)}
            for seed in seeds:
                plain = 1.0 if multiple == 1 else fall(problem, multiple, seed)[0] / best[seed]
                if plain >= SAVED:
                    gain, gate = fall(problem, multiple, seed, recover=True)
                    sound.append((name, multiple, gate.recoveries, plain, gain / best[seed]))
                    continue
                shares[None].append(plain)
                for remedy, options in REMEDIES.items():
                    stays = mock.patch.object(EarlierWeights, "restore")
                    with stays if remedy == LOWER_RATE else nullcontext():
                        share = fall(problem, multiple, seed, **options)[0] / best[seed]
                    shares[remedy].append(share)
                    saved[remedy].append(share >= SAVED)
            if shares[None]:
                cells = [", ".join(f"{100 * x:.0f}" for x in each) for each in shares.values()]
                row(name, f"{multiple}×", f"{len(shares[None])} of {len(seeds)}", *cells)
    row("saved", "", "", "", *(f"{sum(each)} of {len(each)}" for each in saved.values()))
    touched = [run for run in sound if run[2]]
    print(f"\nOf {len(sound)} runs that are not lost, {len(touched)} went back:")
    for name, multiple, count, plain, share in touched:
        print(f"  {name}, {multiple}×: {count} times, from {plain:.0%} to {share:.0%}")
    if touched:
        print(f"  The median change is {statistics.median(r[4] - r[3] for r in touched):+.0%}.")


def healthy(seeds: Sequence[int]) -> None:
    header("Healthy run", "Recoveries, by seed", "The same bits")
    for name, run in HEALTHY.items():
        counts, same = [], 0
        for seed in seeds:
            plain, watched = run(seed), run(seed, recover=True)
            counts.append(sum(gate.recoveries for _, gate in watched))
            weights = ([p for m, _ in each for p in m.parameters()] for each in (plain, watched))
            same += all(map(torch.equal, *weights))
        row(name, ", ".join(map(str, counts)), f"{same} of {len(seeds)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["lost", "healthy"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[4, 5, 6])
    arguments = parser.parse_args()
    logging.getLogger("gradgate").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    machine(f"torch {torch.__version__}", "1 thread")
    for part in arguments.parts:
        {"lost": lost, "healthy": healthy}[part](arguments.seeds)
