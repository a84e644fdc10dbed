"""The `classify` study as a classifier."""

import dataclasses
from typing import Self

import numpy as np
import numpy.typing as npt
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array, check_consistent_length

from sae_jax.data import UNLABELLED, Dataset, Samples, Split, as_examples, from_arrays
from sae_jax.errors import UsageError
from sae_jax.estimators.base import PRETRAINING, Estimator, is_frame, number_labels, parameters
from sae_jax.optimize.process import recorded
from sae_jax.studies.classify.settings import ClassifySettings as Settings
from sae_jax.studies.classify.study import STUDY


def _with_unlabelled(data: Dataset, x: npt.ArrayLike, more: npt.ArrayLike) -> Dataset:
    """Append the rows of `more` to the training split, each in a group of its own."""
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
    """A semi-supervised classifier, which also learns from examples that have no label.

    It pre-trains a stack of denoising autoencoders and fine-tunes it on the labels, or trains a
    ladder network (Rasmus et al., 2015).

    These are the main parameters. `help()` lists them all, and the manual's Settings page describes
    them under `classify`. None means that the value is chosen from the data.

    Keyword Args:
        method (str | None): "stacked", "ladder", or without pre-training "mlp", "linear" or
            "sparse".
        layers (int | tuple[int, ...] | None): The widths of the hidden layers.
        pretrain_epochs (int | None): The number of passes over the data for each autoencoder.
        corruption (float | tuple[float, ...]): The share of an autoencoder's inputs set to 0.
        epochs (int | None): The number of passes that train the classifier.
        learning_rate (float | None): The peak learning rate.
        fallback (bool | None): Whether to keep logistic regression unless the network beats it on
            held-out rows. By default this is on if no parameter of the model is given.
        choose_epoch (bool): Whether to hold out a fifth of the labelled rows to choose the epoch.
        random_state (int | None): The seed of every random choice. None or a `RandomState` draws
            one.

    Attributes:
        classes_ (ndarray): The sorted labels.
        model_ (Model): The trained model. Its `features` gives the last hidden layer.
        history_ (dict): The classifier's training curves.
    """

    def fit(
        self,
        X: npt.ArrayLike,
        y: npt.ArrayLike,
        unlabelled: npt.ArrayLike | None = None,
        groups: npt.ArrayLike | None = None,
    ) -> Self:
        """Pre-train on all the examples, and train the classifier on those with labels.

        Args:
            X: The labelled examples, as a matrix, a data frame or images.
            y: Their labels. Every value is a class, even -1.
            unlabelled: Further examples in the same form, which have no label.
            groups: A value for each row of `X`. Rows that share one are held out together.

        Returns:
            The fitted estimator.
        """
        x, (classes, numbers) = self._training_examples(X), number_labels(y)
        check_consistent_length(x, numbers)
        holds_out = self._boolean("choose_epoch")
        data = from_arrays(x, numbers, paired=False, validation=holds_out, groups=groups)
        data = data if unlabelled is None else _with_unlabelled(data, x, unlabelled)
        data = dataclasses.replace(data, classes=tuple(classes.tolist()))
        result = self._fit_study(STUDY, self._settings(), data)
        self.classes_, self.history_ = classes, recorded(result.choices.history)
        return self

    def predict_proba(self, X: npt.ArrayLike) -> np.ndarray:
        """Compute the probability of each class.

        Args:
            X: Examples in the form of the training examples.

        Returns:
            An array of shape (n, classes), in the order of `classes_`.
        """
        x = self._new_examples(X)
        return self.model_.probabilities(x)

    def predict(self, X: npt.ArrayLike) -> np.ndarray:
        """Predict the most probable class.

        Args:
            X: Examples in the form of the training examples.

        Returns:
            A label for each example.
        """
        numbers = self.predict_proba(X).argmax(axis=1)
        return self.classes_[numbers]
