"""From scikit-learn's arguments to the data that the studies take."""

from typing import Any

import numpy as np
import numpy.typing as npt
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from sae_jax.data import Dataset, from_arrays
from sae_jax.errors import UsageError

FLOATS = [np.float64, np.float32]
"""A matrix of any other type becomes the first."""


def new_examples(estimator: Any, x: npt.ArrayLike, **checks: Any) -> np.ndarray:
    """Examples for a fitted estimator, checked against those that it was fitted on."""
    check_is_fitted(estimator)
    return validate_data(estimator, x, reset=False, **checks)


def number_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each example's class number. Every label is a class, -1 too."""
    check_classification_targets(y)
    classes, numbers = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise UsageError(f"y has one class, {classes[0]}. Give examples of at least two.")
    return classes, numbers


def without_labels(x: np.ndarray) -> Dataset:
    """All of `x` as shuffled training examples. A blank second view stands in for the labels."""
    return from_arrays(x, np.zeros(len(x)), paired=True, validation=False)
