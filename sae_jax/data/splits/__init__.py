"""Splits and folds that leak nothing: units are found first, and then carved whole."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sae_jax.data.dataset import UNLABELLED
from sae_jax.errors import UsageError

_CARVED_SHARE = 5
_MOST_CARVED_UNITS = 10_000
_AUTOMATIC_FOLDS = 5
_FEWEST_ROWS, _FEWEST_UNITS = 500, 50
"""A fifth of fewer would make too small a test split."""


class Wanted(NamedTuple):
    validation: bool
    train_size: int | None = None
    test_folds: int | None = 1
    test: bool = True


class Rows(NamedTuple):
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Carver:
    """Divides labelled rows, given the class and the unit of every row of the set."""

    classes: np.ndarray
    units: np.ndarray
    shuffles: bool

    def split(self, given: Rows, unlabelled: np.ndarray, *, test: bool, validation: bool) -> Rows:
        """Carves the splits that are wanted but not `given`, and orders the training rows."""
        train, validation_rows, test_rows = given
        has_units = np.bincount(self.units[train]).max(initial=0) > 1
        if self.shuffles:
            train = self._by_unit(train) if has_units else self._mixed(train)
            unlabelled = self._mixed(unlabelled)
        if test and not len(test_rows):
            train, test_rows = self._carve(train)
        if validation and not len(validation_rows):
            train, validation_rows = self._carve(train)
        train = self._mixed(train) if self.shuffles and has_units else train
        if len(unlabelled):
            held_out = self.units[np.concatenate([validation_rows, test_rows])]
            unlabelled = unlabelled[~np.isin(self.units[unlabelled], held_out)]
            places = [np.linspace(0, 1, len(rows), endpoint=False) for rows in (train, unlabelled)]
            train = np.append(train, unlabelled)[np.argsort(np.concatenate(places), kind="stable")]
        return Rows(train, validation_rows, test_rows)

    def deal(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Each row's fold, of at most `count`; -1 where a class would lose its only unit."""
        which, classes, sizes = self._describe_units(rows)
        order = np.lexsort((np.random.RandomState(0).rand(len(sizes)), -sizes, classes))
        folds = np.argsort(order) % count
        _, first, labels = np.unique(self.classes[rows], return_index=True, return_inverse=True)
        is_spread = np.bincount(labels, folds[which] != folds[which[first]][labels]) > 0
        folds[which[first[~is_spread]]] = -1
        return np.unique(np.append(folds, np.array(-1)), return_inverse=True)[1][which] - 1

    def _mixed(self, rows: np.ndarray) -> np.ndarray:
        return rows[_balanced_order(self.classes[rows], np.ones(len(rows)))]

    def _by_unit(self, rows: np.ndarray) -> np.ndarray:
        which, classes, sizes = self._describe_units(rows)
        return rows[np.argsort(np.argsort(_balanced_order(classes, sizes))[which], kind="stable")]

    def _describe_units(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's unit from 0, the class that each unit has the largest share of, and sizes."""
        _, which, sizes = np.unique(self.units[rows], return_inverse=True, return_counts=True)
        totals = np.bincount(self.classes[rows])
        pairs, counts = np.unique(which * len(totals) + self.classes[rows], return_counts=True)
        units, classes = np.divmod(pairs, len(totals))
        order = np.lexsort((-counts / totals[classes], units))
        return which, classes[order][np.unique(units[order], return_index=True)[1]], sizes

    def _carve(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`rows` without, and then only, their last fifth. The first of each class stays."""
        units = self.units[rows] if self.shuffles else rows
        first = np.full(self.classes.max() + 1, len(rows))
        np.minimum.at(first, self.classes[rows], np.arange(len(rows)))
        stays = np.zeros(len(self.units), bool)
        stays[units[first[first < len(rows)]]] = True
        free = np.flatnonzero(~stays[units])[::-1]
        units, wanted = np.append(units[free], np.array(-1)), len(rows) // _CARVED_SHARE
        ends = 1 + np.flatnonzero(units[1:] != units[:-1])[:_MOST_CARVED_UNITS]
        leaving = free[: ends[np.abs(ends - wanted).argmin()] if wanted and len(ends) else 0][::-1]
        return np.delete(rows, leaving), rows[leaving]


def choose_rows(
    carver: Carver, given_splits: np.ndarray, wanted: Wanted, notes: list[str]
) -> tuple[Rows, list[Rows]]:
    """The rows of the data set, and those of each fold if it is cross-validated."""
    is_labelled, count = carver.classes != UNLABELLED, wanted.test_folds
    train, validation, test = (np.flatnonzero(is_labelled & (given_splits == i)) for i in range(3))
    unlabelled, nothing = np.flatnonzero(~is_labelled), train[:0]
    if not wanted.validation:
        train, validation = np.append(train, validation), nothing
    if count is not None and (count < 1 or (count > 1 and len(test))):
        fault = "is less than 1" if count < 1 else "would discard the data's own test split"
        raise UsageError(f"--test_folds={count} {fault}. Omit it.")
    if len(unlabelled):
        notes.append(f"Examples with no label ({len(unlabelled):,}) are used only for training.")
    if carver.shuffles and (shared := np.isin(carver.units[test], carver.units[train]).sum()):
        notes.append(f"{shared:,} given test rows repeat a training row or share its group.")
    units = np.count_nonzero(np.bincount(carver.units[train]))
    is_small = not len(test) and (len(train) < _FEWEST_ROWS or units < _FEWEST_UNITS)

    def split(given: Rows) -> Rows:
        return carver.split(given, unlabelled, test=wanted.test, validation=wanted.validation)

    if (count or (_AUTOMATIC_FOLDS if is_small else 1)) == 1:
        given, folds = Rows(train, validation, test), []
        whole = split(given)
        which = "a fixed sample of {:,}" if carver.shuffles else "the last {:,}"
        notes += [
            f"No {name} split was given, so {which.format(len(now))} training examples became one."
            for name, before, now in reversed([*zip(Rows._fields, given, whole, strict=True)])
            if len(now) and not len(before)
        ]
    else:
        dealt = carver.deal(train, count or _AUTOMATIC_FOLDS)
        if count and dealt.max() + 1 < count:
            raise UsageError(
                f"--test_folds={count} is more than the {dealt.max() + 1} rows or groups that can "
                "be held out. Lower it."
            )
        tested = [dealt == k for k in range(dealt.max() + 1)]
        folds = [split(Rows(train[~rows], validation, train[rows])) for rows in tested]
        everything = Rows(np.append(train, validation), nothing, nothing)
        whole = carver.split(everything, unlabelled, test=False, validation=False)
        notes.append(f"Each row is held out once, in {len(folds)} folds. The model uses all rows.")
        if lone := np.count_nonzero(dealt < 0):
            notes.append(f"{lone:,} rows are never held out, as their class has no others.")
    for rows in (folds or [whole]) * wanted.test:
        if not all(map(len, rows if wanted.validation else (rows.train, rows.test))):
            raise UsageError(
                f"There are too few examples ({len(train):,} usable, in {units:,} independent "
                "groups) to train on some and hold out others. Each class needs several. If a "
                "column was taken for the group by mistake, name it in --ignore or --columns."
            )
    return whole, folds


def _balanced_order(classes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A fixed order of items: one of each class, then every prefix in proportion.

    An item is placed at the share of its class that comes before its middle, which spreads each
    class evenly from start to end.
    """
    # NumPy promises that RandomState's stream never changes; it does not for Generator.
    shuffled = np.random.RandomState(0).permutation(len(classes))
    if not len(classes) or classes.min() == classes.max():
        return shuffled
    classes, sizes = classes[shuffled], sizes[shuffled]
    by_class = np.argsort(classes.astype(np.min_scalar_type(classes.max())), kind="stable")
    totals, classes, sizes = np.bincount(classes, sizes), classes[by_class], sizes[by_class]
    before = np.cumsum(sizes) - sizes - (np.cumsum(totals) - totals)[classes]
    position = np.where(before == 0, 0, (before + sizes / 2) / totals[classes])
    # Each class is in order already, so this sort only merges. The imaginary part breaks ties.
    return shuffled[by_class[np.argsort(position + 1j * by_class, kind="stable")]]


def is_sorted_by_class(classes: np.ndarray) -> bool:
    classes = classes[classes != UNLABELLED]
    runs = 1 + np.count_nonzero(np.diff(classes))
    return bool(1 < runs == len(np.unique(classes)) and len(classes) >= 2 * runs)
