from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

import torch

from gradgate._core.recover import Recover
from gradgate._core.report import Report
from gradgate._core.schedule import Accumulate
from gradgate._log.writer import TENSORS_EVERY, LogTarget
from gradgate._rules.clip import Clip
from gradgate.lightning import _checkpoint, _refusals
from gradgate.lightning._gate import TrainerGate, estimating
from gradgate.lightning._marks import Marks
from gradgate.lightning._packages import Callback
from gradgate.lightning._place import Place
from gradgate.lightning._private import TrainerInternals
from gradgate.lightning._restart import Restart
from gradgate.lightning._saving import saving_last
from gradgate.lightning._tuning import searches_without_gate
from gradgate.torch._gate.options import Options


class GateCallback(Callback):
    """A ``gradgate.torch.Gate`` in the place of the Trainer's accumulation, clipping and step.

    Each batch counts by what its loss is a mean of, or by the ``count`` in
    ``{"loss": mean, "weight": count}``. ``trainer.global_step`` counts the updates that were
    applied, and step schedulers follow it. The gate's state is in every checkpoint, and each report
    goes to the Trainer's loggers under ``gate/``.

    Args:
        clip: A limit for the joint norm, a rule, a list of these, or their text.
        accumulate: The batches in a window: a number, a ``Budget``, a ``Schedule``, or a dict from
            epochs to numbers.
        accumulate_dtype: float32 or float64, to add up narrower gradients in.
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
        ValueError: If an option is out of its range. ``fit`` raises it if the Trainer would also
            clip or accumulate, or if a module, plugin or strategy has its own ``backward``.

    Examples:
        >>> from lightning.pytorch import Trainer
        >>> from gradgate.lightning import GateCallback
        >>> gate = GateCallback(clip=1.0, accumulate=8)
        >>> trainer = Trainer(callbacks=[gate], logger=False)
    """

    _gate: TrainerGate | None = None
    _marks: Marks
    _restart: Restart
    """These two are there only during a fit."""
    _has_failed = False
    _unsaveable: str | None = None
    """Why there is no state to save, as after a fit that ended in half an update."""

    def __init__(
        self,
        *,
        clip: Clip = None,
        accumulate: Accumulate = 1,
        accumulate_dtype: torch.dtype | None = None,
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
            accumulate=accumulate,
            accumulate_dtype=accumulate_dtype,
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
        self._options = vars(options)  # a dict, since a pickle names only public classes
        self._report: Report | None = None
        self._patches = ExitStack()
        # While there is no gate: the state that was loaded, or else the one that the last had.
        self._state: dict[str, Any] = {}
        self._loaded = False

    @property
    def report(self) -> Report | None:
        """What became of the last window, or None before the first has closed."""
        return (self._gate and self._gate.report) or self._report

    def backward(
        self, loss: torch.Tensor, *, weight: float | torch.Tensor | None = None, **options: Any
    ) -> None:
        """Add a micro-batch under manual optimization, in the place of ``manual_backward``.

        Args:
            loss: A mean over the micro-batch.
            weight: How many things it is a mean of. With None, that is read off the loss.
            **options: ``inputs``, ``retain_graph`` or ``create_graph``, for ``Tensor.backward``.

        Raises:
            RuntimeError: Outside a fit, under automatic optimization, or if the window is full.

        Examples:
            >>> def training_step(self, batch):
            ...     self.gate.backward(self(batch).square().mean(), weight=len(batch))
            ...     self.gate.step()
        """
        gate = self._manual_gate("backward")
        self._marks.defer_signals()
        gate.add(loss, weight, options)

    def step(self) -> Report | None:
        """Under manual optimization, step all the module's optimizers if the window is full.

        Call it after each ``backward``, in the place of ``optimizer.step`` and ``zero_grad``.

        Returns:
            The report if the window has closed, and otherwise None.

        Raises:
            RuntimeError: Outside a fit, under automatic optimization, or with no new micro-batch.

        Examples:
            >>> def training_step(self, batch):
            ...     self.gate.backward(self(batch).square().mean())
            ...     if (report := self.gate.step()) and not report.skipped:
            ...         self.lr_schedulers().step()
        """
        return self._manual_gate("step").step_if_due()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            TrainerInternals(trainer)  # which checks the private names
            _refusals.check(trainer)
            if self._options.get("explain"):  # a pickle may be older than the option
                _refusals.check_explainable(pl_module)
            self._report = self._unsaveable = None
            place, self._has_failed = Place(trainer), False
            self._marks = Marks(trainer, place, lambda: self._gate)
            self._restart = Restart(trainer, place, self._marks)
            for name, part in (("_marks", self._marks), ("_restart", self._restart)):
                self._patches.callback(delattr, self, name)
                self._patches.enter_context(part.follow())
            self._patches.enter_context(place.follow())
            self._patches.enter_context(saving_last(trainer))
            self._patches.enter_context(estimating(trainer, self._options["accumulate"]))
            self._patches.enter_context(searches_without_gate(trainer, self._set_aside))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """No sooner, as the wrappers, the optimizers and the checkpoint must all be in place."""
        TrainerInternals(trainer).load_loader_states()
        self._open(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        assert self._gate is not None
        if self._gate.optimizers != trainer.optimizers:  # configure_optimizers was run again
            self._close()
            self._open(trainer)
        self._gate.begin_batch()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._gate is not None and not self._gate.host.is_stepping:
            raise RuntimeError(
                "The module has called optimizer.step() itself, so GateCallback clipped nothing. "
                "Under manual optimization, call the callback's backward(loss) and step() in the "
                "place of manual_backward(), optimizer.step() and zero_grad(). If each optimizer "
                "has a Gate of its own, remove the callback."
            )

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if (gate := self._gate) is None:
            return
        if trainer.is_last_batch:
            gate.close_window()  # where training_step draws its own batches, this is known only now
        metrics, gate.unlogged = gate.unlogged, {}
        if not trainer.barebones:
            pl_module.log_dict(metrics, on_step=True, on_epoch=False, batch_size=1)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if marks := getattr(self, "_marks", None):
            marks.note_validated()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # A run that is told to stop keeps its open window, for the checkpoint.
        if self._gate is not None and not trainer.should_stop:
            self._gate.end_epoch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._has_failed = True
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._loaded = False
        with self._patches:
            self._close()

    def state_dict(self) -> dict[str, Any]:
        """Give the state for a checkpoint. In mid-window every rank must call this.

        Returns:
            The counters, the rules' state, any open window, and this rank's place in its data
            and random numbers. Before a fit it is empty.

        Raises:
            RuntimeError: If no exact resume is possible, as with only some optimizers stepped.
        """
        if self._gate is not None:
            return _checkpoint.of_all_ranks(self._gate, self._marks)
        if self._unsaveable is not None:
            raise RuntimeError(self._unsaveable)
        return self._state and _checkpoint.gathered(self._state)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        states = checkpoint.get("callbacks", {})
        if (state := states.get(self.state_key)) is not None:
            has_failed = self._has_failed or trainer.interrupted
            states[self.state_key] = _checkpoint.with_all_places(state, has_failed)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        self._state, self._loaded = {}, False  # the checkpoint may be of a run with no gate
        if restart := getattr(self, "_restart", None):
            restart.expect({})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a state: at once during a fit, and otherwise in the next.

        Args:
            state_dict: What ``state_dict`` has returned.

        Raises:
            ValueError: If it is damaged, of a later format, or of another model.
        """
        _checkpoint.check(state_dict)
        if self._gate is not None:
            _checkpoint.restore(self._gate, state_dict)
        else:
            self._state, self._loaded = state_dict, True
            if restart := getattr(self, "_restart", None):  # a fit is being set up
                restart.expect(state_dict)

    def __repr__(self) -> str:
        return (
            f"GateCallback(clip={self._options['clip']}, accumulate={self._options['accumulate']})"
        )

    def _open(self, trainer: Any) -> None:
        _refusals.check_wrapped(trainer)
        self._gate = TrainerGate(trainer, self, Options(**self._options))
        if self._loaded:
            self._gate.buffers.load(self._restart.buffers())
            _checkpoint.restore(self._gate, self._state)
        elif self._state and trainer.fit_loop.total_batch_idx >= 0:
            # The Trainer goes on with new optimizers. If they hold other parameters, start afresh.
            with suppress(ValueError):
                _checkpoint.restore(self._gate, self._state)
        self._state, self._loaded = {}, False

    def _close(self) -> None:
        gate, self._report, self._gate = self._gate, self.report, None
        if gate is None:
            return
        try:
            self._unsaveable = gate.abandon_step()
            if self._unsaveable is None:
                self._state = _checkpoint.of_this_rank(gate, self._marks)
        except RuntimeError as error:  # it matters only to a program that saves
            self._unsaveable = str(error)
        finally:
            gate.release()

    @contextmanager
    def _set_aside(self) -> Iterator[None]:
        gate = self._gate
        self._close()
        with self._restart.searching():
            yield
        if gate is not None:
            self._open(gate.trainer)

    def _manual_gate(self, method: str) -> TrainerGate:
        if self._gate is None or self._gate.trainer.lightning_module.automatic_optimization:
            raise RuntimeError(
                f"GateCallback.{method}() is for the training_step of a module that has "
                "automatic_optimization = False, in a Trainer that has this callback. Under "
                "automatic optimization, return the loss."
            )
        return self._gate
