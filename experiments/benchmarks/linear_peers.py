"""Closed forms in NumPy and SciPy, each solved on the smaller side of its table."""

from collections.abc import Callable, Sequence

import numpy as np
import threadpoolctl
from scipy import linalg, optimize

Map = Callable[[np.ndarray], np.ndarray]


def _whitened(view: np.ndarray, ridge: float) -> tuple[np.ndarray, Map]:
    """A wide view's rows after whitening, and the way from weights on those to its columns."""
    squares, vectors = linalg.eigh(view @ view.T, driver="evd", check_finite=False)
    kept = squares > 1e-12 * squares[-1]
    squares, vectors = squares[kept], vectors[:, kept]
    vectors *= (squares * (squares / (len(view) - 1) + ridge)) ** -0.5
    return vectors * squares, lambda weights: view.T @ (vectors @ weights)


def cca(views: Sequence[np.ndarray], components: int, ridge: float) -> list[Map]:
    """Each view's map to its leading canonical variates."""
    means, degrees = [view.mean(axis=0, dtype=float) for view in views], len(views[0]) - 1
    x, y = (view - mean for view, mean in zip(views, means, strict=True))
    if x.shape[1] > len(x):
        (x, left), (y, right) = _whitened(x, ridge), _whitened(y, ridge)
        cross = x.T @ y
    else:
        first, second = (
            linalg.inv(linalg.cholesky(v.T @ v / degrees + ridge * np.eye(v.shape[1])))
            for v in (x, y)
        )
        cross, left, right = first.T @ (x.T @ y) @ second, first.dot, second.dot
    u, _, vt = linalg.svd(cross, full_matrices=False, check_finite=False)
    a, b = left(u[:, :components]), right(vt[:components].T)
    return [lambda rows: (rows - means[0]) @ a, lambda rows: (rows - means[1]) @ b]


def total_correlation(maps: Sequence[Map], views: Sequence[np.ndarray]) -> float:
    a, b = (project(view) for project, view in zip(maps, views, strict=True))
    return float(np.corrcoef(a.T, b.T).diagonal(a.shape[1]).sum())


def nystrom_ridge(x: np.ndarray, y: np.ndarray, gamma: float, ridge: float, landmarks: int) -> Map:
    """RBF kernel ridge regression on the span of the first rows."""
    centres, gamma = x[:landmarks], float(gamma / x.var(axis=0).sum())

    def similarities(rows: np.ndarray) -> np.ndarray:
        exponents = rows @ (2 * gamma * centres).T
        exponents -= gamma * np.square(centres).sum(axis=1)
        exponents -= gamma * np.square(rows).sum(axis=1, keepdims=True)
        return np.exp(exponents, out=exponents)

    features, identity = similarities(x), np.eye(len(centres), dtype=x.dtype)
    upper = linalg.cholesky(features[: len(centres)] + 1e-4 * identity, check_finite=False)
    quickly = {"trans": "T", "overwrite_b": True, "check_finite": False}
    features = linalg.solve_triangular(upper, features.T, **quickly).T
    mean, y_mean = features.mean(axis=0), y.mean(axis=0)
    features -= mean
    factor = linalg.cho_factor(features.T @ features + ridge * (len(x) - 1) * identity)
    weights = linalg.cho_solve(factor, features.T @ y)
    kernel, bias = linalg.solve_triangular(upper, weights), y_mean - mean @ weights
    return lambda rows: similarities(rows) @ kernel + bias


def squared_hinge(x: np.ndarray, y: np.ndarray, c: float, until: float = 0) -> np.ndarray:
    """`LinearSVC`'s weights and then its bias, at an objective of `until` or else converged.

    All classes are one problem for L-BFGS, in coordinates where the Hessian is near the identity.
    """
    x = np.column_stack([x, np.ones(len(x), x.dtype)])
    signs = 2 * np.eye(y.max() + 1, dtype=x.dtype)[y] - 1
    values, vectors = np.linalg.eigh(x.T @ x)
    turn = vectors * (1 + c / 2 * np.maximum(values, 0)) ** -0.5

    def weights_at(point: np.ndarray) -> np.ndarray:
        return turn @ point.reshape(len(turn), -1).astype(x.dtype)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = weights_at(point)
        slack = np.maximum(1 - signs * (x @ weights), 0)
        value = np.sum(weights**2, dtype=float) / 2 + c * np.sum(slack**2, dtype=float)
        return value, np.float64(turn.T @ (weights - 2 * c * ((signs * slack).T @ x).T)).ravel()

    def stop(intermediate_result: optimize.OptimizeResult) -> None:
        if intermediate_result.fun <= until:
            raise StopIteration

    start = np.zeros(len(turn) * signs.shape[1])
    # SciPy's and NumPy's BLAS are separate libraries, whose idle threads would spin on both cores.
    with threadpoolctl.ThreadpoolController().select(filepath=_scipy_blas()).limit(limits=1):
        found = optimize.minimize(
            objective, start, jac=True, method="L-BFGS-B", callback=stop, tol=0 if until else 1e-7
        )
    return weights_at(found.x)


def _scipy_blas() -> list[str]:
    paths = (pool["filepath"] for pool in threadpoolctl.threadpool_info())
    return [path for path in paths if "scipy.libs" in path]
