"""Train a tiny Llama in the Trainer, through a batch whose loss is NaN. Nothing is downloaded."""

from __future__ import annotations

import argparse
import math
import tempfile
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import gradgate
from gradgate.transformers import GateCallback


class UnluckyTrainer(Trainer):
    """The tenth update's loss is NaN."""

    def compute_loss(self, *arguments: Any, **options: Any) -> torch.Tensor:
        loss = super().compute_loss(*arguments, **options)
        return loss * math.nan if self.state.global_step == 9 else loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", help="a file for `gradgate report`, such as run.jsonl")
    log = parser.parse_args().log

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes))
    counting = [(start + torch.arange(16)) % 32 for start in range(64)]
    data = [{"input_ids": row, "labels": row} for row in counting]

    callback = GateCallback(clip=gradgate.ZClip(warmup=5), log=log)
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            max_grad_norm=0,  # the callback clips, so the Trainer must not
            max_steps=30,
            learning_rate=0.02,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            logging_steps=5,
            dataloader_pin_memory=False,
            disable_tqdm=True,
            report_to="none",
        )
        UnluckyTrainer(model, args, train_dataset=data, callbacks=[callback]).train()
    print(f"last loss: {callback.report.loss:.4f}")


if __name__ == "__main__":
    main()
