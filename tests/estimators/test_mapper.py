import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sae_jax.estimators import Mapper


def test_a_given_ridge_matches_scikit_learns_on_all_rows(views):
    x, y = views
    ours = Mapper(method="ridge", ridge=0.1).fit(x, y)
    # The ridge here is added to a covariance, which divides by n - 1.
    theirs = make_pipeline(StandardScaler(), Ridge(alpha=0.1 * (len(x) - 1))).fit(x, y)
    np.testing.assert_allclose(ours.predict(x), theirs.predict(x), atol=1e-3)


def test_the_mean_of_a_vector_is_predicted_as_a_vector(views):
    x, y = views[0], views[1][:, 0]
    predictions = Mapper(method="mean").fit(x, y).predict(x[:4])
    np.testing.assert_allclose(predictions, np.full(4, y.mean()), rtol=1e-5, strict=True)


@pytest.mark.parametrize("method", ["ridge", "kernel_ridge", "mlp", "ae", "correlated_ae"])
@pytest.mark.slow
def test_a_method_predicts_new_pairs_about_as_well_as_ridge(method, views):
    x, y = views
    model = Mapper(
        method=method,
        layers=16,
        epochs=40,
        pretrain_epochs=5,
        correlation_steps=5,
        learning_rate=0.02,
        landmarks=60,
    ).fit(x[:200], y[:200])
    best = make_pipeline(StandardScaler(), Ridge()).fit(x[:200], y[:200]).score(x[200:], y[200:])
    assert model.score(x[200:], y[200:]) > best - 0.1
