"""``Gate.train`` and ``Gate.update``: their arguments, and the way from a loader to windows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from gradgate._core.report import Report
from gradgate._core.windows import WindowPolicy
from gradgate.torch._gate.loop import UpdateLoop, operation
from gradgate.torch._gate.passes import HeldWindow, Job
from gradgate.torch._gate.plan import Planner
from gradgate.torch._gate.splitting import Splitter
from gradgate.torch._passes.random_state import RandomState, devices_with_generators


class WindowRunner:
    """One call of ``Gate.train`` or ``Gate.update``."""

    def __init__(self, loop: UpdateLoop, loss_of: Any, weight: Any, split: Any) -> None:
        loop.require_open()
        if not callable(loss_of):
            raise TypeError(
                f"loss_of must be a function from a batch to its loss, not {loss_of!r}."
            )
        if weight is not None and not callable(weight):
            raise TypeError(
                f"weight must be a function of the batch, such as lambda batch: len(batch[0]), not "
                f"{weight!r}."
            )
        splitter = Splitter(split, weight, loop.split_limit)
        if splitter.enabled and loop.ranks.lockstep:
            raise ValueError(
                "split= cannot be right under FSDP or SyncBatchNorm: every pass needs all ranks, "
                "and one that runs out of memory leaves the others waiting. Use smaller batches."
            )
        self._job = Job(loop, loss_of, weight is not None, splitter, Planner(loop.ranks, weight))

    def update(self, batches: Iterable[Any]) -> Report:
        if isinstance(batches, Mapping | torch.Tensor) or not isinstance(batches, Iterable):
            raise TypeError(
                f"update() takes a window's batches, not a {type(batches).__name__}. For one "
                "batch, pass [batch]."
            )
        _require_no_window(self._job.loop)
        return _run(self._job.loop, self._read(iter(batches), None))

    def train(self, loader: Iterable[Any], resume: str | None) -> Iterator[Report]:
        return self._epoch(self._job.loop.epochs.begin(loader, resume, held=True))

    def _epoch(self, batches: Iterator[Any]) -> Iterator[Report]:
        loop = self._job.loop
        loop.buffers.check_now()
        while True:
            _require_no_window(loop)
            window = self._read(batches, loop.policy())
            if window.is_empty:
                break
            report = _run(loop, window)
            del window
            yield report
        loop.epochs.finish()

    def _read(self, batches: Iterator[Any], policy: WindowPolicy | None) -> HeldWindow:
        """A window starts before its batches are read, as a loader draws random numbers too."""
        start = RandomState(devices_with_generators(self._job.loop.parameters.tensors))
        try:
            held, plan = self._job.planner.read(batches, policy)
        except BaseException:
            start.restore()
            raise
        return HeldWindow(self._job, held, plan, start, from_loader=policy is not None)


@operation
def _require_no_window(loop: UpdateLoop) -> None:
    if loop.pipeline.unfinished is not None:
        loop.give_up_update()
    if loop.source.window is not None:
        raise RuntimeError(
            "A window that backward() opened is still open. Call gate.flush() before train() or "
            "update(), which run whole windows."
        )


@operation
def _run(loop: UpdateLoop, window: HeldWindow) -> Report:
    return window.run()
