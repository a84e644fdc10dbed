import tracemalloc

import jax
import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

from sae_jax.ops import scaling as scaling_module
from sae_jax.ops.scaling import fit_scaling


def test_ordinary_columns_are_standardised_in_any_units(rng):
    x = np.c_[rng.normal(size=(500, 2)), rng.random(500), rng.random(500) < 0.3]
    wild = x * [1e-30, 1, 1e30, 1] + [0, 1.7e9, 0, 0]
    np.testing.assert_allclose(
        fit_scaling(wild).rows(wild), StandardScaler().fit_transform(x), atol=1e-5
    )


@pytest.mark.parametrize("rows", [30, 1000])
@pytest.mark.parametrize("kind", ["normal", "binary", "mostly zero"])
def test_a_stray_leaves_the_other_rows_their_spread(rng, kind, rows):
    x = rng.normal(size=(rows, 1))
    x = {
        "normal": x,
        "binary": 1.0 * (x > 0),
        "mostly zero": x * (np.arange(rows) % 5 == 0)[:, None],
    }[kind]
    x[3] = -9999
    z = fit_scaling(x).rows(x)
    assert np.delete(z, 3).std() > 0.4
    assert np.abs(z).max() < 11


def test_a_heavy_tail_keeps_its_order_and_comes_back(rng):
    x = np.sort(np.exp(4 * rng.normal(size=(1000, 1))), axis=0)
    scaling = fit_scaling(x)
    z = scaling.rows(x)
    assert (np.diff(z[100:990, 0]) > 0).all()
    assert z[600, 0] - z[400, 0] > 0.3
    np.testing.assert_allclose(scaling.restore(z)[:990], x[:990], rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(jax.jit(scaling.traced)(x), z, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_column_constant_up_to_rounding_stays_zero_later(rng, dtype):
    x = rng.dirichlet(np.ones(5), 1000).astype(dtype).sum(axis=1, keepdims=True)
    assert np.ptp(x) > 0
    assert not fit_scaling(x).rows(x + 1e-3).any()


def test_a_later_stray_is_held_near_the_training_range(rng):
    scaling = fit_scaling(rng.normal(size=(1000, 1)))
    assert np.abs(scaling.rows(np.array([[-9999.0], [1e300]]))).max() < 12


def test_a_wide_matrix_is_scaled_in_place_in_little_memory(rng):
    x = 3 + rng.random((600, 2**16), np.float32)
    tracemalloc.start()
    fit_scaling(x).rows(x, out=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 12
    np.testing.assert_allclose([x[:, -1].mean(), x[:, -1].std()], [0, 1], atol=1e-3)


@pytest.mark.parametrize("rows", [2, 5, 130, 3000])
def test_the_screen_for_light_tails_changes_no_scaling(rng, rows, monkeypatch):
    shape = rows, 40
    mostly_one_value = (rng.random(shape) < np.linspace(0.1, 0.4, 40)) + rng.normal(size=shape) / 99
    tails = (
        rng.standard_t(np.linspace(1, 4, 40), shape),
        rng.lognormal(0, np.linspace(0.5, 2, 40), shape),
    )
    x = np.hstack([rng.normal(size=shape), mostly_one_value, *tails]).astype("f4")
    screened = fit_scaling(x)
    monkeypatch.setattr(
        scaling_module, "_is_surely_light_tailed", lambda x, _: np.zeros(x.shape[1], bool)
    )
    for found, expected in zip(screened, fit_scaling(x), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert screened.is_compressed or rows < 100
