"""What a watcher needs of a distributed run. It runs no collective, so it cannot hang one."""

from __future__ import annotations

import json
import os
import sys
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradgate.torch._gradients import layout
from gradgate.torch._gradients.wrappers import living
from gradgate.torch._private_ranks import fsdp1_groups, fsdp2_units, store_of

_MOST_SEARCHES, _MOST_LOOKS = 8, 256
_JOIN_SECONDS, _FINISH_SECONDS = 10, 60
"""How long to wait for a rank that has not been heard of, and for one that is still running."""


class Wrappers:
    """The program's ``DistributedDataParallel`` modules."""

    def __init__(self) -> None:
        self._found: weakref.WeakSet[Any] = weakref.WeakSet()
        self._searches = 0
        self.groups: set[tuple[int, ...]] = set()
        """The ranks over which DDP or FSDP averages, for each of their process groups."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self._found)

    def search(self) -> None:
        """Called when new parameters turn up, which some programs make in every step."""
        if layout.running() and self._searches < _MOST_SEARCHES:
            self._searches += 1
            for module in living(torch.nn.Module):
                if isinstance(module, DistributedDataParallel) and hasattr(module, "reducer"):
                    self._found.add(module)
                self.groups.update(tuple(dist.get_process_group_ranks(g)) for g in _groups(module))

    def any_unsynced(self) -> bool:
        return any(not module.require_backward_grad_sync for module in self._found)


def _groups(module: Any) -> list[Any]:
    """A wrapper that is garbage may have a group that was destroyed."""
    fsdp, groups = sys.modules.get("torch.distributed.fsdp"), []
    if isinstance(module, DistributedDataParallel) and hasattr(module, "reducer"):
        groups = [module.process_group]
    elif fsdp and isinstance(module, fsdp.FullyShardedDataParallel) and hasattr(module, "_handle"):
        groups = fsdp1_groups(module)
    elif fsdp and isinstance(module, fsdp.FSDPModule):
        for _, unit in islice(fsdp2_units(module), 1):
            groups = unit.mesh_info.mesh.get_all_groups()
    return list(filter(_is_running, groups))


def _is_running(group: Any) -> bool:
    with suppress(KeyError, ValueError):
        return bool(dist.get_process_group_ranks(group))
    return False


class Job:
    """This process among its ranks. They meet in the process group's store, which outlives it."""

    def __init__(self, launcher: str) -> None:
        self.rank, self.size = 0, 1
        self.name = uuid.uuid4().hex
        """The same on all ranks, and on no other process."""
        self.local: list[int] | None = None
        """The ranks that have the same ``launcher``, once all have joined."""
        self._launcher, self._looks = launcher, 0
        self._store: Any = None

    @property
    def local_size(self) -> int:
        if self.local is not None:
            return len(self.local)
        return min(self.size, int(os.environ.get("LOCAL_WORLD_SIZE", self.size)))

    def join(self) -> None:
        """Called at each pass and each step. It waits for no other rank."""
        if self._store is None and layout.running() and dist.get_world_size() > 1:
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            store = store_of(dist.group.WORLD)
            turn = store.add(f"gradgate.watch.{self.rank}", 1)  # one store may serve several jobs
            self._store = dist.PrefixStore(f"gradgate.watch.{turn}", store)
            self._store.set(f"joined {self.rank}", self._launcher)
            self.name = self._store.compare_set("name", "", self.name).decode()
        elif self._store is not None and self.local is None and self._looks < _MOST_LOOKS:
            self._looks += 1
            keys = [f"joined {rank}" for rank in range(self.size)]
            with suppress(dist.DistError):  # rank 0 may host the store, and go
                if self._store.check(keys):
                    names = [self._store.get(key).decode() for key in keys]
                    self.local = [i for i, name in enumerate(names) if name == self._launcher]

    def share(self, results: Any, awaited: Iterable[int]) -> list[Any]:
        """These results, and those of each awaited rank that has some in time."""
        shared, start = [results], time.monotonic()
        if self._store is not None:
            with suppress(dist.DistError):  # the summary names the ranks that are missing
                self._store.set(f"results {self.rank}", json.dumps(results))
                for rank in awaited:
                    if rank != self.rank and self._wait_for(rank, start):
                        shared.append(json.loads(self._store.get(f"results {rank}")))
        return shared

    def _wait_for(self, rank: int, start: float) -> bool:
        while not self._store.check([f"results {rank}"]):
            joined = self._store.check([f"joined {rank}"])
            if time.monotonic() - start > (_FINISH_SECONDS if joined else _JOIN_SECONDS):
                return False
            time.sleep(0.02)
        return True
