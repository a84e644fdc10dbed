import numpy as np
import pytest
import scipy.linalg
from sklearn.linear_model import Ridge

import sae_jax
from sae_jax.data import Samples, Split
from sae_jax.models.linear import CCAPath, RidgePath
from sae_jax.studies.holdout import held_out_splits

SHAPES = [(6, 4), (90, 4), (6, 90), (200, 300)]


def views(rng, widths, rows=50):
    shared = rng.normal(size=(rows, 3))
    return [shared @ rng.normal(size=(3, w)) + rng.normal(size=(rows, w)) + 5 for w in widths]


@pytest.mark.parametrize("widths", SHAPES)
def test_ridge_is_scikit_learns_whichever_side_is_smaller(rng, widths):
    x, y = views(rng, widths)
    path, expected = RidgePath(x[:30], y[:30]), Ridge(0.5 * 29).fit(x[:30], y[:30]).predict(x[30:])
    np.testing.assert_allclose(path.at(0.5)(x[30:]), expected, atol=1e-9)
    np.testing.assert_allclose(path.predictions(x[30:])(0.5), expected, atol=1e-9)


@pytest.mark.parametrize("widths", SHAPES)
def test_cca_solves_the_generalised_eigenproblem_whichever_side_is_smaller(rng, widths):
    both, split = views(rng, widths), widths[0]
    train, held = [view[:30] for view in both], [view[30:] for view in both]
    covariance = np.cov(np.hstack(train).T)
    within = scipy.linalg.block_diag(covariance[:split, :split], covariance[split:, split:])
    _, vectors = scipy.linalg.eigh(covariance - within, within + 0.5 * np.eye(len(within)))
    path, directions = CCAPath(*train, 3), np.split(vectors[:, :-4:-1], [split])
    codes, maps = path.codes(held)(0.5), path.at(0.5)
    for view in (0, 1):
        spread = (train[view] @ directions[view]).std(axis=0, ddof=1)
        expected = (held[view] - train[view].mean(axis=0)) @ directions[view] / spread
        if view == 0:
            signs = np.sign(np.sum(codes[0] * expected, axis=0))
        np.testing.assert_allclose(codes[view], signs * expected, atol=1e-7)
        mapped = (held[view] - maps[view].mean) @ maps[view].projection
        np.testing.assert_allclose(mapped, codes[view], atol=1e-9)


def test_a_map_between_wide_tables_is_saved_as_thin_factors(rng, study):
    x, y = views(rng, (500, 600), rows=60)
    data = {"x_train": x[:40], "y_train": y[:40], "x_test": x[40:], "y_test": y[40:]}
    saved = study("map", data, method="ridge").folder / "models/best"
    with np.load(saved / "weights.npz") as arrays:
        assert max(array.size for array in arrays.values()) <= 40 * 600
    errors = sae_jax.load(saved).predict(x[40:]) - y[40:]
    assert np.mean(errors**2) < 0.4 * y[40:].var(axis=0).mean()


@pytest.mark.parametrize(("rows", "folds"), [(100, 5), (11_000, 2), (30_000, 1)])
def test_inner_folds_stop_once_enough_rows_are_held_out(rows, folds):
    numbers = np.arange(rows)
    train = Split(Samples(numbers, numbers, 0 * numbers), numbers, {"x": numbers[:, None]})
    splits = held_out_splits(train, train[:0])
    assert len(splits) == folds
    for fit, held in splits:
        assert sorted([*fit.ids, *held.ids]) == numbers.tolist()
