"""The optimizers and schedulers that a gate steps, and the parameters that they hold."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from gradgate._core.arrays import Array
from gradgate._core.chain import Clip
from gradgate._core.engine import RuleEngine
from gradgate._core.errors import listing
from gradgate._core.names import Names
from gradgate._core.report import Report
from gradgate.torch._gradients.collect import named_parameters
from gradgate.torch._gradients.wrappers import gathered, is_flat_shard, refuse_deepspeed
from gradgate.torch._handover import Handover, TakesFactors
from gradgate.torch._update import accelerate


class Optimizers:
    names: Names
    parameters: list[torch.Tensor]
    others: list[torch.Tensor]
    """The model's parameters that no optimizer holds."""

    def __init__(self, model: Any, optimizers: Any, schedulers: Any, clip: Clip) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module, not a {type(model).__name__}. Put several "
                "models into a torch.nn.ModuleDict."
            )
        refuse_deepspeed(model.parameters())  # its optimizer holds flat copies, with no mark
        self._model = model
        self._given, schedulers = _listed(optimizers), _listed(schedulers)
        self._optimizers = [_checked_optimizer(accelerate.unwrapped(item)) for item in self._given]
        self._schedulers = [_checked_scheduler(accelerate.unwrapped(item)) for item in schedulers]
        self.prepared = accelerate.Prepared(self._given, schedulers)
        self._takers = [item for item in self._optimizers if isinstance(item, TakesFactors)]
        self.take_factors = len(self._takers) == len(self._optimizers)
        self.step_one: Callable[[Optimizer], object] = accelerate.step
        self._engine = RuleEngine(clip)
        self._ruling = next((item for item in self._takers if item._engine.rules), None)
        if self._ruling is not None and (self._engine.rules or len(self._optimizers) > 1):
            raise ValueError(
                f"{type(self._ruling).__name__} has clip= of its own, beside the gate's rules or "
                "its other optimizers. Give the rules to the gate alone."
            )
        self._held: list[int] = []
        self.refresh()

    @property
    def engine(self) -> RuleEngine:
        return self._engine if self._ruling is None else self._ruling._engine

    def refresh(self, only_if_grown: bool = False) -> tuple[Names, list[torch.Tensor]]:
        """Read the parameters anew: groups can be added at any time."""
        groups = [group["params"] for item in self._optimizers for group in item.param_groups]
        if not (only_if_grown and sum(map(len, groups)) == len(self._held)):
            listed = [parameter for group in groups for parameter in group]
            if not listed:
                raise ValueError("The gate has no parameters. Pass an optimizer that holds some.")
            if (held := list(map(id, listed))) != self._held:
                self._name(listed)
                self._held = held
        return self.names, self.parameters

    def _name(self, listed: list[torch.Tensor]) -> None:
        """The model's parameters come first, in its order. Any other is named by its position."""
        held = {id(parameter) for parameter in listed}
        shards = gathered(self._model)
        found = self._model.named_parameters(remove_duplicate=False)
        pairs = [(name, shards.get(parameter, parameter)) for name, parameter in found]
        known = {id(parameter) for _, parameter in pairs}
        own = [(name, p) for name, p in pairs if id(p) in held]
        own += [(str(i), p) for i, p in enumerate(listed) if id(p) not in known]
        names, parameters = named_parameters(own)
        outside, others = named_parameters([(name, p) for name, p in pairs if id(p) not in held])
        names = Names(names.first, names.further, outside.first)
        self.engine.bind(names)
        self.names, self.parameters, self.others = names, parameters, others

    def by_name(self) -> dict[str, torch.Tensor]:
        """The optimizers' parameters, and then the model's others."""
        names = (*self.names.first, *self.names.outside)
        return dict(zip(names, self.parameters + self.others, strict=True))

    def note(self, report: Report) -> None:
        """Tell the optimizers of a decision: on a skip they are not stepped."""
        self.prepared.note(report.skipped)
        for taker in self._takers:
            taker.report = report

    def step(self, factors: Array | None, report: Report) -> None:
        try:
            for taker in self._takers:
                taker._handover = Handover(self.parameters, factors, report)
            for optimizer in self._given:
                self.step_one(optimizer)
        finally:
            for taker in self._takers:
                taker._handover = None

    def step_schedulers(self) -> None:
        for scheduler in self._schedulers:
            scheduler.step()

    def signature(self) -> dict[str, list[int]]:
        """Names and shapes, by which a state dict is told from another model's."""
        pairs = zip(self.names.first, self.parameters, strict=True)
        return {name: [] if is_flat_shard(p) else list(p.shape) for name, p in pairs}

    def check_signature(self, saved: Mapping[str, list[int]]) -> None:
        own = self.signature()
        if differing := [name for name in {**own, **saved} if own.get(name) != saved.get(name)]:
            first = differing[0]
            raise ValueError(
                f"This state dict is of another model: {listing(differing)} differ ({first!r} is "
                f"{saved.get(first, 'absent')} there, and {own.get(first, 'absent')} here). Build "
                "the model and the optimizer's groups as they were when it was saved."
            )


def _listed(items: Any) -> list[Any]:
    return [] if items is None else list(items) if isinstance(items, list | tuple) else [items]


def _checked_optimizer(optimizer: Any) -> Any:
    if not (isinstance(optimizer, Optimizer) or hasattr(optimizer, "param_groups")):
        raise TypeError(
            f"Expected an optimizer or a list of them, not a {type(optimizer).__name__}."
        )
    if needed := _required(optimizer.step):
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
    if needed := _required(scheduler.step):
        raise TypeError(
            f"{type(scheduler).__name__}.step() needs {needed!r}, which the gate does not have. "
            f"Leave it out of scheduler=, and call scheduler.step({needed}) yourself."
        )
    return scheduler


def _required(method: Any) -> str | None:
    """The name of an argument without which ``method`` cannot be called."""
    for argument in inspect.signature(method).parameters.values():
        variadic = argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        # A scheduler wraps its optimizer's step in a function that still shows ``self``.
        if argument.default is argument.empty and not variadic and argument.name != "self":
            return argument.name
    return None
