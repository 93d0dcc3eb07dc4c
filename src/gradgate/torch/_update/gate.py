from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch.optim import Optimizer

from gradgate._core import checks
from gradgate._core.chain import Clip
from gradgate._core.errors import warn
from gradgate._core.report import Report
from gradgate._core.schedule import Accumulate, as_schedule
from gradgate._core.skips import SkipPolicy
from gradgate._log.writer import TENSORS_EVERY, LogWriter
from gradgate.torch._update.accumulate import Sums
from gradgate.torch._update.epochs import Epochs
from gradgate.torch._update.loss_scale import LossScale
from gradgate.torch._update.optimizers import Optimizers
from gradgate.torch._update.reduce import Replicas
from gradgate.torch._update.verify import Watch
from gradgate.torch._update.window import (
    Totals,
    Window,
    check_options,
    checked_loss,
    checked_weight,
)

T = TypeVar("T")

_FORMAT, _VERSION = "gradgate.Gate", 1
_KEYS = ("parameters", "updates", "batches", "skips", "epochs", "usual_weight", "clip", "window")


class Gate:
    """The whole update: accumulate, reduce across ranks, unscale, clip or skip, step, report.

    ::

        gate = Gate(model, optimizer, clip=1.0, accumulate=8)
        for batch in gate.epoch(loader):
            gate.backward(loss_of(batch), weight=tokens)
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
        on_nonfinite: Literal["skip", "raise"] = "skip",
        max_consecutive_skips: int | None = 100,
        on_skip: Callable[[Report], object] | None = None,
        data_group: torch.distributed.ProcessGroup | None = None,
        log: str | os.PathLike[str] | None = None,
        log_tensors_every: int = TENSORS_EVERY,
    ) -> None:
        self._schedule = as_schedule(accumulate)
        self._skips = SkipPolicy(on_nonfinite, max_consecutive_skips, on_skip)
        self._optimizers = Optimizers(model, optimizer, scheduler, clip)
        self._scale = LossScale(self._optimizers.prepared.scaler(scaler))
        self._scale.check(self._optimizers.names, self._optimizers.parameters)
        self._sums = Sums(model, self._optimizers, accumulate_dtype)
        self._replicas = Replicas(model, self._optimizers.parameters, data_group, self._sums.widens)
        # A wrapper moves gradients about by itself.
        self._watch = Watch(self._optimizers, warns=not self._replicas.groups)
        self._log = None
        if log is not None and self._replicas.leads:
            self._log = LogWriter(log, tensors_every=log_tensors_every)
        self._epochs = Epochs()
        self._window: Window | None = None
        self._usual_weight: float | None = None
        self._updates = self._batches = 0
        self._closed = False
        self._expect()

    @property
    def window(self) -> int:
        """The number of micro-batches in a full window, at present."""
        if self._window is not None:
            return self._window.length
        return self._schedule._length(self._epochs.finished, self._updates)

    @property
    def updates(self) -> int:
        """The updates applied so far."""
        return self._updates

    @property
    def skips(self) -> int:
        """The updates skipped so far."""
        return self._skips.total

    @property
    def batches(self) -> int:
        """The micro-batches that this rank has passed to ``backward``."""
        return self._batches

    @property
    def epochs(self) -> int:
        """The epochs that have run to their end."""
        return self._epochs.finished

    def total_updates(self, batches_per_epoch: int, epochs: int) -> int:
        """The updates in a whole run with no skips: the length for a learning-rate schedule."""
        return self._schedule._total_updates(batches_per_epoch, epochs)

    def epoch(
        self, loader: Iterable[T], *, resume: Literal["skip", "positioned"] | None = None
    ) -> Iterator[T]:
        """The loader's batches. The last closes the window, and running to the end ends the epoch.

        In an epoch that was interrupted, ``resume="skip"`` passes over the batches already used,
        and ``"positioned"`` trusts the loader to start after them. Otherwise it has no effect.
        """
        self._require_open()
        return self._run_epoch(self._epochs.begin(loader, resume))

    def backward(
        self, loss: torch.Tensor, *, weight: float | torch.Tensor | None = None, **options: Any
    ) -> None:
        """Add a micro-batch: ``loss`` is a mean, and ``weight`` how many things it is a mean of.

        Weight 0 contributes nothing, even with a NaN loss. ``options`` go to ``Tensor.backward``.
        """
        self._require_open()
        size = checked_weight(weight)
        checked_loss(loss, needs_graph=size > 0 or self._replicas.wrapped)
        check_options(options)
        self._optimizers.refresh(only_if_grown=True)
        window = self._window or self._open(weighted=weight is not None)
        window.admit(weighted=weight is not None)
        self._watch.check()
        if self._usual_weight is None and self._replicas.groups:
            self._usual_weight = self._replicas.agree_on_weight(size)

        if size > 0:
            shrink = window.weigh(size, self._usual_weight, fixed=bool(self._replicas.groups))
            self._sums.scale(shrink)
            self._backpropagate(loss, window.seed(loss, size), options)
        else:
            self._replicas.backward_for_nothing(loss, self._optimizers.parameters, options)
        self._sums.absorb()
        self._replicas.note_backward()

        window.add(loss, size, last=self._epochs.left == 1)
        if len(window.weights) < window.length:
            self._watch.begin()
        self._window = window
        self._batches += 1
        self._epochs.note_used()
        self._expect()

    def step(self) -> Report | None:
        """Update if the window is full or the epoch is at its last batch; else return None."""
        self._require_open()
        window = self._window
        if window is None or not window.awaits_step:
            raise RuntimeError(
                "gate.step() has no new micro-batch. Call gate.backward(loss) before each step, in "
                "place of loss.backward(); to close a short window, call gate.flush()."
            )
        if window.due:
            return self._update(window)
        window.awaits_step = False
        return None

    def flush(self) -> Report | None:
        """Update from a short window, or return None if there is none. Every rank must call it."""
        self._require_open()
        if self._window is not None and not self._window.due:
            self._watch.check()
        anywhere, agreed = self._replicas.roll_call(has_window=self._window is not None)
        self._usual_weight = self._usual_weight or agreed
        return self._update(self._window or self._open(weighted=False)) if anywhere else None

    def close(self) -> None:
        """Hand the model back as it was found, and close the log. An open window is dropped."""
        if self._closed:
            return
        dropped, self._window, self._closed = self._window, None, True
        self._sums.clear()
        self._replicas.restore()
        if self._log is not None:
            self._log.close()
        if dropped is not None:
            warn(
                f"close() dropped {len(dropped.weights)} micro-batches. To use them, flush() first."
            )

    def _backpropagate(self, loss: torch.Tensor, seed: torch.Tensor, options: Any) -> None:
        try:
            loss.backward(seed, **options)
        except BaseException:
            # Some gradients have this batch in them and some do not, and nothing says which.
            dropped, self._window = self._window, None
            self._sums.clear()
            self._expect()
            if dropped is not None:
                self._skips.note_dropped(len(dropped.weights))
            raise

    def _update(self, window: Window) -> Report:
        names, parameters = self._optimizers.refresh()
        self._scale.check(names, parameters)
        self._optimizers.prepared.check()
        with torch.no_grad():
            gradients = self._sums.collect(self._replicas)
            totals = Totals(window, self._replicas)
            unscale = self._sums.unscale(totals.factor, gradients.kernels.backend)
            outcome, pending = self._optimizers.engine.decide(names, gradients, unscale)
            self._window = None
            self._expect()
            report = totals.report(outcome)  # the one wait for the device
            self._usual_weight = totals.usual_weight or self._usual_weight
            hand_over = self._optimizers.take_factors and self._sums.in_place
            with pending.backend.quiet():
                if not (report.skipped or hand_over):
                    pending.write()
                factors = pending.settle()
            self._sums.deliver()
        try:
            if report.reason != "empty":
                self._scale.update(overflow=report.reason == "nonfinite")
            self._optimizers.note(report)
            if not report.skipped:
                self._optimizers.step(factors, report)
                self._updates += 1
            if self._log is not None:
                self._log.write(report)
            self._skips.note(report)  # if this raises, the gradients stay for a post-mortem
            self._sums.clear()
            if not report.skipped:
                self._optimizers.step_schedulers()
        finally:
            self._expect()
        return report

    def _open(self, weighted: bool) -> Window:
        self._sums.open()
        self._watch.reset()
        scale = self._scale.current(self._optimizers.parameters[0].device)
        # Ranks must all expect the same, and their loaders need not be of one length.
        expected = self.window if self._replicas.groups else self._epochs.fit(self.window)
        return Window(self.window, expected, weighted, scale)

    def _expect(self) -> None:
        """Tell the wrapper whether the next micro-batch closes a window: DDP asks in forward."""
        if self._replicas.wrapped:
            count = len(self._window.weights) if self._window else 0
            self._replicas.expect(closing=count + 1 >= self.window or self._epochs.next_is_last)

    def _run_epoch(self, batches: Iterator[T]) -> Iterator[T]:
        try:
            if self._window is not None and self._window.due:  # saved before its step()
                self._update(self._window)
            for batch in batches:
                self._expect()
                yield batch
            self.flush()  # in case the last batch was passed over, or len() was wrong
            self._epochs.finish()
        finally:
            batches.close()  # type: ignore[attr-defined]
            if not self._closed:
                self._expect()

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("This gate is closed. Make a new one.")

    def state_dict(self) -> dict[str, Any]:
        """The counters, the rules' state, and a copy of an open window's gradients on this rank."""
        self._optimizers.refresh()
        window = None
        if self._window is not None:
            window = {**self._window.state(), "place": self._replicas.place, **self._sums.state()}
        return {
            "format": _FORMAT,
            "version": _VERSION,
            "parameters": self._optimizers.signature(),
            "updates": self._updates,
            "batches": self._batches,
            "skips": self._skips.state(),
            "epochs": self._epochs.state(),
            "usual_weight": self._usual_weight,
            "clip": self._optimizers.engine.state(),
            "window": window,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue where ``state_dict`` was taken, or raise and change nothing."""
        self._require_open()
        checks.stored(state_dict, _FORMAT, _VERSION, *_KEYS)
        _, parameters = self._optimizers.refresh()
        self._optimizers.check_signature(state_dict["parameters"])
        window, gradients, stale = None, {}, []
        if (saved := state_dict["window"]) is not None:
            self._replicas.check_place(saved["place"])
            window = Window.restored(saved, parameters[0].device)
            gradients, stale = self._sums.restored(saved["gradients"]), saved["stale"]
        self._optimizers.engine.load(state_dict["clip"])

        self._sums.replace(gradients, stale)
        self._window, self._usual_weight = window, state_dict["usual_weight"]
        self._updates, self._batches = state_dict["updates"], state_dict["batches"]
        self._skips.load(state_dict["skips"])
        self._epochs.load(state_dict["epochs"])
        self._replicas.synced = False
        self._watch.reset()
        if window is not None:
            self._watch.begin()
        self._expect()
