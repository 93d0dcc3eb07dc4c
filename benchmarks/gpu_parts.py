"""The parts of gpu.py that time gradgate, or train with it, on both kernel paths."""

from __future__ import annotations

import copy
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from gpu_kit import PATHS, Line, Setting, Work, on_each_path, process_group
from harness import Shapes, figure, in_turn, times
from torch import nn

import gradgate.torch as gg
from gradgate._kernels.choice import choice


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def race(
    setting: Setting, ours: Work, peers: Mapping[str, Work], prepare: Work
) -> dict[str, float]:
    """Times in ms for each path and each peer, from an idle device until it is idle again."""

    def finished(work: Work, path: str = "") -> Work:
        def run() -> None:
            os.environ["GRADGATE_KERNELS"] = path
            work()
            wait(setting.device)

        return run

    contenders = {path: finished(ours, path) for path in on_each_path(lambda: (prepare(), ours()))}
    contenders |= {name: finished(work) for name, work in peers.items()}
    return in_turn(contenders, finished(prepare), setting.seconds, setting.rounds)


def speed(
    name: str, ms: Mapping[str, float], peer: str, target: float = 1.0, path: str = "portable"
) -> Line:
    """Each path's time, and its speed as a multiple of the peer's. The target is for ``path``."""
    cells = [f"{figure(ms[p])} ms, {times(ms[peer] / ms[p])}" if p in ms else "" for p in PATHS]
    verdict = "FAILED" if not all(cells) else "met" if ms[peer] / ms[path] >= target else "missed"
    return Line(name, *cells, f"{peer}: {figure(ms[peer])} ms", f"{path}: {times(target)}", verdict)


def make_parameters(
    shapes: Shapes, device: str, dtype: torch.dtype = torch.float32
) -> tuple[list[torch.Tensor], Work]:
    """Parameters with gradients, and a function that writes those anew."""
    parameters = [nn.Parameter(torch.randn(shape, device=device, dtype=dtype)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    grads, sources = [p.grad for p in parameters], [p.detach() for p in parameters]
    return parameters, partial(torch._foreach_copy_, grads, sources)


def each_model(setting: Setting) -> Iterator[tuple[str, list[torch.Tensor], Work]]:
    for name, shapes in setting.models.items():
        for dtype in ("float32", "bfloat16"):
            yield (
                f"{name}, {dtype}",
                *make_parameters(shapes, setting.device, getattr(torch, dtype)),
            )


def foreach_clip(parameters: list[torch.Tensor], limit: float = 1.0) -> torch.Tensor:
    return nn.utils.clip_grad_norm_(parameters, limit, foreach=True)


def clips(setting: Setting) -> Iterator[Line]:
    def clip(
        own: list[torch.Tensor], restore: Work, limit: float, **more: Work
    ) -> dict[str, float]:
        peers = {"foreach": partial(foreach_clip, own, limit), **more}
        return race(setting, partial(gg.clip_grad_norm_, own, limit), peers, restore)

    for name, own, restore in each_model(setting):
        yield speed(f"Clip {name}", clip(own, restore, 1.0), "foreach")
        # A consumer card has few float64 units, so there arithmetic may bound our sums.
        grads, peer = [p.grad for p in own], "float32 sums"
        peers = {peer: partial(nn.utils.get_total_norm, grads, foreach=True)}
        ms = race(setting, partial(gg.get_total_norm, grads), peers, restore)
        yield speed(f"Norm in float64, {name}", ms, peer, 0.9)
    ms = clip(*make_parameters(setting.tiny, setting.device), 1.0)
    yield speed(f"Clip {len(setting.tiny):,} small tensors", ms, "foreach", 5, "triton")

    shapes = [(50, 50)]
    if setting.device == "cuda":  # a billion elements, or as many as fit at 16 bytes each
        shapes = [(2000, 2000)] * max(1, min(250, torch.cuda.mem_get_info()[0] // (16 * 2000**2)))
    large, restore = make_parameters(shapes, setting.device)
    flat = torch.ones(sum(map(torch.numel, large)), device=setting.device)
    name = f"Clip {len(flat):,} float32, limit"
    ms = clip(large, restore, 1e9, floor=flat.sum)
    yield speed(f"{name} not reached", ms, "floor", 1 / 1.1, "triton")
    yield speed(f"{name} not reached", ms, "foreach", 2.5, "triton")
    ms = clip(large, restore, 1.0, floor=lambda: (flat.sum(), flat.mul_(-1)))
    yield speed(f"{name} reached", ms, "floor", 1 / 1.1, "triton")
    yield speed(f"{name} reached", ms, "foreach")


def steps(setting: Setting) -> Iterator[Line]:
    for name, own, restore in each_model(setting):
        yield from steps_of(setting, name, own, restore)


def steps_of(setting: Setting, name: str, own: list[torch.Tensor], restore: Work) -> Iterator[Line]:
    fused, peer = torch.optim.AdamW(own, fused=True), "clip and fused AdamW"
    peers = {peer: lambda: (foreach_clip(own), fused.step()), "fused AdamW alone": fused.step}
    ms = race(setting, gg.optim.AdamW(own, clip=1.0).step, peers, restore)
    yield speed(f"`AdamW(clip=1.0)`, {name}", ms, peer)
    yield speed(f"`AdamW(clip=1.0)`, {name}", ms, "fused AdamW alone", 0.9, "triton")

    # The backward pass is inside the clock on both sides, as a gate must see it.
    def loss() -> torch.Tensor:
        return torch.stack([p.view(-1)[0] for p in own]).sum()

    def recipe() -> None:
        loss().backward()
        foreach_clip(own)
        fused.step()
        fused.zero_grad()

    fused.zero_grad()
    with gg.Gate(nn.ParameterList(own), torch.optim.AdamW(own, fused=True), clip=1.0) as gate:
        ms = race(setting, lambda: (gate.backward(loss()), gate.step()), {peer: recipe}, list)
    yield speed(f"Backward and `Gate.step`, {name}", ms, peer)


class Bytes(nn.Module):
    """Predicts each byte of a text from those before it."""

    LENGTH = 32

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(128, width), nn.Linear(width, 128)
        self.block = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(self.LENGTH, rows.device)
        logits = self.head(self.block(self.embedding(rows[:, :-1]), mask, is_causal=True))
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), rows[:, 1:].flatten())


def train(setting: Setting, model: nn.Module, way: str, dtype: torch.dtype) -> tuple[float, float]:
    """The last loss on the project's own pages, and the ms for an update of two micro-batches."""
    pages = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].glob("docs/*.md"))))
    rows = (torch.tensor(list(pages)) % 128).unfold(0, Bytes.LENGTH + 1, 7)
    picks = torch.randint(len(rows), (setting.updates, 2, 16), generator=torch.manual_seed(0))
    windows, own = rows[picks].to(setting.device), list(model.parameters())
    scaler = torch.amp.GradScaler(setting.device, 1024.0, enabled=dtype == torch.float16)
    if way == "recipe" or way == "gate":
        optimizer = torch.optim.AdamW(own, fused=True)
    else:
        optimizer = gg.optim.AdamW(own, clip=0.5)
    gate = None
    if way.startswith("gate"):
        clip = 0.5 if way == "gate" else None
        gate = gg.Gate(model, optimizer, clip=clip, accumulate=2, scaler=scaler)
    for index, window in enumerate(windows):
        if index == 1:  # the first update builds kernels and state
            wait(setting.device)
            start = time.perf_counter()
        for batch in window:
            with torch.autocast(setting.device, dtype, enabled=dtype != torch.float32):
                loss = model(batch)
            if gate:
                gate.backward(loss)
                gate.step()
            else:
                scaler.scale(loss / 2).backward()
        if not gate:
            if way == "recipe":
                scaler.unscale_(optimizer)
                foreach_clip(own, 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return loss.item(), 1000 * (time.perf_counter() - start) / (len(windows) - 1)


def trained(
    setting: Setting,
    name: str,
    way: str,
    dtype: torch.dtype,
    wrap: Callable[[nn.Module], nn.Module] = lambda model: model,
) -> Line:
    torch.manual_seed(0)
    model = Bytes(setting.width).to(setting.device)
    wanted, ms = train(setting, wrap(copy.deepcopy(model)), "recipe", dtype)
    found = on_each_path(lambda: train(setting, wrap(copy.deepcopy(model)), way, dtype))
    good = len(found) == len(PATHS) and all(abs(x / wanted - 1) < 0.02 for x, _ in found.values())
    cells = ["loss {:.4f}, {:.2f} ms".format(*found[p]) if p in found else "" for p in PATHS]
    peer = f"PyTorch's recipe: loss {wanted:.4f}, {ms:.2f} ms"
    return Line(name, *cells, peer, "the loss within 2%", "passed" if good else "FAILED")


def training(setting: Setting) -> Iterator[Line]:
    for name, way, dtype in [
        ("`Gate`, float32", "gate", torch.float32),
        ("`Gate` with our AdamW, bfloat16", "gate, ours", torch.bfloat16),
        ("`Gate`, float16 with a scaler", "gate", torch.float16),
        ("our AdamW alone, float16 with a scaler", "ours", torch.float16),
    ]:
        yield trained(setting, f"Train with {name}", way, dtype)


def one_rank(setting: Setting) -> Iterator[Line]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with tempfile.TemporaryDirectory() as folder:
        backend = process_group(setting, folder, 0, 1)
        try:
            ddp = nn.parallel.DistributedDataParallel
            yield trained(setting, f"Train with DDP over {backend}", "gate", torch.float32, ddp)
            shard = partial(fully_shard, mesh=init_device_mesh(setting.device, (1,)))
            name = f"Train with FSDP2 over {backend}"
            yield trained(setting, name, "gate, ours", torch.float32, shard)
        finally:
            dist.destroy_process_group()


def native(setting: Setting) -> Iterator[Line]:
    """The C++ kernels beside the device: alone on pinned memory, and for a part of a model."""
    name = "Native kernels beside the device"
    os.environ["GRADGATE_KERNELS"] = ""
    if not choice().native:
        yield Line(name, verdict="not built")
        return
    ends = []
    for devices in (["cpu", "cpu"], ["cpu", setting.device], [setting.device] * 2):
        torch.manual_seed(0)
        values = [torch.randn(2, 70_000, pin_memory=setting.device == "cuda") for _ in devices]
        own = [nn.Parameter(v[0].to(device)) for v, device in zip(values, devices, strict=True)]
        optimizer = gg.optim.AdamW(own, lr=0.1, eps=1e-3, clip=1.0)
        for p, (_, gradient) in zip(own, values, strict=True):
            p.grad = gradient.to(p.device)
        optimizer.step()
        ends.append(torch.cat([p.detach().cpu() for p in own]))
    good = all(torch.allclose(end, ends[0], rtol=0, atol=1e-5) for end in ends)
    yield Line(name, choice().isa, target="equal steps", verdict="passed" if good else "FAILED")
