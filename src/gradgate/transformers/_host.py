"""All that the callback needs of a ``Trainer`` beyond the events that it is sent."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer

from gradgate.torch._update import accelerate


def calling_trainer() -> Any:
    """The Trainer that is sending the present event, which does not say who sent it."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
        frame = frame.f_back
    raise RuntimeError(
        "GateCallback works only in a Trainer: Trainer(..., callbacks=[GateCallback(...)]). In a "
        "loop of your own, use gradgate.torch.Gate."
    )


def check(trainer: Any) -> None:
    """Refuse a Trainer that changes the gradients, or the weights, before a callback is asked."""
    args = trainer.args
    accelerate.check_engine(trainer.optimizer)
    if (args.max_grad_norm or 0) > 0:
        raise ValueError(
            f"The Trainer has max_grad_norm={args.max_grad_norm} (1.0 is its default), and would "
            "clip before GateCallback sees the gradients. Pass TrainingArguments(max_grad_norm=0), "
            f"and for the same limit GateCallback(clip={args.max_grad_norm})."
        )
    optimizer = accelerate.unwrapped(trainer.optimizer)
    if type(optimizer).__name__ in ("LayerWiseDummyOptimizer", "Lomo", "AdaLomo"):
        raise ValueError(
            f"{type(optimizer).__name__} changes the weights during the backward pass, before "
            "anything can be clipped or skipped. Choose an optim= that is not LOMO or layerwise."
        )


class Host:
    """A Trainer in training, with three of its methods shadowed until ``release``.

    - ``_get_grad_norm`` measures by clipping to inf: a needless pass at best, and where the factor
      is written, one NaN spreads to every gradient. It is left only its other duty, unscaling.
    - ``training_step`` is watched for its losses.
    - ``log`` is added to, since ``on_log`` comes after the history and the trackers have theirs.
    """

    def __init__(
        self, trainer: Any, callback: Any, add_to_logs: Callable[[dict[str, Any]], None]
    ) -> None:
        self._trainer, self._callback, self._add_to_logs = trainer, callback, add_to_logs
        self._optimizer = trainer.optimizer
        self._losses: list[torch.Tensor] = []
        self._found: dict[str, Any] = {}
        self._shadow("_get_grad_norm", lambda *_, **__: self.unscale())
        self._shadow("training_step", self._training_step)
        self._shadow("log", self._log)

    def _shadow(self, name: str, replacement: Callable[..., Any]) -> None:
        if (method := getattr(self._trainer, name, None)) is None:
            return

        def shadow(*arguments: Any, **options: Any) -> Any:
            if self._callback in self._trainer.callback_handler.callbacks:
                return replacement(method, *arguments, **options)
            self.release()  # the callback was removed after a run that ended in an exception
            return method(*arguments, **options)

        self._found[name] = vars(self._trainer).get(name), shadow
        setattr(self._trainer, name, shadow)

    def release(self) -> None:
        if self._found:
            accelerate.mark_skipped(self._optimizer, False)
        while self._found:
            name, (found, shadow) = self._found.popitem()
            if vars(self._trainer).get(name) is shadow:
                delattr(self._trainer, name)
                if found is not None:
                    setattr(self._trainer, name, found)

    def _training_step(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        loss = method(*arguments, **options)
        self._losses.append(loss.detach().float().reshape(()))
        return loss

    def _log(
        self, method: Callable[..., Any], logs: dict[str, Any], *arguments: Any, **options: Any
    ) -> Any:
        if "loss" in logs and "learning_rate" in logs:  # and so not an evaluation's, or the user's
            self._add_to_logs(logs)
        return method(logs, *arguments, **options)

    def take_losses(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each micro-batch's share of the loss on this rank, and the loss over all ranks."""
        losses, self._losses = torch.stack(self._losses), []
        return losses, self._trainer.accelerator.reduce(losses.sum(), "mean")

    def loss_scale(self) -> float | None:
        scaler = self._optimizer.scaler
        return scaler.get_scale() if scaler is not None and scaler.is_enabled() else None

    def unscale(self) -> None:
        if self._optimizer.scaler is not None and not accelerate.is_unscaled(self._optimizer):
            self._optimizer.scaler.unscale_(accelerate.unwrapped(self._optimizer))

    def announce(self, skipped: bool) -> None:
        """Make the Trainer pass over its optimizer and its scheduler, if the update is skipped.

        Clearing the gradients would not do: some optimizers count a step that has none.
        """
        accelerate.mark_skipped(self._optimizer, skipped)
        if skipped:
            self._optimizer.gradient_state.sync_gradients = False
            if self._optimizer.scaler is not None:
                self._optimizer.scaler.update()

    def carry_on(self) -> None:
        self._optimizer.gradient_state.sync_gradients = True
