import numpy as np
import pytest
from scipy import stats

from sae_jax.ops.inference import jackknife
from sae_jax.ops.permutations import GroupPermutations, drifts, held_out_p_values
from sae_jax.reporting.metrics import Accuracy, SquaredError, TotalCorrelation


def units(metric, outputs, truth, groups=None):
    groups = np.arange(len(truth)) if groups is None else groups
    tallies = metric.tally(outputs, truth)
    found = jackknife(metric.value, tallies, groups, np.zeros(len(truth), int))
    return found._replace(bound=metric.bound(tallies.sum(axis=0)))


def correlation(*views, present=True):
    scores = np.stack(views, axis=1)
    present = np.broadcast_to(present, scores.shape[:2])
    return TotalCorrelation().estimate(units(TotalCorrelation(), scores, present))


def p_values(a, b, groups, nuisances=()):
    return held_out_p_values(np.stack([a, b], axis=1), GroupPermutations(groups, nuisances))


@pytest.mark.parametrize("right", [0, 150, 200])
def test_independent_rows_get_wilsons_interval(right):
    found = Accuracy().estimate(
        units(Accuracy(), np.eye(2)[[0] * 200], 1 * (np.arange(200) >= right))
    )
    expected = stats.binomtest(right, 200).proportion_ci(method="wilson")
    np.testing.assert_allclose(found, [right / 200, *expected], atol=1e-3)


def test_copies_of_a_row_count_once(rng):
    errors = rng.normal(size=(30, 1))
    copies = units(
        SquaredError(), errors.repeat(9, axis=0), np.zeros((270, 1)), np.arange(270) // 9
    )
    assert copies.value == pytest.approx(np.mean(errors**2))
    assert copies.variance == pytest.approx(stats.sem(errors[:, 0] ** 2) ** 2)


def test_a_correlations_interval_is_near_fishers(rng):
    a = rng.normal(size=(2000, 1))
    b = a + rng.normal(size=(2000, 1))
    expected = stats.pearsonr(a[:, 0], b[:, 0])
    found = correlation(a, b)
    np.testing.assert_allclose(
        found, [expected.statistic, *expected.confidence_interval()], atol=0.003
    )


def test_one_components_p_value_is_pearsons_and_many_pay_for_their_number(rng):
    a, b = rng.normal(size=(2, 100, 10))
    b[:, 0] += 0.08 * a[:, 0]
    alone = stats.pearsonr(a[:, 0], b[:, 0], alternative="greater").pvalue
    one, ten = (p_values(a[:, :k], b[:, :k], np.arange(100)) for k in (1, 10))
    assert 0.001 < alone < 0.1
    assert one[0] == pytest.approx(alone, rel=0.3)
    assert ten[0] == pytest.approx(1 - (1 - alone) ** 10, rel=0.3)


def test_groups_of_any_size_keep_the_level(rng, monkeypatch):
    monkeypatch.setattr("sae_jax.ops.permutations._MOST_ORDERS", 199)
    groups, rejected = np.arange(15).repeat(rng.integers(2, 20, 15)), 0
    for _ in range(200):
        a, b = rng.normal(size=(2, 15, 2))[:, groups] + 0.3 * rng.normal(size=(2, len(groups), 2))
        rejected += p_values(a, b, groups).min() <= 0.05
    assert 3 <= rejected <= 19


def test_the_total_is_a_mean_over_pairs_of_views_on_the_rows_that_have_both(rng):
    views = rng.normal(size=(50, 2)) + rng.normal(size=(3, 50, 2))
    present = rng.random((50, 3)) < 0.8
    expected = [
        stats.pearsonr(views[j, both], views[k, both]).statistic.sum()
        for j, k in ((0, 1), (0, 2), (1, 2))
        for both in [present[:, j] & present[:, k]]
    ]
    assert correlation(*views, present=present).value == pytest.approx(np.mean(expected))


def test_an_interval_stays_in_its_range(rng):
    a = np.r_[rng.normal(size=(7, 2)), [[30, 30]]]
    found = correlation(a, a + 2 * rng.normal(size=a.shape))
    assert -2 <= found.low < found.value < found.high <= 2


def test_a_confound_stays_with_its_rows(rng):
    batch, age = rng.choice(["a", "b", "c"], 120), rng.normal(size=120)
    shuffles = GroupPermutations(np.arange(120), [batch, age])
    rows, partners = shuffles.rows, shuffles.rows[shuffles.draw(50)]
    assert (batch[partners] == batch[rows]).all()
    assert stats.pearsonr(np.tile(age[rows], 50), age[partners].ravel()).statistic > 0.9
    assert np.mean(partners != rows) > 0.7


def test_only_two_views_that_both_drift_count(rng):
    walks, noise = rng.normal(size=(200, 2, 1)).cumsum(axis=0), rng.normal(size=(200, 2, 1))
    found = (
        drifts(x, np.arange(200) // 5)
        for x in (walks, noise, np.hstack([walks[:, :1], noise[:, :1]]))
    )
    assert [*found] == [True, False, False]
