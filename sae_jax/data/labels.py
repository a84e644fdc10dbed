"""Labels of any kind into class numbers."""

import numpy as np

from sae_jax.data.dataset import UNLABELLED, Classes
from sae_jax.data.spelling import usual_spellings
from sae_jax.errors import UsageError


def are_classes(y: np.ndarray) -> bool:
    """Whether `y` is text, one-hot rows, or the numbers 0 to K - 1, rather than a quantity."""
    if y.shape[1:] not in ((), (1,)):
        return _is_one_hot(y)
    if y.dtype.kind not in "iuf":
        return True
    values = np.unique(y[~np.isnan(y)])
    return np.array_equal(values, np.arange(len(values)))


def number_classes(
    labels: np.ndarray, rows: np.ndarray, notes: list[str]
) -> tuple[np.ndarray, Classes]:
    """The class numbers of `labels[rows]`, and the sorted labels. Empty text or NaN is no label."""
    if _is_one_hot(labels):
        labels = labels.argmax(axis=1)
    if labels.shape[1:] not in ((), (1,)) or labels.dtype.kind not in "biufSU":
        raise UsageError(
            f"The labels are {labels.dtype} of shape {labels.shape}, but there must be one for "
            "each example, a whole number or text. For a second view, use correlate or map."
        )
    values, which = np.unique(labels.ravel(), return_inverse=True)
    counts = np.bincount(which := which[rows], minlength=len(values))
    if values.dtype.kind in "SU":
        texts = np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values
        values = np.array(usual_spellings(texts.tolist(), counts.tolist(), notes), str)
    known = values != "" if values.dtype.kind == "U" else ~np.isnan(values)
    classes = np.unique(values[known])
    if classes.dtype.kind == "f" and len(
        odd := classes[np.isinf(classes) | (classes != classes.round())]
    ):
        raise UsageError(
            f"The labels are continuous (one is {odd[0]:g}), but classes must be whole "
            "numbers or text. To predict a quantity, use the map study."
        )
    numbers = np.where(known, np.searchsorted(classes, values), UNLABELLED).astype(np.int32)
    return numbers[which], tuple(int(c) if isinstance(c, float) else c for c in classes.tolist())


def check_classes(trained: np.ndarray, classes: Classes, *, published: bool) -> list[str]:
    """Raises if these training labels cannot train a classifier; notes a lesser fault."""
    seen = np.bincount(trained[trained != UNLABELLED], minlength=len(classes)) > 0
    if seen.sum() < 2:
        found = f"one class, {classes[seen.argmax()]!r}" if seen.any() else "no labels"
        raise UsageError(f"The training data has {found}. Give examples of at least two classes.")
    if seen.all():
        return []
    fault = f"The class {classes[seen.argmin()]!r} is held out but has no training example"
    if not published:
        raise UsageError(f"{fault}. Check its spelling, add some, or remove the class.")
    return [f"{fault} ({np.sum(~seen)} such classes in all)."]


def _is_one_hot(y: np.ndarray) -> bool:
    if y.ndim != 2 or y.shape[1] < 2 or y.dtype.kind not in "biuf":
        return False
    return bool((y.sum(axis=1) == 1).all() and ((y == 0) | (y == 1)).all())
