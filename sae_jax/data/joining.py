"""Matches the rows of each view with those of the other views and of the sample sheet."""

import itertools
import os
from collections.abc import Sequence

import numpy as np

from sae_jax.buckets.copies import local_input
from sae_jax.data import readers
from sae_jax.data.groups import Groups
from sae_jax.data.limits import reporting_damage
from sae_jax.data.readers import roles
from sae_jax.data.readers.raw_view import RawView, ReadRequest
from sae_jax.data.source import name_of
from sae_jax.data.spelling import listed, name_key
from sae_jax.data.tables import keys
from sae_jax.errors import UsageError

_TRANSPOSE_HINT = "If the samples are in columns, pass --transpose."


def _pair_rows(first: RawView, other: RawView) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the matching rows in each of two views."""
    _check_same_sequences(first, other)
    return _pair_by_id(first, other) if _have_ids(first, other) else _pair_by_position(first, other)


def _have_ids(first: RawView, other: RawView) -> bool:
    return {first.id_kind, other.id_kind} <= {"name", "row name"}


def join_partial_views(views: Sequence[RawView], *, minimum: int) -> None:
    """Outer join, in place. A sample needs `minimum` views, and gets blank rows for the rest."""
    first = views[0]
    for count, other in enumerate(views[1:], 1):
        left, right = _pair_rows(first, other)
        partners = np.full(len(first.x), -1)
        partners[left] = right
        # A row with no partner is a new sample only if it has an id that says so.
        is_new = ~other.is_blank & _have_ids(first, other)
        is_new[right] = False
        new = np.flatnonzero(is_new)
        padded = np.append(np.arange(len(first.x)), np.full(len(new), -1))
        for view in views[:count]:
            view.keep_rows_or_blanks(padded)
        other.keep_rows_or_blanks(np.append(partners, new))
        _check_order(first, other, ~(first.is_blank | other.is_blank))
        _merge_metadata(first, other)
    present = np.stack([~view.is_blank for view in views], axis=1)
    kept = np.flatnonzero(present.sum(axis=1) >= minimum)
    if dropped := np.count_nonzero(present.any(axis=1)) - len(kept):
        first.notes.append(f"{dropped:,} samples have only one view, and are left out.")
    if lacking := np.count_nonzero(~present[kept].all(axis=1)):
        first.notes.append(f"{lacking:,} samples lack a view, and count with those that they have.")
    for view in views:
        view.keep_rows(kept)
        # Each blank row gets a hash of its own, so that they are not taken for copies.
        hashes = np.where(view.is_blank, np.arange(len(kept), dtype=np.uint64), view.stats.hashes)
        view.stats = view.stats._replace(hashes=hashes)


def _merge_metadata(first: RawView, other: RawView) -> None:
    """Adds to `first` the ids, groups, splits, labels and sheet columns that only `other` has."""

    def merged(own: object, theirs: object) -> np.ndarray:
        own, theirs = (np.asarray(names).astype(str) for names in (own, theirs))
        return np.where(own == "", theirs, own)

    if first.id_kind is None and other.id_kind:
        first.ids, first.id_kind = other.ids, other.id_kind
    elif other.id_kind and first.is_blank.any():
        first.ids = merged(first.row_ids, other.row_ids)
    if first.groups and other.groups and first.is_blank.any():
        first.groups = Groups.of(merged(first.groups.row_names, other.groups.row_names))
    first.groups = other.groups if first.groups is None else first.groups
    if (theirs := other.given_splits).any():
        differ = (first.given_splits != theirs) & ~(first.is_blank | other.is_blank)
        if first.given_splits.any() and differ.any():
            raise UsageError("The views put one sample in two splits. Divide them alike.")
        first.splits = np.maximum(first.given_splits, theirs)
    both = first.sheet.keys() & other.sheet.keys() if first.is_blank.any() else ()
    filled = {name: first.sheet[name].filled_from(other.sheet[name]) for name in both}
    first.sheet = {**other.sheet, **first.sheet, **filled}
    if first.y is None:
        first.y = other.y
    elif first.is_blank.any() and hasattr(first.y, "filled_from") and hasattr(other.y, "columns"):
        first.y = first.y.filled_from(other.y)  # type: ignore[arg-type]


def join_views(views: Sequence[RawView], *, has_target: bool) -> None:
    """Inner join, in place and in the first view's order. A target may have no missing values."""
    first = views[0]
    for count, other in enumerate(views[1:], 1):
        left, right = _pair_rows(first, other)
        is_target = has_target and other is views[-1]
        lacks = first.is_blank[left] | (other.stats.has_gap if is_target else other.is_blank)[right]
        if gaps := np.count_nonzero(lacks & ~(first.is_blank[left] & other.is_blank[right])):
            what = "an empty view" + " or a missing target" * is_target
            first.notes.append(f"{gaps:,} pairs with {what} are left out.")
        if lacks.all():
            raise UsageError("Every pair lacks a value in its target. --ignore the empty columns.")
        for view in views[:count]:
            view.keep_rows(left[~lacks])
        other.keep_rows(right[~lacks])
        _check_order(first, other)
        _merge_metadata(first, other)


def _check_same_sequences(first: RawView, second: RawView) -> None:
    """Tokens have no ids to be joined by, so both views must have the same sequences."""
    a, b = first.harvested, second.harvested
    lengths = [view.lengths for view in (first, second) if view.lengths is not None]
    have_other_lengths = len(lengths) == 2 and not np.array_equal(lengths[0], lengths[1])
    if (a and b and not a.has_inputs_of(b)) or have_other_lengths:
        raise UsageError(
            "The views' rows do not line up: they are of other texts or images, or were cut into "
            "other tokens. Harvest them from the same data, with the same --tokens and --context. "
            "Models with two tokenisers can be compared only with --pool."
        )


def _check_order(first: RawView, second: RawView, rows: np.ndarray | slice = slice(None)) -> None:
    """Views that name the same groups, or ids that repeat, must name them in the same order."""
    if first.groups and second.groups and first.groups.equals(second.groups):
        return
    left, right = (
        view.ids if view.groups is None else view.groups.row_names for view in (first, second)
    )
    if left is None or right is None or (first.groups is None and second.groups is None):
        return
    left, right = np.asarray(left).astype(str)[rows], np.asarray(right).astype(str)[rows]
    shared = min(np.isin(left, right).mean(), np.isin(right, left).mean())
    if shared > 0.9 and (left != right).any():
        raise UsageError(
            f"The views are not in one order: row {(left != right).argmax() + 1} is in another "
            "group in each. Sort them alike, or give both a column of ids that never repeat."
        )


def _match_ids(ids: np.ndarray, others: np.ndarray, *, are_row_names: bool) -> np.ndarray | None:
    """Returns each id's index in `others`, or -1. If too few ids agree, it returns None."""
    folded = [np.char.lower(names) for names in (ids, others)]
    if all(
        len(np.unique(a)) == len(np.unique(b)) for a, b in zip(folded, (ids, others), strict=True)
    ):
        ids, others = folded  # Letter case counts only where it tells two ids apart.
    own, named = np.unique(ids[ids != ""]), np.flatnonzero(others != "")
    order = named[np.argsort(others[named])]
    if not len(order) or (others[order[1:]] == others[order[:-1]]).any():
        return None
    places = order.take(others[order].searchsorted(ids), mode="clip")
    places[others[places] != ids] = -1
    fewer = min(len(own), len(order))
    # Row names that were counted afresh, or ids counted from 0 and from 1, overlap by accident.
    counts = any(
        np.char.isdecimal(names).all() and (np.diff(names.astype(float)) == 1).all()
        for names in (ids[ids != ""], others[named])
    )
    minimum = fewer if counts and (are_row_names or len(own) == len(order)) else fewer / 2
    return places if len(np.unique(places[places >= 0])) >= max(minimum, 1) else None


def _pair_by_id(first: RawView, second: RawView) -> tuple[np.ndarray, np.ndarray]:
    ids, others = (np.asarray(view.row_ids).astype(str) for view in (first, second))
    if np.array_equal(ids, others):
        return np.arange(len(ids)), np.arange(len(ids))
    places = _match_ids(ids, others, are_row_names="row name" in (first.id_kind, second.id_kind))
    if places is None or len(np.unique(places[places >= 0])) < np.sum(places >= 0):
        raise UsageError(
            f"The views' ids repeat or differ: they share {len(np.intersect1d(ids, others)):,} of "
            f"{max(len(ids), len(others)):,}. Make them agree, or --ignore the column of ids to "
            f"pair the rows in order. {_TRANSPOSE_HINT}"
        )
    left = np.flatnonzero(places >= 0)
    lone = np.sum(ids != "") + np.sum(others != "") - 2 * len(left)
    remark = f" {lone:,} rows have no partner." if lone else ""
    first.notes.append(f"The views are paired by id.{remark}")
    return left, places[left]


def _pair_by_position(first: RawView, second: RawView) -> tuple[np.ndarray, np.ndarray]:
    """An empty row keeps its place, unless the views agree only without their empty rows."""
    left, right = (np.flatnonzero(~view.is_blank) for view in (first, second))
    shorter = min(len(first.x), len(second.x))
    if max(left.max(initial=0), right.max(initial=0)) < shorter:
        return np.arange(shorter), np.arange(shorter)
    if len(left) != len(right):
        raise UsageError(
            f"There are {len(left):,} examples but {len(right):,} rows in the second view. The row "
            "counts must match, with row i of each describing the same example, or both need ids. "
            f"{_TRANSPOSE_HINT}"
        )
    first.notes.append("The views have as many rows only without their empty ones, so those go.")
    return left, right


def check_shared_columns(first: RawView, second: RawView, allowed: Sequence[str]) -> None:
    """Raises if both views have the same column, which alone would make them agree."""
    if not (first.schema and first.schema.named and second.schema and second.schema.named):
        return
    places = {name_key(column.name): k for k, column in enumerate(second.schema.columns)}
    x, y, copied = np.asarray(first.x), np.asarray(second.x), []
    shared = [(j, c) for j, c in enumerate(first.schema.columns) if name_key(c.name) in places]
    for j, column in shared:
        left, right = np.nan_to_num(x[:, j]), np.nan_to_num(y[:, places[name_key(column.name)]])
        if column.levels:  # Their values may be spelt differently, and still go together.
            pairs = len(np.unique(left + 1j * right))
            is_same = pairs == len(np.unique(left)) == len(np.unique(right))
        else:
            is_same = (
                left[0] == right[0] and np.array_equal(left, right) and np.mean(left != 0) > 0.2
            )
        if is_same and np.ptp(left) and name_key(column.name) not in map(name_key, allowed):
            copied.append(column.name)
    if 0 < len(copied) < max(x.shape[1], y.shape[1]) and len(copied) <= 20:
        raise UsageError(
            f"Both views have the same {listed(copied)}, which alone would make them agree. If "
            "each row is one measurement, pivot the tables to one row a sample. Otherwise pass "
            f"--ignore={copied[0]}, or --include={copied[0]} to keep it."
        )


def _id_spellings(view: RawView) -> list[np.ndarray]:
    """Returns the ways in which a sheet might name the rows, such as by a file's path or stem."""
    groups = [] if view.groups is None else [view.groups.row_names]
    if view.id_kind is None:
        return groups
    if view.id_kind != "file":
        return [np.asarray(view.ids).astype(str), *groups]
    paths = [path.split(os.sep) for path in np.asarray(view.ids).tolist()]
    ends = [["/".join(parts[-count:]) for parts in paths] for count in (3, 2, 1)]
    return [*map(np.array, ends), np.array([os.path.splitext(name)[0] for name in ends[-1]])]


class SampleSheet:
    """A table about the samples, which is joined to them by id."""

    def __init__(self, request: ReadRequest) -> None:
        from sae_jax.data.tables import frames  # Arrays need no pyarrow.

        self._request, source = request, request.source
        raw: object = source.sheet
        if isinstance(raw, str | os.PathLike):
            with reporting_damage(name_of(raw)):
                raw = readers.open_file(local_input(raw), request).get("x")
        self._table = table = frames.to_table([raw], "The sheet")
        table.decimal = source.decimal or table.decimal
        taken = table.find_all([*source.ignore, *source.confounds, *filter(None, [source.label])])
        tried = [j for j in range(len(table.columns)) if j not in taken and len(table)]
        tried = [j for j in tried if not j or keys.looks_like_id(table, j) or table.is_words(j)]
        named = table.find(source.id)
        tried.sort(key=lambda j: keys.is_row_name(table, j))
        tried = tried if named is None else [named]
        self._ids = {j: table.texts(j) for j in tried}
        is_used = bool(taken) or table.find(source.group) is not None
        self._is_in_order = is_used and not any(keys.is_unique(table, j) for j in tried)

    @property
    def ids(self) -> set[str]:
        """The values of every column that could name the samples, in one letter case."""
        unique = (ids for j, ids in self._ids.items() if keys.is_unique(self._table, j))
        return {name.casefold() for ids in unique for name in ids.tolist()} - {""}

    def _rows_of(self, view: RawView) -> tuple[np.ndarray, int | None]:
        """The sheet's row for each example, or -1, and the column that they were found by."""
        table, forms = self._table, _id_spellings(view)
        for own, (j, ids) in itertools.product(forms, self._ids.items()):
            are_row_names = view.id_kind == "row name" or keys.is_row_name(table, j)
            if (rows := _match_ids(own, ids, are_row_names=are_row_names)) is not None:
                return rows, j
        if self._is_in_order and len(table) == len(view.x):
            view.notes.append("The sheet has no ids, so its rows are taken in order.")
            return np.arange(len(table)), None
        ids = next(iter(self._ids.values()), np.array([]))
        names, counts = np.unique(ids[ids != ""], return_counts=True)
        if forms and (counts > 1).any() and np.isin(names, forms[0]).any():
            raise UsageError(
                f"{table.name} has {str(names[counts.argmax()])!r} twice. Keep one row."
            )
        mine = f"has {listed(forms[0][:3].tolist())}" if forms else "has no ids"
        raise UsageError(
            f"{table.name} cannot be joined to the data: it has ids such as "
            f"{listed(ids[:3].tolist()) or 'none'}, and the data {mine}. Name the column of ids "
            "with --id, pass --transpose if the samples are in columns, or --ignore the sheet's "
            "ids to take its rows in order."
        )

    def annotate(self, view: RawView) -> None:
        """Gives `view` the sheet's labels, groups and columns."""
        rows, joined_by = self._rows_of(view)
        if absent := np.count_nonzero((rows < 0) & ~view.is_blank):
            view.notes.append(f"{absent:,} examples are not in the sheet.")
        others = [j for j in range(len(self._table.columns)) if j != joined_by]
        view.column_names = [*view.column_names, *self._table.names]
        if not others:
            return
        table, own = self._table.with_columns(others)[rows], RawView(view.x)
        roles.read_metadata(own, table, self._request)
        view.y = view.y if own.y is None else own.y
        if own.groups is not None and (
            view.groups is None
            or self._request.source.group is not None
            or len(own.groups.names) < len(view.groups.names)
        ):
            view.groups = own.groups
        view.sheet = {**view.sheet, **table.sheet(range(len(table.columns)))}
        view.captions = view.captions if own.captions is None else own.captions
        view.candidates += own.candidates
        lines = [line for line in own.column_notes if not line.startswith("Id")]
        view.column_notes += [f"Sheet. {line}" for line in lines]
        view.notes += own.notes
