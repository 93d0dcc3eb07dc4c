"""Telling DDP when to reduce, and finding out whether it has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradgate.torch._private import without_hooks
from gradgate.torch._private_ranks import DDPInternals


class DDPControl:
    """The DDP wrappers of a gate's model: often none, and mostly one."""

    def __init__(self, modules: Sequence[Any], averages_itself: bool) -> None:
        """With ``averages_itself``, the gate never leaves the averaging to DDP."""
        self._wrappers = [DDPInternals(module) for module in modules]
        self._sync_as_found = [module.require_backward_grad_sync for module in modules]
        self._reduced = [p for wrapper in self._wrappers for p in wrapper.reduced_parameters()]
        self.reduced_ids = set(map(id, self._reduced))
        # With find_unused_parameters, DDP's record of the used parameters is wrong after a flush or
        # a load. It would then fail or leave some out, so the gate does the averaging.
        self._trusted = bool(self._reduced) and not averages_itself
        self._trusted &= not any(module.find_unused_parameters for module in modules)
        # It divides sparse gradients in place, and autograd may have given two the same values.
        self._trusted &= not any(wrapper.sparse_parameters() for wrapper in self._wrappers)
        self._forgone: list[DDPInternals] = []
        self._is_static = any(module.static_graph for module in modules)
        self._started = self._has_reduced = False
        self.synced = False
        """Whether DDP averaged the sums in the last backward pass, on all ranks."""
        for wrapper in self._wrappers:
            wrapper.disarm()
            wrapper.take_over_broadcasts(True)

    def __bool__(self) -> bool:
        return bool(self._wrappers)

    @property
    def records_static_graph(self) -> bool:
        """Whether the next backward pass is a static graph's first, which always communicates."""
        return self._is_static and not self._started

    @property
    def moves_gradients(self) -> bool:
        """Whether a forward pass may put other tensors into ``.grad``, by rebuilding buckets."""
        return any(wrapper.module.gradient_as_bucket_view for wrapper in self._wrappers)

    def set_sync(self, closing: bool) -> None:
        """Before a forward pass."""
        self.refuse_join()
        sync = closing and self._trusted and self._none_is_frozen()
        for wrapper in self._wrappers:
            # A static graph is recorded in the first backward pass, which must be a synced one.
            recording = wrapper.module.static_graph and self.records_static_graph
            wrapper.module.require_backward_grad_sync = sync or recording

    def refuse_join(self) -> None:
        if any(wrapper.is_joined for wrapper in self._wrappers):
            raise RuntimeError(
                "The model is under DDP's join(), whose collectives would collide with the gate's. "
                "Remove it: train() and epoch() take loaders of different lengths by themselves."
            )

    def forgo_static_graph(self) -> None:
        """Where the ranks' first passes may differ in number. The gate then averages for good."""
        if self.records_static_graph:
            self._forgone = [each for each in self._wrappers if each.module.static_graph]
            self._is_static = self._trusted = False
            for wrapper in self._forgone:
                wrapper.set_static_graph_reduced(True)
            self.set_sync(False)

    @property
    def may_reduce(self) -> bool:
        """Whether the next backward pass might communicate, so that the ranks must agree first.

        That includes a gate's first, whose forward pass may have run before the gate was made.
        """
        return any(
            wrapper.armed or wrapper.module.require_backward_grad_sync or not self._started
            for wrapper in self._wrappers
        )

    @property
    def armed(self) -> bool:
        """Whether the last forward pass went through every wrapper, and asked it to reduce."""
        armed = bool(self._wrappers) and all(wrapper.armed for wrapper in self._wrappers)
        return armed and self._none_is_frozen()

    def _none_is_frozen(self) -> bool:
        """DDP would wait for ever for the gradient of a parameter frozen since it wrapped it."""
        return all(parameter.requires_grad for parameter in self._reduced)

    def cancel(self) -> None:
        for wrapper in self._wrappers:
            wrapper.cancel_reduction()
            wrapper.disarm()
        self.synced = False

    def check_finished(self) -> None:
        """Raise DDP's own error for unused parameters now, and not after a wrong update."""
        for wrapper in self._wrappers:
            wrapper.check_finished()

    def after_backward(self, reduced: bool) -> None:
        self._started, self.synced = True, reduced and self._trusted
        for wrapper in self._wrappers:
            wrapper.disarm()

    def finish_failed_backward(self) -> None:
        """Give each parameter zeros, so that the all-reduces that other ranks wait for are run."""
        if self.records_static_graph:
            for wrapper in self._wrappers:
                wrapper.reduce_static_graph()
            self._trusted = False  # DDP has recorded half a graph, and would refuse a whole one
            return
        sparse = {id(p) for wrapper in self._wrappers for p in wrapper.sparse_parameters()}
        for parameter in self._reduced:
            zeros = parameter.new_zeros(()).expand_as(parameter)
            try:
                with without_hooks(parameter):
                    parameter.backward(zeros.to_sparse(1) if id(parameter) in sparse else zeros)
            except RuntimeError as error:
                # DDP refuses, and is none the worse for, a parameter that the pass had reached.
                if "ready only once" not in str(error):
                    raise
        self.check_finished()

    def after_reducing(self, failed: bool) -> None:
        if failed:
            self.cancel()
            # Another rank may have recorded half a static graph.
            self._trusted &= self._has_reduced or not self._is_static
        self.synced, self._has_reduced = False, True

    def rebuild_buckets(self) -> None:
        """All ranks are here, while at the next forward pass some may have run out of batches.

        It may put other tensors into ``.grad``, so it must not come between measuring and writing.
        """
        for wrapper in self._wrappers:
            wrapper.rebuild_buckets()

    def broadcast_buffers(self, source: int) -> None:
        for wrapper in self._wrappers:
            wrapper.broadcast_buffers(source)

    def restore(self) -> None:
        for wrapper in self._forgone:
            wrapper.cancel_reduction()
            wrapper.set_static_graph_reduced(False)
        for wrapper, found in zip(self._wrappers, self._sync_as_found, strict=True):
            wrapper.module.require_backward_grad_sync = found
            wrapper.module.require_forward_param_sync = True
            wrapper.take_over_broadcasts(False)
