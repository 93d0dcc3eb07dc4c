"""PyTorch's private names that gradgate would otherwise lose in silence, and their checks.

Private operators, such as ``_foreach_norm``, are called where they are needed: a missing one fails
at the call.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _python_dispatch

from gradgate._core.support import TORCH

BatchNorm = _BatchNorm
without_dispatch_modes: Any = torch._C._DisableTorchDispatch
"""It also stops a wrapper subclass's own dispatch, so it is for plain tensors only."""
with_only_subclass_dispatch: Any = _python_dispatch._disable_current_modes

declared_grad_dtype: Callable[[torch.Tensor], torch.dtype | None] = attrgetter(
    "grad_dtype" if hasattr(torch.Tensor, "grad_dtype") else "dtype"
)
"""Before PyTorch 2.10 a gradient always has its parameter's dtype."""


def without_hooks(parameter: torch.Tensor) -> AbstractContextManager[None]:
    """Set aside the user's hooks on a parameter. Those of DDP are elsewhere, and stay."""
    return _emptied(parameter._backward_hooks, parameter._post_accumulate_grad_hooks)


def without_accumulation_hooks(parameter: torch.Tensor) -> AbstractContextManager[None]:
    """Set aside those that act on ``.grad``, and keep those that help to compute it."""
    return _emptied(parameter._post_accumulate_grad_hooks)


@contextmanager
def _emptied(*hook_tables: Any) -> Iterator[None]:
    tables = [table for table in hook_tables if table]
    saved = [table.copy() for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)


def has_accumulation_hook(parameter: torch.Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def has_optimizer_in_backward(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    """A mode that is also given higher-order operators, such as FlexAttention, each as a whole."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        if not hasattr(_python_dispatch.TorchDispatchMode, "supports_higher_order_operators"):
            for operator in torch._ops._higher_order_ops.values():  # PyTorch 2.7 has only a table
                operator.python_key_table.setdefault(type(self), partial(_dispatch, operator))


def _dispatch(operator: Any, mode: Any, /, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(operator, (), args, kwargs)


def schema_arguments(operator: Any) -> Sequence[Any]:
    """A higher-order operator declares none."""
    return operator._schema.arguments if isinstance(operator, torch._ops.OpOverload) else ()


def arguments_by_name(operator: Any, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """Those of one call of a dispatched operator."""
    names = (argument.name for argument in operator._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def has_step_hooks(optimizer: Any) -> bool:
    """A wrapper may never have run the constructor of ``Optimizer``."""
    is_hooked = getattr(type(optimizer).step, "hooked", False)
    return is_hooked and "_optimizer_step_post_hooks" in vars(optimizer)


def steps_as_shipped(optimizer: Any) -> bool:
    """Whether its step is PyTorch's or gradgate's own, with nothing around it but a scheduler."""
    own = vars(optimizer).get("step")
    is_wrapped = own is not None and not hasattr(own, "_wrapped_by_lr_sched")
    module = str(getattr(getattr(type(optimizer), "step", None), "__module__", ""))
    hooks = vars(optimizer).get("_optimizer_step_post_hooks", {}).values()
    has_hooks = any(not str(getattr(h, "__module__", "")).startswith("gradgate.") for h in hooks)
    return module.startswith(("torch.optim.", "gradgate.")) and not (is_wrapped or has_hooks)


def is_compiled(module: torch.nn.Module) -> bool:
    return (
        type(module).__name__ == "OptimizedModule"
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


def call_first_after_step(optimizer: Any, hook: Callable[..., None]) -> Any:
    """As ``register_step_post_hook``, ahead of the hooks that are there."""
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
    return handle


def step_without_hooks(optimizer: Any) -> None:
    step = type(optimizer).step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    step(optimizer)


def check_scaler(scaler: Any) -> None:
    TORCH.require(scaler, "_per_optimizer_states")


def has_unscaled(scaler: Any, optimizer: Any) -> bool:
    """Whether ``scaler.unscale_(optimizer)`` has been called since the scaler's last update."""
    return id(optimizer) in scaler._per_optimizer_states


def holders_of(storage: Any) -> int:
    """The tensors that view a storage. PyTorch 2.7 counts them only in its builds for GPUs."""
    if not hasattr(torch._C, "_storage_Use_Count"):
        return 1
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def has_cuda_graph_trees() -> bool:
    """Whether ``torch.compile`` has made CUDA graphs, whose next replay reuses their memory."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    containers = getattr(getattr(trees, "local", None), "tree_manager_containers", {})
    return any(container.tree_manager is not None for container in containers.values())


def keeps_workers(loader: Any) -> bool:
    """Whether a DataLoader's next epoch will reuse its workers, and so draw no seed for them."""
    if not (isinstance(loader, torch.utils.data.DataLoader) and loader.persistent_workers):
        return False
    TORCH.require(loader, "_iterator")
    return loader._iterator is not None


def start_workers(loader: Any) -> None:
    """Persistent ones, with no pass over the sampler, which may count its passes."""
    TORCH.require(loader, "_index_sampler", "_auto_collation")
    name, sampler = "batch_sampler" if loader._auto_collation else "sampler", loader._index_sampler
    vars(loader)[name] = ()
    try:
        iter(loader)
    finally:
        vars(loader)[name] = sampler
    if loader._iterator is not None:
        loader._iterator._index_sampler = sampler


def drop_workers(loader: Any) -> None:
    loader._iterator = None


def buffers_of(module: torch.nn.Module) -> Any:
    """The table of a module's own buffers. ``named_buffers`` is slow, and leaves out None."""
    return module._buffers


def parameters_of(module: torch.nn.Module) -> Any:
    return module._parameters


def forget_loaded_state(loader: Any) -> None:
    """Later epochs would start from it too.

    A stream of Hugging Face's ``datasets`` keeps it for good, and litdata's loader until a pass is
    read beyond its length, which Lightning never does.
    """
    if getattr(loader, "restore", None) is True and hasattr(loader, "_latest_worker_idx"):
        loader.restore = False
    for part in (loader, getattr(loader, "dataset", None)):
        if getattr(part, "_starting_state_dict", None) is not None:
            part._starting_state_dict = None  # type: ignore[union-attr]


def as_unfinished(state: Any) -> Any:
    """Told that its pass has ended, torchdata throws away what persistent workers read next."""
    key = "_iterator_finished"
    return {**state, key: False} if isinstance(state, dict) and key in state else state


def children_of(module: torch.nn.Module) -> Any:
    return module._modules.values()
