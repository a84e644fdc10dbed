import numpy as np
import pytest
from sklearn.base import clone

from sae_jax.estimators import PretrainedClassifier

STACKED = PretrainedClassifier(layers=32, epochs=40, pretrain_epochs=10, learning_rate=0.01)


def test_unlabelled_rows_train_and_minus_one_stays_a_class(digits):
    x, y = digits[0], digits[1] - 1
    model = clone(STACKED).fit(x[:100], y[:100], unlabelled=x[100:200])
    assert list(model.classes_) == list(range(-1, 9))
    assert model.score(x[200:], y[200:]) > 0.7
    assert set(model.predict(x[200:][y[200:] == -1])) == {-1}
    np.testing.assert_array_equal(model.model_.predict(x), model.predict(x))

    other = clone(STACKED).fit(x[:100], y[:100], unlabelled=x[200:])
    assert np.abs(other.predict_proba(x) - model.predict_proba(x)).max() > 0.01


@pytest.mark.slow
def test_a_ladder_takes_images_and_text_labels(digits):
    images, y = digits[0].reshape(-1, 8, 8), np.where(digits[1] < 5, "low", "high")
    model = PretrainedClassifier(
        method="ladder", layers=32, epochs=40, learning_rate=0.02, denoising=1.0, choose_epoch=False
    ).fit(images[:200], y[:200])
    assert model.settings_.labelled == 200
    assert model.score(images[200:], y[200:]) > 0.75
    assert model.model_.features(images).shape == (300, 32)


def test_unlabelled_rows_of_another_form_are_refused(digits):
    images = digits[0].reshape(-1, 8, 8).astype(np.uint8)
    for more in (images / 255, images[:, :7]):
        with pytest.raises(ValueError, match="Give both in the same form"):
            clone(STACKED).fit(images, digits[1], unlabelled=more)
