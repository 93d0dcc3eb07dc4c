"""Running ``compute_loss`` again for ``explain=True``, out of sight of the Trainer's logs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gradgate.torch._gate.explainer import Explainer
from gradgate.torch._hosts.base import replaced


class LossKeeper:
    """Gives the explainer each call of ``compute_loss`` in training.

    That is later than ``training_step``, in which a trainer may generate text or draw samples.
    """

    def __init__(self, trainer: Any, explainer: Explainer) -> None:
        self._trainer, self._explainer = trainer, explainer
        explainer.owners = [trainer]  # where trainers of TRL's kind collect their metrics
        explainer.silenced = partial(replaced, trainer, "log", lambda *_, **__: None)
        self.position: int | None = None
        """Of the micro-batch whose ``training_step`` is running."""

    def compute_loss(self, call: partial[Any]) -> Any:
        if (position := self.position) is not None:
            self.position = None
            given = dict(zip(("model", "inputs"), call.args, strict=False), **call.keywords)
            inputs = given.pop("inputs")
            compute = partial(call.func, given.pop("model"))
            loss_of = partial(self._loss_of, compute, call.args[2:], given)
            one = self._explainer.about_to_run(position, inputs, loss_of)
            self._explainer.keep(one._replace(shares={None: 1.0}))
        return call()

    def _loss_of(self, compute: Callable[..., Any], rest: Any, options: Any, inputs: Any) -> Any:
        with self._trainer.compute_loss_context_manager():
            loss = compute(inputs, *rest, **options)
        return (loss[0] if isinstance(loss, tuple) else loss).mean()
