"""Data-parallel copies that have drifted apart.

Each rank samples its weights, and the samples are compared when the run has ended. Ranks hold
different weights on purpose under tensor, pipeline and expert parallelism. So parameters count as
copies only inside DDP, or if they all start equal, or if they all get equal gradients. Copies that
come together again are averaged now and then, as in local SGD. Models that get different settings
and different gradients outside DDP are the runs of a sweep.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from gradgate._core.errors import listing
from gradgate._log.wording import counted
from gradgate.torch._check.base import Check, Pair
from gradgate.torch._check.findings import Finding
from gradgate.torch._distributed.agreement import apart, is_whole, magnitudes
from gradgate.torch._distributed.status import checksum
from gradgate.torch._gradients import layout
from gradgate.torch._guards.coverage import parameters_of
from gradgate.torch._watch.places import here
from gradgate.torch._watch.program import names_of
from gradgate.torch._watch.watcher import Watcher

_RECENT = 512
_MOST_SETS = 16


class _Replica:
    """One rank's samples of some parameters, taken before each step of one optimizer."""

    def __init__(self, optimizer: Any, parameters: list[torch.Tensor], in_ddp: bool) -> None:
        self.optimizer, self.steps = weakref.ref(optimizer), 0
        self.facts = {"in_ddp": in_ddp, "names": names_of(parameters), "where": here().where}
        self.facts["settings"] = _settings(optimizer)
        self.gradients: list[float] = []
        self.history = 0
        """A hash of the samples of all gradients so far, or 0 if there were none."""
        self.rows: dict[int, list[float]] = {}
        """For each tensor, at the powers of two and at the last step."""
        self.totals: deque[tuple[int, float]] = deque(maxlen=_RECENT)

    def sample(self, parameters: list[torch.Tensor]) -> None:
        if self.steps & (self.steps - 1):
            del self.rows[self.steps]
        self.steps += 1
        self.rows[self.steps] = magnitudes(parameters)
        self.totals.append((self.steps, hash(tuple(self.rows[self.steps]))))
        gradients = magnitudes([p.grad for p in parameters if p.grad is not None])
        if any(gradients):
            self.history = hash((self.history, *gradients))
        if self.steps == 1:
            self.gradients = gradients

    def as_dict(self) -> dict[str, Any]:
        rows, totals = list(self.rows.items()), list(self.totals)
        gradients = {"gradients": self.gradients, "history": self.history}
        return {**self.facts, **gradients, "rows": rows, "totals": totals}


class ReplicasDiffer(Check):
    code = "replicas-differ"

    def __init__(self, watcher: Watcher) -> None:
        self._wrappers = watcher.wrappers
        self._copies: dict[tuple[int, ...], tuple[str, _Replica]] = {}

    def before_step(self, optimizer: Any) -> None:
        if not (layout.running() and dist.get_world_size() > 1):
            return
        loose = {id(p): p for p in parameters_of(optimizer)}
        for wrapper in self._wrappers:
            inside = dict(wrapper.module.named_parameters())
            if [p for p in inside.values() if loose.pop(id(p), None) is not None]:
                kept = [p for name, p in inside.items() if name not in wrapper.parameters_to_ignore]
                self._sample(optimizer, kept, wrapper.process_group)
        self._sample(optimizer, list(loose.values()), None)

    def _sample(self, optimizer: Any, parameters: list[torch.Tensor], group: Any) -> None:
        if not (parameters := list(filter(is_whole, parameters))):
            return
        key = tuple(map(id, parameters))
        if key not in self._copies:
            if len(self._copies) == _MOST_SETS:
                return
            # What another rank will call the same set: its ranks, its shapes and its turn.
            ranks = None if group is None else dist.get_process_group_ranks(group)
            label = f"{ranks} {checksum(str([p.shape for p in parameters]))}"
            turn = sum(other.startswith(f"{label} ") for other, _ in self._copies.values())
            self._copies[key] = (
                f"{label} {turn}",
                _Replica(optimizer, parameters, group is not None),
            )
        if (copies := self._copies[key][1]).optimizer() is optimizer:
            copies.sample(parameters)

    def shared(self) -> dict[str, Any]:
        return {label: copies.as_dict() for label, copies in self._copies.values()}

    @classmethod
    def compare(cls, pair: Pair) -> Finding | None:
        labels = (label for label in pair.first if label in pair.second)
        found = (cls._compare(pair.first[each], pair.second[each], pair.ranks) for each in labels)
        return next(filter(None, found), None)

    @classmethod
    def _compare(cls, ours: Any, theirs: Any, ranks: str) -> Finding | None:
        left, right = dict(ours["rows"]), dict(theirs["rows"])
        steps = sorted(left.keys() & right.keys())
        differ = {step: _differ(left[step], right[step]) for step in steps}
        same_gradients = any(ours["gradients"]) and ours["gradients"] == theirs["gradients"]
        if not (ours["in_ddp"] or same_gradients or (any(left[1]) and not differ[1].any())):
            return None
        averaged = ours["history"] and ours["history"] == theirs["history"]
        if not (ours["in_ddp"] or averaged) and ours["settings"] != theirs["settings"]:
            return None
        if not differ[last := steps[-1]].any():
            return None
        began = next(step for step in steps if differ[step].any())
        totals = dict(theirs["totals"])
        if any(step > began and totals.get(step) == total for step, total in ours["totals"]):
            return None
        names = [ours["names"][i] for i in np.flatnonzero(differ[last])]
        if began == 1:
            since, fix = "from the start", "load the same weights on every rank before wrapping."
            fix = fix if ours["in_ddp"] else "broadcast the weights from rank 0 before training."
        else:
            since = f"after {counted(began - 1, 'update')}"
            fix = (
                "call the DDP wrapper and not its .module, wrap the model once it is complete and "
                "unfrozen, and leave no_sync() for a window's last micro-batch."
                if ours["in_ddp"]
                else "put these parameters inside DistributedDataParallel."
            )
            if averaged:
                fix = (
                    "the gradients were equal, so set the learning rate, step the scheduler, load "
                    "the optimizer's state and edit the weights alike on every rank."
                )
        return cls._found(
            ours["where"],
            f"Ranks {ranks} had different weights {since}. Before update {last:,}, {len(names):,} "
            f"of {counted(len(ours['names']), 'tensor')} differed: {listing(names, 3)}.",
            fix,
            "it averages what DDP has not, and compares the ranks in each update.",
        )


def _settings(optimizer: Any) -> str:
    """Its learning rates, decays and the like."""
    values = (value for group in optimizer.param_groups for value in group.values())
    return str([value for value in values if isinstance(value, float)])


def _differ(ours: Sequence[float], theirs: Sequence[float]) -> Any:
    return apart(np.maximum(ours, theirs), np.minimum(ours, theirs))
