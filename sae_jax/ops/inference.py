"""Variances of held-out scores, where rows are independent only between groups."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

CONFIDENCE = 0.95
FOLD_INFLATION = 2.0
"""The factor on a variance under cross-validation. A pair of rows enters the pooled score twice,
once with each row in training and the other held out. With no signal, that doubles the variance."""


class GroupScores(NamedTuple):
    """A score for each independent group. Their mean, weighted by `sizes`, is the whole score."""

    scores: np.ndarray
    sizes: np.ndarray
    folds: np.ndarray
    """The test fold that held each group out."""
    bound: float = np.inf
    """The largest absolute value of the score, or NaN if it has no valid interval."""

    @property
    def value(self) -> float:
        return float(np.average(self.scores, weights=self.sizes))

    @property
    def effective(self) -> float:
        """The effective sample size: how many equal groups would be as informative."""
        return float(self.sizes.sum() ** 2 / np.sum(self.sizes.astype(float) ** 2))

    @property
    def inflation(self) -> float:
        return FOLD_INFLATION if self.folds.any() else 1.0

    @property
    def variance(self) -> float:
        """The sampling variance of `value`. It is infinite if there is only one group."""
        if len(self.sizes) < 2:
            return np.inf
        shares = self.sizes / self.sizes.sum()
        deviations = shares * (self.scores - self.value)
        return self.inflation * float(np.sum(deviations**2 / (1 - shares)))

    @property
    def quantile(self) -> float:
        """Student's t for a two-sided interval."""
        return float(stdtrit(max(self.effective - 1, 1), (1 + CONFIDENCE) / 2))


def jackknife(
    value: Callable[[np.ndarray], np.ndarray],
    tallies: np.ndarray,
    groups: np.ndarray,
    folds: np.ndarray,
) -> GroupScores:
    """Return each group's jackknife pseudo-value of the score `value(tallies.sum(axis=0))`."""
    _, first, which, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    sums = np.add.reduceat(tallies[np.argsort(which, kind="stable")], sizes.cumsum() - sizes)
    whole = value(sums.sum(axis=0))
    if len(sizes) < 2:
        return GroupScores(np.array([whole]), sizes, folds[first])
    shifts = (len(groups) - sizes) / sizes * (whole - value(sums.sum(axis=0) - sums))
    return GroupScores(whole + shifts - np.average(shifts, weights=sizes), sizes, folds[first])
