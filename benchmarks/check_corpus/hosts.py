"""Loops under Lightning, Accelerate, Transformers and Opacus, none with a gate."""

from __future__ import annotations

import tempfile
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

from check_corpus.kit import (
    UNEVEN,
    Batch,
    dataset,
    loop,
    loss_of,
    mlp,
    start,
    windows,
)


def _loader(batch_count: int) -> DataLoader:
    return DataLoader(dataset(8 * batch_count), 8)


def _lightning(
    batch_count: int, manual: bool = False, clips: bool = False, first: int = 0, **options: Any
) -> nn.Module:
    import lightning.pytorch as pl

    class Classifier(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net, self.automatic_optimization = mlp(), not manual

        def training_step(self, batch: Batch) -> Tensor:
            loss = loss_of(self.net, batch)
            if clips:
                clip_grad_norm_(self.parameters(), 0.1)
            if manual:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.clip_gradients(self.optimizers(), 0.1, "norm")
                self.optimizers().step()
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.net[first:].parameters())

    model = Classifier()
    trainer = pl.Trainer(accelerator="cpu", max_epochs=2, barebones=True, **options)
    trainer.fit(model, _loader(batch_count))
    return model


@loop()
def lightning_whole_windows() -> Any:
    """Lightning, with accumulation and a clip"""
    return _lightning(8, accumulate_grad_batches=4, gradient_clip_val=0.1)


@loop()
def lightning_manual() -> Any:
    """Lightning's manual optimization"""
    return _lightning(4, manual=True)


@loop("uneven-weights", report="Lightning-AI/pytorch-lightning 19987")
def lightning_short_window() -> Any:
    """Stock Lightning: 10 batches, and `accumulate_grad_batches=4`"""
    return _lightning(10, accumulate_grad_batches=4)


@loop("untrained-parameters")
def lightning_forgets_a_layer() -> Any:
    """Lightning's `configure_optimizers` leaves a layer out"""
    return _lightning(4, first=1)


@loop("clip-after-step", report="simchowitzlabpublic/nano-world-model 22")
def lightning_clips_in_training_step() -> Any:
    """A clip in Lightning's `training_step`, which comes before the backward pass"""
    return _lightning(4, clips=True)


def _accelerate(
    batch_count: int,
    clips_always: bool = False,
    clears_first: bool = False,
    divisor: int = 1,
    clipped: Any = None,
) -> Any:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model, optimizer, loader = accelerator.prepare(*start(), _loader(batch_count))
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                if clears_first:
                    optimizer.zero_grad()
                accelerator.backward(loss_of(model, batch) / divisor)
                if clips_always or accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(clipped or model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
    return model


@loop()
def accelerate_whole_windows() -> Any:
    """Accelerate, with accumulation and a clip"""
    return _accelerate(8)


@loop("uneven-weights")
def accelerate_short_window() -> Any:
    """Stock Accelerate: 10 batches, and `gradient_accumulation_steps=4`"""
    return _accelerate(10)


@loop("clip-per-micro-batch", report="huggingface/accelerate 641")
def accelerate_clips_always() -> Any:
    """Accelerate's clip with no `if accelerator.sync_gradients`"""
    return _accelerate(8, clips_always=True)


@loop("lost-gradients", report="huggingface/accelerate 1299")
def accelerate_clears_first() -> Any:
    """`zero_grad` at the top of Accelerate's `accumulate` block"""
    return _accelerate(8, clears_first=True)


def _llama() -> tuple[nn.Module, list[dict[str, Tensor]]]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=1, **sizes))
    rows = [(torch.randint(512, (20,)), torch.arange(20) > count) for count in (*UNEVEN, 4, 11)]
    return model, [{"input_ids": ids, "labels": ids.masked_fill(pad, -100)} for ids, pad in rows]


def _trainer(model: Any, data: Any, callbacks: Any = (), **options: Any) -> Any:
    from transformers import PrinterCallback, Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=4,
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
            **{"num_train_epochs": 1, **options},
        )
        trainer = Trainer(model, arguments, train_dataset=data, callbacks=list(callbacks))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return model


@loop()
def transformers_trainer() -> Any:
    """The Transformers Trainer, with uneven tokens, a short window and checkpointing"""
    return _trainer(*_llama(), gradient_checkpointing=True, num_train_epochs=2)


def _bert() -> tuple[nn.Module, list[dict[str, Tensor]]]:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=64, num_hidden_layers=1, **sizes))
    return model, [{"input_ids": torch.randint(64, (6,)), "labels": n % 2} for n in range(12)]


@loop("window-scale")
def transformers_bert() -> Any:
    """Stock Transformers, with BERT's classifier and `gradient_accumulation_steps=4`"""
    return _trainer(*_bert())


@loop()
def transformers_bert_with_the_callback() -> Any:
    """The same with `GateCallback`"""
    from gradgate.transformers import GateCallback

    return _trainer(*_bert(), [GateCallback(clip=1.0)], max_grad_norm=0)


@loop("labels-shifted-twice")
def transformers_shifted_labels() -> Any:
    """A Llama with a frozen embedding gets labels that its dataset has shifted"""
    model, _ = _llama()
    model.get_input_embeddings().requires_grad_(False)
    rows = torch.randint(512, (12, 21))
    return _trainer(model, [{"input_ids": row[:-1], "labels": row[1:]} for row in rows])


@loop("window-scale")
def accelerate_divides_too() -> Any:
    """The loss is divided by the window, and `accelerator.backward` does so again"""
    return _accelerate(8, divisor=4)


@loop("clip-of-nothing")
def accelerate_used_up_iterator() -> Any:
    """Accelerate's clip gets the iterator that the optimizer has used up"""
    return _accelerate(8, clipped=iter(()))


@loop()
def lightning_with_the_callback() -> Any:
    """Lightning with `GateCallback`: 10 batches, and windows of 4"""
    from gradgate.lightning import GateCallback

    return _lightning(10, callbacks=[GateCallback(clip=0.1, accumulate=4)])


@loop("uneven-weights", report="huggingface/transformers 24725")
def transformers_loss_by_hand() -> Any:
    """A Llama's own `.loss`, divided by the window"""
    model, data = _llama()
    optimizer = torch.optim.AdamW(model.parameters())
    for window in windows(data):
        for row in window:
            inputs = {name: value[None] for name, value in row.items()}
            (model(**inputs).loss / len(window)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop()
def opacus() -> Any:
    """Opacus, on batches of random sizes"""
    from opacus import PrivacyEngine

    model, optimizer = start(torch.optim.SGD)
    model, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer,
        data_loader=_loader(6),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    for batch in loader:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return model
