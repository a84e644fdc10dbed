"""Ridge regression, CCA and logistic regression at any penalty, from one decomposition.

They run on the host in float64: a covariance squares the condition number, and in float32 that
loses what collinear columns, such as spectra, have to tell. The cost follows the smaller side.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from sae_jax.ops.correlation import Projection

_BLOCK_ROWS = 4096
_NEGLIGIBLE = 1e-14
"""Of the largest variance: below it lies the rounding of float32 inputs."""
_LOGISTIC_ITERATIONS = 100


class Affine(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ self.kernel.astype(x.dtype) + self.bias


class Spectrum(NamedTuple):
    """The principal axes (columns, rank) of some rows, and the variance along each."""

    mean: np.ndarray
    variances: np.ndarray
    axes: np.ndarray


def _covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    means, sums = [v.mean(axis=0, dtype=float) for v in (a, b)], np.zeros((a.shape[1], b.shape[1]))
    for start in range(0, len(a), _BLOCK_ROWS):
        left = a[start : start + _BLOCK_ROWS] - means[0]
        sums += left.T @ (left if b is a else b[start : start + _BLOCK_ROWS] - means[1])
    return sums / max(len(a) - 1, 1)


def spectrum(x: np.ndarray) -> Spectrum:
    mean, wide = x.mean(axis=0, dtype=float), x.shape[1] > len(x)
    centred = (x - mean) / max(len(x) - 1, 1) ** 0.5 if wide else x
    variances, axes = np.linalg.eigh(centred @ centred.T if wide else _covariance(x, x))
    kept = variances > _NEGLIGIBLE * variances[-1]
    variances, axes = variances[kept], axes[:, kept]
    return Spectrum(mean, variances, centred.T @ (axes / variances**0.5) if wide else axes)


def _along(x: np.ndarray, own: Spectrum) -> np.ndarray:
    return (x - own.mean) @ own.axes


def narrowed(x: np.ndarray) -> np.ndarray:
    """The rows in no more columns than there are rows. No penalised fit can tell the difference."""
    return _along(x, spectrum(x)).astype(x.dtype) if x.shape[1] > len(x) else x


def _cross(x: np.ndarray, own: Spectrum, y: np.ndarray) -> np.ndarray:
    """The covariance of the principal components of `x` with `y`."""
    if x.shape[1] > len(x):
        return _covariance(_along(x, own), y)
    return own.axes.T @ _covariance(x, y)


def ridge_path(x: np.ndarray, y: np.ndarray) -> Callable[[float], Affine]:
    """The map that minimises mean |x W + b - y|^2 + ridge |W|^2, as a function of the ridge."""
    own = spectrum(x)
    cross, y_mean = _cross(x, own, y), y.mean(axis=0, dtype=float)

    def solve(ridge: float) -> Affine:
        kernel = own.axes @ (cross / (own.variances + ridge)[:, None])
        return Affine(kernel, y_mean - own.mean @ kernel)

    return solve


def cca_path(a: np.ndarray, b: np.ndarray, components: int) -> Callable[[float], list[Projection]]:
    """Each view's map to its leading canonical variates, as a function of the ridge.

    They are the singular vectors of (Saa + ridge)^(-1/2) Sab (Sbb + ridge)^(-1/2): Hotelling's
    CCA (1936), with Vinod's ridge (1976). Components past a view's rank are 0.
    """
    spectra = spectrum(a), spectrum(b)
    if b.shape[1] > len(b):
        cross = _cross(a, spectra[0], _along(b, spectra[1]))
    else:
        cross = _cross(a, spectra[0], b) @ spectra[1].axes

    def solve(ridge: float) -> list[Projection]:
        gains = [(own.variances + ridge) ** -0.5 for own in spectra]
        u, _, vt = np.linalg.svd(gains[0][:, None] * cross * gains[1], full_matrices=False)
        maps = []
        for own, gain, vectors in zip(spectra, gains, (u, vt.T), strict=True):
            weights = gain[:, None] * vectors[:, :components]
            # Unit variance whatever the ridge, so that the codes of several folds can be pooled.
            kernel = own.axes @ (weights / np.sqrt(own.variances @ weights**2))
            kernel = np.pad(kernel, ((0, 0), (0, components - kernel.shape[1])))
            maps.append(Projection(own.mean, kernel))
        return maps

    return solve


def logistic_path(x: np.ndarray, labels: np.ndarray, classes: int) -> Callable[[float], Affine]:
    """The map to logits that minimises mean cross-entropy + ridge |W|^2 / 2, by the ridge.

    Each solve starts from the one before, so ask for the strongest ridge first.
    """
    from scipy.optimize import minimize

    own, rows = spectrum(x), np.arange(len(x))
    z = np.ones((len(x), len(own.variances) + 1), np.float32)
    z[:, :-1] = (x - own.mean.astype(x.dtype)) @ own.axes.astype(x.dtype)
    weights = np.zeros((z.shape[1], classes))

    def solve(ridge: float) -> Affine:
        penalties = np.append(np.full(len(own.variances), ridge), 1e-6)[:, None]
        # L-BFGS works where a typical Hessian is the identity.
        gains = (0.1 * np.append(own.variances, 1)[:, None] + penalties) ** -0.5

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            now = gains * point.reshape(weights.shape)
            logs = special.log_softmax(z @ now.astype(z.dtype), axis=1)
            errors = np.exp(logs)
            errors[rows, labels] -= 1
            value = -logs[rows, labels].mean(dtype=float) + 0.5 * np.sum(penalties * now**2)
            return value, (gains * ((errors.T @ z).T / len(x) + penalties * now)).ravel()

        options = {"maxiter": _LOGISTIC_ITERATIONS, "ftol": 1e-6}
        found = minimize(
            objective, (weights / gains).ravel(), jac=True, method="L-BFGS-B", options=options
        )
        weights[:] = gains * found.x.reshape(weights.shape)
        kernel = own.axes @ weights[:-1]
        return Affine(kernel, weights[-1] - own.mean @ kernel)

    return solve
