"""Gate under each kind of parallelism, against one process on the whole batch."""

import math

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.reference import close
from support.sharding import counting_collectives, full
from support.toy import Rig, batches, large_batch_step, loss_of, network, stored
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import gradgate.torch as gg
from gradgate import AGC, NonFiniteGradientError
from gradgate.torch import Gate, optim

two, four = ranks.fixture(2), ranks.fixture(4)
DOUBLE = torch.float64


def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def fsdp2(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp1(model, **options):
    model[0] = FullyShardedDataParallel(model[0], device_id=torch.device("cpu"), **options)
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def fsdp2_and_tp(model):
    mesh = grid()
    return fsdp2(tensor_parallel(model, mesh["tp"]), mesh["dp"])


# How to wrap a model, and how many neighbouring ranks see the same batch.
SETUPS = {
    "DDP": (DistributedDataParallel, 1),
    "DDP, bucket views": (lambda m: DistributedDataParallel(m, gradient_as_bucket_view=True), 1),
    "DDP, unused": (lambda m: DistributedDataParallel(m, find_unused_parameters=True), 1),
    "DDP, static": (lambda m: DistributedDataParallel(m, static_graph=True), 1),
    "DDP, compiled": (lambda m: torch.compile(DistributedDataParallel(m), backend="aot_eager"), 1),
    "no wrapper": (lambda m: m, 1),
    "FSDP1": (fsdp1, 1),
    "FSDP1, original": (lambda m: fsdp1(m, use_orig_params=True), 1),
    "FSDP1, whole": (lambda m: fsdp1(m, sharding_strategy=ShardingStrategy.NO_SHARD), 1),
    "FSDP2": (fsdp2, 1),
    "TP": (lambda m: tensor_parallel(m, init_device_mesh("cpu", (2,))), 2),
    "HSDP": (lambda m: fsdp2(m, grid()), 1),
    "FSDP1, hybrid": (
        lambda m: fsdp1(m, device_mesh=grid(), sharding_strategy=ShardingStrategy.HYBRID_SHARD),
        1,
    ),
    "FSDP2 and TP": (fsdp2_and_tp, 2),
}
ON_FOUR = ["HSDP", "FSDP1, hybrid", "FSDP2 and TP"]
ON_TWO = [name for name in SETUPS if name not in ON_FOUR]

# For each data-parallel rank, the rows of seven batches. Rank 1 has nothing in the first window.
SIZES = [[3, 1, 7, 2, 0, 5, 4], [0, 0, 0, 9, 1, 0, 2], [1] * 7, [2, 0, 6, 1, 3, 8, 0]]


def weights_of(model):
    if isinstance(model, FullyShardedDataParallel):
        with FullyShardedDataParallel.summon_full_params(model):
            return [p.detach().clone() for p in model.parameters()]
    return [full(p.detach()) for p in model.parameters()]


def sgd(parameters, **options):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, **options)


def _train(rank, setup, ending="epoch", optimizer=sgd, dtype=DOUBLE, options=None):
    wrap, together = SETUPS[setup]
    count = dist.get_world_size() // together
    data = [batches(SIZES[index], dtype, seed=index) for index in range(count)]
    model, options = wrap(network(dtype)), dict(options or {})
    if setup == "no wrapper":
        options["data_group"] = dist.group.WORLD
    gate = Gate(model, optimizer(model.parameters()), clip=0.5, accumulate=3, **options)
    own, reports = data[rank // together], []
    for _ in range(2):
        for batch in gate.epoch(own) if ending == "epoch" else own:
            gate.backward(loss_of(model, batch), weight=len(batch[0]))
            reports.append(gate.step())
        reports.append(gate.flush())
    reports = [report for report in reports if report]

    whole = network(dtype)
    reference = optimizer(whole.parameters())
    windows = [[batch for own in data for batch in own[i : i + 3]] for i in (0, 3, 6)] * 2
    rel = 1e-10 if dtype == DOUBLE else 1e-5
    for report, window in zip(reports, windows, strict=True):
        assert (report.loss, report.norm) == close(
            large_batch_step(whole, reference, window, 0.5), rel
        )
        assert report.weight == sum(len(inputs) for inputs, _ in window)
    weights = weights_of(model)
    torch.testing.assert_close(weights, weights_of(whole), rtol=rel, atol=rel / 100)
    return [w.tolist() for w in weights], [report.as_dict() for report in reports]


def assert_all_alike(results):
    assert results == [results[0]] * len(results)


@pytest.mark.parametrize("ending", ["epoch", "flush"])
@pytest.mark.parametrize("setup", ON_TWO)
def test_two_ranks_equal_the_whole_batch(two, setup, ending):
    assert_all_alike(two.run(_train, setup, ending))


@pytest.mark.parametrize("setup", ["DDP", "FSDP2", *ON_FOUR])
def test_four_ranks_equal_the_whole_batch(four, setup):
    assert_all_alike(four.run(_train, setup))


@pytest.mark.parametrize("setup", ["DDP", "DDP, bucket views", "FSDP2", "FSDP1, original"])
@pytest.mark.parametrize(
    "options",
    [{"accumulate_dtype": DOUBLE}, {"scaler": torch.amp.GradScaler("cpu", growth_interval=2)}],
    ids=["accumulate_dtype", "scaler"],
)
def test_wide_sums_and_a_scaler(two, setup, options):
    assert_all_alike(two.run(_train, setup, "epoch", sgd, torch.float32, options))


@pytest.mark.parametrize("optimizer", [optim.AdamW, optim.Lamb])
@pytest.mark.parametrize("setup", ["DDP", "HSDP", "FSDP2 and TP"])
def test_our_optimizers_under_a_gate(four, setup, optimizer):
    assert_all_alike(four.run(_train, setup, "epoch", optimizer))


def _optimizer_alone(rank, kind):
    models = fsdp2_and_tp(network(DOUBLE)), network(DOUBLE)
    optimizers = [kind(model.parameters(), lr=0.1, clip=[AGC(0.5), 0.5]) for model in models]
    for batch in batches([4] * 3, DOUBLE):
        for model, optimizer in zip(models, optimizers, strict=True):
            loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert optimizers[0].report.norm == close(optimizers[1].report.norm, 1e-10)
    torch.testing.assert_close(*map(weights_of, models), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("optimizer", [optim.SGD, optim.Adam, optim.Lamb])
def test_our_optimizers_on_shards(four, optimizer):
    four.run(_optimizer_alone, optimizer)


def _experts(rank):
    """Each rank holds one expert, on a mesh of their own, beside a model under FSDP2."""
    mesh, dense = init_device_mesh("cpu", (2,), mesh_dim_names=("ep",)), fsdp2(network(DOUBLE))
    whole = torch.nn.ModuleDict({"dense": network(DOUBLE)})
    whole.experts = torch.nn.Parameter(torch.tensor([1.0, -2.0], dtype=DOUBLE))
    model = torch.nn.ModuleDict({"dense": dense})
    model.experts = torch.nn.Parameter(distribute_tensor(whole.experts.detach(), mesh, [Shard(0)]))
    gates = [Gate(own, sgd(own.parameters()), clip=0.5) for own in (model, whole)]
    for batch in batches([4] * 3, DOUBLE):
        gates[0].backward(loss_of(dense, batch) + model.experts.to_local().square().sum())
        gates[1].backward(loss_of(whole["dense"], batch) + whole.experts.square().sum())
        assert gates[0].step().norm == close(gates[1].step().norm, 1e-10)
    torch.testing.assert_close(weights_of(model), weights_of(whole))


def test_experts_on_a_mesh_of_their_own(two):
    two.run(_experts)


def _idle_expert(rank):
    """Rank 1 has nothing to step, and rank 0 still needs it for the norms of the trust ratio."""
    mesh = init_device_mesh("cpu", (2,))
    whole = torch.nn.Parameter(torch.tensor([3.0, -2.0, 0.0, 0.0], dtype=DOUBLE))
    whole.grad = torch.tensor([1.0, 4.0, 0.0, 0.0], dtype=DOUBLE)
    experts = torch.nn.Parameter(distribute_tensor(whole.detach().clone(), mesh, [Shard(0)]))
    gradient = distribute_tensor(whole.grad.clone(), mesh, [Shard(0)])
    experts.grad = gradient if rank == 0 else None
    for own in (experts, whole):
        optim.Lamb([own], lr=0.1, always_adapt=True).step()
    torch.testing.assert_close(full(experts), whole.detach(), rtol=1e-10, atol=1e-12)


def test_lamb_on_shards_where_one_rank_has_no_gradient(two):
    two.run(_idle_expert)


def _reductions(rank):
    rig, counts = Rig(wrap=DistributedDataParallel, accumulate=3), []

    def hook(state, bucket):
        counts.append(rig.gate.batches)
        work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    rig.model.register_comm_hook(None, hook)
    rig.epoch([2.0 * rank] * 7)
    with counting_collectives() as names:
        rig.feed(1.0)
    rig.gate.flush()
    rig.gate.close()
    return counts, names, rig.used, rig.model.require_backward_grad_sync


def test_ddp_reduces_once_a_window(two):
    assert two.run(_reductions) == [([2, 5, 6], [], [[1]] * 4, True)] * 2


def _nan_on_one_rank(rank, setup):
    model = SETUPS[setup][0](network())
    gate, reports = Gate(model, sgd(model.parameters()), clip=1.0, on_nonfinite="raise"), []
    first, second = batches([2, 2], seed=rank)
    gate.backward(loss_of(model, first) * (math.nan if rank == 0 else 1))
    with pytest.raises(NonFiniteGradientError):
        reports.append(gate.step())
    torch.testing.assert_close(weights_of(model), weights_of(network()), rtol=0, atol=0)
    gate.backward(loss_of(model, second))
    return gate.step().skipped, gate.updates, gate.skips


@pytest.mark.parametrize("setup", ["DDP", "FSDP1", "FSDP2", "TP"])
def test_a_nan_on_one_rank_stops_all_and_all_go_on(two, setup):
    assert two.run(_nan_on_one_rank, setup) == [(False, 1, 1)] * 2


def _uneven_flush(rank):
    rig = Rig(2, wrap=DistributedDataParallel, accumulate=4)
    for _ in range(2):
        if rank == 0:
            rig.feed([6.0, 8.0], weight=5)
            rig.feed([0.0, 0.0], weight=5)
        report = rig.gate.flush()
    assert rig.gate.flush() is None
    return report.norm, report.weight, rig.used


def test_a_rank_with_no_batches_flushes_with_the_others(two):
    assert two.run(_uneven_flush) == [(5, 10, [[3, 4]] * 2)] * 2


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.ParameterList([torch.zeros(1) for _ in range(3)])
        self.table = torch.nn.Embedding.from_pretrained(torch.zeros(2, 1), False, sparse=True)

    def forward(self, branch):
        return 4 * self.w[branch].sum() + 2 * self.table(torch.tensor([branch])).sum()


def _unused(rank, ending):
    model, outside = Branches(), torch.nn.Parameter(torch.zeros(1))
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    gate = Gate(ddp, torch.optim.SGD([*model.parameters(), outside], lr=1), accumulate=4)
    for branch in gate.epoch([rank]) if ending == "epoch" else [rank]:
        gate.backward(ddp(branch) + outside.sum() * rank)
        report = gate.step() or gate.flush()
    return list(report.tensor_norms), [
        x for p in [*model.parameters(), outside] for x in p.flatten().tolist()
    ]


@pytest.mark.parametrize("ending", ["epoch", "flush"])
def test_unused_sparse_and_unwrapped_parameters(two, ending):
    expected = ["w.0", "w.1", "table.weight", "4"], [-2, -2, 0, -1, -1, -0.5]
    assert two.run(_unused, ending) == [expected] * 2


def _groups(rank):
    mesh = grid()
    rig = Rig(wrap=lambda toy: DistributedDataParallel(toy, process_group=mesh.get_group("tp")))
    rig.feed(float(rank), weight=1)
    alone = Rig()
    with counting_collectives() as names:
        alone.feed(float(rank))
    model = network()
    fully_shard(model[0], mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["tp"])
    with pytest.raises(ValueError, match="data_group="):
        Gate(model, sgd(model.parameters()))
    return rig.used, alone.used, names


def test_the_group_is_the_wrappers_and_never_the_world(four):
    assert four.run(_groups) == [([[rank // 2 * 2 + 0.5]], [[rank]], []) for rank in range(4)]


def _mixed_weights(rank):
    rig = Rig(wrap=DistributedDataParallel)
    with pytest.raises(ValueError, match="Some ranks gave weight="):
        rig.feed(1.0, weight=2 if rank else None)
    assert rig.feed(1.0).weight == 2


def test_weights_on_only_some_ranks_are_an_error_on_all(two):
    two.run(_mixed_weights)


def _fsdp1_shards(rank, original):
    model, whole = fsdp1(network(), use_orig_params=original), network()
    for own in (model, whole):
        loss_of(own, batches([4])[0]).backward()
    for refused in (
        lambda: gg.clip_grad_norm_(model.parameters(), 1.0),
        lambda: gg.Clipper(1.0)(model.named_parameters()),
        lambda: optim.SGD(model.parameters(), clip=1.0).step(),
    ):
        with pytest.raises(ValueError, match="Pass the FullyShardedDataParallel module itself"):
            refused()
    with pytest.raises(ValueError, match="FSDP1 flattens"):
        gg.Clipper(AGC())(model)
    expected = torch.nn.utils.clip_grad_norm_(whole.parameters(), 1.0)
    torch.testing.assert_close(gg.clip_grad_norm_(model, 1.0), expected)
    assert gg.Clipper(None)(model).norm == close(1, 2e-6)
    gg.clip_grad_value_(model.parameters(), 1.0)


@pytest.mark.parametrize("original", [False, True])
def test_fsdp1_is_right_as_a_module_and_refused_as_bare_shards(two, original):
    two.run(_fsdp1_shards, original)


def _resume(rank, setup):
    def start():
        model = SETUPS[setup][0](network())
        return model, Gate(
            model, torch.optim.SGD(model.parameters(), lr=0.1), clip=0.5, accumulate=3
        )

    def feed(model, gate, data):
        for batch in data:
            gate.backward(loss_of(model, batch), weight=len(batch[0]))
            gate.step()

    data = batches([2 + rank // SETUPS[setup][1], 3, 5])
    (model, gate), (resumed_model, resumed) = start(), start()
    feed(model, gate, data[:2])
    states = [None, None]
    dist.all_gather_object(states, stored(gate.state_dict()))
    with pytest.raises(ValueError, match=f"open window of rank {1 - rank} of 2"):
        resumed.load_state_dict(states[1 - rank])
    resumed.load_state_dict(states[rank])
    feed(model, gate, data[2:])
    feed(resumed_model, resumed, data[2:])
    assert resumed.updates == 1
    torch.testing.assert_close(weights_of(resumed_model), weights_of(model), rtol=0, atol=0)
    dist.all_gather_object(states, gate.state_dict())
    resumed.load_state_dict(states[1 - rank])


@pytest.mark.parametrize("setup", ["DDP", "FSDP1", "FSDP1, original", "FSDP2", "TP"])
def test_a_resume_in_mid_window(two, setup):
    two.run(_resume, setup)


def _log(rank, folder):
    rig = Rig(wrap=DistributedDataParallel, log=folder / f"{rank}.jsonl")
    rig.feed(1.0)
    rig.gate.close()


def test_one_rank_writes_the_log(two, tmp_path):
    two.run(_log, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["0.jsonl"]


def _unused_across_windows(rank, resume):
    def start():
        ddp = DistributedDataParallel(Branches(), find_unused_parameters=True)
        return ddp, Gate(ddp, torch.optim.SGD(ddp.parameters(), lr=1), accumulate=2)

    ddp, gate = start()
    gate.backward(ddp(1) * (1 + 2 * rank))
    gate.step()
    if resume:
        state, (ddp, gate) = gate.state_dict(), start()
        gate.load_state_dict(state)
    else:
        gate.flush()
    for _ in range(1 if resume else 2):
        gate.backward(ddp(0))
        gate.step()
    return [p.item() for p in ddp.module.w]


@pytest.mark.parametrize(("resume", "weights"), [(True, [-2, -4, 0]), (False, [-4, -8, 0])])
def test_a_parameter_that_was_used_only_before_a_load_or_a_flush(two, resume, weights):
    assert two.run(_unused_across_windows, resume) == [weights] * 2


def _unequal_loaders(rank):
    rig = Rig(wrap=DistributedDataParallel, accumulate=4)
    rig.epoch([[1.0], [2.0, 6.0]][rank])
    with pytest.raises(ValueError, match="must come from the model"):
        rig.gate.backward(torch.tensor(0.0), weight=0)
    return rig.used


def test_a_last_window_of_unequal_lengths(two):
    assert two.run(_unequal_loaders) == [[close([3])]] * 2


def _replicated(rank):
    from torch.distributed._composable import replicate

    with pytest.raises(ValueError, match="data_group="):
        Rig(wrap=replicate)
    rig = Rig(wrap=replicate, data_group=dist.group.WORLD, accumulate=2)
    rig.feed(4.0 * rank, weight=1 + 2 * rank)
    rig.feed(math.nan, weight=0)
    return rig.used


def test_replicate_needs_its_group_named(two):
    assert two.run(_replicated) == [[[3]]] * 2


def _evaluated_first(rank):
    from torch.utils.checkpoint import checkpoint

    model = fsdp2(network())
    optimizer, (inputs, targets) = sgd(model.parameters()), batches([2])[0]
    with torch.no_grad():
        model(inputs)  # which leaves the root's parameters gathered
    gate, last = Gate(model, optimizer), model[2].forward
    model[2].forward = lambda hidden: checkpoint(last, hidden, use_reentrant=True)
    gate.backward(loss_of(model, (inputs[: 2 * rank], targets[: 2 * rank])), weight=rank)
    first = gate.step()
    gate.backward(loss_of(model, (inputs * (1 if rank else math.nan), targets)), weight=rank)
    return list(first.tensor_norms), gate.step().skipped


def test_fsdp2s_gathered_parameters_are_named_and_muted(two):
    assert two.run(_evaluated_first) == [(["0.weight", "0.bias", "2.weight", "2.bias"], False)] * 2


def _replicas(rank):
    model, data = SETUPS["HSDP"][0](network(DOUBLE)), batches([2, 3, 1, 4, 2], DOUBLE, seed=rank)
    gate, counts = Gate(model, sgd(model.parameters()), accumulate=3), []
    for batch in data[:3]:
        with counting_collectives() as names:
            gate.backward(loss_of(model, batch), weight=len(batch[0]))
        counts.append(names.count("gloo:all_reduce"))
        gate.step()
    with counting_collectives() as names:
        loss_of(model, data[0]).backward()
    model.zero_grad()
    gate.update(
        data[3:] if rank else [], lambda batch: loss_of(model, batch), weight=lambda b: len(b[0])
    )
    whole = network(DOUBLE)
    optimizer, every = (
        sgd(whole.parameters()),
        [batches([2, 3, 1, 4, 2], DOUBLE, seed=r) for r in range(4)],
    )
    large_batch_step(whole, optimizer, [b for each in every for b in each[:3]], math.inf)
    large_batch_step(whole, optimizer, [b for each in every[1:] for b in each[3:]], math.inf)
    torch.testing.assert_close(weights_of(model), weights_of(whole), rtol=1e-10, atol=1e-12)
    return [names.count("gloo:all_reduce") - count for count in counts]


def test_under_hsdp_the_replicas_reduce_once_a_window(four):
    """Each micro-batch has two all-reduces fewer than without a gate: one for each unit."""
    assert four.run(_replicas) == [[2, 2, 2]] * 4
