"""Labels of any kind into class numbers."""

import unicodedata
from typing import Any

import numpy as np

from sae_jax.data.dataset import UNLABELLED
from sae_jax.errors import UsageError


def is_one_hot(y: np.ndarray) -> bool:
    if y.ndim != 2 or y.shape[1] < 2 or y.dtype.kind not in "biuf":
        return False
    return bool((y.sum(axis=1) == 1).all() and ((y == 0) | (y == 1)).all())


def could_be_labels(y: np.ndarray) -> bool:
    """Whether `y` reads as one class an example, rather than as measurements."""
    if y.ndim > 1 and y.shape[1:] != (1,):
        return is_one_hot(y)
    return y.dtype.kind != "f" or not _fractions(y).size


def number_classes(labels: np.ndarray) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Each example's class number, and the sorted labels. Empty text or NaN is no label."""
    if is_one_hot(labels):
        labels = labels.argmax(axis=1)
    if labels.shape[1:] not in ((), (1,)):
        raise UsageError(
            f"The labels have shape {labels.shape}, but there must be one for each example. "
            "If y is a second view, use the correlate or map study."
        )
    labels = labels.reshape(-1)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")

    if labels.dtype.kind == "U":
        # An accent has two spellings in Unicode, and macOS gives folder names the rarer one.
        spellings, which = np.unique(labels, return_inverse=True)
        labels = np.array([unicodedata.normalize("NFC", s).strip() for s in spellings], str)[which]
        known = labels != ""
    elif labels.dtype.kind == "f":
        known = ~np.isnan(np.asarray(labels, float))
        if (fractions := _fractions(labels)).size:
            raise UsageError(
                f"The labels are continuous (one is {fractions[0]:g}), but classes must be whole "
                "numbers or text. To predict a quantity, use the map study."
            )
    elif labels.dtype.kind in "biu":
        known = np.ones(len(labels), bool)
    else:
        raise UsageError(f"Labels must be whole numbers or text, but their type is {labels.dtype}.")

    values, inverse = np.unique(labels[known], return_inverse=True)
    numbers = np.full(len(labels), UNLABELLED, np.int32)
    numbers[known] = inverse
    return numbers, tuple(int(v) if isinstance(v, float) else v for v in values.tolist())


def _fractions(values: np.ndarray) -> np.ndarray:
    values = values[~np.isnan(values)]
    return values[np.isinf(values) | (values != np.round(values))]
