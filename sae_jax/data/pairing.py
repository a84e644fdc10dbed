"""Which row of one view goes with which row of the other."""

import numpy as np

from sae_jax.data.forms.contents import Contents
from sae_jax.errors import UsageError


def pair(first: Contents, second: Contents) -> None:
    """Keeps the rows that have a partner and a whole target, in the first view's order."""
    by_id = {first.id_kind, second.id_kind} <= {"name", "row name"}
    left, right = _by_id(first, second) if by_id else _by_position(first, second)
    is_whole = ~first.blank[left]
    if second.x.ndim == 2:
        is_whole &= ~np.isnan(second.x).any(axis=1)[right]
    if gaps := np.count_nonzero(~is_whole & ~(first.blank[left] & second.blank[right])):
        first.notes.append(f"{gaps:,} pairs with an empty view or a missing target are left out.")
    if not is_whole.any():
        raise UsageError("Every pair lacks a value in the second view. --ignore its empty columns.")
    first.keep(left[is_whole])
    second.keep(right[is_whole])
    _check_order(first, second)
    first.ids = second.ids if first.id_kind is None and second.id_kind else first.ids
    first.groups = second.groups if first.groups is None else first.groups


def _check_order(first: Contents, second: Contents) -> None:
    """Views that name the same groups, or ids that repeat, must name them in the same order."""
    left, right = (view.ids if view.groups is None else view.groups for view in (first, second))
    if left is None or right is None or (first.groups is None and second.groups is None):
        return
    left, right = left.astype(str), right.astype(str)
    shared = min(np.isin(left, right).mean(), np.isin(right, left).mean())
    if shared > 0.9 and (left != right).any():
        raise UsageError(
            f"The views are not in one order: row {(left != right).argmax() + 1} is in another "
            "group in each. Sort them alike, or give both a column of ids that never repeat."
        )


def _by_id(first: Contents, second: Contents) -> tuple[np.ndarray, np.ndarray]:
    ids = [view.row_ids.astype(str) for view in (first, second)]
    if np.array_equal(ids[0], ids[1]):
        return np.arange(len(first.x)), np.arange(len(first.x))
    rows = [np.flatnonzero(names != "") for names in ids]
    ids = [names[named] for names, named in zip(ids, rows, strict=True)]
    shared, left, right = np.intersect1d(ids[0], ids[1], return_indices=True)
    lengths = sorted(map(len, ids))
    # Row names that were counted afresh, or ids counted from 0 and from 1, overlap by accident.
    is_recounted = "row name" in (first.id_kind, second.id_kind) or lengths[0] == lengths[1]
    counts = any(np.char.isdigit(i).all() and (np.diff(i.astype(float)) == 1).all() for i in ids)
    fewest_shared = lengths[0] if counts and is_recounted else lengths[0] / 2
    if len(shared) < fewest_shared or any(len(np.unique(names)) < len(names) for names in ids):
        raise UsageError(
            f"The views' ids repeat or differ: they share {len(shared):,} of {lengths[1]:,}. Make "
            "them agree, or --ignore the column of ids to pair the rows in order."
        )
    lone = sum(lengths) - 2 * len(shared)
    remark = f" {lone:,} rows have no partner." if lone else ""
    first.notes.append(f"The views are paired by id.{remark}")
    order = np.argsort(left)
    return rows[0][left[order]], rows[1][right[order]]


def _by_position(first: Contents, second: Contents) -> tuple[np.ndarray, np.ndarray]:
    """An empty row keeps its place, unless the views agree only without their empty rows."""
    left, right = (np.flatnonzero(~view.blank) for view in (first, second))
    shorter = min(len(first.x), len(second.x))
    if max(left.max(initial=0), right.max(initial=0)) < shorter:
        return np.arange(shorter), np.arange(shorter)
    if len(left) != len(right):
        raise UsageError(
            f"There are {len(left):,} examples but {len(right):,} rows in the second view. The row "
            "counts must match, with row i of each describing the same example, or both need ids."
        )
    first.notes.append("The views have as many rows only without their empty ones, so those go.")
    return left, right
