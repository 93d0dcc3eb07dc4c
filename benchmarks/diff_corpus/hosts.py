"""Runs under Lightning, Accelerate and the Trainer of Transformers, with stock models."""

from __future__ import annotations

from typing import Any

import lightning.pytorch as pl
import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset
from transformers import (
    BertForSequenceClassification,
    LlamaForCausalLM,
    MixtralForCausalLM,
    Trainer,
    TrainingArguments,
)

import gradgate.lightning
import gradgate.transformers
from diff_corpus.loops import BATCH, CLIP, UPDATES
from diff_corpus.models import IGNORED, WIDTH, WORDS, build, data, loss_of


def _scheduled(model: torch.nn.Module) -> tuple[Any, Any]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)


class Module(pl.LightningModule):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind, self.net = kind, build(kind)

    def training_step(self, batch: Any) -> torch.Tensor:
        return loss_of(self.kind, self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer, scheduler = _scheduled(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def lightning(kind: str = "text", window: int = 1, gate: bool = False) -> None:
    """The twin of `loops.plain`."""
    module, options = Module(kind), {"gradient_clip_val": CLIP, "accumulate_grad_batches": window}
    if gate:
        options = {"callbacks": [gradgate.lightning.GateCallback(clip=CLIP, accumulate=window)]}
    trainer = pl.Trainer(max_epochs=1, accelerator="cpu", barebones=True, **options)
    trainer.fit(module, DataLoader(TensorDataset(*data(kind)), BATCH // window))


def accelerate(window: int = 1) -> None:
    """Another twin of `loops.plain`."""
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=window), build("text")
    loader = DataLoader(TensorDataset(*data("text")), BATCH // window)
    model, loader, optimizer, scheduler = accelerator.prepare(model, loader, *_scheduled(model))
    for inputs, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of("text", model(inputs), labels))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


def trainer(
    name: str = "llama",
    window: int = 1,
    *,
    gate: bool = False,
    bf16: bool = False,
    attention: str = "sdpa",
    save_at: int | None = None,
    resumes: bool = False,
    forgets: str = "",
) -> None:
    """BERT has its default dropout. The rows are shuffled, and of unequal lengths."""
    sizes = {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "attn_implementation": attention}
    tokens, _ = data("ragged")
    labels = tokens.masked_fill(tokens == 0, IGNORED)
    if name == "bert":
        model = BertForSequenceClassification(transformers.BertConfig(**sizes))
        labels = tokens[:, 0] % 2
    elif name == "mixtral":
        experts = {"num_local_experts": 4, "num_key_value_heads": 2, "output_router_logits": True}
        model = MixtralForCausalLM(transformers.MixtralConfig(**sizes, **experts))
    else:
        model = LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    rows = [
        {"input_ids": row, "attention_mask": (row != 0).long(), "labels": label}
        for row, label in zip(tokens, labels, strict=True)
    ]
    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=BATCH // window,
        gradient_accumulation_steps=window,
        max_grad_norm=0 if gate else CLIP,
        max_steps=UPDATES,
        learning_rate=1e-3,
        bf16=bf16,
        save_strategy="steps" if save_at else "no",
        save_steps=save_at or 500,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    callbacks = [gradgate.transformers.GateCallback(clip=CLIP)] if gate else []
    callbacks += [_StopOnSave()] if save_at else []
    transformers.logging.disable_progress_bar()
    Trainer(model, arguments, train_dataset=rows, callbacks=callbacks).train(resumes or None)


class _StopOnSave(transformers.TrainerCallback):
    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop = True
