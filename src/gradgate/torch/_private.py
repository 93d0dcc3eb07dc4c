"""PyTorch's private names that gradgate would otherwise lose in silence, and their checks.

Private operators, such as ``_foreach_norm``, are called where they are needed: a missing one fails
at the call.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch

from gradgate._core.support import TORCH


def is_flat_shard(parameter: torch.Tensor) -> bool:
    """Whether this is FSDP1's: it looks like a plain tensor, but is a piece of one or more."""
    return bool(getattr(parameter, "_fsdp_flattened", False))


def fsdp1_groups(module: Any) -> list[Any]:
    """The groups over which an FSDP1 wrapper averages. Under hybrid sharding there are two."""
    TORCH.require(module, "_handle")
    if module._handle is not None:
        TORCH.require(module._handle.flat_param, "_fsdp_flattened")
    if "HYBRID" not in module.sharding_strategy.name:
        return [module.process_group]
    TORCH.require(module, "_inter_node_pg")
    return [module._inter_node_pg, module.process_group]


def fsdp2_units(model: torch.nn.Module) -> Iterator[tuple[Any, Any]]:
    """Each module under ``fully_shard``, with each of its groups of parameters."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules() if fsdp else ():
        if fsdp and isinstance(module, fsdp.FSDPModule):
            TORCH.require(module, "_get_fsdp_state")
            state = module._get_fsdp_state()
            if not hasattr(state, "_fsdp_param_groups"):  # older releases have one group at most
                TORCH.require(state, "_fsdp_param_group")
            units = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for unit in filter(None, units):
                TORCH.require(unit, "fsdp_params", "mesh_info")
                yield module, unit


def fsdp2_shards(unit: Any) -> list[torch.Tensor]:
    TORCH.require(unit.fsdp_params[0], "sharded_param")
    return [parameter.sharded_param for parameter in unit.fsdp_params]


def fsdp2_gathered(model: torch.nn.Module) -> dict[torch.Tensor, torch.Tensor]:
    """The whole parameters that FSDP2 puts into a module in forward, each with its shard."""
    gathered = {}
    for _, unit in fsdp2_units(model):
        TORCH.require(type(unit.fsdp_params[0]), "unsharded_param")
        for parameter in unit.fsdp_params:
            if hasattr(parameter, "unsharded_param"):  # not before its first forward pass
                gathered[parameter.unsharded_param] = parameter.sharded_param
    return gathered


def check_ddp(module: Any) -> None:
    TORCH.require(
        module, "require_backward_grad_sync", "require_forward_param_sync", "parameters_to_ignore"
    )


def check_scaler(scaler: Any) -> None:
    TORCH.require(scaler, "_per_optimizer_states")


def has_unscaled(scaler: Any, optimizer: Any) -> bool:
    """Whether ``scaler.unscale_(optimizer)`` has been called since the scaler's last update."""
    return id(optimizer) in scaler._per_optimizer_states
