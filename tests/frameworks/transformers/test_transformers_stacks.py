"""The callback in TRL's trainers, and in a Trainer under FSDP2."""

import math

import pytest
import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from datasets import Dataset
from support import ranks
from support.hf_trainers import (
    CULPRIT,
    LIMIT,
    Rig,
    Spy,
    forget,
    llama,
    reference,
    sgd,
    weights,
)
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from gradgate.transformers import GateCallback

# TRL uses names that Transformers has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:.*gradient_checkpointing.* is deprecated")
two = ranks.fixture(2)

WORDS = "abcdefghijklmn"


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", *WORDS])}
    inner = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>")


def text(start, length):
    return "".join(f" {word}" for word in WORDS[start : start + length])


def trl_trainer(kind, folder, *callbacks, **options):
    forget()
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options |= {"num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no", "bf16": False}
    options |= {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    options |= {"use_cpu": True}
    model = llama()
    shared = {"callbacks": list(callbacks), "optimizers": (sgd(model), None)}
    shared["processing_class"] = tokenizer()
    if kind == "SFT":
        data = Dataset.from_list([{"text": text(i, 2 + i % 4)} for i in range(12)])
        return SFTTrainer(model, SFTConfig(str(folder), **options), train_dataset=data, **shared)
    data = Dataset.from_list(
        [
            {"prompt": text(i, 2), "chosen": text(i + 1, 1 + i % 3), "rejected": text(0, 2)}
            for i in range(12)
        ]
    )
    args = DPOConfig(str(folder), beta=2.0, **options)
    return DPOTrainer(model, llama(), args, train_dataset=data, **shared)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trls_trainer_ends_where_its_own_clip_does(tmp_path, kind):
    runs = [
        trl_trainer(kind, tmp_path, max_grad_norm=LIMIT),
        trl_trainer(kind, tmp_path, GateCallback(), max_grad_norm=LIMIT),
        trl_trainer(kind, tmp_path, GateCallback(clip=LIMIT), max_grad_norm=0),
    ]
    theirs, watched, ours = runs
    for trainer in runs:
        trainer.train()
    assert weights(watched.model) == weights(theirs.model)
    assert weights(ours.model) == pytest.approx(weights(theirs.model), abs=1e-5)
    assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=1e-4)
    assert logged(ours, "gradgate/clipped") == [1, 1, 1]
    assert set(theirs.state.log_history[0]) < set(ours.state.log_history[0])


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trls_trainer_skips_a_nan(tmp_path, kind):
    spy = Spy()
    trainer = trl_trainer(kind, tmp_path, GateCallback(clip=LIMIT), spy, max_grad_norm=0)
    trainer.model.get_parameter(CULPRIT).register_hook(
        lambda grad: grad * (math.nan if trainer.state.global_step == 1 else 1)
    )
    trainer.train()
    assert spy.unchanged() == [1]
    assert trainer.state.log_history[1]["gradgate/nonfinite"] == repr(CULPRIT)
    assert all(map(math.isfinite, weights(trainer.model)))


def _under_fsdp2(rank, folder, options, limit):
    callback = GateCallback(**options)
    spoil = {2: math.nan if rank else 1}
    # In float64, as FSDP2 in PyTorch 2.7 adds up the ranks' float32 gradients on a CPU.
    rig = Rig(
        folder,
        callback,
        model=llama().double(),
        spoil=spoil,
        per_device_train_batch_size=1,
        max_grad_norm=limit,
    )
    # Accelerate chooses FSDP only for accelerators. Once that is set, it shards on a CPU too.
    state, rig.is_fsdp_enabled = rig.accelerator.state, True
    state.distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    rig.run()
    assert isinstance(rig.model.model.layers[0], FSDPModule)
    whole = [
        p.full_tensor().flatten() for group in rig.optimizer.param_groups for p in group["params"]
    ]
    return torch.cat(whole).tolist(), rig.logged("grad_norm"), list(callback.report.tensor_norms)


@pytest.mark.parametrize(
    ("options", "limit"), [({"clip": LIMIT}, 0), ({}, LIMIT)], ids=["clipping", "watching"]
)
def test_under_fsdp2_two_ranks_equal_the_large_batch_and_skip_together(
    two, tmp_path, options, limit
):
    expected, norms, _ = reference(4, skipped=[2])
    for final, logged_norms, names in two.run(_under_fsdp2, tmp_path, options, limit):
        assert final == expected
        assert math.isnan(logged_norms.pop(2))
        assert logged_norms == norms
        assert names == list(dict(llama().named_parameters()))
