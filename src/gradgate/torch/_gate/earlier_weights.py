"""One of the two snapshots that ``recover=`` keeps in host memory."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gradgate._core.engine import RuleEngine
from gradgate._core.loss_course import LossCourse
from gradgate.torch._distributed.tensor_sums import values_here
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._passes.copies import HostCopier
from gradgate.torch._passes.snapshot import MAX_COPIED_BYTES, Snapshot, arrays_in
from gradgate.torch._private import buffers_of, steps_as_shipped

_SCHEDULED = ("params", "param_names", "lr", "initial_lr")
"""What a group keeps when the run goes back."""


class _Contents(NamedTuple):
    weights: list[torch.Tensor]
    buffers: list[dict[str, Any]]
    states: list[Any]
    """Each optimizer's."""
    counters: list[dict[str, Any]]
    """For each group of an optimizer that may keep state there, as Prodigy does."""
    others: list[Any]
    """The state dicts of ``also``."""


class EarlierWeights:
    """With the buffers, and the state of the optimizers, the rules and whatever else is given."""

    step: int
    """The first that met these weights."""
    loss_scale: float | None
    course: LossCourse

    def __init__(self, parameters: ParameterSet, engine: RuleEngine, also: Sequence[Any]) -> None:
        self._parameters, self._engine, self._also = parameters, engine, also
        self._copier = HostCopier()

    def reserve(self) -> None:
        """Take the memory for all that there is so far."""
        self._copier.reserve(arrays_in(self._contents()))

    def take(
        self, step: int, rules: tuple[Any, ...], loss_scale: float | None, course: LossCourse
    ) -> None:
        """``rules`` is a snapshot of the engine."""
        self.course = copy.deepcopy(course)
        self.step, self.loss_scale, self._rules = step, loss_scale, (self._engine.rules, rules)
        self._taken, self._groups = self._contents(), self._groups_with_state()
        self._snapshot = Snapshot.of(self._taken, self._copier)

    def restore(self) -> None:
        engine, (rules, (_, *state)) = self._engine, self._rules
        self._snapshot.restore()
        for group, counters in zip(self._groups, self._taken.counters, strict=True):
            group.update(counters)
        for item, state_dict in zip(self._also, self._taken.others, strict=True):
            item.load_state_dict(state_dict)
        present, engine.rules = engine.rules, rules
        engine.restore((engine.step, *state))
        engine.replace_rules(present)
        torch.clear_autocast_cache()

    def distances(self) -> Iterator[torch.Tensor | None]:
        """For each parameter, how far this rank's elements have moved since."""
        earlier = dict(zip(map(id, self._taken.weights), self._snapshot.values(), strict=False))
        for parameter in self._parameters.tensors:
            now, then = values_here(parameter), earlier.get(id(parameter))
            is_known = now is not None and then is not None and now.shape == then.shape
            yield now - then.to(now.device) if is_known else None  # type: ignore[operator,union-attr]

    def _contents(self) -> _Contents:
        """The trained weights come first. A large frozen model is taken to be constant."""
        parameters = self._parameters
        weights = [p for p in parameters.tensors if values_here(p) is not None]
        frozen = [p for p in parameters.tensors + parameters.others if not p.requires_grad]
        weights += frozen if sum(p.nbytes for p in frozen) <= MAX_COPIED_BYTES else []
        tables = map(buffers_of, parameters.model.modules())
        return _Contents(
            weights,
            [table if type(table) is dict else dict(table.items()) for table in tables],
            [getattr(optimizer, "state", None) for optimizer in self._optimizers()],
            [{k: g[k] for k in g if k not in _SCHEDULED} for g in self._groups_with_state()],
            [item.state_dict() for item in self._also],
        )

    def _optimizers(self) -> list[Any]:
        """With those that they wrap."""
        found = list(self._parameters.optimizers)
        for optimizer in found:
            inner = [each for each in vars(optimizer).values() if hasattr(each, "param_groups")]
            found += [each for each in inner if each not in found]
        return found

    def _groups_with_state(self) -> list[dict[str, Any]]:
        unknown = [each for each in self._optimizers() if not steps_as_shipped(each)]
        return [group for optimizer in unknown for group in optimizer.param_groups]
