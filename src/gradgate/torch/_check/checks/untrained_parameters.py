"""Parameters that get gradients and never train, or that only their optimizer still holds.

A parameter is trained if it moves, by whatever means. A module in ``eval()`` mode, such as a
teacher or a perceptual loss, is meant to stay as it is. So is a copy of a model that trains, such
as a target network, which may be brought up to date only now and then.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradgate._core.errors import listing
from gradgate._kernels.mixed import grouped
from gradgate._log.wording import counted
from gradgate.torch._check.base import Check
from gradgate.torch._check.findings import Finding
from gradgate.torch._check.remade import RemadeLayers
from gradgate.torch._gradients.sampling import is_sampled, spread_view
from gradgate.torch._guards.coverage import held_by_any_optimizer
from gradgate.torch._watch import private
from gradgate.torch._watch.events import Backward, Slot, Step
from gradgate.torch._watch.program import has_values, nameless, owners
from gradgate.torch._watch.watcher import Watcher

_ELEMENTS, _LOOK_EVERY = 64, 4
_REGRESSIONS = ("MseLoss", "SmoothL1Loss", "HuberLoss", "Mean", "Sum")


@dataclass
class _Suspect:
    weights: torch.Tensor
    received: int
    update: int
    name: str | None = None
    """Set once it has had more gradients, and has still not moved."""
    held: bool = False
    """Whether an optimizer that has not stepped holds it. That one may be meant to start late."""


class UntrainedParameters(Check):
    code, topic = "untrained-parameters", "optimizer"

    def __init__(self, watcher: Watcher) -> None:
        self._suspects: dict[Slot, _Suspect] = {}
        self._innocent: weakref.WeakSet[Slot] = weakref.WeakSet()
        self._orphans: list[list[int]] = []
        """The shapes of what only an optimizer holds."""
        self._where, self._update = "", 0
        self._starts: weakref.WeakKeyDictionary[Slot, torch.Tensor]
        self._starts = weakref.WeakKeyDictionary()
        """A sample of each parameter, from its first backward pass."""
        self._ledger = watcher.ledger
        self._remade = RemadeLayers()
        self._new: list[tuple[Slot, list[int], torch.Tensor]] = []
        """What the last pass was the first to reach, each with its shape and a sample."""

    def after_backward(self, backward: Backward, slots: Sequence[Slot]) -> None:
        self._new = []
        for slot in (slot for slot in slots if slot.received == 1):
            parameter = slot.parameter()
            is_plain = isinstance(parameter, torch.nn.Parameter) and has_values(parameter)
            if (
                parameter is not None
                and is_plain
                and (view := spread_view(parameter, _ELEMENTS)) is not None
            ):
                self._starts[slot] = start = view.clone()
                self._new.append((slot, list(parameter.shape), start))

    def after_step(self, step: Step) -> None:
        for slot in step.slots if self._suspects else ():
            self._suspects.pop(slot, None)
        self._update = step.update
        if step.edited and not step.window:  # it steps on copies, and hands the result back
            self._innocent.update(step.others)
        self._review(step)
        new, self._new = self._new, []
        if step.last is not None and step.last in step.window and not step.last.used_by:
            self._remade.add(
                [(shape, start) for slot, shape, start in new if slot not in step.slots]
            )
        if is_sampled(step.update - 1) and any(step.norms.values()):
            self._orphans = self._orphans or _orphans(step)
        if self._orphans or self._remade.shapes or self._names(held=False):
            self._where = self._where or step.where

    def _review(self, step: Step) -> None:
        confirmed: dict[Slot, torch.Tensor] = {}
        self._suspects = {
            slot: suspect
            for slot, suspect in self._suspects.items()
            if suspect.name or slot.parameter() is not None
        }
        for slot in step.others:
            parameter = slot.parameter()
            if slot.stepped_at or slot in step.slots or slot in self._innocent:
                continue
            if not isinstance(parameter, torch.nn.Parameter) or not slot.received:
                continue
            suspect = self._suspects.get(slot)
            if suspect is not None and suspect.name and step.update % _LOOK_EVERY:
                continue
            if (weights := spread_view(parameter, _ELEMENTS) if slot.stamp else None) is None:
                continue
            weights = weights.cpu().nan_to_num()
            if suspect is None:
                self._suspects[slot] = _Suspect(weights, slot.received, step.update)
            elif not torch.equal(suspect.weights, weights.to(suspect.weights)):
                self._acquit(slot)
            elif (
                not suspect.name
                and suspect.received < slot.received
                and suspect.update < step.update
            ):
                confirmed[slot] = parameter
        if confirmed:
            self._name(confirmed, step)

    def _name(self, confirmed: dict[Slot, torch.Tensor], step: Step) -> None:
        held, known = held_by_any_optimizer(), owners([*confirmed.values(), *step.slots.values()])
        modes = [known[id(p)].training for p in step.slots.values() if id(p) in known]
        mode_tells = any(modes) or not modes  # some programs train in eval() mode
        models = {id(o.model): o.model for p in confirmed.values() if (o := known.get(id(p)))}
        trained = {id(o.model): o.model for p in step.slots.values() if (o := known.get(id(p)))}
        copies = self._copies([*models.values()], [*trained.values()], step)
        for slot, parameter in confirmed.items():
            owner = known.get(id(parameter))
            if id(parameter) in copies or (owner and not owner.training and mode_tells):
                self._acquit(slot)
            else:
                self._suspects[slot].name = owner.name if owner else nameless(parameter)
                self._suspects[slot].held = id(parameter) in held

    def _copies(
        self, models: list[torch.nn.Module], trained: list[torch.nn.Module], step: Step
    ) -> set[int]:
        """The parameters of each module that has a twin which trains, and is its target.

        It began with the twin's weights, or else there is just one loss, and that is a regression.
        """
        terms = [term for each in step.window[-1:] for term in each.terms]
        regresses = len(terms) == 1 and terms[0].kind in _REGRESSIONS
        stepped = {id(step.slots[slot]) for slot in step.norms}
        twins = grouped(
            (each for each in _networks(trained) if not stepped.isdisjoint(_ids(each[1]))), _form
        )
        found: set[int] = set()
        for network in _networks(models):
            is_inner, module = network
            is_layer = is_inner and next(module.children(), None) is None
            for _, twin in (
                twins.get(_form(network), ()) if stepped.isdisjoint(_ids(module)) else ()
            ):
                if (regresses and not is_layer) or self._began_alike(module, twin):
                    found |= _ids(module)
        return found

    def _began_alike(self, module: torch.nn.Module, twin: torch.nn.Module) -> bool:
        slots = (self._ledger.slots_of(each.parameters()) for each in (module, twin))
        starts = [[self._starts.get(slot) for slot in each] for each in slots]
        pairs = [(a, b) for a, b in zip(*starts, strict=True) if a is not None and b is not None]
        return bool(pairs) and all(torch.equal(a.cpu(), b.cpu().to(a.dtype)) for a, b in pairs)

    def _names(self, held: bool) -> list[str]:
        return sorted(
            each.name for each in self._suspects.values() if each.name and each.held == held
        )

    def _acquit(self, slot: Slot) -> None:
        del self._suspects[slot]
        self._innocent.add(slot)

    def finding(self, updates: int) -> Finding | None:
        evidence = []
        if names := self._names(held=False):
            evidence.append(
                f"No optimizer holds {listing(names, 3)}, which got gradients and never moved in "
                f"{counted(updates, 'update')}."
            )
        if shapes := self._orphans:
            evidence.append(
                f"The optimizer holds {counted(len(shapes), 'tensor')} that the model has lost, "
                f"shaped {listing(shapes, 3)}."
            )
        if shapes := self._remade.shapes:
            evidence.append(
                f"Each forward pass makes new layers with random weights, shaped "
                f"{listing(shapes, 3)}, which belong in the model's __init__."
            )
        if not evidence:
            return None
        return self._found(
            self._where,
            " ".join(evidence),
            "make the optimizer last, or freeze what should not train with requires_grad_(False).",
            "a warning names them.",
        )

    def unchecked(self) -> str | None:
        if names := self._names(held=True):
            return f"the optimizer that holds {listing(names, 3)} never stepped"
        return "it takes two updates" if self._update < 2 else None


def _networks(models: list[torch.nn.Module]) -> list[tuple[bool, torch.nn.Module]]:
    """The models, and marked as inner what they hold directly, as an agent holds its networks."""
    inner = [(True, child) for model in models for child in model.children()]
    return [*((False, model) for model in models), *inner]


def _form(network: tuple[bool, torch.nn.Module]) -> tuple[Any, ...]:
    return network[0], type(network[1]), *(p.shape for p in network[1].parameters())


def _ids(module: torch.nn.Module) -> set[int]:
    return set(map(id, module.parameters()))


def _orphans(step: Step) -> list[list[int]]:
    """The shapes of the parameters that have never had a gradient, and that nothing else holds.

    A parameter of no module may be waiting for its turn, so the references to it are counted.
    """
    idle = [slot for slot in step.slots if not (slot.received or slot.stepped_at or slot.stamp)]
    return [
        list(step.slots[slot].shape)
        for slot in idle
        # The optimizer's group, the step and this call have one each.
        if sys.getrefcount(step.slots[slot]) <= 3 and step.slots[slot].requires_grad
        if not private.has_native_holder(step.slots[slot])
    ]
