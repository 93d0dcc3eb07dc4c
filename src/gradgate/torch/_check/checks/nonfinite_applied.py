"""A step on NaN or inf. It must have reached the weights, as some optimizers guard themselves.

Or a step that makes them itself, as Adam does where float16 rounds its ``eps`` to zero. Weights
that held them from the start are named as the cause.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from gradgate._core.errors import listing
from gradgate.torch._check.base import Check, Tally
from gradgate.torch._check.findings import Finding
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._watch.events import Slot, Step
from gradgate.torch._watch.program import names_of
from gradgate.torch._watch.watcher import Watcher

_HALF_UNDERFLOW = 2.0**-25
"""The greatest number that float16 rounds to zero."""


class NonfiniteApplied(Check):
    code = "nonfinite-applied"

    def __init__(self, watcher: Watcher) -> None:
        self._tally = Tally()
        self._evidence = ""
        self._at_risk: dict[int, float] = {}
        """The ``eps`` of each finite parameter in whose type it is zero, by ``id``."""
        self._cause: Finding | None = None
        """A finding that blames the first weights or the optimizer, and not the gradients."""
        self._watcher = watcher
        self._bad_at_start: list[torch.Tensor] = []

    def before_step(self, optimizer: Any) -> None:
        self._at_risk = {
            id(p): eps
            for group in optimizer.param_groups
            if isinstance(eps := group.get("eps"), float) and eps <= _HALF_UNDERFLOW
            for p in group["params"]
            if p.dtype == torch.float16 and _is_finite(p)
        }

    def at_gradients(self, optimizer: Any, slots: dict[Slot, torch.Tensor]) -> None:
        if not (self._watcher.has_stepped(optimizer) or self._bad_at_start):
            self._bad_at_start = self._spoiled(slots)

    def after_skip(self, step: Step) -> None:
        self._bad_at_start = []
        if step.update == 1:
            self._blame_start(step, self._spoiled(step.slots))

    def _spoiled(self, slots: dict[Slot, torch.Tensor]) -> list[torch.Tensor]:
        """The weights that hold NaN or inf, or none if there is a finding already."""
        return (
            [] if self._tally or self._cause else [p for p in slots.values() if not _is_finite(p)]
        )

    def _blame_start(self, step: Step, spoiled: list[torch.Tensor]) -> None:
        if spoiled and not all(map(math.isfinite, step.norms.values())):
            self._cause = self._found(
                step.where,
                f"The weights of {listing(names_of(spoiled), 3)} held NaN or inf from the start, "
                "before any step.",
                "initialise them, as torch.empty does not, or load a checkpoint that is finite.",
            )

    def after_step(self, step: Step) -> None:
        spoiled, self._bad_at_start = self._bad_at_start, []
        self._blame_start(step, spoiled)
        if not (self._tally or self._cause) and all(map(math.isfinite, step.norms.values())):
            self._cause = self._made_by(step)
        suspects = [step.slots[s] for s, norm in step.norms.items() if not math.isfinite(norm)]
        ruined = (p for p in suspects if not _is_finite(p))
        if (first := next(ruined, None)) is None:
            return
        if not self._tally:
            losses = [each.loss for each in step.window if each.loss is not None]
            self._evidence = f"It reached {listing(names_of([first, *ruined]), 3)}"
            if losses:
                finite = all(map(math.isfinite, losses))
                self._evidence += (
                    f", and the loss was {'finite' if finite else 'not finite either'}"
                )
        self._tally.add(step.update, step.where)

    def _made_by(self, step: Step) -> Finding | None:
        ruined = [p for p in step.slots.values() if id(p) in self._at_risk and not _is_finite(p)]
        if not ruined:
            return None
        return self._found(
            step.where,
            f"The step made NaN or inf out of finite gradients in update {step.update:,}, in the "
            f"float16 weights of {listing(names_of(ruined), 3)}. The optimizer's eps of "
            f"{self._at_risk[id(ruined[0])]:g} is 0 in float16.",
            "keep the weights in float32, and compute under torch.autocast.",
            "such weights are refused before the first step.",
        )

    def finding(self, updates: int) -> Finding | None:
        if self._cause or not (tally := self._tally):
            return self._cause
        return self._found(
            tally.where,
            f"The optimizer stepped on NaN or inf {tally.of(updates)}, first in update "
            f"{tally.first:,}. {self._evidence}.",
            "step only if the norm that clip_grad_norm_ returns is finite.",
            "such an update is skipped, and explain=True says where it began.",
        )


def _is_finite(parameter: torch.Tensor) -> bool:
    return bool(local(parameter.detach()).isfinite().all())
