"""The one splitter. It divides row numbers, a whole group at a time, for every study and fold."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sae_jax.data.dataset import UNLABELLED
from sae_jax.data.groups import compact
from sae_jax.errors import UsageError

_CARVED_SHARE = 5
_MOST_CARVED, _FEWEST_CARVED_GROUPS, _MOST_CARVED_VALUES = 10_000, 20, 2**24
_AUTOMATIC_FOLDS = 5
_FEWEST_ROWS, _FEWEST_GROUPS = 500, 50
"""A fifth of fewer would make too small a test split."""


class Wanted(NamedTuple):
    validation: bool
    train_size: int | None = None
    test_folds: int | None = 1
    test: bool = True


class Splits(NamedTuple):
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
    """The values in a row."""

    def split(
        self, given: Splits, unlabelled: np.ndarray, *, test: bool, validation: bool
    ) -> Splits:
        """Carves the splits that are wanted but not `given`, and orders the training rows."""
        train, validation_rows, test_rows = given
        has_groups = self.count_groups(train) < len(train)
        if self.shuffles:
            train = self._by_group(train) if has_groups else self._mixed(train)
            unlabelled = self._mixed(unlabelled)
        if test and not len(test_rows):
            train, test_rows = self._carve(train)
        if validation and not len(validation_rows):
            train, validation_rows = self._carve(train)
        train = self._mixed(train) if self.shuffles and has_groups else train
        if len(unlabelled):
            unlabelled = unlabelled[~self.meets(unlabelled, np.append(validation_rows, test_rows))]
            places = [np.linspace(0, 1, len(rows), endpoint=False) for rows in (train, unlabelled)]
            train = np.append(train, unlabelled)[np.argsort(np.concatenate(places), kind="stable")]
        return Splits(train, validation_rows, test_rows)

    def turns(self, rows: np.ndarray, *, in_order: bool) -> np.ndarray:
        """Each row's turn as groups are dealt out, class by class and the largest first.

        Its remainder by a number of folds is a stratified fold. Groups that are alike come in a
        fixed shuffle, or `in_order` where the rows have had one.
        """
        which, classes, sizes = self._describe_groups(rows)
        first = np.unique(which, return_index=True)[1]
        ties = first if in_order else np.random.RandomState(0).rand(len(sizes))
        return np.argsort(np.lexsort((ties, -sizes, classes)))[which]

    def deal(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Each row's test fold, of at most `count`; -1 where a class would lose its only group."""
        folds = self.turns(rows, in_order=False) % count
        _, first, labels = np.unique(self.classes[rows], return_index=True, return_inverse=True)
        is_spread = np.bincount(labels, folds != folds[first][labels]) > 0
        folds[self.meets(rows, rows[first[~is_spread]])] = -1
        return np.unique(np.append(folds, np.array(-1)), return_inverse=True)[1][:-1] - 1

    def meets(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Whether each row shares its group with one of the `others`."""
        return self._occupied(others)[self.groups[rows]]

    def count_groups(self, rows: np.ndarray) -> int:
        return int(self._occupied(rows).sum())

    def _occupied(self, rows: np.ndarray) -> np.ndarray:
        occupied = np.zeros(self.groups.max(initial=0) + 1, bool)
        occupied[self.groups[rows]] = True
        return occupied

    def _mixed(self, rows: np.ndarray) -> np.ndarray:
        return rows[_balanced_order(self.classes[rows], np.broadcast_to(1.0, len(rows)))]

    def _by_group(self, rows: np.ndarray) -> np.ndarray:
        which, classes, sizes = self._describe_groups(rows)
        places = np.argsort(_balanced_order(classes, sizes)).astype(np.int32)
        return rows[np.argsort(places[which], kind="stable")]

    def _describe_groups(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's group from 0, the class that each has the largest share of, and sizes."""
        which = compact(self.groups[rows])
        sizes, totals = np.bincount(which), np.bincount(self.classes[rows])
        if len(totals) < 2:
            return which, np.zeros_like(sizes), sizes
        pairs = which.astype(np.int64) * len(totals) + self.classes[rows]
        pairs, counts = np.unique(pairs, return_counts=True)
        groups, classes = np.divmod(pairs, len(totals))
        order = np.lexsort((-counts / totals[classes], groups))
        return which, classes[order][np.unique(groups[order], return_index=True)[1]], sizes

    def _carve(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`rows` without, and then only, their last fifth. The first of each class stays."""
        groups = self.groups[rows] if self.shuffles else rows
        first = np.full(self.classes.max() + 1, len(rows))
        np.minimum.at(first, self.classes[rows], np.arange(len(rows)))
        stays = np.zeros(len(self.groups), bool)
        stays[groups[first[first < len(rows)]]] = True
        free = np.flatnonzero(~stays[groups])[::-1]
        groups, wanted = np.append(groups[free], np.int32(-1)), len(rows) // _CARVED_SHARE
        ends = 1 + np.flatnonzero(groups[1:] != groups[:-1])[:_MOST_CARVED]
        # Long sequences would otherwise take far more rows from training than a score needs.
        enough = int(ends[:_FEWEST_CARVED_GROUPS].max(initial=_MOST_CARVED))
        wanted = min(wanted, max(enough, _MOST_CARVED_VALUES // self.width))
        leaving = free[: ends[np.abs(ends - wanted).argmin()] if wanted and len(ends) else 0][::-1]
        return np.delete(rows, leaving), rows[leaving]


def inner_turns(groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`Splitter.turns` of training rows, for folds inside them. One group alone is divided."""
    rows = np.arange(len(groups))
    splitter = Splitter(np.maximum(labels, 0), groups if np.ptp(groups) else rows)
    return splitter.turns(rows, in_order=True)


def choose_rows(
    splitter: Splitter, given_splits: np.ndarray, wanted: Wanted, notes: list[str]
) -> tuple[Splits, list[Splits]]:
    """The rows of the data set, and those of each fold if it is cross-validated."""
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
    if splitter.shuffles and (shared := splitter.meets(test, train).sum()):
        notes.append(f"{shared:,} given test rows repeat a training row or share its group.")
    groups = splitter.count_groups(train)
    is_small = not len(test) and (len(train) < _FEWEST_ROWS or groups < _FEWEST_GROUPS)

    def split(given: Splits) -> Splits:
        return splitter.split(given, unlabelled, test=wanted.test, validation=wanted.validation)

    if (count or (_AUTOMATIC_FOLDS if is_small else 1)) == 1:
        given, folds = Splits(train, validation, test), []
        whole = split(given)
        which = "a fixed sample of {:,}" if splitter.shuffles else "the last {:,}"
        notes += [
            f"No {name} split was given, so {which.format(len(now))} training examples became one."
            for name, before, now in reversed([*zip(Splits._fields, given, whole, strict=True)])
            if len(now) and not len(before)
        ]
    else:
        dealt = splitter.deal(train, count or _AUTOMATIC_FOLDS)
        if count and dealt.max() + 1 < count:
            raise UsageError(
                f"--test_folds={count} is more than the {dealt.max() + 1} rows or groups that can "
                "be held out. Lower it."
            )
        tested = [dealt == k for k in range(dealt.max() + 1)]
        folds = [split(Splits(train[~rows], validation, train[rows])) for rows in tested]
        everything = Splits(np.append(train, validation), nothing, nothing)
        whole = splitter.split(everything, unlabelled, test=False, validation=False)
        notes.append(f"Each row is held out once, in {len(folds)} folds. The model uses all rows.")
        if lone := np.count_nonzero(dealt < 0):
            notes.append(f"{lone:,} rows are never held out, as their class has no others.")
    for rows in (folds or [whole]) * wanted.test:
        if not all(map(len, rows if wanted.validation else (rows.train, rows.test))):
            raise UsageError(
                f"There are too few examples ({len(train):,} usable, in {groups:,} independent "
                "groups) to train on some and hold out others. Each class needs several. If a "
                "column was taken for the group by mistake, name it in --ignore or --include."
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
