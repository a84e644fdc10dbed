import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score

import sae_jax
from sae_jax.estimators import SparseAutoencoder


@pytest.fixture(scope="module")
def fitted(views):
    return SparseAutoencoder(hidden=12, rho=0.1, iterations=150).fit(views[0])


def test_sparse_codes_rebuild_every_column_in_its_units(fitted, views):
    codes = fitted.transform(views[0])
    assert codes.mean() == pytest.approx(0.1, abs=0.02)
    rebuilt = fitted.inverse_transform(codes)
    assert r2_score(views[0], rebuilt, multioutput="raw_values").min() > 0.85


def test_the_reported_cost_is_the_public_sparse_cost(fitted, views):
    rows = fitted.scaling_.rows(views[0])
    weights = {name: getattr(fitted, name) for name in ("rho", "beta", "weight_decay")}
    cost = sae_jax.sparse_cost(fitted.params_, rows, **weights)
    assert fitted.measures_["cost"] == pytest.approx(float(cost), rel=1e-4)


def test_units_do_not_change_the_codes(fitted, views):
    other = views[0] * 1024 + 2.0**20
    codes = clone(fitted).fit_transform(other)
    np.testing.assert_allclose(codes, fitted.transform(views[0]), atol=0.02)


def test_codes_of_another_width_are_refused(fitted):
    with pytest.raises(ValueError, match="Codes have 12 columns, but X has 5"):
        fitted.inverse_transform(np.zeros((2, 5)))


@pytest.mark.slow
def test_another_learner_brings_its_own_encoder(views):
    model = SparseAutoencoder(learner="topk_ae", hidden=12, active=2, iterations=300)
    codes = model.fit_transform(views[0])
    assert np.count_nonzero(codes, axis=1).max() == 2
    assert r2_score(views[0], model.inverse_transform(codes)) > 0.7


def test_a_diverged_fit_raises_and_leaves_it_unfitted(views):
    model = SparseAutoencoder(hidden=3, solver="adam", iterations=5, learning_rate=1e30)
    with pytest.raises(FloatingPointError, match=r"diverged.*Lower learning_rate"):
        model.fit(views[0])
    with pytest.raises(NotFittedError):
        model.transform(views[0])
