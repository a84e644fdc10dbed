"""Permutation tests of whether views are related."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sae_jax.ops.random import host_generator

_SMALLEST_CELL = 4
_WHOLE_GROUPS = 0.8
"""The share of a cell's groups that are large enough to take part."""
_MOST_ORDERS, _FEWEST_ORDERS, _ORDERS_AT_ONCE, _ENOUGH_LARGER = 4999, 199, 200, 20
_FEWEST_TO_TEST = 100
"""Distinct orders. With fewer, hardly any result could be significant."""


def _cells(members: np.ndarray, keys: np.ndarray) -> Iterator[np.ndarray]:
    """Halves by whichever standardised key varies most, again and again."""
    spreads = keys[members].var(axis=0)
    if len(members) < 2 * _SMALLEST_CELL or spreads.max() < 1e-12:
        yield members
        return
    members = members[np.argsort(keys[members, spreads.argmax()], kind="stable")]
    for half in np.array_split(members, 2):
        yield from _cells(half, keys)


class Shuffles:
    """Orders of some rows that are as likely as the true one, if the views are unrelated.

    Whole groups change places, and only within a cell: groups that share every category among the
    `nuisances`, and that are close in size and in its quantities. A confound therefore stays with
    every row, and so does whatever its removal did to the rows (Winkler et al., 2020). A cell's
    groups are cut to one size, and `rows` lists what is left.
    """

    def __init__(
        self, groups: np.ndarray, nuisances: Sequence[np.ndarray] = (), most_rows: float = np.inf
    ) -> None:
        order = np.argsort(groups, kind="stable")
        _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
        if len(sizes) > most_rows:
            starts, sizes = (own[:: int(-(-len(sizes) // most_rows))] for own in (starts, sizes))
        sizes = np.minimum(sizes, max(1, most_rows / len(sizes))).astype(int)
        firsts = [own[order[starts]] for own in nuisances]
        codes = [np.unique(own, return_inverse=True)[1] for own in firsts if own.dtype.kind != "f"]
        kinds = np.unique(np.stack([0 * sizes, *codes], 1), axis=0, return_inverse=True)[1].ravel()
        keys = np.stack([np.log(sizes), *(own for own in firsts if own.dtype.kind == "f")], axis=1)
        keys = np.ma.masked_invalid(keys)
        keys = ((keys - keys.mean(axis=0)) / (keys.std(axis=0) + 1e-9)).filled(0)
        kept, lengths, self._cell_sizes = list[np.ndarray](), list[int](), list[int]()
        for kind in np.split(np.argsort(kinds, kind="stable"), np.bincount(kinds).cumsum()[:-1]):
            for cell in _cells(kind, keys):
                length = int(np.quantile(sizes[cell], 1 - _WHOLE_GROUPS, method="lower"))
                cell = cell[sizes[cell] >= length]
                kept.append((starts[cell, None] + np.arange(length)).ravel())
                lengths += [length] * len(cell)
                self._cell_sizes.append(len(cell))
        self.rows, self._lengths = order[np.concatenate(kept)], np.array(lengths)
        self._generator = host_generator(0, "permutations")

    @property
    def are_enough(self) -> bool:
        orders = sum(np.log(np.arange(1, size + 1)).sum() for size in self._cell_sizes)
        return bool(orders >= np.log(_FEWEST_TO_TEST))

    def draw(self, count: int) -> np.ndarray:
        """(count, rows): places in `rows`."""
        cells = np.arange(len(self._cell_sizes)).repeat(self._cell_sizes)
        partners = np.argsort(cells + self._generator.random((count, len(cells))), axis=1)
        starts = self._lengths.cumsum() - self._lengths
        return (starts[partners] - starts).repeat(self._lengths, axis=1) + np.arange(len(self.rows))


def held_out_p_values(scores: np.ndarray, shuffles: Shuffles, inflation: float = 1) -> np.ndarray:
    """For each component of scores (rows, views, components) that these rows did not help to fit.

    Comparing each with the largest permuted one among itself and the weaker components corrects
    for their number (Westfall and Young's step-down, 1993). `inflation` widens the null's variance.
    """
    z = scores[shuffles.rows] - scores[shuffles.rows].mean(axis=0)
    first, *others = np.float32(z / (np.linalg.norm(z, axis=0) + 1e-30)).swapaxes(0, 1)

    def agreement(total: np.ndarray) -> np.ndarray:
        """The sum over pairs of views of their correlations, plus a constant."""
        return np.einsum("...nk,...nk->...k", total, total, dtype=float)

    null = np.empty((np.clip(10**8 // z.size, _FEWEST_ORDERS, _MOST_ORDERS), z.shape[2]))
    for block in np.array_split(null, min(len(null), 1 + len(null) * z.size // 2**18)):
        block[:] = agreement(sum((own[shuffles.draw(len(block))] for own in others), first))
    observed, null = agreement(sum(others, first)) - null.mean(axis=0), null - null.mean(axis=0)
    weakest_first = np.argsort(observed)
    largest = np.maximum.accumulate(inflation**0.5 * null[:, weakest_first], axis=1)
    chances = (1 + np.sum(largest >= observed[weakest_first] - 1e-5, axis=0)) / (1 + len(null))
    return np.maximum.accumulate(chances[::-1])[::-1][np.argsort(weakest_first)]


def refitted_p_value(
    strengths: Callable[[list[np.ndarray]], np.ndarray], shuffles: Shuffles, views: int, most: int
) -> float:
    """`strengths` fits the views anew in some orders, one array of them for each view but the
    first, and gives (statistics, orders). The statistic that stands out most counts.

    It stops once the true order has been beaten often (Besag and Clifford, 1991).
    """
    found = list[np.ndarray]()
    while True:
        orders = [shuffles.draw(_ORDERS_AT_ONCE) for _ in range(views - 1)]
        for order in orders * (not found):
            order[0] = np.arange(order.shape[1])
        found.append(strengths(orders))
        every = np.hstack(found)
        best = np.max(
            (every - every.mean(axis=1)[:, None]) / (every.std(axis=1)[:, None] + 1e-30), 0
        )
        # Rounding must not part the true order from those that equal it.
        larger = np.sum((best >= best[0]) | np.isclose(every, every[:, :1], 1e-5, 0).all(axis=0))
        if larger > _ENOUGH_LARGER or len(best) >= most:
            return float(larger / len(best))


def group_means(scores: np.ndarray, which: np.ndarray) -> np.ndarray:
    """(groups, views, components). `which` numbers each row's group from 0, with none skipped."""
    sizes = np.bincount(which)
    sums = np.zeros((len(sizes), *scores.shape[1:]))
    np.add.at(sums, which, scores)
    return sums / sizes[:, None, None]


def drifts(scores: np.ndarray, groups: np.ndarray) -> bool:
    """Whether, in two views, a group is like the one before it. The rows are in the input's order.

    One view that drifts does no harm, as the other's groups can still change places.
    """
    _, first, which, sizes = np.unique_all(groups)
    means = group_means(scores, which)[np.argsort(first)]
    means -= means.mean(axis=0)
    likeness = np.sum(means[1:] * means[:-1], axis=0) / (np.sum(means**2, axis=0) + 1e-30)
    leading_and_mean = np.sort([likeness[:, 0], likeness.mean(axis=1)], axis=1)[:, -2]
    return bool(leading_and_mean.max() > max(0.2, 1.4 / len(sizes) ** 0.5))
