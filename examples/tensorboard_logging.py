"""Send each update's report to TensorBoard. View it with `tensorboard --logdir out/tensorboard`."""

from __future__ import annotations

import argparse

import torch
from torch.utils.tensorboard import SummaryWriter

from gradgate import Report
from gradgate.torch import Gate


def log_report(writer: SummaryWriter, report: Report) -> None:
    fields = report.as_dict()
    step = fields.pop("step")
    for name, value in fields.items():
        if isinstance(value, float | int):
            writer.add_scalar(f"gate/{name}", value, step)
    for group in ("tensor_norms", "update_ratios", "losses"):
        for name, value in (fields[group] or {}).items():
            writer.add_scalar(f"{group}/{name}", value, step)
    if report.skipped:
        writer.add_text("gate/skips", f"{report.reason} {', '.join(report.nonfinite)}", step)
    if report.explanation:
        writer.add_text("gate/explanations", str(report.explanation), step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logdir", default="out/tensorboard")
    parser.add_argument("--log", help="also write a log for `gradgate report` to this file")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    gate = Gate(model, torch.optim.SGD(model.parameters(), lr=0.1), clip=1.0, log=arguments.log)
    with SummaryWriter(arguments.logdir) as writer:
        for step in range(50):
            inputs = torch.randn(64, 8)
            targets = inputs.sum(dim=1, keepdim=True)
            if step == 30:
                targets[0] = torch.nan  # a bad label, to show a skip
            gate.backward(torch.nn.functional.mse_loss(model(inputs), targets))
            if report := gate.step():
                log_report(writer, report)
    gate.close()
    print(f"Wrote {gate.updates} updates and {gate.skips} skip to {arguments.logdir}")


if __name__ == "__main__":
    main()
