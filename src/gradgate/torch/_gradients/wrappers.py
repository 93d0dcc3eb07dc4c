"""DDP, FSDP1 and FSDP2 wrappers, and the groups over which each averages gradients."""

from __future__ import annotations

import gc
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradgate._core.errors import listing
from gradgate.torch._private_ranks import (
    DDPInternals,
    fsdp1_groups,
    fsdp2_gathered,
    fsdp2_shards,
    fsdp2_units,
    is_flat_shard,
)

T = TypeVar("T")


class Wrapper(NamedTuple):
    """A module that averages the gradients of these parameters."""

    module: Any
    groups: list[Any]
    """Their product is the wrapper's ranks. Of hybrid sharding's two, the last one shards."""
    parameters: list[torch.Tensor]


def refuse_deepspeed(parameters: Iterable[torch.Tensor]) -> None:
    """ZeRO marks its parameters with the first name in stage 3, and the second in 1 and 2."""
    if any(hasattr(p, "ds_id") or hasattr(p, "_hp_mapping") for p in parameters):
        raise ValueError(
            "These parameters belong to DeepSpeed's ZeRO, which keeps their gradients out of "
            '.grad. Set "gradient_clipping" in the DeepSpeed configuration instead.'
        )


def fsdp1(model: torch.nn.Module) -> Iterator[Wrapper]:
    """Outer wrappers come first, and list their inner ones' parameters too."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in fsdp.FullyShardedDataParallel.fsdp_modules(model) if fsdp else ():
        yield Wrapper(
            module, fsdp1_groups(module), list(filter(is_flat_shard, module.parameters()))
        )


def _fsdp2(model: torch.nn.Module) -> Iterator[Wrapper]:
    for module, unit in fsdp2_units(model):
        yield Wrapper(module, unit.mesh_info.mesh.get_all_groups(), fsdp2_shards(unit))


def note_that_none_was_found(model: torch.nn.Module) -> None:
    """Several ranks run, and nothing says that they train this model together."""
    composable = sys.modules.get("torch.distributed._composable.replicate")
    if composable and any(isinstance(module, composable.DDP) for module in model.modules()):
        raise ValueError("The model is under replicate(). Give the gate its group as data_group=.")
    logging.getLogger("gradgate").warning(
        "The gate's model has no DDP or FSDP wrapper, so this rank trains by itself. If the ranks "
        "share the model, wrap it before making the gate, or pass data_group=."
    )


def refuse_outer_wrapper(parameters: Sequence[torch.Tensor]) -> None:
    """Such a wrapper would average batches of different weights, out of the gate's sight."""

    def holding() -> list[str]:
        held, wrappers = set(map(id, parameters)), living(torch.nn.Module, _is_wrapper)
        return [type(w).__name__ for w in wrappers if not held.isdisjoint(map(id, w.parameters()))]

    if holding():
        gc.collect()
        if names := holding():
            raise ValueError(
                f"The gate's model is inside a {names[0]}, which the gate was not given. Make the "
                "gate after wrapping, and pass it the wrapper rather than its .module. For a part "
                "of the wrapped model, pass data_group= too."
            )


def refuse_gathered(model: torch.nn.Module, parameters: Sequence[torch.Tensor]) -> None:
    """After a forward pass alone, ``model.parameters()`` lists these in place of the shards."""
    if not set(map(id, parameters)).isdisjoint(map(id, fsdp2_gathered(model))):
        raise ValueError(
            "The optimizer holds the whole parameters that FSDP2 gathers for a forward pass, so it "
            "would never train their shards. Make it before the first forward pass, or call "
            "model.reshard() first."
        )


def _is_wrapper(module: Any) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    return isinstance(module, (DistributedDataParallel, *kinds)) and "_modules" in vars(module)


def living(kind: type[T], is_wanted: Callable[[T], bool] | None = None) -> list[T]:
    """Nothing lists a program's optimizers or models, so this searches its objects. It is slow."""
    found = [item for item in gc.get_objects() if issubclass(type(item), kind)]
    return found if is_wanted is None else list(filter(is_wanted, found))


def _ddp(model: torch.nn.Module, held: set[int]) -> Iterator[Wrapper]:
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            DDPInternals(module)  # which checks the private names
            named = {name: p for name, p in module.module.named_parameters() if id(p) in held}
            if ignored := [name for name in named if name in module.parameters_to_ignore]:
                raise ValueError(
                    f"DDP is told to ignore {listing(ignored)}, so nothing says whether the ranks "
                    "hold copies of them or parts. Make them DTensors outside the wrapper, or give "
                    "them to an optimizer that the gate does not step."
                )
            yield Wrapper(module, [module.process_group], list(named.values()))


def find(model: torch.nn.Module, parameters: Sequence[torch.Tensor]) -> list[Wrapper]:
    """The wrappers in ``model`` that hold any of ``parameters``."""
    held = set(map(id, parameters))
    every = [*_ddp(model, held), *fsdp1(model), *_fsdp2(model)]
    return [wrapper for wrapper in every if not held.isdisjoint(map(id, wrapper.parameters))]


def data_groups(wrappers: Sequence[Wrapper], given: Any) -> list[Any]:
    """The groups whose ranks see different batches."""
    if given is not None:
        if not isinstance(given, dist.ProcessGroup):
            raise TypeError(
                f"data_group must be a process group that this rank is in, not {given!r}. From a "
                "device mesh, pass mesh.get_group(name)."
            )
        return [given]
    spans = {tuple(tuple(dist.get_process_group_ranks(g)) for g in w.groups) for w in wrappers}
    if len(spans) > 1:
        raise ValueError(
            f"The model's wrappers span different ranks ({listing(sorted(spans), 3)}), so it is "
            "unclear which ranks see different batches. Say so with data_group=."
        )
    return wrappers[0].groups if wrappers else []
