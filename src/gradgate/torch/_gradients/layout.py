"""Which ranks hold each parameter, and so which collectives make its norm whole.

All of it follows from the parameters, never from which gradients a rank happens to have.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradgate.torch._gradients import wrappers

# What DTensor's ``device_mesh``, ``placements`` and ``to_local()`` return. Those are written in
# Python, and for thousands of tensors would take longer than the clip.
MESH, PLACEMENTS = attrgetter("_spec.mesh"), attrgetter("_spec.placements")
LOCAL = attrgetter("_local_tensor")


class Round(NamedTuple):
    """One group's part in reducing a vector with an entry for each tensor."""

    group: Any
    cut: dict[int, int]
    """The tensors that the group's ranks hold parts of, each with the axis that is cut."""
    waiting: frozenset[int] = frozenset()
    """The tensors that a later round reduces. Of all others the ranks hold copies."""


def running() -> bool:
    return dist.is_available() and dist.is_initialized()


def dtensor_type() -> Any:
    """DTensor, or a tuple that matches nothing if its slow module is not imported."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def all_dtensors(tensors: Sequence[Any]) -> bool:
    return all(issubclass(kind, dtensor_type()) for kind in set(map(type, tensors)))


def common_mesh(tensors: Sequence[Any]) -> Any:
    """The mesh, if all of ``tensors`` are DTensors on the same one; otherwise None."""
    if tensors and all_dtensors(tensors) and len(set(map(id, map(MESH, tensors)))) == 1:
        return MESH(tensors[0])
    return None


def rounds(tensors: Sequence[Any], source: Any = None, for_norms: bool = True) -> list[Round]:
    """Empty if no tensor says that it spans ranks. Raises for those that span them without saying,
    unless ``source`` is a module that does, or no norm is wanted."""
    if not running():
        return []
    if (mesh := common_mesh(tensors)) is not None:
        return _mesh_rounds(mesh, range(len(tensors)), tensors)
    dtensor, marked = dtensor_type(), {}
    by_identity: dict[int, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, dtensor):
            by_identity[id(tensor.device_mesh)].append(index)
        elif tensor is not None and vars(tensor):
            marked[index] = tensor
    wrappers.refuse_deepspeed(marked.values())
    flat = _flat_rounds(marked, source) if for_norms else []
    meshes: dict[Any, list[int]] = {}
    for indices in by_identity.values():
        meshes.setdefault(tensors[indices[0]].device_mesh, []).extend(indices)

    # Each owner is the tensors of one mesh or FSDP1 group, with the rounds that sum them.
    owners = flat + [
        (indices, _mesh_rounds(mesh, indices, tensors)) for mesh, indices in meshes.items()
    ]
    result, waiting = [], frozenset(index for indices, _ in owners for index in indices)
    for indices, owner_rounds in owners:
        waiting = waiting.difference(indices)
        result += [one._replace(waiting=waiting) for one in owner_rounds]
    # The earlier owners' ranks have yet to agree on the later ones' tensors.
    result += [Round(one.group, {}) for _, owner_rounds in owners[:-1] for one in owner_rounds]
    return result + _bridge(list(meshes))


def distinct_groups(rounds: Sequence[Round]) -> list[Any]:
    return list(dict.fromkeys(one.group for one in rounds))


def copied_across(group: Any, tensors: Sequence[Any]) -> list[Any]:
    """The tensors that each rank of ``group`` has a copy of: all but DTensors that span them."""
    others = set(dist.get_process_group_ranks(group)) - {dist.get_rank()}
    meshes = {t.device_mesh for t in tensors if isinstance(t, dtensor_type())}
    spanning = {mesh for mesh in meshes if others.intersection(mesh.mesh.flatten().tolist())}
    return [t for t in tensors if getattr(t, "device_mesh", None) not in spanning]


def _mesh_rounds(mesh: Any, indices: Sequence[int], tensors: Sequence[Any]) -> list[Round]:
    if mesh.get_coordinate() is None:
        return []
    result, placements = [], list(map(PLACEMENTS, map(tensors.__getitem__, indices)))
    alike = placements.count(placements[0]) == len(placements)
    for dim in range(mesh.ndim):
        # Shard and its strided form have an axis; Replicate and Partial have none.
        axes = [getattr(each[dim], "dim", None) for each in placements[: 1 if alike else None]]
        if alike:
            cut = {} if axes[0] is None else dict.fromkeys(indices, axes[0])
        else:
            cut = {i: axis for i, axis in zip(indices, axes, strict=True) if axis is not None}
        result.append(Round(mesh.get_group(dim), cut))
    return result


def _bridge(meshes: Sequence[Any]) -> list[Round]:
    """One more round, over all ranks, for disjoint meshes that no larger mesh contains."""
    if len(meshes) < 2:
        return []
    ranks = [set(mesh.mesh.flatten().tolist()) for mesh in meshes]
    union = set().union(*ranks)
    if union in ranks or not any(a.isdisjoint(b) for a, b in combinations(ranks, 2)):
        return []
    if len(union) < dist.get_world_size():
        raise ValueError(
            "These DTensors lie on meshes with no rank in common, and no group is known that joins "
            "them. Pass each rank its own, to Clipper(clip, pipeline_group=that_group)."
        )
    return [Round(dist.group.WORLD, {})]


def _flat_rounds(marked: dict[int, Any], source: Any) -> list[tuple[list[int], list[Round]]]:
    shards = {i: id(tensor) for i, tensor in marked.items() if wrappers.is_flat_shard(tensor)}
    if not shards:
        return []
    found = wrappers.fsdp1(source) if isinstance(source, torch.nn.Module) else ()
    holders = {id(p): wrapper for wrapper in found for p in wrapper.parameters}
    if not holders.keys() >= set(shards.values()):
        raise ValueError(
            "These parameters are FSDP1's shards, which do not say what ranks hold the rest, so "
            "their norm would be wrong. Pass the FullyShardedDataParallel module itself, to "
            "clip_grad_norm_, Clipper or Gate; or use fully_shard, whose parameters do say."
        )
    owners: dict[Any, list[int]] = {}
    for index, key in shards.items():
        sharded = holders[key].module.sharding_strategy.name != "NO_SHARD"
        owners.setdefault((sharded, *holders[key].groups), []).append(index)
    return [
        (
            indices,
            [
                *(Round(g, {}) for g in across),
                Round(within, dict.fromkeys(indices if sharded else (), 0)),
            ],
        )
        for (sharded, *across, within), indices in owners.items()
    ]
