"""Under a trainer, every step happens at ``trainer.train()``. This finds a line that matters."""

from __future__ import annotations

import inspect
import linecache
import re
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from gradgate._core.installed import is_installed
from gradgate.torch._check.findings import Finding, short
from gradgate.torch._watch.events import Backward, Listener
from gradgate.torch._watch.places import TRAINERS

_NAMES = {
    "Lightning": {
        "window": "accumulate_grad_batches",
        "clip": "gradient_clip_val",
        "optimizer": "configure_optimizers",
        "schedule": "configure_optimizers",
        "precision": "precision",
        "data": "use_distributed_sampler",
    },
    "Transformers": {
        "window": "gradient_accumulation_steps",
        "clip": "max_grad_norm",
        "optimizer": "optimizers",
        "schedule": "lr_scheduler_type",
        "precision": "dtype",
        "data": "train_dataset",
    },
}
"""For each topic of a check, the argument or the method that governs it."""


class Trainers(Listener):
    def __init__(self) -> None:
        self.calls: dict[str, dict[str, Any]] = {}
        """For each line that starts a trainer: its host, the model's line, and the user's files."""

    def before_backward(self, backward: Backward, nodes: Sequence[Any]) -> None:
        if backward.number > 1 and (
            not backward.place.in_trainer or backward.place.where in self.calls
        ):
            return
        frame: FrameType | None = sys._getframe()
        outermost, host, where, files = None, None, None, []
        while frame is not None:
            module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
            if module in TRAINERS and "self" in frame.f_code.co_varnames:
                outermost, host, where = frame, TRAINERS[module], None
            elif not (is_installed(file) or module.startswith("gradgate.")):
                where = where or f"{file}:{frame.f_lineno}"
                files.append(file)
            frame = frame.f_back
        if outermost is not None:
            code = inspect.unwrap(_loss_method(outermost.f_locals["self"])).__code__
            files += [] if is_installed(code.co_filename) else [code.co_filename]
            call = {
                "host": host,
                "model": f"{code.co_filename}:{code.co_firstlineno}",
                "files": files,
            }
            places = [where, backward.place.where if backward.place.in_trainer else None]
            self.calls.update(dict.fromkeys(filter(None, places), call))


def _loss_method(trainer: Any) -> Any:
    if (module := getattr(trainer, "lightning_module", None)) is not None:
        return type(module).training_step
    if not is_installed(inspect.unwrap(type(trainer).compute_loss).__code__.co_filename):
        return type(trainer).compute_loss
    return type(trainer.model).forward


def relocated(finding: Finding, topic: str | None, calls: Mapping[str, Any]) -> Finding:
    """At the user's line that names the argument, or else at the model's."""
    message = finding.message
    for where, call in calls.items():
        model = short(call["model"]).replace("\\", r"\\")
        message = re.sub(rf"{re.escape(short(where))}\b", model, message)
    if (call := calls.get(finding.where)) is None:
        return Finding(finding.code, message, finding.where)
    if (name := _NAMES[call["host"]].get(topic or "")) is None:
        return Finding(finding.code, message, call["model"])
    lines = (
        f"{file}:{number}"
        for file in call["files"]
        for number, line in enumerate(linecache.getlines(file), start=1)
        if re.search(rf"def {name}\b|{name}[\"']?\s*[=:]", line.partition("#")[0])
    )
    return Finding(
        finding.code, f"{message}\nUnder {call['host']}: see {name}.", next(lines, call["model"])
    )
