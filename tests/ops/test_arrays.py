import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import pairwise

from sae_jax.kernels import blocks
from sae_jax.kernels.blocks import narrow_product, pack, unpack
from sae_jax.kernels.dense import product
from sae_jax.ops import nystrom, patches, pooling
from sae_jax.ops.random import keys, mask_out, shuffled
from sae_jax.ops.warps import warp
from sae_jax.ops.whitening import whitening_matrix


def test_sampling_reaches_every_position():
    image = np.arange(20).reshape(1, 4, 5, 1)
    sample = patches.sample_patches(image, 2, 500, seed=0)
    assert set(sample[:, 0, 0, 0]) == set(image[0, :3, :4].ravel())
    assert (sample[..., 0] - sample[:, :1, :1, 0] == [[0, 1], [5, 6]]).all()


@pytest.mark.parametrize("kind", ["standardise", "clip", "clip_each", "centre"])
def test_flat_patches_become_zero(kind):
    np.testing.assert_allclose(patches.normalise(jnp.full((2, 36), 0.7), kind, 0.0), 0, atol=1e-3)


@pytest.mark.parametrize("kind", ["pca", "zca"])
def test_whitening(kind, rng):
    x = rng.normal(size=(500, 4)) @ rng.normal(size=(4, 4))
    matrix = np.asarray(whitening_matrix(jnp.asarray(x), kind, 1e-7))
    np.testing.assert_allclose(np.cov((x @ matrix).T), np.eye(4), atol=1e-2)
    assert np.allclose(matrix, matrix.T, atol=1e-3) == (kind == "zca")
    singular = jnp.asarray(np.c_[x, x[:, 0], np.ones(500)])
    assert np.isfinite(whitening_matrix(singular, kind, 1e-30)).all()


@given(st.integers(1, 40), st.integers(1, 8))
def test_regions_without_overlap_partition_the_side(length, count):
    covered = [i for start, stop in pooling.regions(length, count, 0.0) for i in range(start, stop)]
    assert covered == list(range(length))


@pytest.mark.parametrize("most", [3, 5, 10, 99])
def test_blocks_count_each_row_once(most):
    x = jnp.arange(10.0)
    assert blocks.sum_blocks(lambda block, fresh: (block * fresh).sum(), x, most) == 45
    np.testing.assert_array_equal(blocks.map_blocks(jnp.square, x, most), np.arange(10) ** 2)


@pytest.mark.parametrize("batch", [1, 10, 50])
def test_dense_gradient(batch, rng):
    x, kernel, weights = (rng.normal(size=s) for s in ((batch, 5), (5, 3), (batch, 3)))
    found = jax.grad(lambda a, b: (product(a, b) * weights).sum(), (0, 1))(x, kernel)
    np.testing.assert_allclose(found[0], weights @ kernel.T, atol=1e-5)
    np.testing.assert_allclose(found[1], x.T @ weights, atol=1e-5)


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_each_epoch_is_a_permutation(size):
    orders = shuffled(keys(0)[1], jnp.arange(3)[:, None], jnp.tile(jnp.arange(size), (3, 1)), size)
    assert (np.sort(orders) == np.arange(size)).all()


def test_shuffles_are_uniform():
    epochs = jnp.arange(6000)[:, None]
    orders = shuffled(keys(0)[1], epochs, jnp.tile(jnp.arange(4), (6000, 1)), 4)
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 24
    assert scipy.stats.chisquare(counts).pvalue > 1e-3


def test_streams_of_noise_are_normal_and_unrelated():
    key = keys(0)[0]
    related = [key, keys(0)[1], keys(1)[0], jax.random.fold_in(key, 0), *jax.random.split(key)]
    draws = np.array([jax.random.normal(k, (20_000,)) for k in related])
    assert scipy.stats.kstest(draws.ravel(), "norm").pvalue > 1e-3
    np.testing.assert_allclose(np.corrcoef([*draws, np.roll(draws[0], 1)]), np.eye(7), atol=0.03)
    assert mask_out(key, jnp.ones(20_000), 0.3).mean() == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("kind", ["rbf", "poly"])
def test_nystrom_is_exact_with_every_row_a_landmark(kind, rng):
    x = rng.normal(size=(60, 5))
    x[1] = x[0]
    x -= x.mean(axis=0)
    gamma = 2 / x.var(axis=0).sum()
    expected = pairwise.rbf_kernel(x, gamma=gamma)
    if kind == "poly":
        expected = pairwise.polynomial_kernel(x, degree=3, gamma=gamma, coef0=1) / 8
    features = jax.jit(lambda x: nystrom.nystrom_features(x, kind, 2.0, 60).features)(x)
    np.testing.assert_allclose(features @ features.T, expected, atol=2e-3)


def test_warps_vanish_at_zero_and_keep_the_range(rng):
    images = jnp.asarray(rng.random((3, 9, 6, 2)))
    at_strength = jax.jit(lambda strength: warp(keys(0)[0], images, strength))
    np.testing.assert_allclose(at_strength(0.0), images, atol=1e-6)
    warped = np.asarray(at_strength(1.0))
    assert 0 <= warped.min() < warped.max() <= 1
    assert np.abs(warped - images).mean() > 0.02


@pytest.mark.parametrize("axis", [0, 1])
def test_a_narrow_product_counts_overlapping_tiles_once(rng, axis):
    x = pack(jnp.asarray(rng.normal(size=(1031, 2051)), float))
    narrow, wide = rng.normal(size=(x.shape[axis], 3)), np.float64(unpack(x))
    found = narrow_product(x, jnp.asarray(narrow), axis)
    np.testing.assert_allclose(found, (wide if axis else wide.T) @ narrow, atol=1e-3)
