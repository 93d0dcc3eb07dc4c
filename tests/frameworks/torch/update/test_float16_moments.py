"""Adam's second moment underflows in float16, and ruins the weights with finite gradients."""

import pytest
import torch

from gradgate.torch import Gate, optim

RATE, STEPS = 1e-3, 20


def largest_weight(kind, gated, dtype=torch.float16, **options):
    """A right step of Adam is at most about the rate. The gradient is small, and then 0."""
    model = torch.nn.ParameterDict({"w": torch.nn.Parameter(torch.zeros(4, dtype=dtype))})
    optimizer = kind(model.named_parameters(), lr=RATE, **options)
    gate = Gate(model, optimizer) if gated else None
    for step in range(STEPS):
        loss = model["w"].float().sum() * (1e-3 if step == 0 else 0.0)
        if gated:
            gate.backward(loss)
            gate.step()
        else:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model["w"].abs().max().item()


@pytest.mark.parametrize(
    ("kind", "gated"), [(torch.optim.AdamW, True), (optim.AdamW, True), (optim.Adam, False)]
)
def test_one_warning_names_the_tensors(kind, gated):
    with pytest.warns(UserWarning, match="second moment of 'w' in float16") as caught:
        largest = largest_weight(kind, gated)
    assert len(caught) == 1
    assert not largest < 100 * RATE * STEPS


@pytest.mark.parametrize("kind", [torch.optim.AdamW, optim.AdamW])
@pytest.mark.parametrize(
    "options", [{"dtype": torch.bfloat16}, {"dtype": torch.float32}, {"eps": 1e-3}], ids=str
)
def test_right_programs_get_none(kind, options):
    assert 0 < largest_weight(kind, gated=True, **options) < RATE * STEPS


def test_sgd_on_float16_gets_none():
    assert 0 < largest_weight(optim.SGD, gated=True, momentum=0.9) < RATE * STEPS
