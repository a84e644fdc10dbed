"""From a source, or from arrays, to checked and split data."""

import numpy as np

from sae_jax.data import forms
from sae_jax.data.assembly import Examples
from sae_jax.data.dataset import UNLABELLED, Dataset, Inputs
from sae_jax.data.forms.arrays import without_index
from sae_jax.data.forms.contents import TRAIN, Contents, Request
from sae_jax.data.labels import are_classes, number_classes
from sae_jax.data.pairing import pair
from sae_jax.data.schemas import Schema, TableSchema
from sae_jax.data.source import Data, Source, name_of
from sae_jax.data.spelling import listed, name_key
from sae_jax.data.splits import Wanted
from sae_jax.errors import UsageError


def load_labelled(
    source: Source, *, validation: bool, train_size: int | None = None, test_folds: int | None = 1
) -> Dataset:
    """Examples with class numbers.

    Missing splits are carved out first, and then `train_size` keeps the first training rows.
    `test_folds` above 1 cross-validates, and None does so if the data is small.
    """
    contents = _read_one_view(Request(source, "labelled"))
    if contents.y is None and contents.table:
        fix = f"Pass --label=COLUMN: {listed(contents.header)}"
        if not contents.table.named:
            fix = f"Add a header, or pass one of --label=1 to --label={len(contents.header)}"
        raise UsageError(f"{name_of(source.data)} needs a label column. {fix}.")
    if contents.y is None:
        raise UsageError(
            f"There are no labels in {name_of(source.data)}. Put images in class folders, as "
            "CLASS/NAME.png, or give the arrays x and y."
        )
    numbers, classes = number_classes(*contents.labels(), contents.notes)
    if contents.class_names is not None:
        classes = tuple(contents.class_names[int(label)] for label in classes)
    elif classes[:2] == (-1, 0):
        contents.notes.append("The label -1 is read as a class. NaN or empty text means no label.")
    contents.keep(rows := np.flatnonzero(~contents.blank | (numbers != UNLABELLED)))
    examples = Examples(source, [contents], numbers[rows], classes)
    return examples.split(Wanted(validation, train_size, test_folds))


def load_unlabelled(source: Source, *, validation: bool, test_folds: int | None = 1) -> Dataset:
    """One view, whose `y` is all `UNLABELLED`."""
    contents = _read_one_view(Request(source, "unlabelled"))
    contents.keep(np.flatnonzero(~contents.blank))
    return Examples(source, [contents]).split(Wanted(validation, None, test_folds))


def load_paired(
    source: Source, *, train_size: int | None = None, test_folds: int | None = 1
) -> Dataset:
    """Two views of each example, with a validation split. An image set gives its two halves."""
    return _read_two_views(source, halves=True).split(Wanted(True, train_size, test_folds))


def from_arrays(
    x: Data, y: Data | None, *, paired: bool, validation: bool, groups: Data | None = None
) -> Dataset:
    """Arrays or data frames, paired row by row and split like a file, with an empty test split.

    `y` is the second view, or class numbers from 0 with `UNLABELLED` allowed, or None. The
    validation split is left empty if there are too few rows to spare any.
    """
    numbers = None if paired or y is None else np.asarray(y)
    if numbers is not None and (
        numbers.ndim != 1 or numbers.dtype.kind not in "iu" or (numbers < UNLABELLED).any()
    ):
        raise UsageError(f"y must be class numbers from 0, or {UNLABELLED} for no label.")
    source = Source({"x": without_index(x), "y": without_index(y), "groups": without_index(groups)})
    if paired and y is not None:
        examples = _read_two_views(source, halves=False)
    else:
        examples = Examples(source, [forms.read(source.data, Request(source, "first view"))])
    if numbers is not None:
        examples.numbers = numbers.astype(np.int32)
        examples.classes = tuple(range(max(1, numbers.max() + 1)))
    return examples.split(Wanted(validation, test=False))


def read_inputs(source: Source | str, schema: Schema | None = None) -> Inputs:
    """Every example of any form that `--data` takes, in order, converted by a model's schema."""
    source = source if isinstance(source, Source) else Source(source)
    contents = _read_one_view(Request(source, "inputs", schema))
    if coder := contents.table:
        schema = schema or coder.fitted(contents.x[~contents.blank], fills=True)
    if coder and isinstance(schema, TableSchema):
        # An empty row stays if it has an id, or if it keeps later rows in their places.
        is_row = ~contents.blank
        if schema.columns[0].fill is not None and contents.ids is not None:
            is_row |= contents.ids != ""
        elif schema.columns[0].fill is not None:
            is_row = np.logical_or.accumulate(is_row[::-1])[::-1]
        contents.keep(np.flatnonzero(is_row))
        x = schema.encode(contents.x, coder)
    else:
        x = contents.x if schema is None else schema.convert(contents.x)
    ids = contents.row_ids
    return Inputs(x, ids, ids.tolist() if contents.id_kind == "file" else None)


def _read_one_view(request: Request) -> Contents:
    if request.source.data2 is not None:
        raise UsageError("--data2 gives a second view, which only correlate and map use.")
    contents = forms.read(request.source.data, request)
    _check_names(request.source, contents)
    return contents


def _read_two_views(source: Source, *, halves: bool) -> Examples:
    first = forms.read(source.data, Request(source, "first view"))
    if source.data2 is not None:
        second = forms.read(source.data2, Request(source, "second view"))
        _check_names(source, first, second)
        if (first.given_splits != TRAIN).any() or (second.given_splits != TRAIN).any():
            raise UsageError(
                "--data2 pairs two files without splits. To give splits, save one .npz file with "
                "x_train, y_train, x_test and y_test."
            )
    else:
        _check_names(source, first)
        is_target = not halves or ("y" in first.header and source.label is not None)
        if first.x.ndim == 4 and not is_target:
            if "y" not in first.header or are_classes(first.labels()[0]):
                hint = " To predict y instead, pass --label=y." * ("y" in first.header)
                first.notes.append(f"The views are the left and right halves of each image.{hint}")
                return Examples(source, [first], in_halves=True)
            first.notes.append("The second view is y. For the images' halves, save x without it.")
        if first.y is None:
            raise UsageError(
                f"There is one view in {name_of(source.data)}. Give the other with --data2=FILE "
                "or --label=COLUMN, or save both in an .npz file as x and y."
            )
        second = forms.read({"x": first.y}, Request(Source(decimal=source.decimal), "second view"))
    pair(first, second)
    return Examples(source, [first, second])


def _check_names(source: Source, *views: Contents) -> None:
    names = [name for view in views for name in view.header]
    known = set(map(name_key, names))
    for flag, name in source.named_columns:
        if name_key(name) not in known:
            fix = f"It has {listed(names)}." if names else "It is not a table, so omit the flag."
            raise UsageError(f"--{flag}: {name_of(source.data)} has no column {name!r}. {fix}")
