"""One right norm for DTensors and pipeline stages, on real processes."""

import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.hosts.on_torch import parameter
from support.reference import close
from support.sharding import counting_collectives, full
from support.toy import batches, network
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import gradgate.torch as gg
from gradgate import AGC, AdaGC, GlobalNorm, NonFiniteGradientError, TensorNorm, Value
from gradgate.torch._kernels.native import TorchNative

two, four = ranks.fixture(2), ranks.fixture(4)


def spread(gradient, mesh, placements, weight=None):
    gradient = torch.as_tensor(gradient)
    weight = torch.ones_like(gradient) if weight is None else weight
    made = torch.nn.Parameter(distribute_tensor(weight, mesh, placements, src_data_rank=None))
    made.grad = distribute_tensor(gradient.clone(), mesh, placements, src_data_rank=None)
    return made


def zoo():
    """The same gradients twice: whole, and in every placement on four meshes."""
    torch.manual_seed(0)
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    line = init_device_mesh("cpu", (4,))
    layouts = [
        ((5, 7), grid, [Shard(0), Shard(1)]),
        ((7, 3), grid, [Shard(0), Shard(0)]),
        ((5, 3), grid, [Replicate(), Shard(1)]),
        ((3,), grid, [Shard(0), Replicate()]),
        ((), grid, [Replicate(), Replicate()]),
        ((2, 3), line, [Shard(0)]),  # two ranks hold nothing
        ((6, 1), line, [Shard(1)]),
        ((4, 5), grid["tp"], [Shard(1)]),
        ((4, 5), grid["dp"], [Shard(0)]),
        ((3, 2), None, None),
    ]
    whole, parts = [], []
    for shape, mesh, placements in layouts:
        weight, gradient = torch.randn(2, *shape, dtype=torch.float64)
        whole.append(torch.nn.Parameter(weight.clone()))
        whole[-1].grad = gradient.clone()
        parts.append(
            spread(gradient, mesh, placements, weight) if mesh else torch.nn.Parameter(weight)
        )
        parts[-1].grad = parts[-1].grad if mesh else gradient.clone()
    return whole, parts


RULES = [
    *(GlobalNorm(0.5, ord) for ord in (0.5, 1, 2, 3, math.inf)),
    TensorNorm(0.5, 3),
    [Value(2.0), GlobalNorm(1, exclude="0")],
    AGC(0.8),
    AGC(0.8, unit_axis=-1),
    AdaGC(warmup=1),
]


def _any_placement(rank, path):
    reports = []
    with mock.patch.dict(os.environ, GRADGATE_KERNELS=path):
        for clip in RULES:
            whole, parts = zoo()
            expected, report = gg.Clipper(clip)(whole), gg.Clipper(clip)(parts)
            assert (report.norm, report.norm_after) == close(
                (expected.norm, expected.norm_after), 1e-12
            )
            assert dict(report.tensor_norms) == close(dict(expected.tensor_norms), 1e-12)
            assert report.clipped
            got = [full(p.grad) for p in parts]
            torch.testing.assert_close(got, [p.grad for p in whole], rtol=1e-12, atol=0)
            reports.append(report.as_dict())
        for ord in (1, 2, "inf"):
            whole, parts = zoo()
            expected = torch.nn.utils.clip_grad_norm_(whole, 0.5, ord)
            torch.testing.assert_close(gg.get_total_norm([p.grad for p in parts], ord), expected)
            torch.testing.assert_close(gg.clip_grad_norm_(parts, 0.5, ord), expected)
            gg.clip_grad_value_(parts, 0.01)
            torch.nn.utils.clip_grad_value_(whole, 0.01)
            torch.testing.assert_close([full(p.grad) for p in parts], [p.grad for p in whole])
    return reports


@pytest.mark.parametrize("kernels", ["native", "portable"])
def test_any_placement_on_several_meshes(four, kernels):
    first, *others = four.run(_any_placement, kernels)
    assert others == [first] * 3


def _one_rank_is_not_finite(rank):
    for index in range(10):
        _, parts = zoo()
        local = parts[index].grad.to_local() if index < 9 else parts[index].grad
        if rank == 0:
            local.view(-1)[0] = math.nan if index % 2 else math.inf
        report = gg.Clipper(1.0, on_nonfinite="skip")(parts)
        assert report.nonfinite == (str(index),)
        assert math.isnan(report.norm) if index % 2 else report.norm == math.inf
    with pytest.raises(NonFiniteGradientError, match="'9'"):
        gg.Clipper(1.0)(parts)


def test_nan_on_one_rank_is_seen_by_all(four):
    four.run(_one_rank_is_not_finite)


def _two_meshes(rank, kind):
    first = init_device_mesh("cpu", (2,)) if kind != "apart" else DeviceMesh("cpu", [0])
    second = init_device_mesh("cpu", (1, 2)) if kind != "apart" else DeviceMesh("cpu", [1])
    other = parameter([4.0]) if kind == "plain" else spread([4.0], second, [Shard(0)] * second.ndim)
    return gg.clip_grad_norm_([spread([3.0], first, [Shard(0)]), other], 1.0).item()


@pytest.mark.parametrize("kind", ["same ranks", "apart", "plain"])
def test_three_on_one_mesh_and_four_elsewhere(two, kind):
    assert two.run(_two_meshes, kind) == [5, 5]


def _extremes(rank):
    mesh = init_device_mesh("cpu", (2,))
    norms = []
    for values, dtype in [([3e200, 4e200], torch.float64), ([3e-30, 4e-30], torch.float32)]:
        param = spread(torch.tensor(values, dtype=dtype), mesh, [Shard(0)])
        norm = gg.get_total_norm(param.grad)
        gg.clip_grads_with_norm_(param, 1.0, norm)
        norms += [norm.full_tensor().item(), *full(param.grad).tolist()]
    return norms


def test_nothing_overflows_between_ranks_and_one_mesh_gives_a_dtensor(two):
    assert two.run(_extremes) == [close([5e200, 0.6, 0.8, 5e-30, 3e-30, 4e-30])] * 2


def _a_rank_with_no_gradients(rank, kind):
    mesh = init_device_mesh("cpu", (2,))
    param = spread([3.0, 4.0, 0.0, 0.0], mesh, [Shard(0) if kind == "shard" else Replicate()])
    if kind == "partial":
        param.grad = DTensor.from_local(param.grad.to_local(), mesh, [Partial()])
    if rank == 1:
        param.grad = None
    report = gg.Clipper([AGC(100), 1.0])([param])
    return report.tensor_norms["0"], param.grad is not None and param.grad.to_local().tolist()[:2]


@pytest.mark.parametrize("kind", ["shard", "replicate", "partial"])
def test_a_rank_with_no_gradients(two, kind):
    clipped = close([0.6, 0.8])
    assert two.run(_a_rank_with_no_gradients, kind) == [
        (5, clipped),
        (5, kind == "partial" and clipped),
    ]


def _partial(rank):
    mesh = init_device_mesh("cpu", (2,))
    params = [
        spread([0.0, 0.0], mesh, [placement]) for placement in (Replicate(), Replicate(), Shard(0))
    ]
    for made, operation in zip(params, ("sum", "avg", "sum"), strict=True):
        local = torch.tensor([[5.0, -1.0], [-2.0, 5.0]][rank]) * (2 if operation == "avg" else 1)
        made.grad = DTensor.from_local(local, mesh, [Partial(operation)])
    assert gg.get_total_norm(params[0].grad).item() == close(5)
    assert params[0].grad.placements == (Partial(),)
    report = gg.Clipper(TensorNorm(1))(params)
    return [*report.tensor_norms.values(), *(x for p in params for x in full(p.grad).tolist())]


def test_partial_gradients_are_reduced_first(two):
    assert two.run(_partial) == [close([5, 5, 5] + [0.6, 0.8] * 3)] * 2


def _collectives(rank, count):
    mesh = init_device_mesh("cpu", (2,))
    params = [
        spread(torch.ones(4), mesh, [p]) for p in (Shard(0), Replicate()) for _ in range(count)
    ]
    for made in params[count:]:
        made.grad = DTensor.from_local(torch.ones(4), mesh, [Partial()])
    spy = mock.patch.object(TorchNative, "measure", autospec=True, side_effect=TorchNative.measure)
    with (
        counting_collectives() as names,
        spy as measure,
        mock.patch.dict(os.environ, GRADGATE_KERNELS=""),
    ):
        report = gg.Clipper(1.0)(params)
    with counting_collectives() as later:
        report.as_dict()
        gg.Clipper(1.0)([parameter([1.0])])
    return names, later, measure.call_count


def test_collectives_depend_on_the_meshes_and_plain_tensors_need_none(two):
    expected = [(["gloo:all_reduce"] * 3, [], 1)] * 2
    assert two.run(_collectives, 1) == two.run(_collectives, 50) == expected


def _stages(rank, gradients, options):
    params = {name: parameter(values) for name, values in gradients[rank].items()}
    clip = options.pop("clip", 1.0)
    report = gg.Clipper(clip, pipeline_group=dist.group.WORLD, on_nonfinite="skip", **options)(
        params
    )
    return report.as_dict(), [x for p in params.values() for x in p.grad.tolist()]


@pytest.mark.parametrize(
    ("gradients", "options", "norms", "after"),
    [
        ([{"a": [3.0]}, {"b": [4.0]}], {}, {"a": 3, "b": 4}, [[0.6], [0.8]]),
        ([{"w": [3.0]}, {"w": [4.0]}], {}, {"stage0.w": 3, "stage1.w": 4}, [[0.6], [0.8]]),
        ([{"a": [3.0, 4.0]}, {}], {}, {"a": 5}, [[0.6, 0.8], []]),
        ([{"w": [3.0, 4.0]}] * 2, {"tied": ["w"]}, {"w": 5}, [[0.6, 0.8]] * 2),
        (
            [{"a": [3.0, 4.0]}, {"b": [3.0, 4.0]}],
            {"tied": [("a", "b")]},
            {"a": 5},
            [[0.6, 0.8]] * 2,
        ),
        ([{"a": [3.0]}, {"b": [4.0]}], {"clip": Value(1, only="b")}, {"a": 3, "b": 4}, [[3], [1]]),
        ([{"a": [3.0]}, {"b": [4.0]}], {"clip": AGC(3.5)}, {"a": 3, "b": 4}, [[3], [3.5]]),
        ([{"a": [3.0]}, {"b": [math.inf]}], {}, {"a": 3, "b": math.inf}, [[3], [math.inf]]),
    ],
)
def test_pipeline_stages(two, gradients, options, norms, after):
    (first, first_grads), (second, second_grads) = two.run(_stages, gradients, options)
    assert first == second
    assert first["tensor_norms"] == norms
    assert [first_grads, second_grads] == [close(values) for values in after]


def _an_unknown_tie(rank):
    clipper = gg.Clipper(1.0, pipeline_group=dist.group.WORLD, tied=["nowhere"] * (rank == 0))
    with pytest.raises(ValueError, match="'nowhere', which no stage has"):
        clipper({"w": parameter([1.0])})


def test_an_unknown_tie_is_an_error_on_every_stage(two):
    two.run(_an_unknown_tie)


def _sharded_stages(rank):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    param = spread([[1.0, 2.0, 2.0], [4.0, 0.0, 0.0]][rank // 2], grid["dp"], [Shard(0)])
    report = gg.Clipper(1.0, pipeline_group=grid.get_group("pp"))([param])
    return [report.norm, *full(param.grad).tolist()]


def test_sharded_pipeline_stages(four):
    assert (
        four.run(_sharded_stages) == [close([5, 0.2, 0.4, 0.4])] * 2 + [close([5, 0.8, 0, 0])] * 2
    )


def _pipelining(rank):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    whole, loss = network(), torch.nn.functional.mse_loss
    part = network()[:2] if rank == 0 else network()[2:]
    schedule = ScheduleGPipe(PipelineStage(part, rank, 2, torch.device("cpu")), 2, loss)
    clipper = gg.Clipper(0.1, pipeline_group=dist.group.WORLD)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in (whole, part)]
    for inputs, targets in batches([8] * 3):
        schedule.step(inputs) if rank == 0 else schedule.step(target=targets)
        loss(whole(inputs), targets).backward()
        expected = torch.nn.utils.get_total_norm([p.grad for p in whole.parameters()]).item()
        for p in whole.parameters():
            p.grad *= 0.1 / expected
        assert clipper(part).norm == close(expected)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(
        part.state_dict(), {k: whole.state_dict()[k] for k in part.state_dict()}
    )


def test_a_real_pipeline_schedule(two):
    two.run(_pipelining)


def _an_ordinary_clip(rank):
    grid = init_device_mesh("cpu", (2, 2))
    layouts = [[Shard(0), Shard(0)], [Shard(0), Replicate()], [Replicate(), Replicate()]]
    counted = []
    for clip in (gg.Clipper(1.0), lambda parameters: gg.clip_grad_norm_(parameters, 1.0)):
        parameters = [spread(torch.ones(4), grid, placements) for placements in layouts]
        with counting_collectives() as names:
            clip([*parameters, parameter([2.0])])
        counted += [len(names), full(parameters[0].grad)[0].item()]
    return counted


def test_an_ordinary_clip_takes_one_collective_for_each_axis(four):
    assert four.run(_an_ordinary_clip) == [close([2, 0.25] * 2)] * 4


def _copies_that_differ(rank, columns):
    sharded = spread([3.0, 0.0], init_device_mesh("cpu", (2,)), [Shard(0)])
    with mock.patch("gradgate.torch._gradients.norms._MAX_COPY_COLUMNS", columns):
        return gg.Clipper(None)([sharded, parameter([[1.0], [4.0]][rank])]).norm


@pytest.mark.parametrize("columns", [0, 100], ids=["two collectives", "one"])
def test_of_copies_that_differ_the_greatest_counts(two, columns):
    assert two.run(_copies_that_differ, columns) == [5, 5]


def _every_magnitude(rank):
    mesh = init_device_mesh("cpu", (2,))
    for exponent in [-1020, -601, -302, -301, -300, 0, 298, 299, 600, 1020]:
        values = torch.tensor([3.0, 4.0], dtype=torch.float64) * 2.0**exponent
        report = gg.Clipper(None)([spread(values, mesh, [Shard(0)])])
        assert report.norm == close(5 * 2.0**exponent, 1e-12)
    beyond = spread(torch.full((4,), 1.7e308, dtype=torch.float64), mesh, [Shard(0)])
    assert gg.Clipper(1.0)([beyond]).norm == math.inf
    assert full(beyond.grad).tolist() == close([0.5] * 4, 1e-12)


def test_norms_of_every_magnitude_cross_ranks(two):
    two.run(_every_magnitude)
