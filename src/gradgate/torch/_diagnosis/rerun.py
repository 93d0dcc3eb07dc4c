"""One more forward and backward pass of a batch, which leaves no trace."""

from __future__ import annotations

import math
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from gradgate.torch._diagnosis import _private, raising
from gradgate.torch._diagnosis.origins import Origin, OriginTracker, worst_value
from gradgate.torch._diagnosis.undo import UndoLog
from gradgate.torch._gradients.dtensors import local, whole
from gradgate.torch._gradients.parameters import devices_with_generators
from gradgate.torch._passes import graphs
from gradgate.torch._passes.counts import reduction_of
from gradgate.torch._passes.fabric_guard import as_fabrics_own
from gradgate.torch._passes.gradient_norms import GradientNorms
from gradgate.torch._passes.losses import without_metrics
from gradgate.torch._passes.one_thread import on_one_thread
from gradgate.torch._passes.random_state import RandomState
from gradgate.torch._passes.snapshot import Snapshot
from gradgate.torch._private import without_accumulation_hooks
from gradgate.torch._private_ranks import fsdp2_gathered


class Pass(NamedTuple):
    """All that it takes to run a micro-batch, or a piece of one, as it was run."""

    position: int | None
    batch: Any
    loss_of: Callable[[Any], Any]
    random_state: RandomState
    shares: Mapping[Any, float] | None = None
    """What each loss that counts is multiplied by. By default all count, with 1."""
    losses: Sequence[Any] = ()
    """The values that those losses had, in the sorted order of their names, if they are known."""
    first_row: int | None = 0
    """Of a piece in its micro-batch, or None if that is not known."""


class PassResult(NamedTuple):
    """What a pass has shown."""

    is_bad: bool
    loss_is_finite: bool
    norms: list[tuple[torch.Tensor, float]]
    """Of each parameter's gradient, from the loss downwards."""
    origins: frozenset[Origin]
    """If the pass was tracked: of what is not finite in the loss, or else in the first gradient."""
    losses: Sequence[float]
    is_empty: bool = False
    """Whether the loss is NaN because it is a mean of nothing."""
    error: Exception | None = None
    """What ``loss_of`` has raised, if a NaN may have set that off."""

    @property
    def norm(self) -> float:
        return math.hypot(*(norm for _, norm in self.norms))


class Rerunner:
    """Inside ``with``, it runs passes of a model. Afterwards all is as it was."""

    def __init__(
        self,
        model: torch.nn.Module,
        trained: Sequence[torch.Tensor] | None,
        passes: Sequence[Pass],
        hosts: Sequence[object] = (),
        communicates: bool = False,
        judges_loss: bool = True,
        runs_backward: bool = True,
    ) -> None:
        """The gradients of ``trained`` are judged, or by default those of all parameters.

        ``hosts`` are objects besides the modules in which a pass may collect metrics. Without
        ``judges_loss`` only the gradients decide, as they do for a skip: a mean over no labels is
        NaN, and does no harm.
        """
        self._judges_loss, self._runs_backward = judges_loss, runs_backward
        self.model, self._trained, self._communicates = model, trained, communicates
        self._parameters = list(dict.fromkeys([*model.parameters(), *(trained or ())]))
        gathered = fsdp2_gathered(model)
        self._parameters += gathered.values()
        self._is_sharded = bool(gathered) or any(
            hasattr(p, "device_mesh") for p in self._parameters
        )
        self.undo = UndoLog(model, hosts, left_alone=gathered, under_fsdp=bool(gathered))
        self._passes = passes
        self._exits = ExitStack()

    def __enter__(self) -> Rerunner:
        with ExitStack() as stack:
            stack.callback(RandomState(devices_with_generators(self._parameters)).restore)
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(as_fabrics_own())
            stack.enter_context(on_one_thread())
            stack.enter_context(_private.differentiating_score_mods())
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
            functions = [one.loss_of for one in self._passes]
            batches = [one.batch for one in self._passes]
            stack.callback(self.undo.rewind, self.undo.mark(functions, batches, records=True))
            stack.enter_context(register_module_forward_pre_hook(self.undo.before_forward))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings(
                "ignore", r"Using `torch.compile\(module\)` when there are global"
            )
            for module in self.model.modules():
                if isinstance(module, DistributedDataParallel):
                    own = vars(module).get("forward")
                    vars(module)["forward"] = _past(module)
                    stack.callback(_set_forward, module, own)
            self._exits = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def go_back_to(self, snapshot: Snapshot, records: bool) -> None:
        self.undo.keeps_logs = not records
        self.undo.note(snapshot.reachable.as_it_is_now(), None, records=True)
        with self.undo:
            snapshot.restore(records)

    @contextmanager
    def scaled(self, factors: Sequence[tuple[torch.Tensor, float]]) -> Iterator[None]:
        """Multiply some parameters for the length of the block. All ranks must."""
        moment = self.undo.mark((), None)
        try:
            with torch.no_grad():
                tensors = [(local(parameter).data, factor) for parameter, factor in factors]
            with self.undo:
                for tensor, factor in tensors:
                    tensor.mul_(factor)
            yield
        finally:
            self.undo.rewind(moment)

    def run(
        self,
        one: Pass,
        tracker: OriginTracker | None = None,
        stays: bool = False,
        records: bool = False,
    ) -> PassResult:
        """With ``stays``, a pass that is not bad leaves its changes for the next to start from.

        ``records`` also takes back the lists and numbers that ``loss_of`` refers to.
        """
        moment, outcome = self.undo.mark([one.loss_of], one.batch, records), None
        one.random_state.restore()
        torch.clear_autocast_cache()
        try:
            with _without_gradients(self._parameters), self.undo, tracker or nullcontext():
                outcome = self._forward_and_backward(one, tracker)
            return outcome
        finally:
            if not stays or outcome is None or outcome.is_bad:
                self.undo.rewind(moment)

    def _forward_and_backward(self, one: Pass, tracker: OriginTracker | None) -> PassResult:
        try:
            value, _ = without_metrics(one.loss_of(one.batch))
        except Exception as error:
            with _private.unwatched():
                if self._is_sharded or not raising.may_come_from_nan(error):
                    raise
                return PassResult(True, False, [], _origins_of(error, tracker), (), error=error)
        losses = dict(value) if isinstance(value, Mapping) else {None: value}
        for loss in losses.values():
            graphs.checked_loss(loss, needs_graph=False)
        shares = dict.fromkeys(losses, 1.0) if one.shares is None else one.shares
        with _private.unwatched():
            bad = [losses[key] for key in shares if worst_value(losses[key])]
        origins = [tracker.origins_of(loss) for loss in bad[:1]] if tracker else []
        is_empty = any(map(_is_mean_of_nothing, bad[:1]))
        norms = _TrackedNorms(tracker, origins)
        if (self._runs_backward and not (bad and self._judges_loss)) or self._communicates:
            counted = [(losses[k], share) for k, share in shares.items() if losses[k].requires_grad]
            silent = [loss for key, loss in losses.items() if key not in shares]
            with self._watching(list(losses.values()), norms):
                if counted:
                    graphs.backward_terms(counted, silent, None, {})
                elif self._communicates:
                    graphs.backward_with_zeros(silent, self._parameters, {})
        with _private.unwatched():
            each = norms.each() if shares else []
            values = [float(whole(losses[key].detach())) for key in sorted(losses, key=str)]
            values = [
                x for x, key in zip(values, sorted(losses, key=str), strict=True) if key in shares
            ]
        is_bad = bool(bad and self._judges_loss) or not all(math.isfinite(n) for _, n in each)
        return PassResult(is_bad, not bad, each, next(iter(origins), frozenset()), values, is_empty)

    @contextmanager
    def _watching(self, losses: Sequence[torch.Tensor], norms: GradientNorms) -> Iterator[None]:
        """Each gradient is measured and then freed, so no second set of them is held."""
        gathered = fsdp2_gathered(self.model)
        leaves = {p for p in self._parameters if p.requires_grad} | graphs.leaves_of(losses)
        judged: list[torch.Tensor]
        if self._trained is None:
            judged = [p for p in leaves | set(gathered) if isinstance(p, torch.nn.Parameter)]
        else:
            trained = set(self._trained)
            judged = [*trained, *(whole for whole, shard in gathered.items() if shard in trained)]
        ours = leaves.difference(gathered)  # FSDP frees its own, once it has reduced them
        with ExitStack() as stack:
            stack.enter_context(_without_gradients(list(ours)))
            for leaf in ours:
                stack.enter_context(without_accumulation_hooks(leaf))
                stack.enter_context(leaf.register_post_accumulate_grad_hook(_free))
            stack.enter_context(norms.watching(judged))
            yield


class _TrackedNorms(GradientNorms):
    """Also adds to ``origins`` those of the first gradient that is not finite."""

    def __init__(self, tracker: OriginTracker | None, origins: list[frozenset[Origin]]) -> None:
        super().__init__()
        self._tracker, self._origins = tracker, origins

    def measure(self, parameter: torch.Tensor, grad: torch.Tensor | None) -> None:
        with _private.unwatched():
            super().measure(parameter, grad)
            if self._tracker and grad is not None and not self._origins and worst_value(grad):
                self._origins.append(self._tracker.origins_of(grad))


def _origins_of(error: Exception, tracker: OriginTracker | None) -> frozenset[Origin]:
    """Of the NaN that is nearest to where it was raised. It then lets go of the activations."""
    found: frozenset[Origin] = frozenset()
    if tracker is not None:
        tensors = filter(torch.is_tensor, raising.nonfinite_in(error))
        found = next(filter(None, map(tracker.origins_of, tensors)), tracker.latest)
    traceback.clear_frames(error.__traceback__)
    return found


def _is_mean_of_nothing(loss: torch.Tensor) -> bool:
    with _private.unwatched():
        reduction = reduction_of(loss)
        return reduction is not None and reduction.divisor is not None and not reduction.divisor


def _set_forward(module: torch.nn.Module, own: Any) -> None:
    del vars(module)["forward"]
    if own is not None:
        vars(module)["forward"] = own


def _past(ddp: DistributedDataParallel) -> Callable[..., Any]:
    """A forward pass of which DDP knows nothing, so that it neither broadcasts nor reduces."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _private.to_device_of(ddp, args, kwargs)
        return ddp.module(*args, **kwargs)

    return forward


@contextmanager
def _without_gradients(leaves: Sequence[torch.Tensor]) -> Iterator[None]:
    found = [(leaf, leaf.grad) for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, grad in found:
            leaf.grad = grad


def _free(leaf: torch.Tensor) -> None:
    leaf.grad = None
