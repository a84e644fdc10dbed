import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from sklearn.linear_model import Ridge

import sae_jax
from sae_jax.data import Samples, Split
from sae_jax.models import canonical
from sae_jax.models.factors import fit_factors
from sae_jax.models.linear import RidgePath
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
    path, directions = canonical.CanonicalPath(train, 3), np.split(vectors[:, :-4:-1], [split])
    codes = path.scores(held, [0.5])(0.5).swapaxes(0, 1)
    maps = [own.projection for own in path.at(0.5)]
    for view in (0, 1):
        spread = (train[view] @ directions[view]).std(axis=0, ddof=1)
        expected = (held[view] - train[view].mean(axis=0)) @ directions[view] / spread
        if view == 0:
            signs = np.sign(np.sum(codes[0] * expected, axis=0))
        np.testing.assert_allclose(codes[view], signs * expected, atol=1e-7)
        mapped = (held[view] - maps[view].mean) @ maps[view].projection
        np.testing.assert_allclose(mapped, codes[view], atol=1e-9)


def test_the_rounds_converge_to_the_closed_form_of_two_views(rng):
    both = [x - x.mean(axis=0) for x in views(rng, (6, 9))]
    variants = canonical.ProblemBatch([np.ones((1, 1))] * 2, [None] * 2, [None] * 2)
    found, _ = canonical.alternate(both, variants, 1, canonical.FULL_ITERATIONS)
    left = np.linalg.svd(both[0].T @ both[1])[0][:, 0]
    assert abs(found[0].weights[0, 0] @ left) == pytest.approx(1, abs=1e-6)
    closed = canonical.CanonicalPath(both, 1).at(np.inf)[0].weights[:, 0]
    assert abs(closed @ left) == pytest.approx(np.linalg.norm(closed))


@pytest.mark.parametrize("rows", [20, 400])
def test_three_views_reach_the_optimum_that_a_general_solver_finds(rng, rows):
    three = views(rng, (3, 4, 5), rows)

    def total(weights):
        scores = [x @ a for x, a in zip(three, np.split(weights, [3, 7]), strict=True)]
        return np.corrcoef(scores)[np.triu_indices(3, 1)].sum()

    fits = (scipy.optimize.minimize(lambda a: -total(a), rng.normal(size=12)) for _ in range(5))
    found = canonical.CanonicalPath(three, 3).at(0.0)
    ours = total(np.concatenate([own.weights[:, 0] for own in found]))
    assert ours == pytest.approx(-min(fit.fun for fit in fits), abs=1e-4)
    for x, own in zip(three, found, strict=True):
        np.testing.assert_allclose(np.cov((x @ own.projection.projection).T), np.eye(3), atol=1e-6)


def test_a_sparse_component_keeps_so_many_columns_even_among_copies(rng):
    a, b = views(rng, (30, 40), 60)
    found = canonical.CanonicalPath([a, b], 2, sparse=True).at(7)
    assert [np.count_nonzero(own.weights, axis=0).tolist() for own in found] == [[7, 7]] * 2
    assert canonical.CanonicalPath([a.repeat(3, 1), b], 1, sparse=True).at(2)[0].weights.any()


def test_factors_fill_a_view_in_as_well_as_the_true_gaussian_does(rng):
    loadings = rng.normal(size=(3, 20))
    x = rng.normal(size=(1500, 3)) @ loadings + 0.5 * rng.normal(size=(1500, 20))
    covariance = loadings.T @ loadings + 0.25 * np.eye(20)
    best = x[1000:, :12] @ np.linalg.solve(covariance[:12, :12], covariance[:12, 12:])
    seen = np.where((np.arange(1500) >= 700)[:, None] & (np.arange(20) >= 12), np.nan, x)
    ours = fit_factors(seen[:1000]).completed(seen[1000:])[:, 12:]
    assert np.mean((ours - x[1000:, 12:]) ** 2) < 1.25 * np.mean((best - x[1000:, 12:]) ** 2)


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
