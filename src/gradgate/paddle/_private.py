"""Paddle's private names, most of which serve to find the optimizer that is calling a clip.

Paddle hands a clip the gradients of one parameter group, and nothing else. To skip all groups or
none, to tell a misspelt pattern from one that is meant for another group, and to know a scaler's
routine overflow from a fault, a clip must look at its caller.
"""

from __future__ import annotations

import inspect
import sys
from importlib.util import find_spec
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

import paddle
from paddle.distributed.fleet.base import topology

from gradgate._core.support import PADDLE

_CALLERS = ("_apply_optimize", "apply_gradients")
_MOST_FRAMES = 8  # room for a subclass and its decorators
_GROUP_SHARDING = "paddle.distributed.fleet.meta_parallel.sharding"
"""The package of the wrappers that ``group_sharded_parallel`` makes."""


class Caller(NamedTuple):
    """What a clip needs to know of the optimizer that calls it."""

    parameters: list[Any]
    """All of the optimizer's. In a graph it may have been given none."""
    groups: list[list[Any]]
    """The parameter groups that have this clip, if the optimizer is going through groups."""
    overflowed: Any
    """Whether a loss scaler has found inf, so that the optimizer will skip this step itself.

    In a graph with a scaler this is a value of the graph.
    """
    can_skip: bool
    """Whether the optimizer takes an empty list of gradients."""


def check_private_names() -> None:
    optimizer = paddle.optimizer.Optimizer
    PADDLE.require(optimizer, *_CALLERS, "_get_auxiliary_var")
    PADDLE.require(paddle.Tensor, "_get_tensor_from_selected_rows")
    PADDLE.require(paddle.nn.clip.ClipGradBase, "_dygraph_clip", "_pir_clip")
    PADDLE.require(topology, "_HYBRID_PARALLEL_GROUP")
    if find_spec(_GROUP_SHARDING) is None:
        raise PADDLE.lacks(_GROUP_SHARDING)
    for name in _CALLERS:
        if "params_grads" not in inspect.signature(getattr(optimizer, name)).parameters:
            raise PADDLE.lacks(f"the argument params_grads of Optimizer.{name}")


def values_of_rows(selected_rows: Any) -> Any:
    """The dense values of a sparse gradient."""
    return selected_rows._get_tensor_from_selected_rows()


def round_of(scaler: Any) -> Any:
    """An object that the scaler replaces after each update."""
    PADDLE.require(scaler, "_optimizer_states")
    return scaler._optimizer_states


def has_unscaled(scaler: Any) -> bool:
    """Since its last update, for any optimizer."""
    return any(each["state"].name != "INIT" for each in round_of(scaler).values())


def split_by_fleet(model: object) -> str | None:
    """The kind of parallelism, if any, under which a rank has only a part of the gradients."""
    if (groups := topology._HYBRID_PARALLEL_GROUP) is not None:
        if groups.get_pipe_parallel_world_size() > 1:
            return "pipeline parallelism"
        if groups.get_sharding_parallel_world_size() > 1:
            return "sharding"
    # These wrappers leave no mark on the optimizer or its parameters, but they call its step.
    modules = [frame.f_globals.get("__name__") or "" for frame, _ in walk_stack(sys._getframe())]
    wrapped = any(name.startswith(_GROUP_SHARDING) for name in (*modules, type(model).__module__))
    return "group_sharded_parallel" if wrapped else None


def find_caller(clip: object) -> Caller | None:
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        if frame.f_code.co_name in _CALLERS:
            variables = frame.f_locals
            if isinstance(variables.get("self"), paddle.optimizer.Optimizer):
                return _describe(clip, variables["self"], variables["params_grads"])
        frame = frame.f_back
    return None


def _describe(clip: object, optimizer: Any, given: Any) -> Caller:
    PADDLE.require(optimizer, "_param_groups", "_use_multi_tensor")
    parameters = list(optimizer._param_groups or ())
    groups = []
    if parameters and isinstance(parameters[0], dict):
        if isinstance(given, dict):
            groups = [group["params"] for group in parameters if group["grad_clip"] is clip]
        parameters = [parameter for group in parameters for parameter in group["params"]]
    found_inf = optimizer._get_auxiliary_var("found_inf")
    overflowed = bool(found_inf) if paddle.in_dynamic_mode() or found_inf is None else found_inf
    return Caller(parameters, groups, overflowed, can_skip=not optimizer._use_multi_tensor)
