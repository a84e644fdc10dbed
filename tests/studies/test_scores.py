"""Scores that find nothing where there is nothing, each beside its own baseline."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import sae_jax
from sae_jax.models.linear import logistic_path
from sae_jax.studies import study_named


@pytest.fixture
def table(rng):
    frame = pd.DataFrame(rng.normal(size=(1000, 4)), columns=list("abcd"))
    return frame.assign(label=np.where(frame.a > 0, "pos", "neg"))


def test_logistic_regression_is_scikit_learns(rng):
    x = rng.normal(size=(200, 5)) * [1, 2, 3, 0.1, 1] + 4
    y = np.argmax(x[:, :3] + rng.normal(size=(200, 3)), axis=1)
    peer = LogisticRegression(alpha=200 * 0.01, tol=1e-10, max_iter=9999).fit(x, y)
    np.testing.assert_allclose(logistic_path(x, y, 3)(0.01).kernel, peer.coef_.T, atol=0.01)


def test_each_trial_has_the_baseline_of_its_own_task(study, table):
    settings = {"method": "mlp", "layers": 4, "epochs": 2, "baseline": True}
    study("classify", table, **settings, scan={"labelled": [4]})
    run = study("classify", table, **settings, scan={"labelled": [600]})
    alone = study("classify", table, method="linear", scan={"labelled": [4, 600]}, out="linear")
    expected = [row["test_accuracy"] for row in alone.results]
    assert [row["baseline_test_accuracy"] for row in run.results] == expected
    assert expected[0] < expected[1]
    assert [row["selected"] for row in run.results] == [1, 1]


def test_a_trial_that_is_its_own_baseline_is_evaluated_once(study, monkeypatch, rng):
    correlate = study_named("correlate")
    monkeypatch.setattr(correlate, "describe", describe := mock.Mock(wraps=correlate.describe))
    views = tuple(rng.normal(size=(2, 100, 4)))
    run = study("correlate", views, method="cca", components=2, test_folds=1, baseline=True)
    assert describe.call_count == 1
    assert "It scores exactly as the baseline" in run.findings[0]
    assert sae_jax.load(run.folder / "models/baseline").settings.method == "cca"


def test_widths_of_a_code_do_not_compete(study, rng):
    views = tuple(rng.normal(size=(2, 100, 4)))
    run = study("correlate", views, method="cca", test_folds=1, scan={"components": [1, 2, 3]})
    assert [row["selected"] for row in run.results] == [1, 1, 1]
    assert not any("Extend" in finding for finding in run.findings)


def test_a_rare_class_with_no_signal_is_shown_to_be_no_better_than_the_majority(study, table):
    run = study("classify", table.assign(label=["rare"] * 10 + ["common"] * 990), method="linear")
    (row,) = run.results
    assert row["test_accuracy"] == row["majority_share"] == pytest.approx(0.99, abs=0.01)
    assert row["test_balanced_accuracy"] == 0.5
    assert any("not shown to be better" in finding for finding in run.findings)


def test_small_data_holds_every_row_out_and_trains_on_all(study, table, compilations):
    run = study("classify", table[:90], method="mlp", layers=7, epochs=20)
    stored, (row,) = np.load(run.folder / "models/best/predictions.npz"), run.results
    assert sorted(stored["ids"]) == list(range(1, 91))
    assert row["test_accuracy"] == np.mean(stored["predictions"] == table.label[stored["ids"] - 1])
    assert row["test_accuracy_low"] < row["test_accuracy"] <= row["test_accuracy_high"]
    assert row["training_labels"] == 90
    assert sum("fine_tune_advance" in name for name in compilations) == 1


def test_each_fold_chooses_its_own_setting_for_the_headline(study, rng):
    x, y = rng.normal(size=(60, 20)), rng.normal(size=(60, 1))
    run = study("map", (x, y), method="ridge", scan={"ridge": [0.3, 1.0, 3.0, 10.0]})
    results = [result for point in run.stored.points for result in point.results]
    winners = np.argmin([result["fold_scores"] for result in results], axis=0)
    assert len(set(winners)) > 1
    errors = []
    for fold, winner in enumerate(winners):
        stored = np.load(run.folder / f"models/{winner}/predictions.npz")
        rows = slice(12 * fold, 12 * fold + 12)
        errors.append((stored["predictions"][rows] - y[stored["ids"][rows] - 1]) ** 2)
    assert f"The test mse is {np.mean(errors):.4g} " in run.findings[0]


@pytest.mark.parametrize("related", [False, True])
def test_components_of_grouped_views_are_significant_only_if_related(study, rng, related):
    subject = np.repeat(np.arange(20), 30)
    a, b = (rng.normal(size=(20, 10))[subject] + 0.2 * rng.normal(size=(600, 10)) for _ in "ab")
    if related:
        b[:, 7] = a[:, 2] + 0.02 * rng.normal(size=600)
    a, b = (
        pd.DataFrame(v).add_prefix(name).assign(subject=subject)
        for name, v in zip("ab", (a, b), strict=True)
    )
    run = study("correlate", a, data2=b, method="cca", components=3)
    components, loadings = (
        pd.read_csv(run.folder / f"{name}.csv") for name in ("components", "loadings")
    )
    assert list(components.p_value < 0.05) == [related, False, False]
    assert components.correlation.sum() == pytest.approx(run.results[0]["test_correlation"])
    if related:
        assert set(zip(loadings.view[:2], loadings.column[:2], strict=True)) == {
            (0, "a2"),
            (1, "b7"),
        }


def test_seeds_that_change_nothing_claim_no_precision(study, rng):
    x = rng.normal(size=(40, 3))
    run = study(
        "correlate", (x, x + rng.normal(size=(40, 3))), method="cca", scan={"seed": range(3)}
    )
    assert "+-" not in str(run)
    assert run.results[0]["test_correlation_high"] - run.results[0]["test_correlation_low"] > 0.2


def test_a_baseline_that_fails_leaves_the_trial(study, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr("sae_jax.studies.map.regression.RidgePath", exhausted)
    run = study("map", method="mean", baseline=True)
    assert run.results[0]["status"] == "ok"
    assert (run.folder / "models/best/model.json").exists()
