import jax
import numpy as np
import pytest
from scipy.special import expit, rel_entr

import sae_jax

SETTINGS = {"rho": 0.05, "beta": 3.0, "weight_decay": 0.01}


def reference(params, x, rho, beta, weight_decay, decoder="linear"):
    """The cost and its gradient, by hand in float64."""
    (w1, b1), (w2, b2) = (
        [np.float64(params[layer][name]) for name in ("kernel", "bias")]
        for layer in ("encoder", "decoder")
    )
    h, off = expit(x @ w1 + b1), expit(-(x @ w1 + b1))
    out = expit(h @ w2 + b2) if decoder == "sigmoid" else h @ w2 + b2
    on_mean, off_mean = h.mean(axis=0), off.mean(axis=0)
    cost = 0.5 * ((out - x) ** 2).sum(axis=1).mean()
    cost += 0.5 * weight_decay * ((w1**2).sum() + (w2**2).sum())
    cost += beta * (rel_entr(rho, on_mean) + rel_entr(1 - rho, off_mean)).sum()
    d2 = (out - x) * (out * (1 - out) if decoder == "sigmoid" else 1) / len(x)
    d1 = (d2 @ w2.T + beta * ((1 - rho) / off_mean - rho / on_mean) / len(x)) * h * off
    return cost, {
        "encoder": {"kernel": x.T @ d1 + weight_decay * w1, "bias": d1.sum(axis=0)},
        "decoder": {"kernel": h.T @ d2 + weight_decay * w2, "bias": d2.sum(axis=0)},
    }


@pytest.fixture
def problem(rng):
    return sae_jax.init_autoencoder(jax.random.key(0), 6, 4), rng.random((50, 6))


@pytest.mark.parametrize("decoder", ["linear", "sigmoid"])
def test_cost_and_gradient(problem, decoder):
    params, x = problem
    found = sae_jax.sparse_cost_and_grad(params, x, **SETTINGS, decoder=decoder)
    expected = reference(params, x, **SETTINGS, decoder=decoder)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), found, expected)
    assert sae_jax.check_gradient(lambda p: sae_jax.sparse_cost(p, x, **SETTINGS), params) < 1e-8


@pytest.mark.parametrize("bias", [-500.0, -100.0, -20.0, 20.0, 100.0, 500.0])
def test_dead_and_saturated_units_are_pulled_back(problem, bias):
    params, x = problem
    params["encoder"]["bias"] = params["encoder"]["bias"].at[0].set(bias)
    cost, gradient = sae_jax.sparse_cost_and_grad(params, x, **SETTINGS)
    expected_cost, expected = reference(params, x, **SETTINGS)
    assert cost == pytest.approx(expected_cost, rel=0.05)
    assert gradient["encoder"]["bias"][0] == pytest.approx(expected["encoder"]["bias"][0], rel=0.02)


def test_kl_takes_the_batch_mean_first():
    assert sae_jax.kl_sparsity(np.array([[0.0], [0.2]]), 0.1) == pytest.approx(0, abs=1e-6)


def test_kl_pulls_on_exact_zeros_and_ones():
    value, gradient = jax.value_and_grad(sae_jax.kl_sparsity)(np.array([[0.0, 1.0]]), 0.1)
    assert np.isfinite([value, *gradient[0]]).all()
    assert gradient[0, 0] < 0 < gradient[0, 1]


def test_every_hyperparameter_is_traced(problem):
    grid = {name: np.array([value, 2 * value]) for name, value in SETTINGS.items()}
    costs = jax.vmap(lambda settings: sae_jax.sparse_cost(*problem, **settings))(grid)
    expected = [reference(*problem, *(v[i] for v in grid.values()))[0] for i in range(2)]
    np.testing.assert_allclose(costs, expected, rtol=1e-5)
