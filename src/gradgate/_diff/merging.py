"""From the results of a command's processes to one run.

Ranks stand side by side: shards add up, and of replicas the lowest rank's counts. Jobs follow one
another, as in ``save && resume``.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradgate._diff.runs import (
    MOST_ROWS,
    PLACES,
    Facts,
    RecordedUpdate,
    Result,
    RowHashes,
    Run,
    Tensor,
    coarsest,
)
from gradgate._diff.sketches import BUCKETS, Floats, coarse, norms, unpacked, whole

_NOT_A_FACTOR = 0.01
"""A clip that is further than this from a multiple of the gradient has clamped elements."""


def jobs_of(results: Sequence[Result]) -> list[list[Result]]:
    jobs = defaultdict(list)
    for result in results:
        if result["updates"]:
            jobs[result["job"]].append(result)
    return [sorted(ranks, key=lambda result: result["rank"]) for ranks in jobs.values()]


def count_updates(results: Sequence[Result]) -> int:
    return sum(min(len(rank["updates"]) for rank in job) for job in jobs_of(results))


def merged(results: Sequence[Result], most: int) -> Run:
    tensors: dict[tuple[str, int], Tensor] = {}
    jobs = [_RankResults(ranks, tensors) for ranks in jobs_of(results)]
    start, weights = np.zeros((2, len(tensors), BUCKETS))
    is_known = np.zeros(len(tensors), bool)
    updates: list[RecordedUpdate] = []
    with np.errstate(all="ignore"):
        for job in jobs:
            first, has = job.add_up([rank["start"] for rank in job.ranks])
            jump = np.where((has & is_known)[:, None], first - weights, 0)
            start[has & ~is_known], weights[has] = first[has & ~is_known], first[has]
            is_known |= has
            if begins_at := len(updates):
                updates[-1].changes += jump
            for parts in zip(*(rank["updates"] for rank in job.ranks), strict=False):
                updates.append(job.update(parts, weights))
            if begins_at:
                updates[begins_at].facts.jump = whole(jump) / (whole(first) or 1.0)
        for update in updates:  # as a recording holds them, so that equal runs stay exactly equal
            update.gradients = update.gradients.astype(np.float32).astype(float)
            update.changes = update.changes.astype(np.float32).astype(float)
    dtype = coarsest(*(result["dtype"] for result in results))
    is_compiled = any(result["is_compiled"] for result in results)
    pinned = sorted({kind for result in results for kind in result["pinned"]})
    lines = {tuple(pair) for result in results for pair in result["draw_lines"]}
    counts = sorted(Counter(kind for kind, _ in lines).items())
    pinned += [f"{kind} in {count}{PLACES}" for kind, count in counts if count > 1]
    return Run(list(tensors.values()), start, updates[:most], dtype, is_compiled, pinned)


class _RankResults:
    def __init__(self, ranks: list[Result], tensors: dict[tuple[str, int], Tensor]) -> None:
        """Adds its tensors to those of the run."""
        self.ranks, self._tensors = ranks, tensors
        self._places: list[list[tuple[int, str]]] = []
        """For each rank and each of its pieces, the tensor's line and which part of it that is."""
        starts: dict[tuple[str, str], str] = {}
        lines = {key: line for line, key in enumerate(tensors)}
        for rank in ranks:
            self._places.append([])
            for index, (name, elements, dtype, part) in enumerate(rank["pieces"]):
                start = rank["start"][str(index)]
                if starts.setdefault((name, part), start) != start:  # not a replica
                    name = f"{name} (rank {rank['rank']})"
                tensors.setdefault((name, elements), Tensor(name, elements, dtype))
                self._places[-1].append((lines.setdefault((name, elements), len(lines)), part))

    def add_up(self, sketches: Sequence[dict[str, str]], highest: bool = False) -> Any:
        """Whole tensors from each rank's pieces, and which tensors have any."""
        total, has = np.zeros((len(self._tensors), BUCKETS)), np.zeros(len(self._tensors), bool)
        pairs = list(zip(self._places, sketches, strict=True))[:: 1 if highest else -1]
        chosen = {places[int(index)]: text for places, own in pairs for index, text in own.items()}
        for (line, _), text in chosen.items():
            total[line] += unpacked(text, "<f8", BUCKETS)
            has[line] = True
        return total, has

    def update(self, parts: Sequence[dict[str, Any]], weights: Floats) -> RecordedUpdate:
        """Also brings ``weights`` up to date."""
        gradients, _ = self.add_up([part["gradients"] for part in parts])
        others, _ = self.add_up([part["clipped"] for part in parts], highest=True)
        clipped, _ = self.add_up([part["clipped"] for part in parts])
        after, has = self.add_up([part["weights"] for part in parts])
        changes = np.where(has[:, None], after - weights, 0)
        weights[has] = after[has]
        rates = np.full(len(weights), np.nan)
        for places, part in reversed(list(zip(self._places, parts, strict=True))):
            for index, rate in part["rates"].items():
                rates[places[int(index)][0]] = rate
        kept = np.nan_to_num((clipped * gradients).sum(1) / norms(gradients) ** 2, nan=1.0)
        rest = norms(clipped - kept[:, None] * gradients)
        clamped = coarse(clipped) if any(rest > _NOT_A_FACTOR * norms(clipped)) else None

        each = [Facts(**part["facts"]) for part in parts]
        facts = each[0]
        facts.ranks, facts.drew = len(each), any(rank.drew for rank in each)
        facts.targets = [count for rank in each for count in rank.targets]
        facts.shares = [share for rank in each for share in rank.shares]
        facts.kinks = sum(rank.kinks for rank in each)
        facts.outputs = sum(rank.outputs for rank in each)
        facts.states = sorted({state for rank in each for state in rank.states})
        facts.spread = float(np.nan_to_num(whole(others - clipped) / (whole(clipped) or 1.0)))
        return RecordedUpdate(gradients, changes, rates, kept, clamped, _rows(parts), facts)


def _rows(parts: Sequence[dict[str, Any]]) -> dict[str, RowHashes]:
    batches = defaultdict(list)
    for part in parts:
        for kind, *fingerprint in part["rows"]:
            batches[kind].append(fingerprint)
    rows = {}
    for kind, found in batches.items():
        numbers, elements, totals, lists = zip(*found, strict=True)
        hashes = [row for each in lists for row in each] if sum(numbers) <= MOST_ROWS else []
        table = np.array(hashes, "<u4").reshape(-1, 3)
        rows[kind] = RowHashes(sum(numbers), sum(elements), sum(totals), table)
    return rows
