"""``gradgate.torch.explain``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar

import torch
import torch.distributed as dist

from gradgate._core.explanation import Explanation
from gradgate._core.names import without_wrappers
from gradgate.torch._diagnosis.history import RunHistory
from gradgate.torch._diagnosis.investigation import Investigation
from gradgate.torch._diagnosis.lockstep import Team
from gradgate.torch._diagnosis.raising import WithoutCollectives
from gradgate.torch._diagnosis.rerun import Pass, Rerunner
from gradgate.torch._diagnosis.trials import Trials
from gradgate.torch._diagnosis.weights import WeightExaminer
from gradgate.torch._gradients import layout, wrappers
from gradgate.torch._gradients.parameters import devices_with_generators
from gradgate.torch._passes.random_state import RandomState
from gradgate.torch._private_ranks import fsdp2_gathered, fsdp2_modules

T = TypeVar("T")


def explain(
    model: torch.nn.Module,
    loss_of: Callable[[T], torch.Tensor | Mapping[str, torch.Tensor]],
    batch: T,
) -> Explanation | None:
    """Run one batch under observation, and say why its loss or gradients are not finite.

    It changes nothing: not the weights, gradients, buffers, hooks or random state. Each pass starts
    from the present random state. Under DDP one rank may call it alone. Under FSDP2 or tensor
    parallelism all ranks must, and all get the same answer.

    Args:
        model: The model that ``loss_of`` runs, in any wrappers that it has. It gives the names.
        loss_of: A function from a batch to its loss, or to a dict of losses. It is called up to 30
            times. Moving the batch to the device and autocast belong in it.
        batch: Anything that ``loss_of`` takes. Its rows are the first axis of its tensors, in any
            containers; or its graphs; or the samples in its lists, as for a detection model.

    Returns:
        The explanation, or None if the loss and all gradients are finite. An error in ``loss_of``
        that a NaN has set off is explained too.

    Raises:
        TypeError: If ``model`` is no module, or ``loss_of`` does not return a loss.
        ValueError: If the model is under ``FullyShardedDataParallel``.

    Examples:
        >>> import torch
        >>> from gradgate.torch import explain
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> batch = torch.tensor([[1.0, 2.0], [0.0, 0.0], [3.0, 4.0]])
        >>> found = explain(model, lambda x: model(x).square().sqrt().mean(), batch)
        >>> found.cause, found.rows, found.operator
        ('backward', (1,), 'sqrt')
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if not callable(loss_of):
        raise TypeError(f"loss_of must be a function from a batch to its loss, not {loss_of!r}.")
    refuse_flat_shards(model)
    shards = fsdp2_gathered(model)
    parameters = [shards.get(p, p) for p in model.parameters()]
    names = [without_wrappers(name) for name, _ in model.named_parameters()]
    weights = WeightExaminer(names, parameters, RunHistory())
    team = _team(model, parameters)
    one = Pass(None, batch, loss_of, RandomState(devices_with_generators(parameters)))
    with Rerunner(model, None, [one], communicates=bool(team.groups)) as rerunner:
        investigation = Investigation(Trials(rerunner, [one], team), weights)
        explanation = investigation.nonfinite()
    if explanation is None and not investigation.lockstep.is_complete:
        raise investigation.lockstep.error or RuntimeError("loss_of raised on another rank.")
    return explanation


def examine_error(
    error: Exception, model: torch.nn.Module, one: Pass, weights: WeightExaminer, adds_note: bool
) -> bool:
    """Whether a NaN has set off this error of a pass. One rank may call this alone.

    It runs no backward pass, which DDP would take for the one that it is waiting for.
    """
    is_set_off = False
    with (
        suppress(Exception),
        Rerunner(model, None, [one], runs_backward=False) as rerunner,
        WithoutCollectives(),
    ):
        investigation = Investigation(Trials(rerunner, [one], Team()), weights)
        is_set_off = investigation.is_set_off_by_nan(0)
        if is_set_off and adds_note and (explanation := investigation.nonfinite()):
            # As add_note does, from Python 3.11.
            error.__notes__ = [*getattr(error, "__notes__", ()), f"gradgate: {explanation}"]
    return is_set_off


def refuse_flat_shards(model: torch.nn.Module) -> None:
    if layout.running() and any(wrappers.fsdp1(model)):
        raise ValueError(
            "A step cannot be explained under FullyShardedDataParallel, which keeps gradients "
            "where a second pass would change them. Use fully_shard, or leave explain out."
        )


def _team(model: torch.nn.Module, parameters: list[torch.Tensor]) -> Team:
    """The ranks without which the model cannot run. DDP needs none, as it is passed by."""
    if not layout.running():
        return Team()
    sharded = set(fsdp2_modules(model))
    found = [wrapper for wrapper in wrappers.find(model, parameters) if wrapper.module in sharded]
    data = wrappers.data_groups(found, None)
    members = [dist.get_process_group_ranks(group) for group in data]
    spanned = layout.distinct_groups(layout.rounds(parameters, model))
    parts = [group for group in spanned if dist.get_process_group_ranks(group) not in members]
    groups = [*data, *parts]
    return Team(groups, dist.get_rank() if groups else None, shares_batches=bool(parts))
