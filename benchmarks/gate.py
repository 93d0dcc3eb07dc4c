"""What a Gate costs: its update beside PyTorch's documented recipe, and a micro-batch."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
from harness import GPT2, header, machine, row, times

from gradgate.torch import Gate, optim

WINDOW = 4


def update_times(rounds: int = 9) -> None:
    """Only what follows the window's last backward pass is timed. The limit is reached."""
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(shape) for shape in GPT2)
    directions = [torch.randn(shape) for shape in GPT2]
    stock = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu")

    def loss(index: int) -> torch.Tensor:
        # The timed part does not depend on what the window's earlier batches held.
        pairs = zip(model, directions, strict=True) if index == 0 else [(model[-1], directions[-1])]
        return sum(torch.dot(p.view(-1), d.view(-1)) for p, d in pairs)

    def recipe() -> float:
        for index in range(WINDOW):
            scaler.scale(loss(index) / WINDOW).backward()
        start = time.perf_counter()
        scaler.unscale_(stock)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        scaler.step(stock)
        scaler.update()
        stock.zero_grad()
        return time.perf_counter() - start

    def gated(optimizer: torch.optim.Optimizer) -> Callable[[], float]:
        gate = Gate(model, optimizer, clip=1.0, accumulate=WINDOW, scaler=scaler)

        def run() -> float:
            for index in range(WINDOW):
                gate.backward(loss(index))
                start = time.perf_counter()
                report = gate.step()
            seconds = time.perf_counter() - start
            assert report is not None
            assert report.clipped
            return seconds

        return run

    contenders = {
        "PyTorch's recipe, fused AdamW": recipe,
        "Gate, the same optimizer": gated(stock),
        "Gate, gradgate's AdamW": gated(optim.AdamW(model.parameters())),
    }
    taken = [[run() for run in contenders.values()] for _ in range(rounds + 1)][1:]
    ms = [1000 * statistics.median(column) for column in zip(*taken, strict=True)]
    header("Update on GPT-2's shapes, with a scaler", "ms", "Speed-up")
    for name, own in zip(contenders, ms, strict=True):
        row(name, own, times(ms[0] / own))


def micro_batch_times(windows: int = 1500) -> None:
    """The gate holds 148 parameters. The loss has one, so that the backward pass hides nothing."""
    model = torch.nn.ParameterList(torch.zeros(4) for _ in GPT2)
    header("Micro-batch that closes no window", "By hand, µs", "Gate, µs", "Added, µs")
    for name, scaled in (("no scaler", False), ("with a scaler", True)):
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        gate = Gate(model, torch.optim.SGD(model.parameters()), accumulate=WINDOW, scaler=scaler)
        by_hand, gated = [], []
        for _ in range(windows):
            losses = [model[0].sum() for _ in range(2 * WINDOW - 1)]
            start = time.perf_counter()
            for loss in losses[WINDOW:]:
                scaler.scale(loss / WINDOW).backward()
            by_hand.append(time.perf_counter() - start)
            model[0].grad = None
            start = time.perf_counter()
            for loss in losses[: WINDOW - 1]:
                gate.backward(loss, weight=7)
                gate.step()
            gated.append(time.perf_counter() - start)
            gate.flush()
        plain, ours = (1e6 * statistics.median(own) / (WINDOW - 1) for own in (by_hand, gated))
        row(name, plain, ours, ours - plain)


if __name__ == "__main__":
    machine(f"torch {torch.__version__}", f"{torch.get_num_threads()} threads")
    update_times()
    micro_batch_times()
