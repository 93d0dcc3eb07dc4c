"""The public face of the pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from torch.optim import Optimizer

from gradgate._core.errors import warn
from gradgate._core.report import Report
from gradgate._core.schedule import Accumulate
from gradgate._core.windows import Budget
from gradgate._log.writer import TENSORS_EVERY, LogTarget
from gradgate._rules.clip import Clip
from gradgate.torch._update import fabric, state
from gradgate.torch._update.find_host import host_for
from gradgate.torch._update.held.runner import WindowRunner
from gradgate.torch._update.loop import UpdateLoop
from gradgate.torch._update.step import as_list

T = TypeVar("T")
Losses: TypeAlias = torch.Tensor | Mapping[str, torch.Tensor]
Weights: TypeAlias = float | torch.Tensor | Mapping[str, float | torch.Tensor]


class Gate:
    """The whole update: accumulate, reduce across ranks, unscale, clip or skip, step, report.

    ::

        gate = Gate(model, optimizer, clip=1.0, accumulate=8)
        for report in gate.train(loader, loss_of, weight=tokens_in):
            ...

        for batch in gate.epoch(loader):  # or, with a forward pass of your own
            gate.backward(loss_of(batch), weight=tokens_in(batch))
            report = gate.step()  # None until the window is full

    The update uses ``Σ wᵢ·∇lossᵢ / Σ wᵢ`` over the window and the data-parallel ranks. The
    parameters are the optimizers'; the model names them, and says which ranks they span.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        clip: Clip = None,
        accumulate: Accumulate = 1,
        accumulate_dtype: torch.dtype | None = None,
        scaler: torch.amp.GradScaler | None = None,
        scheduler: Any = None,
        on_nonfinite: Literal["skip", "raise", "drop"] = "skip",
        max_consecutive_skips: int | None = 100,
        on_skip: Callable[[Report], object] | None = None,
        on_update: Callable[[Report], object] | None = None,
        data_group: torch.distributed.ProcessGroup | None = None,
        log: LogTarget = None,
        log_tensors_every: int = TENSORS_EVERY,
        explain: bool = False,
        health: int | None = None,
    ) -> None:
        self._loop = UpdateLoop(
            model,
            optimizer,
            host_for(model, as_list(optimizer), as_list(scheduler)),
            clip=clip,
            accumulate=accumulate,
            accumulate_dtype=accumulate_dtype,
            scaler=scaler,
            scheduler=scheduler,
            on_nonfinite=on_nonfinite,
            max_consecutive_skips=max_consecutive_skips,
            on_skip=on_skip,
            on_update=on_update,
            data_group=data_group,
            log=log,
            log_tensors_every=log_tensors_every,
            explain=explain,
            health=health,
        )

    @property
    def report(self) -> Report | None:
        """The last decision's report, or None before the first and after loading a state."""
        return self._loop.pipeline.report

    @property
    def clip(self) -> Clip:
        """The rules, as given. New ones hold from the next window. A rule keeps its state."""
        return self._loop.clip

    @clip.setter
    def clip(self, clip: Clip) -> None:
        self._loop.set_clip(clip)

    @property
    def accumulate(self) -> Accumulate:
        """The window's length or schedule, as given. A new one holds from the next window."""
        return self._loop.accumulate

    @accumulate.setter
    def accumulate(self, accumulate: Accumulate) -> None:
        self._loop.set_accumulate(accumulate)

    @property
    def window(self) -> int | Budget:
        """The number of micro-batches in a full window at present, or its ``Budget``."""
        policy = self._loop.policy()
        return policy if isinstance(policy, Budget) else policy.length

    @property
    def updates(self) -> int:
        """The updates applied so far."""
        return self._loop.updates

    @property
    def skips(self) -> int:
        """The updates skipped so far."""
        return self._loop.skips.total

    @property
    def drops(self) -> int:
        """The micro-batches dropped so far, over all ranks."""
        return self._loop.drops

    @property
    def batches(self) -> int:
        """The micro-batches that this rank has taken in, dropped ones included."""
        return self._loop.batches

    @property
    def epochs(self) -> int:
        """The epochs that have run to their end."""
        return self._loop.epochs.finished

    def total_updates(self, batches_per_epoch: int, epochs: int) -> int:
        """The updates in a whole run with no skips: the length for a learning-rate schedule."""
        return self._loop.schedule._total_updates(batches_per_epoch, epochs)

    def train(
        self,
        loader: Iterable[T],
        loss_of: Callable[[T], Losses],
        *,
        weight: Callable[[T], Weights] | None = None,
        split: bool | Callable[[T], tuple[T, T]] = False,
        resume: Literal["skip", "positioned"] | None = None,
    ) -> Iterator[Report]:
        """One epoch, as a loop over ``update``. Yields each window's report, skips included.

        The loop's body always runs between two updates. ``resume`` is as for ``epoch``.
        """
        loader = fabric.resumable(loader, self.epochs)
        return WindowRunner(self._loop, loss_of, weight, split).train(loader, resume)

    def update(
        self,
        batches: Iterable[T],
        loss_of: Callable[[T], Losses],
        *,
        weight: Callable[[T], Weights] | None = None,
        split: bool | Callable[[T], tuple[T, T]] = False,
    ) -> Report:
        """One window of exactly these batches. If it raises before the step, nothing has changed.

        ``loss_of(batch)`` returns a mean loss, and ``weight(batch)`` how many things it is a mean
        of. With several losses, both return dicts with the same keys. With ``split``, a window that
        runs out of memory starts again in smaller pieces, cut by rows or by ``split(batch)``.
        """
        return WindowRunner(self._loop, loss_of, weight, split).update(batches)

    def epoch(
        self, loader: Iterable[T], *, resume: Literal["skip", "positioned"] | None = None
    ) -> Iterator[T]:
        """The loader's batches. The last closes the window, and running to the end ends the epoch.

        In an epoch that was interrupted, ``resume="skip"`` passes over the batches already used,
        and ``"positioned"`` trusts the loader to start after them. Otherwise it has no effect.
        """
        return self._loop.epoch(fabric.resumable(loader, self.epochs), resume)

    def backward(
        self, loss: torch.Tensor, *, weight: float | torch.Tensor | None = None, **options: Any
    ) -> None:
        """Add a micro-batch: ``loss`` is a mean, and ``weight`` how many things it is a mean of.

        Weight 0 contributes nothing, even with a NaN loss. ``options`` go to ``Tensor.backward``.
        """
        if self._loop.explainer is not None:
            raise ValueError(
                "explain=True runs a bad batch again, and backward() never sees the batch. Use "
                "gate.train(loader, loss_of) or gate.update(batches, loss_of). Or leave explain "
                "out, and call gradgate.torch.explain(model, loss_of, batch) after a skip."
            )
        self._loop.backward(loss, weight, options)

    def step(self) -> Report | None:
        """Update if the window is full or the epoch is at its last batch; else return None.

        If an optimizer fails, the window is kept, and calling this again steps what is left.
        """
        return self._loop.step()

    def flush(self) -> Report | None:
        """Update from a short window, or return None if there is none. Every rank must call it."""
        return self._loop.flush()

    def close(self) -> None:
        """Hand the model back as it was found, and close the log. An open window is dropped."""
        if self._loop.closed:
            return
        dropped = self._loop.source.window
        self._loop.shut_down()
        self._loop.drop_window()
        if dropped is not None:
            warn(
                f"close() dropped {len(dropped.weights)} micro-batches. To use them, flush() first."
            )

    def __enter__(self) -> Gate:
        self._loop.require_open()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Close. After an exception an open window stays, so that ``state_dict`` can save it."""
        if kind is None:
            self.close()
        else:
            self._loop.shut_down()

    def state_dict(self) -> dict[str, Any]:
        """The counters, the rules' state, and a copy of an open window's gradients on this rank."""
        return state.with_rank_key(self._loop, state.save(self._loop))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue where ``state_dict`` was taken, or raise and change nothing."""
        state.load(self._loop, *state.without_rank_key(self._loop, state_dict))

    def __repr__(self) -> str:
        loop, window = self._loop, self._loop.source.window
        shown = [f"clip={list(loop.pipeline.engine.rules) or None}"]
        shown.append(f"window={len(window.weights) if window else 0}/{self.window}")
        shown.append(f"updates={self.updates}, skips={self.skips}")
        return f"Gate({', '.join(shown + ['closed'] * loop.closed)})"
