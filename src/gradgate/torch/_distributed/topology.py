"""Which ranks train a model together, and how they share the work."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradgate.torch._distributed.fsdp import FSDPControl
from gradgate.torch._gradients import layout, wrappers


class Topology:
    """Read off the model's wrappers and parameters. Making one changes and sends nothing."""

    def __init__(
        self, model: torch.nn.Module, parameters: Sequence[torch.Tensor], data_group: Any = None
    ) -> None:
        self.device, self.model = parameters[0].device, model
        found = wrappers.find(model, parameters) if layout.running() else []
        self.wrapped = bool(found)
        self.groups = wrappers.data_groups(found, data_group)
        """Those whose ranks see different batches."""
        self.size = math.prod(dist.get_world_size(group) for group in self.groups)
        self.ddp_wrappers = [w for w in found if isinstance(w.module, DistributedDataParallel)]
        others = [w for w in found if not isinstance(w.module, DistributedDataParallel)]
        self.fsdp = FSDPControl(model, others)

        spanned = [*self.groups, *layout.distinct_groups(layout.rounds(parameters, model))]
        self.spans_ranks = bool(spanned)
        self.model_groups = [
            g for g in spanned[len(self.groups) :] if not _overlaps(g, self.groups)
        ]
        """Those whose ranks see the same batches, and hold different parts of the model."""
        self.leads = all(dist.get_rank(group) == 0 for group in spanned)
        self.place = [dist.get_rank(), dist.get_world_size()] if spanned else [0, 1]


def _overlaps(group: Any, others: Sequence[Any]) -> bool:
    """Whether ``group`` has a rank besides this one in common with any of the others."""
    ranks = set(dist.get_process_group_ranks(group))
    return any(len(ranks.intersection(dist.get_process_group_ranks(g))) > 1 for g in others)
