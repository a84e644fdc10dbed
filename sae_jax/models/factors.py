"""A factor model, which fills in the views that a sample lacks from those that it has."""

from typing import NamedTuple

import numpy as np

from sae_jax.models.linear import fit_pca

_MOST_FACTORS, _ROWS_PER_FACTOR, _MOST_ROWS = 32, 4, 2000
_ROUNDS, _LEAST_NOISE = 4, 0.05


class FactorModel(NamedTuple):
    """A row is mean + z W, plus noise in each column, for standard normal factors z."""

    mean: np.ndarray
    loadings: np.ndarray
    """W, as (factors, columns)."""
    precisions: np.ndarray
    """T, one over each column's noise variance. It is 0 for a column that is not used."""

    def completed(self, x: np.ndarray) -> np.ndarray:
        """Replace each NaN by its expected value, with z = (I + W T W')^-1 W T x on the rest."""
        gaps, x = np.isnan(x), x.copy()
        patterns, which = np.unique(np.packbits(gaps, axis=1), axis=0, return_inverse=True)
        for rows in (np.flatnonzero(which.ravel() == n) for n in range(len(patterns))):
            if (is_gap := gaps[rows[0]]).any():
                weighted = self.loadings * self.precisions * ~is_gap
                inner = np.eye(len(weighted)) + weighted @ self.loadings.T
                z = np.nan_to_num(x[rows] - self.mean) @ np.linalg.solve(inner, weighted).T
                x[np.ix_(rows, is_gap)] = self.mean[is_gap] + z @ self.loadings[:, is_gap]
        return x


def fit_factors(x: np.ndarray, used: np.ndarray | None = None) -> FactorModel:
    """Fit by PCA and imputation in turn. `x` is scaled, with NaN where a value is missing.

    The model reads and fills only the `used` columns.
    """
    used = np.ones(x.shape[1], bool) if used is None else used
    mean, x = np.nanmean(x, axis=0, dtype=float), x[:_MOST_ROWS]
    gaps, count = np.isnan(x), min(_MOST_FACTORS, len(x) // _ROWS_PER_FACTOR, used.sum() - 1)
    rows = np.where(gaps, mean, x)
    for _ in range(_ROUNDS if gaps.any() else 1):
        pca = fit_pca(rows[:, used])
        kept = np.arange(len(pca.variances))[::-1][:count]
        axes = pca.to_columns(np.eye(len(pca.variances))[:, kept])
        noise = (pca.variances.sum() - pca.variances[kept].sum()) / max(used.sum() - len(kept), 1)
        loadings = np.zeros((len(kept), x.shape[1]))
        signal = np.maximum(pca.variances[kept] - noise, 0)
        loadings[:, used] = (axes * np.sqrt(signal)).T
        variances = rows.var(axis=0)
        unexplained = np.maximum(variances - np.sum(loadings**2, axis=0), _LEAST_NOISE * variances)
        unexplained = np.where(unexplained > 0, unexplained, np.inf)
        found = FactorModel(mean, loadings, used / unexplained)
        rows = found.completed(x)
    return found
