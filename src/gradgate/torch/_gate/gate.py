"""``Gate``: the public face of an update. Each method hands its work to one of the parts."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from torch.optim import Optimizer

from gradgate._core import checks
from gradgate._core.chain import RuleChain
from gradgate._core.errors import warn
from gradgate._core.recover import Recover
from gradgate._core.report import Report
from gradgate._core.schedule import Accumulate, as_schedule
from gradgate._core.windows import Budget
from gradgate._log.writer import TENSORS_EVERY, LogTarget
from gradgate._rules.clip import Clip, as_rules
from gradgate.torch._gate import state
from gradgate.torch._gate.accumulator import Accumulator
from gradgate.torch._gate.epoch import RUNNING, Epoch
from gradgate.torch._gate.loop import Loop
from gradgate.torch._gate.options import Options
from gradgate.torch._gate.parts import Parts
from gradgate.torch._gate.position import LoaderPosition
from gradgate.torch._gate.runner import WindowRunner
from gradgate.torch._gate.stepper import as_list
from gradgate.torch._gate.stepwise import StepwiseLoop
from gradgate.torch._gate.training import Reports, TrainingLoop
from gradgate.torch._gate.updater import Updater
from gradgate.torch._hosts import fabric
from gradgate.torch._hosts.find import host_for

T = TypeVar("T")
Losses: TypeAlias = torch.Tensor | Mapping[str, torch.Tensor]
Metrics: TypeAlias = Mapping[str, float | torch.Tensor | None]
Weights: TypeAlias = float | torch.Tensor | Mapping[str, float | torch.Tensor]


class Gate:
    """The whole update: accumulate, reduce across ranks, unscale, clip or skip, step and report.

    The update uses ``Σ wᵢ·∇lossᵢ / Σ wᵢ`` over a window of micro-batches and the data-parallel
    ranks. Run it with ``train``, or with ``backward`` and ``step`` if the loop has a forward pass
    of its own. ``with Gate(...) as gate:`` closes it.

    Args:
        model: A module, in any wrappers that it has, such as DDP, FSDP or ``torch.compile``. It
            names the parameters, and says which ranks they span.
        optimizer: One, or a list that shares one norm. The gate updates their parameters. Groups
            can be added, and parameters frozen, at any time. One that joins in mid-window is left
            out of that update if its ``.grad`` holds older sums.
        clip: A limit on the global norm, a rule, a list of them, or the same as text. With None
            the gate only measures and guards.
        accumulate: The micro-batches in a window: an int, a ``Budget``, a ``Schedule``, a dict from
            epoch to length, or the same as text.
        accumulate_dtype: ``torch.float32`` or ``torch.float64``, to sum narrower gradients in a
            buffer of that dtype from the start. Without it, 16-bit gradients get a float32 buffer
            once a window is longer than 16.
        scaler: A ``GradScaler``, which the gate then calls. Its scale moves as in PyTorch's recipe,
            but stays after a window whose loss was not finite, which no scale can mend.
        scheduler: One or a list, stepped after each applied update.
        on_nonfinite: What NaN or inf in the gradients does. ``"skip"`` skips the update. ``"drop"``
            leaves out the bad micro-batches and applies the rest. ``"raise"`` gives a
            ``NonFiniteGradientError``, and the gradients stay until the next window. A scaler's
            overflow under a finite loss is always a skip.
        max_consecutive_skips: One more skip in a row raises ``TooManySkipsError``. So does a run
            that goes on losing more than four batches in five. None is no limit.
        on_skip: Called with the report of a skip, while the bad gradients are still there.
        on_update: Called with the report after each applied update, and never after a skip. It is
            the place for an EMA of the weights.
        data_group: The ranks that see different batches, where no wrapper says so.
        log: A path or a ``Log``, which gets a line for each step.
        log_tensors_every: How many steps apart a line has every tensor's norm.
        explain: Whether to run a bad step again, and give ``report.explanation``. It needs
            ``train`` or ``update``.
        health: Measure ``update_ratios``, ``weight_norms``, ``peaks``, ``batch_norms`` and
            ``noise_scale`` in every so many steps, starting with the first.
        rounding: For 16-bit weights. With ``"auto"``, a tensor that loses much of its updates is
            from then on stepped in float32 and rounded stochastically. ``"stochastic"`` does so for
            all from the start, and ``"nearest"`` leaves the rounding to the optimizer.
        recover: True or a ``gradgate.Recover``: when the weights go bad, go back to a snapshot in
            host memory, and lower the learning rate.

    Raises:
        TypeError: If the optimizer needs a closure, as ``LBFGS`` does, or is Opacus'; or if the
            scheduler needs a metric, as ``ReduceLROnPlateau`` does. Use a ``Clipper`` inside the
            closure, and step such a scheduler yourself.
        ValueError: If an option is out of range, or float16 parameters come with a scaler, since
            unscaling would round their small gradients to 0 again; or under Adam with a small
            ``eps``, whose second moment would underflow.

    Examples:
        >>> import torch
        >>> from gradgate.torch import Gate
        >>> model = torch.nn.Linear(4, 1)
        >>> gate = Gate(model, torch.optim.AdamW(model.parameters()), clip=1.0, accumulate=2)
        >>> loader = [torch.randn(rows, 4) for rows in (3, 9, 5)]
        >>> for report in gate.train(loader, lambda x: model(x).square().mean()):
        ...     print(report.step, report.weight, report.skipped)
        0 12.0 False
        1 5.0 False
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
        host = host_for(model, as_list(optimizer), as_list(scheduler))
        given = {"scaler": scaler, "scheduler": scheduler, "data_group": data_group}
        self._assemble(Parts(model, optimizer, host, options, **given))
        self._parts.ranks.belong_to(self)
        self._clip, self._accumulate = clip, accumulate

    def _assemble(self, parts: Parts) -> None:
        self._parts, self._accumulator = parts, Accumulator(parts)
        self._updater = Updater(parts.engine, parts.stepper, parts)
        self._position = LoaderPosition(parts.parameters, parts.buffers)
        owners = parts, self._accumulator, self._updater, self._position
        self._runner, self._stepwise = WindowRunner(*owners), StepwiseLoop(*owners)
        self._state = state.StateFormat(*owners, self._runner)
        parts.open_log()
        self._stepwise.settle()

    @property
    def report(self) -> Report | None:
        """The last decision's report, or None before the first and after loading a state."""
        return self._updater.report

    @property
    def clip(self) -> Clip:
        """The rules, as given. New ones hold from the next window. A rule keeps its state."""
        return self._clip

    @clip.setter
    def clip(self, clip: Clip) -> None:
        self._stepwise.operate(self._set_clip, clip)

    @property
    def accumulate(self) -> Accumulate:
        """The window's length or schedule, as given. A new one holds from the next window."""
        return self._accumulate

    @accumulate.setter
    def accumulate(self, accumulate: Accumulate) -> None:
        self._stepwise.operate(self._set_accumulate, accumulate)

    @property
    def window(self) -> int | Budget:
        """The number of micro-batches in a full window at present, or its ``Budget``."""
        policy = self._stepwise.policy()
        return policy if isinstance(policy, Budget) else policy.length

    @property
    def updates(self) -> int:
        """The updates applied so far."""
        return self._updater.updates

    @property
    def skips(self) -> int:
        """The updates skipped so far."""
        return self._parts.skips.total

    @property
    def drops(self) -> int:
        """The micro-batches dropped so far, over all ranks."""
        return self._updater.drops

    @property
    def recoveries(self) -> int:
        """How often the run has gone back to earlier weights."""
        return self._parts.recovery.count

    @property
    def lr_factor(self) -> float:
        """What recoveries have multiplied the learning rate by. No scheduler sees it."""
        return self._parts.recovery.lr_factor

    @property
    def batches(self) -> int:
        """The micro-batches that this rank has taken in, dropped ones included."""
        return self._position.batches

    @property
    def epochs(self) -> int:
        """The epochs that have run to their end."""
        return self._position.finished

    def total_updates(self, batches_per_epoch: int, epochs: int) -> int:
        """The updates in a whole run with no skips: the length for a learning-rate schedule.

        Args:
            batches_per_epoch: The length of this rank's loader.
            epochs: How many the run has.

        Returns:
            The number of windows, counting each epoch's short last one.

        Raises:
            ValueError: Under a ``Budget``. Estimate it as the run's total weight over the budget.

        Examples:
            >>> model = torch.nn.Linear(1, 1)
            >>> gate = Gate(model, torch.optim.SGD(model.parameters()), accumulate={1: 2, 3: 4})
            >>> gate.total_updates(batches_per_epoch=8, epochs=4)  # 8 + 4 + 4 + 2
            18
        """
        return self._accumulator.schedule._total_updates(batches_per_epoch, epochs)

    def train(
        self,
        loader: Iterable[T],
        loss_of: Callable[[T], Losses | tuple[Losses, Metrics]],
        *,
        weight: Callable[[T], Weights] | Literal[1] | None = None,
        split: bool | Callable[[T], tuple[T, T]] = False,
        resume: Literal["skip", "positioned"] | None = None,
        updates: int | None = None,
    ) -> Reports:
        """One epoch, as a loop over ``update``. Nothing is trained until you iterate over it.

        All ranks get as many reports, even if their loaders differ in length. After an error,
        ``resume="skip"`` starts at the window that failed.

        Args:
            loader: Any iterable of batches. Its last batch closes a window.
            loss_of: As for ``update``.
            weight: As for ``update``.
            split: As for ``update``.
            resume: As for ``epoch``. With ``updates`` it is ``"skip"`` by default.
            updates: Go on, epoch after epoch, until ``gate.updates`` is this. Before each epoch it
                calls ``set_epoch`` on the loader, its sampler or its dataset.

        Returns:
            A report for each window, skips included. The loop's body runs between two updates, so
            it is the place to log, evaluate, save and load. ``len()`` gives the reports still to
            come if none is skipped: by ``updates``, or else by this rank's ``len(loader)``.

        Raises:
            ValueError: As ``update`` and ``epoch`` do, or if ``updates`` meets an empty epoch.

        Examples:
            >>> model = torch.nn.Linear(1, 1)
            >>> gate = Gate(model, torch.optim.SGD(model.parameters()), accumulate=2)
            >>> reports = gate.train(torch.ones(3, 4, 1), lambda x: model(x).mean())
            >>> [report.weight for report in reports]
            [8.0, 4.0]
        """
        with self._parts.ranks.attending():
            loader = fabric.resumable(loader, self.epochs)
            task = self._runner.task(loss_of, weight, split)
            updates = None if updates is None else checks.integer("updates", updates, 0)
            owners = self._runner, self._position, self._updater, self._parts.ranks
            return Reports(TrainingLoop(*owners, loader, resume, updates), task)

    def update(
        self,
        batches: Iterable[T],
        loss_of: Callable[[T], Losses | tuple[Losses, Metrics]],
        *,
        weight: Callable[[T], Weights] | Literal[1] | None = None,
        split: bool | Callable[[T], tuple[T, T]] = False,
    ) -> Report:
        """One window of exactly these batches, whatever ``accumulate`` is.

        Each batch is backpropagated with its exact share of the window. An error from ``loss_of``
        or ``weight`` passes through, and leaves the weights, gradients, buffers and random state as
        they were. Only trained weights that the forward pass itself writes may stay written. If a
        NaN has set the error off, it gets the explanation as a note, or the batch is dropped.

        Args:
            batches: This rank's. Every rank must call this, with ``[]`` where it has none.
            loss_of: Gives a batch's mean loss, or a dict of several; or the pair of that and a dict
                of metrics. Moving the batch to the device and autocast belong in it.
            weight: Gives the number of things that the loss is a mean of, or a dict with the keys
                of the losses. Its first key is the one that ``report.weight`` and a ``Budget``
                count. A term of weight 0 adds nothing, even if it is NaN. With 1, all batches count
                equally. Without ``weight``, a batch counts by what its first loss is a mean of, or
                by its rows if the loss's graph does not show that. ``len`` means its rows.
            split: With True, a window that runs out of memory starts again with its batches halved
                along the first axis, once a piece's halves have given its loss and gradients. A
                function from a batch to two batches cuts any other kind, and is trusted.

        Returns:
            The window's report.

        Raises:
            TypeError: If ``loss_of`` or ``weight`` returns the wrong kind of thing, or a batch
                that must be split cannot be cut.
            ValueError: If their keys differ, the halves of a batch are not the whole, or ``split``
                is used under FSDP or ``SyncBatchNorm``.
            RuntimeError: If a window that ``backward`` opened is still open.

        Examples:
            >>> model = torch.nn.Linear(1, 1)
            >>> gate = Gate(model, torch.optim.SGD(model.parameters()), on_nonfinite="drop")
            >>> batches = [torch.ones(2, 1), torch.full((3, 1), torch.nan)]
            >>> report = gate.update(batches, lambda x: model(x).mean())
            >>> report.dropped, report.weight
            ((1,), 2.0)
        """
        with self._parts.ranks.attending():
            return self._runner.update(self._runner.task(loss_of, weight, split), batches)

    def epoch(
        self, loader: Iterable[T], *, resume: Literal["skip", "positioned"] | None = None
    ) -> Iterator[T]:
        """The loader's batches, for a loop that calls ``backward`` once for each, and ``step``.

        The last batch closes the window. It is found by ``len(loader)``, or else by reading one
        batch ahead. If the loop passes over it, the window is closed when the epoch ends, and that
        report goes only to the log and the callbacks. If you cut batches into chunks, give this the
        chunks. Only running to its end ends an epoch. Two gates can share a loader, nested or by
        ``zip``.

        Args:
            loader: Any iterable of batches.
            resume: For an epoch that was interrupted; at the start of one it has no effect.
                ``"skip"`` passes over the batches already used, in the order that they had.
                ``"positioned"`` trusts the loader to start after them. Under either, a loader with
                a ``state_dict`` gets the state that it had.

        Returns:
            The batches.

        Raises:
            ValueError: In an interrupted epoch, if ``resume`` is not given, or the loader has
                another length, batch size, number of ranks or order than it had.

        Examples:
            >>> model = torch.nn.Linear(1, 1)
            >>> gate = Gate(model, torch.optim.SGD(model.parameters()), accumulate=2)
            >>> for batch in gate.epoch(torch.ones(3, 1)):
            ...     gate.backward(model(batch).sum())
            ...     report = gate.step()
            >>> gate.updates, gate.epochs
            (2, 1)
        """
        self._parts.require_open()
        with self._parts.ranks.attending():
            loader = fabric.resumable(loader, self.epochs)
            epoch = Epoch(self._position, self._parts.ranks, loader, resume)
        RUNNING[batches := Loop(self._stepwise.batches_of(epoch), epoch.note_leaving)] = epoch
        return batches

    def backward(
        self,
        loss: torch.Tensor,
        *,
        weight: float | torch.Tensor | None = None,
        metrics: Metrics | None = None,
        **options: Any,
    ) -> None:
        """Add a micro-batch to the window, in the place of ``loss.backward()``.

        If the backward pass itself fails, it has reached only some gradients. So the open window is
        dropped, with a warning, and the next call starts a new one.

        Args:
            loss: The batch's mean loss. Do not divide it by the window's length, or scale it.
                Compute it in float32: a bfloat16 loss rounds its weight by up to 0.4%.
            weight: The number of things that the loss is a mean of. 0 adds nothing, even with a NaN
                loss. Give it for all batches of a window, or for none. Reading one that is on an
                accelerator waits for the device. Without it, the number is read off the loss's
                graph, and batches count equally where that does not show it.
            metrics: A dict of this batch's means, as numbers or tensors of one element, for
                ``report.metrics``. Nothing trains on them, and NaN in one drops nothing.
            **options: ``inputs``, ``retain_graph`` and ``create_graph``, for ``Tensor.backward``.

        Raises:
            ValueError: If the loss is no scalar or needs no gradient, the weight is negative or not
                finite, or the gate has ``explain=True``.
            RuntimeError: If the window is full, and ``step`` was not called.

        Examples:
            >>> model = torch.nn.Linear(1, 1)
            >>> gate = Gate(model, torch.optim.SGD(model.parameters()))
            >>> gate.backward(model(torch.ones(5, 1)).mean(), weight=5)
            >>> gate.step().weight
            5.0
        """
        if self._parts.explainer is not None:
            raise ValueError(
                "explain=True runs a bad batch again, and backward() never sees the batch. Use "
                "gate.train(loader, loss_of) or gate.update(batches, loss_of). Or leave explain "
                "out, and call gradgate.torch.explain(model, loss_of, batch) after a skip."
            )
        self._stepwise.backward(loss, weight, metrics, options)

    def step(self) -> Report | None:
        """After each ``backward``: update if the window is full or the epoch is at its last batch.

        If an optimizer fails, as when memory runs out, the window is kept. Calling this again then
        steps only what was not stepped.

        Returns:
            The report, or None if the window stays open.

        Raises:
            NonFiniteGradientError: Under ``on_nonfinite="raise"``.
            TooManySkipsError: After more than ``max_consecutive_skips`` skips in a row.
            RuntimeError: If there has been no ``backward`` since the last call.

        Examples:
            >>> model = torch.nn.Linear(1, 1)
            >>> gate = Gate(model, torch.optim.SGD(model.parameters()), accumulate=2)
            >>> gate.backward(model(torch.ones(1)).sum())
            >>> gate.step() is None
            True
        """
        return self._stepwise.step()

    def flush(self) -> Report | None:
        """Update from a window that is not full, as at the end of an endless loop.

        Every rank must call it.

        Returns:
            The report, or None if no window is open.

        Examples:
            >>> model = torch.nn.Linear(1, 1)
            >>> gate = Gate(model, torch.optim.SGD(model.parameters()), accumulate=8)
            >>> gate.backward(model(torch.ones(1)).sum())
            >>> gate.flush().weight
            1.0
        """
        return self._stepwise.flush()

    def close(self) -> None:
        """Hand the model back as it was found, and close the log.

        An open window is dropped, with a warning. When an exception leaves a ``with`` block, the
        window is kept for ``state_dict``.

        Examples:
            >>> model = torch.nn.Linear(1, 1)
            >>> gate = Gate(model, torch.optim.SGD(model.parameters()))
            >>> gate.close()
        """
        if self._parts.closed:
            return
        update, window = self._updater.unfinished, self._accumulator.window
        dropped = update.sums.batches if update else len(window.weights) if window else 0
        self._shut_down()
        # An update that has begun stays unfinished, so that it cannot be saved.
        if update is not None and not update.has_begun:
            self._updater.discard(update)
        self._accumulator.discard()
        if dropped:
            warn(f"close() dropped {dropped} micro-batches. To use them, flush() first.")

    def __enter__(self) -> Gate:
        self._parts.require_open()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Close. After an exception an open window stays, so that ``state_dict`` can save it."""
        if kind is None:
            self.close()
        else:
            self._shut_down()

    def state_dict(self) -> dict[str, Any]:
        """What a resume needs of the gate. A pickle of the gate is good only for the same version.

        Returns:
            The counters, the rules' state, the loader's order, and a copy of an open window's
            gradients on this rank. It has the format ``gradgate.Gate``, version 3, and loads under
            ``torch.load(weights_only=True)``.

        Raises:
            RuntimeError: While a step that failed is unfinished.

        Examples:
            >>> model = torch.nn.Linear(1, 1)
            >>> gate = Gate(model, torch.optim.SGD(model.parameters()))
            >>> gate.state_dict()["updates"]
            0
        """
        return self._state.save()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue where ``state_dict`` was taken.

        Rules may have been added or removed since, which gets a warning. A saved state goes to the
        rule of its class and patterns, wherever that stands, and a new rule starts afresh.

        Args:
            state_dict: Of any version up to 3.

        Raises:
            ValueError: If it is damaged, of another model or of a newer version. Nothing changes.

        Examples:
            >>> model = torch.nn.Linear(1, 1)
            >>> gate = Gate(model, torch.optim.SGD(model.parameters()))
            >>> start = gate.state_dict()
            >>> report = gate.update([torch.ones(1)], lambda x: model(x).sum())
            >>> gate.load_state_dict(start)
            >>> gate.updates
            0
        """
        self._stepwise.operate(self._state.load, state_dict)

    def __repr__(self) -> str:
        window = self._accumulator.window
        shown = [f"clip={list(self._parts.engine.rules) or None}"]
        shown.append(f"window={len(window.weights) if window else 0}/{self.window}")
        shown.append(f"updates={self.updates}, skips={self.skips}")
        if basis := window.basis if window else self._accumulator.last_basis:
            shown.append(f"weighting={basis.value!r}")
        return f"Gate({', '.join(shown + ['closed'] * self._parts.closed)})"

    def _set_clip(self, clip: Clip) -> None:
        rules, parts = as_rules(clip), self._parts
        if parts.stepper.engine_for(rules) is not parts.engine:  # else the optimizer keeps its own
            RuleChain(rules, parts.parameters.names)  # which refuses a pattern that matches nothing
            self._updater.next_rules = rules
        self._clip = clip

    def _set_accumulate(self, accumulate: Accumulate) -> None:
        self._accumulator.schedule, self._accumulate = as_schedule(accumulate), accumulate

    def _shut_down(self) -> None:
        """The gradients and the window stay, to be saved."""
        if not self._parts.closed:
            self._parts.ranks.leave(sys.exc_info()[1], for_good=True)
        self._accumulator.store.monitor.stop_watching()
        self._position.close()
        self._parts.close()
