import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm

import sae_jax
from sae_jax.models.convolution import Filters, Whitening
from sae_jax.models.extraction import FeatureExtractor
from sae_jax.ops.pooling import gaussian_pool
from sae_jax.ops.scaling import pixel_scaling
from sae_jax.studies.features.filters import extractor_of
from sae_jax.studies.features.settings import FeaturesSettings


def encode(e, w, patch):
    mean, patch = 255 * patch.mean(), patch - patch.mean()
    if e.normalise == "keep_mean":
        patch = 255 * patch / np.sqrt(255**2 * patch.var(ddof=1) + 100) + (mean - 127.5) / 63.75
    elif e.normalise == "standardise":
        patch = 255 * patch / np.sqrt(255**2 * patch.var(ddof=1) + 10)
    else:
        limit = 3 * (patch.std(ddof=1) if e.normalise == "clip_each" else w["deviation"])
        patch = 0.4 * np.clip(patch, -limit, limit) / limit
    white = (patch - w["mean"]) @ w["whitening"]
    if e.encoder == "triangle":
        distances = np.linalg.norm(white[:, None] - w["kernel"], axis=0)
        return np.maximum(distances.mean() - distances, 0)
    if e.encoder == "soft_threshold":
        z = white @ w["kernel"] / np.linalg.norm(w["kernel"], axis=0)
        return np.maximum(np.r_[z, -z] - e.threshold, 0)
    preactivation = white @ w["kernel"] + w["bias"]
    if e.learner == "own_cut":
        return np.maximum(preactivation - w["cut"], 0)
    if e.learner == "centred":
        return np.maximum(preactivation - preactivation.mean(), 0)
    return (
        np.abs(preactivation) * np.abs(white).max() if e.learner == "deep" else expit(preactivation)
    )


def reference(e, w, image, rows, columns):
    """One patch at a time, in float64."""
    image = image / 255
    image = image @ [[0.299], [0.587], [0.114]] if e.grayscale else image
    p, pooled = e.patch_size, []
    for row in rows:
        for column in columns:
            codes = [
                encode(e, w, image[y * e.stride :][:p, x * e.stride :][:, :p].ravel())
                for y in range(*row)
                for x in range(*column)
            ]
            pooled.append(getattr(np, e.pool_by)(codes, axis=0) ** e.pool_power)
    return np.concatenate(pooled)


class OwnCut(sae_jax.Learner):
    @sae_jax.unitwise
    def activate(self, encoder, preactivation):
        return jnp.maximum(preactivation - encoder["cut"], 0)


class Centred(OwnCut):
    def activate(self, encoder, preactivation):
        return jnp.maximum(preactivation - preactivation.mean(axis=1, keepdims=True), 0)


class Deep(OwnCut):
    def encode(self, params, x):
        preactivation = x @ params["encoder"]["kernel"] + params["encoder"]["bias"]
        return jnp.abs(preactivation) * jnp.abs(x).max(axis=1, keepdims=True)


WHOLE = [(0, 9)], [(0, 7)]
CASES = {
    "own thresholds, in groups of filters": ({"learner": OwnCut, "pool": 1}, 4501, *WHOLE),
    "an override that joins the units": ({"learner": Centred, "pool": 1}, 4501, *WHOLE),
    "an encoder that is not affine": ({"learner": Deep, "pool": 1}, 5, *WHOLE),
    "quadrants": ({"grayscale": True, "normalise": "clip"}, 5, [(0, 5), (5, 9)], [(0, 4), (4, 7)]),
    "strided": ({"stride": 3, "normalise": "clip_each"}, 5, [(0, 2), (2, 3)], [(0, 2), (2, 3)]),
    "brightness": ({"normalise": "keep_mean", "pool": 1}, 5, [(0, 9)], [(0, 7)]),
    "triangle": ({"encoder": "triangle", "pool": 1, "pool_by": "max"}, 5, [(0, 9)], [(0, 7)]),
    "overlap, in groups of filters": (
        {"encoder": "soft_threshold", "pool": 3, "pool_overlap": 0.5, "pool_power": 0.5},
        4501,
        [(0, 5), (2, 7), (5, 9)],
        [(0, 4), (2, 5), (4, 7)],
    ),
}


def extract(e, w, images, *later):
    params = {"encoder": {name: w[name] for name in ("kernel", "bias", "cut") if name in w}}
    filters = Filters(w["deviation"], Whitening(w["mean"], w["whitening"]), params)
    return FeatureExtractor(
        extractor_of(e, images.shape[1:]), pixel_scaling(0, 255), [filters, *later]
    ).extract(images)


def setup(rng, filters, **settings):
    e = FeaturesSettings.of({"patch_size": 3, "stride": 1, "pool": 2, "hidden": filters} | settings)
    filters = e.layers[0].hidden
    width = 9 * (1 if e.grayscale else 3)
    shapes = {"kernel": (width, filters), "bias": filters, "mean": width, "whitening": (width,) * 2}
    weights = {name: 0.3 * rng.normal(size=shape) for name, shape in shapes.items()}
    weights |= {"deviation": 0.1, "cut": rng.random(filters)}
    return e, weights, rng.integers(0, 256, (3, 11, 9, 3), dtype=np.uint8)


@pytest.mark.parametrize("case", CASES)
def test_against_a_loop_over_patches(case, rng):
    settings, filters, rows, columns = CASES[case]
    e, weights, images = setup(rng, filters, **settings, precision="full")
    found = extract(e, weights, images)
    expected = [reference(e, weights, image, rows, columns) for image in images]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)
    np.testing.assert_array_equal(extract(e, weights, images[2:]), found[2:])


def test_gaussian_pooling_is_close_to_true_bells(rng):
    maps = rng.random((2, 28, 27, 3)) * np.linspace(0, 1, 28)[:, None, None] ** 2
    maps *= np.linspace(1, 0.2, 27)[:, None]
    down, across = (
        norm.pdf(np.arange(n) + 0.5, n * np.array([[1], [3], [5]]) / 6, n / 6) * n / 6 / norm.pdf(0)
        for n in (28, 27)
    )
    expected = np.einsum("ri,cj,nijk->nrck", down, across, maps).reshape(2, 9, 3)
    np.testing.assert_allclose(gaussian_pool(jnp.asarray(maps), 3, 0.5), expected, rtol=0.08)


def test_flip_averages_an_image_and_its_mirror(rng):
    e, weights, images = setup(rng, 5, precision="full", pool_by="gaussian", pool_power=0.5)
    plain, mirrored = (extract(e, weights, x) for x in (images, images[:, :, ::-1]))
    found = extract(e.replace(flip=True), weights, images)
    np.testing.assert_allclose(found, (plain + mirrored) / 2, rtol=1e-5)


def test_bfloat16_stays_close(rng):
    e, weights, images = setup(rng, 5, precision="full")
    reduced = extract(e.replace(precision="bfloat16"), weights, images)
    np.testing.assert_allclose(reduced, extract(e, weights, images), rtol=0.01)


def test_two_layers_against_a_loop_over_places(rng):
    settings = {"encoder": "soft_threshold", "threshold": (0.1, 0.5), "pool": 1, "pool_power": 0.5}
    e, w, images = setup(rng, (5, 700), **settings, map_size=4, precision="full")
    channels = Whitening(rng.normal(size=10), rng.normal(size=(10, 3)))
    whitening, kernel = (
        Whitening(rng.normal(size=27), rng.normal(size=(27, 6))),
        rng.normal(size=(6, 700)),
    )
    second = Filters(
        2.0, whitening, {"encoder": {"kernel": kernel, "bias": np.ones(700)}}, channels
    )

    def bells(length, count):
        centres = (np.arange(count)[:, None] + 0.5) * length / count
        weights = norm.pdf(np.arange(length) + 0.5, centres, 0.4 * length / count)
        return weights / weights.sum(axis=1, keepdims=True)

    def expected(image):
        codes = [
            [encode(e.layers[0], w, image[y : y + 3, x : x + 3].ravel() / 255) for x in range(7)]
            for y in range(9)
        ]
        means = np.einsum("ri,cj,ijk->rck", bells(9, 5), bells(7, 4), codes)
        maps = np.pad((np.sqrt(means) - channels.mean) @ channels.matrix, [(1, 1), (1, 1), (0, 0)])
        rows = np.array([maps[y : y + 3, x : x + 3].ravel() for y, x in np.ndindex(5, 4)])
        z = (
            (rows - whitening.mean)
            @ whitening.matrix
            @ (kernel / np.linalg.norm(kernel, axis=0))
            / 2
        )
        return np.sqrt(np.r_[means.sum(axis=(0, 1)), np.maximum(np.c_[z, -z] - 0.5, 0).sum(axis=0)])

    found = extract(e, w, images, second)
    np.testing.assert_allclose(found**2, [expected(i) ** 2 for i in images], rtol=1e-4, atol=1e-3)
