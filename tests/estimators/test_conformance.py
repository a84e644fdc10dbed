"""scikit-learn's own checks. They fit many shapes, so each estimator runs its cheapest method."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from sae_jax.estimators import (
    CCA,
    SVM,
    Mapper,
    PatchFeatures,
    PretrainedClassifier,
    SparseAutoencoder,
)


@parametrize_with_checks(
    [
        SparseAutoencoder(hidden=3, solver="adam", iterations=5),
        # The checks' rows have any width, so each is read as an image one pixel high.
        PatchFeatures(
            image_shape=(1, -1), learner="random_patches", hidden=3, patches=20, normalise="none"
        ),
        SVM(svm_c=1.0, folds=0),
        PretrainedClassifier(
            method="mlp", layers=8, epochs=20, learning_rate=0.05, choose_epoch=False
        ),
        CCA(method="cca"),
        Mapper(method="ridge", ridge=1e-3),
    ]
)
@pytest.mark.slow
def test_estimator_checks(estimator, check):
    check(estimator)
