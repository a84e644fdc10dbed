"""Divides row numbers into splits and folds, a whole group at a time."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sae_jax.data.dataset import UNLABELLED
from sae_jax.data.groups import renumber
from sae_jax.errors import UsageError

_HELD_OUT_DIVISOR = 5
_MAX_HELD_OUT, _MIN_HELD_OUT_GROUPS, _MAX_HELD_OUT_VALUES = 10_000, 20, 2**24
_AUTOMATIC_FOLDS = 5
_MIN_ROWS, _MIN_GROUPS = 500, 50
"""With fewer, a fifth would be too small a test split, so the data is cross-validated."""


class SplitConfig(NamedTuple):
    """The splits that a study asks for. `load_labelled` describes the options."""

    validation: bool
    train_size: int | None = None
    test_folds: int | None = 1
    test: bool = True


class SplitRows(NamedTuple):
    """The row numbers of each split."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Splitter:
    """Divides labelled rows, given the class and the group of every row of the set."""

    classes: np.ndarray
    groups: np.ndarray
    shuffles: bool = True
    width: int = 1
    """The number of values in a row."""

    def split(
        self, given: SplitRows, unlabelled: np.ndarray, *, test: bool, validation: bool
    ) -> SplitRows:
        """Holds out the splits that are wanted but not `given`, and orders the training rows."""
        train, validation_rows, test_rows = given
        has_groups = self.count_groups(train) < len(train)
        if self.shuffles:
            train = self._shuffle_groups(train) if has_groups else self._shuffle_rows(train)
            unlabelled = self._shuffle_rows(unlabelled)
        if test and not len(test_rows):
            train, test_rows = self._hold_out(train)
        if validation and not len(validation_rows):
            train, validation_rows = self._hold_out(train)
        train = self._shuffle_rows(train) if self.shuffles and has_groups else train
        if len(unlabelled):  # Spread them evenly among the labelled training rows.
            unlabelled = unlabelled[
                ~self.shares_group(unlabelled, np.append(validation_rows, test_rows))
            ]
            places = [np.linspace(0, 1, len(rows), endpoint=False) for rows in (train, unlabelled)]
            train = np.append(train, unlabelled)[np.argsort(np.concatenate(places), kind="stable")]
        return SplitRows(train, validation_rows, test_rows)

    def group_ranks(self, rows: np.ndarray, *, in_order: bool) -> np.ndarray:
        """Ranks the groups by class and then by falling size, and returns each row's rank.

        The rank modulo a number of folds is a stratified fold. Ties are broken by a fixed shuffle,
        or `in_order` if the rows are shuffled already.
        """
        which, classes, sizes = self._describe_groups(rows)
        first = np.unique(which, return_index=True)[1]
        ties = first if in_order else np.random.RandomState(0).rand(len(sizes))
        return np.argsort(np.lexsort((ties, -sizes, classes)))[which]

    def assign_folds(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Returns each row's test fold, or -1 where its class would lose all its training rows."""
        folds = self.group_ranks(rows, in_order=False) % count
        _, first, labels = np.unique(self.classes[rows], return_index=True, return_inverse=True)
        is_spread = np.bincount(labels, folds != folds[first][labels]) > 0
        folds[self.shares_group(rows, rows[first[~is_spread]])] = -1
        return np.unique(np.append(folds, np.array(-1)), return_inverse=True)[1][:-1] - 1

    def shares_group(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Whether each row shares its group with one of the `others`."""
        return self._occupied(others)[self.groups[rows]]

    def count_groups(self, rows: np.ndarray) -> int:
        return int(self._occupied(rows).sum())

    def _occupied(self, rows: np.ndarray) -> np.ndarray:
        occupied = np.zeros(self.groups.max(initial=0) + 1, bool)
        occupied[self.groups[rows]] = True
        return occupied

    def _shuffle_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows[_stratified_order(self.classes[rows], np.broadcast_to(1.0, len(rows)))]

    def _shuffle_groups(self, rows: np.ndarray) -> np.ndarray:
        which, classes, sizes = self._describe_groups(rows)
        places = np.argsort(_stratified_order(classes, sizes)).astype(np.int32)
        return rows[np.argsort(places[which], kind="stable")]

    def _describe_groups(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each row's group from 0, and each group's main class and size.

        The main class is the one of whose rows the group has the largest share.
        """
        which = renumber(self.groups[rows])
        sizes, totals = np.bincount(which), np.bincount(self.classes[rows])
        if len(totals) < 2:
            return which, np.zeros_like(sizes), sizes
        pairs = which.astype(np.int64) * len(totals) + self.classes[rows]
        pairs, counts = np.unique(pairs, return_counts=True)
        groups, classes = np.divmod(pairs, len(totals))
        order = np.lexsort((-counts / totals[classes], groups))
        return which, classes[order][np.unique(groups[order], return_index=True)[1]], sizes

    def _hold_out(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Splits off about the last fifth of `rows`. The first group of each class stays behind."""
        groups = self.groups[rows] if self.shuffles else rows
        first = np.full(self.classes.max() + 1, len(rows))
        np.minimum.at(first, self.classes[rows], np.arange(len(rows)))
        stays = np.zeros(len(self.groups), bool)
        first = first[first < len(rows)]
        stays[groups.take(first)] = True
        free = np.flatnonzero(~stays[groups])[::-1]
        groups, wanted = np.append(groups[free], np.int32(-1)), len(rows) // _HELD_OUT_DIVISOR
        ends = 1 + np.flatnonzero(groups[1:] != groups[:-1])[:_MAX_HELD_OUT]
        # Long sequences would otherwise take far more rows from training than a score needs.
        enough = int(ends[:_MIN_HELD_OUT_GROUPS].max(initial=_MAX_HELD_OUT))
        wanted = min(wanted, max(enough, _MAX_HELD_OUT_VALUES // self.width))
        leaving = free[: ends[np.abs(ends - wanted).argmin()] if wanted and len(ends) else 0][::-1]
        return np.delete(rows, leaving), rows[leaving]


def inner_fold_ranks(groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`Splitter.group_ranks` for folds within the training rows. A lone group is divided."""
    rows = np.arange(len(groups))
    splitter = Splitter(np.maximum(labels, 0), groups if np.ptp(groups) else rows)
    return splitter.group_ranks(rows, in_order=True)


def split_rows(
    splitter: Splitter, given_splits: np.ndarray, wanted: SplitConfig, notes: list[str]
) -> tuple[SplitRows, list[SplitRows]]:
    """Returns the splits of the data set, and those of each fold if it is cross-validated."""
    is_labelled, count = splitter.classes != UNLABELLED, wanted.test_folds
    train, validation, test = (np.flatnonzero(is_labelled & (given_splits == i)) for i in range(3))
    unlabelled, nothing = np.flatnonzero(~is_labelled), train[:0]
    if not wanted.validation:
        train, validation = np.append(train, validation), nothing
    if count is not None and (count < 1 or (count > 1 and len(test))):
        fault = "is less than 1" if count < 1 else "would discard the data's own test split"
        raise UsageError(f"--test_folds={count} {fault}. Omit it.")
    if len(unlabelled):
        notes.append(f"Examples with no label ({len(unlabelled):,}) are used only for training.")
    if splitter.shuffles and (shared := splitter.shares_group(test, train).sum()):
        notes.append(f"{shared:,} given test rows repeat a training row or share its group.")
    groups = splitter.count_groups(train)
    is_small = not len(test) and (len(train) < _MIN_ROWS or groups < _MIN_GROUPS)

    def split(given: SplitRows) -> SplitRows:
        return splitter.split(given, unlabelled, test=wanted.test, validation=wanted.validation)

    if (count or (_AUTOMATIC_FOLDS if is_small else 1)) == 1:
        given, folds = SplitRows(train, validation, test), []
        whole = split(given)
        which = "a fixed sample of {:,}" if splitter.shuffles else "the last {:,}"
        for name in ("test", "validation"):
            if (size := len(getattr(whole, name))) and not len(getattr(given, name)):
                taken = which.format(size)
                notes.append(f"No {name} split was given, so {taken} training examples became one.")
    else:
        fold_of = splitter.assign_folds(train, count or _AUTOMATIC_FOLDS)
        if count and fold_of.max() + 1 < count:
            raise UsageError(
                f"--test_folds={count} is more than the {fold_of.max() + 1} rows or groups that "
                "can be held out. Lower it."
            )
        tested = [fold_of == k for k in range(fold_of.max() + 1)]
        folds = [split(SplitRows(train[~rows], validation, train[rows])) for rows in tested]
        everything = SplitRows(np.append(train, validation), nothing, nothing)
        whole = splitter.split(everything, unlabelled, test=False, validation=False)
        notes.append(f"Each row is held out once, in {len(folds)} folds. The model uses all rows.")
        if lone := np.count_nonzero(fold_of < 0):
            notes.append(f"{lone:,} rows are never held out, as their class has no others.")
    for rows in (folds or [whole]) * wanted.test:
        if not all(map(len, rows if wanted.validation else (rows.train, rows.test))):
            raise UsageError(
                f"There are too few examples ({len(train):,} usable, in {groups:,} independent "
                "groups) to train on some and hold out others. Each class needs several. If a "
                "column was taken for the group by mistake, name it in --ignore or --include."
            )
    return whole, folds


def _stratified_order(classes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A fixed shuffle: one item of each class first, and then every prefix in proportion.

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
