import numpy as np
import pytest
from sklearn.datasets import make_circles
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

from sae_jax.estimators import SVM
from sae_jax.optimize.process import Status


@pytest.mark.parametrize("classes", [2, 10])
def test_it_matches_linear_svc(classes, digits):
    x, y = digits[0] / 16, digits[1] % classes
    ours = SVM(svm_c=0.5, folds=0, standardise=False).fit(x, y)
    theirs = LinearSVC(C=0.5, dual=False, tol=1e-10).fit(x, y)
    np.testing.assert_allclose(ours.decision_function(x), theirs.decision_function(x), atol=0.02)


def test_standardising_survives_a_large_offset_and_leaves_x_alone(views):
    x, y = views[0] / views[0].std(axis=0) + 1e9, views[1][:, 0] > -7
    before = x.copy()
    ours = SVM(svm_c=0.5, folds=0).fit(x, y)
    np.testing.assert_array_equal(x, before)
    theirs = make_pipeline(StandardScaler(), LinearSVC(C=0.5, dual=False, tol=1e-10)).fit(x, y)
    np.testing.assert_allclose(ours.decision_function(x), theirs.decision_function(x), atol=0.02)


@pytest.mark.parametrize("kernel", ["rbf", "poly"])
def test_a_kernel_agrees_with_svc_on_rows_sorted_by_class(kernel):
    x, y = make_circles(200, shuffle=False, noise=0.1, factor=0.4, random_state=0)
    new, _ = make_circles(400, noise=0.1, factor=0.4, random_state=1)
    ours = SVM(classifier=kernel, svm_c=10.0, gamma=1.0, folds=0, landmarks=60).fit(x, y)
    theirs = make_pipeline(StandardScaler(), SVC(kernel=kernel, C=10, gamma=0.5, coef0=1)).fit(x, y)
    # SVC has the plain hinge, so the boundaries are close but not equal.
    assert np.mean(ours.predict(new) == theirs.predict(new)) > 0.98


def test_c_and_gamma_are_chosen_when_unset():
    x, y = make_circles(200, noise=0.1, factor=0.4, random_state=0)
    model = SVM(classifier="rbf", landmarks=60).fit(x, y)
    assert model.validation_score_ > 0.95
    fixed = SVM(classifier="rbf", landmarks=60, svm_c=model.svm_c_, gamma=model.gamma_, folds=0)
    scores = fixed.fit(x, y).decision_function(x)
    np.testing.assert_allclose(model.decision_function(x), scores, atol=0.02)


def test_a_fit_that_stopped_short_warns():
    with pytest.warns(ConvergenceWarning, match="SVM stopped before it converged"):
        SVM()._accept(None, Status.UNCONVERGED)


@pytest.mark.parametrize("fault", ["units", "stray", "tail"])
def test_no_column_defeats_the_scaling(rng, fault):
    x = rng.normal(size=(1000, 4))
    y = x[:, 0] > 0
    x = {"units": x * [0.01, 5e4, 1, 1], "stray": x, "tail": np.exp(4 * x)}[fault]
    x[3, 0] = -9999 if fault == "stray" else x[3, 0]
    assert SVM(folds=2).fit(x[:800], y[:800]).score(x[800:], y[800:]) > 0.97
