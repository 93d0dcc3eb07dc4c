"""The parameters that a gate updates, and their names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch

from gradgate._core.errors import listing
from gradgate._core.names import Names
from gradgate.torch._gradients import layout
from gradgate.torch._gradients.collect import named_parameters
from gradgate.torch._gradients.wrappers import refuse_deepspeed
from gradgate.torch._private_ranks import fsdp2_gathered, is_flat_shard

_is_cpu = attrgetter("is_cpu")


class ParameterSet:
    """The distinct parameters that the optimizers hold, under the names that the model gives."""

    names: Names
    tensors: list[torch.Tensor]
    others: list[torch.Tensor]
    """The model's parameters that none of these optimizers holds."""
    outside: dict[str, str]
    """For the tensors outside the model, from each one's position in the optimizers to its name."""

    def __init__(
        self,
        model: Any,
        optimizers: Sequence[Any],
        named_elsewhere: Callable[[], Iterable[tuple[str, torch.Tensor]]] = tuple,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module, not a {type(model).__name__}. Put several "
                "models into a torch.nn.ModuleDict."
            )
        refuse_deepspeed(model.parameters())  # its optimizer holds flat copies, with no mark
        self.model, self.optimizers = model, optimizers
        self._named_elsewhere = named_elsewhere
        self._held: list[torch.Tensor] = []
        self.refresh()

    def refresh(self, only_if_grown: bool = False) -> None:
        """Read the parameters anew: groups can be added at any time."""
        groups = [group["params"] for item in self.optimizers for group in item.param_groups]
        if not (only_if_grown and sum(map(len, groups)) == len(self._held)):
            if not (listed := list(chain.from_iterable(groups))):
                raise ValueError("The gate has no parameters. Pass an optimizer that holds some.")
            if len(listed) != len(self._held) or not all(map(is_, listed, self._held)):
                self._name(listed)
                self._held = listed

    def _name(self, listed: list[torch.Tensor]) -> None:
        """The model's parameters come first, in its order. Any other answers to its position."""
        held = {id(parameter) for parameter in listed}
        pairs = self._model_pairs()
        known = {id(parameter) for _, parameter in pairs}
        ours = [(name, p) for name, p in pairs if id(p) in held]
        strangers = {str(i): p for i, p in enumerate(listed) if id(p) not in known}
        elsewhere: dict[int, str] = {}
        for name, parameter in self._named_elsewhere() if strangers else ():
            elsewhere.setdefault(id(parameter), name)
        for position, parameter in strangers.items():
            if id(parameter) in elsewhere:
                ours.append((elsewhere[id(parameter)], parameter))
            ours.append((position, parameter))
        names, parameters = named_parameters(ours)
        by_id = dict(zip(map(id, parameters), names.first, strict=True))
        self.outside = {position: by_id[id(p)] for position, p in strangers.items()}
        outside, others = named_parameters([(name, p) for name, p in pairs if id(p) not in held])
        names = Names(names.first, names.further, outside.first)
        self.names, self.tensors, self.others = names, parameters, others

    def in_model(self) -> dict[str, torch.Tensor]:
        """The model's distinct parameters as they are now, whether or not an optimizer has them."""
        names, tensors = named_parameters(self._model_pairs())
        return dict(zip(names.first, tensors, strict=True))

    def _model_pairs(self) -> list[tuple[str, torch.Tensor]]:
        shards = fsdp2_gathered(self.model)
        found = self.model.named_parameters(remove_duplicate=False)
        return [(name, shards.get(p, p) if shards else p) for name, p in found]

    def devices_with_generators(self) -> list[torch.device]:
        is_plain = not layout.running() and all(map(_is_cpu, self.tensors))
        return [] if is_plain else devices_with_generators(self.tensors)

    def names_of(self, parameters: Sequence[torch.Tensor]) -> list[str]:
        ids = set(map(id, parameters))
        return [name for name, p in self.by_name().items() if id(p) in ids]

    def by_name(self) -> dict[str, torch.Tensor]:
        """The optimizers' parameters, and then the model's others."""
        names = (*self.names.first, *self.names.outside)
        return dict(zip(names, self.tensors + self.others, strict=True))

    def signature(self) -> dict[str, list[int]]:
        """Names and shapes, by which a state dict is told from another model's."""
        pairs = zip(self.names.first, self.tensors, strict=True)
        return {name: [] if is_flat_shard(p) else list(p.shape) for name, p in pairs}

    def check_signature(self, saved: Mapping[str, list[int]]) -> None:
        here = self.signature()
        if differing := [name for name in {**here, **saved} if here.get(name) != saved.get(name)]:
            first = differing[0]
            raise ValueError(
                f"This state dict is of another model: {listing(differing)} differ ({first!r} is "
                f"{saved.get(first, 'absent')} there, and {here.get(first, 'absent')} here). Build "
                "the model and the optimizer's groups as they were when it was saved."
            )


def devices_with_generators(parameters: Sequence[torch.Tensor]) -> list[torch.device]:
    """The accelerators whose random state a pass over these parameters may move."""
    devices = set(map(attrgetter("device"), parameters))
    if layout.running() and torch.cuda.is_initialized() and devices == {torch.device("cpu")}:
        devices = {torch.device("cuda", torch.cuda.current_device())}  # FSDP's CPU offload
    return [
        device
        for device in devices
        if device.type != "cpu" and hasattr(getattr(torch, device.type, None), "get_rng_state")
    ]
