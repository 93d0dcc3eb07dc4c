"""Loops for two ranks, in a process group that is already running."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader, DistributedSampler

import gradgate.torch
from check_corpus.kit import (
    UNEVEN,
    batches,
    dataset,
    fit,
    loop,
    loss_of,
    mlp,
    padded,
    start,
    windows,
)


def _train(forward: Any, optimizer: Any, before_step: Any = None, after_step: Any = None) -> Any:
    torch.manual_seed(dist.get_rank() + 1)
    for index, batch in enumerate(batches(), start=1):
        optimizer.zero_grad()
        loss_of(forward, batch).backward()
        if before_step:
            before_step()
        optimizer.step()
        if after_step:
            after_step(index)
    return forward


def _average(tensors: Any) -> None:
    for tensor in tensors:
        dist.all_reduce(tensor.data)
        tensor.data /= dist.get_world_size()


@loop("replicas-differ", ranks=2, report="kohya-ss/sd-scripts 989")
def wrapper_bypassed() -> Any:
    """The loss comes from `ddp.module`"""
    model, optimizer = start()
    ddp = DDP(model)
    return _train(ddp.module, optimizer)


@loop("replicas-differ", ranks=2)
def never_wrapped() -> Any:
    """The model is not wrapped in DDP at all"""
    return _train(*start())


@loop("replicas-differ", ranks=2)
def unfrozen_after_wrapping() -> Any:
    """A layer is unfrozen after DDP has wrapped the model"""
    model, optimizer = start()
    model[0].requires_grad_(False)
    return _train(DDP(model).requires_grad_(), optimizer)


@loop("replicas-differ", ranks=2)
def never_broadcast() -> Any:
    """Gradients are averaged by hand, but each rank starts from its own seed"""
    torch.manual_seed(dist.get_rank())
    model, optimizer = start()
    return _train(model, optimizer, lambda: _average(p.grad for p in model.parameters()))


@loop("replicas-differ", ranks=2)
def scheduler_on_one_rank() -> Any:
    """Only rank 0 steps the scheduler"""
    model, optimizer = start()
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    return _train(DDP(model), optimizer, after_step=lambda _: dist.get_rank() or schedule.step())


@loop("replicas-differ", ranks=2, report="lucidrains/DALLE-pytorch 268")
def plateau_on_each_ranks_loss() -> Any:
    """`ReduceLROnPlateau` is given each rank's own loss"""
    model, optimizer = start()
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

    def adjust(_: int) -> None:
        schedule.step(loss_of(model, batches([8])[0]).item())

    return _train(DDP(model), optimizer, after_step=adjust)


def _accumulate(sizes: Any) -> Any:
    model, optimizer = start()
    ddp = DDP(model, gradient_as_bucket_view=True)
    torch.manual_seed(dist.get_rank() + 1)
    for first, last in windows(batches(sizes), 2):
        with ddp.no_sync():
            (loss_of(ddp, first) / 2).backward()
        (loss_of(ddp, last) / 2).backward()
        clip_grad_norm_(ddp.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return model


@loop("uneven-weights", ranks=2)
def uneven_on_one_rank() -> Any:
    """A mean of means under `no_sync`, on the second rank alone"""
    return _accumulate(UNEVEN if dist.get_rank() else [8] * 12)


@loop(ranks=2)
def ddp_with_no_sync() -> Any:
    """DDP, with `no_sync` and gradients that are views of its buckets"""
    return _accumulate([8] * 12)


@loop(ranks=2)
def averaged_by_hand() -> Any:
    """Gradients are averaged by hand"""
    model, optimizer = start()
    return _train(model, optimizer, lambda: _average(p.grad for p in model.parameters()))


@loop(ranks=2)
def local_sgd() -> Any:
    """Local SGD, which averages the weights after every fifth step"""
    model, optimizer = start()
    return _train(model, optimizer, after_step=lambda n: n % 5 or _average(model.parameters()))


@loop(ranks=2)
def a_model_for_each_rank() -> Any:
    """Each rank has weights of its own, as under tensor or expert parallelism"""
    torch.manual_seed(dist.get_rank())
    return _train(*start())


@loop(ranks=2)
def a_rate_for_each_rank() -> Any:
    """A sweep: each rank trains the same initial weights at a rate of its own"""
    return _train(*start(lr=0.01 * (dist.get_rank() + 1)))


@loop(ranks=2)
def zero_redundancy() -> Any:
    """`ZeroRedundancyOptimizer`"""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    ddp = DDP(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)))
    return _train(ddp, ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam))


def _sharded(sizes: Any) -> Any:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(mlp(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank() + 1)
    for window in windows(batches(sizes), 3):
        for batch in window:
            model.set_requires_gradient_sync(batch is window[-1])
            (loss_of(model, batch) / 3).backward()
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop(ranks=2)
def fsdp2() -> Any:
    """FSDP2, which reduces only in a window's last pass"""
    return _sharded([8] * 12)


@loop("uneven-weights", ranks=2)
def fsdp2_mean_of_means() -> Any:
    """A mean of means under FSDP2"""
    return _sharded(UNEVEN)


def _own_labels() -> Any:
    torch.manual_seed(dist.get_rank() + 1)
    return padded([4 + 12 * dist.get_rank()] * 8)


@loop("uneven-weights", ranks=2)
def a_mean_on_each_rank() -> Any:
    """Under DDP, each rank takes the mean over its own count of labels"""
    ddp = DDP(mlp())
    return fit(ddp, (loss_of(ddp, batch) for batch in _own_labels()))


@loop(ranks=2)
def a_mean_over_all_ranks() -> Any:
    """Each rank divides its sum by the ranks' mean count of labels"""
    ddp = DDP(mlp())
    return fit(ddp, (loss_of(ddp, batch, reduction="sum") / 10 for batch in _own_labels()))


def _own_labels_by_hand(factor: float) -> Any:
    model, optimizer = start()
    for batch in _own_labels():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        _average(p.grad.mul_(factor) for p in model.parameters())
        optimizer.step()
    return model


@loop("uneven-weights", ranks=2)
def means_averaged_by_hand() -> Any:
    """Means over unequal counts are averaged by hand"""
    return _own_labels_by_hand(1.0)


@loop(ranks=2)
def means_weighed_by_hand() -> Any:
    """Means over unequal counts are weighed by them, and averaged by hand"""
    return _own_labels_by_hand(0.4 + 1.2 * dist.get_rank())


def _own_labels_gated(**options: Any) -> Any:
    model, optimizer = start()
    ddp = DDP(model)
    with gradgate.torch.Gate(ddp, optimizer, clip=0.1, accumulate=2) as gate:
        for batch in gate.epoch(_own_labels()):
            gate.backward(loss_of(ddp, batch), **options)
            gate.step()
    return model


@loop(ranks=2)
def a_gate_on_each_rank() -> Any:
    """A Gate weighs ranks with unequal counts of labels"""
    return _own_labels_gated()


@loop("uneven-weights", ranks=2)
def a_gate_told_that_ranks_are_alike() -> Any:
    """A Gate is given `weight=1` on ranks with unequal counts of labels"""
    return _own_labels_gated(weight=1)


def _clipped_by_hand(clips_first: bool) -> Any:
    model, optimizer = start()

    def before_step() -> None:
        if clips_first:
            clip_grad_norm_(model.parameters(), 0.1)
        _average(p.grad for p in model.parameters())
        if not clips_first:
            clip_grad_norm_(model.parameters(), 0.1)

    return _train(model, optimizer, before_step)


@loop("clip-per-micro-batch", ranks=2)
def clip_before_averaging() -> Any:
    """Each rank clips its own gradients, and then they are averaged"""
    return _clipped_by_hand(clips_first=True)


@loop(ranks=2)
def clip_after_averaging() -> Any:
    """Gradients are averaged by hand, and then clipped"""
    return _clipped_by_hand(clips_first=False)


@loop("same-data", ranks=2)
def one_seed_for_all_ranks() -> Any:
    """All ranks draw their batches from one seed"""
    ddp = DDP(mlp())
    return fit(ddp, (loss_of(ddp, batch) for batch in batches()))


@loop("same-data", ranks=2)
def no_distributed_sampler() -> Any:
    """There is no `DistributedSampler`, and each rank adds noise of its own"""
    ddp, loader = DDP(mlp()), DataLoader(dataset(48), 8)
    torch.manual_seed(dist.get_rank())
    return fit(ddp, (loss_of(ddp, (x + torch.randn_like(x), y)) for x, y in loader))


@loop(ranks=2)
def one_batch_cut_for_the_ranks() -> Any:
    """All ranks read one batch, and each takes its part"""
    ddp, rank = DDP(mlp()), dist.get_rank()
    loader = DataLoader(dataset(48), 8)
    return fit(ddp, (loss_of(ddp, (x[rank::2], y[rank::2])) for x, y in loader))


@loop(ranks=2)
def one_loss_over_gathered_features() -> Any:
    """A contrastive loss over the features of all ranks, which is the same on each"""
    ddp = DDP(mlp())
    torch.manual_seed(dist.get_rank() + 1)

    def loss(x: Any) -> Any:
        own = ddp(x)
        parts = [torch.empty_like(own) for _ in range(2)]
        dist.all_gather(parts, own.detach())
        parts[dist.get_rank()] = own
        return nn.functional.cross_entropy(torch.cat(parts) @ torch.cat(parts).T, torch.arange(16))

    return fit(ddp, (loss(x) for x, _ in batches()))


def _epochs(sets_epoch: bool) -> Any:
    ddp, rows = DDP(mlp()), dataset(64)
    loader = DataLoader(rows, 8, sampler=DistributedSampler(rows))
    optimizer = torch.optim.AdamW(ddp.parameters())
    for epoch in range(3):
        if sets_epoch:
            loader.sampler.set_epoch(epoch)
        fit(ddp, (loss_of(ddp, batch) for batch in loader), optimizer)
    return ddp


@loop("same-data", ranks=2)
def no_set_epoch() -> Any:
    """`DistributedSampler.set_epoch` is never called"""
    return _epochs(sets_epoch=False)


@loop(ranks=2)
def with_set_epoch() -> Any:
    """A `DistributedSampler` with `set_epoch`"""
    return _epochs(sets_epoch=True)


@loop(ranks=2)
def compiled_wrapper() -> Any:
    """`torch.compile` around DDP"""
    model, optimizer = start()
    _train(torch.compile(DDP(model), backend="eager"), optimizer)
    return model
