"""Whether the optimizers hold the model's parameters, and step only when the gate says."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradgate._core.errors import listing, warn
from gradgate.torch import _private
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._gradients.sampling import is_sampled
from gradgate.torch._gradients.wrappers import living

_WINDOWS_TO_REACH = 3

_IN_BACKWARD = (
    "changes the weights during the backward pass, before anything can be accumulated, clipped or "
    "skipped. Remove the hooks that step it, and let the gate step it."
)


class CoverageCheck:
    """Looks at the model in its first windows, and then now and again. It waits for no device."""

    def __init__(self, parameters: ParameterSet) -> None:
        self._parameters = parameters
        self._windows = self._unchanged = 0
        self._warned = False
        self._unreached: list[torch.Tensor] | None = parameters.tensors
        """Those that have had no gradient yet, for as long as they are most."""
        self._is_trained: dict[Any, bool] = {}
        """For each of several losses, whether it has ever had a gradient."""
        self._held_elsewhere: set[int] = set()
        if any(map(_private.has_optimizer_in_backward, parameters.tensors)):
            raise ValueError(f"An optimizer {_IN_BACKWARD}")

    @property
    def samples(self) -> bool:
        return is_sampled(self._windows)

    @contextmanager
    def watching_backward(self, has_weight: bool) -> Iterator[None]:
        """Around a backward pass. A hook that would step an optimizer raises before it does."""
        tensors = self._parameters.tensors

        def refuse(optimizer: Any, *_: Any) -> None:
            if not set(map(id, tensors)).isdisjoint(map(id, parameters_of(optimizer))):
                raise ValueError(f"{type(optimizer).__name__} {_IN_BACKWARD}")

        with register_optimizer_step_pre_hook(refuse):
            yield
        # A hook may also step by hand, and then free the gradient.
        trained = [p for p in tensors if p.requires_grad] if has_weight else []
        if trained and all(p.grad is None and _private.has_accumulation_hook(p) for p in trained):
            raise ValueError(f"A hook takes each gradient away. It seems that it {_IN_BACKWARD}")

    def check(self, grads: Sequence[torch.Tensor | None]) -> None:
        self._check_reach(grads)
        if self._is_trained:
            self._check_losses()
        if not self.samples or self._warned:
            return
        in_model, tensors = self._parameters.in_model(), self._parameters.tensors
        held = self._held_elsewhere.union(map(id, tensors))
        unheld = {
            name: p
            for name, p in in_model.items()
            if id(p) not in held and p.requires_grad and p.grad is not None
        }
        if not unheld:
            return
        model_ids, rows = set(map(id, in_model.values())), zip(tensors, grads, strict=True)
        strays = [p for p, grad in rows if grad is None and id(p) not in model_ids]
        if copied := _copied(unheld, strays, len(strays) == len(tensors)):
            raise ValueError(
                f"The optimizer holds copies of {listing(copied)}, and the gradients are on the "
                "originals, where they would be neither clipped nor checked. Give it the model's "
                "own parameters. For 16-bit training, keep the weights in float32 under "
                "torch.autocast, or use gradgate.torch.optim with kahan=True."
            )
        self._held_elsewhere |= held_by_any_optimizer() & set(map(id, unheld.values()))
        if names := [name for name, p in unheld.items() if id(p) not in self._held_elsewhere]:
            self._warned = True
            lost = f" The optimizer holds {len(strays)} that the model does not." * bool(strays)
            warn(
                f"No optimizer holds {listing(names)}, so these parameters get gradients but never "
                f"train.{lost} Make the optimizer after the model is complete, or freeze them with "
                "requires_grad_(False)."
            )

    def note_losses(self, losses: Mapping[Any, torch.Tensor], weights: Mapping[Any, float]) -> None:
        """A loss may be a constant 0 for some batches, as a router's is where nothing is routed."""
        for key, loss in losses.items():
            if loss.requires_grad:
                self._is_trained[key] = True
            elif weights[key] and key not in self._is_trained and not (loss.is_cpu and loss == 0):
                self._is_trained[key] = False

    def _check_losses(self) -> None:
        if constant := [key for key, is_trained in self._is_trained.items() if not is_trained]:
            self._is_trained |= dict.fromkeys(constant, True)
            warn(
                f"loss_of returned {listing(constant)} with no gradient, yet it counts in "
                "report.loss. If it is a metric, return (loss, metrics), with a dict of those."
            )

    def _check_reach(self, grads: Sequence[torch.Tensor | None]) -> None:
        """Heads and experts take turns, so this waits until the same tensors are left each time."""
        if self._unreached is None or all(grad is None for grad in grads):
            return
        tensors, before = self._parameters.tensors, len(self._unreached)
        absent = {id(p) for p, grad in zip(tensors, grads, strict=True) if grad is None}
        self._unreached = [p for p in self._unreached if id(p) in absent and p.requires_grad]
        self._unchanged = self._unchanged + 1 if len(self._unreached) == before else 1
        trained = sum(p.requires_grad for p in tensors)
        if 2 * len(self._unreached) <= trained:
            self._unreached = None
        elif self._unchanged >= _WINDOWS_TO_REACH:
            names, self._unreached = self._parameters.names_of(self._unreached), None
            warn(
                f"{len(names)} of the {trained} trained tensors have had no gradient in "
                f"{self._windows + 1} updates: {listing(names)}. Under gradient checkpointing, "
                "pass use_reentrant=False, or call enable_input_require_grads(). Otherwise look "
                "for detach() or no_grad(), or freeze them with requires_grad_(False)."
            )

    def end_window(self) -> None:
        self._windows += 1


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def held_by_any_optimizer() -> set[int]:
    return {id(p) for optimizer in living(torch.optim.Optimizer) for p in parameters_of(optimizer)}


def _copied(
    unheld: dict[str, torch.Tensor], strays: Sequence[torch.Tensor], nothing_else: bool
) -> list[str]:
    """Those of ``unheld`` for which the optimizer has a master copy among ``strays``."""

    def is_copy(stray: torch.Tensor, original: torch.Tensor) -> bool:
        if stray.shape != original.shape or not (nothing_else or stray.dtype != original.dtype):
            return False
        rounding = torch.finfo(original.dtype)
        return torch.allclose(stray.to(original), original, rounding.eps, rounding.tiny)

    names = [name for name, p in unheld.items() if any(is_copy(stray, p) for stray in strays)]
    flattened = strays and all(stray.ndim == 1 for stray in strays) and len(strays) < len(unheld)
    if flattened and sum(s.numel() for s in strays) == sum(p.numel() for p in unheld.values()):
        return list(unheld)
    return names
