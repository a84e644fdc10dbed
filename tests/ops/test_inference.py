import numpy as np
import pytest
from scipy import stats

from sae_jax.ops.inference import correlation_p_values, jackknife
from sae_jax.reporting.metrics import Accuracy, SquaredError, TotalCorrelation


def units(metric, outputs, truth, groups=None):
    groups = np.arange(len(truth)) if groups is None else groups
    return jackknife(metric.value, metric.tally(outputs, truth), groups, np.zeros(len(truth), int))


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
    found = TotalCorrelation().estimate(units(TotalCorrelation(), a, b))
    np.testing.assert_allclose(
        found, [expected.statistic, *expected.confidence_interval()], atol=0.003
    )


def test_one_components_p_value_is_pearsons_and_many_pay_for_their_number(rng):
    a, b = rng.normal(size=(2, 100, 10))
    b[:, 0] += 0.08 * a[:, 0]
    alone = stats.pearsonr(a[:, 0], b[:, 0], alternative="greater").pvalue
    one, ten = (
        correlation_p_values(a[:, :k], b[:, :k], np.arange(100), cross_validated=False)
        for k in (1, 10)
    )
    assert 0.001 < alone < 0.1
    assert one[0] == pytest.approx(alone, rel=0.3)
    assert ten[0] == pytest.approx(1 - (1 - alone) ** 10, rel=0.3)


def test_groups_of_any_size_keep_the_level(rng, monkeypatch):
    monkeypatch.setattr("sae_jax.ops.inference._PERMUTATIONS", (99, 99))
    groups, rejected = np.arange(15).repeat(rng.integers(2, 20, 15)), 0
    for _ in range(200):
        a, b = rng.normal(size=(2, 15, 2))[:, groups] + 0.3 * rng.normal(size=(2, len(groups), 2))
        rejected += correlation_p_values(a, b, groups, cross_validated=False).min() <= 0.05
    assert 3 <= rejected <= 19
