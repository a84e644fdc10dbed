"""Permutation tests of whether views are related."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sae_jax.ops.random import host_generator

_SMALLEST_STRATUM = 4
_KEPT_GROUPS = 0.8
"""A stratum's groups are cut to a size that this share of them reach. The rest are left out."""
_MOST_ORDERS, _FEWEST_ORDERS, _ORDERS_AT_ONCE, _ENOUGH_LARGER = 4999, 199, 200, 20
_FEWEST_DISTINCT_ORDERS = 100
"""With fewer possible permutations, hardly any result could be significant."""


def _strata(members: np.ndarray, keys: np.ndarray) -> Iterator[np.ndarray]:
    """Split `members` in half by the standardised key that varies most, recursively."""
    spreads = keys[members].var(axis=0)
    if len(members) < 2 * _SMALLEST_STRATUM or spreads.max() < 1e-12:
        yield members
        return
    members = members[np.argsort(keys[members, spreads.argmax()], kind="stable")]
    for half in np.array_split(members, 2):
        yield from _strata(half, keys)


class GroupPermutations:
    """Permutations of rows that are as likely as the true order, if the views are unrelated.

    Whole groups change places, and only within a stratum. A stratum's groups share every
    categorical confound among the `nuisances`, and are close in size and in the numeric ones. A
    permuted row thus keeps its confounds, and any effect that removing them had (Winkler et al.,
    2020). The groups of a stratum are cut to one size, and `rows` lists the rows that remain.
    """

    def __init__(
        self, groups: np.ndarray, nuisances: Sequence[np.ndarray] = (), most_rows: float = np.inf
    ) -> None:
        order = np.argsort(groups, kind="stable")
        _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
        if len(sizes) > most_rows:
            stride = int(-(-len(sizes) // most_rows))
            starts, sizes = starts[::stride], sizes[::stride]
        sizes = np.minimum(sizes, max(1, most_rows / len(sizes))).astype(int)
        # Categories must match exactly. Sizes and numeric confounds, the `keys`, must be close.
        firsts = [part[order[starts]] for part in nuisances]
        codes = [np.unique(v, return_inverse=True)[1] for v in firsts if v.dtype.kind != "f"]
        kinds = np.unique(np.stack([0 * sizes, *codes], 1), axis=0, return_inverse=True)[1].ravel()
        keys = np.stack([np.log(sizes), *(v for v in firsts if v.dtype.kind == "f")], axis=1)
        keys = np.ma.masked_invalid(keys)
        keys = ((keys - keys.mean(axis=0)) / (keys.std(axis=0) + 1e-9)).filled(0)
        kept, lengths, self._stratum_sizes = list[np.ndarray](), list[int](), list[int]()
        for kind in np.split(np.argsort(kinds, kind="stable"), np.bincount(kinds).cumsum()[:-1]):
            for stratum in _strata(kind, keys):
                length = int(np.quantile(sizes[stratum], 1 - _KEPT_GROUPS, method="lower"))
                stratum = stratum[sizes[stratum] >= length]
                kept.append((starts[stratum, None] + np.arange(length)).ravel())
                lengths += [length] * len(stratum)
                self._stratum_sizes.append(len(stratum))
        self.rows, self._lengths = order[np.concatenate(kept)], np.array(lengths)
        self._generator = host_generator(0, "permutations")

    @property
    def are_enough(self) -> bool:
        orders = sum(np.log(np.arange(1, size + 1)).sum() for size in self._stratum_sizes)
        return bool(orders >= np.log(_FEWEST_DISTINCT_ORDERS))

    def draw(self, count: int) -> np.ndarray:
        """Draw `count` permutations, as (count, rows) positions in `rows`."""
        strata = np.arange(len(self._stratum_sizes)).repeat(self._stratum_sizes)
        partners = np.argsort(strata + self._generator.random((count, len(strata))), axis=1)
        starts = self._lengths.cumsum() - self._lengths
        return (starts[partners] - starts).repeat(self._lengths, axis=1) + np.arange(len(self.rows))


def held_out_p_values(
    scores: np.ndarray, shuffles: GroupPermutations, inflation: float = 1
) -> np.ndarray:
    """Return a p-value for each component of held-out `scores` (rows, views, components).

    To correct for their number, each is compared with the largest permuted statistic among itself
    and the weaker components (Westfall and Young's step-down, 1993). `inflation` multiplies the
    variance of the null distribution.
    """
    z = scores[shuffles.rows] - scores[shuffles.rows].mean(axis=0)
    first, *others = np.float32(z / (np.linalg.norm(z, axis=0) + 1e-30)).swapaxes(0, 1)

    def agreement(total: np.ndarray) -> np.ndarray:
        """The sum over pairs of views of their correlations, plus a constant."""
        return np.einsum("...nk,...nk->...k", total, total, dtype=float)

    null = np.empty((np.clip(10**8 // z.size, _FEWEST_ORDERS, _MOST_ORDERS), z.shape[2]))
    for block in np.array_split(null, min(len(null), 1 + len(null) * z.size // 2**18)):
        block[:] = agreement(sum((part[shuffles.draw(len(block))] for part in others), first))
    observed, null = agreement(sum(others, first)) - null.mean(axis=0), null - null.mean(axis=0)
    weakest_first = np.argsort(observed)
    largest = np.maximum.accumulate(inflation**0.5 * null[:, weakest_first], axis=1)
    p_values = (1 + np.sum(largest >= observed[weakest_first] - 1e-5, axis=0)) / (1 + len(null))
    return np.maximum.accumulate(p_values[::-1])[::-1][np.argsort(weakest_first)]


def refitted_p_value(
    strengths: Callable[[list[np.ndarray]], np.ndarray],
    shuffles: GroupPermutations,
    views: int,
    most: int,
) -> float:
    """Return the p-value of a test that refits the model for each permutation.

    `strengths` takes an array of permutations for each view but the first, and returns (statistics,
    permutations). The test uses the largest standardised statistic. It stops early once the true
    order has been beaten often (Besag and Clifford, 1991).
    """
    found = list[np.ndarray]()
    while True:
        orders = [shuffles.draw(_ORDERS_AT_ONCE) for _ in range(views - 1)]
        if not found:  # The very first order is the true one.
            for order in orders:
                order[0] = np.arange(order.shape[1])
        found.append(strengths(orders))
        statistics = np.hstack(found)
        centred = statistics - statistics.mean(axis=1)[:, None]
        best = np.max(centred / (statistics.std(axis=1)[:, None] + 1e-30), axis=0)
        # An order that differs from the true one only by rounding counts as a tie.
        is_tied = np.isclose(statistics, statistics[:, :1], 1e-5, 0).all(axis=0)
        larger = np.sum((best >= best[0]) | is_tied)
        if larger > _ENOUGH_LARGER or len(best) >= most:
            return float(larger / len(best))


def group_means(scores: np.ndarray, which: np.ndarray) -> np.ndarray:
    """Average the rows of each group. `which` numbers the groups from 0, and skips none."""
    sizes = np.bincount(which)
    sums = np.zeros((len(sizes), *scores.shape[1:]))
    np.add.at(sums, which, scores)
    return sums / sizes[:, None, None]


def drifts(scores: np.ndarray, groups: np.ndarray) -> bool:
    """Whether consecutive groups, in the input's order, are autocorrelated in two or more views.

    One such view does no harm, because the other views' groups are still exchangeable.
    """
    _, first, which, sizes = np.unique_all(groups)
    means = group_means(scores, which)[np.argsort(first)]
    means -= means.mean(axis=0)
    autocorrelation = np.sum(means[1:] * means[:-1], axis=0) / (np.sum(means**2, axis=0) + 1e-30)
    leading_and_mean = np.sort([autocorrelation[:, 0], autocorrelation.mean(axis=1)], axis=1)[:, -2]
    return bool(leading_and_mean.max() > max(0.2, 1.4 / len(sizes) ** 0.5))
