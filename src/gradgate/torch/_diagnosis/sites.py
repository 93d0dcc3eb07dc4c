"""Where an operator was called: in which module, and from which line."""

from __future__ import annotations

import os
import sys
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch

from gradgate._core.names import plain_name
from gradgate.torch._diagnosis import _private

_TORCH = os.path.dirname(torch.__file__) + os.sep
_HERE = os.path.dirname(__file__) + os.sep
_PASS_STARTS_IN = _HERE + "rerun.py"
_ENGINE = os.path.join(_TORCH, "autograd", "graph.py")
_CHECKPOINT = os.path.join(_TORCH, "utils", "checkpoint.py")
_USUAL_NAMES = {"to_copy": "to", "nll_loss_forward": "nll_loss", "nll_loss2d_forward": "nll_loss"}


class Site(NamedTuple):
    """An operator's call. In the backward pass it is the call that is being differentiated."""

    module: str | None = None
    operator: str | None = None
    where: str | None = None
    backward: bool = False


class SiteFinder:
    """Reads sites off Python's stack, so that the model needs no hooks. It is for one thread."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._names = {id(module): plain_name(name) for name, module in model.named_modules()}
        self._by_node: dict[int, Site] = {}
        self._last = _private.newest_node_number(), Site()

    def note(self, operator: Any, differentiable: bool) -> None:
        """Before every operator: give the autograd nodes made since the last one their sites."""
        newest = _private.newest_node_number()
        seen, last = self._last
        if newest == seen:
            return
        # A write to a view gets its nodes afterwards, so those belong to the operator before.
        self._by_node.update(dict.fromkeys(range(seen + 1, newest + 1), last))
        if differentiable or not torch.is_grad_enabled():  # the second, in an autograd.Function
            self._by_node[newest] = last = self.site(operator)._replace(backward=True)
        self._last = newest, last

    def site(self, operator: Any) -> Site:
        module, where, in_engine = self._read_stack()
        node = _private.running_node() if in_engine else None
        if node is None:
            return Site(module, name_of(operator), where)
        forward = self._by_node.get(_private.number_of(node), Site())
        if (function := _private.function_of(node)) is not None:
            return Site(forward.module, function.__name__, where or forward.where, True)
        if where is not None:  # a hook
            return Site(
                forward.module if module is None else module, name_of(operator), where, True
            )
        return forward._replace(operator=forward.operator or name_of(operator), backward=True)

    def _read_stack(self) -> tuple[str | None, str | None, bool]:
        """The innermost module, the user's innermost line, and whether backward called them."""
        module = where = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            code = frame.f_code
            if code.co_filename == _ENGINE:
                break
            if code.co_filename == _CHECKPOINT and code.co_name in ("recompute_fn", "backward"):
                return module, where, False  # a part of the forward pass, run again
            if code.co_filename == _PASS_STARTS_IN:
                return module, where, False
            if where is None and not code.co_filename.startswith((_TORCH, _HERE, "<frozen")):
                where = f"{code.co_filename}:{frame.f_lineno}"
            if (
                module is None
                and code.co_argcount
                and (code.co_varnames[0] == "self" or code.co_name == "forward")
            ):
                module = self._module_of(frame)
            frame = frame.f_back
        return module, where, True

    def _module_of(self, frame: FrameType) -> str | None:
        name = self._names.get(id(frame.f_locals.get(frame.f_code.co_varnames[0])))
        # The root's other methods, such as training_step, compute the loss outside the model.
        return None if name == "" and frame.f_code.co_name != "forward" else name


@cache
def name_of(operator: Any) -> str:
    name: str = (
        getattr(operator, "overloadpacket", operator).__name__.strip("_").removeprefix("native_")
    )
    return _USUAL_NAMES.get(name, name)
