from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from transformers import TrainerCallback

from gradgate._core import checks
from gradgate._core.chain import Clip, as_rules
from gradgate._core.errors import warn
from gradgate._core.report import Report
from gradgate._core.skips import SkipPolicy
from gradgate._log.writer import TENSORS_EVERY, LogWriter
from gradgate.torch._update.optimizers import Optimizers
from gradgate.transformers._host import calling_trainer, check
from gradgate.transformers._run import Run

# The format is also the key in ``trainer_state.json``. Under the name of the class, the Trainer
# would replace the callback by one rebuilt from JSON, without its rules.
_FORMAT, _VERSION = "gradgate.GateCallback", 1


class GateCallback(TrainerCallback):  # type: ignore[misc]
    """Clips, or skips, each update of a ``Trainer``, and adds the report to its logs.

    ::

        args = TrainingArguments(..., max_grad_norm=0)
        Trainer(model, args, ..., callbacks=[GateCallback(clip=1.0)]).train()

    A skipped update changes neither the weights, nor the optimizer's state, nor the learning rate.
    The rules' state is in every checkpoint. The options mean what they do for a ``Gate``.
    """

    def __init__(
        self,
        *,
        clip: Clip = None,
        on_nonfinite: Literal["skip", "raise"] = "skip",
        max_consecutive_skips: int | None = 100,
        on_skip: Callable[[Report], object] | None = None,
        log: str | os.PathLike[str] | None = None,
        log_tensors_every: int = TENSORS_EVERY,
    ) -> None:
        self._rules = as_rules(clip)
        self._new_skips = partial(SkipPolicy, on_nonfinite, max_consecutive_skips, on_skip)
        self._skips = self._new_skips()
        self._path = log
        self._tensors_every = checks.integer("log_tensors_every", log_tensors_every, 1)
        self._report: Report | None = None
        self._run: Run | None = None

    @property
    def report(self) -> Report | None:
        """The report of the last decision, or None before a run's first."""
        return self._report

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()  # a run that raised has had no on_train_end
        trainer = calling_trainer()
        check(trainer)
        if sum(isinstance(c, GateCallback) for c in trainer.callback_handler.callbacks) > 1:
            raise ValueError(
                "The Trainer has more than one GateCallback. Keep one, and give it all the rules: "
                "GateCallback(clip=[first, second])."
            )
        optimizers = Optimizers(trainer.model, trainer.optimizer, None, self._rules)
        if optimizers.engine.rules and not self._rules:
            raise ValueError(
                "The optimizer has clip= of its own, and would skip where the Trainer cannot hold "
                "its schedule. Give the rules to GateCallback alone."
            )
        self._skips, self._report = self._new_skips(), None
        self._resume(optimizers, state)
        log = None
        if self._path is not None and state.is_world_process_zero:
            log = LogWriter(self._path, tensors_every=self._tensors_every)
        self._run = Run(trainer, self, optimizers, self._skips, log)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run = self._running()
        self._report = report = run.decide()
        try:
            self._skips.note(report)
        except BaseException:
            self._end()
            raise
        # No event comes just before every save, so the state is kept ready for one.
        state.stateful_callbacks[_FORMAT] = {
            "format": _FORMAT,
            "version": _VERSION,
            "clip": run.optimizers.engine.state(),
            "skips": self._skips.state(),
        }

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._running().host.carry_on()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()

    def _resume(self, optimizers: Optimizers, state: Any) -> None:
        engine = optimizers.engine
        if (stored := state.stateful_callbacks.get(_FORMAT)) is not None:
            checks.stored(stored, _FORMAT, _VERSION, "clip", "skips")
            engine.load(stored["clip"])
            self._skips.load(stored["skips"])
        elif state.global_step and engine.state()["rules"]:
            warn("The checkpoint was saved without a GateCallback, so the rules start afresh.")
        engine.step = state.global_step

    def _running(self) -> Run:
        if self._run is None:
            raise RuntimeError("GateCallback was added during training. Add it before train().")
        return self._run

    def _end(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()
