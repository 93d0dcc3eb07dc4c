"""Logs of small runs in which what happened is known."""

import json
import math

import numpy as np

from gradgate import Report, SkipSpikes
from gradgate._log.writer import TENSORS_EVERY, GateLog
from gradgate.numpy import Clipper

HEADER = '{"format":"gradgate.log","version":2}'
ODD_NAMES = (
    "</script><script>document.body.remove()</script><!--",
    '"><img src=x onerror="document.body.remove()"><a href="x">a</a>',
    "$\\frac{1}$ &amp; %{y} <b>層</b>",
    "\x1b[2J\ud800",
)
USUAL = {"embed.weight": 0.5, "block.0.weight": 0.01, "block.1.weight": 0.3, "head.weight": 0.8}


def reports(count=120, names=tuple(USUAL)):
    """A run under a limit of 1.5, with a loss and a loss scale.

    At 33 the second tensor leads a spike, which is clipped. At 57 the last is NaN. At 90 the first
    has a spike, which is skipped. From 70 on the third has no gradient.
    """
    clipper = Clipper([SkipSpikes(warmup=64), 1.5], on_nonfinite="skip")
    random = np.random.default_rng(0)
    for step in range(count):
        norms = np.array(list(USUAL.values())) * random.uniform(0.95, 1.05, 4)
        norms *= {33: [3, 100, 3, 3], 57: [1, 1, 1, math.nan], 90: [50, 1, 1, 1]}.get(step, 1)
        gradients = {name: np.array([norm]) for name, norm in zip(names, norms, strict=True)}
        if step >= 70:
            gradients[names[2]] = None
        fields = clipper(gradients).as_dict()
        fields.update(loss=4 / (1 + step / 30), weight=8.0, loss_scale=1024.0 / (1 + (step > 57)))
        yield Report(fields.copy)


def report(step=0, norm=1.0, **fields):
    return Report({"step": step, "norm": norm, "norm_after": norm, **fields}.copy)


def write(path, run, tensors_every=TENSORS_EVERY):
    writer = GateLog(path, tensors_every)
    for report in run:
        writer.write(report)
    writer.close()
    return path


def by_hand(path, records):
    path.write_text("\n".join([HEADER, *map(json.dumps, records)]) + "\n")
    return path


def strict(path):
    """The lines of a log, by a parser that knows no NaN or Infinity."""

    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]
