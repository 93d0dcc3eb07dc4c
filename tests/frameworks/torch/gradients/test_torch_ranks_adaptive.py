"""The rules with a state, on gradients that are sharded over real processes."""

import torch
from support import ranks
from support.hosts.on_torch import parameter
from support.reference import close
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from gradgate import AdaGC, AutoClip, SkipSpikes, ZClip
from gradgate.torch import Clipper

two = ranks.fixture(2)

RULES = [AutoClip(50, 4), ZClip(warmup=4, max_norm=99), AdaGC(warmup=4), SkipSpikes(warmup=4)]


def _run(rank):
    torch.manual_seed(0)
    mesh, states = init_device_mesh("cpu", (2,)), []
    for rule in RULES:
        alone, together = Clipper(rule), Clipper(rule)
        for step in range(8):
            gradients = torch.randn(2, 5, 3, dtype=torch.float64)
            gradients[0, -1] *= 50 if step == 6 else 1  # in the last rank's shard alone
            whole = [parameter(gradient.clone()) for gradient in gradients]
            parts = []
            for gradient, place in zip(gradients, (Shard(0), Replicate()), strict=True):
                spread = distribute_tensor(gradient.clone(), mesh, [place], src_data_rank=None)
                parts.append(torch.nn.Parameter(spread.clone()))
                parts[-1].grad = spread
            expected, report = alone(whole), together(parts)
            assert (report.clipped, report.skipped) == (expected.clipped, expected.skipped)
            assert report.norm_after == close(expected.norm_after, 1e-12)
            assert step != 6 or report.clipped or report.skipped
            got = [part.grad.full_tensor() for part in parts]
            torch.testing.assert_close(got, [params.grad for params in whole], rtol=1e-12, atol=0)
        states.append(together.state_dict())
    return states


def test_a_spike_in_one_shard_is_met_as_on_one_process(two):
    first, second = two.run(_run)
    assert first == second
