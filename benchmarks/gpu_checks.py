"""The parts of gpu.py that check what only a GPU has: graphs, NCCL, its memory, its attention."""

from __future__ import annotations

import copy
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from gpu_kit import Line, Setting, Unavailable, checked, process_group
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.utils import parameters_to_vector
from torch.utils.checkpoint import checkpoint

import gradgate
import gradgate.torch as gg
from gradgate.torch._distributed import watch
from gradgate.torch._private import has_cuda_graph_trees

SAME_UPDATE = "the large batch's update, within 0.1%"
RANK_SECONDS = 30
Function = Callable[[Tensor], Tensor]


def network(device: str, width: int = 64) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 1)).to(device)


def random(device: str, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device)


def loss_of(model: Function, batch: Tensor) -> Tensor:
    return (model(batch).float() - 1).square().mean()


def gate_of(model: nn.Module, accumulate: int = 1) -> gg.Gate:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return gg.Gate(model, optimizer, clip=1.0, accumulate=accumulate)


def expectation(model: nn.Module, large_batches: Sequence[Tensor]) -> Callable[[], str]:
    """Train a copy with PyTorch alone. The function raises unless the model has moved alike."""
    twin, start = copy.deepcopy(model), parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for batch in large_batches:
        loss_of(twin, batch).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    end = parameters_to_vector(twin.parameters()).detach()

    def compare() -> str:
        found = parameters_to_vector(model.parameters()).detach()
        error = float(torch.dist(found, end) / torch.dist(start, end))
        assert error < 1e-3, f"the update is off by {error:.1%}"
        return f"off by {error:.0e}"

    return compare


def graphed(model: nn.Module, sample: Tensor) -> Function:
    if sample.is_cuda:
        return torch.cuda.make_graphed_callables(model, (sample.clone(),))
    for p in model.parameters():  # as a graph does, each pass writes to the same memory
        p.register_hook(partial(lambda static, grad: static.copy_(grad).detach(), p.data.clone()))
    return model


def compiled(model: nn.Module, sample: Tensor) -> Function:
    options = {"mode": "reduce-overhead"} if sample.is_cuda else {"backend": "eager"}
    return torch.compile(model, **options)


def graphs(setting: Setting) -> Iterator[Line]:
    def check(capture: Callable[[nn.Module, Tensor], Function], way: str) -> str:
        model, windows = network(setting.device), random(setting.device, 4, 3, 8, 16)
        compare, batches = expectation(model, windows.flatten(1, 2)), list(windows.flatten(0, 1))
        loss = partial(loss_of, capture(model, batches[0]))
        with gate_of(model, accumulate=3) as gate:
            if way == "train":
                list(gate.train(batches, loss))
            for batch in batches if way == "backward" else ():
                gate.backward(loss(batch))
                gate.step()
        if capture is compiled and setting.device == "cuda":
            assert has_cuda_graph_trees(), "no graph was recorded, or gradgate has not seen it"
        return compare()

    for name, capture in {"make_graphed_callables": graphed, "reduce-overhead": compiled}.items():
        for way in ("backward", "train"):
            yield checked(f"`{name}` under `{way}`", SAME_UPDATE, partial(check, capture, way))


def weights(setting: Setting) -> Iterator[Line]:
    def rounding() -> str:
        model = nn.LayerNorm(4096, bias=False, device=setting.device, dtype=torch.bfloat16)
        gate = gg.Gate(model, torch.optim.Adam(model.parameters(), lr=1e-3, fused=True))
        list(gate.train(range(60), lambda _: model.weight.float().mean()))
        moved = 1 - model.weight.float().mean().item()
        assert abs(moved - 0.05) < 0.003, f"they moved by {moved:.4f}"
        return f"moved by {moved:.4f}"

    def recovery() -> str:
        model, batches = network(setting.device), random(setting.device, 6, 8, 16)
        compare = expectation(model, batches[:2])
        optimizer, recover = torch.optim.SGD(model.parameters(), lr=0.1), gradgate.Recover(2)
        gate = gg.Gate(model, optimizer, clip=1.0, recover=recover, health=1)
        for report in gate.train(batches, partial(loss_of, model)):
            if report.step == 4:
                next(model.parameters()).data.fill_(torch.nan)
        assert (report.recovered, len(report.peaks or ())) == (2, 4), report
        return compare()

    yield checked("`rounding`", "50 of 60 updates of 0.001", rounding)
    yield checked("`recover`, with `health`", SAME_UPDATE, recovery)


def memory(setting: Setting) -> Iterator[Line]:
    """Each activation takes 1 GiB, and all but 1 GiB of the device is filled."""
    is_real = setting.device == "cuda"
    size = 1 << 14 if is_real else 8
    model, batch = network(setting.device, size), random(setting.device, size, 16)

    def loss(rows: Tensor) -> Tensor:
        if not is_real and len(rows) > 2:
            raise torch.OutOfMemoryError
        return loss_of(model, rows)

    def check() -> str:
        compare = expectation(model, [batch] * 2)
        torch.cuda.empty_cache()
        spare = max(0, torch.cuda.mem_get_info()[0] - 2**30) if is_real else 0
        ballast = torch.empty(spare, dtype=torch.uint8, device=setting.device)
        try:
            loss(batch)
        except torch.OutOfMemoryError:
            pass
        else:
            raise Unavailable("the device's memory does not run out")
        with gate_of(model) as gate:
            list(gate.train([batch] * 2, loss, split=True))
        del ballast
        return compare()

    yield checked("`split=True` when memory runs out", SAME_UPDATE, check)


class Attention(nn.Module):
    """With one head. ``None`` for a back end stands for FlexAttention."""

    def __init__(self, backend: SDPBackend | None, dropout: float) -> None:
        super().__init__()
        self.backend, self.dropout = backend, dropout

    def forward(self, x: Tensor) -> Tensor:
        heads = [x[:, None].to(torch.float16 if x.is_cuda else x.dtype)] * 3
        if self.backend is None:
            return flex_attention(*heads)
        with sdpa_kernel(self.backend):
            return nn.functional.scaled_dot_product_attention(*heads, None, self.dropout, True)


class Root(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sqrt()


def attending(device: str, backend: SDPBackend | None, dropout: float = 0.0) -> tuple[Any, Tensor]:
    """A model, and a good batch. Its length is one at which a logsumexp is padded."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64, bias=False), Root(), Attention(backend, dropout))
    nn.init.uniform_(model[0].weight, 0.1, 0.2)
    model, batch = model.to(device), random(device, 4, 40, 64).abs()
    try:
        loss_of(model, batch).backward()
    except RuntimeError as error:
        raise Unavailable("PyTorch cannot run it here") from error
    model.zero_grad()
    return model, batch


def finds_the_root(model: nn.Module, forward: Function, batch: Tensor) -> None:
    loss, bad = partial(loss_of, forward), batch.clone()
    bad[2] = 0
    assert (found := gg.explain(model, loss, batch)) is None, found
    found = gg.explain(model, loss, bad)
    fields = found and (found.cause, found.rows, found.module, found.operator)
    assert fields == ("backward", (2,), "1", "sqrt"), found


def explanations(setting: Setting) -> Iterator[Line]:
    def with_checkpoints(backend: SDPBackend | None) -> None:
        model, batch = attending(setting.device, backend)

        def forward(reentrant: bool, x: Tensor) -> Tensor:
            return checkpoint(model[2], model[:2](x), use_reentrant=reentrant)

        for each in (model, partial(forward, False), partial(forward, True)):
            finds_the_root(model, each, batch)

    def with_dropout(backend: SDPBackend) -> None:
        model, batch = attending(setting.device, backend, dropout=0.5)

        def loss(rows: Tensor) -> Tensor:
            if len(rows) > 2:
                raise torch.OutOfMemoryError
            return loss_of(model, rows)

        with gate_of(model) as gate:
            assert gate.update([batch], loss, weight=len, split=True).weight == len(batch)

    def data_parallel() -> None:
        if torch.cuda.device_count() < 2 or setting.device != "cuda":
            raise Unavailable("it needs two GPUs")
        model, batch = attending(setting.device, SDPBackend.MATH)
        finds_the_root(model, nn.DataParallel(model, [0, 1]), batch)

    target = "the planted row and operator"
    for name in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"):
        backend = getattr(SDPBackend, name)
        yield checked(f"`explain`, checkpoints, {name}", target, partial(with_checkpoints, backend))
        yield checked(f"`split`, dropout, {name}", "no refusal", partial(with_dropout, backend))
    yield checked("`explain`, checkpoints, FlexAttention", target, partial(with_checkpoints, None))
    yield checked("`explain` under `nn.DataParallel`", target, data_parallel)


def as_a_rank(setting: Setting, folder: str, rank: int, pipe: Any) -> None:
    """It never calls ``set_device``. It sends a line for each check, and then stays alive."""
    device = f"cuda:{rank}" if setting.device == "cuda" else "cpu"
    if device == "cpu":
        watch.PATIENCE_SECONDS = 1.0
    process_group(setting, folder, rank, 2)
    second_group = torch.distributed.new_group()  # as the first is given up
    model, windows = network(device), random(device, 3, 2, 2, 8, 16)
    compare, batches = expectation(model, windows.flatten(1, 3)), windows[:, :, rank].flatten(0, 1)
    ddp = nn.parallel.DistributedDataParallel(model, None if device == "cpu" else [rank])
    gate, loss = gate_of(ddp, accumulate=2), partial(loss_of, ddp)

    def trains() -> str:
        list(gate.train(list(batches), loss))
        assert device == "cpu" or not torch.cuda.memory_reserved(1 - rank), "it used the other GPU"
        return compare()

    def is_left() -> str:
        start = time.monotonic()
        try:
            list(gate.train(list(batches), loss))
        except RuntimeError as error:
            if "Rank 1 left" not in str(error):
                raise
            return f"raised after {time.monotonic() - start:.0f} s"
        raise AssertionError("it went on alone")

    def is_short() -> str:
        watch.PATIENCE_SECONDS = min(watch.PATIENCE_SECONDS, 4.0)
        if device != "cpu":
            torch.cuda.set_device(rank)
        sharded = network(device)
        fully_shard(sharded, mesh=DeviceMesh.from_group(second_group, setting.device))
        uneven = gate_of(sharded)
        try:
            for batch in batches[: 2 - rank]:
                uneven.backward(loss_of(sharded, batch))
                uneven.step()
            uneven.flush()
        except RuntimeError as error:
            if "run out of batches" not in str(error):
                raise
        else:
            raise AssertionError("it went on")
        assert uneven.updates == 1, f"it made {uneven.updates} updates"
        return "raised"

    pipe.send(checked(f"DDP without `set_device`, rank {rank}", SAME_UPDATE, trains))
    if rank == 0:
        pipe.send(checked("Rank 1 leaves its loop", "rank 0 raises, and says why", is_left))
    else:
        for _ in gate.train(list(batches), loss):
            break
    pipe.recv()
    pipe.send(checked(f"FSDP2, uneven loaders, rank {rank}", "it raises, and says why", is_short))
    pipe.recv()


def two_ranks(setting: Setting) -> Iterator[Line]:
    if setting.device == "cuda" and torch.cuda.device_count() < 2:
        yield Line("Two ranks", "it needs two GPUs", verdict="skipped")
        return
    context, processes, pipes = multiprocessing.get_context("spawn"), [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(2):
                ours, theirs = context.Pipe()
                process = context.Process(target=as_a_rank, args=(setting, folder, rank, theirs))
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            for turn, rank in enumerate([0, 1, 0, 0, 1]):
                for pipe in pipes if turn == 3 else ():
                    pipe.send("go on")
                # The first wait includes the start. The others are far below the group's time-out.
                if not pipes[rank].poll(RANK_SECONDS if turn else None):
                    yield Line("Two ranks", verdict=f"FAILED: rank {rank} hangs")
                    return
                yield pipes[rank].recv()
        finally:
            for process in processes:
                process.kill()
