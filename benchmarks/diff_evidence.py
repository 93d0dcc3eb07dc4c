"""Run `gradgate diff` on the corpus, and print the results behind docs/evidence/diff.md."""

from __future__ import annotations

import argparse
import re

from diff_corpus.kit import verdict_of
from diff_corpus.pairs import FAULTY, RIGHT, UNLIKE, right_pairs_from
from harness import header, row

_FIGURES = r"at most (\S+) and the steps by (\S+), .* explains (\S+) and (\S+)\."


def over_seeds(seeds: range) -> None:
    pairs = {f"Seed {s}, {name}": p for s in seeds for name, p in right_pairs_from(s).items()}
    alarms = short = 0
    for name, pair in pairs.items():
        if not pair.is_met_by(found := verdict_of(pair.a, pair.b)):
            alarms, short = alarms + (found.verdict != "same"), short + (found.verdict == "same")
            print(f"{name}: {found.message}", flush=True)
    print(f"{len(pairs)} right pairs: {alarms} false alarms, and {short} compared only in part.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the pairs that have one of these")
    parser.add_argument("--messages", action="store_true", help="print each message too")
    parser.add_argument("--seeds", type=int, nargs=2, help="look for false alarms in this range")
    arguments = parser.parse_args()
    if arguments.seeds:
        return over_seeds(range(*arguments.seeds))
    for title, pairs in (("Right", RIGHT), ("Faulty", FAULTY), ("Rightly unlike", UNLIKE)):
        names = [n for n in pairs if any(word in n for word in arguments.words or [""])]
        columns = ("Gradients (floor)", "Steps (floor)") if pairs is RIGHT else ("Update", "Cause")
        header(f"{title} pair", "Verdict", *columns)
        met = 0
        for name in names:
            found = verdict_of(*pairs[name][:2])
            met += (is_met := pairs[name].is_met_by(found))
            verdict = found.verdict + ", pinned" * ("draws pinned" in found.message)
            cells = [str(found.update), f"`{found.cause}`"]
            if "exactly equal" in found.message:
                cells = ["0", "0"]
            if figures := re.search(_FIGURES, found.message):
                cells = [f"{figures[1]} ({figures[3]})", f"{figures[2]} ({figures[4]})"]
            row(name, verdict if is_met else f"**{verdict}: wrong**", *cells)
            if arguments.messages or not is_met:
                print(f"    {found.message}")
        print(f"\n{title}: {met} of {len(names)} as they should be.")


if __name__ == "__main__":
    main()
