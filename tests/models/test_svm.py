import jax
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.svm import LinearSVC

from sae_jax.kernels.blocks import pack, unpack
from sae_jax.models import svm
from sae_jax.ops import nystrom
from sae_jax.optimize.process import Status


def fit(x, y, folds, c):
    data = svm.SVMExamples(x, y, np.arange(len(y)) % max(folds, 1))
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


def test_a_kernel_gives_the_scores_of_its_explicit_features(digits):
    x, y = digits[0][:1100].reshape(1100, -1) / 255, digits[1][:1100]
    kernel = nystrom.gram_matrix("rbf", nystrom.basis_of(jax.numpy.asarray(x), 1.0))
    exact = rbf_kernel(x, gamma=1 / x.var(axis=0).sum())
    np.testing.assert_allclose(kernel, exact, atol=1e-5)
    data = svm.SVMExamples(kernel[:400, :400], y[:400], np.zeros(400, int))
    ours = jax.jit(lambda data: svm.fit(data, 10, 0, 3.0, is_kernel=True).run())(data).weights
    features = np.linalg.cholesky(exact[:400, :400])
    theirs = LinearSVC(C=3.0, tol=1e-8, dual=False).fit(features, y[:400])
    scores = exact[:400, :400] @ ours[:-1] + ours[-1]
    np.testing.assert_allclose(scores, theirs.decision_function(features), atol=0.01)


def test_packed_rows_give_the_solution_of_their_values(digits):
    x, y = pack(jax.numpy.asarray(digits[0][:500].reshape(500, -1) / 255)), digits[1][:500]
    packed, plain = fit(x, y, 0, 0.01), fit(unpack(x), y, 0, 0.01)
    np.testing.assert_allclose(packed.weights, plain.weights, atol=1e-4)
