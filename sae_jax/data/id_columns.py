"""Finds id columns by their values, where names do not show them: serial numbers and group ids."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sae_jax.data.groups import find_originals, sample_cells
from sae_jax.data.readers.raw_view import IdCandidates, RawView
from sae_jax.data.screening import scan_rows
from sae_jax.data.tables import keys
from sae_jax.errors import UsageError, flag

_MAX_CANDIDATES, _SAMPLE_ROWS, _MAX_PAIRS = 50, 20_000, 2000
_MIN_IDS, _MIN_PAIRS = 20, 15
_SAME_TARGET, _SAME_FEATURES = 0.1, 0.3
"""Rows of one group differ by at most these fractions of the difference between other rows."""
_BINS, _SIGNIFICANCE = 4, 1e-3


class _Candidate(NamedTuple):
    """Column `j` of a table. `feature` is its column in the view's `x`, if it is a feature."""

    origin: IdCandidates
    j: int
    feature: int | None
    values: np.ndarray
    """Whole numbers, or the codes of text, with NaN for a gap."""
    is_text: bool

    @property
    def name(self) -> str:
        return self.origin.table.names[self.j]


def _candidates(view: RawView) -> Iterator[_Candidate]:
    """Yields the view's candidate columns, apart from those that start with fractions."""
    for origin in view.candidates:
        for j, feature in origin.columns.items():
            if feature is None:
                values, is_text = origin.table.codes(j)
                values = np.where(origin.rows < 0, np.nan, values[origin.rows])
            else:
                assert view.schema is not None
                values = np.asarray(view.x)[:, feature]
                is_text = bool(view.schema.columns[feature].levels)
            if not (values[0] % 1 > 0 or (values[:1000] % 1 > 0).any()):
                yield _Candidate(origin, j, feature, values, is_text)


def _distances(values: np.ndarray, pairs: np.ndarray, skipped: int | None = None) -> np.ndarray:
    """Returns the distance of each pair of rows in each column. Classes are 0 or 1 apart."""
    first, second = pairs
    if values.ndim == 1:
        return (values[first] != values[second])[:, None].astype(float)
    differences = sample_cells(values, first) - sample_cells(values, second)
    gaps = np.nan_to_num(np.abs(differences))
    has_every_column = gaps.shape[1] >= values.shape[1]
    return np.delete(gaps, skipped, 1) if skipped is not None and has_every_column else gaps


def _is_group(column: _Candidate, view: RawView, target: np.ndarray | None) -> bool:
    """Whether rows with the same value are alike, while rows with adjacent values are unrelated.

    A measurement fails the second test, since rows with close values are alike too.
    """
    count, hashes = len(column.values), view.stats.hashes
    # Whole blocks of rows are sampled, since a group's rows are usually neighbours.
    is_sampled = np.arange(count) // 1000 % (1 + count // _SAMPLE_ROWS) == 0
    is_known = target >= 0 if target is not None and target.ndim == 1 else True
    rows = np.flatnonzero(is_sampled & is_known & ~np.isnan(column.values))
    random = np.random.RandomState(0)
    rows = random.permutation(rows)
    rows = rows[np.argsort(column.values[rows], kind="stable")]
    pairs, is_same = np.stack([rows[:-1], rows[1:]]), np.diff(column.values[rows]) == 0
    first_hashes, second_hashes = hashes.take(pairs)
    is_distinct = first_hashes != second_hashes
    same, ids = pairs[:, is_same & is_distinct], 1 + np.sum(~is_same)
    if same.shape[1] < _MIN_PAIRS or ids < 3:
        return False
    same = same[:, :: 1 + same.shape[1] // _MAX_PAIRS]
    # Pairs of rows with the `same` value are compared with random pairs and with `near` values.
    far = np.stack([same[0], random.choice(rows, same.shape[1])])
    near = far if column.is_text else pairs[:, ~is_same][:, :: 1 + ids // _MAX_PAIRS]

    def is_shared(values: np.ndarray, most: float, skipped: int | None = None) -> bool:
        own, next_, any_ = (_distances(values, p, skipped).mean(axis=0) for p in (same, near, far))
        is_telling = same.shape[1] * any_ >= _MIN_PAIRS if values.ndim == 1 else any_ > 0
        alike = (own <= most * next_) & (3 * next_ >= any_)
        return bool(is_telling.any() and alike[is_telling].mean() >= 0.75)

    signs = is_shared(view.x, _SAME_FEATURES, column.feature) and view.x.shape[-1] > 3  # type: ignore[arg-type]
    signs += target is not None and is_shared(target, _SAME_TARGET)
    is_named = keys.id_rank(column.name) is not None
    # With few distinct values a match could be chance, so more evidence is needed.
    return signs >= (1 if is_named or ids >= _MIN_IDS else 2 if ids >= 8 else 3)


def _predicts_target(values: np.ndarray, target: np.ndarray) -> bool:
    """An F test of whether the target differs between quarters of the values' range."""
    from scipy.special import fdtrc

    is_known = ~np.isnan(values) & (target >= 0 if target.ndim == 1 else True)
    order = np.flatnonzero(is_known)[np.argsort(values[is_known])]
    order = order[:: 1 + len(order) // _SAMPLE_ROWS]
    if len(order) < 2 * _BINS:
        return False
    if target.ndim == 1:
        y = (target[order, None] == np.unique(target[order])[:64]).astype(float)
    else:
        y = np.nan_to_num(sample_cells(target, order))
    within = sum(len(part) * part.var(axis=0) for part in np.array_split(y, _BINS))
    ratio = (len(y) * y.var(axis=0) - within) / (within + 1e-300) * (len(y) - _BINS) / (_BINS - 1)
    return bool(fdtrc(_BINS - 1, len(y) - _BINS, ratio.max()) * y.shape[1] < _SIGNIFICANCE)


def _hides_copies(x: np.ndarray, feature: int) -> bool:
    """Whether over 2% of the rows would be copies of others without this column."""
    others = np.delete(x, feature, axis=1)
    hashes = scan_rows(others).hashes
    return bool(others.size and (find_originals(others, hashes) != np.arange(len(x))).mean() > 0.02)


def _is_serial_number(
    column: _Candidate, view: RawView, target: np.ndarray | None, strict: bool
) -> bool:
    """Whether to drop a column that counts up. It could be a measurement, such as a year.

    If the score depends on the answer, this raises or, unless it is `strict`, warns and drops it.
    """
    if column.is_text or column.feature is None:
        return False
    step = keys.serial_step(column.values)
    if not (step == 1 or (step and target is not None and target.ndim == 1)):
        return False
    is_row_number = keys.are_row_numbers(column.values, any_start=column.j == 0)
    if target is None:
        matters = not is_row_number
    else:
        x = np.asarray(view.x)
        matters = _predicts_target(column.values, target) or (
            not is_row_number and _hides_copies(x, column.feature)
        )
    doubt = f"The column {column.name!r} counts like a serial number"
    if matters and strict:
        raise UsageError(
            f"{doubt}, and the score depends on whether it is one. If it is a measurement, pass "
            f"{flag('include')}={column.name}; if not, {flag('id')}={column.name} or "
            f"{flag('ignore')}={column.name}"
        )
    if matters:
        warnings.warn(f"{doubt}, so it is left out. To keep it, pass an array.", stacklevel=2)
    return bool(matters or is_row_number)


def drop_id_columns(
    view: RawView, target: np.ndarray | None, *, groups: bool, strict: bool
) -> None:
    """Removes serial numbers from the view's features and, with `groups`, a column of group ids.

    `target` is class numbers or another view. With `strict`, a doubtful column is an error.
    """
    dropped, tested = list[int](), 0
    for column in _candidates(view):
        table, rows = column.origin.table, column.origin.rows
        if _is_serial_number(column, view, target, strict):
            view.column_notes.append(f"Left out (row numbers): {column.name}")
            if view.ids is None and not column.j and view.schema:
                view.ids = table.lazy_texts(0)[rows]
                view.schema = replace(view.schema, id=column.name if table.header else None)
        # Among thousands of columns of counts, one would pass the test by chance.
        elif (
            groups and (tested := tested + 1) <= _MAX_CANDIDATES and _is_group(column, view, target)
        ):
            view.groups, groups = table.single_column(column.j)[rows].groups(0), False
            view.column_notes.append(f"Group: {column.name}")
            view.notes.append(
                f"Rows with the same {column.name} are alike, as if it were an id, so it is the "
                f"group and no feature. {flag('include')}={column.name} overrules that."
            )
        else:
            continue
        dropped += [] if column.feature is None else [column.feature]
    view.candidates = []
    if dropped and view.schema:
        columns = tuple(c for k, c in enumerate(view.schema.columns) if k not in dropped)
        if not columns:
            lines = "; ".join(view.column_notes)
            raise UsageError(f"No columns are left to learn from ({lines}). See {flag('include')}.")
        view.x = np.delete(np.asarray(view.x), dropped, axis=1)
        view.schema = replace(view.schema, columns=columns)
        view.stats = scan_rows(view.x, find_outliers=bool(view.stats.squares.any()))
