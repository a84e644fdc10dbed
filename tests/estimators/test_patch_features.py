import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from sae_jax.estimators import SVM, PatchFeatures

SMALL = PatchFeatures(hidden=16, patches=1000, iterations=20, precision="full")


@pytest.fixture(scope="module")
def images(digits):
    return (digits[0].reshape(-1, 8, 8) * 15).astype(np.uint8)


@pytest.fixture(scope="module")
def fitted(images):
    return clone(SMALL).fit(images)


def test_flat_rows_give_what_images_do(fitted, images):
    features = fitted.transform(images)
    assert features.shape == (300, 4 * 16) == (300, len(fitted.get_feature_names_out()))
    assert fitted.filters_.shape == (16, 4, 4, 1)
    flat = clone(SMALL).set_params(image_shape=(8, 8)).fit_transform(images.reshape(300, 64))
    np.testing.assert_array_equal(flat, features)


def test_pixels_of_colour_images_come_back_scaled():
    images = np.random.default_rng(0).integers(256, size=(4, 5, 6, 3), dtype=np.uint8)
    features = PatchFeatures(learner="pixels").fit_transform(images)
    np.testing.assert_allclose(features, images.reshape(4, -1) / 255, atol=1e-6)


def test_a_pipeline_is_searched_and_pickled(images, digits):
    pipeline = make_pipeline(clone(SMALL), SVM(svm_c=0.1, folds=0))
    halves = [(np.arange(200), np.arange(200, 300))]
    search = GridSearchCV(pipeline, {"svm__svm_c": [1e-6, 0.1]}, cv=halves, refit=False)
    search.fit(images, digits[1])
    assert search.best_params_ == {"svm__svm_c": 0.1}
    assert search.best_score_ > 0.85
    restored = pickle.loads(pickle.dumps(pipeline.fit(images[:200], digits[1][:200])))
    assert restored.score(images[200:], digits[1][200:]) == search.best_score_


@pytest.mark.parametrize(
    ("shape", "message"), [(None, "flat rows of 64"), (8, "flat rows of 64"), ((7, 7), "not fit")]
)
def test_flat_rows_need_their_shape(shape, message, digits):
    with pytest.raises(ValueError, match=message):
        PatchFeatures(image_shape=shape).fit(digits[0])


def test_images_of_another_form_are_refused(fitted, images):
    with pytest.raises(ValueError, match=r"shape \(n, 8, 8, 1\)"):
        fitted.transform(images[:, :, :7])
    with pytest.raises(ValueError, match="uint8"):
        fitted.transform(images / 255)
