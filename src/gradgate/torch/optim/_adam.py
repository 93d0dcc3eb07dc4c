from __future__ import annotations

from typing import Any, Literal

from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradgate._core import checks
from gradgate._rules.clip import Clip
from gradgate.torch._gradients.wrappers import is_flat_shard
from gradgate.torch.optim._base import Optimizer
from gradgate.torch.optim._formulas import Adaptive
from gradgate.torch.optim._options import Group, at_least_zero, plain


class _Adaptive(Optimizer):
    """What Adam, AdamW and Lamb share: the formula, and the checks of its options."""

    _needs = "betas"

    def _formula(self, group: Group) -> Adaptive:
        numbers = map(float, (*group["betas"], group["eps"], group["weight_decay"]))
        decoupled, amsgrad = group.get("decoupled_weight_decay"), group.get("amsgrad")
        return Adaptive._make([*numbers, bool(decoupled), bool(amsgrad)])

    def _check(self, group: Group) -> None:
        super()._check(group)
        at_least_zero("eps", group["eps"])
        if not hasattr(betas := group["betas"], "__len__") or len(betas) != 2:
            raise ValueError(f"betas must be two numbers, such as (0.9, 0.999), not {betas!r}.")
        for index, beta in enumerate(map(plain, betas)):
            if not 0 <= checks.number(f"betas[{index}]", beta) < 1:
                raise ValueError(f"betas[{index}] must be 0 or more and below 1, not {beta}.")


class Adam(_Adaptive):
    """``torch.optim.Adam``, with the rules of ``clip`` applied inside the step.

    With g the clipped gradient plus λw, and m̂ and v̂ the moments corrected for their bias::

        m ← β₁m + (1 − β₁)g
        v ← β₂v + (1 − β₂)g²
        w ← w − lr × m̂ / (√v̂ + ε)

    A step with NaN or inf in a gradient changes nothing, and ``report`` says so. State dicts
    load into PyTorch's ``Adam``, and back.
    Kingma and Ba, "Adam: a method for stochastic optimization", 2015.

    Args:
        params: Parameters, pairs of a name and a parameter, or groups of either. The names are
            those of ``report``, and of a rule's ``only=`` and ``exclude=``.
        lr: The learning rate. It may be a tensor of one element.
        betas: The decay rates β₁ and β₂ of the two moments.
        eps: The number ε that is added to the denominator.
        weight_decay: The factor λ.
        amsgrad: Whether to divide by the greatest v so far.
        foreach: Accepted for compatibility. It has no effect.
        maximize: Whether to go up the gradient.
        capturable: Accepted for compatibility. It has no effect.
        differentiable: Must be False.
        fused: Accepted for compatibility. It has no effect.
        decoupled_weight_decay: Whether to decay as ``AdamW`` does.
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
        >>> from gradgate.torch.optim import Adam
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = Adam([weight], lr=0.1, clip=1.0)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> optimizer.step()
        >>> weight.data, optimizer.report.clipped
        (tensor([0.9000, 0.9000]), True)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        clip: Clip = None,
        kahan: bool = False,
        rounding: Literal["auto", "stochastic", "nearest"] = "auto",
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
            "kahan": kahan,
        }
        super().__init__(params, defaults, clip, rounding)


class AdamW(Adam):
    """``torch.optim.AdamW``: as ``Adam``, with the decay kept out of the moments.

    With the corrected moments m̂ and v̂ of the clipped gradient::

        w ← w − lr × (m̂ / (√v̂ + ε) + λw)

    A step with NaN or inf in a gradient changes nothing, and ``report`` says so. State dicts
    load into PyTorch's ``AdamW``, and back.
    Loshchilov and Hutter, "Decoupled weight decay regularization", 2019.

    Args:
        params: Parameters, pairs of a name and a parameter, or groups of either. The names are
            those of ``report``, and of a rule's ``only=`` and ``exclude=``.
        lr: The learning rate. It may be a tensor of one element.
        betas: The decay rates β₁ and β₂ of the two moments.
        eps: The number ε that is added to the denominator.
        weight_decay: The factor λ.
        amsgrad: Whether to divide by the greatest v so far.
        maximize: Whether to go up the gradient.
        foreach: Accepted for compatibility. It has no effect.
        capturable: Accepted for compatibility. It has no effect.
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
        >>> from gradgate.torch.optim import AdamW
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = AdamW([weight], lr=0.1, weight_decay=0.5, clip=1.0)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> optimizer.step()
        >>> weight.data, optimizer.report.clipped
        (tensor([0.8500, 0.8500]), True)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        clip: Clip = None,
        kahan: bool = False,
        rounding: Literal["auto", "stochastic", "nearest"] = "auto",
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            clip=clip,
            kahan=kahan,
            rounding=rounding,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True  # even after loading the state of an Adam


class Lamb(_Adaptive):
    """AdamW's direction, with each tensor's step scaled by a trust ratio.

    With the corrected moments m̂ and v̂ of the clipped gradient, for each tensor w::

        u = m̂ / (√v̂ + ε) + λw
        w ← w − lr × (‖w‖ / ‖u‖) × u

    The ratio is 1 where either norm is 0 or inf. For a DTensor the norms are those of the whole.
    A step with NaN or inf in a gradient changes nothing, and ``report`` says so.
    You et al., "Large batch optimization for deep learning: training BERT in 76 minutes", 2020.

    Args:
        params: Parameters, pairs of a name and a parameter, or groups of either. The names are
            those of ``report``, and of a rule's ``only=`` and ``exclude=``.
        lr: The learning rate. It may be a tensor of one element.
        betas: The decay rates β₁ and β₂ of the two moments.
        eps: The number ε that is added to the denominator.
        weight_decay: The factor λ.
        always_adapt: Whether a group with no weight decay uses the ratio too, as in optax.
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
        ValueError: If an option is out of its range, or the parameters are the flat shards of
            ``FullyShardedDataParallel``.

    Examples:
        >>> import torch
        >>> from gradgate.torch.optim import Lamb
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = Lamb([weight], lr=0.1, clip=1.0)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> optimizer.step()
        >>> weight.data, optimizer.report.clipped
        (tensor([0.9000, 0.9000]), True)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-2,
        *,
        always_adapt: bool = False,
        clip: Clip = None,
        kahan: bool = False,
        rounding: Literal["auto", "stochastic", "nearest"] = "auto",
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "always_adapt": always_adapt,
            "kahan": kahan,
        }
        super().__init__(params, defaults, clip, rounding)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if any(map(is_flat_shard, param_group["params"])):
            self.param_groups.pop()
            raise ValueError(
                "Lamb needs the norm of each whole parameter, and these are FSDP1's shards, which "
                "do not say what ranks hold the rest. Use fully_shard, or another optimizer."
            )

    def _formula(self, group: Group) -> Adaptive:
        return super()._formula(group)._replace(decoupled=True, amsgrad=False)

    def _adapts(self, group: Group) -> bool:
        return bool(group["always_adapt"] or group["weight_decay"])
