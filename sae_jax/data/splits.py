"""Which rows go to which split, and in what order."""

from typing import NamedTuple

import numpy as np

from sae_jax.data.dataset import UNLABELLED

_CARVED_SHARE = 5
_MOST_CARVED = 10_000
_REORDER_PASSES = 16


class Rows(NamedTuple):
    """Row numbers of each split."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def balanced_shuffle(rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """A fixed order of `rows`: one of each class, then every prefix in proportion.

    `classes` has the class number of every row of the set. Member i of a class of n is placed
    at (i + 1/2) / n, which spreads each class evenly from start to end.
    """
    # NumPy promises that RandomState's stream never changes; it does not for Generator.
    rows = np.random.RandomState(0).permutation(rows)
    _, group, counts = np.unique(classes[rows], return_inverse=True, return_counts=True)
    by_group = np.argsort(group, kind="stable")
    rank = np.empty(len(rows))
    rank[by_group] = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
    position = np.where(rank == 0, 0, (rank + 0.5) / counts[group])
    return rows[np.argsort(position, kind="stable")]


def carve(rows: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`rows` without, and then only, their last fifth. The first of each class always stays."""
    may_leave = np.ones(len(rows), bool)
    may_leave[np.unique(classes[rows], return_index=True)[1]] = False
    count = min(len(rows) // _CARVED_SHARE, _MOST_CARVED)
    leaving = np.flatnonzero(may_leave)[::-1][:count][::-1]
    return np.delete(rows, leaving), rows[leaving]


def interleave(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Both, each in its own order and spread evenly through the result."""
    position = np.concatenate([np.linspace(0, 1, len(r), endpoint=False) for r in (first, second)])
    return np.concatenate([first, second])[np.argsort(position, kind="stable")]


def is_sorted_by_class(classes: np.ndarray) -> bool:
    runs = 1 + np.count_nonzero(np.diff(classes))
    return bool(1 < runs == len(np.unique(classes)) and len(classes) >= 2 * runs)


def choose_rows(
    classes: np.ndarray,
    given: Rows,
    *,
    shuffle: bool,
    test: bool,
    validation: bool,
) -> Rows:
    """Orders the training rows and carves the splits that are wanted but not `given`."""
    train, validation_rows, test_rows = (rows[classes[rows] != UNLABELLED] for rows in given)
    unlabelled = np.flatnonzero(classes == UNLABELLED)
    if not validation:
        train, validation_rows = np.concatenate([train, validation_rows]), validation_rows[:0]
    if shuffle:
        train, unlabelled = balanced_shuffle(train, classes), balanced_shuffle(unlabelled, classes)
    if test and not len(test_rows):
        train, test_rows = carve(train, classes)
    if validation and not len(validation_rows):
        train, validation_rows = carve(train, classes)
    return Rows(interleave(train, unlabelled), validation_rows, test_rows)


def reorder(array: np.ndarray, order: np.ndarray) -> None:
    """Does `array[:] = array[order]` a few columns at a time, to avoid a second copy."""
    if np.array_equal(order, np.arange(len(array))):
        return
    columns = array.reshape(len(array), -1)
    assert np.may_share_memory(columns, array), "readers return contiguous arrays"
    step = -(-columns.shape[1] // _REORDER_PASSES)
    for start in range(0, columns.shape[1], step):
        columns[:, start : start + step] = columns[order, start : start + step]
