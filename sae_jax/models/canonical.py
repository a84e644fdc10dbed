"""Linear components of any number of views: CCA, PLS and their sparse forms.

Each component maximises the sum over pairs of views of cov(X_j a_j, X_k a_k), where every a_j has
var(X_j a_j) + ridge |a_j|^2 = 1. A ridge of 0 gives CCA, and an infinite one PLS. This is the
generalised CCA of Tenenhaus and Tenenhaus (2011). Like `linear`, it runs on the host in float64.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sae_jax.models.dcca import Projection
from sae_jax.models.linear import PrincipalAxes, cross_covariance, fit_pca, leading_pairs
from sae_jax.ops.random import host_generator
from sae_jax.resources import blas_threads, factorisation_threads

ROUGH_ITERATIONS = 16
"""Enough iterations to compare penalties or resamples."""
FULL_ITERATIONS = 300
"""Enough iterations to converge."""
_STARTING_COLUMNS, _STARTING_ROUNDS, _NOISE_DEVIATIONS = 1000, 8, 2.5
_KEEPS = (2, 3, 5, 8, 12, 20, 32, 50, 100, 250)
_TOLERANCE = 1e-6


class ProblemBatch(NamedTuple):
    """A batch of problems on the same views. Each array has a row for each problem."""

    gains: Sequence[np.ndarray]
    """For each view, 1 / (variance + ridge) of its columns, which must then be uncorrelated."""
    keep: Sequence[np.ndarray | None]
    """For each view, how many weights may differ from 0."""
    orders: Sequence[np.ndarray | None]
    """For each view, a permutation of its rows, or None to keep their order."""


class ViewSolution(NamedTuple):
    """The solution for one view. Both arrays are (problems, components, columns)."""

    weights: np.ndarray
    """These apply to the deflated view, from which the earlier scores are regressed out."""
    maps: np.ndarray
    """These apply to the view itself, and give the same scores at unit length."""


def _soft_threshold(gradient: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """Shrinks each row until only its `keep` largest entries are left."""
    sizes = np.abs(gradient)
    ranked = np.pad(np.sort(sizes, axis=1), ((0, 0), (1, 0)))
    cuts = np.take_along_axis(ranked, np.maximum(gradient.shape[1] - keep, 0)[:, None], axis=1)
    # Columns that are copies of each other tie, and must not all fall to 0.
    cuts = np.minimum(cuts, (1 - 1e-6) * ranked[:, -1:])
    return np.sign(gradient) * np.maximum(sizes - cuts, 0)


def _normalised(rows: np.ndarray, squares: np.ndarray) -> np.ndarray:
    return rows / np.sqrt(np.where(squares > 1e-24, squares, np.inf))[:, None]


def _likeliest_columns(views: Sequence[np.ndarray], own: np.ndarray) -> np.ndarray:
    """Shortlist the columns of a wide view that covary most with the other views."""
    if own.shape[1] <= _STARTING_COLUMNS:
        return np.arange(own.shape[1])
    others = sum(
        x @ (x.T @ own) if len(x) > x.shape[1] else x @ x.T @ own for x in views if x is not own
    )
    return np.argsort(-np.vecdot(others, own, axis=0))[:_STARTING_COLUMNS]


def _sparse_start(views: Sequence[np.ndarray], links: np.ndarray) -> list[np.ndarray]:
    """Find starting scores from the correlations between columns that stand out from noise.

    From any dense start, the noise in many columns would hide a relation between a few.
    """
    views = [x[:, _likeliest_columns(views, x)].astype(np.float32) for x in views]
    views = [x / (np.linalg.norm(x) / x.shape[1] ** 0.5 + 1e-30) for x in views]
    limit, blocks = _NOISE_DEVIATIONS / len(views[0]) ** 0.5, {}
    for j, k in itertools.combinations(range(len(views)), 2):
        block = views[j].T @ views[k]
        block -= np.float32(0.99) * block.clip(-limit, limit)
        blocks[j, k], blocks[k, j] = block, block.T
    generator = host_generator(0, "start")
    weights = [generator.standard_normal(x.shape[1], np.float32) for x in views]
    for _, j in itertools.product(range(_STARTING_ROUNDS), range(len(views))):
        new = sum(float(links[j, k]) * (blocks[j, k] @ a) for k, a in enumerate(weights) if k != j)
        weights[j] = new / (np.linalg.norm(new) + 1e-30)
    return [x @ a for x, a in zip(views, weights, strict=True)]


def alternate(
    views: Sequence[np.ndarray],
    variants: ProblemBatch,
    components: int,
    rounds: int,
    links: np.ndarray | None = None,
) -> tuple[list[ViewSolution], np.ndarray]:
    """Return each view's solution, and the objective of each problem and component.

    Each view in turn takes its best weights, given the other views' scores. `links` has a weight
    for each pair of views. Later components are found on the deflated views.
    """
    count, rows = max(map(len, variants.gains)), len(views[0])
    links = 1 - np.eye(len(views)) if links is None else links
    zeros = [np.zeros((count, components, x.shape[1]), x.dtype) for x in views]
    found = [ViewSolution(own, own.copy()) for own in zeros]
    earlier = np.zeros((len(views), count, components, rows), views[0].dtype)
    objective, generator = np.zeros((count, components)), host_generator(0, "components")
    starts = rows * np.arange(count)[:, None]
    places = [None if order is None else order + starts for order in variants.orders]

    def deflated(view: int, scores: np.ndarray, component: int) -> np.ndarray:
        before = earlier[view, :, :component]
        return scores - np.vecmat(np.matvec(before, scores), before) if component else scores

    def scores_of(view: int, weights: np.ndarray, component: int) -> np.ndarray:
        own = deflated(view, weights @ views[view].T, component)
        return own if (place := places[view]) is None else own.take(place)

    def best_weights(view: int, scores: np.ndarray, component: int) -> np.ndarray:
        others, x = np.tensordot(links[view].astype(scores.dtype), scores, 1), views[view]
        if (place := places[view]) is not None:
            others.put(place, others.copy())  # Undo the permutation.
        gradient = deflated(view, others, component) @ x
        if (keep := variants.keep[view]) is not None:
            gradient = _soft_threshold(gradient, keep)
        return _normalised(weights := gradient * variants.gains[view], np.vecdot(gradient, weights))

    def start(component: int) -> np.ndarray:
        if all(keep is None for keep in variants.keep):
            drawn = (generator.standard_normal(x.shape[1], x.dtype) for x in views)
            return np.stack(
                [scores_of(v, np.tile(a, (count, 1)), component) for v, a in enumerate(drawn)]
            )
        # Problems that differ only in their penalty all start from the middle one's scores.
        are_reordered, each = any(place is not None for place in places), []
        for variant in range(count) if are_reordered else [count // 2]:
            rests = []
            for x, before, order in zip(
                views, earlier[:, variant, :component], variants.orders, strict=True
            ):
                rest = x - before.T @ (before @ x) if component else x
                if order is not None:
                    rest = rest.take(order[variant], axis=0)
                rests.append(rest)
            each.append(_sparse_start(rests, links))
        scores = np.broadcast_to(np.stack(each, axis=1), (len(views), count, rows))
        return scores.astype(earlier.dtype)

    for component in range(components):
        scores, weights = start(component), [np.empty(0)] * len(views)
        for _ in range(rounds):
            before = scores.copy()
            for view in range(len(views)):
                weights[view] = best_weights(view, scores, component)
                scores[view] = scores_of(view, weights[view], component)
            if np.abs(scores - before).max() <= _TOLERANCE * np.abs(scores).max():
                break
        objective[:, component] = np.einsum("jk,jvn,kvn->v", links, scores, scores, optimize=True)
        for view, (own, (all_weights, maps)) in enumerate(zip(weights, found, strict=True)):
            whole = own @ views[view].T
            rest = deflated(view, whole, component)
            overlaps = np.matvec(earlier[view, :, :component], whole)
            # Past a view's rank, only rounding is left of a score.
            squares = np.vecdot(rest, rest)
            squares *= squares > 1e-10 * np.vecdot(whole, whole)
            all_weights[:, component], earlier[view, :, component] = own, _normalised(rest, squares)
            undeflated = own - np.vecmat(overlaps, maps[:, :component])
            maps[:, component] = _normalised(undeflated, squares)
    return found, objective


def gains_at(variances: np.ndarray, ridges: Sequence[float]) -> np.ndarray:
    """Return 1 / (variance + ridge) as (ridges, columns). An infinite ridge gives ones."""
    return np.array(
        [np.ones_like(variances) if r == np.inf else 1 / (variances + r) for r in ridges]
    )


def keeps_for(widths: Sequence[int]) -> list[int]:
    """Return the candidates for how many columns a sparse method keeps."""
    return [*(keep for keep in _KEEPS if keep < max(widths)), max(widths)]


class ViewComponents(NamedTuple):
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
        self._spectra = [] if sparse else [*map(fit_pca, views)]
        self._cross: np.ndarray | None = None
        if len(self._spectra) == 2:
            (first, second), (a, b) = self._spectra, views
            b = second.components if second.is_wide else b
            cross = cross_covariance(a, first, b)
            self._cross = cross if second.is_wide else cross @ second.vectors
        else:
            self._rows = _compress_rows(self._coordinates(views))

    def _coordinates(self, views: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._spectra:
            return list(map(PrincipalAxes.along, self._spectra, views, strict=True))
        return list(map(np.subtract, views, self._means, strict=True))

    def _solve_two_views(self, cross: np.ndarray, ridge: float) -> list[ViewSolution]:
        """Solve two dense views in closed form, by the SVD to which `alternate` would converge."""
        gains, found = [gains_at(own.variances, [ridge])[0] ** 0.5 for own in self._spectra], []
        with factorisation_threads(len(cross)):
            pairs = leading_pairs(gains[0][:, None] * cross * gains[1], self._components)
        for own, gain, vectors in zip(self._spectra, gains, pairs, strict=True):
            weights = gain * vectors.T
            maps = _normalised(weights, self._degrees * weights**2 @ own.variances)
            maps = np.pad(maps, ((0, self._components - len(maps)), (0, 0)))
            found.append(ViewSolution(maps[None], maps[None]))
        return found

    def _solve(self, penalties: Sequence[float], rounds: int) -> list[ViewSolution]:
        if self._cross is not None:
            return self._solve_two_views(self._cross, *penalties)
        count, unset = len(self._rows), [None] * len(self._rows)
        if self._spectra:
            gains = [gains_at(own.variances, penalties) for own in self._spectra]
            variants = ProblemBatch(gains, unset, unset)
        else:
            ones = np.ones((len(penalties), 1))
            variants = ProblemBatch([ones] * count, [np.array(penalties, int)] * count, unset)
        with blas_threads(0):
            return alternate(self._rows, variants, self._components, rounds)[0]

    def at(self, penalty: float, rounds: int = FULL_ITERATIONS) -> list[ViewComponents]:
        found = []
        for view, (weights, maps) in enumerate(self._solve([penalty], rounds)):
            kernel = maps[0].T * self._degrees**0.5
            kernel = self._spectra[view].to_columns(kernel) if self._spectra else kernel
            shown = kernel if self._spectra else weights[0].T
            found.append(ViewComponents(Projection(self._means[view], kernel), shown))
        return found

    def scores(
        self, views: Sequence[np.ndarray], penalties: Sequence[float]
    ) -> Callable[[float], np.ndarray]:
        """Return a function from one of `penalties` to these rows' (rows, views, components)."""
        rows = [x * self._degrees**0.5 for x in self._coordinates(views)]
        together = None if self._cross is not None else self._solve(penalties, ROUGH_ITERATIONS)

        def scores(penalty: float) -> np.ndarray:
            solved = together or self._solve([penalty], ROUGH_ITERATIONS)
            variant = [*penalties].index(penalty) if together else 0
            each = [x @ own.maps[variant].T for x, own in zip(rows, solved, strict=True)]
            return np.stack(each, axis=1)

        return scores


def _compress_rows(views: list[np.ndarray]) -> list[np.ndarray]:
    """Replace tall views by fewer rows that have the same products between all columns."""
    ends = np.cumsum([x.shape[1] for x in views])
    if len(views[0]) <= 1.5 * ends[-1]:
        return views
    with factorisation_threads(int(ends[-1])):
        squares, axes = np.linalg.eigh((joined := np.hstack(views)).T @ joined)
    return np.split((axes * np.sqrt(squares.clip(0))).T, ends[:-1], axis=1)


def match_components(reference: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair each component of `reference` with one of `scores`. Return those and the correlations.

    Both are (rows, views, components). A negative correlation means that the sign has flipped.
    """
    from scipy.optimize import linear_sum_assignment

    a, b = (own - own.mean(axis=0) for own in (reference, scores))
    a, b = (own / (np.linalg.norm(own, axis=0) + 1e-30) for own in (a, b))
    correlations = np.tensordot(a, b, ((0, 1), (0, 1))) / a.shape[1]
    places = linear_sum_assignment(np.abs(correlations), maximize=True)
    return places[1], correlations[places]


def fill_absent_rows(x: np.ndarray, is_present: np.ndarray) -> np.ndarray:
    """Put the mean in the absent rows, so that they add nothing to any covariance."""
    if is_present.all():
        return x
    mean = x[is_present].mean(axis=0) if is_present.any() else 0
    return np.where(is_present[:, None], x, mean)
