"""Steps that find no gradient, or whose backward passes never reach most of the parameters.

An unused head is a small share. A module in ``eval()`` mode is meant to be frozen. A loss that is
multiplied by 0, while another optimizer trains, is waiting for its turn.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from gradgate._core.errors import listing
from gradgate._log.wording import counted
from gradgate.torch._check.base import Check
from gradgate.torch._check.findings import Finding
from gradgate.torch._watch.events import Slot, Step
from gradgate.torch._watch.program import nameless, owners
from gradgate.torch._watch.watcher import Watcher

_LEAST_STEPS = 3
_LEAST_ZERO_STEPS = 6
"""Behind layers that start at zero, the gradients are zero for a few steps."""
_MOST_OPTIMIZERS = 16


@dataclass
class _OptimizerSteps:
    """The steps of one optimizer."""

    where: str
    count: int = 0
    with_gradient: int = 0
    has_zeros: bool = False
    """Whether a backward pass has arrived, and brought only zeros."""
    tensors: int = 0
    elements: int = 0
    unreached: dict[Slot, tuple[str, int]] = field(default_factory=dict)
    """The name and the size of each parameter that got no gradient."""
    reached: set[Slot] = field(default_factory=set)
    """Those that have had a gradient other than zero in the first steps."""

    def is_large(self, sizes: list[int]) -> bool:
        share = len(sizes) / max(self.tensors, 1)
        return share >= 0.75 or (share >= 0.5 and 2 * sum(sizes) >= self.elements)


class NoGradient(Check):
    code = "no-gradient"
    explained_by = ("untrained-parameters",)

    def __init__(self, watcher: Watcher) -> None:
        self._all: dict[int, _OptimizerSteps] = {}

    def after_step(self, step: Step) -> None:
        if step.optimizer_number >= _MOST_OPTIMIZERS:
            return
        if not any(step.norms.values()) and any(step.last in slot.cleared for slot in step.slots):
            return  # that is for lost-gradients
        steps = self._all.setdefault(step.optimizer_number, _OptimizerSteps(step.where))
        steps.count += 1
        steps.with_gradient += any(step.norms.values())
        steps.has_zeros |= bool(step.norms) and not any(step.norms.values())
        if steps.count <= _LEAST_ZERO_STEPS:
            steps.reached.update(slot for slot, norm in step.norms.items() if norm)
        if steps.count in (_LEAST_STEPS, _LEAST_ZERO_STEPS):
            self._note_unreached(steps, step)
        is_reached = step.norms.get if steps.count >= _LEAST_ZERO_STEPS else step.norms.__contains__
        for slot in list(filter(is_reached, steps.unreached)):
            del steps.unreached[slot]

    def _note_unreached(self, steps: _OptimizerSteps, step: Step) -> None:
        trained = {slot: p for slot, p in step.slots.items() if p.requires_grad and p.numel()}
        steps.tensors, steps.elements = len(trained), sum(p.numel() for p in trained.values())
        idle = {s: p for s, p in trained.items() if not (s.received or s.stepped_at or s.stamp)}
        if steps.count == _LEAST_ZERO_STEPS and steps.with_gradient > 1:
            idle |= {s: p for s, p in trained.items() if s in step.norms and s not in steps.reached}
        if not steps.is_large([p.numel() for p in idle.values()]):
            return
        known = owners(trained.values())
        mode_tells = any(owner.training for owner in known.values())
        for slot, parameter in idle.items():
            owner = known.get(id(parameter))
            if owner is None or owner.training or not mode_tells:
                name = nameless(parameter) if owner is None else owner.name
                steps.unreached[slot] = name, parameter.numel()

    def finding(self, updates: int) -> Finding | None:
        any_trains = any(steps.with_gradient > 1 for steps in self._all.values())
        for steps in self._all.values():
            empty = steps.count - steps.with_gradient
            if empty >= 2 and steps.with_gradient <= 1 and not (steps.has_zeros and any_trains):
                what = "Every gradient was zero" if steps.has_zeros else "There was no gradient"
                return self._found(
                    steps.where,
                    f"{what} in {empty:,} of this optimizer's {counted(steps.count, 'step')}.",
                    "call backward() on a loss that depends on these parameters. Look for "
                    "detach(), no_grad(), argmax, a new tensor of a value, and a factor of 0.",
                )
            left = list(steps.unreached.values())
            if left and steps.is_large([size for _, size in left]):
                share = sum(size for _, size in left) / steps.elements
                return self._found(
                    steps.where,
                    f"{len(left):,} of the optimizer's {steps.tensors:,} tensors ({share:.0%} of "
                    f"its elements) got no gradient, or only zeros, in "
                    f"{counted(steps.count, 'step')}: {listing([name for name, _ in left], 3)}.",
                    "look for detach() or no_grad(), and under checkpointing pass "
                    "use_reentrant=False. Or freeze them with requires_grad_(False).",
                    "a warning names them.",
                )
        return None
