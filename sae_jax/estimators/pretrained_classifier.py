"""The `classify` study as a classifier."""

import dataclasses
from typing import Self

import numpy as np
import numpy.typing as npt
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array
from sklearn.utils.extmath import softmax
from sklearn.utils.validation import validate_data

from sae_jax.data import UNLABELLED, as_examples, from_arrays
from sae_jax.errors import UsageError
from sae_jax.estimators.base import Estimator
from sae_jax.estimators.fitting import in_python_terms
from sae_jax.estimators.inputs import new_examples, number_labels
from sae_jax.estimators.parameters import (
    CHOOSE_EPOCH,
    all_but,
    settings_of,
    switch,
    with_parameters,
)
from sae_jax.studies import STUDIES, runner
from sae_jax.studies.classify.settings import ClassifySettings
from sae_jax.studies.model import describe_view


@with_parameters(ClassifySettings, all_but(ClassifySettings), choose_epoch=CHOOSE_EPOCH)
class PretrainedClassifier(ClassifierMixin, Estimator):
    """A network that learns from examples without labels as well as from those with them.

    `X` is a matrix or images. After `fit`, `model_.features(X)` gives the last hidden layer, and
    `history_` has the classifier's learning curve.
    """

    @in_python_terms()
    def fit(
        self, X: npt.ArrayLike, y: npt.ArrayLike, unlabelled: npt.ArrayLike | None = None
    ) -> Self:
        """Every value in `y` is a class. Examples with no label go in `unlabelled`."""
        x, labels = validate_data(self, X, y, allow_nd=True)
        classes, numbers = number_labels(labels)
        if unlabelled is not None:
            x = self._followed_by(as_examples(x), unlabelled)
            numbers = np.pad(numbers, (0, len(x) - len(numbers)), constant_values=UNLABELLED)
        data = from_arrays(x, numbers, paired=False, validation=switch(self, "choose_epoch"))
        data = dataclasses.replace(data, classes=tuple(classes.tolist()))
        model, results = runner.fit(STUDIES["classify"], settings_of(self), data)
        self._accept(model.settings, results)
        self.classes_, self.model_, self.history_ = classes, model, results["network"]["history"]
        return self

    def predict_proba(self, X: npt.ArrayLike) -> np.ndarray:
        """The probability (n, classes) of each of `classes_`."""
        x = new_examples(self, X, allow_nd=True)
        return softmax(self.model_.scores(x).astype(np.float64))

    def predict(self, X: npt.ArrayLike) -> np.ndarray:
        numbers = self.predict_proba(X).argmax(axis=1)
        return self.classes_[numbers]

    def _followed_by(self, x: np.ndarray, unlabelled: npt.ArrayLike) -> np.ndarray:
        more = check_array(unlabelled, allow_nd=True, ensure_min_samples=0, input_name="unlabelled")
        more = as_examples(more)
        # Bytes joined to floats would put pixels on two scales.
        if describe_view(more) != describe_view(x):
            raise UsageError(
                f"An example in unlabelled is {more.dtype} of shape {more.shape[1:]}, but one in "
                f"X is {x.dtype} of shape {x.shape[1:]}. Give both in the same form."
            )
        # This compares the columns' names, where they have any.
        validate_data(self, unlabelled, reset=False, skip_check_array=True)
        return np.concatenate([x, more])
