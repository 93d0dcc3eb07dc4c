"""The sentences of a verdict: the evidence, and the likely mend."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gradgate._core.errors import listing
from gradgate._diff.floors import MARGIN, Gap, are_equal
from gradgate._diff.lining_up import comparable_rows
from gradgate._diff.runs import Facts, RecordedUpdate, Run
from gradgate._diff.sketches import whole
from gradgate._log.wording import counted

INCOMPARABLE = "The runs cannot be compared:"
_SAME_BATCH = "Make batch size × micro-batches × ranks equal, and treat a last short window alike."
_NEAR = 0.02
_COARSE = 0.1
"""From this tolerance on, the message says how large a fault could hide."""


def _share(value: float) -> str:
    if not math.isfinite(value):
        return "NaN or inf"
    if value >= 0.001:
        return f"{value:.0%}" if value >= 0.1 else f"{value:.1%}"
    return f"{value:.0e}".replace("e-0", "e-") if value else "0"


def _factor(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.{3 + (abs(value - 1) < 0.1) * 2}g}"


def _both(a: Facts, b: Facts) -> list[tuple[str, Facts, Facts]]:
    return [("B", b, a), ("A", a, b)]


def _resumed(a: RecordedUpdate, b: RecordedUpdate) -> str | None:
    """The run in which a new process begins at this update."""
    return next((name for name, own, _ in _both(a.facts, b.facts) if own.jump is not None), None)


def evidence(gap: Gap, names: Sequence[str], what: str) -> str:
    lines = gap.beyond
    (most, floor), count = gap.relative(lines[:1]), int((gap.sizes != 0).sum())
    return (
        f"The {what} differ in {len(lines)} of {counted(count, 'tensor')}, most in "
        f"{names[lines[0]]!r}: by {_share(most)}, where rounding explains {_share(floor)}."
    )


# Runs that agree.


def same(gradients: Sequence[Gap], steps: Sequence[Gap], dtype: str) -> str:
    (gradient, gradient_floor), (step, step_floor) = (
        max(gap.relative() for gap in gaps) for gaps in (gradients, steps)
    )
    text = (
        f"The runs train alike over {counted(len(steps), 'update')}. The gradients differ by at "
        f"most {_share(gradient)} and the steps by {_share(step)}, where rounding in {dtype} "
        f"explains {_share(gradient_floor)} and {_share(min(step_floor, 1))}."
    )
    if step_floor > 0.5:
        text += " So the steps say little."
    if are_equal([*gradients, *steps]):
        text = f"{text.partition('. ')[0]}. Their gradients and steps are exactly equal."
    if not any(gap.sizes.any() for gap in gradients):
        return f"{text} But all their gradients are zero."
    hidden = [MARGIN * gap.relative()[1] for gap in gradients]
    if gradient and max(hidden) > _COARSE:
        text += (
            f" A fault could hide below {_share(min(hidden[0], 1))} of the first gradient, and "
            f"below {_share(min(max(hidden), 1))} of a later one."
        )
        text += "" if dtype == "float32" else " For a closer look, compare them in float32."
    return text


def both_ended(count: int) -> str:
    return f"Both commands ended after {counted(count, 'update')}."


def both_nonfinite(index: int) -> str:
    return f"at update {index} both step on NaN or inf, so nothing is compared from there on."


def too_noisy(index: int, difference: float, floor: float) -> str:
    return (
        f"at update {index} the gradients differ by {_share(difference)}, and rounding alone moves "
        f"them by {_share(floor)}, so nothing is compared from there on. A lower rate or a higher "
        "precision may keep the runs together."
    )


def pinned(a: Run, b: Run) -> str:
    text = (
        "The runs may have drawn different random numbers, so both were run again with their draws "
        f"pinned ({', '.join(sorted({*a.pinned, *b.pinned}))}). This verdict is for those runs"
    )
    text += ", which ran without torch.compile." if a.is_compiled or b.is_compiled else "."
    if {"randint", "random", "multinomial"} & {*a.pinned, *b.pinned}:
        text += " Rows that are picked at random were all alike there, which hides some faults."
    return text


# Runs that had other inputs.


def other_start(a: Run, b: Run, lines: Sequence[int], apart: float) -> str:
    sizes = [
        sum(tensor.elements for line, tensor in enumerate(run.tensors) if _has(run, line))
        for run in (a, b)
    ]
    names = listing([a.tensors[line].name for line in lines], 3)
    if sizes[0] != sizes[1]:
        return (
            f"their models differ in {names}. A's has {sizes[0]:,} weights and B's {sizes[1]:,}. "
            "Give both the same model, with the same tensors tied and the same start on all ranks."
        )
    return (
        f"they start from other weights in {names}, by up to {_share(apart)}. Set the same seed "
        "just before the model is built, or load one checkpoint in both. If a command resumes by "
        "itself, let it delete its old checkpoints first."
    )


def _has(run: Run, line: int) -> bool:
    return bool(run.start[line].any() or any(each.gradients[line].any() for each in run.updates))


def does_not_repeat(name: str, cause: str) -> str:
    what = {"weights": "first weights", "data": "rows"}.get(cause, "gradients")
    return (
        f"{name} had other {what} when it was run again, so its rounding cannot be measured. Seed "
        "all its generators with fixed numbers, and let it delete its old checkpoints first."
    )


def jump(name: str, size: float) -> str:
    return (
        f"{name} goes on in a new process, whose weights are {_share(size)} away from where the "
        "last one left them. Load all of the model's state, in full precision, from a checkpoint "
        "that was saved after the last step."
    )


def ends_early(counts: Sequence[int]) -> str:
    short, long = ("A", "B") if counts[0] < counts[1] else ("B", "A")
    return (
        f"{short} ends after {counted(min(counts), 'update')}, and {long} goes on. Up to there "
        f"they agree. Look for a last window that is dropped, or pass --updates {min(counts)}."
    )


def data(
    index: int, kind: str, common: int, a: RecordedUpdate, b: RecordedUpdate, evidence: str
) -> str:
    first, second = a.rows[kind], b.rows[kind]
    noun = "inputs" if kind == "inputs" else "labels"
    shared = f"{common:,} in common" if len(first.hashes) and len(second.hashes) else "not the same"
    text = f"A has {counted(first.number, 'row')} of {noun} and B has {second.number:,}, {shared}."
    repeats = [len(rows.hashes) - len(np.unique(rows.hashes, axis=0)) for rows in (first, second)]
    if name := _resumed(a, b):
        mend = f"{name} resumes here: restore its place in the data, and its random state."
    elif first.number != second.number:
        mend = _SAME_BATCH
    elif kind == "inputs" and repeats[0] != repeats[1] and max(a.facts.ranks, b.facts.ranks) > 1:
        mend = "One run has rows twice. Give each rank its own, as a DistributedSampler does."
    elif index:
        mend = "Look at how each shuffles a new epoch, and at what it does with a last short batch."
    else:
        mend = "Give both the same data in the same order, with no shuffle or augmentation."
    return f"{text} {evidence} {mend}"


def other_amounts(noun: str, first: int, second: int) -> str:
    return f"A has {first:,} {noun} to an update and B has {second:,}. {_SAME_BATCH}"


def draws(index: int, a: RecordedUpdate, b: RecordedUpdate, evidence: str) -> str:
    if a.facts.drew != b.facts.drew:
        mend = (
            f"Only {'A' if a.facts.drew else 'B'} draws in its forward pass. Has the other left "
            "its model in eval(), or turned its dropout off?"
        )
    elif name := _resumed(a, b):
        mend = f"{name} resumes here: save and restore the state of torch, NumPy and random."
    elif index:
        mend = "Something else, such as validation, has drawn in one. Put it inside fork_rng()."
    else:
        mend = "Only PyTorch's draws can be pinned. Turn off those of NumPy and random."
    return f"the forward passes drew different random numbers. {evidence} {mend}"


def other_places(only_a: Sequence[str], only_b: Sequence[str]) -> str:
    parts = [f"{n} draws {' and '.join(k)}" for n, k in (("A", only_a), ("B", only_b)) if k]
    return (
        f"{', and '.join(parts)}, unlike the other. Pinned, all such draws are equal, so it would "
        "not show if one run drew anew what the other uses twice. Draw in the same places in both."
    )


def other_draws(only_a: Sequence[str], only_b: Sequence[str]) -> str:
    parts = [f"only {n} has {' and '.join(k)}" for n, k in (("A", only_a), ("B", only_b)) if k]
    return (
        f"they draw in different ways: {', and '.join(parts)}. Give both the same dropout and "
        "shuffling, and see that both models are in train() mode."
    )


# Runs that made something else of the same inputs.


def scale(factor: float, a: Facts, b: Facts, gap: Gap) -> str:
    mend = _scale_mend(factor, a, b) or ". Look for a sum in the place of a mean, or a loss weight."
    text = f"B's gradient is {_factor(factor)} times A's in every tensor"
    return f"{text}{mend} Rounding explains {_share(gap.relative()[1])}."


def _scale_mend(factor: float, a: Facts, b: Facts) -> str:
    for power, window_fault, ranks_fault in (
        (1, "not divided by the window", "summed over them"),
        (-1, "divided by it twice", "divided by them twice"),
    ):
        for (name, own, other), ratio in zip(_both(a, b), (factor, 1 / factor), strict=True):
            for count, others, noun, fault in (
                (own.passes, other.passes, "micro-batches to an update", window_fault),
                (own.ranks, other.ranks, "ranks", ranks_fault),
            ):
                fitting = (count, count / others) if count > 1 and count >= others > 0 else ()
                if any(each > 1 and abs(ratio**power / each - 1) < _NEAR for each in fitting):
                    return f", and {name} has {count} {noun}. Its loss is probably {fault}."
    return ""


def unaveraged(a: Facts, b: Facts) -> str:
    for name, own, other in _both(a, b):
        if own.spread > _NEAR and other.spread < 1e-3:
            return (
                f"{name}'s ranks step on gradients that are {_share(own.spread)} apart, so they "
                "are not averaged. Call the wrapper, with a window's last pass outside no_sync()."
            )
    return ""


def gradients(
    a: RecordedUpdate, b: RecordedUpdate, gap: Gap, names: Sequence[str], evidence: str
) -> str:
    are_known = bool(comparable_rows(a, b))
    text = "the same weights " + ("and rows " if are_known else "") + "give other gradients."
    ratio = whole(b.gradients) / (whole(a.gradients) or math.nan)
    if abs(math.log(ratio or 1.0)) > math.log(1.5):
        evidence += f" B's norm is {_factor(ratio)} times A's."
    mend = _gradients_mend(a, b, gap, names)
    unseen = "" if are_known else " The rows could not be seen, so check that they are the same."
    return f"{text} {evidence} {mend}{unseen}"


def means_of_means(a: Facts, b: Facts) -> list[str]:
    """A sentence for each run whose targets count unequally, in batches unlike the other's."""
    sentences = []
    for name, facts, others in _both(a, b):
        each = [share / count for share, count in zip(facts.shares, facts.targets, strict=False)]
        is_uneven = max(each, default=0) > 1.01 * min(each, default=0)
        if is_uneven and len(set(facts.targets)) > 1 and facts.targets != others.targets:
            sentences.append(
                f"{name}'s batches have from {min(facts.targets):,} to {max(facts.targets):,} "
                "targets, so it probably takes a mean of means: weigh each batch by its count."
            )
    return sentences


def _gradients_mend(a: RecordedUpdate, b: RecordedUpdate, gap: Gap, names: Sequence[str]) -> str:
    for name, own, other in (("B", b, a), ("A", a, b)):
        if not np.isfinite(own.gradients).all():
            return f"{name}'s gradient is not finite, and it steps all the same."
        if lacking := [names[line] for line in gap.beyond if not own.gradients[line].any()]:
            return f"{name} has none for {listing(lacking, 3)}: frozen, detached or not optimized?"
        if own.facts.is_stale > other.facts.is_stale:
            return f"{name} has not cleared the last update's gradients: call zero_grad()."
        if own.facts.lost > other.facts.lost:
            return (
                f"{name} clears its gradients inside the window: call zero_grad() after the step."
            )
    mends = means_of_means(a.facts, b.facts)[:1]
    typical = np.median((gap.distances / gap.sizes)[gap.sizes > 0])
    if gap.relative(gap.beyond[:1])[0] > 10 * typical:
        mends.append("Look at a term of the loss that acts on that tensor, and at its weight.")
    if mixer := _mixer(a.facts, b.facts):
        mends.insert(
            0,
            f"{mixer} mixes the rows of a batch, and the runs' batches differ in size. So they "
            "rightly differ: to compare the rest, give both batches of one size.",
        )
    return " ".join(mends) or "Look at the loss, its labels, and the model and its options."


def _mixer(a: Facts, b: Facts) -> str | None:
    """An operation of both runs whose size follows the batch's."""
    first, second = set(a.mixes), set(b.mixes)
    kinds = [{each.partition(":")[0] for each in own} for own in (first - second, second - first)]
    common = kinds[0] & kinds[1]
    return "Batch norm" if "batch norm" in common else "The loss or the model" if common else None


def skips(a: Facts, b: Facts) -> str:
    return (
        f"before it, A has skipped {counted(a.skips, 'step')} and B {b.skips}, as a GradScaler or "
        "a gate does on NaN or inf. If the loss scale is only settling, lower its init_scale."
    )


def rate(
    index: int, a: RecordedUpdate, b: RecordedUpdate, lines: Sequence[int], names: Sequence[str]
) -> str:
    first, second = a.rates[lines[0]], b.rates[lines[0]]
    is_everywhere = len(lines) >= a.gradients.any(1).sum()
    where = "" if is_everywhere else f" for {listing([names[line] for line in lines], 3)}"
    if name := _resumed(a, b):
        mend = f"{name} resumes here: save and restore the scheduler's state."
    elif index:
        mend = "Give both schedules the same length, and step each once for an update."
    else:
        mend = "Give both the same rate and warm-up."
    return (
        f"the gradients agree, but the learning rate{where} is {first:.7g} in A and {second:.7g} "
        f"in B. {mend}"
    )


def lost_steps(name: str, share: float) -> str:
    return (
        f"{name}'s 16-bit weights move only {_share(share)} as far as the other run's, as most of "
        "each step is rounded away. Keep them in float32, or round them stochastically."
    )


def other_set_up(index: int, a: RecordedUpdate, b: RecordedUpdate) -> str:
    """What is known to differ between the optimizers or the clips, if anything."""
    if index and a.facts.has_state != b.facts.has_state:
        return (
            f"{'B' if a.facts.has_state else 'A'}'s optimizer has no state here, so it has lost "
            "its moments: keep one optimizer, and save and restore its state_dict()."
        )
    first, second = a.facts.settings, b.facts.settings
    if keys := [key for key in first if second.get(key, first[key]) != first[key]]:
        return " ".join(f"The {key} is {first[key]} in A and {second[key]} in B." for key in keys)
    kept = [whole(u.gradients * u.kept[:, None]) / (whole(u.gradients) or 1.0) for u in (a, b)]
    if abs(kept[0] - kept[1]) > _NEAR * max(kept):
        clips = [" and ".join(each.facts.clips) or "no clip" for each in (a, b)]
        return (
            f"A keeps {_share(kept[0])} of its gradient ({clips[0]}) and B {_share(kept[1])} "
            f"({clips[1]}). Clip both alike: once, after unscaling and before the step."
        )
    return ""


def step(index: int, a: RecordedUpdate, b: RecordedUpdate, evidence: str) -> str:
    mend = other_set_up(index, a, b)
    for name, own, other in (("B", b, a), ("A", a, b)):
        if not mend and (np.isnan(own.rates) & other.changes.any(1)).any():
            mend = f"{name}'s optimizers leave out tensors that the other's step."
    mend = mend or "Look at the optimizer's state and groups, and at what else writes to weights."
    return f"the same gradients and rates move the weights differently. {evidence} {mend}"
