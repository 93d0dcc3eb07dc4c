"""All that the callback needs of a ``Trainer`` beyond its events, private names included."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from types import MethodType
from typing import Any, NamedTuple

import torch
from transformers import Trainer

from gradgate._core.support import TRANSFORMERS
from gradgate.torch._hosts import accelerate
from gradgate.torch._hosts.base import replaced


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


def check(trainer: Any, has_rules: bool) -> None:
    """Refuse a Trainer that changes the gradients, or the weights, before a callback is asked."""
    TRANSFORMERS.require(trainer, "training_step", "compute_loss", "log", "callback_handler")
    if hasattr(trainer, "_clip_grad_norm"):  # Transformers 4 clips and measures in its loop
        TRANSFORMERS.require(trainer, "_get_grad_norm")
    TRANSFORMERS.require(trainer, "_get_num_items_in_batch")
    TRANSFORMERS.require(trainer.state, "stateful_callbacks")
    if has_rules and (limit := own_limit(trainer)):
        raise ValueError(
            f"The Trainer has max_grad_norm={limit} (1.0 is its default), and would clip a second "
            "time. Pass TrainingArguments(max_grad_norm=0), and for the same limit "
            f"GateCallback(clip={limit}). To watch the Trainer's own clip, leave clip= out."
        )
    optimizer = accelerate.AccelerateHost([]).unwrap(trainer.optimizer)
    if type(optimizer).__name__ in ("LayerWiseDummyOptimizer", "Lomo", "AdaLomo"):
        raise ValueError(
            f"{type(optimizer).__name__} changes the weights during the backward pass, before "
            "anything can be clipped or skipped. Choose an optim= that is not LOMO or layerwise."
        )


def own_limit(trainer: Any) -> float:
    """The norm that the Trainer clips to, or 0."""
    return max(trainer.args.max_grad_norm or 0.0, 0.0)


def divides_by_window(trainer: Any, total: Any) -> bool:
    """Whether ``training_step`` divides the loss by the number of micro-batches."""
    if hasattr(Trainer, "loss_is_scaled_for_ga") and trainer.loss_is_scaled_for_ga is not None:
        return not trainer.loss_is_scaled_for_ga
    counts_labels = trainer.model_accepts_loss_kwargs and total is not None
    return not counts_labels and trainer.compute_loss_func is None


def vouches_for_scaling(trainer: Any) -> bool:
    """Whether the Trainer says that it scales its own loss. TRL says it with a text."""
    function = trainer.compute_loss_func
    is_placeholder = function is not None and not callable(function)
    return is_placeholder or getattr(trainer, "loss_is_scaled_for_ga", None) is True


def is_in_trainers_step() -> bool:
    """Whether the Trainer's own ``training_step`` is running, and so will scale the loss."""
    code, frame = inspect.unwrap(Trainer.training_step).__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


def averaging_tokens(trainer: Any, averages: bool) -> AbstractContextManager[None]:
    return replaced(trainer.args, "average_tokens_across_devices", averages)


@contextmanager
def window_of(trainer: Any, batches: int) -> Iterator[None]:
    """For a ``compute_loss`` that divides by the length of the window itself."""
    with (
        replaced(trainer, "current_gradient_accumulation_steps", batches),
        replaced(trainer.args, "gradient_accumulation_steps", batches),
    ):
        yield


def count_own_labels(trainer: Any, batch: Any, total: Any) -> torch.Tensor:
    """As the Trainer counts them, for one batch of this rank."""
    with averaging_tokens(trainer, False), replaced(trainer.args, "_n_gpu", 1):
        count = trainer._get_num_items_in_batch([batch], trainer.args.device)
    if count is None:  # a subclass has made the total in its own way
        return labels_per_batch(trainer, total)
    return torch.as_tensor(count).sum() * _ranks_per_replica(trainer)


def total_of_one_batch(trainer: Any, count: torch.Tensor) -> torch.Tensor:
    """The ``num_items_in_batch`` with which a loss is the mean over ``count`` labels."""
    count, gpus = count.clamp(min=1), trainer.args.n_gpu
    return (count / gpus).expand(gpus, 1) if gpus > 1 else count


def labels_per_batch(trainer: Any, total: Any) -> torch.Tensor:
    """The mean count of a window's batches. ``nn.DataParallel`` has a total for each GPU."""
    totals, batches = torch.as_tensor(total).float(), trainer.current_gradient_accumulation_steps
    if trainer.args.average_tokens_across_devices:
        return totals.mean() / (batches * replicas_of(trainer))  # type: ignore[no-any-return]
    return totals.sum() / batches  # type: ignore[no-any-return]


def flat_parameters(trainer: Any) -> list[torch.Tensor]:
    """Those in which FSDP1 adds up a window's whole gradients, until it reduces them."""
    wrappers = trainer.model_wrapped.modules() if trainer.is_fsdp_enabled else ()
    handles = (vars(wrapper).get("_handle") for wrapper in wrappers)
    return [handle.flat_param for handle in handles if hasattr(handle, "flat_param")]


def replicas_of(trainer: Any) -> int:
    """How many ranks get different batches."""
    return max(int(trainer.accelerator.num_processes) // _ranks_per_replica(trainer), 1)


def _ranks_per_replica(trainer: Any) -> int:
    """The Trainer divides its count by this, as so many ranks get the same batch."""
    if hasattr(trainer, "get_cp_size"):
        return int(trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size())
    config = getattr(trainer.accelerator, "parallelism_config", None)
    return config.non_data_parallel_size if config else 1


class LossCall(NamedTuple):
    """A call of ``compute_loss``, which can be made again with another batch or total."""

    function: Callable[..., Any]
    """It takes the batch, and ``num_items_in_batch`` if the Trainer has passed that."""
    inputs: Any
    total: Any
    passes_total: bool

    @classmethod
    def of(cls, call: partial[Any]) -> LossCall:
        options = dict(zip(("model", "inputs"), call.args, strict=False), **call.keywords)
        model, inputs = options.pop("model"), options.pop("inputs")
        passes_total, rest = "num_items_in_batch" in options, call.args[2:]
        total = options.pop("num_items_in_batch", None)

        def function(batch: Any, **count: Any) -> Any:
            return call.func(model, batch, *rest, **options, **count)

        return cls(function, inputs, total, passes_total)

    def run(self) -> Any:
        count = {"num_items_in_batch": self.total} if self.passes_total else {}
        return self.function(self.inputs, **count)

    def mean_loss(self, batch: Any) -> torch.Tensor:
        return mean_of(self._replace(inputs=batch).run())


def mean_of(result: Any) -> torch.Tensor:
    """``compute_loss`` may return the outputs too, and a loss for each GPU."""
    return (result[0] if isinstance(result, tuple) else result).mean()  # type: ignore[no-any-return]


class TrainerPatches:
    """Shadows a few methods of a Trainer and its optimizer's ``step``, until ``release``."""

    def __init__(self, trainer: Any, callback: Any, on_release: Callable[[], None]) -> None:
        self._trainer, self._callback, self._on_release = trainer, callback, on_release
        self._shadows: list[tuple[Any, str, Any, Any]] = []
        self._is_before_clip = False
        """True from the end of a window's last ``training_step`` until the Trainer's own clip."""

    def apply(
        self,
        training_step: Callable[[partial[Any]], Any],
        unscale: Callable[[], None],
        optimizer_step: Callable[[Callable[[], Any]], None],
        add_to_logs: Callable[[dict[str, Any]], None],
    ) -> None:
        def log(call: partial[Any]) -> Any:
            logs = call.args[0] if call.args else call.keywords["logs"]
            if "loss" in logs and "learning_rate" in logs:  # so not an evaluation's, or the user's
                add_to_logs(logs)
            return call()

        def noting_the_end(call: partial[Any]) -> Any:
            self._is_before_clip = False
            loss = training_step(call)
            self._is_before_clip = self._trainer.accelerator.sync_gradients
            return loss

        self._shadow(self._trainer, "training_step", noting_the_end)
        # It measures by clipping to inf: a needless pass at best, and where the factor is written,
        # one NaN spreads to every gradient. It is left only its other duty, unscaling.
        if hasattr(self._trainer, "_get_grad_norm"):
            self._shadow(self._trainer, "_get_grad_norm", lambda _: unscale())
        # The event on_log would be too late: the history and the trackers have their logs by then.
        self._shadow(self._trainer, "log", log)
        self._shadow(self._trainer.optimizer, "step", optimizer_step)

    def intercept_backward(self, backward: Callable[[partial[Any]], None]) -> None:
        self._shadow(self._trainer.accelerator, "backward", backward)

    def intercept_clip(self, clip: Callable[[partial[Any]], Any]) -> None:
        """``clip`` gets the Trainer's own, which expects gradients that are already unscaled."""
        trainer, accelerator = self._trainer, self._trainer.accelerator

        def unscaled(call: partial[Any]) -> Any:
            with replaced(accelerator, "unscale_gradients", lambda *_: None):
                return call()

        def intercept(call: partial[Any]) -> Any:
            return clip(partial(unscaled, call))

        def intercept_in_loop(call: partial[Any]) -> Any:
            """A subclass or a callback may call the accelerator too, in mid-window."""
            is_the_trainers, self._is_before_clip = self._is_before_clip, False
            return intercept(call) if is_the_trainers else call()

        if hasattr(trainer, "_clip_grad_norm"):
            self._shadow(trainer, "_clip_grad_norm", intercept)
        else:
            self._shadow(accelerator, "clip_grad_norm_", intercept_in_loop)

    def intercept_loss(self, compute_loss: Callable[[partial[Any]], Any]) -> None:
        self._shadow(self._trainer, "compute_loss", compute_loss)

    def release(self) -> bool:
        """Says whether there was anything to release."""
        shadows, self._shadows = self._shadows, []
        for owner, name, found, shadow in shadows:
            if vars(owner).get(name) is shadow:
                delattr(owner, name)
                if found is not None:
                    setattr(owner, name, found)
        return bool(shadows)

    def _shadow(self, owner: Any, name: str, replacement: Callable[[partial[Any]], Any]) -> None:
        method = getattr(owner, name)

        @wraps(getattr(method, "__func__", method))
        def function(_: Any, /, *arguments: Any, **options: Any) -> Any:
            call = partial(method, *arguments, **options)
            if self._shadows and self._callback in self._trainer.callback_handler.callbacks:
                return replacement(call)
            self._on_release()  # the callback was removed after a run that ended in an exception
            return call()

        shadow = MethodType(function, owner)  # a scheduler expects that of its optimizer's step
        self._shadows.append((owner, name, vars(owner).get(name), shadow))
        setattr(owner, name, shadow)
