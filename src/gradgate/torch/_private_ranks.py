"""PyTorch's private names for process groups, DDP and FSDP, and their checks."""

from __future__ import annotations

import copy
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from types import FrameType
from typing import Any

import torch

from gradgate._core.support import TORCH

_UNUSED_TAG, _AT_ONCE = 1 << 30, timedelta(milliseconds=1)


class DDPInternals:
    """The state of a ``DistributedDataParallel`` module and of its reducer, under plain names."""

    def __init__(self, module: Any) -> None:
        TORCH.require(module, "require_backward_grad_sync", "require_forward_param_sync", "reducer")
        TORCH.require(module, "parameters_to_ignore", "will_sync_module_buffers", "_sync_buffers")
        TORCH.require(module, "_assign_modules_buffers", "_sync_module_buffers", "_join_config")
        TORCH.require(module.reducer, "_get_zeros_like_grad_buckets", "_rebuild_buckets")
        TORCH.require(module.reducer, "_reset_state", "_check_reducer_finalized")
        self.module = module

    def reduced_parameters(self) -> list[torch.Tensor]:
        """Those that required grad when the model was wrapped. The reducer knows no others."""
        inner = self.module.module
        sparse = self.sparse_parameters()
        if sparse:  # whose buckets cannot be listed
            TORCH.require(self.module, "_get_ddp_logging_data")
            trained = [p for p in inner.parameters() if p.requires_grad]
            known = self.module._get_ddp_logging_data()["num_parameter_tensors"]
            return trained if len(trained) == known else []
        buckets = self.module.reducer._get_zeros_like_grad_buckets()
        return [parameter for bucket in buckets for parameter in bucket.parameters()]

    def sparse_parameters(self) -> list[torch.Tensor]:
        tables = torch.nn.Embedding | torch.nn.EmbeddingBag
        return [m.weight for m in self.module.modules() if isinstance(m, tables) and m.sparse]

    @property
    def armed(self) -> bool:
        """Whether a forward pass since ``disarm`` has set the reducer to run in backward."""
        return bool(self.module.require_forward_param_sync)

    def disarm(self) -> None:
        self.module.require_forward_param_sync = False

    def cancel_reduction(self) -> None:
        """All ranks must do this together, as it also has them rebuild their buckets."""
        self.module.reducer._reset_state()

    def check_finished(self) -> None:
        self.module.reducer._check_reducer_finalized()

    def rebuild_buckets(self) -> None:
        """A collective that DDP would otherwise run in the forward pass after its first sync."""
        self.module.reducer._rebuild_buckets()

    def take_over_broadcasts(self, taking: bool) -> None:
        """Keep the forward pass from broadcasting the buffers, or let it again."""
        if taking:
            self.module.will_sync_module_buffers = bool  # a function that gives False, and pickles
        else:
            vars(self.module).pop("will_sync_module_buffers", None)

    def broadcast_buffers(self, source: int) -> None:
        module = self.module
        module.require_forward_param_sync = True
        wanted = type(module).will_sync_module_buffers(module)
        self.disarm()
        if wanted and source == 0:
            module._sync_buffers()
        elif wanted:
            module._assign_modules_buffers()
            with torch.no_grad():
                module._sync_module_buffers(source)

    def reduce_static_graph(self) -> None:
        """What the end of a static graph's first backward pass would have done."""
        self.set_static_graph_reduced(True)
        self.module.reducer._delay_all_reduce()

    def set_static_graph_reduced(self, is_reduced: bool) -> None:
        """While this is set, a static graph's first backward pass does not communicate."""
        TORCH.require(self.module, "_static_graph_delay_allreduce_enqueued")
        self.module._static_graph_delay_allreduce_enqueued = is_reduced

    @property
    def is_joined(self) -> bool:
        """Whether it has been given to ``Join``, so that each forward pass communicates."""
        return bool(self.module._join_config.enable)


def store_of(group: Any) -> Any:
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def living_groups() -> list[Any]:
    """Those that this rank is in, and has not destroyed."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def _backends(group: Any) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def counts_of_collectives(group: Any, exact: bool = False) -> list[int]:
    """Those that this rank has started on each of the group's back ends, if they count.

    gloo counts sends and receives too, in which ranks may differ, so ``exact`` leaves it out.
    """
    with suppress(RuntimeError, AttributeError):
        backends = [each for each in _backends(group) if not (exact and each.name() == "gloo")]
        return [int(backend._get_sequence_number_for_group()) for backend in backends]
    return []


def timeout_of(group: Any) -> float:
    with suppress(AttributeError):  # a back end from outside PyTorch need not have options
        return float(max(each.options._timeout for each in _backends(group)).total_seconds())
    return float(torch.distributed.default_pg_timeout.total_seconds())


def collective_of(frame: FrameType) -> tuple[str, Any] | None:
    """The name and the group of the collective that this frame has started and waits for."""
    module, name = torch.distributed.distributed_c10d, frame.f_code.co_name
    if frame.f_globals is not vars(module) or "send" in name or "recv" in name:
        return None
    names = frame.f_locals
    return (name, names.get("group") or module.GroupMember.WORLD) if "work" in names else None


def main_thread_has_ended() -> bool:
    """The public ``is_alive`` stays true while Python waits for a pool of threads at exit."""
    return getattr(threading, "_SHUTTING_DOWN", False) or not threading.main_thread().is_alive()


def error_in_hand(thread: int) -> BaseException | None:
    """The error that a thread is handling. Python before 3.12 gives a triple."""
    found: Any = sys._current_exceptions().get(thread)
    return found[1] if isinstance(found, tuple) else found  # type: ignore[no-any-return]


def cut_connections(groups: Sequence[Any]) -> None:
    """Make this rank's collectives on the groups fail, those under way too. Any thread may call it.

    gloo has no abort, but closes all its connections when a receive times out.
    """
    backends = [backend for group in groups for backend in _backends(group)]
    for backend in (each for each in backends if each.name() == "gloo"):
        peer = (backend.rank() + 1) % backend.size()
        with suppress(RuntimeError):
            backend.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(_AT_ONCE)
    others = [backend for backend in backends if backend.name() != "gloo"]
    with suppress(RuntimeError), ExitStack() as stack:
        # NCCL may deadlock if communicators are aborted one at a time.
        for backend in [each for each in others if hasattr(each, "_group_start")][:1]:
            backend._group_start()
            stack.callback(backend._group_end)
        for backend in others:
            backend.abort()


def is_flat_shard(parameter: torch.Tensor) -> bool:
    """Whether this is FSDP1's: it looks like a plain tensor, but is a piece of one or more."""
    return bool(getattr(parameter, "_fsdp_flattened", False))


def fsdp1_groups(module: Any) -> list[Any]:
    """The groups over which an FSDP1 wrapper averages. Under hybrid sharding there are two."""
    TORCH.require(module, "_handle", "_sync_gradients")
    if module._handle is not None:
        TORCH.require(module._handle.flat_param, "_fsdp_flattened")
    if "HYBRID" not in module.sharding_strategy.name:
        return [module.process_group]
    TORCH.require(module, "_inter_node_pg")
    return [module._inter_node_pg, module.process_group]


def fsdp1_defers(module: Any) -> bool:
    """Whether ``no_sync`` is on."""
    return not module._sync_gradients


def fsdp_is_in_pass(part: Any) -> bool:
    """For a wrapper of FSDP1, or a unit of FSDP2."""
    state = getattr(part, "_training_state", None) or getattr(part, "training_state", None)
    return state is not None and state.name != "IDLE"


def surround_gathers(part: Any, block: Callable[[], Any] | None) -> None:
    """Have a wrapper of FSDP1, or a unit of FSDP2, gather its parameters in ``block``, or in none.

    Module hooks cannot replace an error, and would make a compiled model compile again.
    """
    owner = getattr(part, "_handle", part)
    for name in ("unshard", "wait_for_unshard"):
        if method := getattr(type(owner), name, None):
            vars(owner).pop(name, None)
            if block is not None:
                setattr(owner, name, block()(method.__get__(owner)))


def fsdp1_is_in_backward(module: Any) -> bool:
    return bool(getattr(module, "_post_backward_callback_queued", False))


def fsdp2_units(model: torch.nn.Module) -> Iterator[tuple[Any, Any]]:
    """Each module under ``fully_shard``, with each of its groups of parameters."""
    for module in fsdp2_modules(model):
        state = module._get_fsdp_state()
        if not hasattr(state, "_fsdp_param_groups"):  # older releases have one group at most
            TORCH.require(state, "_fsdp_param_group")
        units = getattr(state, "_fsdp_param_groups", None)
        for unit in filter(None, [state._fsdp_param_group] if units is None else units):
            TORCH.require(unit, "fsdp_params", "mesh_info", "reduce_grads", "all_reduce_grads")
            if not hasattr(unit, "reduce_scatter_reduce_op"):  # which held the factor in 2.7
                TORCH.require(unit, "gradient_divide_factor")
            yield module, unit


def fsdp2_modules(model: torch.nn.Module) -> list[Any]:
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    modules = [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]
    for module in modules:
        TORCH.require(module, "_get_fsdp_state")
    return modules


def fsdp2_shards(unit: Any) -> list[torch.Tensor]:
    TORCH.require(unit.fsdp_params[0], "sharded_param")
    return [parameter.sharded_param for parameter in unit.fsdp_params]


def fsdp2_gathered(model: torch.nn.Module) -> dict[torch.Tensor, torch.Tensor]:
    """The whole parameters that FSDP2 puts into a module in forward, each with its shard."""
    gathered = {}
    for _, unit in fsdp2_units(model):
        TORCH.require(type(unit.fsdp_params[0]), "unsharded_param")
        for parameter in unit.fsdp_params:
            if hasattr(parameter, "unsharded_param"):  # not before its first forward pass
                gathered[parameter.unsharded_param] = parameter.sharded_param
    return gathered


def fsdp2_defers(unit: Any) -> bool:
    """Whether the unit keeps its gradients to itself, for a later backward pass to reduce."""
    return not (unit.reduce_grads and unit.all_reduce_grads)


def hsdp_replica_group(unit: Any) -> Any:
    """The group of a unit's replicas, if it has any and the user has left their averaging alone."""
    TORCH.require(unit, "_all_reduce_hook")
    info = unit.mesh_info
    if info.replicate_mesh_dim is None or info.shard_mesh_dim is None:
        return None
    as_made = fsdp2_divisor(unit) is None and unit._all_reduce_hook is None
    return info.replicate_process_group if as_made and not fsdp2_defers(unit) else None


@contextmanager
def without_replicas(units: Sequence[Any]) -> Iterator[None]:
    """Have these units average only over their shards, and add that to ``.grad`` as usual.

    FSDP's own switch keeps the sums in a flat buffer, which cannot be flushed, saved or rescaled,
    and which mixes up parameters that not every micro-batch uses.
    """
    found = [unit.mesh_info for unit in units]
    try:
        for unit, info in zip(units, found, strict=True):
            unit.mesh_info = copy.copy(info)
            unit.mesh_info.__class__ = sharding_only(info)
        yield
    finally:
        for unit, info in zip(units, found, strict=True):
            unit.mesh_info = info


def fsdp2_only_sums(unit: Any) -> bool:
    """PyTorch 2.7 asks gloo's reduce-scatter for a mean, and gets the sum without an error."""
    is_2_7 = not hasattr(unit, "gradient_divide_factor")
    return is_2_7 and unit.device.type == "cpu" and unit.reduce_scatter_reduce_op is None


@contextmanager
def dividing_sums(unit: Any) -> Iterator[None]:
    """Have such a unit ask for the sum, and divide that by the number of its shards."""
    shards, own_hook = unit.mesh_info.shard_mesh_size, unit._all_reduce_hook

    def divide(reduced: torch.Tensor) -> None:
        if reduced.dtype in (torch.float32, torch.bfloat16):  # FSDP divides the others itself
            reduced.div_(shards)
        if own_hook is not None:
            own_hook(reduced)

    unit.reduce_scatter_reduce_op, unit._all_reduce_hook = torch.distributed.ReduceOp.SUM, divide
    try:
        yield
    finally:
        unit.reduce_scatter_reduce_op, unit._all_reduce_hook = None, own_hook


def sharding_only(info: Any) -> type:
    for base in type(info).__mro__:
        if base.__name__ == "FSDPMeshInfo":
            return base
    raise TORCH.lacks("FSDPMeshInfo")


def fsdp2_divisor(unit: Any) -> float | None:
    """What the user has had the ranks' sum divided by, if anything."""
    if hasattr(unit, "gradient_divide_factor"):
        return unit.gradient_divide_factor  # type: ignore[no-any-return]
    if unit.reduce_scatter_reduce_op is None:
        return None
    # PyTorch 2.7 makes a sum with a factor of it, which shows only in the operator's pickle.
    _, factor = unit.reduce_scatter_reduce_op.__getstate__()
    return round(1 / float(factor), 6)


def fsdp2_reset(model: torch.nn.Module) -> None:
    """Forget a backward pass that failed."""
    for module in fsdp2_modules(model):
        state = module._get_fsdp_state()
        TORCH.require(state, "_is_root")
        if state._is_root:
            if not hasattr(module, "reset_iter_state"):
                raise RuntimeError(
                    f"FSDP2 in PyTorch {torch.__version__} cannot recover from a pass that failed. "
                    "Restart from a checkpoint, or use PyTorch 2.13, where it can."
                )
            module.reset_iter_state()
    for whole in fsdp2_gathered(model):
        whole.grad = None
    for _, unit in fsdp2_units(model):
        for parameter in unit.fsdp_params:
            parameter.unsharded_accumulated_grad = None
