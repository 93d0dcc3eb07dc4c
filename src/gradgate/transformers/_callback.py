from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from transformers import TrainerCallback

from gradgate._core.recover import Recover
from gradgate._core.report import Report
from gradgate._log.writer import TENSORS_EVERY, LogTarget
from gradgate._rules.clip import Clip, as_rules
from gradgate.torch._gate.options import Options
from gradgate.transformers._private import calling_trainer, check
from gradgate.transformers._run import TrainerRun


class GateCallback(TrainerCallback):  # type: ignore[misc]
    """Clips or skips each update of a ``Trainer``, and adds the report to its logs.

    A skipped update changes neither the weights, nor the optimizer's state, nor the learning rate.
    The rules' state is in every checkpoint. The Trainer accumulates, and the callback gives each
    micro-batch the share that it would have in one large batch.

    Args:
        clip: A limit for the joint norm, a rule, a list of these, or their text. It needs
            ``max_grad_norm=0``. With None, the Trainer's own clip stays and is reported.
        on_nonfinite: What NaN or inf leads to: ``"skip"`` the update, ``"raise"`` an error, or
            ``"drop"`` the micro-batches whose loss is not finite and apply the rest.
        max_consecutive_skips: The most skips in a row before ``TooManySkipsError``, or None.
        on_skip: Called with the report after each skipped update.
        on_update: Called with the report after each applied update.
        log: A path or a ``gradgate.Log``, to which the first rank writes every report.
        log_tensors_every: How many steps lie between the log's records of each tensor's norm.
        explain: Whether to run the batches of a skip or a drop again, for ``report.explanation``.
        health: Measure the run's health at every update of this many, or never if None.
        rounding: For 16-bit weights. With ``"auto"``, a tensor that loses much of its updates is
            from then on stepped in float32 and rounded stochastically. ``"stochastic"`` does so for
            all from the start, and ``"nearest"`` leaves the rounding to the optimizer.
        recover: True or a ``gradgate.Recover``: when the weights go bad, go back to a snapshot in
            host memory, and lower the learning rate.

    Raises:
        ValueError: If an option is out of its range. ``train`` raises it if the Trainer would also
            clip, and under DeepSpeed, XLA or an optimizer that steps in the backward pass.

    Examples:
        >>> import gradgate
        >>> from gradgate.transformers import GateCallback
        >>> callbacks = [GateCallback(clip=[gradgate.SkipSpikes(), 1.0])]  # for Trainer(callbacks=)
        >>> callbacks[0].report is None  # until the first update
        True
    """

    def __init__(
        self,
        *,
        clip: Clip = None,
        on_nonfinite: Literal["skip", "raise", "drop"] = "skip",
        max_consecutive_skips: int | None = 100,
        on_skip: Callable[[Report], object] | None = None,
        on_update: Callable[[Report], object] | None = None,
        log: LogTarget = None,
        log_tensors_every: int = TENSORS_EVERY,
        explain: bool = False,
        health: int | None = None,
        rounding: Literal["auto", "stochastic", "nearest"] = "auto",
        recover: bool | Recover = False,
    ) -> None:
        options = Options(
            clip=clip,
            on_nonfinite=on_nonfinite,
            max_consecutive_skips=max_consecutive_skips,
            on_skip=on_skip,
            on_update=on_update,
            log=log,
            log_tensors_every=log_tensors_every,
            explain=explain,
            health=health,
            rounding=rounding,
            recover=recover,
        )
        # A dict, since a pickle names only public classes.
        self._options = {**vars(options), "clip": as_rules(options.clip)}
        self._report: Report | None = None
        self._run: TrainerRun | None = None

    @property
    def report(self) -> Report | None:
        """The report of the last decision, or None before a run's first."""
        return self._report

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()  # a run that raised has had no on_train_end
        trainer = calling_trainer()
        check(trainer, has_rules=bool(self._options["clip"]))
        if sum(isinstance(c, GateCallback) for c in trainer.callback_handler.callbacks) > 1:
            raise ValueError(
                "The Trainer has more than one GateCallback. Keep one, and give it all the rules: "
                "GateCallback(clip=[first, second])."
            )
        self._report = None
        self._run = TrainerRun(trainer, self, Options(**self._options))

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run is None:
            raise RuntimeError("GateCallback was added during training. Add it before train().")
        self._report = self._run.before_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()

    def __repr__(self) -> str:
        return f"GateCallback(clip={list(self._options['clip']) or None})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_options" in state:
            self.__dict__.update(state)
            return
        on_nonfinite, max_skips, on_skip = state["_new_skips"].args  # a pickle of gradgate 0.1
        GateCallback.__init__(
            self,
            clip=state["_rules"],
            on_nonfinite=on_nonfinite,
            max_consecutive_skips=max_skips,
            on_skip=on_skip,
            log=state["_path"],
            log_tensors_every=state["_tensors_every"],
        )
        self._report = state["_report"]

    def _end(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()
