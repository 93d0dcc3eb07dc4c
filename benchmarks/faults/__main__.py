"""What gradgate, PyTorch's anomaly mode and DebugUnderflowOverflow say of planted faults.

Run it as `python benchmarks/faults`. It downloads distilgpt2 (350 MB) on its first run.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import re
import sys
import warnings
from pathlib import Path

import torch
from planted import FAULTS, Fault, Setting, convnet, gpt2, llama, planted
from transformers.debug_utils import DebugUnderflowOverflow

from gradgate.torch import Gate, explain

sys.path.append(str(Path(__file__).parents[1]))
import harness

NAMES = {gpt2: "distilgpt2", llama: "Llama", convnet: "ConvNet"}


def ours(setting: Setting) -> tuple[str, tuple[object, ...]]:
    found = explain(setting.model, setting.loss_of, setting.batch)
    if found is None:
        return "nothing", ()
    parts = [found.cause, *(f"`{name}`" for name in (found.operator, found.module) if name)]
    parts += [f"row {row}" for row in found.rows or ()]
    return ", ".join(parts), (found.cause, found.module, found.operator, found.rows)


def anomaly_mode(setting: Setting) -> str:
    """The node that it names. It also prints the traceback of that node's forward call."""
    try:
        with torch.autograd.set_detect_anomaly(True):
            setting.loss_of(setting.batch).backward()
    except RuntimeError as error:
        return "`{}`".format(re.findall(r"Function '(\w+)'", str(error))[0])
    return "nothing"


def debug_overflow(setting: Setting) -> str:
    """The module in which it stops."""
    DebugUnderflowOverflow(setting.model, max_frames_to_save=1)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            setting.loss_of(setting.batch).backward()
        except ValueError:
            return "`{}`".format(printed.getvalue().split("metadata\n")[-1].split()[0])
    return "nothing"


def table() -> None:
    harness.header("Model", "Fault", "gradgate", "Anomaly mode", "`DebugUnderflowOverflow`")
    right = 0
    for fault in FAULTS:
        text, found = ours(planted(fault, pretrained=True))
        right += (is_right := found == (fault.cause, fault.module, fault.operator, fault.rows))
        peers = [peer(planted(fault, pretrained=True)) for peer in (anomaly_mode, debug_overflow)]
        where = f" in `{fault.module}`" if fault.module else ""
        harness.row(
            NAMES[fault.build], fault.what + where, text + " (wrong)" * (not is_right), *peers
        )
    print(f"\ngradgate names the cause, module, operator and rows of {right} of {len(FAULTS)}.")

    clean = [fault for fault in FAULTS if callable(fault.plant)]
    blamed = 0
    for fault in clean:
        setting = planted(fault, pretrained=True)
        setting.batch["odd"][:] = False
        blamed += ours(setting)[0] != "nothing"
    print(f"It blames something in {blamed} of {len(clean)} clean batches of the same models.")


def cost(fault: Fault) -> None:
    setting = planted(fault, pretrained=True)
    ms = harness.in_turn(
        {
            "pass": lambda: setting.loss_of(setting.batch).backward(),
            "explain": lambda: explain(setting.model, setting.loss_of, setting.batch),
        },
        prepare=setting.model.zero_grad,
        seconds=0,
        least=3,
    )
    harness.row(fault.what, ms["pass"], ms["explain"], harness.times(ms["explain"] / ms["pass"]))


def healthy_step() -> None:
    setting = gpt2(pretrained=True)
    optimizer = torch.optim.AdamW(setting.model.parameters(), lr=1e-6, fused=True)
    gates = {on: Gate(setting.model, optimizer, clip=1.0, explain=on) for on in (False, True)}
    ms = harness.in_turn(
        {
            str(on): lambda g=gate: g.update([setting.batch], setting.loss_of)
            for on, gate in gates.items()
        }
    )
    print(
        f"\nA healthy update takes {ms['False']:.0f} ms, and with explain=True {ms['True']:.0f} ms."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["table", "cost"], help="by default both")
    part = parser.parse_args().part
    warnings.simplefilter("ignore")  # anomaly mode's tracebacks
    harness.machine(f"torch {torch.__version__}")
    if part != "cost":
        table()
    if part != "table":
        harness.header("Fault in distilgpt2", "One pass, ms", "`explain`, ms", "Passes")
        for fault in FAULTS[0], FAULTS[1], FAULTS[5]:
            cost(fault)
        healthy_step()


if __name__ == "__main__":
    main()
