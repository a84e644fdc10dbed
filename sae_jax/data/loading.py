"""From a source to a `Dataset`: read the views, join them, and have them split."""

import itertools
from dataclasses import replace

import numpy as np

from sae_jax.data import lazy, readers
from sae_jax.data.arrays import without_index
from sae_jax.data.assembly import Examples
from sae_jax.data.dataset import UNLABELLED, Dataset, NewExamples
from sae_jax.data.joining import SampleSheet, check_shared_columns, join_partial_views, join_views
from sae_jax.data.readers.contents import Contents, ReadRequest, are_classes
from sae_jax.data.schemas import JoinedSchema, Schema, TableSchema
from sae_jax.data.source import Data, SelectedArray, Source
from sae_jax.data.spelling import listed, name_key
from sae_jax.data.splitter import Wanted
from sae_jax.errors import UsageError


def load_labelled(
    source: Source,
    *,
    validation: bool,
    train_size: int | None = None,
    test_folds: int | None = 1,
    shrink: bool = False,
) -> Dataset:
    """Examples with class numbers. Named views are set side by side, and a sample may lack some.

    Missing splits are carved out first, and then `train_size` keeps the first training rows.
    `test_folds` above 1 cross-validates, and None does so if the data is small. With `shrink`,
    large images get a working size.
    """
    is_joined = bool(source.views) and not shrink
    request = ReadRequest(source, "labelled", shrink=shrink)
    contents, *_ = views = _read_views(request, most=np.inf if is_joined else 1, fewest=1)
    if contents.y is None and (contents.table or source.sheet is not None):
        fix = f"Pass --label=COLUMN: {listed([*contents.sheet] or contents.header)}"
        if contents.table and not (contents.table.named or contents.table.vector or contents.sheet):
            fix = f"Add a header, or pass one of --label=1 to --label={len(contents.header)}"
        raise UsageError(f"{source.name} needs a label column. {fix}.")
    if contents.y is None:
        raise UsageError(
            f"There are no labels in {source.name}. Put images in class folders, as "
            "CLASS/NAME.png, give the arrays x and y, or give a --sheet."
        )
    numbers, classes = contents.numbered_classes()
    is_blank = np.logical_and.reduce([view.blank for view in views])
    rows = np.flatnonzero(~is_blank | (numbers != UNLABELLED))
    for view in views:
        view.keep(rows)
    examples = Examples(source, views, numbers[rows], classes, side_by_side=is_joined)
    return examples.split(Wanted(validation, train_size, test_folds))


def load_unlabelled(
    source: Source, *, validation: bool, test_folds: int | None = 1, images: bool = False
) -> Dataset:
    """Views without padding and without a few huge rows. Large ones are read later.

    A second view is a target, unless the views are given by name. With `images`, a
    three-dimensional array of floats is never taken for sequences.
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
    examples = Examples(source, views, has_target=has_target, screens=True)
    return examples.split(Wanted(validation, None, test_folds))


def load_paired(
    source: Source,
    *,
    train_size: int | None = None,
    test_folds: int | None = 1,
    has_target: bool = True,
) -> Dataset:
    """Views of each example, with a validation split. An image set gives its two halves.

    Gaps are filled in, except in a second view that is a target. With no target there may be any
    number of views, of which a sample needs two.
    """
    examples = _paired(source, halves=True, has_target=has_target)
    return examples.split(Wanted(True, train_size, test_folds))


def from_arrays(
    x: Data,
    y: Data | None,
    *,
    paired: bool,
    validation: bool,
    groups: Data | None = None,
    has_target: bool = True,
    screens: bool = False,
) -> Dataset:
    """Arrays or data frames, paired row by row and split like a file, with an empty test split.

    `y` is the second view, or class numbers from 0 with `UNLABELLED` allowed, or None. The
    validation split is left empty if there are too few rows to spare any. With `screens`, rows
    are read as `load_unlabelled` reads them.
    """
    numbers = None if paired or y is None else np.asarray(y)
    if numbers is not None and (
        numbers.ndim != 1 or numbers.dtype.kind not in "iu" or (numbers < UNLABELLED).any()
    ):
        raise UsageError(f"y must be class numbers from 0, or {UNLABELLED} for no label.")
    source = Source({"x": without_index(x), "y": without_index(y), "groups": without_index(groups)})
    if paired and y is not None:
        examples = _paired(source, halves=False, has_target=has_target)
    else:
        views = _read_views(ReadRequest(source, "unlabelled" if screens else "first view"), most=1)
        examples = Examples(source, views, screens=screens)
    if numbers is not None:
        examples.labels = numbers.astype(np.int32)
        examples.classes = tuple(range(max(1, numbers.max() + 1)))
    return replace(examples, asks=False).split(Wanted(validation, test=False))


def read_inputs(source: Source | str, schema: Schema | None = None) -> NewExamples:
    """Every example of any form that `--data` takes, in order, converted by a model's schema.

    Rows that are many are read and converted only as they are used.
    """
    source = source if isinstance(source, Source) else Source(source)
    source = replace(source, confounds=getattr(schema, "confounds", ()))
    if isinstance(schema, JoinedSchema):
        places = schema.places(source.inputs if source.views else source.data)
        request = ReadRequest(replace(source, data="digits", views=places), "inputs", schema)
        first, *_ = views = _read_views(request, fewest=1 if schema.takes_any else None)
        parts = {}
        for name, view in zip(places, views, strict=True):
            view.sheet = first.sheet
            parts[name] = _converted(view, schema.views[name], is_joined=True)
        x = schema.beside(parts)
    else:
        (first,) = _read_views(ReadRequest(source, "inputs", schema), most=1)
        x = _converted(first, schema)
    ids = first.row_ids if isinstance(x, lazy.LazyArray) else np.asarray(first.row_ids)
    files = np.asarray(ids).tolist() if first.id_kind == "file" else None
    labels = np.take(*first.labels(), axis=0) if source.label and first.y is not None else None
    return NewExamples(
        x, ids, files, first.sheet, labels, first.groups.codes if first.groups else None
    )


def _converted(contents: Contents, schema: Schema | None, *, is_joined: bool = False) -> lazy.Array:
    """In a view that `is_joined` to others, a blank row is a sample that lacks it, and stays so."""
    coder = contents.table if contents.table and not contents.table.vector else None
    if coder:
        schema = schema or coder.fitted(np.asarray(contents.x)[~contents.blank], fills=True)
    x, is_absent = contents.x, contents.blank & is_joined
    if is_absent.any():
        x = np.where(is_absent[:, None], 0, np.asarray(x))
    if coder and isinstance(schema, TableSchema):
        # An empty row stays if it has an id, or if it keeps later rows in their places.
        is_row = ~contents.blank | is_joined
        if schema.columns[0].fill is not None and contents.ids is not None:
            is_row |= np.asarray(contents.ids) != ""
        elif schema.columns[0].fill is not None:
            is_row = np.logical_or.accumulate(is_row[::-1])[::-1]
        contents.keep(np.flatnonzero(is_row))
        x = schema.encode(np.asarray(x if is_joined else contents.x), coder)
        x = schema.adjusted(x, contents.sheet)
    elif schema is not None and isinstance(stored := x, lazy.LazyArray):

        def convert(rows: np.ndarray) -> np.ndarray:
            sheet = {name: cells[rows] for name, cells in contents.sheet.items()}
            return schema.convert(lazy.widened(stored[rows]), sheet)

        # A row that cannot be converted is found now, and not after hours of work.
        first = convert(np.array([contents.screen.has_gap.argmax()]))
        x = lazy.LazyArray(convert, (len(stored), *schema.shape), first.dtype)
    elif schema is not None:
        x = schema.convert(x, contents.sheet)
    return np.where(is_absent[:, None], np.nan, x) if is_absent.any() else x


def _read_views(
    request: ReadRequest,
    *,
    most: float = np.inf,
    has_target: bool = False,
    fewest: int | None = None,
) -> list[Contents]:
    """Each view with the rows that all have, or that `fewest` of them have. The first carries what
    is known of those."""
    source, sheet = request.source, None
    if len(places := source.inputs) > most:
        raise UsageError(
            f"This study takes {'two views' if most > 1 else 'one view'}, but {len(places)} are "
            "given. correlate, classify and learn take any number with --views."
        )
    if source.sheet is not None:
        request = request._replace(sheet_ids=(sheet := SampleSheet(request)).ids)
    views, schema = list[Contents](), request.schema
    for name, data in source.inputs.items():
        own = (
            request._replace(schema=schema.views[name])
            if isinstance(schema, JoinedSchema)
            else request
        )
        is_second = views and request.purpose == "first view"
        views.append(readers.read(data, own._replace(purpose="second view") if is_second else own))
    are_rows = all(view.x.ndim == 2 for view in views)
    if fewest and len(views) > fewest and are_rows:
        join_partial_views(views, fewest=fewest)
    else:
        join_views(views, has_target=has_target)
    if request.purpose == "unlabelled" and views[0].y is not None and not views[0].table:
        views[0].header = [*views[0].header, "label"]  # A folder's name, or a named set's class.
    columns = [name for view in views for name in view.header]
    if sheet:
        sheet.describe(views[0])
    for flag, name in source.named_columns:
        if flag == "confounds" and request.purpose == "inputs":
            continue  # The model asks for those itself.
        names = columns if flag in ("columns", "include") else [*columns, *views[0].header]
        if name_key(name) not in map(name_key, names):
            is_table = len(names) > 1 or views[0].table
            fix = f"It has {listed([*dict.fromkeys(names)])}."
            fix = fix if is_table else "It is not a table, so omit the flag."
            raise UsageError(f"--{flag}: {source.name} has no column {name!r}. {fix}")
    return views


def _paired(source: Source, *, halves: bool, has_target: bool) -> Examples:
    if has_target and source.label is not None and len(source.inputs) > 1:
        raise UsageError(
            "--label and a second view both say what to predict. Give one of them: --columns "
            "chooses among the second view's columns, and --sheet takes a label from another file."
        )
    first, *others = views = _read_views(
        ReadRequest(source, "first view"),
        most=2 if has_target else np.inf,
        has_target=has_target,
        fewest=2,
    )
    if others:
        for pair in itertools.combinations(views, 2):
            check_shared_columns(*pair, (*source.columns, *source.include))
        tables = [view.table.names for view in views if view.table and view.table.named]
        if (
            source.transpose is None
            and source.sheet is None
            and len(tables) > 1
            and tables[0] == tables[1]
        ):
            hint = "Both views have the same columns. If those are the samples, pass --transpose."
            first.notes += [hint] * (len(tables[0]) > 2)
        return Examples(source, views, has_target=has_target)
    has_y = "y" in first.header
    if first.x.ndim == 4 and halves and not (first.y is not None and source.label is not None):
        if not has_y or are_classes(first.labels()[0]):
            hint = " To predict y instead, pass --label=y." * has_y
            first.notes.append(f"The views are the left and right halves of each image.{hint}")
            return Examples(source, views, in_halves=True)
        first.notes.append("The second view is y. For the images' halves, save x without it.")
    if first.y is None:
        raise UsageError(
            f"There is one view in {source.name}. Give the other with --data2=FILE or "
            "--label=COLUMN, or save both in an .npz file as x and y."
        )
    views.append(
        readers.read({"x": first.y}, ReadRequest(Source(decimal=source.decimal), "second view"))
    )
    join_views(views, has_target=has_target)
    return Examples(source, views, has_target=has_target)
