"""Numbers for each of a model's tensors, such as its norm, put together from the ranks' shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from gradgate.torch._distributed.status import gather
from gradgate.torch._gradients import layout
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._kernels.dispatch import kernels_for
from gradgate.torch._kernels.memory import PLAIN
from gradgate.torch._private_ranks import is_flat_shard


def values_here(parameter: torch.Tensor) -> torch.Tensor | None:
    """This rank's elements of a parameter that is trained, if they are plain."""
    with torch.no_grad():
        values = local(parameter)
    is_plain = type(values) in PLAIN and values.layout == torch.strided and not values.is_meta
    return values.detach() if is_plain and parameter.requires_grad else None


def local_norms(parameters: Sequence[torch.Tensor]) -> Any:
    """Of this rank's elements, with 0 where ``values_here`` has none. This does not wait."""
    values = list(map(values_here, parameters))
    if all(each is None for each in values):
        return np.zeros(len(values))
    kernels = kernels_for(values)
    with kernels.backend.quiet():
        return kernels.measure(2).value


def on_host(values: Any) -> Any:
    return np.array(values.tolist(), np.float64)


def shard_groups(parameters: Sequence[torch.Tensor], data_groups: Sequence[Any]) -> list[Any]:
    """The groups whose ranks hold the other elements."""
    meshes = {p.device_mesh: None for p in parameters if _is_dtensor(p)}  # type: ignore[attr-defined]
    groups = [group for mesh in meshes for group in mesh.get_all_groups()]
    groups += data_groups if any(map(is_flat_shard, parameters)) else ()
    return list(dict.fromkeys(groups))


def summed(rows: Any, parameters: Sequence[torch.Tensor], groups: Sequence[Any]) -> Any:
    """``rows`` has a column for each parameter. Shards are added up, and replicas count once."""
    if not groups:
        return np.asarray(rows)
    ranks = math.prod(map(dist.get_world_size, groups))
    shards = [ranks if is_flat_shard(p) else _count_shards(p) for p in parameters]
    with np.errstate(all="ignore"):
        means = gather(np.ravel(rows).tolist(), groups).mean(0)
        return means.reshape(np.shape(rows)) * shards


def _is_dtensor(parameter: torch.Tensor) -> bool:
    return layout.running() and isinstance(parameter, layout.dtensor_type())


def _count_shards(parameter: Any) -> int:
    if not _is_dtensor(parameter):
        return 1
    pairs = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return math.prod(size for size, placement in pairs if not placement.is_replicate())
