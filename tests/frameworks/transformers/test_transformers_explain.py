"""explain=True and health=N in the Trainer's callback."""

import math
import os
from collections import defaultdict

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import ranks
from support.faults import Trap, fields
from support.hf_trainers import IS_VERSION_4, alone, forget  # noqa: F401
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from gradgate import Recover
from gradgate.transformers import GateCallback

two = ranks.fixture(2)
MARK = 15


def llama(fault=torch.sqrt, lora=False, dropout=0.1):
    """Its MLP's activation fails on a row that starts with MARK."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=16, num_hidden_layers=1, attention_dropout=dropout, **sizes)
    model = LlamaForCausalLM(config)
    trap = model.model.layers[0].mlp.act_fn = Trap(fault)
    note = lambda _, ids: setattr(trap, "rows", ids[0][:, 0] == MARK)  # noqa: E731
    model.model.embed_tokens.register_forward_pre_hook(note)
    if lora:
        # Transformers has renamed it.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    adapters = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return get_peft_model(model, adapters) if lora else model


def rows(*marked):
    tokens = torch.randint(MARK, (24, 6), generator=torch.Generator().manual_seed(1))
    tokens[list(marked), 0] = MARK
    masks = [torch.arange(6) > 1 + i % 5 for i in range(24)]
    pairs = zip(tokens, masks, strict=True)
    return [{"input_ids": row, "labels": row.masked_fill(mask, -100)} for row, mask in pairs]


class Counting(Trainer):
    """Keeps and logs metrics in compute_loss, as TRL's trainers do."""

    def __init__(self, folder, model, data, callback, **options):
        forget()
        if torch.distributed.is_initialized():
            os.environ.update(LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
        usual = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
        usual |= {"max_grad_norm": 0, "num_train_epochs": 1, "save_strategy": "no"}
        quiet = {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
        args = TrainingArguments(
            str(folder), use_cpu=True, logging_steps=1, **quiet, **usual | options
        )
        super().__init__(model, args, train_dataset=data, callbacks=[callback])
        self.tokens, self.metrics = 0, {"train": defaultdict(list)}

    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def _get_num_items_in_batch(self, batches, device):
        """Transformers 4 counts each row's first label too, which nothing predicts."""
        shifted = [{"labels": batch["labels"][:, 1:]} for batch in batches]
        return super()._get_num_items_in_batch(shifted if IS_VERSION_4 else batches, device)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.tokens += self.accelerator.gather(inputs["input_ids"]).numel()
        self.metrics["train"]["rows"].append(len(inputs["input_ids"]))
        self.log({"seen": self.tokens})
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


def train(folder, model, data, options, resume=None, **arguments):
    reports = []
    callback = GateCallback(on_skip=reports.append, on_update=reports.append, **options)
    trainer = Counting(folder, model, data, callback, **arguments)
    trainer.train(resume)
    traces = trainer.tokens, dict(trainer.metrics["train"]), repr(trainer.state.log_history[:-1])
    assert "compute_loss" not in vars(trainer)
    return reports, (traces, [p.tolist() for p in model.parameters()])


@pytest.mark.parametrize(
    ("policy", "fault", "lora", "arguments"),
    [
        ("skip", torch.sqrt, False, {}),
        ("skip", torch.sqrt, True, {}),
        ("drop", torch.log, False, {"bf16": True, "label_smoothing_factor": 0.1}),
    ],
)
def test_the_second_run_leaves_no_trace(policy, fault, lora, arguments, tmp_path):
    def run(explain):
        options = {"on_nonfinite": policy, "explain": explain}
        return train(tmp_path, llama(fault, lora), rows(10), options, **arguments)

    reports, traces = run(True)
    module = "base_model.model." * lora + "model.layers.0.mlp.act_fn"
    cause = "backward" if fault is torch.sqrt else "forward"
    found = [fields(report.explanation) for report in reports]
    assert found == [None, (cause, 1, 0, (1,), module, fault.__name__), None, None]
    assert reports[1].explanation.inputs["input_ids"][0, 0] == MARK
    assert traces == run(False)[1]


def _under_ddp(rank, folder, explain):
    options = {"explain": explain, "health": 2}
    reports, traces = train(folder, llama(), rows(22), options, ddp_find_unused_parameters=False)
    return [fields(report.explanation) for report in reports], traces


def test_under_ddp(two, tmp_path):
    explained, plain = two.run(_under_ddp, tmp_path, True), two.run(_under_ddp, tmp_path, False)
    expected = [None, ("backward", 1, 1, (1,), "model.layers.0.mlp.act_fn", "sqrt")]
    assert explained == [(expected, traces) for _, traces in plain]


def own_norms(starts):
    model, norms = llama(dropout=0), []
    for start in starts:
        batch = torch.utils.data.default_collate(rows()[start : start + 3])
        grads = torch.autograd.grad(model(**batch).loss, model.parameters())
        norms.append(math.hypot(*(grad.norm().item() for grad in grads)))
    return pytest.approx(norms, rel=1e-4)


def _batch_norms(rank, folder, arguments):
    reports, _ = train(folder, llama(dropout=0), rows(), {"health": 1}, max_steps=1, **arguments)
    assert len(reports[0].update_ratios) == 12
    return list(reports[0].batch_norms)


def test_batch_norms_are_of_each_batchs_own_mean(tmp_path):
    assert _batch_norms(0, tmp_path, {}) == own_norms([0, 3])


@pytest.mark.parametrize("averaged", [False, True])
def test_and_so_on_two_ranks(two, tmp_path, averaged):
    arguments = {"average_tokens_across_devices": averaged, "ddp_find_unused_parameters": False}
    assert two.run(_batch_norms, tmp_path, arguments) == [own_norms([0, 6]), own_norms([3, 9])]


def test_the_noise_scale_goes_on_after_a_resume(tmp_path):
    data = [{**row, "labels": row["labels"].clamp(max=1)} for row in rows()]  # a clear signal
    saving = {"save_strategy": "steps", "save_steps": 2}
    whole, _ = train(tmp_path, llama(), data, {"health": 1}, **saving)
    rest, _ = train(tmp_path, llama(), data, {"health": 1}, str(tmp_path / "checkpoint-2"))
    assert whole[-1].noise_scale > 0
    assert [report.noise_scale for report in rest] == [report.noise_scale for report in whole[2:]]


@pytest.mark.parametrize("own_limit", [0, 1.0])
def test_it_goes_back_and_resumes_with_the_lower_rate(tmp_path, own_limit):
    def run(resumes):
        def after(report):
            reports.append(report)
            seen.append(model.lm_head.weight.detach().clone())
            if report.step == 4:
                model.model.norm.weight.data.fill_(math.nan)

        model, reports, seen = llama(dropout=0.0), [], []
        callback = GateCallback(recover=Recover(2), health=1, on_update=after, on_skip=after)
        options = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
        options |= {"save_strategy": "steps", "save_steps": 6, "num_train_epochs": 2}
        trainer = Counting(tmp_path, model, rows(), callback, max_grad_norm=own_limit, **options)
        trainer.train(resumes)
        return reports, seen, trainer.state.log_history

    reports, seen, logs = run(None)
    assert [report.recovered for report in reports] == [None] * 5 + [2, None, None]
    assert torch.equal(seen[5], seen[1])
    step = reports[6].tensor_norms["lm_head.weight"] * reports[6].norm_after / reports[6].norm
    assert (seen[6] - seen[5]).norm().item() == pytest.approx(0.03 * step, rel=1e-3)
    assert [entry["gradgate/lr_factor"] for entry in logs if "gradgate/recoveries" in entry] == [
        0.3
    ] * 3
    assert reports[0].peaks["model.layers.0.self_attn:logits"] > 0
    assert torch.equal(run(str(tmp_path / "checkpoint-6"))[1][-1], seen[-1])
