"""What the optimizers cost on CUDA beside PyTorch's, by the counts of ``support.counts``."""

import weakref

import pytest
import torch
from support import counts
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradgate import TensorNorm
from gradgate.torch import Gate, optim

KINDS = [("AdamW", {}), ("Adam", {"amsgrad": True}), ("SGD", {}), ("SGD", {"momentum": 0.9})]
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@pytest.fixture(autouse=True)
def default_kernels(monkeypatch):
    monkeypatch.delenv("GRADGATE_KERNELS", raising=False)


@pytest.fixture(params=counts.SHAPES)
def shapes(request):
    return counts.SHAPES[request.param]


def pytorchs(parameters, kind="AdamW", **options):
    optimizer = getattr(torch.optim, kind)(parameters, fused=True, **options)
    return counts.count(lambda: (torch.nn.utils.clip_grad_norm_(parameters, 1.0), optimizer.step()))


@both_dtypes
@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_a_step_costs_about_what_pytorchs_clip_and_fused_step_do(shapes, dtype, kind, options):
    parameters = counts.parameters(shapes, dtype)
    ours = counts.count(getattr(optim, kind)(parameters, clip=1.0, **options).step)
    theirs = pytorchs(parameters, kind, **options)
    assert ours.bytes <= 1.05 * theirs.bytes
    assert ours.launches <= 1.5 * theirs.launches
    assert ours.operators <= 20
    assert ours.waits == 0


@pytest.mark.parametrize(
    ("kind", "options", "moved", "launches"),
    [
        ("AdamW", {"clip": TensorNorm(0.5)}, 1.25, 55),
        ("AdamW", {"clip": 1.0, "kahan": True}, 3.05, 100),
        ("Lamb", {"clip": 1.0}, 2.7, 310),
    ],
)
def test_what_no_fused_operator_does_costs_launches_by_the_bucket(
    shapes, kind, options, moved, launches
):
    parameters = counts.parameters(shapes, torch.bfloat16)
    ours = counts.count(getattr(optim, kind)(parameters, **options).step)
    assert ours.bytes <= moved * pytorchs(parameters).bytes
    assert (ours.launches <= launches, ours.waits) == (True, 0)


@both_dtypes
@pytest.mark.parametrize(
    ("clip", "reads", "moved"), [(1.0, 1.0, 1.05), (1.0, 1e-3, 0.85), (TensorNorm(0.5), 1.0, 1.05)]
)
def test_under_a_gate(shapes, dtype, clip, reads, moved):
    parameters = counts.parameters(shapes, dtype)
    grads, theirs = [p.grad for p in parameters], pytorchs(parameters)
    optimizer = optim.AdamW(parameters, clip=clip)
    optimizer.zero_grad()
    gate = Gate(torch.nn.ParameterList(parameters), optimizer)

    class Loss(torch.autograd.Function):
        """Gives the gradients with no operator."""

        @staticmethod
        def forward(context, *_):
            return torch.empty((), device="meta")

        @staticmethod
        def backward(context, _):
            return tuple(map(torch.empty_like, grads))

    ours = counts.count(lambda: (gate.backward(Loss.apply(*parameters)), gate.step()), reads)
    assert ours.bytes <= moved * theirs.bytes
    assert ours.by_operator["_foreach_mul"] <= (8 if reads == 1 else 0)
    assert ours.launches <= 1.5 * theirs.launches
    assert ours.waits == 1


class Peak(TorchDispatchMode):
    """The most bytes that were allocated inside, and alive at one time."""

    def __init__(self):
        super().__init__()
        self.alive = self.bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not (operator.is_view or operator._schema.is_mutable):
            for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.alive += size
        self.bytes = max(self.bytes, self.alive)


@pytest.mark.parametrize(
    ("kind", "options", "dtype"),
    [
        ("AdamW", {"clip": 1.0}, torch.float32),
        ("AdamW", {"clip": TensorNorm(1.0), "eps": 1e-4}, torch.float16),
        ("AdamW", {"clip": 1.0, "kahan": True}, torch.bfloat16),
        ("SGD", {"momentum": 0.9, "dampening": 0.1, "kahan": True}, torch.bfloat16),
        ("Lamb", {"clip": 1.0, "kahan": True}, torch.bfloat16),
        ("Lamb", {"clip": 1.0}, torch.float32),
    ],
)
def test_temporaries_stay_below_256_mb(kind, options, dtype):
    parameters = counts.parameters([(128_000, 4096), *[(4096, 4096)] * 9, (4096,)], dtype)
    optimizer = getattr(optim, kind)(parameters, **options)
    peak = Peak()

    def step():
        made = bool(optimizer.state)
        with peak if made else torch.no_grad():
            optimizer.step()

    counts.count(step)
    assert 100e6 < peak.bytes <= 256e6
