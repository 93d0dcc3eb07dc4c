"""The callback as a host of the pipeline: private names, failures, on_update and pickles."""

import math
import operator
import re
from importlib import import_module

import pytest
import torch
from support import trainers
from support.pickles import old_and_new
from support.toy import Toy
from support.trainers import PACKAGES, Batches, toy_module, trainer

from gradgate import Budget
from gradgate.lightning import GateCallback

pytestmark = pytest.mark.filterwarnings(*trainers.HOST_WARNINGS)

EPOCH = "fit_loop.epoch_loop"
PRIVATE_NAMES = {
    EPOCH: "_should_accumulate update_lr_schedulers _num_ready_batches_reached "
    "_batches_that_stepped batch_idx total_batch_idx advance on_advance_end _skip_next_val",
    f"{EPOCH}.automatic_optimization": "run _training_step _skip_backward _optimizer_step "
    "_on_before_zero_grad _optimizer_zero_grad",
    f"{EPOCH}.manual_optimization": "optim_step_progress",
    "strategy": "lr_scheduler_configs",
    "precision_plugin": "scaler",
}


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize(
    ("path", "name"), [(path, n) for path, names in PRIVATE_NAMES.items() for n in names.split()]
)
def test_a_missing_private_name_is_an_error_at_set_up(monkeypatch, package, path, name):
    lightning, callback = import_module(package), GateCallback(accumulate=4)
    plugin = lightning.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    fit = trainer(callback, package=package, plugins=plugin)
    owner = operator.attrgetter(path)(fit)
    monkeypatch.delattr(next(o for o in (owner, *type(owner).__mro__) if name in vars(o)), name)
    version = re.escape(lightning.__version__)
    with pytest.raises(RuntimeError, match=rf"{name}, which Lightning {version} .* Lightning 2\."):
        callback.setup(fit, toy_module(package=package), "fit")


def test_a_fit_stops_for_a_missing_name_before_it_trains(monkeypatch):
    module, fit = toy_module(), trainer(GateCallback(accumulate=4))
    monkeypatch.delattr(type(fit.fit_loop.epoch_loop), "_should_accumulate")
    with pytest.raises(RuntimeError, match="_should_accumulate"):
        fit.fit(module, Batches([1.0] * 16))
    assert module.used == []


def test_on_update_follows_applied_updates_alone():
    module, seen = toy_module(), []
    callback = GateCallback(on_update=lambda r: seen.append((r.step, module.toy.w.item())))
    trainer(callback).fit(module, Batches([1.0, math.nan, 2.0]))
    assert seen == [(0, -1), (2, -3)]


def test_a_budget_and_drops():
    pairs = [(4.0, 1), (math.nan, 5), (0.0, 3), (2.0, 7), (5.0, 1)]
    module, callback = toy_module(), GateCallback(accumulate=Budget(4), on_nonfinite="drop")
    fit = trainer(callback)
    fit.fit(module, Batches({"gradient": gradient, "weight": weight} for gradient, weight in pairs))
    assert module.used == [[1], [2], [5]]
    assert fit.global_step == module.scheduler.last_epoch == 3
    assert fit.callback_metrics["gate/drops"] == callback.state_dict()["gate"]["drops"] == 1


def test_under_a_budget_only_max_steps_gives_the_number_of_updates():
    def fit(**options):
        module = toy_module(
            on_fit_start=lambda self: seen.append(self.trainer.estimated_stepping_batches)
        )
        trainer(GateCallback(accumulate=Budget(2)), **options).fit(module, Batches([1.0] * 8))

    seen = []
    fit(max_steps=3)
    assert seen == [3]
    with pytest.raises(ValueError, match="depends on the batches' weights"):
        fit()


def test_batch_norm_gets_its_statistics_back():
    module = toy_module(training_step=lambda self, batch: self.toy(self.norm(batch).mean()))
    module.norm, good = torch.nn.BatchNorm1d(1), torch.tensor([[1.0], [3.0]])
    trainer(GateCallback(accumulate=2)).fit(module, Batches([good * math.nan, good, good, good]))
    assert module.norm.running_mean.item() == pytest.approx(0.38)  # without the skipped window


def test_a_clip_in_a_hook_after_backward_gets_a_warning():
    module = toy_module(on_after_backward=lambda self: self.toy.w.grad.clamp_(-1, 1))
    with pytest.warns(UserWarning, match="The gradients changed"):
        trainer(GateCallback(accumulate=2)).fit(module, Batches([5.0, 5.0]))


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError


def test_after_a_failed_step_the_state_is_that_of_before_the_window(caplog):
    module, callback = toy_module(on_before_optimizer_step=run_out_of_memory), GateCallback()
    with pytest.raises(torch.OutOfMemoryError):
        trainer(callback).fit(module, Batches([1.0]))
    state = callback.state_dict()
    assert (state["gate"]["clip"]["step"], state["windows"]) == (0, [])
    assert "were dropped" in caplog.text


def test_after_half_an_update_no_checkpoint_is_written(tmp_path):
    def training_step(self, batch):
        callback.backward(self.toy(1.0) + self.other(1.0))
        self.trainer.optimizers[1].register_step_pre_hook(run_out_of_memory)
        callback.step()

    callback = GateCallback()
    module = toy_module(
        automatic_optimization=False,
        training_step=training_step,
        configure_optimizers=lambda self: [torch.optim.SGD([p], lr=1) for p in self.parameters()],
    )
    module.other, fit = Toy(), trainer(callback)
    with pytest.raises(torch.OutOfMemoryError):
        fit.fit(module, Batches([0.0]))
    with pytest.raises(RuntimeError, match="only some optimizers stepped"):
        fit.save_checkpoint(tmp_path / "last.ckpt")


def test_a_damaged_state_is_refused_as_it_is_loaded():
    callback = GateCallback()
    trainer(callback).fit(toy_module(), Batches([1.0]))
    state = callback.state_dict()
    del state["gate"]["skips"]["total"]
    with pytest.raises(ValueError, match=r"lacks \['total'\]"):
        GateCallback().load_state_dict(state)


def test_a_pickle_of_the_first_release_trains():
    for callback in old_and_new("lightning"):
        module = toy_module()
        trainer(callback).fit(module, Batches([0.25, 0.75, 3.0]))
        assert module.used == [[0.5], [pytest.approx(1)]]
        assert repr(callback).startswith("GateCallback(clip=[GlobalNorm(max_norm=1.0")
