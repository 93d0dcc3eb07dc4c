"""What a gate assumes of its wrapper and of the other ranks, on two real processes."""

import math
from contextlib import nullcontext, suppress

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import ranks
from support.parallel import REPLICATED, after_large_batches, data_of, gated, weights_of
from support.reference import close
from support.toy import Rig, Toy, loss_of, network
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel as DDP

from gradgate.torch import Gate, optim

two = ranks.fixture(2)
DOUBLE = torch.float64


class Pair(torch.nn.ModuleList):
    def __init__(self):
        super().__init__([Toy(), Toy()])

    def forward(self, first, second):
        return self[0](first) + self[1](second)


def _thawed_or_frozen(rank, before_gate, thawed):
    pair = Pair()
    pair[1].requires_grad_(not thawed)
    model = DDP(pair)
    pair[1].requires_grad_(thawed == before_gate)
    gate = Gate(model, torch.optim.SGD(model.parameters(), lr=1))
    pair[1].requires_grad_(thawed)
    reports = []
    for second in (1.0 + 2 * rank, math.nan if rank and thawed else 0.0):
        gate.backward(model(1.0 + 2 * rank, second))
        reports.append(gate.step().skipped)
    return weights_of(model), reports


@pytest.mark.parametrize("before_gate", [False, True])
def test_a_layer_that_is_unfrozen_or_frozen_after_wrapping(two, before_gate):
    assert two.run(_thawed_or_frozen, before_gate, True) == [([-2, -2], [False, True])] * 2
    assert two.run(_thawed_or_frozen, before_gate, False) == [([-4, 0], [False, False])] * 2


def _past_the_wrapper(rank, accumulate, way):
    rig = Rig(wrap=DDP, accumulate=accumulate)
    for index in range(3 * accumulate):
        direct = way == "always" or (way == "one rank" and rank) or (way == "later" and index)
        loss = (rig.toy if direct else rig.model)(1.0 + 2 * rank)
        if way == "evaluated between":
            with torch.no_grad():
                rig.model(0.0)
        rig.gate.backward(loss, weight=100**rank)
        rig.gate.step()
    return rig.used


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("way", ["always", "later", "one rank", "evaluated between"])
def test_a_loss_that_did_not_come_through_the_wrapper(two, accumulate, way):
    assert two.run(_past_the_wrapper, accumulate, way) == [[close([301 / 101])] * 3] * 2


def _forward_before_the_gate(rank):
    model = DDP(Toy())
    loss = model(1.0 + 2 * rank)
    gate = Gate(model, torch.optim.SGD(model.parameters(), lr=1), accumulate=2)
    gate.backward(loss, weight=100**rank)
    gate.flush()
    return weights_of(model)


def test_a_forward_pass_from_before_the_gate_was_made(two):
    assert two.run(_forward_before_the_gate) == [close([-301 / 101])] * 2


def _fsdp_settings(rank):
    model, gate = gated("FSDP2", Toy(2), accumulate=2)
    for last_syncs in (True, False):
        for sync in (False, last_syncs):
            model.set_requires_gradient_sync(sync)
            gate.backward(model([3.0, 4.0]))
            if sync:
                assert gate.step().norm == close(5)
    with pytest.raises(RuntimeError, match="Remove no_sync"):
        gate.step()
    model, gate = gated("FSDP2", Toy(2))
    gate.backward(model([3.0, 4.0]))
    # Only afterwards, as gloo cannot reduce with a factor.
    (getattr(model, "set_gradient_divide_factor", None) or model.set_reduce_scatter_divide_factor)(
        1
    )
    with pytest.raises(ValueError, match="Remove set_gradient_divide_factor"):
        gate.step()


def test_fsdp_settings_that_would_spoil_the_mean_are_refused(two):
    two.run(_fsdp_settings)


def _buffers(rank, setup, options):
    norm = torch.nn.BatchNorm1d(1)
    model, gate = gated(setup, norm, accumulate=2, **options)
    seen = []
    norm.register_forward_pre_hook(lambda *_: seen.append(norm.running_mean.item()))
    for index in range(6):
        inputs = torch.tensor([[1.0], [3.0]]) * (math.nan if (index, rank) == (3, 0) else 1 + rank)
        gate.backward(model(inputs).square().mean())
        gate.step()
    return seen[::2]


@pytest.mark.parametrize(
    ("setup", "options"), [("DDP", {}), ("unused", {}), ("DDP", {"accumulate_dtype": DOUBLE})]
)
def test_each_window_starts_with_rank_0s_buffers(two, setup, options):
    assert two.run(_buffers, setup, options) == [close([0, 0.38, 0.38])] * 2


def _uneven(rank, setup, counts, way):
    net = network(DOUBLE)
    net.register_buffer("broadcast", torch.zeros(1))
    model, gate = gated(setup, net, accumulate=2)
    for _ in range(2):
        data = data_of(rank, counts[rank])
        for batch in {"sized": gate.epoch, "unsized": lambda d: gate.epoch(iter(d)), "flush": iter}[
            way
        ](data):
            gate.backward(loss_of(model, batch), weight=len(batch[0]))
            gate.step()
        if way == "flush":
            gate.flush()
    return weights_of(model), gate.updates


@pytest.mark.parametrize("setup", REPLICATED)
@pytest.mark.parametrize("counts", [(2, 4), (7, 1), (0, 3), (3, 4)])
@pytest.mark.parametrize("way", ["sized", "unsized", "flush"])
def test_uneven_loaders_give_the_update_of_all_their_batches(two, setup, counts, way):
    first, second = two.run(_uneven, setup, counts, way)
    data = [data_of(rank, count) for rank, count in enumerate(counts)]
    windows = [data[0][i : i + 2] + data[1][i : i + 2] for i in range(0, max(counts), 2)] * 2
    assert first == second
    assert first == (after_large_batches(*windows), len(windows))


def _two_forward_passes(rank):
    norm = torch.nn.BatchNorm1d(1)
    model, gate = gated("DDP", norm)
    for batch in gate.epoch([torch.tensor([[1.0], [3.0]])] * (1 + 2 * rank)):
        gate.backward((model(batch) * model(batch)).mean())
        gate.step()
    gate.close()
    return norm.num_batches_tracked.item(), model.will_sync_module_buffers()


def test_two_forward_passes_and_the_buffers_of_the_rank_that_goes_on(two):
    assert two.run(_two_forward_passes) == [(6, True)] * 2


def _two_gates(rank, counts):
    rigs = [Rig(wrap=DDP, accumulate=2) for _ in range(2)]
    even = counts[0] == counts[1]
    with nullcontext() if even else pytest.raises(RuntimeError, match="different gates"):
        for batch in rigs[0].gate.epoch(rigs[1].gate.epoch([2.0 * rank] * counts[rank])):
            for rig in rigs:
                rig.feed(batch)
    return [rig.used for rig in rigs]


def test_two_gates_need_even_loaders(two):
    assert two.run(_two_gates, (3, 3)) == [[[[1], [1]]] * 2] * 2
    two.run(_two_gates, (6, 3))


def _static_graph_without_a_batch(rank):
    rig = Rig(wrap=lambda toy: DDP(toy, static_graph=True))
    with pytest.raises(RuntimeError, match="remove static_graph"):
        rig.epoch([1.0] * rank)


def test_a_static_graph_needs_a_first_batch_on_every_rank(two):
    two.run(_static_graph_without_a_batch)


def _loaded_on_one_rank(rank):
    rig = Rig(wrap=DDP)
    torch.nn.init.constant_(rig.toy.w, rank)
    with pytest.warns(UserWarning, match="The ranks have different weights"):
        rig.feed(1.0)


def test_replicas_with_different_weights_get_a_warning(two):
    two.run(_loaded_on_one_rank)


def _uneven_sharded(rank, counts, way):
    with pytest.raises(RuntimeError, match="run out of batches before the others"):
        _uneven(rank, "FSDP2", counts, way)


@pytest.mark.parametrize("counts", [(2, 4), (3, 1), (0, 3)])
@pytest.mark.parametrize("way", ["sized", "unsized"])
def test_under_fsdp_uneven_loaders_are_an_error_on_all_ranks(two, counts, way):
    two.run(_uneven_sharded, counts, way)


class Boom(Exception):
    pass


def _failing(rank, setup, failing_ranks, at, where):
    def fail(*_):
        if rank in failing_ranks and index == at:
            raise Boom

    net, reasons = network(DOUBLE), []
    if where == "middle":
        net[1].register_forward_hook(
            lambda module, inputs, output: output.register_hook(fail) and None
        )
    elif where == "parameter":
        net[0].bias.register_hook(fail)
    model, gate = gated(setup, net, accumulate=2, on_skip=lambda r: reasons.append(r.reason))
    for index, batch in enumerate(gate.epoch(data_of(rank, 6))):  # noqa: B007
        loss = loss_of(model, batch)
        if where == "start":
            loss.register_hook(fail)
        with suppress(Boom):
            gate.backward(loss, weight=len(batch[0]))
            gate.step()
    return weights_of(model), reasons


@pytest.mark.parametrize("setup", REPLICATED)
@pytest.mark.parametrize(("failing_ranks", "at"), [((1,), 1), ((0,), 2), ((1,), 3), ((0, 1), 3)])
@pytest.mark.parametrize("where", ["start", "middle", "parameter"])
def test_all_ranks_drop_a_window_in_which_a_backward_pass_failed(
    two, setup, failing_ranks, at, where
):
    first, second = two.run(_failing, setup, failing_ranks, at, where)
    kept = [i for i in (0, 2, 4) if i != at // 2 * 2]
    windows = [data_of(0, 6)[i : i + 2] + data_of(1, 6)[i : i + 2] for i in kept]
    assert first == second
    assert first == (after_large_batches(*windows), ["failed"])


@pytest.mark.parametrize("where", ["start", "middle"])
def test_a_static_graph_whose_first_backward_pass_fails_on_one_rank(two, where):
    windows = [data_of(0, 6)[i : i + 2] + data_of(1, 6)[i : i + 2] for i in (2, 4)]
    assert (
        two.run(_failing, "static", (1,), 0, where)
        == [(after_large_batches(*windows), ["failed"])] * 2
    )


@pytest.mark.parametrize("where", ["start", "middle"])
def test_fsdp2_trains_on_after_a_backward_pass_that_failed_on_all_ranks(two, where):
    first, second = two.run(_failing, "FSDP2", (0, 1), 1, where)
    windows = [data_of(0, 6)[i : i + 2] + data_of(1, 6)[i : i + 2] for i in (2, 4)]
    assert first == second
    assert first == (after_large_batches(*windows), [])


def _optimizer_fails(rank, again):
    def fail(*_):
        handle.remove()
        if rank:
            raise Boom

    rig = Rig(wrap=DDP)
    handle = rig.optimizer.register_step_pre_hook(fail)
    with suppress(Boom):
        rig.feed(1.0 + 2 * rank)
    if again and rank:
        rig.gate.step()
    with nullcontext() if again else pytest.raises(RuntimeError, match="last checkpoint"):
        rig.feed(1.0)
    return rig.toy.w.item()


def test_an_optimizer_that_fails_on_one_rank_is_tried_again_or_stops_all(two):
    assert two.run(_optimizer_fails, True) == [-3, -3]
    two.run(_optimizer_fails, False)


def _swings(rank, setup, accumulate):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)

    class Half(Toy):
        def forward(self, gradient):
            return (self.w.half() * gradient).float().sum()

    model, gate = gated(setup, Half(2), rate=1, accumulate=accumulate, scaler=scaler)
    for weight in [4096, 4, 4096, 4, 4, 4, 4096, 4096, 4, 4096, 4096, 4]:
        gate.backward(model(16.0), weight=weight if rank else 4)
        gate.step()
    return gate.skips, scaler.get_scale(), weights_of(model)


@pytest.mark.parametrize("setup", ["DDP", "no wrapper", "FSDP2"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_swings_in_weight_cost_no_update(two, setup, accumulate):
    expected = 0, 1024, close([-16 * 12 / accumulate] * 2, 2**-9)
    assert two.run(_swings, setup, accumulate) == [expected] * 2


def _zero(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(Pair())
    with pytest.raises(ValueError, match="give it to a Gate around the whole optimizer"):
        ZeroRedundancyOptimizer(model.parameters(), optim.SGD, lr=1, clip=1)
    gate = Gate(model, ZeroRedundancyOptimizer(model.parameters(), optim.SGD, lr=1), clip=1)
    gate.backward(model(3.0, 4.0))
    gate.step()
    return weights_of(model)


def test_our_optimizer_inside_zero_is_clipped_by_the_gate(two):
    assert two.run(_zero) == [close([-0.6, -0.8])] * 2


def _differing(rank, what):
    pair = Pair()
    model, held = DDP(pair), [pair[0].w] if what == "parameters" and rank else pair.parameters()
    if what == "gradients":
        model.register_comm_hook(None, noop_hook)
    gate = Gate(
        model,
        torch.optim.SGD(held, lr=1 + rank * (what == "rates")),
        clip=1.0 + rank * (what == "rules"),
        scaler=torch.amp.GradScaler("cpu", init_scale=2.0 + 2 * rank * (what == "scales")),
    )
    message = {"gradients": "gradients for '1.w' after", "parameters": "from 1 to 2 parameters"}
    with pytest.raises((RuntimeError, ValueError), match=message.get(what, f"different .*{what}")):
        gate.backward(model(1.0, 1.0 + rank)) or gate.step()
    return weights_of(model)


@pytest.mark.parametrize("what", ["gradients", "rules", "scales", "rates", "parameters"])
def test_ranks_that_differ_all_raise_before_any_steps(two, what):
    assert two.run(_differing, what) == [[0, 0]] * 2


def _unused_parameter(rank):
    model, gate = gated("DDP", network())
    model.module.forward = model.module[0].forward
    with pytest.raises(RuntimeError, match="find_unused_parameters"):
        gate.backward(model(torch.ones(6) * rank).sum())
    return weights_of(model) == weights_of(network())


def test_an_unused_parameter_gets_ddps_error_before_the_update(two):
    assert two.run(_unused_parameter) == [True, True]


def _checkpoint(rank, setup, folder, stop):
    def feed(model, gate, limit=None):
        for batch in gate.epoch(data_of(rank, 6), resume="skip"):
            gate.backward(loss_of(model, batch), weight=len(batch[0]))
            gate.step()
            if gate.batches == limit:
                return

    (model, gate), (resumed_model, resumed) = (
        gated(setup, network(DOUBLE), accumulate=2) for _ in range(2)
    )
    feed(model, gate, stop)
    dcp.save({"model": model, "gate": gate}, checkpoint_id=folder)
    dcp.load({"model": resumed_model, "gate": resumed}, checkpoint_id=folder)
    feed(model, gate)
    feed(resumed_model, resumed)
    assert weights_of(resumed_model) == weights_of(model)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("setup", ["DDP", "FSDP2"])
@pytest.mark.parametrize("stop", [3, 4])
def test_a_distributed_checkpoint_and_another_number_of_ranks(two, tmp_path, setup, stop):
    two.run(_checkpoint, setup, tmp_path, stop)
    model = network(DOUBLE)
    gate = Gate(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="window of rank 0 of 2" if stop == 3 else "ranks was 2"):
        dcp.load({"gate": gate}, checkpoint_id=tmp_path) or gate.epoch(data_of(0, 6), resume="skip")


def _load_on_two(rank, folder):
    rig = Rig(wrap=DDP)
    dcp.load({"gate": rig.gate}, checkpoint_id=folder)
    return rig.feed(1.0).step


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_from_between_updates_loads_on_more_ranks(two, tmp_path):
    rig = Rig()
    rig.feed(1.0)
    dcp.save({"gate": rig.gate}, checkpoint_id=tmp_path)
    assert two.run(_load_on_two, tmp_path) == [1, 1]
