"""What a Gate costs: its update beside PyTorch's documented recipe, and a micro-batch."""

from __future__ import annotations

import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from harness import GPT2, header, machine, row, times

from gradgate import TensorNorm, Value
from gradgate.torch import Gate, optim

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("examples", "tests")]
from support import counts, gate_counts
from tiny_transformer import Batch, TinyTransformer, mean_loss, read_text, uneven_batches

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
    warnings.filterwarnings("ignore", ".* trained tensors have had no gradient")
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


def demo_times(rounds: int = 400) -> None:
    """Whole updates of the demo's model, in turn on the same batches."""
    data = list(uneven_batches(read_text()[0], WINDOW * rounds))

    def start() -> tuple[torch.nn.Module, Gate]:
        torch.manual_seed(0)
        model = TinyTransformer()
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
        return model, Gate(model, optimizer, clip=1.0, accumulate=WINDOW, on_nonfinite="drop")

    (looped_model, looped), (held_model, held) = start(), start()
    checks = [0.0]
    parts = looped._parts
    for guard in (looped._accumulator.store.monitor, parts.buffers, parts.coverage, parts.traces):
        _time_calls(guard, checks)

    def loop(window: Sequence[Batch]) -> None:
        for batch in window:
            looped.backward(mean_loss(looped_model, batch), weight=batch.tokens)
            looped.step()

    def train(window: Sequence[Batch]) -> None:
        held.update(window, partial(mean_loss, held_model), weight=lambda batch: batch.tokens)

    seconds: dict[Callable[..., None], list[float]] = {loop: [], train: []}
    for index in range(rounds):
        for run in (loop, train) if index % 2 else (train, loop):
            start_time = time.perf_counter()
            run(data[index * WINDOW : (index + 1) * WINDOW])
            seconds[run].append(time.perf_counter() - start_time)
    ratio = statistics.median(b / a for a, b in zip(*seconds.values(), strict=True))
    header("The demo's update", "ms", "All checks", "`train` over `backward` and `step`")
    total = sum(seconds[loop])
    row("4 micro-batches", 1000 * total / rounds, f"{checks[0] / total:.2%}", f"{ratio - 1:+.1%}")


def health_times(rounds: int = 300, every: int = 20) -> None:
    """The same updates with and without measuring, in turn. One in ``every`` is measured."""
    data = list(uneven_batches(read_text()[0], WINDOW * rounds))
    runs = {}
    for name, options in {
        "plain": {},
        "health": {"health": 1},
        "explain": {"explain": True},
        "recover": {"recover": True},
    }.items():
        torch.manual_seed(0)
        model = TinyTransformer()
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
        runs[name] = Gate(model, optimizer, clip=1.0, **options), partial(mean_loss, model), []
    for index in range(rounds):
        for gate, loss_of, seconds in list(runs.values())[:: 1 if index % 2 else -1]:
            window, start = data[index * WINDOW : (index + 1) * WINDOW], time.perf_counter()
            gate.update(window, loss_of, weight=lambda batch: batch.tokens)
            seconds.append(time.perf_counter() - start)
    plain, health, *others = (statistics.fmean(seconds[5:]) for *_, seconds in runs.values())
    header(
        "The demo's update, ms",
        "A measured one",
        f"`health={every}`",
        "`explain=True`",
        "`recover=True`",
    )
    more = health / plain - 1
    row(
        1000 * plain,
        f"{more:+.1%}",
        f"{more / every:+.2%}",
        *(f"{each / plain - 1:+.1%}" for each in others),
    )


def _time_calls(guard: object, seconds: list[float]) -> None:
    """Add the time of each call that an update makes to this guard."""

    def timed(method: Callable[..., object], *arguments: object, **options: object) -> object:
        before, start = seconds[0], time.perf_counter()
        result = method(*arguments, **options)
        seconds[0] = before + time.perf_counter() - start  # a call within it is not counted twice
        return result

    for name, member in vars(type(guard)).items():
        if callable(member) and not name.startswith("_"):
            setattr(guard, name, partial(timed, getattr(guard, name)))


def device_counts() -> None:
    """What a step with PyTorch's fused AdamW would cost on CUDA. Only Python's time is measured."""
    header("Counted on the meta device", "Launches", "Bytes", "Bytes, limit not reached", "Python")
    for name, shapes in counts.SHAPES.items():
        for dtype in (torch.float32, torch.bfloat16):
            theirs = gate_counts.of_pytorch(shapes, dtype)
            for clip in (1.0, TensorNorm(0.5), Value(0.5)):
                ours, base = gate_counts.of_gate(shapes, dtype, clip), theirs.count()
                seconds = gate_counts.python_seconds({"theirs": theirs, "ours": ours})
                reached, unreached = ours.count(), ours.count(1e-3)
                row(
                    f"{name}, {str(dtype).removeprefix('torch.')}, `{clip}`",
                    f"{reached.launches} ({times(reached.launches / base.launches)})",
                    times(reached.bytes / base.bytes),
                    times(unreached.bytes / base.bytes),
                    times(seconds["ours"] / seconds["theirs"]),
                )


if __name__ == "__main__":
    machine(f"torch {torch.__version__}", f"{torch.get_num_threads()} threads")
    parts = {
        "update": update_times,
        "batch": micro_batch_times,
        "demo": demo_times,
        "health": health_times,
        "counts": device_counts,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
