"""Tiny models with each kind of head, their rows, and the updates of their large batches."""

import pytest
import torch
import transformers as hf

from support.hf_trainers import RATE, Rig, rows, sgd, weights

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
COUNT = 11
"""A window of 8 rows, and a short one whose last batch is short too."""


def bert(kind, **options):
    return lambda: kind(hf.BertConfig(vocab_size=16, **SIZES, **NO_DROPOUT, **options))


def llama(kind, **options):
    return lambda: kind(hf.LlamaConfig(vocab_size=16, pad_token_id=0, **SIZES, **options))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=16, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def gpt2():
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 6}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=16, **sizes, **dropout))


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=2, patch_size=1, **SIZES))


def mixtral():
    router = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_local_experts": 4}
    config = hf.MixtralConfig(vocab_size=16, num_key_value_heads=2, **SIZES, **router)
    return hf.MixtralForCausalLM(config)


def by_token(row):
    return row


def by_row(label):
    return lambda row: {**row, "labels": label(row["input_ids"])}


def span(row):
    ids = row["input_ids"]
    return {"input_ids": ids, "start_positions": ids[0] % 6, "end_positions": ids[1] % 6}


def choices(row):
    return {"input_ids": row["input_ids"].view(2, 3), "labels": row["input_ids"][0] % 2}


def image(row):
    ids = row["input_ids"]
    return {"pixel_values": ids.repeat(2).view(3, 2, 2) / 16, "labels": ids[0] % 2}


CLASS, NUMBER = by_row(lambda ids: ids[0] % 2), by_row(lambda ids: ids[0] / 16)
TAGS = by_row(lambda ids: (ids[:3] % 2).float())
HEADS = {
    "classifier": (bert(hf.BertForSequenceClassification), CLASS),
    "regression": (bert(hf.BertForSequenceClassification, num_labels=1), NUMBER),
    "multi-label": (bert(hf.BertForSequenceClassification, num_labels=3), TAGS),
    "masked": (bert(hf.BertForMaskedLM), by_token),
    "tagger": (bert(hf.BertForTokenClassification, num_labels=16), by_token),
    "spans": (bert(hf.BertForQuestionAnswering), span),
    "choices": (bert(hf.BertForMultipleChoice), choices),
    "t5": (t5, by_token),
    "vit": (vit, image),
    "llama-classifier": (llama(hf.LlamaForSequenceClassification), CLASS),
    "llama-tagger": (
        llama(hf.LlamaForTokenClassification, num_labels=16, classifier_dropout=0.0),
        by_token,
    ),
    "causal": (llama(hf.LlamaForCausalLM), by_token),
    "gpt2": (gpt2, by_token),
    "mixtral": (mixtral, by_token),
}


def model_of(head):
    torch.manual_seed(0)
    return HEADS[head][0]()


def data_of(head, count=COUNT):
    return list(map(HEADS[head][1], rows(count)))


def blank(data, *indices):
    empty = torch.full((6,), -100)
    return [{**row, "labels": empty} if i in indices else row for i, row in enumerate(data)]


def rig_of(folder, head, *callbacks, kind=Rig, data=None, size=2, window=4, **options):
    options |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": window}
    return kind(folder, *callbacks, model=model_of(head), data=data or data_of(head), **options)


def outcome(rig):
    return weights(rig.run().model), rig.logged("loss")


def own_loss(model, batch):
    return model(**batch).loss


def large_batches(head, data=None, loss_of=own_loss, size=8):
    """Plain PyTorch on one batch for each update: the final weights, and each update's loss."""
    model, data = model_of(head), data or data_of(head)
    optimizer, starts, losses = sgd(model), range(0, len(data), size), []
    for step, start in enumerate(starts):
        loss = loss_of(model, torch.utils.data.default_collate(data[start : start + size]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.param_groups[0]["lr"] = RATE * (1 - step / len(starts))
        optimizer.step()
        losses.append(loss.item())
    # Transformers 4 rounds the loss that it logs to four places.
    return pytest.approx(weights(model), rel=1e-4, abs=1e-5), pytest.approx(losses, abs=6e-5)
