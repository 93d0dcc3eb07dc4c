"""One list of findings from the results of all processes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from gradgate._core.errors import listing
from gradgate._kernels.mixed import grouped
from gradgate.torch._check import summary, trainers
from gradgate.torch._check.base import Pair
from gradgate.torch._check.checks import CHECKS
from gradgate.torch._check.findings import Finding, Findings
from gradgate.torch._watch.watch import failure

NO_OPTIMIZER = (
    "the loop runs with no step of a torch.optim.Optimizer, as in Keras or with updates by hand, "
    "so nothing can be checked"
)


def total(results: Sequence[Any], count: str) -> int:
    """The ranks of a job make their updates together."""
    return sum(max(result[count] for result in job) for job in _jobs(results))


def fill(findings: Findings, results: Sequence[Any]) -> None:
    findings.updates = total(results, "updates")
    by_code: dict[str, Finding] = {}
    for job in _jobs(results):
        calls = {where: call for result in job for where, call in result["trainers"].items()}
        for finding in _findings_of(job, findings.unchecked):
            topic = next(check.topic for check in CHECKS if check.code == finding.code)
            by_code.setdefault(finding.code, trainers.relocated(finding, topic, calls))
    for check in CHECKS:
        if check.code in by_code and by_code.keys().isdisjoint(check.explained_by):
            findings.append(by_code[check.code])
    if findings.updates:
        longest = max(_jobs(results), key=lambda job: job[0]["updates"])
        findings.seen = summary.lines([result["seen"] for result in longest], longest[0]["size"])
    _note_unchecked(findings, results)


def _jobs(results: Sequence[Any]) -> list[list[Any]]:
    jobs = grouped(results, lambda result: result["job"]).values()
    return [sorted(job, key=lambda result: result["rank"]) for job in jobs]


def _findings_of(job: list[Any], unchecked: dict[str, str]) -> Iterator[Finding]:
    for result in job:
        prefix = f"On rank {result['rank']}: " if result["rank"] else ""
        for code, message, where in result["findings"]:
            yield Finding(code, prefix + message, where)
    for first, second in combinations(job, 2):
        ranks = first["rank"], second["rank"]
        groups = [group for group in first["groups"] if ranks[1] in group]
        if first is not job[0] and not any(group[0] == ranks[0] for group in groups):
            continue  # each rank is held against the job's first, and its group's first
        for check in CHECKS:
            shared = first["shared"].get(check.code), second["shared"].get(check.code)
            try:
                pair = Pair(*shared, "{} and {}".format(*ranks), bool(groups))
                if all(shared) and (finding := check.compare(pair)):
                    yield finding
            except Exception as error:
                unchecked[check.code] = failure(error)


def _note_unchecked(findings: Findings, results: Sequence[Any]) -> None:
    unchecked, found = findings.unchecked, {finding.code for finding in findings}
    for result in results:
        if result["gave_up"] is not None:
            unchecked.setdefault("the rest of the run", result["gave_up"])
        elif result["updates"]:
            for code in (code for code in result["unchecked"] if code not in found):
                unchecked.setdefault(code, result["unchecked"][code])
    if not (findings.updates or unchecked):
        unchecked["anything"] = (
            "every step was skipped"
            if any(result["decided"] for result in results)
            else "no torch.optim.Optimizer stepped"
        )
    elif findings.updates and any(each["by_hand"] and not each["decided"] for each in results):
        unchecked["one process"] = "no torch.optim.Optimizer stepped in it"
    for job in _jobs(results):
        if silent := sorted(set(range(job[0]["size"])) - {result["rank"] for result in job}):
            unchecked[f"rank {listing(silent)}"] = "no results came from there"
