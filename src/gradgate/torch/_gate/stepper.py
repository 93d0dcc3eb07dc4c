"""Stepping the user's optimizers, each exactly once, even across a failure."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from gradgate._core.engine import RuleEngine
from gradgate._core.errors import listing
from gradgate._core.report import Report
from gradgate._core.rule import Rule
from gradgate.torch._gate.progress import Damage, StepProgress
from gradgate.torch._gate.update import Update
from gradgate.torch._hosts.base import Host
from gradgate.torch._rounding.steps import WideStep, without_gradients

F = TypeVar("F", bound=Callable[..., Any])
_NOTHING = nullcontext()


class FactorTaker(torch.optim.Optimizer):
    """An optimizer that can apply an update's factors inside its step: the base of gradgate's."""

    _engine: RuleEngine
    """The rules of ``clip=``. A gate runs them in the optimizer's place."""
    report: Report | None = None
    """What became of the gradients in the last step; None before the first."""


# A wrapper's step() passes on no argument of ours, so the update travels beside the call.
_offered: ContextVar[list[tuple[Any, Update]] | None] = ContextVar("offered", default=None)


def take_update(optimizer: FactorTaker) -> Update | None:
    """The decided update that this optimizer is being stepped for, if any. It is given once."""
    offer = _offered.get()
    return offer.pop()[1] if offer and offer[0][0] is optimizer else None


def takes_update(step: F) -> F:
    """Mark a ``step`` that calls ``take_update``. A decorator keeps the mark, an override not."""
    step.takes_update = True  # type: ignore[attr-defined]
    return step


class OptimizerStepper:
    """Steps optimizers through their host, and after a failure only what is left."""

    def __init__(self, given: Any, host: Host) -> None:
        self.given, self._host = as_list(given), host
        self.optimizers = [_checked_optimizer(host.unwrap(item)) for item in self.given]
        self.every_form = [*self.given, *self.optimizers]
        """The optimizers both in their wrappers and without."""
        self._takers = [item for item in self.optimizers if isinstance(item, FactorTaker)]
        self._progress = list(map(StepProgress, self.optimizers))

    def engine_for(self, rules: Sequence[Rule]) -> RuleEngine:
        """A new engine for these rules, or that of an optimizer which has the rules instead."""
        ruling = next((taker for taker in self._takers if taker._engine.rules), None)
        if ruling is None:
            return RuleEngine(rules)
        if rules or len(self.optimizers) > 1:
            raise ValueError(
                f"{type(ruling).__name__} has clip= of its own, beside the gate's rules or its "
                "other optimizers. Give the rules to the gate alone."
            )
        return ruling._engine

    def takes_factors(self) -> bool:
        return (
            bool(self._takers)
            and not self._host.reads_gradients
            and all(map(_takes_update, self.optimizers))
        )

    def step(self, update: Update) -> None:
        for taker in self._takers:
            taker.report = update.report
        if update.skip:
            return
        for index in range(len(update.stepped), len(self.optimizers)):
            if not update.stepped_parameters:
                self._step_one(index, update)
            else:  # it has failed before, and goes on with the parameters that are left
                with without_gradients(update.stepped_parameters):
                    if _has_gradients(self.optimizers[index]):
                        self._step_one(index, update)
            update.stepped.append(self.optimizers[index])
            update.stepped_parameters = []
        # Or an autocast block around the whole loop would go on using its casts of the old weights.
        torch.clear_autocast_cache()

    def _step_one(self, index: int, update: Update) -> None:
        optimizer, progress = self.optimizers[index], self._progress[index]
        name, watched = type(optimizer).__name__, not isinstance(optimizer, FactorTaker)
        offer = [(optimizer, update)]
        wide, named = None, (update.step, update.sums.names.first, update.sums.parameters)
        if watched:  # gradgate's own say themselves how far they came, and round by themselves
            wide = update.rounder.plan(optimizer, *named) if update.rounder else None
            progress.start()
        token = _offered.set(offer)
        try:
            with wide.around_step() if wide else _NOTHING:
                self._host.step(self.given[index])
        except BaseException:
            if watched:
                stepped, half_stepped = _damage(optimizer, progress, wide)
                update.stepped_parameters += stepped
                if half_stepped:
                    update.torn = torn(name, update, half_stepped)
            raise
        finally:
            _offered.reset(token)
        if watched:
            progress.finish()
            if wide and update.rounder:
                update.rounder.note(wide, *named)
        elif offer and update.factors is not None:
            update.torn = (
                f"{name}.step was replaced by a function that did not call it, so the clip and the "
                "loss scale were not applied. Call the original, and load the last checkpoint."
            )
            raise RuntimeError(update.torn)


def _damage(optimizer: Any, progress: StepProgress, wide: WideStep | None) -> Damage:
    if wide is None or not wide.has_begun:
        return progress.assess()
    left = {id(part.parameter) for part in wide.wide}.difference(map(id, wide.stepped))
    held = [p for group in optimizer.param_groups for p in group["params"]]
    return Damage([p for p in held if p.grad is not None and id(p) not in left], wide.half_stepped)


def checked_schedulers(given: Any, host: Host) -> list[Any]:
    return [_checked_scheduler(host.unwrap(item)) for item in as_list(given)]


def torn(optimizer_name: str, update: Update, half_stepped: Sequence[torch.Tensor]) -> str:
    names = update.names_of(half_stepped)
    return (
        f"{optimizer_name} failed in the middle of stepping {listing(names)}, so this update can "
        "be neither finished nor taken back. Load the last checkpoint. If memory ran out, try "
        "fused=True, which takes all the memory that it needs before it writes."
    )


def as_list(items: Any) -> list[Any]:
    return [] if items is None else list(items) if isinstance(items, list | tuple) else [items]


def _has_gradients(optimizer: Any) -> bool:
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])


def _takes_update(optimizer: Any) -> bool:
    return isinstance(optimizer, FactorTaker) and hasattr(optimizer.step, "takes_update")


def _checked_optimizer(optimizer: Any) -> Any:
    if not (isinstance(optimizer, torch.optim.Optimizer) or hasattr(optimizer, "param_groups")):
        raise TypeError(
            f"Expected an optimizer or a list of them, not a {type(optimizer).__name__}."
        )
    if hasattr(optimizer, "noise_multiplier") and hasattr(optimizer, "original_optimizer"):
        raise TypeError(
            f"{type(optimizer).__name__} makes its own gradients from those of single samples, so "
            "a gate can neither weigh nor check them. Use Opacus without a gate, with its "
            "BatchMemoryManager for accumulation."
        )
    if needed := _required(optimizer):
        raise TypeError(
            f"{type(optimizer).__name__}.step() needs {needed!r}, but a gate steps on gradients "
            "that are already summed and cannot compute them again. Call the optimizer yourself, "
            "with a gradgate.torch.Clipper inside its closure."
        )
    return optimizer


def _checked_scheduler(scheduler: Any) -> Any:
    if not callable(getattr(scheduler, "step", None)):
        raise TypeError(
            f"Expected a scheduler or a list of them, not a {type(scheduler).__name__}."
        )
    if needed := _required(scheduler):
        raise TypeError(
            f"{type(scheduler).__name__}.step() needs {needed!r}, which the gate does not have. "
            f"Leave it out of scheduler=, and call scheduler.step({needed}) yourself."
        )
    return scheduler


def _required(owner: Any) -> str | None:
    """The name of an argument without which its ``step`` cannot be called."""
    method = owner.step
    # A scheduler wraps its optimizer's step in a function that still shows ``self``.
    if inspect.isfunction(method) and hasattr(type(owner), "step"):
        method = type(owner).step.__get__(owner)
    for argument in inspect.signature(method).parameters.values():
        variadic = argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        if argument.default is argument.empty and not variadic and argument.name != "self":
            return argument.name
    return None
