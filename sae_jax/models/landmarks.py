"""Kernel ridge regression and kernel CCA on the span of a few rows, the landmarks.

A function f = sum_j w_j k(., landmark_j) has the squared norm w' G w, with G the kernel between the
landmarks. A ridge therefore adds a multiple of G to the covariance of the kernel's values. Solving
that in float64 spares the triangular solve of every row that Nystrom features need.
"""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from sae_jax.kernels.batches import ProgressCallback, in_batches
from sae_jax.models.dcca import Projection
from sae_jax.models.linear import Affine, leading_pairs
from sae_jax.ops import nystrom

_BLOCK_ROWS = 8192
_LEAST_RIDGE = 1e-8
"""With the jitter of G, this covers the rounding of a covariance."""


def _rbf(basis: nystrom.KernelBasis, x: jax.Array) -> jax.Array:
    return nystrom.similarities(x, "rbf", basis)


class LandmarkKernel:
    """An RBF kernel whose landmarks are the first rows of `x`."""

    def __init__(self, x: np.ndarray, gamma: float, landmarks: int) -> None:
        self.x, self.basis = x, nystrom.basis_of(x[:landmarks], np.array(gamma, x.dtype))  # type: ignore[arg-type]
        self.gram = self.values(x[:landmarks]).astype(float)
        self.gram[np.diag_indices_from(self.gram)] += nystrom.jitter(self.gram, np.float32)

    def values(self, x: np.ndarray) -> np.ndarray:
        """Return the kernel between these rows and the landmarks."""
        return in_batches(_rbf, self.basis, x)

    def block(self, rows: slice) -> np.ndarray:
        return self.values(self.x[rows]).astype(float)

    def factor(self, covariance: np.ndarray, ridge: float) -> np.ndarray:
        """The upper Cholesky factor of the penalised covariance."""
        from scipy.linalg import cholesky

        penalised = covariance + max(ridge, _LEAST_RIDGE) * self.gram
        return cholesky(penalised.T, overwrite_a=True, check_finite=False)


def _moments(
    views: Sequence[Callable[[slice], np.ndarray]],
    rows: int,
    pairs: list[tuple[int, int]],
    report: ProgressCallback,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each view's mean, and the covariance of each of these pairs of views."""
    sums, products = [np.zeros(1)] * len(views), [np.zeros(1)] * len(pairs)
    for start in range(0, rows, _BLOCK_ROWS):
        report(start / rows)
        blocks = [view(slice(start, start + _BLOCK_ROWS)) for view in views]
        sums = [total + block.sum(axis=0) for total, block in zip(sums, blocks, strict=True)]
        products = [p + blocks[i].T @ blocks[j] for p, (i, j) in zip(products, pairs, strict=True)]
    for product, (i, j) in zip(products, pairs, strict=True):
        product -= np.outer(sums[i] / rows, sums[j])
        product /= max(rows - 1, 1)
    return [total / rows for total in sums], products


def ridge_path(
    span: LandmarkKernel, y: np.ndarray, report: ProgressCallback
) -> Callable[[float], Affine]:
    """Return a solver that, given a ridge, minimises mean |f(x) - y|^2 + ridge |f|^2."""
    from scipy.linalg import cho_solve

    views = [span.block, lambda rows: y[rows].astype(float)]
    (mean, y_mean), (own, cross) = _moments(views, len(y), [(0, 0), (0, 1)], report)

    def solve(ridge: float) -> Affine:
        weights = cho_solve((span.factor(own, ridge), False), cross, check_finite=False)
        return Affine(weights.astype(y.dtype), (y_mean - mean @ weights).astype(y.dtype))

    return solve


def kernel_cca(
    spans: list[LandmarkKernel], components: int, ridge: float, report: ProgressCallback
) -> list[Projection]:
    """Each view's map from the kernel's values to its leading canonical variates."""
    from scipy.linalg import solve_triangular

    views, pairs = [span.block for span in spans], [(0, 0), (1, 1), (0, 1)]
    means, (*own, cross) = _moments(views, len(spans[0].x), pairs, report)
    factors = [span.factor(matrix, ridge) for span, matrix in zip(spans, own, strict=True)]
    for factor in factors:
        cross = solve_triangular(factor, cross, trans="T").T
    return [
        Projection(mean, solve_triangular(factor, axes))
        for mean, factor, axes in zip(means, factors, leading_pairs(cross, components), strict=True)
    ]
