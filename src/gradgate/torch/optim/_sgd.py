from __future__ import annotations

from typing import Any, Literal

from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradgate._core import checks
from gradgate._rules.clip import Clip
from gradgate.torch.optim._base import Optimizer
from gradgate.torch.optim._formulas import Momentum
from gradgate.torch.optim._options import Group, at_least_zero, plain
from gradgate.torch.optim._state import COUNT


class SGD(Optimizer):
    """``torch.optim.SGD``, with the rules of ``clip`` applied inside the step.

    With the clipped gradient g, and b = g + λw in a parameter's first step::

        b ← μb + (1 − τ)(g + λw)
        w ← w − lr × b

    A step with NaN or inf in a gradient changes nothing, and ``report`` says so. State dicts
    load into PyTorch's ``SGD``, and back.

    Args:
        params: Parameters, pairs of a name and a parameter, or groups of either. The names are
            those of ``report``, and of a rule's ``only=`` and ``exclude=``.
        lr: The learning rate. It may be a tensor of one element.
        momentum: The factor μ.
        dampening: The share τ that is left out of each new gradient, if there is a momentum.
        weight_decay: The factor λ.
        nesterov: Whether to step by g + λw + μb in the place of b.
        maximize: Whether to go up the gradient.
        foreach: Accepted for compatibility. It has no effect.
        differentiable: Must be False.
        fused: Accepted for compatibility. It has no effect.
        clip: A limit for the joint norm, a rule, a list of these, or their text. The rules see all
            groups together, and come before weight decay. With None nothing is clipped.
        kahan: Whether to keep what rounding takes from the update of a 16-bit weight, and add it
            to the next. It costs one more buffer of the weight's size.
        rounding: For 16-bit weights. With ``"auto"``, a tensor that loses much of its updates is
            from then on stepped in float32 and rounded stochastically. ``"stochastic"`` does so for
            all from the start, and ``"nearest"`` leaves the rounding to the optimizer.

    Attributes:
        report: The ``Report`` of the last step, or None before the first.

    Raises:
        ValueError: If an option is out of its range, or ``differentiable`` is set.

    Examples:
        >>> import torch
        >>> from gradgate.torch.optim import SGD
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = SGD([weight], lr=0.5, clip=1.0)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> optimizer.step()
        >>> weight.data, optimizer.report.clipped
        (tensor([0.7000, 0.6000]), True)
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
        rounding: Literal["auto", "stochastic", "nearest"] = "auto",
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
        super().__init__(params, defaults, clip, rounding)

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
