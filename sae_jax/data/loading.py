"""From a source to a `Dataset`: read the views, join them, and have them split."""

from dataclasses import replace

import numpy as np

from sae_jax.data import lazy, readers
from sae_jax.data.assembly import Examples
from sae_jax.data.dataset import UNLABELLED, Dataset, Inputs
from sae_jax.data.joining import check_shared_columns, join_views
from sae_jax.data.labels import are_classes
from sae_jax.data.readers.contents import Contents, Request
from sae_jax.data.readers.parts import without_index
from sae_jax.data.schemas import JoinedSchema, Schema, TableSchema
from sae_jax.data.source import Data, Picked, Source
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
    """Examples with class numbers.

    Missing splits are carved out first, and then `train_size` keeps the first training rows.
    `test_folds` above 1 cross-validates, and None does so if the data is small. With `shrink`,
    large images get a working size.
    """
    (contents,) = _read_views(Request(source, "labelled", shrink=shrink), most=1)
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
    contents.keep(rows := np.flatnonzero(~contents.blank | (numbers != UNLABELLED)))
    examples = Examples(source, [contents], numbers[rows], classes)
    return examples.split(Wanted(validation, train_size, test_folds))


def load_unlabelled(
    source: Source, *, validation: bool, test_folds: int | None = 1, images: bool = False
) -> Dataset:
    """Views without padding and without a few huge rows. Large ones are read later.

    A second view is a target, unless the views are given by name. With `images`, a
    three-dimensional array of floats is never taken for sequences.
    """
    request = Request(source, "unlabelled", wants_images=images)
    has_target = source.data2 is not None
    views = _read_views(request, has_target=has_target)
    if views[0].has_vectors_in_y:
        source, has_target = replace(source, data2=Picked(source.data, "y")), True  # type: ignore[arg-type]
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
    """Two views of each example, with a validation split. An image set gives its two halves.

    Gaps are filled in, except in a second view that is a target.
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
        views = _read_views(Request(source, "unlabelled" if screens else "first view"), most=1)
        examples = Examples(source, views, screens=screens)
    if numbers is not None:
        examples.labels = numbers.astype(np.int32)
        examples.classes = tuple(range(max(1, numbers.max() + 1)))
    return replace(examples, asks=False).split(Wanted(validation, test=False))


def read_inputs(source: Source | str, schema: Schema | None = None) -> Inputs:
    """Every example of any form that `--data` takes, in order, converted by a model's schema.

    Rows that are many are read and converted only as they are used.
    """
    source = source if isinstance(source, Source) else Source(source)
    if isinstance(schema, JoinedSchema):
        places = schema.places(source.inputs if source.views else source.data)
        requests = {name: Request(source, "inputs", schema.views[name]) for name in places}
        views = [readers.read(places[name], request) for name, request in requests.items()]
        join_views(views, has_target=False)
        x = lazy.beside(
            [_converted(*pair) for pair in zip(views, schema.views.values(), strict=True)]
        )
    else:
        views = _read_views(Request(source, "inputs", schema), most=1)
        x = _converted(views[0], schema)
    ids = views[0].row_ids if isinstance(x, lazy.Lazy) else np.asarray(views[0].row_ids)
    return Inputs(x, ids, np.asarray(ids).tolist() if views[0].id_kind == "file" else None)


def _converted(contents: Contents, schema: Schema | None) -> lazy.Array:
    coder = contents.table if contents.table and not contents.table.vector else None
    if coder:
        schema = schema or coder.fitted(np.asarray(contents.x)[~contents.blank], fills=True)
    x = contents.x
    if coder and isinstance(schema, TableSchema):
        # An empty row stays if it has an id, or if it keeps later rows in their places.
        is_row = ~contents.blank
        if schema.columns[0].fill is not None and contents.ids is not None:
            is_row |= np.asarray(contents.ids) != ""
        elif schema.columns[0].fill is not None:
            is_row = np.logical_or.accumulate(is_row[::-1])[::-1]
        contents.keep(np.flatnonzero(is_row))
        x = schema.encode(np.asarray(contents.x), coder)
    elif schema is not None and isinstance(stored := x, lazy.Lazy):
        # A row that cannot be converted is found now, and not after hours of work.
        first = schema.convert(lazy.widened(stored[np.array([contents.screen.has_gap.argmax()])]))
        shape, convert = (len(stored), *schema.shape), schema.convert
        x = lazy.Lazy(lambda rows: convert(lazy.widened(stored[rows])), shape, first.dtype)
    elif schema is not None:
        x = schema.convert(x)
    return x


def _read_views(
    request: Request, *, most: float = np.inf, has_target: bool = False
) -> list[Contents]:
    """Each view with the rows that all have. The first carries what is known of those."""
    source, sheet = request.source, None
    if len(places := [*source.inputs.values()]) > most:
        raise UsageError(
            f"This study takes {'two views' if most > 1 else 'one view'}, but {len(places)} are "
            "given. A second view is what only correlate, map and learn use."
        )
    if source.sheet is not None:
        from sae_jax.data.sheet import Sheet  # Arrays need no pyarrow.

        request = request._replace(sheet_ids=(sheet := Sheet(request)).ids)
    later = request if request.streams else request._replace(purpose="second view")
    views = [readers.read(data, later if k else request) for k, data in enumerate(places)]
    join_views(views, has_target=has_target)
    if request.purpose == "unlabelled" and views[0].y is not None and not views[0].table:
        views[0].header = [*views[0].header, "label"]  # A folder's name, or a named set's class.
    columns = [name for view in views for name in view.header]
    if sheet:
        sheet.describe(views[0])
    for flag, name in source.named_columns:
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
        Request(source, "first view"), most=2, has_target=has_target
    )
    if others:
        check_shared_columns(first, others[0], (*source.columns, *source.include))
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
        readers.read({"x": first.y}, Request(Source(decimal=source.decimal), "second view"))
    )
    join_views(views, has_target=has_target)
    return Examples(source, views, has_target=has_target)
