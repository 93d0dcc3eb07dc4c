"""The adaptive rules on PyTorch's other devices and layouts."""

import pytest
import torch
from support.hosts.on_torch import parameter

from gradgate import AGC, AdaGC, AutoClip, SkipSpikes, ZClip
from gradgate.torch import Clipper


@pytest.mark.parametrize("rule", [AGC, AutoClip, ZClip, AdaGC, SkipSpikes])
def test_no_rule_reads_a_device_value(rule):
    """A tensor on the meta device has no values, so any read of one raises."""
    parameters = {name: parameter(torch.empty(3, 4, device="meta")) for name in "ab"}
    clipper = Clipper([rule(), rule(only="a")], on_nonfinite="skip")
    for _ in range(2):
        report = clipper(parameters)
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        report.norm  # noqa: B018


LAYOUTS = {
    "transposed": lambda tensor: tensor.permute(3, 1, 0, 2).contiguous().permute(2, 1, 3, 0),
    "channels last": lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
    "with gaps": lambda tensor: tensor.repeat_interleave(2, dim=-1)[..., ::2],
    "sparse": lambda tensor: tensor.to_sparse(1),
}


@pytest.mark.parametrize("axis", [0, 1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_agc_does_not_depend_on_the_layout(torch_path, layout, axis):
    gradient, weight = torch.randn(2, 5, 3, 4, 6)
    gradient[1] = 0
    plain, other = (torch.nn.Parameter(weight.clone()) for _ in range(2))
    plain.grad, other.grad = gradient.clone(), LAYOUTS[layout](gradient)
    first, last = parameter(torch.full((2,), 9.0)), parameter(torch.full((2,), 9.0))
    assert Clipper(AGC(0.9, unit_axis=axis))([first, plain, other, last]).clipped
    torch.testing.assert_close(other.grad.to_dense(), plain.grad, rtol=1e-6, atol=0)
    assert first.grad.tolist() == last.grad.tolist() == pytest.approx([0.9, 0.9])
