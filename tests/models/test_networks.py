import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

from sae_jax.models import inputs, landmarks, networks
from sae_jax.models.encoders import NetworkWeights


def layers_of(rng, widths, *members):
    shapes = itertools.pairwise(widths)
    return [
        {
            "kernel": jnp.float32(rng.normal(size=(*members, a, b))),
            "bias": jnp.float32(rng.normal(size=(*members, b))),
        }
        for a, b in shapes
    ]


def test_a_binned_column_is_itself_and_a_ramp_across_each_bin(rng):
    x = np.float32(np.c_[rng.permutation(9) ** 2, np.ones(9)])
    new = np.float32(rng.normal(20, 40, size=(50, 2)))
    change = inputs.binned(jnp.asarray(x), 2)
    ramps = [np.interp(new[:, 0], edges, [0, 1]) for edges in ([0, 16], [16, 64])]
    expected = np.c_[new, ramps[0], np.zeros(50), ramps[1], np.zeros(50)]
    np.testing.assert_allclose(change(new) + change.centre, expected, atol=1e-4)
    np.testing.assert_allclose(change(x).mean(axis=0), 0, atol=1e-5)


@pytest.mark.parametrize("make", [inputs.centred, lambda x: inputs.binned(x, 3)])
def test_saved_layers_do_to_plain_rows_what_the_trained_ones_do_to_changed_rows(rng, make):
    change = make(x := jnp.float32(rng.normal(3, size=(40, 4))))
    layers = layers_of(rng, [change(x).shape[1], 5, 2])
    saved = change.fold_into(NetworkWeights(layers)).layers
    expected = networks.forward(layers, "relu", change(x))
    np.testing.assert_allclose(networks.forward(saved, "relu", x), expected, atol=1e-4)


@pytest.mark.parametrize("widths", [[4, 5, 2], [4, 5, 6, 7, 2]])
def test_a_merged_network_gives_the_mean_output_of_its_members(rng, widths):
    members, x = layers_of(rng, widths, 3), jnp.float32(rng.normal(size=(9, 4)))
    each = jax.vmap(lambda layers: networks.forward(layers, "tanh", x))(members)
    found = networks.forward(networks.merged(members), "tanh", x)
    np.testing.assert_allclose(found, each.mean(axis=0), atol=1e-5)


def test_adam_with_decay_is_adamw_on_the_kernels(rng):
    params, rates = layers_of(rng, [3, 2], 4)[0], optax.linear_schedule(0.1, 0.0, 5)
    ours = optax.chain(optax.adam(rates), networks.decay(0.3, rates))
    theirs = optax.adamw(rates, weight_decay=0.3, mask={"kernel": True, "bias": False})

    def trained(optimizer):
        now, state = params, optimizer.init(params)
        for _ in range(3):
            updates, state = optimizer.update(jax.tree.map(jnp.sin, now), state, now)
            now = optax.apply_updates(now, updates)
        return now

    for name, expected in trained(theirs).items():
        np.testing.assert_allclose(trained(ours)[name], expected, atol=1e-6)


def test_with_every_row_a_landmark_kernel_ridge_is_scikit_learns(rng, monkeypatch):
    monkeypatch.setattr(landmarks, "_BLOCK_ROWS", 32)
    x, new = np.float32(rng.normal(size=(2, 80, 5)))
    y, gamma = np.sin(x[:, :2]), 1 / x.var(axis=0).sum()
    span = landmarks.LandmarkKernel(x, 1.0, 80)
    found = landmarks.ridge_path(span, y, lambda _: None)(1e-3)(span.values(new))
    # A large constant in the kernel leaves the intercept unpenalised.
    gram, cross = (rbf_kernel(np.float64(rows), x, gamma=gamma) + 1e6 for rows in (x, new))
    expected = KernelRidge(1e-3 * 79, kernel="precomputed").fit(gram, y).predict(cross)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_kernel_cca_solves_its_generalised_eigenproblem(rng):
    x = np.float32(rng.normal(size=(200, 3)))
    views = x, np.float32(x**2 + rng.normal(size=x.shape) / 3)
    spans = [landmarks.LandmarkKernel(view, 1.0, 20) for view in views]
    ccas = landmarks.kernel_cca(spans, 2, 1e-2, lambda _: None)
    values = [rbf_kernel(v, v[:20], gamma=1 / v[:20].var(axis=0).sum()) for v in views]
    joint = np.cov(np.hstack(values).T)
    own = scipy.linalg.block_diag(joint[:20, :20], joint[20:, 20:])
    penalty = 1e-2 * scipy.linalg.block_diag(*(v[:20] for v in values))
    expected = scipy.linalg.eigh(joint - own, own + penalty, eigvals_only=True)[:-3:-1]
    a, b = ((v - cca.mean) @ cca.projection for v, cca in zip(values, ccas, strict=True))
    np.testing.assert_allclose((a * b).sum(axis=0) / 199, expected, atol=1e-3)
