"""The pairs. One with no cause is right, and must be called the same."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from diff_corpus.kit import Command, resumed, run
from gradgate._diff.comparison import Judgement


class Pair(NamedTuple):
    a: Command
    b: Command
    cause: str | None = None
    update: int | None = None
    says: str = ""
    """Words that the message must have."""

    def is_met_by(self, found: Judgement) -> bool:
        is_incomparable = self.update == 0 and self.cause in ("weights", "data", "random")
        verdict = "incomparable" if is_incomparable else "differs" if self.cause else "same"
        is_right = (found.verdict, found.cause, found.update) == (verdict, self.cause, self.update)
        is_whole = self.cause is not None or "alike over 10 updates" in found.message
        return is_right and is_whole and self.says in found.message


def _against(base: dict[str, object], *expected: object, **changed: object) -> Pair:
    return Pair(run(**base), run(**{**base, **changed}), *expected)


def _resume(base: dict[str, object], forgets: str = "", *expected: object) -> Pair:
    return Pair(run(**base), resumed(forgets=forgets, **base), *expected)


TEXT, RAGGED, MLP, IMAGES = {}, {"kind": "ragged"}, {"kind": "classes"}, {"kind": "images"}
BF16, WEIGHTS16 = {"dtype": "bfloat16"}, {"dtype": "bfloat16 weights"}
DROPOUT, OFFSETS = {"dropout": 0.1}, MLP | {"order": "offsets", "dropout": 0.1}
DDP, GAN = {"ranks": 2, "wrapper": "ddp"}, {"loop": "loops:gan"}
MASKED = {"loop": "loops:masked"}
LIGHTNING, LLAMA = {"loop": "hosts:lightning"}, {"loop": "hosts:trainer"}
BERT, MIXTRAL = LLAMA | {"name": "bert"}, LLAMA | {"name": "mixtral"}
PINNED = (None, None, "pinned")
_text = partial(_against, TEXT)

RIGHT = {
    "Batch 8 against 2 × 4": _text(window=4),
    "2 × 4, padded text weighed by its labels": _against(RAGGED, window=4),
    "2 × 4, a ReLU network": _against(MLP, window=4),
    "1 × 8, one output under SGD": _against({"kind": "regression", "optimizer": "sgd"}, window=8),
    "2 × 4, convolutions and max pooling": _against(IMAGES, window=4),
    "2 × 4, Muon beside AdamW": _against({"optimizer": "muon"}, window=4),
    "2 × 4, sparse gradients": _against(
        {"kind": "sparse", "optimizer": "sgd", "clip": ""}, window=4
    ),
    "2 × 4, with dropout": _against(DROPOUT, *PINNED, window=4),
    "2 × 4, with dropout and random offsets": _against(OFFSETS, *PINNED, window=4),
    "4 × 2, a GAN": _against(GAN, window=2),
    "2 × 4 in bfloat16": _against(BF16, window=4),
    "2 × 4 in bfloat16, a ReLU network": _against(MLP | BF16, window=4),
    "2 × 4 in bfloat16, convolutions": _against(IMAGES | BF16, window=4),
    "2 × 4 in bfloat16, with dropout": _against(DROPOUT | BF16, *PINNED, window=4),
    "2 × 4 with bfloat16 weights": _against(WEIGHTS16, window=4),
    "2 × 4 in float16, with a loss scale": _against({"dtype": "float16"}, window=4),
    "float32 against bfloat16": _text(**BF16),
    "float32 against bfloat16, a ReLU network": _against(MLP, **BF16),
    "float32 against bfloat16, all frozen but a bias": _against({"fault": "only the norm"}, **BF16),
    "float32 against bfloat16 weights that round stochastically": _against(
        {"lr": 2e-5}, optimizer="stochastic", **WEIGHTS16
    ),
    "2 × 4, with a random mask and noise": _against(MASKED, *PINNED, window=4),
    "One rank against two, DDP": _text(**DDP),
    "One rank against four, DDP": _text(**DDP | {"ranks": 4}),
    "DDP, padded text weighed over the ranks": _against(RAGGED, window=2, **DDP),
    "DDP, shuffled and with dropout": _against(DROPOUT | {"order": "shuffled"}, *PINNED, **DDP),
    "DDP in bfloat16": _against(BF16, **DDP),
    "DDP with `ZeroRedundancyOptimizer`": _text(optimizer="zero", **DDP),
    "FSDP2": _text(ranks=2, wrapper="fsdp2"),
    "FSDP2, with uneven shards": _against(MLP, ranks=2, wrapper="fsdp2", window=2),
    "FSDP1, with its own clip": _text(ranks=2, wrapper="fsdp1"),
    "FSDP1 with flat parameters": _text(ranks=2, wrapper="fsdp1 flat", clip="gradgate"),
    "Tensor parallelism": _against(MLP | {"clip": "gradgate"}, ranks=2, wrapper="tensor"),
    "Save and resume, with dropout": _resume(DROPOUT),
    "Save and resume in bfloat16": _resume(BF16),
    "Save and resume under DDP": _resume(DDP),
    "Save and resume, the Trainer with BERT": _resume(BERT),
    "`torch.compile`, Inductor": _against(MLP, wrapper="inductor"),
    "`torch.compile`, `aot_eager`, in bfloat16": _against(MLP | BF16, wrapper="aot_eager"),
    "Every tensor renamed": _text(wrapper="renamed"),
    "Activation checkpointing, with dropout": _against(DROPOUT, recomputes=True),
    "One optimizer against two": _text(optimizer="two"),
    "Fused AdamW": _text(optimizer="fused"),
    "Fused AdamW, with bfloat16 weights": _against(WEIGHTS16, optimizer="fused"),
    "A loss scale in float32": _text(dtype="scaled"),
    "The clip written by hand": _text(clip="by hand"),
    "A clip by value written by hand": _against({"clip": "value"}, clip="clamp"),
    "Weight decay written by hand": _text(decay=0.0, fault="decay by hand"),
    "Llama, fused against eager attention in bfloat16": _against(
        LLAMA | {"bf16": True}, attention="eager"
    ),
    "A plain loop against Lightning": _text(window=4, **LIGHTNING),
    "A plain loop against Accelerate": _text(window=4, loop="hosts:accelerate"),
    "The Trainer with Llama, 2 × 4": _against(LLAMA, window=4),
    "Move to gradgate's clip": _text(clip="gradgate"),
    "Move to gradgate's AdamW, with a loss scale": _text(optimizer="gradgate", dtype="scaled"),
    "Move to `gate.backward`, with a loss scale": _against(
        {"window": 4, "dtype": "scaled"}, gate="backward"
    ),
    "Move to `gate.train`, padded text": _against(RAGGED, window=4, gate="train"),
    "Move to `gate.train` under FSDP2": _against(
        RAGGED, window=2, gate="train", ranks=2, wrapper="fsdp2"
    ),
    "Move to Lightning's callback": _against(LIGHTNING | {"window": 4}, gate=True),
    "Move to the Trainer's callback": _against(LLAMA | {"window": 4}, gate=True),
    "BERT at batch 8, against 2 × 4 with the callback": _against(
        BERT, *PINNED, window=4, gate=True
    ),
}

UNDIVIDED = ("scale", 0, "4.00 times A's in every tensor, and B has 4 micro-batches")
MEANS = ("gradients", 0, "mean of means")
FAULTY = {
    "The loss is not divided by the window": _text(*UNDIVIDED, window=4, fault="undivided"),
    "Not divided, in bfloat16": _against(BF16, *UNDIVIDED, window=4, fault="undivided"),
    "Not divided, behind dropout and random offsets": _against(
        OFFSETS, *UNDIVIDED, window=4, fault="undivided"
    ),
    "Divided twice": _text("scale", 0, "divided by it twice", window=4, fault="twice"),
    "Summed over the ranks": _text("scale", 0, "summed over them", fault="sum", **DDP),
    "Stock Trainer, BERT's classifier, 2 × 4": _against(BERT, *UNDIVIDED, window=4),
    "Stock Trainer, Mixtral's router, 2 × 4": _against(MIXTRAL, "gradients", 0, "gate", window=4),
    "A mean of means": _against(RAGGED, *MEANS, window=4, fault="means"),
    "A mean of means in bfloat16": _against(RAGGED | BF16, *MEANS, window=4, fault="means"),
    "A mean of means in bfloat16, a ReLU network": _against(
        {"kind": "some labels", "batch": 32, "updates": 3} | BF16, *MEANS, window=2, fault="means"
    ),
    "A mean of means, behind dropout": _against(
        {"kind": "some labels", "batch": 32, "updates": 3} | DROPOUT,
        *MEANS,
        window=2,
        fault="means",
    ),
    "Ranks with unequal counts of labels": _against(RAGGED, *MEANS, fault="means", **DDP),
    "Stock Lightning on padded text, 2 × 4": _against(LIGHTNING | RAGGED, *MEANS, window=4),
    "Ranks that never average": _text("gradients", 0, "not averaged", fault="unsynced", **DDP),
    "Ranks that never average, behind random offsets": _against(
        OFFSETS, "gradients", 0, "not averaged", fault="unsynced", **DDP
    ),
    "No `zero_grad`": _text("gradients", 1, "zero_grad()", fault="stale"),
    "No `zero_grad` for a GAN's critic": _against(
        GAN, "gradients", 1, "zero_grad()", fault="stale"
    ),
    "`zero_grad` inside the window": _text("gradients", 0, "inside", window=4, fault="cleared"),
    "A frozen layer": _against(MLP, "gradients", 0, "none for '0.weight'", fault="frozen"),
    "A resume forgets the scheduler": _resume(DROPOUT, "scheduler", "rate", 4, "scheduler's"),
    "A resume forgets the moments": _resume(DROPOUT, "moments", "step", 4, "moments"),
    "A resume forgets the moments, in bfloat16": _resume(BF16, "moments", "step", 4, "moments"),
    "A resume forgets the moments of bfloat16 weights": _resume(WEIGHTS16, "moments", "step", 4),
    "A resume forgets the random state": _resume(DROPOUT, "random", "random", 4, "resumes here"),
    "A resume forgets the weights": _resume(DROPOUT, "weights", "weights", 4, "new process"),
    "A resume forgets its place in the data": Pair(
        run(), resumed(forgets="place"), "data", 4, "resumes here"
    ),
    "The scheduler steps for each micro-batch": _text("rate", 0, window=4, fault="scheduler"),
    "A rate that is 1% higher": _text("rate", 0, lr=3.03e-3),
    "No weight decay": _text("step", 0, "weight_decay is 0.01 in A and 0 in B", decay=0.0),
    "No clip, under SGD": _against({"optimizer": "sgd"}, "step", 0, "no clip", clip=""),
    "A clip before unscaling": _text("step", 0, "unscaling", dtype="scaled", fault="scaled clip"),
    "Another seed": _text("weights", 0, "same seed", seed=1),
    "Weights that are no longer tied": _text("weights", 0, "tied", fault="untied"),
    "Half the batch": _text("data", 0, "A has 8 rows of inputs and B has 4", batch=4),
    "Half the batch, behind random offsets": _against(OFFSETS, "data", 0, "8 rows", batch=4),
    "bfloat16 weights lose their steps": _against({"lr": 2e-5}, "step", 0, "rounded", **WEIGHTS16),
    "Labels of other rows": _against(MLP, "data", 0, "labels", fault="labels"),
    "Only one run shuffles": _text("data", 0, "only B has shuffling", order="shuffled"),
    "Both ranks get the same rows": _text("data", 0, "twice", fault="same rows", **DDP),
    "One run ends early": _text("data", 7, "B ends after 7", updates=7),
    "A mean of means under a random mask": _against(MASKED | {"fault": "means"}, *MEANS, window=4),
    "Another rate of a random mask": _against(MASKED, "data", 0, rate=0.5, window=4),
    "Noise that is drawn anew": _against(MASKED, "random", 0, "in 2 places", fault="drawn anew"),
    "Left in `eval()`": _against(DROPOUT, "random", 0, "only A has dropout", fault="eval"),
    "Another rate of dropout": _against(DROPOUT, "gradients", 0, dropout=0.2),
}

MIXES = ("gradients", 0, "mixes the rows")
UNLIKE = {
    "Batch norm, 4 × 2": _against({"kind": "batch norm"}, *MIXES[:2], "Batch norm", window=2),
    "A contrastive loss, 4 × 2": _against({"kind": "contrastive"}, *MIXES, window=2),
    "A Dice loss over the batch, 4 × 2": _against({"kind": "dice"}, *MIXES, window=2),
    "Noise from NumPy, 4 × 2": _against(MLP | {"fault": "numpy noise"}, "random", 0, window=2),
    "A little noise that no seed reaches": _against(
        MLP | {"fault": "unseeded"}, "random", 0, "run again", window=2
    ),
}
"""Neither run has a fault, and they rightly differ."""


def right_pairs_from(seed: int) -> dict[str, Pair]:
    """Small models, on which one tipped ReLU or one turned sign under Adam counts for much."""
    pairs = {}
    for kind in ("classes", "regression", "images", "ragged"):
        is_sgd = seed % 3 == 0 and kind != "regression"
        base = {"kind": kind, "seed": seed, "optimizer": "sgd" if is_sgd else "adamw"}
        pairs[f"{kind}, 2 × 4"] = _against(base, window=4)
        pairs[f"{kind}, 2 × 4 in bfloat16"] = _against(base | BF16, window=4)
        pairs[f"{kind}, float32 against bfloat16"] = _against(base, **BF16)
    return pairs
