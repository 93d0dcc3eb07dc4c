"""``gradgate diff`` in one of a command's processes: it seeds, listens, saves and stops."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from gradgate._diff.merging import count_updates
from gradgate._diff.runs import Result, coarsest
from gradgate._launch.child import LauncherLine
from gradgate.torch._diff import draws, graphs, private
from gradgate.torch._diff.nudges import Nudger
from gradgate.torch._diff.recorder import Draft, Recorder
from gradgate.torch._diff.rows import RowReader
from gradgate.torch._guards.coverage import parameters_of
from gradgate.torch._watch.events import Backward, Clip, Listener, LoaderRun, Slot, Step
from gradgate.torch._watch.watch import LoopWatch

_MOST_SKIPS = 200
"""A run whose steps are all skipped is ended after this many."""


class DiffObserver(Listener):
    """Its settings say how many ``updates`` to record, and what to change in the run.

    ``nudge`` moves the first weights, and ``factor`` multiplies each loss's gradient. Unless
    ``spared`` is None, the draws of all lines but those are pinned.
    """

    def __init__(self, channel: LauncherLine) -> None:
        self._channel, self._settings = channel, channel.settings
        self._watch = LoopWatch(self, launcher=channel.launcher)
        self._watcher = self._watch.watcher
        self._recorder, self._rows = Recorder(), RowReader()
        self._nudger = Nudger(self._settings["nudge"])
        spared = self._settings["spared"]
        self._pins = None if spared is None else draws.Pins(spared)
        self._hooks, self._thread = ExitStack(), threading.current_thread()
        self._coming = Draft()
        """What has been seen since the last step."""
        self._depth = 0
        self._state_at_forward: int | None = None
        self._state_at_step: int | None = None
        self._dtypes, self._devices = {"float32"}, set[str]()
        self._is_compiled = self._is_saved = self._is_hooked = False
        self._has_passed = False
        """Whether there has been a backward pass since the last step."""
        self._earlier: int | None = None
        draws.seed()
        self._watch.start()

    def result(self, is_final: bool) -> Result:
        job, pins = self._watcher.job, self._pins
        return self._recorder.stored() | {
            "job": job.name,
            "rank": job.rank,
            "size": job.size,
            "dtype": coarsest(*self._dtypes),
            "is_compiled": self._is_compiled,
            "pinned": sorted(pins.kinds) if pins else [],
            "draw_lines": sorted(pins.lines) if pins else [],
            "set_up_draws": pins.set_up_draws if pins else [],
            "gave_up": self._watch.gave_up,
            "is_final": is_final,
        }

    def finish(self) -> None:
        if not self._is_saved and (self._watcher.has_trained or self._watch.gave_up):
            self._channel.save(self.result(is_final=True))
        self.abandon()

    def abandon(self) -> None:
        """Pins stay, so that a loader's workers are under them too."""
        self._hooks.close()
        self._watch.close()

    # Up to the backward pass.

    def after_optimizer(self, optimizer: Any) -> None:
        self._thread = threading.current_thread()
        self._recorder.note_optimizer(optimizer)
        if not self._watcher.has_trained:
            self._nudger.nudge(parameters_of(optimizer))
        self._devices.update(p.device.type for p in parameters_of(optimizer))
        if not self._is_hooked:
            self._is_hooked = True
            self._hook_modules()
            if self._pins is not None:
                self._pins.start()

    def _hook_modules(self) -> None:
        """Compiled code gets hooks that do nothing, and so keeps its graph."""
        enter, leave = map(torch.compiler.disable, (self._enter_module, self._leave_module))

        def before(module: Any, args: Any) -> None:
            if not torch.compiler.is_compiling():
                enter(module)

        def after(module: Any, args: Any, *rest: Any) -> None:
            if not torch.compiler.is_compiling():
                leave(module, args, *rest)

        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        keep = self._hooks.enter_context
        keep(register_module_forward_pre_hook(before))
        keep(register_module_forward_hook(after, with_kwargs=True, always_call=True))

    def _counts(self, module: Any) -> bool:
        """DDP's call is left out, since Lightning passes it other inputs than the model."""
        is_ours = threading.current_thread() is self._thread and self._watcher.running is None
        return is_ours and not isinstance(module, DistributedDataParallel)

    def _enter_module(self, module: Any) -> None:
        if self._counts(module):
            self._depth += 1
            if self._depth == 1:
                with suppress(Exception):  # under vmap or a tracer, tensors have no values
                    self._before_forward(module)

    def _before_forward(self, model: torch.nn.Module) -> None:
        if not self._watcher.has_trained:
            self._nudger.before_forward(model)
        if not torch.is_grad_enabled():
            return
        if self._state_at_forward is None:
            self._state_at_forward = draws.random_state()
        if self._pins is not None:
            self._pins.has_begun = True

    def _leave_module(self, module: Any, args: Any, *rest: Any) -> None:
        """``rest`` is the keywords and the output, or less if the call has raised."""
        if self._counts(module):
            self._depth = max(self._depth - 1, 0)
            if not self._depth and len(rest) == 2 and torch.is_grad_enabled():
                with suppress(Exception):  # the rows are then unknown
                    self._rows.note_call(args, *rest)
                    if not self._recorder.updates:
                        self._rows.note_output(rest[1])

    def after_batch(self, epoch: LoaderRun, batch: Any) -> None:
        self._rows.note_batch(batch)

    def before_backward(self, backward: Backward, nodes: Sequence[Any]) -> None:
        self._recorder.before_backward()
        facts, self._has_passed = self._coming.facts, True
        if backward.number == 1:
            self._channel.save(self.result(is_final=False))
        state = draws.random_state()
        before = self._state_at_step if self._state_at_forward is None else self._state_at_forward
        facts.drew |= before not in (None, state)
        facts.states = sorted({*facts.states, state})
        self._state_at_forward, self._state_at_step = None, state
        if self._pins is not None:
            self._pins.has_begun = True
        self._coming.rows += self._rows.rows_under(nodes)
        facts.kinks += graphs.kinks_in(nodes)
        facts.outputs += self._rows.outputs_under(nodes)
        if (factor := self._settings["factor"]) != 1 and nodes:
            nodes[0].register_prehook(
                lambda grads: tuple(g if g is None else g * factor for g in grads)
            )
        self._is_compiled |= any(map(private.is_compiled, nodes))
        if len(facts.states) == 1 and not facts.mixes:
            facts.mixes = sorted(graphs.mixes_in(nodes))
        self._dtypes |= graphs.dtypes_in(nodes, self._devices)

    # From there to the step.

    def before_clip(self, slots: dict[Slot, torch.Tensor]) -> None:
        self._recorder.before_clip(slots)

    def after_clip(self, clip: Clip, slots: Sequence[Slot]) -> None:
        self._recorder.after_clip()

    def before_decision(self, sums: Any) -> None:
        self._recorder.before_decision(sums)

    def at_gradients(self, optimizer: Any, slots: dict[Slot, torch.Tensor]) -> None:
        self._recorder.at_gradients(optimizer, slots)

    def after_step(self, step: Step) -> None:
        count = len(self._recorder.updates)
        update = self._recorder.after_step(step, self._watcher.counter.applied - 1)
        seen, facts = self._coming.facts, update.facts
        update.rows += self._coming.rows
        facts.states = sorted({*facts.states, *seen.states})
        facts.outputs, facts.kinks = facts.outputs + seen.outputs, facts.kinks + seen.kinks
        facts.mixes = sorted({*facts.mixes, *seen.mixes})
        facts.drew, facts.skips = facts.drew or seen.drew, facts.skips + seen.skips
        self._coming, self._has_passed = Draft(), False
        path = self._settings.get("progress")
        if path and self._watcher.job.rank == 0 and len(self._recorder.updates) > count:
            with suppress(OSError), open(path, "ab") as file:
                file.write(b".")

    def after_skip(self, step: Step) -> None:
        self._recorder.forget(step)
        skips, self._coming = self._coming.facts.skips + 1, Draft()
        self._coming.facts.skips = skips
        if skips >= _MOST_SKIPS:
            self._watch.gave_up = f"it skipped {skips} steps in a row, as on NaN or inf"

    # The end.

    def between_updates(self, updates: int) -> None:
        """It stops just before the next step, as a pass must first show the last one's weights."""
        job = self._watcher.job
        if self._earlier is None:
            self._earlier = count_updates(
                [r for r in self._channel.earlier() if r["job"] != job.name]
            )
        has_enough = self._earlier + updates + self._has_passed > self._settings["updates"]
        if has_enough or self._watch.gave_up is not None:
            if not self._is_saved:
                self._is_saved = True
                self._channel.save(self.result(is_final=True))
            self._channel.stop(job.local_size)
