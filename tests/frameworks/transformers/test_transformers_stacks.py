"""The callback in TRL's trainers, and in a Trainer under FSDP2."""

import math

import pytest
import torch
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
    shard,
    weights,
)
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import FSDPModule
from transformers import LlamaForSequenceClassification, PreTrainedTokenizerFast
from trl import (
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    RewardConfig,
    RewardTrainer,
    SFTConfig,
    SFTTrainer,
)

from gradgate.transformers import GateCallback

# TRL uses names that Transformers has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:.*gradient_checkpointing.* is deprecated")
two = ranks.fixture(2)

WORDS = "abcdefghijklmn"


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", *WORDS])}
    inner = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, model_input_names=names, pad_token="<pad>", eos_token="<eos>"
    )


def text(start, length):
    return "".join(f" {word}" for word in WORDS[start : start + length])


def first_letter(completions, **_):
    return [float(ord(each[0])) if each else 0.0 for each in completions]


def trl_trainer(kind, folder, *callbacks, count=12, **options):
    forget()
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2} | options
    options |= {"num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no", "bf16": False}
    options |= {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    options |= {"use_cpu": True}
    model = llama()
    if kind == "Reward":
        model.config.update({"num_labels": 1, "pad_token_id": 0})
        model = LlamaForSequenceClassification(model.config)
    shared = {"callbacks": list(callbacks), "optimizers": (sgd(model), None)}
    shared["processing_class"] = tokenizer()
    if kind == "SFT":
        data = Dataset.from_list([{"text": text(i, 2 + i % 4)} for i in range(count)])
        return SFTTrainer(model, SFTConfig(str(folder), **options), train_dataset=data, **shared)
    if kind == "GRPO":
        data = Dataset.from_list([{"prompt": text(i, 2)} for i in range(count)])
        args = GRPOConfig(str(folder), num_generations=2, max_completion_length=4, **options)
        return GRPOTrainer(model, first_letter, args, train_dataset=data, **shared)
    data = Dataset.from_list(
        [
            {"prompt": text(i, 2), "chosen": text(i + 1, 1 + i % 3), "rejected": text(0, 2)}
            for i in range(count)
        ]
    )
    if kind == "Reward":
        args, data = RewardConfig(str(folder), **options), data.remove_columns("prompt")
        return RewardTrainer(model, args, train_dataset=data, **shared)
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


@pytest.mark.parametrize("kind", ["SFT", "DPO", "Reward"])
def test_trls_trainer_equals_the_large_batch_in_a_window_of_uneven_batches(tmp_path, kind):
    options = {"count": 7, "max_grad_norm": 0}
    sizes = {"per_device_train_batch_size": 7, "gradient_accumulation_steps": 1}
    large = trl_trainer(kind, tmp_path, **options, **sizes)
    large.train()
    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3}
    ours = trl_trainer(kind, tmp_path, GateCallback(), **options, **sizes)
    ours.train()
    assert weights(ours.model) == pytest.approx(weights(large.model), abs=1e-5)
    assert logged(ours, "loss") == pytest.approx(logged(large, "loss"), abs=1.1e-4)
    counted = [each.state.log_history[0].get("num_tokens") for each in (ours, large)]
    assert counted[0] == counted[1]


@pytest.mark.parametrize("loss_type", ["grpo", "dapo"])
def test_grpo_scales_its_own_loss_and_keeps_its_bits(tmp_path, loss_type):
    results = []
    for callbacks in ([], [GateCallback()]):
        trainer = trl_trainer("GRPO", tmp_path, *callbacks, count=2, loss_type=loss_type)
        trainer.train()
        results.append(weights(trainer.model))
    assert results[0] == results[1] != weights(llama())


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
    shard(rig).run()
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
