"""The `classify` study as a classifier."""

import dataclasses
from typing import Self

import numpy as np
import numpy.typing as npt
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array, check_consistent_length

from sae_jax.data import UNLABELLED, Dataset, Samples, Split, as_examples, from_arrays
from sae_jax.errors import UsageError
from sae_jax.estimators.base import (
    PRETRAINING,
    Estimator,
    first_examples,
    is_frame,
    new_examples,
    number_labels,
    parameters,
)
from sae_jax.optimize.process import recorded
from sae_jax.studies import runner
from sae_jax.studies.classify.settings import ClassifySettings as Settings
from sae_jax.studies.classify.study import STUDY


def _with_unlabelled(data: Dataset, x: npt.ArrayLike, more: npt.ArrayLike) -> Dataset:
    if not is_frame(more):
        more = check_array(more, allow_nd=True, ensure_min_samples=0, input_name="unlabelled")
    if not is_frame(x):
        forms = [(a.shape[1:], a.dtype == np.uint8) for a in map(as_examples, (x, more))]
        if forms[0] != forms[1]:  # Bytes joined to floats would put pixels on two scales.
            raise UsageError(
                "X and unlabelled differ in shape or type. Give both in the same form."
            )
    rows, train = data.schemas[0].convert(more), data.train
    numbers = np.arange(len(rows)) + len(train.samples.groups)
    samples = Samples(
        np.arange(1, len(train.samples.groups) + len(rows) + 1),
        np.append(train.samples.groups, numbers.astype(np.int32)),
        np.pad(train.samples.labels, (0, len(rows)), constant_values=UNLABELLED),
    )
    train = Split(samples, train.numbers, train.views).joined(Split(samples, numbers, {"x": rows}))
    return dataclasses.replace(data, train=train)


@parameters(
    Settings, PRETRAINING, "method keep members bins loss smoothing penalise noise denoising"
)
class PretrainedClassifier(ClassifierMixin, Estimator[Settings]):
    """A network that learns from examples without labels as well as from those with them.

    `X` is a matrix, a data frame or images. After `fit`, `model_.features(X)` gives the last
    hidden layer, and `history_` has the classifier's learning curve.
    """

    def fit(
        self,
        X: npt.ArrayLike,
        y: npt.ArrayLike,
        unlabelled: npt.ArrayLike | None = None,
        groups: npt.ArrayLike | None = None,
    ) -> Self:
        """Every value in `y` is a class. Examples with no label go in `unlabelled`.

        Labelled rows that share a value of `groups` are held out together.
        """
        x, (classes, numbers) = first_examples(self, X, allow_nd=True), number_labels(y)
        check_consistent_length(x, numbers)
        holds_out = self._switch("choose_epoch")
        data = from_arrays(x, numbers, paired=False, validation=holds_out, groups=groups)
        data = data if unlabelled is None else _with_unlabelled(data, x, unlabelled)
        data = dataclasses.replace(data, classes=tuple(classes.tolist()))
        model, result = runner.fit(STUDY, self._settings(), data)
        self._accept(model.settings, result.status)
        self.classes_, self.model_ = classes, model
        self.history_ = recorded(result.choices.history)
        return self

    def predict_proba(self, X: npt.ArrayLike) -> np.ndarray:
        """The probability (n, classes) of each of `classes_`."""
        x = new_examples(self, X, allow_nd=True)
        return self.model_.probabilities(x)

    def predict(self, X: npt.ArrayLike) -> np.ndarray:
        numbers = self.predict_proba(X).argmax(axis=1)
        return self.classes_[numbers]
