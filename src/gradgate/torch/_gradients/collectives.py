"""The collectives that everything here is built from, each on a device that its group serves."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradgate._kernels.mixed import grouped
from gradgate.torch._kernels.arrays import backend_on, upload

# DDP's default: large enough to fill the interconnect, and small enough to copy.
_BUCKET_BYTES = 25 << 20

_own_devices: dict[str, torch.device] = {}
"""By type. A script that never calls ``set_device`` has the same current device on every rank."""


def note_device(device: torch.device) -> None:
    """This rank's parameters are there, so collectives that have no tensor to go by use it too."""
    _own_devices[device.type] = device


def collective_device(group: Any, preferred: torch.device) -> torch.device:
    """``preferred`` if the group has a back end for it; else the CPU, or the group's device."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if preferred.type in served:
        return preferred
    return current_device("cpu" if "cpu" in served else served[0], group)


def current_device(device_type: str, group: Any) -> torch.device:
    """The device of this type that the group is bound to, or else this rank's own."""
    if device_type == "cpu":
        return torch.device("cpu")
    group = dist.group.WORLD if group is None else group
    bound: torch.device | None = group.bound_device_id
    if bound is not None and bound.type == device_type:
        return bound
    if device_type in _own_devices:
        return _own_devices[device_type]
    return torch.device(device_type, torch.get_device_module(device_type).current_device())


def all_reduce(tensor: torch.Tensor, operation: Any, group: Any) -> torch.Tensor:
    """Reduce a contiguous tensor in place, and return it."""
    staged = _staged(tensor, group)
    dist.all_reduce(staged, operation, group)
    return tensor if staged is tensor else tensor.copy_(_moved(staged, tensor.device))


def all_reduce_max(values: Any, groups: Iterable[Any], device: torch.device) -> torch.Tensor:
    """The greatest of each of ``values`` over the ranks, in a new tensor on ``device``."""
    result: torch.Tensor = backend_on(device).array(values).clone()
    for group in groups:
        all_reduce(result, dist.ReduceOp.MAX, group)
    return result


def all_reduce_sum(tensors: Sequence[torch.Tensor], group: Any, divisor: int = 1) -> None:
    """Replace each tensor with its sum over the group, divided: many tensors to a collective."""
    for bucket in _buckets(tensors):
        if bucket[0].is_sparse:
            bucket[0].copy_(_sparse_sum(bucket[0] / divisor, group))
            continue
        # Divided first, so that a 16-bit sum cannot overflow where the mean does not.
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket]).div_(divisor)
        all_reduce(flat, dist.ReduceOp.SUM, group)
        pairs = zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True)
        torch._foreach_copy_(bucket, [total.view(tensor.shape) for tensor, total in pairs])


def gather_objects(value: Any, group: Any) -> list[Any]:
    """Each rank's object, with its tensors on the CPU or on this rank's own device. This waits."""
    _Pickler(file := io.BytesIO()).dump(value)
    ours = torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)
    return [pickle.loads(data.numpy(force=True).tobytes()) for data in _gather_uneven(ours, group)]


class _Pickler(pickle.Pickler):
    """PyTorch's own pickle of a tensor would put it on the sender's GPU."""

    def reducer_override(self, item: Any) -> Any:
        if type(item) is torch.Tensor and not item.is_cpu:
            return _on_own_device, (item.detach().cpu(), item.device.type, item.requires_grad)
        return NotImplemented


def _on_own_device(values: torch.Tensor, device_type: str, requires_grad: bool) -> torch.Tensor:
    return values.to(current_device(device_type, None)).requires_grad_(requires_grad)


def gather_on_first(value: Any, group: Any) -> list[Any] | None:
    """Each rank's object on the group's first rank. A device holds one bucket of them at a time."""
    torch.save(value, file := io.BytesIO())
    ours = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    sizes = torch.cat(
        _all_gather(ours.new_full((1,), len(ours), dtype=torch.int64), group)
    ).tolist()
    first = dist.get_global_rank(group, 0)
    files = [io.BytesIO() for _ in sizes] if dist.get_rank() == first else None
    step = min(max(sizes), _BUCKET_BYTES // len(sizes))
    for start in range(0, max(sizes), step):
        part = ours[start : start + step]
        sent = _staged(torch.nn.functional.pad(part, (0, step - len(part))), group)
        received = sent.new_empty(len(files or ()), step)
        dist.gather(sent, list(received) or None, first, group)
        for each, row, size in zip(files or (), received.numpy(force=True), sizes, strict=False):
            each.write(row[: max(0, size - start)])
    return files and [_load(files.pop(0)) for _ in sizes]


def _load(file: io.BytesIO) -> Any:
    file.seek(0)
    return torch.load(file, "cpu", weights_only=False)


def _gather_uneven(rows: torch.Tensor, group: Any) -> list[torch.Tensor]:
    counts = torch.cat(
        _all_gather(rows.new_full((1,), len(rows), dtype=torch.int64), group)
    ).tolist()
    padded = rows.new_zeros(max(1, *counts), *rows.shape[1:])
    padded[: len(rows)] = rows
    return [piece[:count] for piece, count in zip(_all_gather(padded, group), counts, strict=True)]


def _sparse_sum(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    """NCCL has no sparse all-reduce, so the ranks gather each other's entries and add them up."""
    tensor = tensor.coalesce()
    gathered = [
        torch.cat(_gather_uneven(entries, group)).to(tensor.device)
        for entries in (tensor.indices().T, tensor.values())
    ]
    return torch.sparse_coo_tensor(
        gathered[0].T, gathered[1], tensor.shape, check_invariants=False
    ).coalesce()


def _all_gather(tensor: torch.Tensor, group: Any) -> list[torch.Tensor]:
    staged = _staged(tensor, group)
    pieces = [torch.empty_like(staged) for _ in range(dist.get_world_size(group))]
    dist.all_gather(pieces, staged, group)
    return pieces


def _staged(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    return _moved(tensor, collective_device(group, tensor.device))


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.device == device:
        return tensor
    return upload(tensor, device) if tensor.is_cpu else tensor.to(device)


def _buckets(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    def kind(i: int) -> Any:
        return i if tensors[i].is_sparse else (tensors[i].device, tensors[i].dtype)

    for indices in grouped(range(len(tensors)), kind).values():
        bucket: list[torch.Tensor] = []
        size = 0
        for tensor in (tensors[i] for i in indices):
            bucket.append(tensor)
            size += tensor.numel() * tensor.element_size()
            if size >= _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket
