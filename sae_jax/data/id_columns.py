"""Ids that no name gives away: serial numbers, and columns whose values each stand for a group."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sae_jax.data.groups import originals_of, sample_cells
from sae_jax.data.readers.contents import Candidates, Contents
from sae_jax.data.screening import screen
from sae_jax.data.tables import keys
from sae_jax.errors import UsageError, flag

_MOST_CANDIDATES, _SAMPLE_ROWS, _MOST_PAIRS = 50, 20_000, 2000
_FEWEST_IDS, _FEWEST_PAIRS = 20, 15
_SAME_TARGET, _SAME_FEATURES = 0.1, 0.3
"""Rows of one group differ by at most these shares of what other rows do."""
_BINS, _LEVEL = 4, 1e-3


class _Column(NamedTuple):
    among: Candidates
    j: int
    feature: int | None
    values: np.ndarray
    """Whole numbers, or the codes of text, with NaN for a gap."""
    is_text: bool

    @property
    def name(self) -> str:
        return self.among.table.names[self.j]


def _columns(contents: Contents) -> Iterator[_Column]:
    for among in contents.candidates:
        for j, feature in among.columns.items():
            if feature is None:
                values, is_text = among.table.codes(j)
                values = np.where(among.rows < 0, np.nan, values[among.rows])
            else:
                assert contents.table is not None
                values = np.asarray(contents.x)[:, feature]
                is_text = bool(contents.table.columns[feature].levels)
            if not (values[0] % 1 > 0 or (values[:1000] % 1 > 0).any()):
                yield _Column(among, j, feature, values, is_text)


def _gaps(values: np.ndarray, pairs: np.ndarray, skipped: int | None = None) -> np.ndarray:
    """How far apart each pair of rows is, by column. Class numbers are 0 or 1 apart."""
    if values.ndim == 1:
        return (values[pairs[0]] != values[pairs[1]])[:, None].astype(float)
    gaps = np.nan_to_num(np.abs(sample_cells(values, pairs[0]) - sample_cells(values, pairs[1])))
    return (
        gaps if skipped is None or gaps.shape[1] < values.shape[1] else np.delete(gaps, skipped, 1)
    )


def _is_group(column: _Column, contents: Contents, target: np.ndarray | None) -> bool:
    """Whether rows with one value are alike, while those with the next value are strangers.

    A measurement fails the second part, since rows with close values are alike as well.
    """
    count, hashes = len(column.values), contents.screen.hashes
    is_sampled = np.arange(count) // 1000 % (1 + count // _SAMPLE_ROWS) == 0
    is_known = target >= 0 if target is not None and target.ndim == 1 else True
    rows = np.flatnonzero(is_sampled & is_known & ~np.isnan(column.values))
    random = np.random.RandomState(0)
    rows = random.permutation(rows)
    rows = rows[np.argsort(column.values[rows], kind="stable")]
    pairs, is_same = np.stack([rows[:-1], rows[1:]]), np.diff(column.values[rows]) == 0
    same, ids = pairs[:, is_same & (hashes[pairs[0]] != hashes[pairs[1]])], 1 + np.sum(~is_same)
    if same.shape[1] < _FEWEST_PAIRS or ids < 3:
        return False
    same = same[:, :: 1 + same.shape[1] // _MOST_PAIRS]
    far = np.stack([same[0], random.choice(rows, same.shape[1])])
    near = far if column.is_text else pairs[:, ~is_same][:, :: 1 + ids // _MOST_PAIRS]

    def is_shared(values: np.ndarray, most: float, skipped: int | None = None) -> bool:
        own, next_, any_ = (_gaps(values, p, skipped).mean(axis=0) for p in (same, near, far))
        is_telling = same.shape[1] * any_ >= _FEWEST_PAIRS if values.ndim == 1 else any_ > 0
        alike = (own <= most * next_) & (3 * next_ >= any_)
        return bool(is_telling.any() and alike[is_telling].mean() >= 0.75)

    signs = is_shared(contents.x, _SAME_FEATURES, column.feature) and contents.x.shape[-1] > 3  # type: ignore[arg-type]
    signs += target is not None and is_shared(target, _SAME_TARGET)
    is_named = keys.rank(column.name) is not None
    return signs >= (1 if is_named or ids >= _FEWEST_IDS else 2 if ids >= 8 else 3)


def _predicts(values: np.ndarray, target: np.ndarray) -> bool:
    """An F test of whether the target differs between quarters of the values' range."""
    from scipy.special import fdtrc

    is_known = ~np.isnan(values) & (target >= 0 if target.ndim == 1 else True)
    order = np.flatnonzero(is_known)[np.argsort(values[is_known])]
    order = order[:: 1 + len(order) // _SAMPLE_ROWS]
    if len(order) < 2 * _BINS:
        return False
    y = target[order, None] == np.unique(target[order])[:64] if target.ndim == 1 else None
    y = np.nan_to_num(sample_cells(target, order)) if y is None else y.astype(float)
    within = sum(len(part) * part.var(axis=0) for part in np.array_split(y, _BINS))
    ratio = (len(y) * y.var(axis=0) - within) / (within + 1e-300) * (len(y) - _BINS) / (_BINS - 1)
    return bool(fdtrc(_BINS - 1, len(y) - _BINS, ratio.max()) * y.shape[1] < _LEVEL)


def _hides_copies(x: np.ndarray, feature: int) -> bool:
    others = np.delete(x, feature, axis=1)
    hashes = screen(others, lambda *_: "", gaps=True).hashes
    return bool(others.size and (originals_of(others, hashes) != np.arange(len(x))).mean() > 0.02)


def _is_serial(column: _Column, contents: Contents, target: np.ndarray | None, asks: bool) -> bool:
    """A column that counts may be a year or a dose. Where that matters, only the user knows."""
    if column.is_text or column.feature is None:
        return False
    step, rising = keys.serial_step(column.values), (np.diff(column.values) > 0).all()
    if not (step == 1 or (step and target is not None and target.ndim == 1)):
        return False
    is_row_number = rising and step == 1 and (column.values[0] <= 1 or not column.j)
    if target is None:
        matters = not is_row_number
    else:
        x = np.asarray(contents.x)
        matters = _predicts(column.values, target) or (
            not is_row_number and _hides_copies(x, column.feature)
        )
    doubt = f"The column {column.name!r} counts like a serial number"
    if matters and asks:
        raise UsageError(
            f"{doubt}, and the score depends on whether it is one. If it is a measurement, pass "
            f"{flag('include')}={column.name}; if not, {flag('id')}={column.name} or "
            f"{flag('ignore')}={column.name}"
        )
    if matters:
        warnings.warn(f"{doubt}, so it is left out. To keep it, pass an array.", stacklevel=2)
    return bool(matters or is_row_number)


def settle(contents: Contents, target: np.ndarray | None, *, groups: bool, asks: bool) -> None:
    """Takes serial numbers out of the features and, with `groups`, a column that groups the rows.

    `target` is class numbers or another view. Unless it `asks`, a doubtful column is left out.
    """
    dropped, tested = list[int](), 0
    for column in _columns(contents):
        table, rows = column.among.table, column.among.rows
        if _is_serial(column, contents, target, asks):
            contents.columns.append(f"Left out (row numbers): {column.name}")
            if contents.ids is None and not column.j and contents.table:
                contents.ids = table.lazy_texts(0)[rows]
                contents.table = replace(contents.table, id=column.name if table.header else None)
        # Among thousands of counts, one would pass by chance.
        elif (
            groups
            and (tested := tested + 1) <= _MOST_CANDIDATES
            and _is_group(column, contents, target)
        ):
            contents.groups, groups = table.only(column.j)[rows].groups(0), False
            contents.columns.append(f"Group: {column.name}")
            contents.notes.append(
                f"Rows with the same {column.name} are alike, as if it were an id, so it is the "
                f"group and no feature. {flag('include')}={column.name} overrules that."
            )
        else:
            continue
        dropped += [] if column.feature is None else [column.feature]
    contents.candidates = []
    if dropped and contents.table:
        columns = tuple(c for k, c in enumerate(contents.table.columns) if k not in dropped)
        if not columns:
            lines = "; ".join(contents.columns)
            raise UsageError(f"No columns are left to learn from ({lines}). See {flag('include')}.")
        contents.x = np.delete(np.asarray(contents.x), dropped, axis=1)
        contents.table = replace(contents.table, columns=columns)
        sizes = bool(contents.screen.squares.any())
        contents.screen = screen(contents.x, lambda *_: "", gaps=True, sizes=sizes)
