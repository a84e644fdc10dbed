import jax
import numpy as np
import pytest
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.svm import LinearSVC

from sae_jax.models import svm
from sae_jax.optimize.process import Status


def fit(x, y, folds, c):
    data = svm.Examples(x, y, np.arange(len(y)) % max(folds, 1))
    return jax.jit(lambda data, c: svm.fit(data, int(y.max()) + 1, folds, c).run())(data, c)


def objective(weights, x, y, c):
    signs = np.where(y[:, None] == np.arange(weights.shape[1]), 1, -1)
    slack = np.maximum(1 - signs * (x @ weights[:-1] + weights[-1]), 0)
    return 0.5 * (weights**2).sum() + c * (slack**2).sum()


@pytest.mark.parametrize(("copies", "c"), [(1, 0.01), (1, 10.0), (20, 0.01)])
def test_objective_is_as_low_as_liblinear(digits, rng, copies, c):
    x, y = digits[0][:500].reshape(500, -1) / 255, digits[1][:500]
    x = np.tile(x, copies) + (copies > 1) * 0.1 * rng.normal(size=(500, 64 * copies))
    ours, theirs = fit(x, y, 0, c), LinearSVC(C=c, tol=1e-8, dual=False).fit(x, y)
    best = objective(np.vstack([theirs.coef_.T, theirs.intercept_]), x, y, c)
    assert ours.status == Status.OK
    assert objective(np.float64(ours.weights), x, y, c) == pytest.approx(best, rel=1e-4)


def test_the_grid_extends_until_the_best_c_is_inside_it(rng):
    # The label hides in the faintest direction, so only a very large C finds it.
    x = rng.normal(size=(600, 12)) * np.logspace(0, -3, 12)
    y = (x @ np.logspace(0, 3, 12) > 0).astype(int)
    result = fit(x, y, 3, None)
    tried = result.tried["c"][np.isfinite(result.tried["c"])]
    assert len(tried) > 3
    assert tried.min() < result.c < tried.max()
    peer = LinearSVC(C=float(result.c), tol=1e-8)
    guesses = cross_val_predict(peer, x, y, cv=PredefinedSplit(np.arange(600) % 3))
    assert result.score == pytest.approx(np.mean(guesses == y), abs=0.005)
