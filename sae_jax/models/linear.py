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

from sae_jax.models.networks import Layer
from sae_jax.ops.compiler import exact_dot
from sae_jax.ops.whitening import covariance
from sae_jax.resources import blas_threads, cores, factoring

_BLOCK_ROWS = 4096
_NEGLIGIBLE = 1e-14
"""Of the largest variance: below it lies the rounding of float32 inputs."""
_MOST_FOR_SCIPY = 2500
"""SciPy's `eigh` holds Python's lock, so a larger one would keep a job from hearing SIGTERM."""
_SAFE_SQUARE = 1e-8
"""Of the largest: a smaller squared singular value has too few digits left for its vectors."""
_FACTORED_RATIO = 2
_LOGISTIC_ITERATIONS = 100


class Affine(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray
    basis: np.ndarray | None = None
    """What `x` is multiplied by first, where the two factors are far smaller than their product."""

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = x if self.basis is None else x @ self.basis.astype(x.dtype)
        return x @ self.kernel.astype(x.dtype) + self.bias


class PrincipalAxes(NamedTuple):
    """The principal axes of some rows, and the variance along each."""

    mean: np.ndarray
    variances: np.ndarray
    vectors: np.ndarray
    """The axes (columns, rank) or, on a wide table, each as a mix of `centred` (rows, rank)."""
    centred: np.ndarray | None = None
    """A wide table's rows. Forming its axes from them would cost twice as much as the rest."""

    def along(self, x: np.ndarray) -> np.ndarray:
        """The principal components of any rows."""
        x = x - self.mean
        return (x if self.centred is None else x @ self.centred.T) @ self.vectors

    @property
    def is_wide(self) -> bool:
        return self.centred is not None

    @property
    def components(self) -> np.ndarray:
        """`along` of a wide table's own rows."""
        return self.vectors * (self.variances * (len(self.vectors) - 1))

    def to_columns(self, weights: np.ndarray) -> np.ndarray:
        """The kernel that does to centred rows what `weights` does to their components."""
        mixed = self.vectors @ weights
        return mixed if self.centred is None else self.centred.T @ mixed


def _covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a_mean, sums = a.mean(axis=0, dtype=float), np.zeros((a.shape[1], b.shape[1]))
    b_mean = a_mean if b is a else b.mean(axis=0, dtype=float)
    for start in range(0, len(a), _BLOCK_ROWS):
        left = a[start : start + _BLOCK_ROWS] - a_mean
        sums += left.T @ (left if b is a else b[start : start + _BLOCK_ROWS] - b_mean)
    return sums / max(len(a) - 1, 1)


def spectrum(x: np.ndarray) -> PrincipalAxes:
    mean, degrees = x.mean(axis=0, dtype=float), max(len(x) - 1, 1)
    centred = x - mean if x.shape[1] > len(x) else None
    matrix = _covariance(x, x) if centred is None else centred @ centred.T / degrees
    with factoring(len(matrix)):
        variances, vectors = np.linalg.eigh(matrix)
    kept = variances > _NEGLIGIBLE * variances[-1]
    variances, vectors = variances[kept], vectors[:, kept]
    lengths = 1 if centred is None else np.sqrt(degrees * variances)
    return PrincipalAxes(mean, variances, vectors / lengths, centred)


def narrowed(x: np.ndarray) -> np.ndarray:
    """The rows in no more columns than there are rows. No penalised fit can tell the difference."""
    return spectrum(x).components.astype(x.dtype) if x.shape[1] > len(x) else x


def cross_covariance(x: np.ndarray, own: PrincipalAxes, y: np.ndarray) -> np.ndarray:
    """The covariance of the principal components of `x` with `y`."""
    if own.centred is not None:
        return _covariance(own.components, y)
    return own.vectors.T @ _covariance(x, y)


class RidgePath:
    """The map that minimises mean |x W + b - y|^2 + ridge |W|^2, at any ridge."""

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        self._own = spectrum(x)
        self._cross, self._y_mean = cross_covariance(x, self._own, y), y.mean(axis=0, dtype=float)

    def at(self, ridge: float) -> Affine:
        own, (rank, outputs) = self._own, self._cross.shape
        weights = self._cross / (own.variances + ridge)[:, None]
        if _FACTORED_RATIO * rank * (len(own.mean) + outputs) < len(own.mean) * outputs:
            axes = own.to_columns(np.eye(rank))
            return Affine(weights, self._y_mean - own.mean @ axes @ weights, axes)
        kernel = own.to_columns(weights)
        return Affine(kernel, self._y_mean - own.mean @ kernel)

    def predictions(self, x: np.ndarray) -> Callable[[float], np.ndarray]:
        """For these rows, as a function of the ridge. It never forms a map."""
        components, cross, y_mean, variances = (
            part.astype(x.dtype)
            for part in (self._own.along(x), self._cross, self._y_mean, self._own.variances)
        )
        return lambda ridge: components / (variances + float(ridge)) @ cross + y_mean


def leading_pairs(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The first left and right singular vectors. A few of many come sooner from the square."""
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
    """The map to logits that minimises mean cross-entropy + ridge |W|^2 / 2, by the ridge.

    Each solve starts from the one before, so ask for the strongest ridge first. It ends once a
    step gains less than `tolerance`.
    """
    from scipy.optimize import minimize

    own = spectrum(x)
    z = np.ones((len(x), len(own.variances) + 1), np.float32)
    if own.centred is None:
        z[:, :-1] = (x - own.mean.astype(x.dtype)) @ own.vectors.astype(x.dtype)
    else:
        z[:, :-1] = own.components
    weights = np.zeros((z.shape[1], classes))

    def sums_from(now: np.ndarray, start: int) -> tuple[float, np.ndarray]:
        """The cross-entropy of a block of rows, and its gradient."""
        block, own_labels = z[start : start + _BLOCK_ROWS], labels[start : start + _BLOCK_ROWS]
        logs, truth = special.log_softmax(block @ now, axis=1), (np.arange(len(block)), own_labels)
        errors = np.exp(logs)
        errors[truth] -= 1
        return -logs[truth].sum(dtype=float), (errors.T @ block).T

    def solve(ridge: float, tolerance: float = 1e-6) -> Affine:
        penalties = np.append(np.full(len(own.variances), ridge), 1e-6)[:, None]
        # L-BFGS works where a typical Hessian is the identity.
        gains = (0.1 * np.append(own.variances, 1)[:, None] + penalties) ** -0.5

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            now = gains * point.reshape(weights.shape)
            spread = threads.map if len(x) > _BLOCK_ROWS else map
            parts = spread(
                functools.partial(sums_from, now.astype(z.dtype)), range(0, len(x), _BLOCK_ROWS)
            )
            value, slopes = (sum(each) / len(x) for each in zip(*parts, strict=True))
            return value + 0.5 * np.sum(penalties * now**2), (
                gains * (slopes + penalties * now)
            ).ravel()

        options = {"maxiter": _LOGISTIC_ITERATIONS, "ftol": tolerance}
        # NumPy's and SciPy's BLAS are two libraries, whose idle threads would spin on each other.
        with blas_threads(0), ThreadPoolExecutor(cores()) as threads:
            found = minimize(
                objective, (weights / gains).ravel(), jac=True, method="L-BFGS-B", options=options
            )
        weights[:] = gains * found.x.reshape(weights.shape)
        kernel = own.to_columns(weights[:-1])
        return Affine(kernel, weights[-1] - own.mean @ kernel)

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
