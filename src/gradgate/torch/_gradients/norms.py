"""From the norms of local shards to those of whole tensors, the same on every rank.

Where a group's ranks hold parts of a tensor, their norms are joined. Where they hold copies, the
greatest counts. Back ends disagree on the greatest of NaN and a number, so no NaN is ever sent.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.norms import Norms
from gradgate.torch._gradients.collectives import all_reduce, all_reduce_max
from gradgate.torch._gradients.layout import Round, distinct_groups
from gradgate.torch._kernels.arrays import backend_on

# The squares of float64 numbers span twice float64's exponents. So a norm is sent in one of three
# rows, for small, medium and large ones, each scaled so that its squares neither overflow nor
# underflow. A row's norms come back as scale × ratio, with room for one that overflows a float.
_ROWS = (
    (2.0**600, 1.0, 2.0**-600),  # what a norm is multiplied by
    (-1.0, 2.0**-300, 2.0**-300),  # the row takes it if it is then above this,
    (2.0**300, 2.0**300, math.inf),  # and at most this
    (2.0**-536, 1.0, 2.0**536),  # the scale of a sum's root
    (2.0**-64, 1.0, 2.0**64),  # and the ratio
)

# A sum can carry copies if each rank has columns of its own. Beyond this many (0.6 MB), a second
# collective is cheaper.
_MAX_COPY_COLUMNS = 1 << 14


def reduce_norms(norms: Norms, ord: float, rounds: Sequence[Round], device: torch.device) -> Norms:
    """One all-reduce a round for 2-norms, and up to two for the others. Returns tensors."""
    backend = backend_on(device)
    if ord != 2 or backend.dtype != torch.float64:
        return _reduce_in_two_steps(norms, ord, rounds, backend)
    return _from_squares(_reduce_rows(_squares(norms, backend), rounds, backend), backend)


def reduce_with_codes(
    norms: Norms, codes: Sequence[int] | Array, rounds: Sequence[Round], device: torch.device
) -> tuple[Norms, Tensor]:
    """The whole 2-norms, and in the same all-reduces each tensor's code.

    A code is 0 on a rank that lacks the tensor, and the same on all others.
    """
    backend = backend_on(device)
    if backend.dtype != torch.float64:
        anywhere = all_reduce_max(codes, distinct_groups(rounds), device)
        return reduce_norms(norms, 2, rounds, device), anywhere
    sent = backend.constant(tuple(codes)) if isinstance(codes, Sequence) else backend.array(codes)
    rows = _reduce_rows(
        torch.cat([_squares(norms, backend), sent[None], sent.sign()[None]]), rounds, backend
    )
    return _from_squares(rows[:3], backend), rows[3] / rows[4].clamp_min(1)


def _squares(norms: Norms, backend: ArrayBackend) -> Tensor:
    """Three rows of squares. inf is in the last one, and inf in the first stands for NaN."""
    unit, above, at_most, _, _ = backend.constant(_ROWS)[..., None]
    scale = backend.array(norms.scale)
    sizes = scale * unit * backend.array(norms.ratio)
    squares = (sizes * sizes).masked_fill_((sizes <= above) | (sizes > at_most), 0.0)
    squares[1:].nan_to_num_(0.0, math.inf)
    return squares.nan_to_num_(math.inf, math.inf)  # type: ignore[no-any-return]


def _from_squares(squares: Tensor, backend: ArrayBackend) -> Norms:
    _, _, _, unit, ratio = backend.constant(_ROWS)[..., None]
    scale = squares.sqrt().mul_(unit)
    scale[0].nan_to_num_(posinf=math.nan)
    return Norms(backend.xp, scale, ratio).joint(2, 0)


def _reduce_rows(rows: Tensor, rounds: Sequence[Round], backend: ArrayBackend) -> Tensor:
    """A column for each tensor: summed where the tensor is cut, and otherwise the greatest."""
    count = rows.shape[1]
    for group, cut, waiting in rounds:
        if cut and len(cut) + len(waiting) < count:
            copies = tuple(i for i in range(count) if i not in cut and i not in waiting)
            reduced = _sum_and_max(rows, backend.constant(copies, torch.int64), group)
        else:
            operation = dist.ReduceOp.SUM if cut else dist.ReduceOp.MAX
            reduced = all_reduce(rows.clone() if waiting else rows, operation, group)
        rows = torch.where(_mask(backend, waiting, count), rows, reduced) if waiting else reduced
    return rows


def _sum_and_max(rows: Tensor, copies: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The greatest of the columns that ``copies`` lists, and the sum of the others."""
    size, count, held = dist.get_world_size(group), rows.shape[1], rows.index_select(1, copies)
    if size * len(copies) > _MAX_COPY_COLUMNS:
        total = all_reduce(rows.clone(), dist.ReduceOp.SUM, group)
        return total.index_copy_(1, copies, all_reduce(held, dist.ReduceOp.MAX, group))
    by_rank = rows.new_zeros(len(rows), size, len(copies))
    by_rank[:, dist.get_rank(group)] = held
    total = all_reduce(torch.cat([rows, by_rank.flatten(1)], 1), dist.ReduceOp.SUM, group)
    greatest = total[:, count:].unflatten(1, (size, -1)).amax(1)
    return total[:, :count].index_copy(1, copies, greatest).contiguous()


def _reduce_in_two_steps(
    norms: Norms, ord: float, rounds: Sequence[Round], backend: ArrayBackend
) -> Norms:
    """For any order and dtype: agree on the greatest part, and sum the powers relative to it."""
    scale, ratio = backend.array(norms.scale), backend.array(norms.ratio)
    nonfinite = scale.isinf() + 2.0 * scale.isnan().to(scale.dtype)  # 1 for inf, 2 for NaN
    scale = scale.nan_to_num(0.0, 0.0)
    rows = torch.stack([scale, torch.where(scale > 0, ratio, 0.0), nonfinite])
    for group, cut, waiting in rounds:
        greatest = all_reduce(rows.clone(), dist.ReduceOp.MAX, group)
        if cut:
            sizes = (rows[0] / greatest[0] * (rows[1] / greatest[1])).nan_to_num(0.0)
            if ord == math.inf:
                total = all_reduce(sizes, dist.ReduceOp.MAX, group)
            else:
                total = all_reduce(sizes**ord, dist.ReduceOp.SUM, group) ** (1 / ord)
            greatest[1] *= torch.where(_mask(backend, cut, len(scale)), total, 1.0)
        rows = (
            torch.where(_mask(backend, waiting, len(scale)), rows, greatest)
            if waiting
            else greatest
        )
    scale = torch.where(rows[2] > 1, math.nan, torch.where(rows[2] > 0, math.inf, rows[0]))
    return Norms(backend.xp, scale, torch.where((rows[0] > 0) & (rows[2] == 0), rows[1], 1.0))


def _mask(backend: ArrayBackend, members: Collection[int], count: int) -> Tensor:
    mask: Tensor = backend.constant(tuple(i in members for i in range(count)), torch.bool)
    return mask
