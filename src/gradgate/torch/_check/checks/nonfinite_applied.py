"""A step on NaN or inf. It must have reached the weights, as some optimizers guard themselves."""

from __future__ import annotations

import math

from gradgate._core.errors import listing
from gradgate.torch._check.events import Check, Step, Tally
from gradgate.torch._check.findings import Finding
from gradgate.torch._check.program import names_of
from gradgate.torch._gradients.dtensors import local


class NonfiniteApplied(Check):
    code = "nonfinite-applied"

    def __init__(self) -> None:
        self._tally = Tally()
        self._evidence = ""

    def after_step(self, step: Step) -> None:
        suspects = [step.slots[s] for s, norm in step.norms.items() if not math.isfinite(norm)]
        ruined = (p for p in suspects if not local(p.detach()).isfinite().all())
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

    def finding(self, updates: int) -> Finding | None:
        if not (tally := self._tally):
            return None
        return self._found(
            tally.where,
            f"The optimizer stepped on NaN or inf {tally.of(updates)}, first in update "
            f"{tally.first:,}. {self._evidence}.",
            "step only if the norm that clip_grad_norm_ returns is finite.",
            "such an update is skipped, and explain=True says where it began.",
        )
