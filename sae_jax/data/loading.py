"""From a source, or from arrays, to checked and split data."""

import dataclasses
from typing import Any

import numpy as np
import numpy.typing as npt

from sae_jax.data import forms, splits
from sae_jax.data.contents import Contents, Request
from sae_jax.data.dataset import UNLABELLED, Dataset, Split
from sae_jax.data.examples import as_examples, check_finite, halves
from sae_jax.data.fingerprint import fingerprint
from sae_jax.data.labels import could_be_labels, number_classes
from sae_jax.data.source import Source
from sae_jax.errors import UsageError


def load_labelled(source: Source, *, validation: bool, train_size: int | None = None) -> Dataset:
    """Examples with class numbers.

    Missing splits are carved out first, and then `train_size` keeps the first training rows.
    Without `validation`, that split has no rows and training keeps them.
    """
    if source.data2 is not None:
        raise UsageError("--data2 gives a second view, which only correlate and map use.")
    request = Request("labelled", source.label, source.decimal, source.height_width)
    contents = forms.read(source.data, request)
    if contents.y is None:
        raise UsageError(
            f"{source.data} has no labels. Put images in one folder for each class, or save an "
            ".npz file with the arrays x and y."
        )
    _check_same_length(contents.x, contents.y, "labels")
    numbers, classes = number_classes(contents.y)
    if contents.class_names is not None:
        classes = tuple(contents.class_names[label] for label in classes)
    elif classes[:2] == (-1, 0):
        contents.notes.append("The label -1 is read as a class. NaN or empty text means no label.")
    dataset = _split(contents, numbers, classes, name=source.data, test=True, validation=validation)
    return _limit_training(dataset, train_size)


def load_paired(source: Source, *, train_size: int | None = None) -> Dataset:
    """Two views of each example, with a validation split. An image set gives its two halves."""
    request = Request("paired", source.label, source.decimal, source.height_width)
    contents = forms.read(source.data, request)
    second = contents.y
    if source.data2 is not None:
        second = _read_second_file(source.data2, contents, request)
    elif contents.x.ndim == 4 and (second is None or could_be_labels(second)):
        second = None
        contents.notes.append("The two views are the left and right halves of each image.")
    elif second is None:
        raise UsageError(
            f"{source.data} holds one view. Give the other with --data2=FILE, or save both in an "
            ".npz file as x and y."
        )
    if second is not None:
        second = _as_view(second)
        _check_same_length(contents.x, second, "rows in the second view")
    dataset = _split(contents, second, (), name=source.data, test=True, validation=True)
    return _limit_training(dataset, train_size)


def from_arrays(x: npt.ArrayLike, y: npt.ArrayLike, *, paired: bool, validation: bool) -> Dataset:
    """Arrays in memory, checked, shuffled and split like a file, with an empty test split.

    `y` is the second view, or class numbers from 0 with `UNLABELLED` allowed. The validation
    split is left empty if there are too few rows to spare any. The arguments are not changed.
    """
    contents = Contents(as_examples(x).copy())
    target = np.array(y)
    classes: tuple[int, ...] = ()
    if paired:
        target = _as_view(target)
    elif target.ndim != 1 or target.dtype.kind not in "iu" or (target < UNLABELLED).any():
        raise UsageError(f"y must be class numbers from 0, or {UNLABELLED} for no label.")
    else:
        target = target.astype(np.int32)
        classes = tuple(range(max(1, target.max(initial=0) + 1)))
    _check_same_length(contents.x, target, "rows in y")
    return _split(contents, target, classes, name="arrays", test=False, validation=validation)


def _read_second_file(path: str, first: Contents, request: Request) -> np.ndarray:
    second = forms.read(path, dataclasses.replace(request, image_size=None, second_view=True))
    if first.test_size + first.validation_size + second.test_size + second.validation_size:
        raise UsageError(
            "--data2 pairs two files without splits, row by row. To give splits, save one .npz "
            "file with x_train, y_train, x_test and y_test."
        )
    first.notes += second.notes
    if "columns" in second.reading:
        first.reading["target_columns"] = second.reading["columns"]
    return second.x


def _as_view(y: np.ndarray) -> np.ndarray:
    if y.dtype.kind in "SU":
        raise UsageError("y holds text, but the second view must be numbers.")
    return as_examples(y[:, None] if y.ndim == 1 else y)


def _check_same_length(x: np.ndarray, y: np.ndarray, what: str) -> None:
    if y.shape[:1] != x.shape[:1]:
        raise UsageError(
            f"There are {len(x):,} examples but {len(np.atleast_1d(y)):,} {what}. "
            "The row counts must match, with row i of each describing the same example."
        )


def _split(
    contents: Contents,
    target: np.ndarray | None,
    classes: tuple[Any, ...],
    *,
    name: str,
    test: bool,
    validation: bool,
) -> Dataset:
    """Splits `contents.x` and `target` in place. Without a target, the views are image halves."""
    x, notes = contents.x, list(contents.notes)
    arrays = [x] if target is None else [x, target]
    for array, what in zip(arrays, ("The data", "The second view"), strict=False):
        check_finite(array, what)

    is_labelled = target is not None and target.ndim == 1
    strata = target if target is not None and is_labelled else np.zeros(len(x), np.int32)
    test_start = len(x) - contents.test_size
    given = splits.Rows(
        *np.split(np.arange(len(x)), [test_start - contents.validation_size, test_start])
    )
    kept_order = contents.kept_order
    if is_labelled:
        notes += _check_classes(strata, given.train, classes, published=kept_order is not None)
        if kept_order is not None and splits.is_sorted_by_class(strata[given.train]):
            kept_order = None
            notes.append("The training examples were sorted by class, so they are shuffled.")
    rows = splits.choose_rows(
        strata, given, shuffle=kept_order is None, test=test, validation=validation
    )
    if test and not (
        len(rows.train) and len(rows.test) and (len(rows.validation) or not validation)
    ):
        raise UsageError(
            f"{name} has too few examples ({np.count_nonzero(strata != UNLABELLED)} usable) to "
            "train on some and hold out others. Add examples"
            + (": each class needs several with labels." if is_labelled else ".")
        )
    notes += _carving_notes(given, rows, strata, shuffled=kept_order is None)

    identity = fingerprint(arrays, [classes, [len(part) for part in given]])
    order = np.concatenate(rows)
    for array in arrays:
        splits.reorder(array, order)
    edges = np.cumsum([len(rows.train), len(rows.validation)])
    views = halves(x) if target is None else (x, target)
    parts = map(Split, *(np.split(view, edges) for view in views))

    reading = {**contents.reading, "shape": list(x.shape[1:]), "dtype": x.dtype.name}
    if target is None:
        reading["halves"] = True
    description = {
        "source": name,
        "fingerprint": identity,
        "order": kept_order or ("fixed stratified shuffle" if is_labelled else "fixed shuffle"),
        "sizes": {split: len(part) for split, part in rows._asdict().items()},
        "notes": notes,
    }
    return Dataset(next(parts), next(parts), next(parts), classes, reading, description)


def _check_classes(
    numbers: np.ndarray, train: np.ndarray, classes: tuple[Any, ...], *, published: bool
) -> list[str]:
    """Raises if the labels cannot train a classifier, and returns notes on lesser faults."""
    trained = np.setdiff1d(numbers[train], [UNLABELLED])
    if len(trained) < 2:
        found = f"one class, {classes[trained[0]]!r}" if len(trained) else "no labels"
        raise UsageError(f"The training data has {found}. Give examples of at least two classes.")
    notes = []
    if (unseen := np.setdiff1d(numbers, [UNLABELLED, *trained])).size:
        fault = f"The class {classes[unseen[0]]!r} is held out but has no training example"
        if not published:
            raise UsageError(f"{fault}. Check its spelling, add some, or remove the class.")
        notes.append(f"{fault} ({len(unseen)} such classes in all).")
    if unlabelled := np.count_nonzero(numbers == UNLABELLED):
        notes.append(f"Examples with no label ({unlabelled:,}) are used only for training.")
    return notes


def _carving_notes(
    given: splits.Rows, rows: splits.Rows, strata: np.ndarray, *, shuffled: bool
) -> list[str]:
    which = "a fixed sample of {:,}" if shuffled else "the last {:,}"
    return [
        f"No {split} split was given, so {which.format(len(now))} training examples became one."
        for split, before, now in (
            ("test", given.test, rows.test),
            ("validation", given.validation, rows.validation),
        )
        if len(now) and (strata[before] == UNLABELLED).all()
    ]


def _limit_training(dataset: Dataset, size: int | None) -> Dataset:
    if size is None:
        return dataset
    available = len(dataset.train.x)
    if not 0 < size <= available:
        raise UsageError(
            f"--train_size={size} must be from 1 to {available}, the number of training examples "
            "once the other splits are set aside."
        )
    train = Split(dataset.train.x[:size], dataset.train.y[:size])
    if dataset.classes and len(np.setdiff1d(train.y, [UNLABELLED])) < 2:
        raise UsageError(f"--train_size={size} leaves fewer than two classes. Raise it.")
    description = {**dataset.description, "sizes": {**dataset.description["sizes"], "train": size}}
    return dataclasses.replace(dataset, train=train, description=description)
