"""Splits and folds that leak nothing: units are found first, and then carved whole."""

from typing import NamedTuple

import numpy as np

from sae_jax.data.dataset import UNLABELLED
from sae_jax.data.splits.carving import Carver, Rows
from sae_jax.errors import UsageError

_AUTOMATIC_FOLDS = 5
_FEWEST_ROWS, _FEWEST_UNITS = 500, 50
"""A fifth of fewer would make too small a test split."""


class Wanted(NamedTuple):
    validation: bool
    train_size: int | None = None
    test_folds: int | None = 1
    test: bool = True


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
