"""A Transformers Trainer on a tiny causal model that is built from a config, and its reference."""

import copy
import gc
import os

import pytest
import torch
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

IS_VERSION_4 = transformers.__version__.startswith("4.")
CULPRIT = "model.norm.weight"
LIMIT, RATE = 0.25, 0.5


def forget():
    """Accelerate keeps its settings in singletons."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # where Transformers 4 leaves bf16=True


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # for peft, and for the processes that a test starts
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    gc.freeze()  # each train() collects garbage, which with all these imports is most of its time
    yield
    gc.unfreeze()
    forget()


def llama(lora=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=16, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    model = LlamaForCausalLM(config)
    adapters = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return get_peft_model(model, adapters) if lora else model


def rows(count=24):
    """Rows with 1 to 5 tokens to predict."""
    tokens = torch.randint(16, (count, 6), generator=torch.Generator().manual_seed(1))
    masks = [torch.arange(6) > 1 + i % 5 for i in range(count)]
    pairs = zip(tokens, masks, strict=True)
    return [{"input_ids": row, "labels": row.masked_fill(mask, -100)} for row, mask in pairs]


class Rig(Trainer):
    """SGD with momentum on rows in their order. `spoil` maps steps to a factor for the loss."""

    def __init__(self, folder, *callbacks, model=None, data=None, spoil=None, own=None, **options):
        forget()
        if torch.distributed.is_initialized():
            os.environ.update(LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
        usual = {
            "max_grad_norm": 0,
            "num_train_epochs": 1,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "logging_steps": 1,
            "save_strategy": "no",
        }
        quiet = {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
        args = TrainingArguments(str(folder), use_cpu=True, **quiet, **usual | options)
        model, self.spoil = model or llama(), spoil or {}
        optimizer = own(model.parameters()) if own else sgd(model)
        super().__init__(
            model,
            args,
            train_dataset=data or rows(),
            eval_dataset=rows(2),
            callbacks=list(callbacks),
            optimizers=(optimizer, None),
        )

    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def _get_num_items_in_batch(self, batches, device):
        """Transformers 4 counts each row's first label too, which nothing predicts."""
        if IS_VERSION_4 and type(self.model).__name__.endswith("ForCausalLM"):
            batches = [{"labels": batch["labels"][:, 1:]} for batch in batches]
        return super()._get_num_items_in_batch(batches, device)

    def compute_loss(self, *arguments, **options):
        loss = super().compute_loss(*arguments, **options)
        return loss * self.spoil.get(self.state.global_step, 1)

    def run(self, resume=None):
        self.train(resume and str(resume))
        return self

    def logged(self, key):
        return [entry.get(key) for entry in self.state.log_history if "loss" in entry]

    def spoil_gradient(self, name, step, value):
        def hook(grad):
            return torch.full_like(grad, value) if self.state.global_step == step else grad

        self.model.get_parameter(name).register_hook(hook)


def shard(rig):
    """Accelerate chooses FSDP only for accelerators. Once that is set, it shards on a CPU too."""
    state, rig.is_fsdp_enabled = rig.accelerator.state, True
    state.distributed_type = DistributedType.FSDP
    policy = "transformer_based_wrap" if hasattr(rig.model, "config") else "no_wrap"
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy=policy, reshard_after_forward=True
    )
    return rig


class Spy(TrainerCallback):
    """What a tracker is told, and all that an update may change, after each step."""

    def __init__(self):
        self.logs, self.states = [], []

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(dict(logs))

    def on_step_end(self, args, state, control, model, optimizer, lr_scheduler, **_):
        parts = model.state_dict(), optimizer.state_dict()["state"], lr_scheduler.get_last_lr()
        self.states.append(copy.deepcopy(parts))

    def unchanged(self):
        return [i for i in range(1, len(self.states)) if equal(*self.states[i - 1 : i + 1])]


def equal(ours, theirs):
    try:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    except AssertionError:
        return False
    return True


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], RATE, momentum=0.9)


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).tolist()


def by_norm(grads):
    norm = torch.cat([grad.flatten() for grad in grads]).norm().item()
    for grad in grads:
        grad.mul_(min(1, LIMIT / norm))


def reference(size, data=None, model=None, skipped=(), clip=by_norm):
    """Plain PyTorch in float64, on one batch of `size` rows for each update."""
    model, data = (model or llama()).double(), data or rows()
    optimizer, starts = sgd(model), range(0, len(data), size)
    norms, losses = [], []
    for start in (start for step, start in enumerate(starts) if step not in skipped):
        batch = torch.utils.data.default_collate(data[start : start + size])
        logits = model(batch["input_ids"]).logits[:, :-1]
        loss = torch.nn.functional.cross_entropy(logits.mT, batch["labels"][:, 1:])
        optimizer.zero_grad()
        loss.backward()
        grads = [p.grad for p in model.parameters() if p.grad is not None]
        optimizer.param_groups[0]["lr"] = RATE * (1 - len(norms) / len(starts))
        norms.append(torch.cat([grad.flatten() for grad in grads]).norm().item())
        losses.append(loss.item())
        clip(grads)
        optimizer.step()
    return pytest.approx(weights(model), abs=1e-5), pytest.approx(norms, rel=1e-4), losses
