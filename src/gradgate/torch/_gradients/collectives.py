"""The two collectives that everything here is built from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradgate._kernels.mixed import grouped
from gradgate.torch._kernels.arrays import backend_on

# DDP's default: large enough to fill the interconnect, and small enough to copy.
_BUCKET_BYTES = 25 << 20


def all_reduce_max(values: Any, groups: Iterable[Any], device: torch.device) -> torch.Tensor:
    """The greatest of each of ``values`` over the ranks, in a new tensor on ``device``."""
    result: torch.Tensor = backend_on(device).array(values).clone()
    for group in groups:
        dist.all_reduce(result, dist.ReduceOp.MAX, group)
    return result


def all_reduce_sum(tensors: Sequence[torch.Tensor], group: Any, divisor: int = 1) -> None:
    """Replace each tensor with its sum over the group, divided: many tensors to a collective."""
    for bucket in _buckets(tensors):
        if bucket[0].is_sparse:
            total = (bucket[0] / divisor).coalesce()
            dist.all_reduce(total, group=group)
            bucket[0].copy_(total)
            continue
        # Divided first, so that a 16-bit sum cannot overflow where the mean does not.
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket]).div_(divisor)
        dist.all_reduce(flat, group=group)
        for tensor, total in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(total.view(tensor.shape))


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
