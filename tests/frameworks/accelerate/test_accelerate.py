"""Gate on what `accelerator.prepare` returns, in one process and under DDP."""

import os
import sys
import warnings
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, DistributedType
from accelerate.state import AcceleratorState, GradientState
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ranks
from support.programs import run_example, run_python
from support.toy import Toy, batches, large_batch_step, network
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import gradgate
from gradgate.torch import Gate, optim

two = ranks.fixture(2)

LIMIT = 0.5


def forget():
    """Accelerate keeps its settings in singletons."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def _alone():
    yield
    forget()


def start(scale=None, loaders=None, **options):
    forget()
    if torch.distributed.is_initialized():
        os.environ.update(LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    config = DataLoaderConfiguration(**loaders or {})
    if scale is None:
        return Accelerator(cpu=True, dataloader_config=config, **options)
    # Accelerate makes neither a scaler nor an autocast for a CPU. This is its set-up elsewhere.
    accelerator = Accelerator(cpu=True, dataloader_config=config, mixed_precision="fp16", **options)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=2)
    accelerator.native_amp = True
    return accelerator


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def decay(optimizer):
    return LambdaLR(optimizer, lambda update: 1 / (1 + update))


def rows(count, dtype=torch.float64):
    return TensorDataset(*batches([count], dtype)[0])


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).tolist()


def reference(data, size, epochs=1, optimizer=sgd):
    """Plain PyTorch in float64, on one batch of `size` rows for each update."""
    model = network(torch.float64)
    optimizer = optimizer(model)
    scheduler, norms = decay(optimizer), []
    for _ in range(epochs):
        for batch in DataLoader(data, size):
            window = [[part.double() for part in batch]]
            norms.append(large_batch_step(model, optimizer, window, LIMIT)[1])
            scheduler.step()
    return weights(model), norms


def real_rows(accelerator, count):
    """The recipe of docs/accelerate.md."""
    state = accelerator.gradient_state
    if not state.end_of_dataloader or state.remainder <= 0:
        return count
    return min(max(state.remainder - accelerator.process_index * count, 0), count)


def feed(accelerator, gate, model, batch):
    inputs, targets = batch
    real = real_rows(accelerator, len(inputs))
    gate.backward((model(inputs) - targets).square().sum(1)[:real].mean(), weight=real)
    return gate.step()


def train(accelerator, data, size, accumulate, epochs=1, optimizer=sgd, dtype=torch.float64):
    model = network(dtype)
    optimizer = optimizer(model)
    prepared = accelerator.prepare(model, optimizer, DataLoader(data, size), decay(optimizer))
    model, optimizer, loader, scheduler = prepared
    assert isinstance(model, DistributedDataParallel) == (accelerator.num_processes > 1)
    gate = Gate(model, optimizer, clip=LIMIT, accumulate=accumulate, scheduler=scheduler)
    steps = [feed(accelerator, gate, model, b) for _ in range(epochs) for b in gate.epoch(loader)]
    assert scheduler.scheduler.last_epoch == gate.updates == gate.total_updates(len(loader), epochs)
    return weights(model), [report.norm for report in steps if report]


def assert_same_run(ours, expected, tolerance=1e-12):
    assert ours[0] == pytest.approx(expected[0], abs=tolerance)
    assert ours[1] == pytest.approx(expected[1], rel=tolerance)


def prepared_toy(accelerator, size=1):
    toy = Toy(size)
    optimizer = torch.optim.SGD(toy.parameters(), lr=1)
    return toy, *accelerator.prepare(toy, optimizer, LambdaLR(optimizer, lambda update: 1))


@settings(max_examples=15)
@given(count=st.integers(1, 20), size=st.integers(1, 5), accumulate=st.integers(1, 4))
def test_a_prepared_run_equals_the_large_batch(count, size, accumulate):
    ours = train(start(), rows(count), size, accumulate, epochs=2)
    assert_same_run(ours, reference(rows(count), size * accumulate, epochs=2))


def test_a_prepared_optimizer_of_ours_takes_the_factor_in_its_step():
    seen = []

    def ours(model):
        optimizer = optim.AdamW(model.parameters(), lr=0.01)
        optimizer.register_step_post_hook(lambda *_: seen.append(optimizer.report.norm))
        return optimizer

    run = train(start(), rows(11), 2, 2, optimizer=ours)
    theirs = reference(rows(11), 4, optimizer=lambda m: torch.optim.AdamW(m.parameters(), lr=0.01))
    assert_same_run(run, theirs)
    assert seen == run[1]  # the gate's report, and no measurement of its own


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({"mixed_precision": "bf16"}, torch.bfloat16), ({"scale": 256.0}, torch.float16)],
)
def test_mixed_precision_follows_the_float64_run(options, dtype):
    seen, data = set(), rows(11, torch.float32)

    def spying(model):
        model[0].register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
        return sgd(model)

    ours = train(start(**options), data, 2, 2, optimizer=spying, dtype=torch.float32)
    assert seen == {dtype}
    assert_same_run(ours, reference(data, 4), tolerance=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("passed", [False, True])
def test_accelerates_scaler_unscales_once_and_an_overflow_changes_only_the_scale(passed):
    accelerator = start(scale=1024.0)
    toy, model, optimizer, scheduler = prepared_toy(accelerator)
    scaler = accelerator.scaler if passed else None
    gate, seen = Gate(model, optimizer, scheduler=scheduler, scaler=scaler), []
    for gradient in (3.0, 1e36, 2.0, 1.0, 1.0):
        gate.backward(model([gradient]))
        report = gate.step()
        assert accelerator.optimizer_step_was_skipped == report.skipped
        seen.append((toy.w.item(), report.loss_scale, scheduler.scheduler.last_epoch))
    assert seen == [(-3, 1024, 1), (-3, 1024, 1), (-5, 512, 2), (-6, 512, 3), (-7, 1024, 4)]
    assert optimizer.scaler is accelerator.scaler


def test_a_scaler_of_ones_own_is_used_where_accelerate_has_none():
    toy, model, optimizer, _ = prepared_toy(start())
    gate = Gate(model, optimizer, scaler=torch.amp.GradScaler("cpu", init_scale=8.0))
    gate.backward(model([3.0]))
    assert (gate.step().loss_scale, toy.w.item()) == (8, -3)


def test_a_scheduler_built_on_the_prepared_optimizer_sees_it_step():
    toy, model, optimizer, _ = prepared_toy(start())
    gate = Gate(model, optimizer, scheduler=decay(optimizer))  # or else torch warns of the order
    for _ in range(2):
        gate.backward(model([2.0]))
        gate.step()
    assert toy.w.item() == -3


def test_an_optimizer_step_that_is_left_in_the_loop_moves_no_weight():
    toy, model, optimizer, _ = prepared_toy(start())
    gate = Gate(model, optimizer, accumulate=2)

    def window():
        for gradient in (1.0, 3.0):
            gate.backward(model([gradient]))
            optimizer.step()
            gate.step()

    with pytest.warns(UserWarning, match=r"Remove optimizer\.step"):
        window()
    assert toy.w.item() == -2


def test_a_scheduler_step_that_is_left_in_the_loop_is_refused():
    _, model, optimizer, scheduler = prepared_toy(start())
    gate = Gate(model, optimizer, scheduler=scheduler)

    def loop():
        for _ in range(5):
            gate.backward(model([1.0]))
            gate.step()
            scheduler.step()

    with pytest.raises(RuntimeError, match=r"Remove scheduler\.step"):
        loop()


def test_accelerates_flag_for_accumulation_cannot_swallow_an_update():
    accelerator = start()
    toy, model, optimizer, scheduler = prepared_toy(accelerator)
    gate = Gate(model, optimizer, scheduler=scheduler)
    accelerator.sync_gradients = False
    gate.backward(model([2.0]))
    gate.step()
    assert (toy.w.item(), scheduler.scheduler.last_epoch) == (-2, 1)
    assert not accelerator.sync_gradients


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(1.0, 6.0))


class Misjudged(Stream):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length


@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
@pytest.mark.parametrize("dispatch", [False, True])
@pytest.mark.parametrize("stream", [Stream(), Misjudged(3), Misjudged(9)])
def test_a_prepared_stream_says_itself_which_batch_is_last(stream, dispatch):
    accelerator = start(loaders={"dispatch_batches": dispatch})
    toy, model, optimizer, _ = prepared_toy(accelerator)
    gate, seen = Gate(model, optimizer, accumulate=2), []
    for batch in gate.epoch(accelerator.prepare(DataLoader(stream))):
        gate.backward(model(batch))
        seen.append((accelerator.gradient_state.end_of_dataloader, gate.step() is not None))
    assert seen == [(False, False), (False, True), (False, False), (False, True), (True, True)]
    assert toy.w.item() == pytest.approx(-(1.5 + 3.5 + 5))


@pytest.mark.parametrize("accumulate", [1, 4])
def test_accumulating_twice_is_refused(accumulate, tmp_path):
    _, model, optimizer, _ = prepared_toy(start(gradient_accumulation_steps=4))
    with pytest.raises(ValueError, match=r"gradient_accumulation_steps=4.*twice.*accumulate=4"):
        Gate(model, optimizer, accumulate=accumulate, log=tmp_path / "run.jsonl")
    assert not list(tmp_path.iterdir())


def test_accumulation_that_is_switched_on_later_is_refused_before_the_update():
    accelerator = start()
    toy, model, optimizer, _ = prepared_toy(accelerator)
    gate = Gate(model, optimizer)
    accelerator.gradient_accumulation_steps = 2
    gate.backward(model([1.0]))
    with pytest.raises(ValueError, match="accumulated twice"):
        gate.step()
    assert toy.w.item() == 0


@pytest.mark.parametrize(
    ("path", "name"),
    [
        *(("optimizer", n) for n in ("_is_overflow", "scaler", "accelerator_state")),
        *(("optimizer.gradient_state", n) for n in ("sync_gradients", "num_steps")),
        *(("scheduler", n) for n in ("step_with_optimizer", "split_batches")),
        ("module", "AcceleratedOptimizer"),
        ("loader", "end_of_dataloader"),
    ],
)
def test_a_missing_private_name_is_an_error_at_set_up(monkeypatch, path, name):
    accelerator = start()
    _, model, optimizer, scheduler = prepared_toy(accelerator)
    loader, module = accelerator.prepare(DataLoader([1.0])), sys.modules["accelerate.optimizer"]
    parts = SimpleNamespace(optimizer=optimizer, scheduler=scheduler, module=module, loader=loader)
    owner = attrgetter(path)(parts)
    monkeypatch.delattr(next(o for o in (owner, *type(owner).__mro__) if name in vars(o)), name)
    with pytest.raises(RuntimeError, match=rf"{name}, which Accelerate \d.* Accelerate 1\."):
        Gate(model, optimizer, scheduler=scheduler).epoch(loader)


def test_a_second_scaler_is_refused():
    _, model, optimizer, _ = prepared_toy(start(scale=8.0))
    with pytest.raises(ValueError, match=r"unscaled twice\. Leave scaler= out"):
        Gate(model, optimizer, scaler=torch.amp.GradScaler("cpu"))


def test_a_clip_by_accelerate_that_was_left_in_the_loop_is_refused_before_the_update():
    accelerator = start(scale=8.0)
    toy, model, optimizer, _ = prepared_toy(accelerator)
    gate = Gate(model, optimizer)
    gate.backward(model([1.0]))
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(RuntimeError, match=r"twice\. Remove accelerator\.clip_grad_norm_"):
        gate.step()
    assert toy.w.item() == 0


@pytest.mark.parametrize("engine", ["DEEPSPEED", "MEGATRON_LM", "XLA"])
def test_an_engine_that_keeps_the_gradients_is_refused(engine):
    accelerator = start()
    _, model, optimizer, _ = prepared_toy(accelerator)
    accelerator.state.distributed_type = DistributedType[engine]
    with pytest.raises(ValueError, match="Use DDP or FSDP"):
        Gate(model, optimizer)


def test_a_wrapper_does_not_hide_that_a_step_needs_an_argument():
    accelerator, toy = start(), Toy()
    with pytest.raises(TypeError, match=r"LBFGS\.step\(\) needs 'closure'"):
        Gate(toy, accelerator.prepare(torch.optim.LBFGS(toy.parameters())))
    optimizer = sgd(toy)
    optimizer, scheduler = accelerator.prepare(optimizer, ReduceLROnPlateau(optimizer))
    with pytest.raises(TypeError, match=r"ReduceLROnPlateau\.step\(\) needs 'metrics'"):
        Gate(toy, optimizer, scheduler=scheduler)


def resumable(folder, save_after=None, resume=None):
    """Two shuffled epochs under a scaler and a rule with state: saving on the way, or resuming."""
    options = {"step_scheduler_with_optimizer": False, "loaders": {"use_seedable_sampler": True}}
    accelerator, model = start(scale=4.0, **options), network()
    optimizer, loader = sgd(model), DataLoader(rows(19, torch.float32), 2, shuffle=True)
    prepared = accelerator.prepare(model, optimizer, loader, decay(optimizer))
    model, optimizer, loader, scheduler = prepared
    gate = Gate(model, optimizer, clip=gradgate.AutoClip(30), accumulate=2, scheduler=scheduler)
    accelerator.register_for_checkpointing(gate)
    if resume:
        accelerator.load_state(folder)
        assert gate.batches > len(loader)
    for epoch in range(gate.epochs, 2):
        loader.set_epoch(epoch)
        source = loader
        if resume == "positioned":
            source = accelerator.skip_first_batches(loader, gate.batches % len(loader))
            source.set_epoch(epoch)  # which Accelerate 1.10 does not pass on
        for batch in gate.epoch(source, resume=resume):
            feed(accelerator, gate, model, batch)
            if gate.batches == save_after:
                accelerator.save_state(folder)
                accelerator.wait_for_everyone()
    return weights(model), gate.state_dict(), accelerator.scaler.state_dict()


@pytest.mark.parametrize("resume", ["skip", "positioned"])
def test_load_state_resumes_exactly_in_the_middle_of_a_window(resume, tmp_path):
    assert resumable(tmp_path, save_after=13) == resumable(tmp_path, resume=resume)


def test_a_gate_does_not_import_accelerate():
    run_python("""
        import sys, torch
        from gradgate.torch import Gate
        model = torch.nn.Linear(1, 1)
        gate = Gate(model, torch.optim.SGD(model.parameters()))
        for batch in gate.epoch([torch.ones(1)]):
            gate.backward(model(batch).sum())
            gate.step()
        assert gate.updates == 1 and "accelerate" not in sys.modules
    """)


@pytest.mark.slow
def test_the_example_learns():
    first, *_, last = (line.split() for line in run_example("accelerate_loop.py").splitlines())
    assert float(last[3]) < float(first[3]) / 10
    assert last[-2:] == ["203", "rows"]


def _train(rank, count, size, loaders):
    accelerator = start(step_scheduler_with_optimizer=False, loaders=loaders)
    return train(accelerator, rows(count), size, accumulate=2, epochs=2)


# The last pair of batches has 6, 1, 3 and 4 real rows of 6: the loader pads the rest.
@pytest.mark.parametrize("count", [18, 13, 15, 16])
@pytest.mark.parametrize(
    ("size", "loaders"), [(3, {}), (6, {"split_batches": True}), (3, {"dispatch_batches": True})]
)
def test_two_ranks_equal_the_large_batch_with_the_padding_left_out(two, count, size, loaders):
    first, second = two.run(_train, count, size, loaders)
    assert first == second
    assert_same_run(first, reference(rows(count), 12, epochs=2))


def _unpadded(rank, count, size, split):
    try:
        return _train(rank, count, size, {"even_batches": False, "split_batches": split})
    except ValueError as error:
        return str(error)


@pytest.mark.parametrize(("size", "split"), [(3, False), (6, True)])
def test_without_padding_ranks_need_the_same_number_of_batches(two, size, split):
    for message in two.run(_unpadded, 15, size, split):
        assert "even_batches=False" in message
    for run in two.run(_unpadded, 18, size, split):
        assert_same_run(run, reference(rows(18), 12, epochs=2))


def _default_scheduler(rank):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = train(start(), rows(18), 3, accumulate=2)
    return run, [str(warning.message) for warning in caught]


def test_a_prepared_scheduler_steps_once_an_update_and_not_once_a_process(two):
    for run, messages in two.run(_default_scheduler):
        assert_same_run(run, reference(rows(18), 12))
        assert sum("step_scheduler_with_optimizer=False" in text for text in messages) == 1


def _overflow(rank):
    accelerator = start(scale=1024.0, step_scheduler_with_optimizer=False)
    toy, model, optimizer, scheduler = prepared_toy(accelerator)
    gate, seen = Gate(model, optimizer, scheduler=scheduler, accumulate=2), []
    for window in ([1.0, 3.0], [1e37 if rank else 1.0, 1.0], [2.0, 2.0]):
        for gradient in window:
            gate.backward(model([gradient + 2 * rank]))
            report = gate.step()
        seen.append((report.nonfinite, toy.w.item(), report.loss_scale))
    return seen, scheduler.scheduler.last_epoch


def test_an_overflow_on_one_rank_skips_on_both(two):
    expected = [((), -3, 1024), (("w",), -3, 1024), ((), -6, 512)], 2
    assert two.run(_overflow) == [expected] * 2


def _accumulating(rank):
    accelerator = start(step_scheduler_with_optimizer=False)
    toy, model, optimizer, _ = prepared_toy(accelerator)
    gate, seen = Gate(model, optimizer, accumulate=2), []
    for gradient in (1.0, 3.0):
        with accelerator.accumulate(model):
            gate.backward(model([gradient + 2 * rank]))
            seen.append(toy.w.grad.item())
            gate.step()
    return seen, toy.w.item()


def test_ddp_syncs_only_as_a_window_closes_inside_accelerates_context_too(two):
    assert two.run(_accumulating) == [([0.5, 3], -3), ([1.5, 3], -3)]


def _resume(rank, folder):
    return resumable(folder, save_after=7), resumable(folder, resume="skip")


def test_two_ranks_resume_exactly_from_a_save_after_an_update(two, tmp_path):
    for whole, resumed in two.run(_resume, tmp_path):
        assert whole == resumed


def _with_a_stateful_loader(rank, folder, way, save_after, resume):
    torch.manual_seed(0)
    loaders = {"use_stateful_dataloader": True, "use_seedable_sampler": True}
    accelerator, seen = start(loaders=loaders), []
    model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    data = torch.arange(12.0 * accelerator.num_processes)[:, None]
    loader = torch.utils.data.DataLoader(data, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    gate = Gate(model, optimizer, accumulate=2)
    accelerator.register_for_checkpointing(gate)
    if save_after is None:
        accelerator.load_state(folder)

    def loss_of(batch):
        seen.append(batch.item())
        return model(batch).square().mean()

    def steps():
        for batch in gate.epoch(loader, resume=resume):
            gate.backward(loss_of(batch))
            yield gate.step()

    for epoch in range(gate.epochs, 2):
        loader.set_epoch(epoch)
        for _ in gate.train(loader, loss_of, resume=resume) if way == "train" else steps():
            if gate.batches == save_after:
                accelerator.save_state(folder)
                accelerator.wait_for_everyone()
    return seen, weights(model)


@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize("way", ["train", "epoch"])
@pytest.mark.parametrize("resume", ["skip", "positioned"])
@pytest.mark.parametrize("save_after", [4, 12, 16])
def test_a_stateful_loader_resumes_exactly(tmp_path, way, resume, save_after):
    seen, expected = _with_a_stateful_loader(0, tmp_path, way, save_after, resume)
    assert _with_a_stateful_loader(0, tmp_path, way, None, resume) == (seen[save_after:], expected)


@pytest.mark.parametrize("save_after", [4, 12])
def test_a_stateful_loader_resumes_on_two_ranks(two, tmp_path, save_after):
    whole = two.run(_with_a_stateful_loader, tmp_path, "train", save_after, "skip")
    resumed = two.run(_with_a_stateful_loader, tmp_path, "train", None, "skip")
    assert resumed == [(seen[save_after:], expected) for seen, expected in whole]
