"""Ridge and logistic regression at any penalty, from one decomposition.

The paths run on the host in float64: a covariance squares the condition number, and in float32 that
loses what collinear columns, such as spectra, have to tell. The cost follows the smaller side.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve
from scipy import special

from sae_jax.kernels.compiler import exact_dot
from sae_jax.models.networks import Layer
from sae_jax.ops.whitening import covariance
from sae_jax.resources import blas_threads, cores, factorisation_threads

_BLOCK_ROWS = 4096
_NEGLIGIBLE = 1e-14
"""A variance below this share of the largest is only the rounding of float32 inputs."""
_MOST_FOR_SCIPY = 2500
"""SciPy's `eigh` holds Python's lock, so a larger one would keep a job from hearing SIGTERM."""
_SAFE_SQUARE = 1e-8
"""Below this share of the largest, a squared singular value has too few digits for its vectors."""
_FACTORED_RATIO = 2
_LOGISTIC_ITERATIONS = 100


class Affine(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray
    basis: np.ndarray | None = None
    """An optional first factor, used where two factors are far smaller than their product."""

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = x if self.basis is None else x @ self.basis.astype(x.dtype)
        return x @ self.kernel.astype(x.dtype) + self.bias


class PrincipalAxes(NamedTuple):
    """The principal axes of some rows, and the variance along each."""

    mean: np.ndarray
    variances: np.ndarray
    vectors: np.ndarray
    """The axes (columns, rank). If there are more columns than rows, each axis is instead given as
    a combination of the `centred` rows, (rows, rank)."""
    centred: np.ndarray | None = None
    """A wide table's rows. Forming its axes from them would cost twice as much as the rest."""

    def along(self, x: np.ndarray) -> np.ndarray:
        """Project any rows onto the axes."""
        x = x - self.mean
        return (x if self.centred is None else x @ self.centred.T) @ self.vectors

    @property
    def is_wide(self) -> bool:
        return self.centred is not None

    @property
    def components(self) -> np.ndarray:
        """The projections of a wide table's own rows."""
        return self.vectors * (self.variances * (len(self.vectors) - 1))

    def to_columns(self, weights: np.ndarray) -> np.ndarray:
        """Turn weights on the principal components into weights on the centred columns."""
        mixed = self.vectors @ weights
        return mixed if self.centred is None else self.centred.T @ mixed


def _covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a_mean, sums = a.mean(axis=0, dtype=float), np.zeros((a.shape[1], b.shape[1]))
    b_mean = a_mean if b is a else b.mean(axis=0, dtype=float)
    for start in range(0, len(a), _BLOCK_ROWS):
        left = a[start : start + _BLOCK_ROWS] - a_mean
        sums += left.T @ (left if b is a else b[start : start + _BLOCK_ROWS] - b_mean)
    return sums / max(len(a) - 1, 1)


def fit_pca(x: np.ndarray) -> PrincipalAxes:
    """Run PCA, on the covariance or on the Gram matrix, whichever is smaller."""
    mean, degrees = x.mean(axis=0, dtype=float), max(len(x) - 1, 1)
    centred = x - mean if x.shape[1] > len(x) else None
    matrix = _covariance(x, x) if centred is None else centred @ centred.T / degrees
    with factorisation_threads(len(matrix)):
        variances, vectors = np.linalg.eigh(matrix)
    kept = variances > _NEGLIGIBLE * variances[-1]
    variances, vectors = variances[kept], vectors[:, kept]
    lengths = 1 if centred is None else np.sqrt(degrees * variances)
    return PrincipalAxes(mean, variances, vectors / lengths, centred)


def narrowed(x: np.ndarray) -> np.ndarray:
    """Rotate a wide table into at most as many columns as rows. A ridge fit is unchanged."""
    return fit_pca(x).components.astype(x.dtype) if x.shape[1] > len(x) else x


def cross_covariance(x: np.ndarray, axes: PrincipalAxes, y: np.ndarray) -> np.ndarray:
    """The covariance of the principal components of `x` with `y`."""
    if axes.centred is not None:
        return _covariance(axes.components, y)
    return axes.vectors.T @ _covariance(x, y)


class RidgePath:
    """The map that minimises mean |x W + b - y|^2 + ridge |W|^2, at any ridge."""

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        self._axes = fit_pca(x)
        self._cross, self._y_mean = cross_covariance(x, self._axes, y), y.mean(axis=0, dtype=float)

    def at(self, ridge: float) -> Affine:
        axes, (rank, outputs) = self._axes, self._cross.shape
        weights = self._cross / (axes.variances + ridge)[:, None]
        if _FACTORED_RATIO * rank * (len(axes.mean) + outputs) < len(axes.mean) * outputs:
            basis = axes.to_columns(np.eye(rank))
            return Affine(weights, self._y_mean - axes.mean @ basis @ weights, basis)
        kernel = axes.to_columns(weights)
        return Affine(kernel, self._y_mean - axes.mean @ kernel)

    def predictions(self, x: np.ndarray) -> Callable[[float], np.ndarray]:
        """Return these rows' predictions as a function of the ridge, without forming the map."""
        components, cross, y_mean, variances = (
            part.astype(x.dtype)
            for part in (self._axes.along(x), self._cross, self._y_mean, self._axes.variances)
        )
        return lambda ridge: components / (variances + float(ridge)) @ cross + y_mean


def leading_pairs(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first `count` left and right singular vectors.

    When only a few are wanted, the eigenvectors of `matrix @ matrix.T` are faster than an SVD.
    """
    if len(matrix) > matrix.shape[1]:
        return leading_pairs(matrix.T, count)[::-1]
    if 4 * count < len(matrix):
        from scipy.linalg import eigh

        wanted = len(matrix) - count, len(matrix) - 1
        if len(square := matrix @ matrix.T) <= _MOST_FOR_SCIPY:
            squares, left = eigh(square, subset_by_index=wanted, check_finite=False)
        else:
            squares, left = (part[..., -count:] for part in np.linalg.eigh(square))
        if len(squares) == count and squares[0] > _SAFE_SQUARE * squares[-1]:
            return left[:, ::-1], (matrix.T @ left / squares**0.5)[:, ::-1]
    u, _, vt = np.linalg.svd(matrix, full_matrices=False)
    return u[:, :count], vt[:count].T


def logistic_path(x: np.ndarray, labels: np.ndarray, classes: int) -> Callable[..., Affine]:
    """Return a solver that, given a ridge, minimises mean cross-entropy + ridge |W|^2 / 2.

    Each solve starts from the one before, so ask for the strongest ridge first. It ends once a step
    gains less than `tolerance`.
    """
    from scipy.optimize import minimize

    axes = fit_pca(x)
    z = np.ones((len(x), len(axes.variances) + 1), np.float32)
    if axes.centred is None:
        z[:, :-1] = (x - axes.mean.astype(x.dtype)) @ axes.vectors.astype(x.dtype)
    else:
        z[:, :-1] = axes.components
    weights = np.zeros((z.shape[1], classes))

    def block_loss(current: np.ndarray, start: int) -> tuple[float, np.ndarray]:
        """The cross-entropy of a block of rows, and its gradient."""
        block, block_labels = z[start : start + _BLOCK_ROWS], labels[start : start + _BLOCK_ROWS]
        logs = special.log_softmax(block @ current, axis=1)
        truth = np.arange(len(block)), block_labels
        errors = np.exp(logs)
        errors[truth] -= 1
        return -logs[truth].sum(dtype=float), (errors.T @ block).T

    def solve(ridge: float, tolerance: float = 1e-6) -> Affine:
        penalties = np.append(np.full(len(axes.variances), ridge), 1e-6)[:, None]
        # The variables are scaled so that a typical Hessian is the identity.
        gains = (0.1 * np.append(axes.variances, 1)[:, None] + penalties) ** -0.5

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            current = gains * point.reshape(weights.shape)
            spread = threads.map if len(x) > _BLOCK_ROWS else map
            at_current = functools.partial(block_loss, current.astype(z.dtype))
            parts = spread(at_current, range(0, len(x), _BLOCK_ROWS))
            value, slopes = (sum(each) / len(x) for each in zip(*parts, strict=True))
            gradient = gains * (slopes + penalties * current)
            return value + 0.5 * np.sum(penalties * current**2), gradient.ravel()

        options = {"maxiter": _LOGISTIC_ITERATIONS, "ftol": tolerance}
        # NumPy's and SciPy's BLAS are two libraries, whose idle threads would spin on each other.
        with blas_threads(0), ThreadPoolExecutor(cores()) as threads:
            found = minimize(
                objective, (weights / gains).ravel(), jac=True, method="L-BFGS-B", options=options
            )
        weights[:] = gains * found.x.reshape(weights.shape)
        kernel = axes.to_columns(weights[:-1])
        return Affine(kernel, weights[-1] - axes.mean @ kernel)

    return solve


def ridge_solver(x: jax.Array, y: jax.Array) -> Callable[[jax.Array], Layer]:
    """The layer that minimises mean |x W + b - y|^2 + ridge |W|^2, as a function of the ridge.

    Unlike `RidgePath`, it runs inside a compiled program, so the ridge is raised to the rounding
    of the covariance.
    """
    matrix, cross, info = covariance(x, x), covariance(x, y), jnp.finfo(x.dtype)

    def solve(ridge: jax.Array) -> Layer:
        ridge = jnp.maximum(ridge, 4 * info.eps * jnp.trace(matrix) + info.eps**2)
        kernel = cho_solve(cho_factor(matrix + ridge * jnp.eye(len(matrix))), cross)
        return {"kernel": kernel, "bias": y.mean(axis=0) - exact_dot(x.mean(axis=0), kernel)}

    return solve
