"""An explanation's fields and its one or two sentences."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch

from gradgate._core.errors import listing
from gradgate._core.explanation import Cause, Explanation
from gradgate.torch._diagnosis.origins import Doubt, Origin
from gradgate.torch._diagnosis.sites import Site

_MOST_ROWS_SHOWN = 8


class Culprit(NamedTuple):
    """A micro-batch, and if they are known its rows."""

    batch: int | None = None
    rank: int | None = None
    has_peers: bool = False
    """Whether there are other ranks."""
    rows: tuple[int, ...] | None = None

    def says(self, verb: str) -> str:
        """Such as "Rows 3 and 5 of micro-batch 2 make"."""
        whole = "the batch" if self.batch is None else f"micro-batch {self.batch}"
        whole += f" on rank {self.rank}" if self.has_peers else ""
        if self.rows is None:
            return f"{whole[0].upper()}{whole[1:]} {verb}s"
        of = "" if whole == "the batch" else f" of {whole}"
        if len(self.rows) == 1:
            return f"Row {self.rows[0]}{of} {verb}s"
        shown = list(map(str, self.rows[:_MOST_ROWS_SHOWN]))
        last = f"{more} more" if (more := len(self.rows) - len(shown)) else shown.pop()
        return f"Rows {', '.join(shown)} and {last}{of} {verb}"

    def explanation(self, cause: Cause, text: str, site: Site | None = None) -> Explanation:
        site = site or Site()
        fields: dict[str, Any] = {"batch": self.batch, "rank": self.rank, "rows": self.rows}
        fields.update(module=site.module, operator=site.operator, where=site.where)
        return Explanation(cause, _text=text, **fields)


def nonfinite(
    culprit: Culprit, origin: Origin | None, loss_is_finite: bool, places: list[int]
) -> Explanation:
    """``places`` says where along its first axis an input is not finite."""
    cause: Cause = "backward" if loss_is_finite else "forward"
    if origin is None:
        text = f"{culprit.says('make')} NaN or inf in the {cause} pass, at a place not found."
        return culprit.explanation(cause, text)
    site, value = origin.site, origin.value
    if origin.held_by == "input":
        text = f"{culprit.says('hold')} {value} in `{origin.name}`"
        text += f", at {listing(places)} on its first axis." if places and not culprit.rows else "."
        if loss_is_finite:
            text += " The loss masks it out, but the backward pass multiplies by it."
        return culprit.explanation("input", text)
    if origin.held_by is not None:
        holder = f"The {origin.held_by} `{origin.name}`" if origin.name else "A weight of the loss"
        text = f"{holder} holds {value}, so no batch is to blame. Load an earlier checkpoint."
        return culprit.explanation("weights", text, site)
    if origin.doubt == Doubt.UNSEEN:
        text = (
            f"{culprit.says('get')} NaN or inf from {place(site)}. That memory was never written, "
            "or was filled by another rank or by a kernel that PyTorch cannot look into."
        )
        return culprit.explanation(cause, text, site)
    phase = "backward" if site.backward else "forward"
    text = f"{culprit.says('make')} {value} in the {phase} pass of {place(site)}."
    if loss_is_finite and not site.backward:
        text += " The loss does not show it, but the backward pass multiplies by it."
    elif origin.masks:
        mask = min(origin.masks, key=lambda each: each.order)
        source = f"`{mask.name}`" if mask.name else place(mask.site)
        text += f" The -inf that leads to it comes from {source}."
    elif origin.lost_eps:
        text += f" Its epsilon of {origin.lost_eps:g} is 0 in float16. Use 1e-4, or float32."
    elif value != "NaN" and origin.dtype == torch.float16 and not origin.at_pole:
        text += " That is in float16, which ends at 65504."
    elif culprit.rows is None:
        text += " No rows could be singled out."
    return culprit.explanation(cause, text, site)


def empty(culprit: Culprit, origin: Origin | None = None) -> Explanation:
    subject = "The window holds" if culprit == Culprit() else culprit.says("hold")
    text = (
        f"{subject} nothing that counts, so the loss is a mean of nothing, which is NaN. Look for "
        "labels that are all ignored or masked, as after truncation."
    )
    return culprit.explanation("empty", text, origin.site if origin else None)


def table_rows(culprit: Culprit, module: str, ids: set[int], origin: Origin) -> Explanation:
    """``ids`` are the rows of an embedding that hold NaN or inf, or that are 0 and lead to it."""
    rows = f"Row{'s' * (len(ids) > 1)} {listing(sorted(ids))} of the embedding `{module}`"
    if origin.held_by:
        text = f"{rows} {'hold' if len(ids) > 1 else 'holds'} {origin.value}."
        remedy = "Initialise it, or load an earlier checkpoint."
    else:
        text = f"{rows} {'are' if len(ids) > 1 else 'is'} all 0, which makes {origin.value} in "
        text += f"{place(origin.site)}."
        remedy = "Initialise it, or add an epsilon there."
    text += f" {culprit.says('use')} it. {remedy}"
    if origin.site.backward:  # the forward pass can take such a row, so the derivative is at fault
        return culprit.explanation("backward", text, origin.site)
    return culprit.explanation("weights", text, origin.site._replace(module=module))


def overflowing_sum(name: str, dtype: torch.dtype) -> Explanation:
    text = (
        f"Each micro-batch gives `{name}` a finite gradient, and their sum can overflow {dtype}. "
        "Try accumulate_dtype=torch.float32."
    )
    return Culprit().explanation("backward", text, Site(name.rpartition(".")[0]))


def transient(culprit: Culprit, what: str = "NaN or inf") -> Explanation:
    subject = "The batches gave" if culprit.batch is None else culprit.says("give")
    text = (
        f"{subject} no {what} when run again. Unless the loss has a generator or a state of its "
        "own, or writes to its batch, suspect the hardware, an operator that is not deterministic, "
        "or torch.compile."
    )
    return culprit.explanation("transient", text)


def unrepeatable() -> Explanation:
    text = (
        "A good batch gives another loss each time that it is run, so running the bad one again "
        "would prove nothing, and no later step is explained. The model or the loss has a state "
        "that cannot be restored: keep it in a module's buffers or attributes."
    )
    return Culprit().explanation("transient", text)


def spike(culprit: Culprit, times: float | None, alike: int) -> Explanation:
    """Its gradient is ``times`` a typical micro-batch's, and ``alike`` others are near it."""
    if culprit.rows is None and times is None:
        text = (
            "No micro-batch and no row stands out in this spike. Either all of this window's data "
            "is unusual, or the weights have gone wrong, as at too high a learning rate."
        )
        return Culprit().explanation("spike", text)
    text = f"{culprit.says('lead' if alike or times is None else 'cause')} the spike."
    if times is not None:
        text += f" That micro-batch's gradient is {times:,.0f} times a typical one's"
        text += (
            f", and {alike} more of this window stand{'s' * (alike == 1)} out." if alike else "."
        )
    return culprit.explanation("spike", text)


def place(site: Site) -> str:
    inside = {None: "outside any module", "": "in the model's own `forward`"}
    operator = "a cast (`to`)" if site.operator == "to" else f"`{site.operator}`"
    text = f"{operator}, {inside.get(site.module, f'in `{site.module}`')}"
    return text if site.where is None else f"{text} ({os.path.basename(site.where)})"
