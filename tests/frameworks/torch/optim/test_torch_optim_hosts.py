"""The optimizers among PyTorch's other parts and on its devices, and LAMB beside others'."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.devices import Operators
from support.optimizers import (
    CASES,
    assert_equal,
    assert_near,
    cases,
    clip_plainly,
    doubles,
    each_kind,
    give,
    parameters,
    snapshot,
)
from support.reference import close

import gradgate
from gradgate.torch import optim
from gradgate.torch._kernels import native


@cases("nesterov", "adamw", "lamb")
@pytest.mark.parametrize("lr", [float, torch.tensor])
def test_a_scheduler_moves_the_rate_and_the_momentum(path, case, lr):
    own = parameters()
    copies = doubles(own)
    both = case.ours(own, lr=lr(0.1)), case.theirs(copies)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, 0.2, total_steps=7) for o in both]
    for step in range(6):
        give(step, own, copies)
        for stepping in (*both, *schedulers):
            stepping.step()
    assert_near(own, copies)


def test_a_closure_and_hooks_run_once_and_see_the_raw_gradients():
    own = torch.nn.Parameter(torch.zeros(2))
    optim.Adam([own])  # the parent class gets its hooks first
    ours, seen = optim.AdamW([own], lr=1, eps=1, clip=1.0), []
    ours.register_step_pre_hook(lambda *_: seen.append(own.grad))
    ours.register_step_post_hook(lambda o, *_: seen.append((own.grad.tolist(), o.report.norm)))

    def closure():
        loss = own @ torch.tensor([3.0, 4.0]) + 7
        loss.backward()
        return loss

    with torch.no_grad():
        assert ours.step(closure) == 7
    assert seen == [None, ([3, 4], 5)]
    assert own.tolist() == close([-0.6 / 1.6, -0.8 / 1.8])


def test_autograd_learns_of_the_write(path):
    own = parameters([(3,)])
    loss = own[0].square().sum()
    give(0, own)
    optim.SGD(own).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_no_gradients_no_state(path):
    ours = optim.Lamb(parameters(), clip=1.0)
    ours.step()
    assert (ours.report.norm, ours.report.skipped, dict(ours.state)) == (0, False, {})


def test_swapped_parameters_and_weights_are_followed(path):
    old, new = parameters([(2,), (3,)])
    ours = optim.SGD([old], lr=1)
    give(0, [old, new])
    ours.step()
    ours.param_groups[0]["params"][0] = new
    new.data = torch.zeros(3)
    ours.step()
    assert_equal([new], [-new.grad])


def test_a_compiled_function_may_call_step():
    own, copies = parameters(), parameters()
    ours, eager = optim.AdamW(own, clip=1.0), optim.AdamW(copies, clip=1.0)
    compiled = torch.compile(lambda: ours.step(), backend="eager")
    for step in range(2):
        give(step, own, copies)
        compiled()
        eager.step()
    assert_equal(own, copies)


def scaled_backward(scaler, own, copies, step, spoil=1.0):
    give(step, copies)
    loss = sum((p * c.grad.to(p.dtype)).sum() for p, c in zip(own, copies, strict=True))
    scaler.scale(loss * spoil).backward()


@each_kind
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("clip", [2.0, [gradgate.Value(100), 2.0]], ids=["norm", "value"])
def test_with_a_grad_scaler(torch_path, case, unscale_first, clip):
    own = parameters()
    copies = doubles(own)
    ours, theirs = case.ours(own, clip=clip), case.theirs(copies)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step, spoil in enumerate([math.inf, 1, 1]):
        ours.zero_grad()
        scaled_backward(scaler, own, copies, step, spoil)
        if unscale_first:
            scaler.unscale_(ours)
        found = [p.grad.clone() for p in own]
        scaler.step(ours)
        scaler.update()
        assert ours.report.reason == (None if step else "nonfinite")
        if step:
            assert ours.report.norm == close(clip_plainly(copies, 2.0))
            theirs.step()
        if clip == 2.0 or not step:
            assert_equal([p.grad for p in own], found)
        assert_near(own, copies)
    assert scaler.get_scale() == 512


def test_an_overflow_that_only_the_scaler_saw_is_a_skip(path):
    own = parameters()
    ours, scaler = optim.AdamW(own, clip=gradgate.AutoClip()), torch.amp.GradScaler("cpu")
    rules = ours.state_dict()["param_groups"][0]["gradgate"]["rules"]
    scaled_backward(scaler, own, doubles(own), 0, math.inf)
    scaler.unscale_(ours)
    torch.nn.utils.clip_grad_value_(own, 1.0)
    before = snapshot(ours)
    scaler.step(ours)
    assert (ours.report.skipped, ours.report.reason) == (True, "nonfinite")
    assert_equal(snapshot(ours), before)
    assert ours.state_dict()["param_groups"][0]["gradgate"]["rules"] == rules


def test_float16_gradients_are_unscaled_in_float32(path):
    own = torch.nn.Parameter(torch.zeros(1, dtype=torch.float16))
    ours, scaler = optim.SGD([own], lr=2**30), torch.amp.GradScaler("cpu", init_scale=2**20)
    scaler.scale(own.float().sum() * 2**-30).backward()
    scaler.step(ours)
    assert own.item() == -1


def on_meta(shapes, dtype=torch.float32):
    own = [torch.nn.Parameter(torch.ones(s, dtype=dtype, device="meta")) for s in shapes]
    for p in own:
        p.grad = torch.ones_like(p)
    return own


@cases()
def test_no_device_value_is_read(case):
    """Any read of a tensor on the meta device raises."""
    own = on_meta([(3, 4), (), (0,), (3, 1 << 21)]) + on_meta([(5,)], torch.bfloat16)
    own += on_meta([(2,)], torch.complex64)
    rules = [gradgate.SkipSpikes(), gradgate.TensorNorm(1.0), 1.0]
    ours = case.ours(own, clip=rules, kahan=True, lr=torch.ones((), device="meta"))
    ours.step()
    ours.grad_scale, ours.found_inf = torch.ones(2, device="meta")
    ours.step()
    assert all(value.is_meta for state in ours.state.values() for value in state.values())
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        ours.report.as_dict()


def test_a_loaded_count_moves_to_its_parameters_device():
    own, elsewhere = parameters([(2,)]), on_meta([(2,)])
    theirs, ours = torch.optim.Adam(own), optim.Adam(elsewhere)
    give(0, own)
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    ours.step()
    assert ours.state[elsewhere[0]]["step"].is_meta


@each_kind
def test_an_accelerator_gets_a_fixed_number_of_operators(case):
    counts = []
    for tensors in (2, 30):
        ours = case.ours(on_meta([(3, 2)] * tensors), clip=1.0)
        ours.step()
        with Operators() as operators:
            ours.step()
        counts.append(sum(not name.startswith("view") for name in operators.names))
    assert counts[0] == counts[1]


@each_kind
def test_no_full_size_copy_and_no_float64_where_the_device_has_none(torch_path, case):
    own = parameters([(1100, 1024)], torch.bfloat16)
    ours = case.ours(own, clip=1.0, kahan=True)
    give(0, own)
    ours.step()
    with Operators() as operators:
        ours.step()
    assert all(made.numel() <= own[0].numel() / 8 for made in operators.made)
    if torch_path in ("avx2", "baseline"):
        assert all(made.numel() <= 1 for made in operators.made)
    if torch_path == "no-float64":
        assert torch.float64 not in {made.dtype for made in operators.made}


def test_a_pytorch_without_the_exchange_api(monkeypatch):
    monkeypatch.setenv("GRADGATE_KERNELS", "native")
    results = []
    for has in (True, False):
        monkeypatch.setattr(native, "_HAS_EXCHANGE_API", has and native._HAS_EXCHANGE_API)
        own = parameters() + parameters(dtype=torch.bfloat16)
        ours = CASES["lamb"].ours(own, clip=1.0, kahan=True)
        give(0, own)
        ours.step()
        results.append(snapshot(ours))
    assert_equal(*results)


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        ("SGD", {"lr": -1}, ValueError, "lr must be 0 or more"),
        ("SGD", {"lr": "1e-3"}, TypeError, "lr must be a number"),
        ("SGD", {"lr": torch.ones(2)}, ValueError, "one element"),
        ("SGD", {"momentum": -1}, ValueError, "momentum must be 0 or more"),
        ("SGD", {"nesterov": True}, ValueError, "needs a momentum"),
        ("SGD", {"differentiable": True}, ValueError, "Use PyTorch's optimizer"),
        ("Adam", {"betas": (0.9, 1.0)}, ValueError, r"betas\[1\] must be"),
        ("Adam", {"betas": 0.9}, ValueError, "two numbers"),
        ("AdamW", {"eps": math.nan}, ValueError, "eps is NaN"),
        ("Lamb", {"weight_decay": -0.1}, ValueError, "weight_decay must be 0 or more"),
        ("Lamb", {"clip": 0}, ValueError, "clip"),
    ],
)
def test_bad_options_are_refused_in_a_group_too(kind, options, error, message):
    with pytest.raises(error, match=message):
        getattr(optim, kind)(parameters(), **options)
    with pytest.raises(error, match=message):
        getattr(optim, kind)([{"params": parameters(), **options}])


def test_patterns_match_the_names_that_the_optimizer_was_given():
    model = torch.nn.Linear(1, 1)
    for p in model.parameters():
        p.data.zero_()
        p.grad = torch.full_like(p, 4)
    rule = gradgate.GlobalNorm(1.0, only="bias")
    with pytest.raises(ValueError, match="matches no parameter"):
        optim.SGD(model.parameters(), clip=rule).step()
    optim.SGD(model.named_parameters(), lr=1, clip=rule).step()
    assert (model.weight.item(), model.bias.item()) == (-4, -1)


@cases("adam", "lamb")
def test_sparse_gradients_are_refused_by_name(case):
    model = torch.nn.ModuleDict({"table": torch.nn.Embedding(3, 2, sparse=True)})
    model.table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match=r"sparse gradients.*'table\.weight'"):
        case.ours(model.named_parameters(), clip=gradgate.Value(0.1)).step()
    assert model.table.weight.grad.to_dense().max() == 1


def test_a_lazily_conjugated_parameter_is_refused_by_name(path):
    own = torch.nn.Parameter(torch.ones(2, dtype=torch.complex64).conj())
    own.grad = torch.ones(2, dtype=torch.complex64)
    with pytest.raises(TypeError, match="Parameter 'phase' is"):
        optim.SGD([("phase", own)]).step()


@pytest.mark.filterwarnings("ignore:FSDP is switching", "ignore:.*NO_SHARD")
def test_lamb_refuses_fsdp1s_shards(monkeypatch):
    from torch.distributed.fsdp import FullyShardedDataParallel

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=torch.device("cpu"))
        with pytest.raises(ValueError, match="Use fully_shard"):
            optim.Lamb(model.parameters())
    finally:
        dist.destroy_process_group()


def lamb_steps(decay, always_adapt):
    """The first weights, each step's gradients and the last weights, as NumPy arrays."""
    own = parameters([(5, 7), (9,), (3,)])
    own[2].data.zero_()
    start, gradients = [p.detach().numpy().copy() for p in own], []
    ours = optim.Lamb(own, lr=0.05, weight_decay=decay, always_adapt=always_adapt, clip=2.0)
    for step in range(5):
        give(step, own)
        gradients.append([p.grad.numpy() for p in own])
        ours.step()
    return start, gradients, own


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("decay", "always_adapt"), [(0.01, False), (0.0, False), (0.0, True)])
def test_lamb_is_paddles(decay, always_adapt):
    import paddle

    start, gradients, ours = lamb_steps(decay, always_adapt)
    theirs = [paddle.create_parameter(w.shape, "float32") for w in start]
    for p, weights in zip(theirs, start, strict=True):
        p.set_value(weights)
    clip = paddle.nn.ClipGradByGlobalNorm(2.0)
    lamb = paddle.optimizer.Lamb(
        0.05, decay, parameters=theirs, grad_clip=clip, always_adapt=always_adapt
    )
    for own in gradients:
        sum((p * paddle.to_tensor(g)).sum() for p, g in zip(theirs, own, strict=True)).backward()
        lamb.step()
        lamb.clear_grad()
    assert_near(ours, [torch.tensor(p.numpy()) for p in theirs])


@pytest.mark.slow
@pytest.mark.parametrize("decay", [0.01, 0.0])
def test_lamb_is_optaxs_which_always_adapts(decay):
    import optax

    weights, gradients, ours = lamb_steps(decay, True)
    lamb = optax.chain(optax.clip_by_global_norm(2.0), optax.lamb(0.05, weight_decay=decay))
    state = lamb.init(weights)
    for own in gradients:
        updates, state = lamb.update(own, state, weights)
        weights = optax.apply_updates(weights, updates)
    assert_near(ours, [torch.tensor(np.array(w)) for w in weights])
