import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from sae_jax import check_gradient, total_correlation
from sae_jax.models.dcca import column_correlations, excess_leverage, fit_cca, project

seeds = st.integers(0, 2**16)


def views(seed, rows=200):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=(rows, 6))
    return a, a[:, :4] @ rng.normal(size=(4, 4)) + 2 * rng.normal(size=(rows, 4))


def reference(a, b, ridge):
    p, joint = a.shape[1], np.cov(a.T, b.T)
    left, right = (
        scipy.linalg.fractional_matrix_power(block + ridge * np.eye(len(block)), -0.5)
        for block in (joint[:p, :p], joint[p:, p:])
    )
    return scipy.linalg.svdvals(left @ joint[:p, p:] @ right)


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("top", [None, 2])
def test_value_and_gradient(squared, top):
    a, b = views(0)

    def objective(pair):
        return total_correlation(*pair, ridge=0.1, squared=squared, top=top)

    expected = np.sum(reference(a, b, 0.1)[:top] ** (1 + squared))
    assert objective((a, b)) == pytest.approx(expected, rel=1e-4)
    with jax.enable_x64():
        assert objective((a, b)) == pytest.approx(expected, rel=1e-10)
    assert check_gradient(objective, (a, b), coordinates=30) < 1e-6


def test_the_ridge_is_traced():
    a, b = views(1)
    ridges = np.array([0.0, 0.1, 10.0])
    values = jax.vmap(lambda ridge: total_correlation(a, b, ridge=ridge))(ridges)
    np.testing.assert_allclose(values, [reference(a, b, r).sum() for r in ridges], rtol=1e-4)


@given(seeds)
def test_invariances(seed):
    (a, b), rng = views(seed), np.random.default_rng(seed + 1)
    rotation, order = np.linalg.qr(rng.normal(size=(6, 6)))[0], rng.permutation(len(a))
    units = 10.0 ** rng.integers(-6, 7, 6)
    value = float(total_correlation(a, b, ridge=0.0))
    assert 0 < value < 4
    for pair in [(b, a), (a @ rotation + 5, b), (a * units, b), (a[order], b[order])]:
        assert total_correlation(*pair, ridge=0.0) == pytest.approx(value, rel=1e-3)
    assert total_correlation(a, b, ridge=1.0) < value


def test_identical_views_tend_to_the_width():
    a, _ = views(2)
    values = [float(total_correlation(a, a, ridge=ridge)) for ridge in (1.0, 1e-2, 0.0)]
    assert values == sorted(values)
    assert values[-1] == pytest.approx(6, abs=1e-3)


def hard_cases():
    a, b = views(3, rows=64)
    white = scipy.linalg.hadamard(64)[:, 1:].astype(float)
    return {
        "tied eigenvalues and singular values": (white[:, :6], white[:, :4] + white[:, 6:10]),
        "identical": (a, a[:, :4]),
        "constant column": (np.c_[a[:, :5], np.ones(64)], b),
        "repeated column": (np.c_[a[:, :5], a[:, :1]], b),
    }


@pytest.mark.parametrize("case", hard_cases())
def test_hard_cases_have_a_finite_and_right_gradient(case):
    pair = hard_cases()[case]
    for ridge in (0.0, 1e-3):
        gradients = jax.grad(total_correlation, (0, 1))(*pair, ridge=ridge)
        assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert check_gradient(lambda p: total_correlation(*p, ridge=0.1), pair, coordinates=30) < 1e-6


def test_a_batch_no_larger_than_the_width_is_not_perfectly_correlated(rng):
    a, b = rng.normal(size=(2, 8, 10))
    with pytest.warns(RuntimeWarning, match="larger batch"):
        value, gradient = jax.value_and_grad(total_correlation)(a, b, ridge=1e-6)
    assert value < 0.6 * 7
    assert np.isfinite(gradient).all()


def test_correlation_that_outliers_fake_is_charged_for(rng):
    a, b = rng.normal(size=(2, 200, 6))
    assert excess_leverage(a, 0.0) == 0
    spiked = [view * np.where(np.arange(200) < 6, 1e4, 1)[:, None] for view in (a, b)]
    assert total_correlation(*spiked, ridge=0.0) > 5.9
    assert excess_leverage(spiked[0], 0.0) == pytest.approx(6, abs=0.1)


def test_fitted_projections_give_the_canonical_correlations():
    pair = [jnp.asarray(view) for view in views(4)]
    variates = list(
        map(project, pair, jax.jit(fit_cca, static_argnums=1)(pair, 3, 0.0), strict=True)
    )
    np.testing.assert_allclose(column_correlations(*variates), reference(*views(4), 0)[:3], 1e-3)
    np.testing.assert_allclose(np.cov(variates[0].T), np.eye(3), atol=1e-3)
