"""The gate's options from the command line. gradgate reads the text, so they need no type=.

python examples/configuration/with_argparse.py --clip "ZClip(z=2)" --accumulate "Budget(64)"
"""

from __future__ import annotations

import argparse

import torch

from gradgate.torch import Gate


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--clip", default="1.0", help="a limit, rules, or None")
    parser.add_argument("--accumulate", default="1", help="a length, a Budget or a Schedule")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    gate = Gate(model, optimizer, clip=args.clip, accumulate=args.accumulate)

    def loss_of(inputs: torch.Tensor) -> torch.Tensor:
        return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()

    for report in gate.train(torch.randn(8, 16, 8), loss_of, weight=len):
        print(f"{report.weight:.0f} rows: {report}")


if __name__ == "__main__":
    main()
