"""A model that goes on training in the ``eval()`` mode that validation has left it in.

Some programs train in that mode on purpose, and many keep a backbone or their batch norms in it.
So the call of ``eval()`` must look like validation, and the mode must make a difference.
"""

from __future__ import annotations

import linecache
import re
import sys
import weakref
from dataclasses import dataclass
from types import FrameType

import torch
from torch import nn

from gradgate._core.errors import listing
from gradgate._core.installed import is_installed
from gradgate.torch._check.base import Check, Tally
from gradgate.torch._check.findings import Finding
from gradgate.torch._watch.events import Step
from gradgate.torch._watch.places import here
from gradgate.torch._watch.watcher import Watcher

_VALIDATES = r"valid|evalu|test|infer|predict|generat|sampl|accura|estimat"
_VALIDATES += r"|plot|visual|(\b|_)e?val(\b|_)"
_SETS_A_MODE = r"train|freez|frozen|set_|fix|mode\b|bn|norm"
_LINES_AHEAD = 8
_LEAST_UPDATES = 2


@dataclass
class _Left:
    """A model after a call of ``eval()``."""

    model: weakref.ref[nn.Module]
    where: str
    is_surely_validation: bool
    has_trained: bool
    """Whether it has had steps in training mode."""


class EvalMode(Check):
    code = "eval-mode"

    def __init__(self, watcher: Watcher) -> None:
        self._left: dict[int, _Left] = {}
        self._switched: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """Those whose ``train()`` was called since the last step, perhaps just for a pass."""
        self._update = 0
        self._tally, self._layers = Tally(), ""

    def before_mode(self, module: nn.Module, training: bool) -> None:
        if training:
            self._switched[id(module)] = module
            self._left.pop(id(module), None)
        elif module.training and (caller := _caller()) is not None:
            is_sure = _is_surely_validation(caller)
            if is_sure or (self._update and _may_be_validation(caller)):
                left = _Left(weakref.ref(module), here().where, is_sure, bool(self._update))
                self._left[id(module)] = left

    def after_step(self, step: Step) -> None:
        switched, self._update = list(self._switched.values()), step.update
        self._switched.clear()
        self._left = {
            k: v for k, v in self._left.items() if (m := v.model()) is not None and not m.training
        }
        if not self._left:
            return
        stepped = {
            id(p) for slot, p in step.slots.items() if step.norms.get(slot) and p.numel() > 1
        }
        if any(id(p) in stepped for module in switched for p in module.parameters()):
            return
        held = {
            key: stepped.intersection(map(id, _parameters(left)))
            for key, left in self._left.items()
        }
        is_whole = stepped == set().union(*held.values())
        for key, left in self._left.items():
            counts = held[key] and (is_whole or (left.is_surely_validation and left.has_trained))
            if counts and (layers := _layers_with_a_mode(left.model())):
                self._tally.add(step.update, left.where)
                self._layers = listing(layers, 3)

    def finding(self, updates: int) -> Finding | None:
        if self._tally.updates < _LEAST_UPDATES:
            return None
        return self._found(
            self._tally.where,
            f"The model was left in eval() mode here, and trained in it {self._tally.of(updates)}, "
            f"first in update {self._tally.first:,}. That changes {self._layers}.",
            "call model.train() after each validation.",
        )


def _parameters(left: _Left) -> list[nn.Parameter]:
    model = left.model()
    return [] if model is None else list(model.parameters())


def _caller() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).startswith(("torch.", "gradgate.")):
        frame = frame.f_back
    return frame


def _is_surely_validation(caller: FrameType) -> bool:
    name = caller.f_code.co_name.lower()
    if is_installed(caller.f_code.co_filename) or re.search(
        _SETS_A_MODE, name.replace("test_", "")
    ):
        return False
    return not torch.is_grad_enabled() or re.search(_VALIDATES, name) is not None


def _may_be_validation(caller: FrameType) -> bool:
    """By the lines that follow the call, if there is a source to read."""
    lines = linecache.getlines(caller.f_code.co_filename)
    ahead = "".join(line.partition("#")[0] for line in lines[caller.f_lineno :][:_LINES_AHEAD])
    pattern = f"no_grad|{_VALIDATES}"
    named = re.search(_VALIDATES, caller.f_code.co_name)
    return not (lines and torch.is_grad_enabled()) or bool(
        named or re.search(pattern, ahead.replace(".eval()", "").lower())
    )


def _layers_with_a_mode(model: nn.Module | None) -> list[str]:
    """The classes in it that act otherwise in training, unless a part of it is in that mode."""
    modules = [] if model is None else list(model.modules())
    if len(modules) < 2 or any(module.training for module in modules):
        return []
    return sorted({type(module).__name__ for module in modules if _has_a_mode(module)})


def _has_a_mode(module: nn.Module) -> bool:
    own = vars(module)
    if "track_running_stats" in own:
        return bool(own["track_running_stats"])
    code = getattr(type(module).forward, "__code__", None)
    if code is None or "training" not in code.co_names:
        return False
    rates = [v for k, v in own.items() if (k == "p" or "drop" in k) and type(v) in (int, float)]
    # Libraries read the mode for their fast paths and for checkpointing too.
    return any(rates) or not (rates or is_installed(code.co_filename))
