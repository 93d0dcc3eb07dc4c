"""Hand-written loops. `plain` is right by default, and `fault` plants one fault in it."""

from __future__ import annotations

import secrets
from contextlib import nullcontext
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import parallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gradgate.torch
from diff_corpus.models import IGNORED, ROWS, build, data, loss_of

BATCH, UPDATES, CLIP = 8, 12, 0.5


def wrapped(model: nn.Module, how: str) -> Any:
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if how.startswith("fsdp1"):
        options = {"device_id": torch.device("cpu"), "use_orig_params": how == "fsdp1"}
        policy = fsdp.wrap.ModuleWrapPolicy([nn.TransformerEncoderLayer])
        return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, **options)
    if how == "fsdp2":
        for part in (*getattr(model, "layers", ()), model):
            fsdp.fully_shard(part, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    if how == "tensor":
        plan = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    if how == "renamed":
        return nn.Sequential(nn.Identity(), nn.Sequential(model))
    if how in ("inductor", "aot_eager"):
        return torch.compile(model, backend=how, fullgraph=True)
    return model


def optimizers_for(model: nn.Module, kind: str, **options: Any) -> list[Any]:
    parameters = [p for p in model.parameters() if p.requires_grad]
    if kind == "two":
        return [torch.optim.AdamW(half, **options) for half in (parameters[::2], parameters[1::2])]
    if kind == "muon":
        matrices, rest = ([p for p in parameters if (p.ndim == 2) == is_] for is_ in (True, False))
        return [torch.optim.Muon(matrices, **options), torch.optim.AdamW(rest, **options)]
    if kind == "sgd":
        return [torch.optim.SGD(parameters, lr=30 * options["lr"], momentum=0.9)]
    if kind == "zero":
        return [ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, **options)]
    if kind == "stochastic":
        return [gradgate.torch.optim.AdamW(parameters, rounding="stochastic", **options)]
    if kind == "gradgate":
        return [gradgate.torch.optim.AdamW(parameters, clip=CLIP, **options)]
    return [torch.optim.AdamW(parameters, fused=kind == "fused" or None, **options)]


def plain(
    kind: str = "text",
    window: int = 1,
    *,
    batch: int = BATCH,
    dtype: str = "float32",
    wrapper: str = "",
    optimizer: str = "adamw",
    clip: str = "torch",
    gate: str = "",
    dropout: float = 0.0,
    order: str = "fixed",
    seed: int = 0,
    lr: float = 3e-3,
    decay: float = 0.01,
    recomputes: bool = False,
    updates: int = UPDATES,
    fault: str = "",
    save_at: int | None = None,
    resumes: bool = False,
    forgets: str = "",
) -> None:
    """`batch` rows to an update, over `window` micro-batches and all ranks."""
    torch.manual_seed(seed)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if wrapper == "tensor":
        rank, ranks = 0, 1
    bare = build(kind, dropout).to(torch.bfloat16 if dtype == "bfloat16 weights" else torch.float32)
    if fault == "frozen":
        next(bare.parameters()).requires_grad_(False)
    if fault == "only the norm":
        bare.requires_grad_(False).norm.bias.requires_grad_()  # zeros, which no nudge moves
    if fault == "untied":
        bare.head.weight = nn.Parameter(bare.embed.weight.detach().clone())
    model = wrapped(bare, wrapper).train(fault != "eval")
    optimizers = optimizers_for(model, optimizer, lr=lr, weight_decay=decay)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.95) for each in optimizers]
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled=dtype in ("scaled", "float16"))
    low = getattr(torch, dtype) if dtype in ("bfloat16", "float16") else None
    inputs, labels = data(kind)  # after the optimizer, as in many a script
    if fault == "labels":
        labels = labels.roll(1, 0)
    state = {"weights": bare, "moments": optimizers[0], "scheduler": schedulers[0]}
    first = 0
    if resumes:
        saved = torch.load("saved.pt")
        for name, owner in state.items():
            if name != forgets:
                rate = optimizers[0].param_groups[0]["lr"]
                owner.load_state_dict(saved[name])
                if forgets == "scheduler":
                    optimizers[0].param_groups[0]["lr"] = rate
        if forgets == "moments":
            optimizers[0].param_groups[0]["lr"] = schedulers[0].get_last_lr()[0]
        first = 0 if forgets == "place" else saved["update"]

    dataset, rows = TensorDataset(inputs, labels), batch // window // ranks
    sampler: Any = None
    if ranks > 1 and fault != "same rows":
        sampler = DistributedSampler(dataset, shuffle=order == "shuffled")
    loader = DataLoader(dataset, rows, order == "shuffled" and not sampler, sampler)
    batches = islice(loader, first * window, None)
    if order == "offsets":
        torch.manual_seed(seed + rank)
        batches = (dataset[torch.randint(ROWS, (rows,))] for _ in range(updates * window))
    if resumes and forgets != "random":
        torch.set_rng_state(saved["random"])

    def mean_loss(pair: Any) -> torch.Tensor:
        x, y = pair
        if kind == "ragged":  # padded only to the batch's longest row
            x, y = (each[:, : int((x != 0).sum(1).max())] for each in (x, y))
        if dtype == "bfloat16 weights" and x.is_floating_point():
            x = x.bfloat16()
        with torch.autocast("cpu", low, enabled=low is not None):
            outputs = checkpoint(model, x, use_reentrant=False) if recomputes else model(x)
        if fault == "numpy noise":
            outputs = outputs + torch.from_numpy(np.random.randn(*outputs.shape[::-1]).T).float()
        if fault == "unseeded":
            outputs = outputs * (
                1 + 0.05 * torch.tensor([secrets.randbelow(99) / 99 for _ in range(4)])
            )
        return loss_of(kind, outputs, y)

    if gate:
        gated = gradgate.torch.Gate(
            model, optimizers, clip=CLIP, accumulate=window, scheduler=schedulers, scaler=scaler
        )
        if gate == "train":
            list(gated.train(loader, mean_loss))
        for pair in gated.epoch(loader) if gate == "backward" else ():
            gated.backward(mean_loss(pair))
            gated.step()
        return

    for update in range(first, updates):
        pairs = list(islice(batches, window))
        total = sum((y != IGNORED).sum() for _, y in pairs)
        if ranks > 1:
            dist.all_reduce(total)
        for pair in pairs:
            share = (pair[1] != IGNORED).sum() / total * ranks
            shares = {"undivided": 1, "twice": window**-2, "means": 1 / window, "sum": ranks}
            if fault == "cleared":
                model.zero_grad()
            with model.no_sync() if fault == "unsynced" else nullcontext():
                scaler.scale(mean_loss(pair) * shares.get(fault, share)).backward()
            if fault == "scheduler" and pair is not pairs[-1]:
                schedulers[0].step()
        for each in optimizers if fault != "scaled clip" and optimizer != "gradgate" else ():
            scaler.unscale_(each)
        _clip(model, "" if optimizer == "gradgate" else clip)
        for each, scheduler in zip(optimizers, schedulers, strict=True):
            if fault == "decay by hand":
                for parameter in model.parameters():
                    parameter.data.mul_(1 - 0.01 * scheduler.get_last_lr()[0])
            scaler.step(each)
            scheduler.step()
        scaler.update()
        if fault != "stale":
            model.zero_grad()
        if update + 1 == save_at:
            saved = {name: owner.state_dict() for name, owner in state.items()}
            torch.save(saved | {"update": save_at, "random": torch.get_rng_state()}, "saved.pt")
            return


def _clip(model: Any, how: str) -> None:
    if how == "by hand":
        grads = [p.grad for p in model.parameters()]
        factor = (CLIP / (torch.stack([g.norm() for g in grads]).norm() + 1e-6)).clamp(max=1)
        for grad in grads:
            grad.mul_(factor)
    elif how == "value":
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
    elif how == "clamp":
        for parameter in model.parameters():
            parameter.grad.clamp_(-0.01, 0.01)
    elif how == "gradgate":
        gradgate.torch.clip_grad_norm_(model, CLIP)
    elif how and isinstance(model, fsdp.FullyShardedDataParallel):
        model.clip_grad_norm_(CLIP)
    elif how:
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)


def gan(window: int = 1, fault: str = "") -> None:
    """Two optimizers in turn, with noise drawn outside the models."""
    generator, critic = (
        nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, width)) for width in (4, 1)
    )
    for_generator, for_critic = (
        torch.optim.Adam(each.parameters()) for each in (generator, critic)
    )
    softplus = nn.functional.softplus
    for real in torch.randn(UPDATES, BATCH, 4):
        if fault != "stale":
            for_critic.zero_grad()
        for part in real.chunk(window):
            fake = generator(torch.randn(len(part), 4)).detach()
            ((softplus(critic(fake)) + softplus(-critic(part))).mean() / window).backward()
        for_critic.step()
        for_generator.zero_grad()
        for part in real.chunk(window):
            (softplus(-critic(generator(torch.randn(len(part), 4)))).mean() / window).backward()
        for_generator.step()


def masked(window: int = 1, rate: float = 0.2, fault: str = "") -> None:
    """It tells the masked tokens of rows that have some noise added."""
    table, head = nn.Embedding(20, 8), nn.Linear(8, 20)
    optimizer = torch.optim.AdamW([*table.parameters(), *head.parameters()], 0.01)
    for batch in torch.randint(1, 20, (UPDATES, BATCH, 32)):
        masks = torch.bernoulli(torch.full(batch.shape, rate)).bool()
        for tokens, mask in zip(batch.chunk(window), masks.chunk(window), strict=True):
            if fault == "means":
                mask = torch.bernoulli(torch.full(tokens.shape, rate)).bool()
            noise = torch.randn(*tokens.shape, 8)
            inputs = table(tokens.masked_fill(mask, 0)) + noise
            if fault == "drawn anew":
                noise = torch.randn_like(noise)
            logits, labels = head(inputs - noise / 2), tokens.masked_fill(~mask, -100)
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
            (loss / window if fault == "means" else loss * mask.sum() / masks.sum()).backward()
            torch.rand(())  # so that other windows draw other numbers
        optimizer.step()
        optimizer.zero_grad()
