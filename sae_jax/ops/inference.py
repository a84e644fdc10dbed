"""How far a held-out score can be trusted, where rows come in groups that are alike."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from sae_jax.ops.correlation import column_correlations
from sae_jax.ops.random import host_generator

CONFIDENCE = 0.95
_FOLD_INFLATION = 2.0
"""Of a variance under cross-validation. Each of two rows helps to predict the other, so where
there is no signal their errors agree, and the pooled score varies up to twice as much."""
_PERMUTED_INFLATION = 1.5
"""The same for a permuted correlation, which simulations put well short of that bound."""
_PERMUTATIONS, _PERMUTED_VALUES = (199, 4999), 10**8
_BLOCK_VALUES = 2**17


class Units(NamedTuple):
    """A score split among independent groups of rows: it is the mean of `scores`, by `sizes`."""

    scores: np.ndarray
    sizes: np.ndarray
    folds: np.ndarray
    """The test fold that held each group out."""

    @property
    def value(self) -> float:
        return float(np.average(self.scores, weights=self.sizes))

    @property
    def effective(self) -> float:
        """How many groups of one size would be as informative."""
        count = self.sizes.sum() ** 2 / np.sum(self.sizes.astype(float) ** 2)
        return float(count)

    @property
    def inflation(self) -> float:
        return _FOLD_INFLATION if self.folds.any() else 1.0

    @property
    def variance(self) -> float:
        """Of `value`, over samples of groups. One group alone tells nothing of it."""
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
) -> Units:
    """Each group's pseudo-value of a score that is a function of the rows' summed `tallies`."""
    _, first, unit, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    sums = np.add.reduceat(tallies[np.argsort(unit, kind="stable")], sizes.cumsum() - sizes)
    whole = value(sums.sum(axis=0))
    if len(sizes) < 2:
        return Units(np.array([whole]), sizes, folds[first])
    shifts = (len(groups) - sizes) / sizes * (whole - value(sums.sum(axis=0) - sums))
    return Units(whole + shifts - np.average(shifts, weights=sizes), sizes, folds[first])


def correlation_p_values(
    a: np.ndarray, b: np.ndarray, groups: np.ndarray, *, cross_validated: bool
) -> np.ndarray:
    """For each pair of held-out columns, the chance that unrelated views would correlate so well.

    Whole groups of `b` are permuted against those of `a`. Comparing each correlation with the
    largest permuted one among itself and the weaker columns corrects for their number (Westfall
    and Young's step-down, 1993).
    """
    order = np.argsort(groups, kind="stable")
    a, b = (np.asarray(view[order] - view.mean(axis=0), np.float32) for view in (a, b))
    _, starts, unit, sizes = np.unique(
        groups[order], return_index=True, return_inverse=True, return_counts=True
    )
    place, observed = np.arange(len(a)) - starts[unit], column_correlations(a, b)
    generator = host_generator(0, "permutations")
    null = np.empty((np.clip(_PERMUTED_VALUES // a.size, *_PERMUTATIONS), a.shape[1]))
    for block in np.array_split(null, min(len(null), 1 + len(null) * a.size // _BLOCK_VALUES)):
        shuffles = generator.permuted(np.tile(np.arange(len(sizes)), (len(block), 1)), axis=1)
        partners = shuffles.T[unit]
        block[:] = column_correlations(
            a[:, None], b[starts[partners] + place[:, None] % sizes[partners]]
        )
    if cross_validated:
        null *= _PERMUTED_INFLATION**0.5
    weakest_first = np.argsort(observed)
    largest = np.maximum.accumulate(null[:, weakest_first], axis=1)
    chances = (1 + np.sum(largest >= observed[weakest_first] - 1e-6, axis=0)) / (1 + len(null))
    return np.maximum.accumulate(chances[::-1])[::-1][np.argsort(weakest_first)]
