"""The checker only watches: what it leaves behind, what it costs, and what it says it missed."""

import copy
import functools
import gc
import inspect
import pickle
import runpy
import sys
import threading
import tracemalloc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.corpus import LOOPS, findings_of, kit
from support.programs import ROOT, run_python
from torch import nn
from torch.optim import optimizer as hooks

import gradgate.torch
from gradgate.torch import check
from gradgate.torch._watch import private


def train(model, optimizer, data, window=1, loss_of=kit.loss_of, clears=True):
    for batches in kit.windows(data, window):
        for batch in batches:
            (loss_of(model, batch) / window).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        if clears:
            optimizer.zero_grad()


def codes(findings):
    assert "failed" not in str(findings)
    return [finding.code for finding in findings]


def state_of_torch():
    scaler = torch.amp.GradScaler
    functions = [torch.autograd.backward, torch.utils.swap_tensors, scaler.scale, scaler.step]
    functions += [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_, scaler.unscale_]
    functions += [nn.Module.train, torch.optim.Optimizer.__init__, private.NEXT_BATCH]
    functions = [inspect.unwrap(f) for f in (*functions, gradgate.torch.clip_grad_norm_)]
    return (
        [
            (f, f.__code__, [name for name in f.__globals__ if "gradgate_check" in name])
            for f in functions
        ],
        "grad" in vars(nn.Parameter),
        list(hooks._global_optimizer_pre_hooks),
        list(hooks._global_optimizer_post_hooks),
    )


def test_everything_is_put_back_after_an_error_in_mid_window():
    before, (model, optimizer) = state_of_torch(), kit.start()

    def fail():
        with check():
            train(model, optimizer, kit.batches())
            kit.loss_of(model, kit.batches()[0]).backward()
            assert state_of_torch() != before
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert state_of_torch() == before
    gc.collect()
    assert all(not vars(p) and not weakref.getweakrefcount(p) for p in model.parameters())


def test_nothing_refers_to_the_parameters_afterwards():
    model, optimizer = kit.start()
    gc.disable()
    try:
        with check():
            train(model, optimizer, kit.batches())
        assert not any(map(weakref.getweakrefcount, model.parameters()))
    finally:
        gc.enable()


def test_checks_nest():
    before = state_of_torch()
    with check() as outer, check() as inner:
        LOOPS["clip_after_the_step"].run()
    assert codes(outer) == codes(inner) == ["clip-after-step"]
    assert state_of_torch() == before


def test_a_check_that_begins_in_mid_window_and_mid_run():
    model, optimizer = kit.start()
    train(model, optimizer, kit.batches())
    with check() as findings:
        train(model, optimizer, kit.batches(), 4)
    assert (findings, findings.updates) == ([], 3)
    (kit.loss_of(model, kit.batches()[0]) / 4).backward()
    with check() as findings:
        for batch in kit.batches([8] * 3):
            (kit.loss_of(model, batch) / 4).backward()
        optimizer.step()
        optimizer.zero_grad()
        train(model, optimizer, kit.batches(), 4)
    assert findings == []


def test_the_intercepted_functions_keep_their_signatures_results_and_errors():
    weight = nn.Parameter(torch.zeros(2))
    signature = inspect.signature(torch.autograd.backward)
    with check() as findings:
        assert inspect.signature(torch.autograd.backward) == signature
        torch.autograd.backward(tensors=iter([weight @ torch.tensor([3.0, 4.0])]))
        assert nn.utils.clip_grad_norm_(max_norm="1", parameters=iter([weight])) == 5
        assert weight.grad.tolist() == pytest.approx([0.6, 0.8])
        with pytest.raises(TypeError, match="max_norm"):
            nn.utils.clip_grad_norm_([weight])
        with pytest.raises(RuntimeError, match="scalar outputs"):
            (weight * 2).backward()
        with pytest.raises(RuntimeError, match="does not require grad"):
            torch.ones(()).backward()
        LOOPS["no_zero_grad"].run()
    assert codes(findings) == ["stale-gradients"]


def test_a_watched_model_can_be_copied_pickled_and_swapped():
    model, optimizer = kit.start()
    with check() as findings:
        train(model, optimizer, kit.batches())
        kit.loss_of(model, kit.batches()[0]).backward()
        assert torch.equal(pickle.loads(pickle.dumps(model))[0].bias, copy.deepcopy(model)[0].bias)
        del model[0].bias.grad
        assert model[0].bias.grad is None
        torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.ones(16)))
        train(model, optimizer, kit.batches())
    assert codes(findings) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_finished_model_is_freed(dtype):
    model, optimizer = kit.start()
    data, weight = (
        [(x.to(dtype), y) for x, y in kit.batches()],
        weakref.ref(model.to(dtype)[0].weight),
    )
    with check():
        train(model, optimizer, data)
        del model, optimizer
        gc.collect()
        assert weight() is None


@pytest.mark.parametrize("clears", [True, False])
def test_memory_stays_flat(clears, monkeypatch):
    monkeypatch.setattr("gradgate.torch._watch.ledger.LONGEST_WINDOW", 8)
    model, optimizer = kit.start()
    data, sizes = kit.batches(kit.UNEVEN * 4), []
    ours = [tracemalloc.Filter(True, "*/gradgate/*")]
    with check():
        train(model, optimizer, data[:4], 2, clears=clears)
        tracemalloc.start()
        for _ in range(3):
            train(model, optimizer, data, 2, clears=clears)
            gc.collect()
            getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
            sizes.append(
                sum(t.size for t in tracemalloc.take_snapshot().filter_traces(ours).traces)
            )
        tracemalloc.stop()
    assert sizes[2] - sizes[1] < 1000  # in 24 updates, where one pass takes 500 bytes


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
def test_a_scripted_model_has_not_lost_the_parameters_that_it_does_not_use():
    model = kit.mlp()
    model[0].spare = nn.Parameter(torch.ones(2))
    model = torch.jit.script(model)
    gc.collect()
    with check() as findings:
        train(model, torch.optim.SGD(model.parameters()), kit.batches())
    assert codes(findings) == []


def fail(*_):
    raise ZeroDivisionError("on purpose")


def test_a_check_that_fails_leaves_the_others_and_the_run(monkeypatch):
    monkeypatch.setattr("gradgate.torch._check.checks.UnevenWeights.after_step", fail)
    findings, _ = findings_of("no_zero_grad")
    assert [finding.code for finding in findings] == ["stale-gradients"]
    assert "uneven-weights (gradgate failed with ZeroDivisionError" in str(findings)


@pytest.mark.parametrize(
    "part", ["graph.walk", "graph._by_class", "ledger.Ledger.accept", "watcher.gradient_norms"]
)
def test_a_watcher_that_fails_leaves_the_run(monkeypatch, part):
    before, (_, expected) = state_of_torch(), findings_of("scaler_skips")
    monkeypatch.setattr(f"gradgate.torch._watch.{part}", fail)
    findings, model = findings_of("scaler_skips")
    assert torch.equal(model[0].weight, expected[0].weight)
    assert findings == []
    assert "gradgate failed with ZeroDivisionError" in str(findings)
    assert "no torch.optim.Optimizer" not in str(findings)
    assert state_of_torch() == before


def test_a_function_that_cannot_be_intercepted_leaves_the_run(monkeypatch):
    before = state_of_torch()
    with monkeypatch.context() as patch:
        patch.setattr(nn.utils, "clip_grad_value_", functools.partial(nn.utils.clip_grad_value_))
        findings, _ = findings_of("no_zero_grad")
    assert (findings, findings.updates) == ([], 12)
    assert "gradgate failed with AttributeError" in str(findings)
    assert state_of_torch() == before


def test_the_summary_says_what_was_not_checked():
    def unknown(model, batch):
        return model(batch[0]).logsumexp((0, 1))

    with check() as findings:
        train(*kit.start(), kit.batches(kit.UNEVEN), 4, unknown)
    assert findings == []
    assert "Not checked: uneven-weights (a loss that is not recognised" in str(findings)
    assert findings_of("plain")[0].unchecked == {}
    assert findings_of("growing_window")[0].unchecked == {}
    with check() as findings:
        pass
    assert "no torch.optim.Optimizer stepped" in str(findings)


@pytest.mark.parametrize("starts_late", [False, True])
def test_the_summary_names_an_optimizer_that_never_stepped(starts_late):
    model = kit.mlp()
    body, head = (torch.optim.Adam(model[i].parameters()) for i in (0, 2))
    with check() as findings:
        train(model, body, kit.batches())
        if starts_late:
            head.zero_grad()
            train(model, head, kit.batches([8]))
    reason = "the optimizer that holds '2.bias', '2.weight' never stepped"
    assert codes(findings) == []
    assert findings.unchecked == ({} if starts_late else {"untrained-parameters": reason})


def test_one_thread_is_watched_and_several_are_not():
    with check() as findings:
        thread = threading.Thread(target=LOOPS["no_zero_grad"].run)
        thread.start()
        thread.join()
    assert codes(findings) == ["stale-gradients"]
    with check() as findings:
        LOOPS["plain"].run()
        thread = threading.Thread(target=LOOPS["plain"].run)
        thread.start()
        thread.join()
    assert "several threads" in str(findings)


@given(
    counts=st.lists(st.integers(1, 20), min_size=2, max_size=4),
    scale=st.sampled_from([1.0, 3.0, 1024.0]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    right=st.booleans(),
)
def test_a_window_is_found_uneven_exactly_if_its_targets_weigh_differently(
    counts, scale, reduction, right
):
    model, optimizer = kit.start()
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    with check() as findings:
        for count, batch in zip(counts, kit.padded(counts), strict=True):
            loss = kit.loss_of(model, batch, reduction=reduction)
            mean = loss if reduction == "mean" else loss.sum() / count
            scaler.scale(mean * (count / sum(counts) if right else 1 / len(counts))).backward()
        scaler.step(optimizer)
    uneven = not right and max(counts) >= 1.1 * min(counts)
    assert codes(findings) == ["uneven-weights"] * uneven


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    ("shapes", "counts"),
    [
        ([(2, 3), (2, 9)], "6 and 18"),
        ([(2, 3, 3), (2, 9, 9)], None),
        ([(2, 3, 3, 3), (2, 5, 5, 5)], None),
        ([(2, 3, 3), (5, 3, 3)], "2 and 5"),
    ],
)
def test_cross_entropy_counts_each_token_and_each_image(shapes, counts, reduction):
    weight = nn.Parameter(torch.ones(()))
    with check() as findings:
        for rows, *rest in shapes:
            batch = torch.randn(rows, 4, *rest), torch.randint(4, (rows, *rest))
            (kit.loss_of(weight.mul, batch, reduction=reduction).mean() / 2).backward()
        torch.optim.SGD([weight]).step()
    assert codes(findings) == ["uneven-weights"] * bool(counts)
    assert not counts or f"means over {counts}." in findings[0].message


def test_a_float16_weight_that_was_infinite_all_along_is_not_blamed_on_the_step():
    weight = nn.Parameter(torch.tensor([1.0, -torch.inf], dtype=torch.float16))
    with check() as findings:
        weight.sum().backward()
        torch.optim.Adam([weight]).step()
    assert (codes(findings), findings.updates) == ([], 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_other_dtypes_and_empty_tensors(dtype):
    weights = [nn.Parameter(torch.ones(size, dtype=dtype)) for size in (3, 0)]
    optimizer = torch.optim.SGD(weights, 0.1)
    with check() as findings:
        for _ in range(3):
            torch.cat(weights).abs().mean().backward()
            optimizer.step()
    assert codes(findings) == ["stale-gradients"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from PyTorch's own modules
@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")  # PyTorch's recording one
@pytest.mark.parametrize("clears", [True, False])
@pytest.mark.parametrize("part", ["model", "clip", "step", "all"])
def test_compiled_loops_keep_their_graphs(part, clears):
    from torch._dynamo.testing import AotEagerAndRecordGraphs

    def run():
        torch._dynamo.reset()
        torch.manual_seed(0)
        backend, (model, optimizer) = AotEagerAndRecordGraphs(), kit.start()

        def compiled(name, function, **options):
            return torch.compile(function, backend=backend, **options) if name == part else function

        forward = compiled("model", model, fullgraph=True)
        clip = compiled("clip", lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        step = compiled("step", optimizer.step)

        def update(window):
            for batch in window:
                (kit.loss_of(forward, batch) / 2).backward()
            clip()
            step()
            if clears:
                optimizer.zero_grad()

        update = compiled("all", update)
        for window in kit.windows(kit.batches(), 2):
            update(window)
        return model[0].weight.tolist(), [len(graph.graph.nodes) for graph in backend.graphs]

    with check() as findings:
        watched = run()
    assert watched == run()
    assert (codes(findings), findings.updates) == ([] if clears else ["stale-gradients"], 6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from PyTorch's own modules
def test_a_compiled_function_may_switch_modes():
    model, optimizer = kit.start()

    @torch.compile(backend="eager", fullgraph=True)
    def loss_of(model, batch):
        return kit.loss_of(model.train(), batch)

    with check() as findings:
        train(model, optimizer, kit.batches([8] * 3), 1, loss_of)
    assert (codes(findings), findings.updates) == ([], 3)


def test_the_compiler_is_not_imported_until_something_trains():
    program = """
        import sys, torch, gradgate.torch
        with gradgate.torch.check():
            torch.nn.Linear(1, 1).eval()
        print("torch._dynamo" in sys.modules)
    """
    assert run_python(program) == "False\n"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # the hosts' advice on workers, devices and the like
@pytest.mark.parametrize("name", ["accelerate_loop", "lightning_trainer", "transformers_trainer"])
def test_our_own_examples_get_no_finding(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name])
    with check() as findings:
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert (findings, findings.unchecked) == ([], {})
    assert findings.updates
