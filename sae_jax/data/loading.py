"""The entry points: each reads a source's views, joins them, and has them split."""

import itertools
from dataclasses import replace

import numpy as np

from sae_jax.data import lazy, readers
from sae_jax.data.arrays import without_index
from sae_jax.data.assembly import JoinedViews
from sae_jax.data.dataset import UNLABELLED, Dataset, NewExamples
from sae_jax.data.joining import SampleSheet, check_shared_columns, join_partial_views, join_views
from sae_jax.data.readers.raw_view import RawView, ReadRequest, are_classes
from sae_jax.data.schemas import JoinedSchema, Schema, TableSchema
from sae_jax.data.source import Data, SelectedArray, Source
from sae_jax.data.spelling import listed, name_key
from sae_jax.data.splitter import SplitConfig
from sae_jax.errors import UsageError


def load_labelled(
    source: Source,
    *,
    validation: bool,
    train_size: int | None = None,
    test_folds: int | None = 1,
    shrink: bool = False,
) -> Dataset:
    """Loads examples with class labels, and splits them.

    Splits that the data gives are kept, and missing ones are held out from the training examples.
    Several named views are set side by side as one, and a sample may lack some of them.

    Args:
        source: Where the data is, and how to read it.
        validation: Whether to hold out a validation split.
        train_size: How many training examples to keep, once the other splits are held out.
        test_folds: The number of folds for cross-validation. 1 holds out a single test split, and
            None cross-validates only if the data is small.
        shrink: Whether large images are reduced to about 64 x 64 pixels.

    Returns:
        A data set with the splits `train`, `validation` and `test`. Each has examples `x` and class
        numbers `y`, which index the data set's `classes`. An unlabelled example has -1.

    Raises:
        UsageError: If the data cannot be read, has no labels, or is too small to split.
    """
    is_joined = bool(source.views) and not shrink
    request = ReadRequest(source, "labelled", shrink=shrink)
    first, *_ = views = _read_views(request, most=np.inf if is_joined else 1, minimum=1)
    if first.y is None and (first.schema or source.sheet is not None):
        fix = f"Pass --label=COLUMN: {listed([*first.sheet] or first.column_names)}"
        if first.schema and not (first.schema.named or first.schema.vector or first.sheet):
            fix = f"Add a header, or pass one of --label=1 to --label={len(first.column_names)}"
        raise UsageError(f"{source.name} needs a label column. {fix}.")
    if first.y is None:
        raise UsageError(
            f"There are no labels in {source.name}. Put images in class folders, as "
            "CLASS/NAME.png, give the arrays x and y, or give a --sheet."
        )
    numbers, classes = first.encode_labels()
    is_blank = np.logical_and.reduce([view.is_blank for view in views])
    rows = np.flatnonzero(~is_blank | (numbers != UNLABELLED))
    for view in views:
        view.keep_rows(rows)
    joined = JoinedViews(source, views, numbers[rows], classes, side_by_side=is_joined)
    return joined.to_dataset(SplitConfig(validation, train_size, test_folds))


def load_unlabelled(
    source: Source, *, validation: bool, test_folds: int | None = 1, images: bool = False
) -> Dataset:
    """Loads examples for dictionary learning, without padding rows or a few huge rows.

    A large view stays in its files. A second view is a target, unless the views are named.

    Args:
        source: Where the data is, and how to read it.
        validation: Whether to hold out a validation split.
        test_folds: As in `load_labelled`.
        images: Whether a three-dimensional array of floats is always images, and never sequences.
    """
    request = ReadRequest(source, "unlabelled", wants_images=images)
    has_target = source.data2 is not None
    views = _read_views(request, has_target=has_target)
    if views[0].has_vectors_in_y:
        source, has_target = replace(source, data2=SelectedArray(source.data, "y")), True  # type: ignore[arg-type]
        views.append(readers.read(source.data2, request._replace(source=source)))
        join_views(views, has_target=True)
        views[0].notes.append("The target is y. To learn from x alone, pass --columns=x.")
    if len(views) > 1 and any(view.x.ndim != 2 for view in views):
        raise UsageError(
            "A transcoder or a crosscoder takes rows, and not images. Save each view with the "
            "shape (n, values), or harvest a model's activations on the images."
        )
    joined = JoinedViews(source, views, has_target=has_target, drops_outliers=True)
    return joined.to_dataset(SplitConfig(validation, None, test_folds))


def load_paired(
    source: Source,
    *,
    train_size: int | None = None,
    test_folds: int | None = 1,
    has_target: bool = True,
) -> Dataset:
    """Loads several views of each example, with a validation split. Images give their two halves.

    Args:
        source: Where the data is, and how to read it.
        train_size: As in `load_labelled`.
        test_folds: As in `load_labelled`.
        has_target: Whether the second view is to be predicted, so that its gaps cannot be filled.
            If not, there may be any number of views, of which a sample needs two.
    """
    joined = _read_paired(source, halves=True, has_target=has_target)
    return joined.to_dataset(SplitConfig(True, train_size, test_folds))


def from_arrays(
    x: Data,
    y: Data | None,
    *,
    paired: bool,
    validation: bool,
    groups: Data | None = None,
    has_target: bool = True,
    drops_outliers: bool = False,
) -> Dataset:
    """Splits arrays or data frames as a file would be split, but with an empty test split.

    Args:
        x: The examples.
        y: The second view, or class numbers from 0 with `UNLABELLED` allowed, or None.
        paired: Whether `y` is a second view. Rows are paired in order.
        validation: Whether to hold out a validation split, if there are enough rows for one.
        groups: A value for each row. Rows that share it stay in one split.
        has_target: As in `load_paired`.
        screens: Whether padding and huge rows are left out, as in `load_unlabelled`.
    """
    numbers = None if paired or y is None else np.asarray(y)
    if numbers is not None and (
        numbers.ndim != 1 or numbers.dtype.kind not in "iu" or (numbers < UNLABELLED).any()
    ):
        raise UsageError(f"y must be class numbers from 0, or {UNLABELLED} for no label.")
    source = Source({"x": without_index(x), "y": without_index(y), "groups": without_index(groups)})
    if paired and y is not None:
        joined = _read_paired(source, halves=False, has_target=has_target)
    else:
        views = _read_views(
            ReadRequest(source, "unlabelled" if drops_outliers else "first view"), most=1
        )
        joined = JoinedViews(source, views, drops_outliers=drops_outliers)
    if numbers is not None:
        joined.labels = numbers.astype(np.int32)
        joined.classes = tuple(range(max(1, numbers.max() + 1)))
    return replace(joined, strict=False).to_dataset(SplitConfig(validation, test=False))


def read_inputs(source: Source | str, schema: Schema | None = None) -> NewExamples:
    """Reads every example in the input's order, and converts it with a model's `schema`.

    A large input is read and converted only as its rows are used.
    """
    source = source if isinstance(source, Source) else Source(source)
    source = replace(source, confounds=getattr(schema, "confounds", ()))
    if isinstance(schema, JoinedSchema):
        places = schema.places(source.inputs if source.views else source.data)
        request = ReadRequest(replace(source, data="digits", views=places), "inputs", schema)
        first, *_ = views = _read_views(request, minimum=1 if schema.takes_any else None)
        parts = {}
        for name, view in zip(places, views, strict=True):
            view.sheet = first.sheet
            parts[name] = _convert(view, schema.views[name], is_joined=True)
        x = schema.beside(parts)
    else:
        (first,) = _read_views(ReadRequest(source, "inputs", schema), most=1)
        x = _convert(first, schema)
    ids = first.row_ids if isinstance(x, lazy.LazyArray) else np.asarray(first.row_ids)
    files = np.asarray(ids).tolist() if first.id_kind == "file" else None
    labels = np.take(*first.labels(), axis=0) if source.label and first.y is not None else None
    groups = first.groups.codes if first.groups else None
    return NewExamples(x, ids, files, first.sheet, labels, groups)


def _convert(view: RawView, schema: Schema | None, *, is_joined: bool = False) -> lazy.Array:
    """Converts a view's rows to a model's features.

    If the view `is_joined` to others, a blank row is a sample that lacks the view, and becomes NaN.
    """
    coding = view.schema if view.schema and not view.schema.vector else None
    if coding:
        schema = schema or coding.fitted(np.asarray(view.x)[~view.is_blank], fills=True)
    x, is_absent = view.x, view.is_blank & is_joined
    if is_absent.any():
        x = np.where(is_absent[:, None], 0, np.asarray(x))
    if coding and isinstance(schema, TableSchema):
        # An empty row stays if it has an id, or if it keeps later rows in their places.
        is_row = ~view.is_blank | is_joined
        if schema.columns[0].fill is not None and view.ids is not None:
            is_row |= np.asarray(view.ids) != ""
        elif schema.columns[0].fill is not None:
            is_row = np.logical_or.accumulate(is_row[::-1])[::-1]
        view.keep_rows(np.flatnonzero(is_row))
        x = schema.encode(np.asarray(x if is_joined else view.x), coding)
        x = schema.adjusted(x, view.sheet)
    elif schema is not None and isinstance(stored := x, lazy.LazyArray):

        def convert(rows: np.ndarray) -> np.ndarray:
            sheet = {name: cells[rows] for name, cells in view.sheet.items()}
            return schema.convert(lazy.widened(stored[rows]), sheet)

        # A row with a gap is tried first, so that an error comes now and not after hours of work.
        first = convert(np.array([view.stats.has_gap.argmax()]))
        x = lazy.LazyArray(convert, (len(stored), *schema.shape), first.dtype)
    elif schema is not None:
        x = schema.convert(x, view.sheet)
    return np.where(is_absent[:, None], np.nan, x) if is_absent.any() else x


def _read_views(
    request: ReadRequest,
    *,
    most: float = np.inf,
    has_target: bool = False,
    minimum: int | None = None,
) -> list[RawView]:
    """Reads and joins the views, of which there may be `most`. The first gets all the metadata.

    A sample is kept if it has every view or, where `minimum` is given, that many views.
    """
    source, sheet = request.source, None
    if len(places := source.inputs) > most:
        raise UsageError(
            f"This study takes {'two views' if most > 1 else 'one view'}, but {len(places)} are "
            "given. correlate, classify and learn take any number with --views."
        )
    if source.sheet is not None:
        sheet = SampleSheet(request)
        request = request._replace(sheet_ids=sheet.ids)
    views, schema, own = list[RawView](), request.schema, request
    for name, data in source.inputs.items():
        if isinstance(schema, JoinedSchema):
            own = own._replace(schema=schema.views[name])
        views.append(readers.read(data, own))
        if request.purpose == "first view":
            own = own._replace(purpose="second view")
    are_rows = all(view.x.ndim == 2 for view in views)
    if minimum and len(views) > minimum and are_rows:
        join_partial_views(views, minimum=minimum)
    else:
        join_views(views, has_target=has_target)
    if request.purpose == "unlabelled" and views[0].y is not None and not views[0].schema:
        # `--label=label` then selects the folders' names, or the classes of a named set.
        views[0].column_names = [*views[0].column_names, "label"]
    columns = [name for view in views for name in view.column_names]
    if sheet:
        sheet.annotate(views[0])
    for flag, name in source.named_columns:
        if flag == "confounds" and request.purpose == "inputs":
            continue  # The model asks for those itself.
        names = columns if flag in ("columns", "include") else [*columns, *views[0].column_names]
        if name_key(name) not in map(name_key, names):
            is_table = len(names) > 1 or views[0].schema
            fix = f"It has {listed([*dict.fromkeys(names)])}."
            fix = fix if is_table else "It is not a table, so omit the flag."
            raise UsageError(f"--{flag}: {source.name} has no column {name!r}. {fix}")
    return views


def _read_paired(source: Source, *, halves: bool, has_target: bool) -> JoinedViews:
    """Reads several views. A lone view is paired with its `y`, or cut into `halves`."""
    if has_target and source.label is not None and len(source.inputs) > 1:
        raise UsageError(
            "--label and a second view both say what to predict. Give one of them: --columns "
            "chooses among the second view's columns, and --sheet takes a label from another file."
        )
    first, *others = views = _read_views(
        ReadRequest(source, "first view"),
        most=2 if has_target else np.inf,
        has_target=has_target,
        minimum=2,
    )
    if others:
        for pair in itertools.combinations(views, 2):
            check_shared_columns(*pair, (*source.columns, *source.include))
        tables = [view.schema.names for view in views if view.schema and view.schema.named]
        are_alike = len(tables) > 1 and tables[0] == tables[1] and len(tables[0]) > 2
        if are_alike and source.transpose is None and source.sheet is None:
            hint = "Both views have the same columns. If those are the samples, pass --transpose."
            first.notes.append(hint)
        return JoinedViews(source, views, has_target=has_target)
    has_y = "y" in first.column_names
    if first.x.ndim == 4 and halves and not (first.y is not None and source.label is not None):
        if not has_y or are_classes(first.labels()[0]):
            hint = " To predict y instead, pass --label=y." * has_y
            first.notes.append(f"The views are the left and right halves of each image.{hint}")
            return JoinedViews(source, views, in_halves=True)
        first.notes.append("The second view is y. For the images' halves, save x without it.")
    if first.y is None:
        raise UsageError(
            f"There is one view in {source.name}. Give the other with --data2=FILE or "
            "--label=COLUMN, or save both in an .npz file as x and y."
        )
    request = ReadRequest(Source(decimal=source.decimal), "second view")
    views.append(readers.read({"x": first.y}, request))
    join_views(views, has_target=has_target)
    return JoinedViews(source, views, has_target=has_target)
