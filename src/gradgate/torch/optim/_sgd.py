from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradgate._core import checks
from gradgate._rules.clip import Clip
from gradgate.torch.optim._base import Group, Optimizer, at_least_zero, plain
from gradgate.torch.optim._formulas import Momentum
from gradgate.torch.optim._state import COUNT


class SGD(Optimizer):
    """``torch.optim.SGD``, with the rules of ``clip`` applied inside the step.

    A step with NaN or inf in a gradient is skipped, and ``report`` says so. ``kahan=True`` carries
    over what rounding takes from the updates of 16-bit weights. ``foreach`` and ``fused`` have no
    effect.
    """

    _takes_sparse = True
    _needs = "dampening"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        clip: Clip = None,
        kahan: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
            "kahan": kahan,
        }
        super().__init__(params, defaults, clip)

    def _formula(self, group: Group) -> Momentum:
        numbers = (float(group[key]) for key in ("momentum", "dampening", "weight_decay"))
        return Momentum._make([*numbers, bool(group["nesterov"])])

    def _check(self, group: Group) -> None:
        super()._check(group)
        at_least_zero("momentum", group["momentum"])
        dampening = checks.number("dampening", plain(group["dampening"]))
        if group["nesterov"] and (dampening or not group["momentum"]):
            raise ValueError("nesterov=True needs a momentum above 0, and a dampening of 0.")

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        # PyTorch's ignores the count. There, a parameter that is yet to take a step has no buffer.
        unknown = (COUNT, "momentum_buffer")
        for index, state in saved["state"].items():
            if isinstance(state, dict) and COUNT in state and not state[COUNT]:
                saved["state"][index] = {k: v for k, v in state.items() if k not in unknown}
        return saved
