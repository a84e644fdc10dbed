"""From scikit-learn's arguments to the data that the studies take.

Arrays get scikit-learn's checks. Data frames go to the schema whole, which matches them by name.
"""

import numpy as np
import numpy.typing as npt
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from sae_jax.errors import UsageError

FLOATS = [np.float64, np.float32]
"""A matrix of any other type becomes the first."""


def is_frame(x: object) -> bool:
    return hasattr(x, "columns")


def first_examples(estimator: BaseEstimator, x: npt.ArrayLike, **checks: object) -> npt.ArrayLike:
    return validate_data(estimator, x, skip_check_array=is_frame(x), **checks)


def new_examples(estimator: BaseEstimator, x: npt.ArrayLike, **checks: object) -> npt.ArrayLike:
    """Examples for a fitted estimator, checked against those that it was fitted on."""
    check_is_fitted(estimator)
    if is_frame(x) and hasattr(estimator, "feature_names_in_"):
        return x
    return validate_data(estimator, x, reset=False, **checks)


def _require(y: npt.ArrayLike | None) -> None:
    if y is None:
        raise UsageError("This estimator requires y to be passed, but the target y is None.")


def second_view(y: npt.ArrayLike) -> npt.ArrayLike:
    _require(y)
    if is_frame(y):
        return y
    return check_array(y, input_name="y", allow_nd=True, ensure_2d=False)


def number_labels(y: npt.ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each example's class number. Every label is a class, -1 too."""
    _require(y)
    labels = check_array(column_or_1d(y, warn=True), input_name="y", ensure_2d=False, dtype=None)
    check_classification_targets(labels)
    classes, numbers = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise UsageError(f"y has one class, {classes[0]}. Give examples of at least two.")
    return classes, numbers
