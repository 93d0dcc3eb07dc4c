"""AGC beside timm's and the memory floor, and what each other adaptive rule adds to an update."""

from __future__ import annotations

import importlib.util
import runpy
from functools import partial
from pathlib import Path

import torch
from harness import GPT2, header, in_turn, machine, row, times
from torch_clip import make_parameters

import gradgate
from gradgate.torch import Clipper


def agc() -> None:
    # Importing the package would need torchvision.
    source = Path(importlib.util.find_spec("timm").origin).parent / "utils" / "agc.py"
    timm = runpy.run_path(str(source))["adaptive_clip_grad"]
    parameters, restore = make_parameters(GPT2, torch.float32)
    weights, grads = torch.ones(2, sum(parameter.numel() for parameter in parameters))
    header("AGC on GPT-2, float32", "gradgate, ms", "timm, ms", "floor, ms", "faster", "of floor")
    # Each gradient equals its weight. The floor reads both, and where units are clipped writes one.
    cases = {"no unit clipped": (2.0, grads.sum), "every unit clipped": (0.01, grads.neg_)}
    for name, (ratio, touch) in cases.items():
        contenders = {
            "ours": partial(Clipper(gradgate.AGC(ratio)), parameters),
            "timm": partial(timm, parameters, ratio),
            "floor": lambda touch=touch: (weights.sum(), touch()),
        }
        ms = in_turn(contenders, restore, seconds=5)
        row(name, *ms.values(), times(ms["timm"] / ms["ours"]), times(ms["ours"] / ms["floor"]))


def added() -> None:
    """A rule works on one number for each tensor, so small tensors show its cost without noise."""
    parameters, restore = make_parameters([(8,)] * len(GPT2), torch.float32)
    rules = [gradgate.AutoClip, gradgate.ZClip, gradgate.AdaGC, gradgate.SkipSpikes]
    clips = {"no rule": None, "GlobalNorm": 1.0, **{rule.__name__: rule() for rule in rules}}
    contenders = {name: partial(Clipper(clip), parameters) for name, clip in clips.items()}
    ms = in_turn(contenders, restore, seconds=4)
    header(f"{len(GPT2)} small tensors", "call, ms", "over no rule, ms", "over GlobalNorm, ms")
    for name, own in ms.items():
        row(name, own, f"{own - ms['no rule']:+.3f}", f"{own - ms['GlobalNorm']:+.3f}")


if __name__ == "__main__":
    machine(f"{torch.get_num_threads()} threads", f"torch {torch.__version__}")
    agc()
    added()
