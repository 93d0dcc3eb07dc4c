"""Checking that FSDP has averaged the gradients, and recovering when its backward pass fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from gradgate.torch import _private_ranks
from gradgate.torch._gradients.collectives import all_reduce_sum
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._gradients.wrappers import Wrapper


class FSDPControl:
    """The FSDP wrappers of a gate's model, of either version: often none."""

    def __init__(self, model: torch.nn.Module, wrappers: Sequence[Wrapper]) -> None:
        self._model = model
        modules = {wrapper.module for wrapper in wrappers}
        units = (
            [pair for pair in _private_ranks.fsdp2_units(model) if pair[0] in modules]
            if modules
            else []
        )
        self._units = [unit for _, unit in units]
        self._version1 = list(modules.difference(module for module, _ in units))
        self.reduced_ids = {id(p) for wrapper in wrappers for p in wrapper.parameters}
        self._replicas_reduced = False
        self.holds_gradients = False
        """Whether FSDP has sums of this window that it has not yet reduced into ``.grad``."""

    def __bool__(self) -> bool:
        return bool(self._units or self._version1)

    @property
    def moves_gradients(self) -> bool:
        """FSDP1 takes the sums out of ``.grad`` in each forward pass."""
        return bool(self._version1)

    @contextmanager
    def in_backward(self, whole_window: bool) -> Iterator[None]:
        """Under HSDP the replicas are left out, unless this micro-batch is the whole window."""
        self._replicas_reduced = whole_window
        units = (
            [] if whole_window else [u for u in self._units if _private_ranks.hsdp_replica_group(u)]
        )
        with _private_ranks.without_replicas(units), ExitStack() as stack:
            for unit in filter(_private_ranks.fsdp2_only_sums, self._units):
                stack.enter_context(_private_ranks.dividing_sums(unit))
            yield

    def forget_reduction(self) -> None:
        self._replicas_reduced = False

    def average_replicas(self, sums: Mapping[int, torch.Tensor | None]) -> None:
        """``sums`` are by the id of their parameters. Averaging twice would do no harm."""
        by_group: dict[Any, list[torch.Tensor]] = {}
        for unit in () if self._replicas_reduced else self._units:
            if (group := _private_ranks.hsdp_replica_group(unit)) is not None:
                totals = (sums.get(id(p), p.grad) for p in _private_ranks.fsdp2_shards(unit))
                by_group.setdefault(group, []).extend(local(t) for t in totals if t is not None)
        for group, tensors in by_group.items():
            all_reduce_sum(tensors, group, divisor=dist.get_world_size(group))

    def after_backward(self) -> None:
        self.holds_gradients = any(map(_private_ranks.fsdp2_defers, self._units)) or any(
            map(_private_ranks.fsdp1_defers, self._version1)
        )

    def check(self, ranks: int) -> None:
        if self.holds_gradients:
            raise RuntimeError(
                "FSDP has not reduced this window's gradients, as its gradient synchronisation was "
                "off for the last micro-batch. Remove no_sync(), set_requires_gradient_sync(False) "
                "and set_requires_all_reduce(False) from the loop."
            )
        for divisor in map(_private_ranks.fsdp2_divisor, self._units):
            if divisor not in (None, ranks):
                raise ValueError(
                    f"FSDP divides the sum of the ranks' gradients by {divisor}, and a gate needs "
                    f"their mean over {ranks} ranks. Remove set_gradient_divide_factor (or "
                    "set_reduce_scatter_divide_factor), and give backward() a mean loss with its "
                    "weight=."
                )

    def is_in_pass(self) -> bool:
        return any(map(_private_ranks.fsdp_is_in_pass, [*self._units, *self._version1]))

    def surround_gathers(self, block: Callable[[], Any] | None) -> None:
        """FSDP's collectives in the user's own forward pass then run in ``block``."""
        for part in [*self._units, *self._version1]:
            _private_ranks.surround_gathers(part, block)

    def recover(self) -> None:
        """After a pass that has failed on all ranks. Raises unless they can start a new window."""
        self.holds_gradients = False
        if any(map(_private_ranks.fsdp1_is_in_backward, self._version1)):
            raise RuntimeError(
                "FullyShardedDataParallel cannot recover from a backward pass that failed. Restart "
                "from a checkpoint, or use fully_shard, which can."
            )
        if self._units:
            _private_ranks.fsdp2_reset(self._model)
