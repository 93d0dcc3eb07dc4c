"""Tensors whose elements lie on several ranks, for code that is written for one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradgate._core.norms import Norms
from gradgate.torch._gradients import layout
from gradgate.torch._gradients.norms import reduce_norms


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, or a plain tensor itself."""
    if type(tensor) is torch.Tensor or not isinstance(tensor, layout.dtensor_type()):
        return tensor
    return tensor.to_local()  # type: ignore[no-any-return]


def local_parts(tensors: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
    if not layout.running():
        return tensors
    if layout.all_dtensors(tensors):
        return list(map(layout.LOCAL, tensors))
    dtensor = layout.dtensor_type()
    return [layout.LOCAL(t) if isinstance(t, dtensor) else t for t in tensors]


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """A small DTensor as a plain one, or a plain tensor itself."""
    if type(tensor) is torch.Tensor or not isinstance(tensor, layout.dtensor_type()):
        return tensor
    return tensor.detach().full_tensor()  # type: ignore[no-any-return]


def replicated_like(value: torch.Tensor, tensors: Sequence[Any]) -> torch.Tensor:
    """``value`` as a DTensor, if all of ``tensors`` are DTensors on one mesh."""
    if (mesh := layout.common_mesh(tensors)) is None:
        return value
    return layout.dtensor_type().from_local(value, mesh)  # type: ignore[no-any-return]


def whole_norms(parameters: Sequence[torch.Tensor], norms: Norms) -> Norms:
    """From the 2-norms of local tensors, each laid out as its parameter is, those of the whole."""
    if not (rounds := layout.rounds(parameters)):
        return norms
    result = reduce_norms(norms, 2, rounds, parameters[0].device)
    if isinstance(norms.scale, torch.Tensor):
        return Norms(norms.xp, result.scale.to(norms.scale), result.ratio.to(norms.scale))
    return Norms(norms.xp, result.scale.numpy(force=True), result.ratio.numpy(force=True))


def pack(gradient: torch.Tensor) -> dict[str, Any]:
    """A CPU copy of this rank's part, in a form that ``torch.load(weights_only=True)`` opens."""
    placements = [
        getattr(p, "reduce_op", "same" if hasattr(p, "dim") else "replicate")
        for p in getattr(gradient, "placements", ())
    ]
    return {"values": local(gradient.detach()).to("cpu", copy=True), "placements": placements}


def unpack(packed: Mapping[str, Any], parameter: Any, dtype: torch.dtype) -> torch.Tensor:
    values: torch.Tensor = packed["values"].to(parameter.device, dtype, copy=True)
    if not isinstance(parameter, layout.dtensor_type()):
        expected = parameter.shape
    elif set(packed["placements"]) == {"same"}:
        expected = local(parameter.detach()).shape
    else:
        expected = values.shape
    if values.shape != expected or len(packed["placements"]) != len(
        getattr(parameter, "placements", ())
    ):
        raise ValueError(
            f"A saved gradient of shape {tuple(values.shape)} does not fit this rank's part of its "
            "parameter. Shard the model as in the saved run, or save just after an update."
        )
    if not packed["placements"]:
        return values
    from torch.distributed.tensor import DTensor, Partial, Replicate

    placements = [
        placement if saved == "same" else Replicate() if saved == "replicate" else Partial(saved)
        for saved, placement in zip(packed["placements"], parameter.placements, strict=True)
    ]
    shape, stride = parameter.shape, parameter.stride()
    return DTensor.from_local(values, parameter.device_mesh, placements, shape=shape, stride=stride)
