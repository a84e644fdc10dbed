"""Linear components of any number of views: CCA, PLS and their sparse forms.

Each component maximises the sum over pairs of views of cov(X_j a_j, X_k a_k), where every a_j has
var(X_j a_j) + ridge |a_j|^2 = 1. A ridge of 0 gives CCA, and an infinite one PLS. This is the
generalised CCA of Tenenhaus and Tenenhaus (2011). Like `linear`, it runs on the host in float64.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sae_jax.models.linear import PrincipalAxes, cross_covariance, leading_pairs, spectrum
from sae_jax.ops.correlation import Projection
from sae_jax.ops.random import host_generator
from sae_jax.resources import blas_threads, factoring

ROUGH, EXACT = 16, 300
"""Rounds: enough to compare penalties or resamples, and enough to converge."""
_STARTING_COLUMNS, _STARTING_ROUNDS, _NOISE = 1000, 8, 2.5
_KEEPS = (2, 3, 5, 8, 12, 20, 32, 50, 100, 250)
_TOLERANCE = 1e-6


class Variants(NamedTuple):
    """Problems on the same views, which are solved together. Arrays have a row for each."""

    gains: Sequence[np.ndarray]
    """For each view, 1 / (variance + ridge) of its columns, which must then be uncorrelated."""
    keep: Sequence[np.ndarray | None]
    """For each view, how many weights may differ from 0."""
    orders: Sequence[np.ndarray | None]
    """For each view, the order in which its rows meet those of the others."""


class Solution(NamedTuple):
    """Of one view. Both arrays are (variants, components, columns)."""

    weights: np.ndarray
    """They act on the view less its regression on the earlier scores."""
    maps: np.ndarray
    """They give the same scores from the view itself, at a length of 1."""


def _soft_threshold(pull: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """Shrinks each row until only its `keep` largest entries are left."""
    sizes = np.abs(pull)
    ranked = np.pad(np.sort(sizes, axis=1), ((0, 0), (1, 0)))
    cuts = np.take_along_axis(ranked, np.maximum(pull.shape[1] - keep, 0)[:, None], axis=1)
    # Columns that are copies of each other tie, and must not all fall to 0.
    cuts = np.minimum(cuts, (1 - 1e-6) * ranked[:, -1:])
    return np.sign(pull) * np.maximum(sizes - cuts, 0)


def _unit(rows: np.ndarray, squares: np.ndarray) -> np.ndarray:
    return rows / np.sqrt(np.where(squares > 1e-24, squares, np.inf))[:, None]


def _likeliest_columns(views: Sequence[np.ndarray], own: np.ndarray) -> np.ndarray:
    """Of a very wide view: those with the most covariance with the other views, all told."""
    if own.shape[1] <= _STARTING_COLUMNS:
        return np.arange(own.shape[1])
    others = sum(
        x @ (x.T @ own) if len(x) > x.shape[1] else x @ x.T @ own for x in views if x is not own
    )
    return np.argsort(-np.vecdot(others, own, axis=0))[:_STARTING_COLUMNS]


def _sparse_start(views: Sequence[np.ndarray], links: np.ndarray) -> list[np.ndarray]:
    """Scores to start from: those of the correlations between columns that stand out from noise.

    From any dense start, the noise in many columns would hide a relation between a few.
    """
    views = [x[:, _likeliest_columns(views, x)].astype(np.float32) for x in views]
    views = [x / (np.linalg.norm(x) / x.shape[1] ** 0.5 + 1e-30) for x in views]
    limit, blocks = _NOISE / len(views[0]) ** 0.5, {}
    for j, k in itertools.combinations(range(len(views)), 2):
        block = views[j].T @ views[k]
        block -= np.float32(0.99) * block.clip(-limit, limit)
        blocks[j, k], blocks[k, j] = block, block.T
    generator = host_generator(0, "start")
    weights = [generator.standard_normal(x.shape[1], np.float32) for x in views]
    for _, j in itertools.product(range(_STARTING_ROUNDS), range(len(views))):
        pull = sum(float(links[j, k]) * (blocks[j, k] @ a) for k, a in enumerate(weights) if k != j)
        weights[j] = pull / (np.linalg.norm(pull) + 1e-30)
    return [x @ a for x, a in zip(views, weights, strict=True)]


def alternate(
    views: Sequence[np.ndarray],
    variants: Variants,
    components: int,
    rounds: int,
    links: np.ndarray | None = None,
) -> tuple[list[Solution], np.ndarray]:
    """Each view's solution, and the objective (variants, components).

    One view at a time moves to its best weights, given the scores of the others. `links` weighs
    the pairs.
    """
    count, rows = max(map(len, variants.gains)), len(views[0])
    links = 1 - np.eye(len(views)) if links is None else links
    blank = [np.zeros((count, components, x.shape[1]), x.dtype) for x in views]
    found = [Solution(own, own.copy()) for own in blank]
    earlier = np.zeros((len(views), count, components, rows), views[0].dtype)
    objective, generator = np.zeros((count, components)), host_generator(0, "components")
    starts = rows * np.arange(count)[:, None]
    places = [None if order is None else order + starts for order in variants.orders]

    def deflated(view: int, scores: np.ndarray, done: int) -> np.ndarray:
        before = earlier[view, :, :done]
        return scores - np.vecmat(np.matvec(before, scores), before) if done else scores

    def scores_of(view: int, weights: np.ndarray, done: int) -> np.ndarray:
        own = deflated(view, weights @ views[view].T, done)
        return own if (place := places[view]) is None else own.take(place)

    def best_weights(view: int, scores: np.ndarray, done: int) -> np.ndarray:
        others, x = np.tensordot(links[view].astype(scores.dtype), scores, 1), views[view]
        if (place := places[view]) is not None:
            others.put(place, others.copy())
        pull = deflated(view, others, done) @ x
        if (keep := variants.keep[view]) is not None:
            pull = _soft_threshold(pull, keep)
        return _unit(weights := pull * variants.gains[view], np.vecdot(pull, weights))

    def start(done: int) -> np.ndarray:
        if all(keep is None for keep in variants.keep):
            drawn = (generator.standard_normal(x.shape[1], x.dtype) for x in views)
            return np.stack(
                [scores_of(v, np.tile(a, (count, 1)), done) for v, a in enumerate(drawn)]
            )
        # Variants with the rows in one order are alike enough to share the middle one's start.
        are_reordered, each = any(place is not None for place in places), []
        for variant in range(count) if are_reordered else [count // 2]:
            rests = []
            for x, before, order in zip(
                views, earlier[:, variant, :done], variants.orders, strict=True
            ):
                rest = x - before.T @ (before @ x) if done else x
                rests.append(rest if order is None else rest[order[variant]])
            each.append(_sparse_start(rests, links))
        return np.broadcast_to(np.stack(each, axis=1), (len(views), count, rows)).astype(
            earlier.dtype
        )

    for done in range(components):
        scores, weights = start(done), [np.empty(0)] * len(views)
        for _ in range(rounds):
            before = scores.copy()
            for view in range(len(views)):
                weights[view] = best_weights(view, scores, done)
                scores[view] = scores_of(view, weights[view], done)
            if np.abs(scores - before).max() <= _TOLERANCE * np.abs(scores).max():
                break
        objective[:, done] = np.einsum("jk,jvn,kvn->v", links, scores, scores, optimize=True)
        for view, (own, (all_weights, maps)) in enumerate(zip(weights, found, strict=True)):
            whole = own @ views[view].T
            overlaps, rest = np.matvec(earlier[view, :, :done], whole), deflated(view, whole, done)
            # Past a view's rank, only rounding is left of a score.
            squares = np.vecdot(rest, rest)
            squares *= squares > 1e-10 * np.vecdot(whole, whole)
            all_weights[:, done], earlier[view, :, done] = own, _unit(rest, squares)
            maps[:, done] = _unit(own - np.vecmat(overlaps, maps[:, :done]), squares)
    return found, objective


def gains_at(variances: np.ndarray, ridges: Sequence[float]) -> np.ndarray:
    """(ridges, columns), up to a factor for each ridge."""
    return np.array(
        [np.ones_like(variances) if r == np.inf else 1 / (variances + r) for r in ridges]
    )


def keeps_for(widths: Sequence[int]) -> list[int]:
    """The numbers of columns that a sparse method chooses among."""
    return [*(keep for keep in _KEEPS if keep < max(widths)), max(widths)]


class Linear(NamedTuple):
    """One view's components, whose scores have unit variance."""

    projection: Projection
    weights: np.ndarray
    """(columns, components). For a sparse method, they are the ones with zeros."""


class CanonicalPath:
    """The components of some views at any penalty: a ridge or, if `sparse`, the columns to keep.

    Components past a view's rank are 0.
    """

    def __init__(
        self, views: Sequence[np.ndarray], components: int, *, sparse: bool = False
    ) -> None:
        self._components, self._degrees = components, max(len(views[0]) - 1, 1)
        self._means = [x.mean(axis=0, dtype=float) for x in views]
        self._spectra = [] if sparse else [*map(spectrum, views)]
        self._cross: np.ndarray | None = None
        if len(self._spectra) == 2:
            (first, second), (a, b) = self._spectra, views
            b = second.components if second.is_wide else b
            cross = cross_covariance(a, first, b)
            self._cross = cross if second.is_wide else cross @ second.vectors
        else:
            self._rows = _fewer_rows(self._coordinates(views))

    def _coordinates(self, views: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._spectra:
            return list(map(PrincipalAxes.along, self._spectra, views, strict=True))
        return list(map(np.subtract, views, self._means, strict=True))

    def _converged(self, cross: np.ndarray, ridge: float) -> list[Solution]:
        """With two dense views, the rounds lead to singular vectors, which come sooner whole."""
        gains, found = [gains_at(own.variances, [ridge])[0] ** 0.5 for own in self._spectra], []
        with factoring(len(cross)):
            pairs = leading_pairs(gains[0][:, None] * cross * gains[1], self._components)
        for own, gain, vectors in zip(self._spectra, gains, pairs, strict=True):
            maps = _unit(weights := gain * vectors.T, self._degrees * weights**2 @ own.variances)
            maps = np.pad(maps, ((0, self._components - len(maps)), (0, 0)))
            found.append(Solution(maps[None], maps[None]))
        return found

    def _solve(self, penalties: Sequence[float], rounds: int) -> list[Solution]:
        if self._cross is not None:
            return self._converged(self._cross, *penalties)
        count, nothing = len(self._rows), [None] * len(self._rows)
        if self._spectra:
            gains = [gains_at(own.variances, penalties) for own in self._spectra]
            variants = Variants(gains, nothing, nothing)
        else:
            ones = np.ones((len(penalties), 1))
            variants = Variants([ones] * count, [np.array(penalties, int)] * count, nothing)
        with blas_threads(0):
            return alternate(self._rows, variants, self._components, rounds)[0]

    def at(self, penalty: float, rounds: int = EXACT) -> list[Linear]:
        found = []
        for view, (weights, maps) in enumerate(self._solve([penalty], rounds)):
            kernel = maps[0].T * self._degrees**0.5
            kernel = self._spectra[view].to_columns(kernel) if self._spectra else kernel
            found.append(
                Linear(
                    Projection(self._means[view], kernel), kernel if self._spectra else weights[0].T
                )
            )
        return found

    def scores(
        self, views: Sequence[np.ndarray], penalties: Sequence[float]
    ) -> Callable[[float], np.ndarray]:
        """Of these rows, as (rows, views, components), by any one of the `penalties`."""
        rows = [x * self._degrees**0.5 for x in self._coordinates(views)]
        together = None if self._cross is not None else self._solve(penalties, ROUGH)

        def scores(penalty: float) -> np.ndarray:
            solved = together or self._solve([penalty], ROUGH)
            variant = [*penalties].index(penalty) if together else 0
            return np.stack(
                [x @ own.maps[variant].T for x, own in zip(rows, solved, strict=True)], 1
            )

        return scores


def _fewer_rows(views: list[np.ndarray]) -> list[np.ndarray]:
    """Rows with the same products of all columns, and no more of them than there are columns."""
    ends = np.cumsum([x.shape[1] for x in views])
    if len(views[0]) <= 1.5 * ends[-1]:
        return views
    with factoring(int(ends[-1])):
        squares, axes = np.linalg.eigh((joined := np.hstack(views)).T @ joined)
    return np.split((axes * np.sqrt(squares.clip(0))).T, ends[:-1], axis=1)


def matching(reference: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each component of `reference`, the one of `scores` that it is, and their correlation.

    Both are (rows, views, components). A correlation below 0 means that the sign has turned.
    """
    from scipy.optimize import linear_sum_assignment

    a, b = (own - own.mean(axis=0) for own in (reference, scores))
    a, b = (own / (np.linalg.norm(own, axis=0) + 1e-30) for own in (a, b))
    correlations = np.tensordot(a, b, ((0, 1), (0, 1))) / a.shape[1]
    places = linear_sum_assignment(np.abs(correlations), maximize=True)
    return places[1], correlations[places]


def filled(x: np.ndarray, is_present: np.ndarray) -> np.ndarray:
    """With the mean in the rows that are absent, which then add nothing to any covariance."""
    if is_present.all():
        return x
    mean = x[is_present].mean(axis=0) if is_present.any() else 0
    return np.where(is_present[:, None], x, mean)
