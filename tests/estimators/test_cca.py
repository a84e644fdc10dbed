import numpy as np
import pytest
from scipy.linalg import subspace_angles
from sklearn import cross_decomposition
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sae_jax.estimators import CCA


def test_the_training_score_is_the_sum_of_cosines_between_the_views(views):
    cosines = np.cos(subspace_angles(*(view - view.mean(axis=0) for view in views)))
    model = CCA(method="cca", components=3, ridge=0.0).fit(*views)
    assert model.score(*views) == pytest.approx(cosines.sum(), abs=1e-3)


def test_the_codes_of_new_pairs_are_scikit_learns_up_to_scale(views):
    train, new = [view[:200] for view in views], [view[200:] for view in views]
    ours = CCA(method="cca", components=2, ridge=0.0).fit(*train)
    theirs = cross_decomposition.CCA(2, tol=1e-12, max_iter=5000).fit(*train)
    for a, b in zip(ours.transform(*new), theirs.transform(*new), strict=True):
        np.testing.assert_allclose(np.abs(np.corrcoef(a.T, b.T).diagonal(2)), 1, atol=1e-3)
    with pytest.raises(ValueError, match="must be pairs"):
        ours.score(new[0], train[1])


@pytest.mark.parametrize("method", ["kcca", "dcca", "correlated_ae"])
@pytest.mark.slow
def test_a_nonlinear_method_finds_what_no_line_can(method):
    x = np.random.default_rng(0).normal(size=(300, 2))
    y = np.abs(x[:, 0])
    model = CCA(
        method=method,
        layers=16,
        epochs=200,
        learning_rate=0.02,
        correlation_weight=20,
        landmarks=60,
    )
    assert model.fit(x[:200], y[:200]).score(x[200:], y[200:]) > 0.8


def test_a_search_uses_the_held_out_correlation(views):
    pipeline = make_pipeline(StandardScaler(), CCA(method="cca", ridge=0.0))
    search = GridSearchCV(pipeline, {"cca__components": [1, 2]}, cv=3).fit(*views)
    assert search.best_params_ == {"cca__components": 2}
    assert 1 < search.best_score_ < 2
    assert search.transform(views[0]).shape == (300, 2)
