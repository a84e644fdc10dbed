"""Joins named arrays and tables, from files or from memory, end to end as one view."""

import re
from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from sae_jax.data import lazy
from sae_jax.data.arrays import as_examples, example_type, is_reordered, is_tabular, without_index
from sae_jax.data.groups import Groups
from sae_jax.data.lazy import Array
from sae_jax.data.readers import roles
from sae_jax.data.readers.raw_view import SPLIT_NAMES, TRAIN, RawView, ReadRequest, Values
from sae_jax.data.schemas import TableSchema
from sae_jax.data.spelling import listed
from sae_jax.errors import UsageError

if TYPE_CHECKING:
    from sae_jax.data.tables.table import Table

MOST_LOADED_VALUES = 2**26
"""A view with more values stays in its files, if the study can read it from there."""
_NAME_AND_SPLIT = re.compile(rf"(?is)(.*?)(?:_({'|'.join(SPLIT_NAMES)}))?")
USUAL_NAMES = re.compile(rf"(?i)(x|y|groups|ids)(?:_({'|'.join(SPLIT_NAMES)}))?")
SEQUENCES_NOTE = (
    "Each record is a sequence of rows, and stays in one split. If they are images, save them "
    "with the shape (n, height, width, 1)."
)
_IN_MEMORY = "The data"
_SMOOTH = 0.85
"""In an image, neighbouring pixels differ by less than this fraction of what distant ones do."""


class DataPart(NamedTuple):
    """The data of one split in one file or one Python object."""

    name: str
    split: int
    key: str
    """The name of the array or the column that holds the examples."""
    blocks: list[Array]
    """The examples, unless they are the columns of `table`."""
    lengths: np.ndarray | None
    """The rows in each record, where records are sequences."""
    table: Table | None
    others: Mapping[str, object]
    """The other arrays, by their names without the split's."""
    place: str = ""
    """The file's path within its folder of shards."""

    @property
    def records(self) -> int:
        if self.lengths is not None:
            return len(self.lengths)
        return sum(map(len, self.blocks)) if self.table is None else len(self.table)


def read(data: object, request: ReadRequest) -> RawView:
    """Reads data that is in memory. It is copied, and never changed."""
    if isinstance(data, tuple) and len(data) == 2:
        data = {"x": data[0], "y": data[1]}
    named = data if isinstance(data, Mapping) else {"x": data}
    arrays = {str(key): _as_array(raw) for key, raw in named.items() if raw is not None}
    return concatenate(from_named_arrays(arrays, _IN_MEMORY, request), _IN_MEMORY, request)


def _as_array(raw: object) -> object:
    if is_tabular(raw):
        return raw
    try:
        array = np.asarray(raw)
    except ValueError as error:
        raise UsageError(f"The examples must all have one shape: {error}") from error
    return np.array(raw, object) if array.dtype.kind == "U" else array  # None stays missing.


def from_named_arrays(
    arrays: Mapping[str, object], what: str, request: ReadRequest
) -> list[DataPart]:
    """Sorts arrays that are named as in an .npz file into one part for each split."""
    found: dict[int, dict[str, str]] = {}
    for key in arrays:
        name, ending = _NAME_AND_SPLIT.fullmatch(key).groups("train")  # type: ignore[union-attr]
        name = name.lower() if USUAL_NAMES.fullmatch(name) else name
        keys = found.setdefault(SPLIT_NAMES[ending.lower()], {})
        if (other := keys.setdefault(name, key)) != key:
            raise UsageError(f"{what} has both {other} and {key}. Remove one.")
    kinds = {name: arrays[key] for keys in found.values() for name, key in keys.items()}
    floats = [name for name, array in kinds.items() if _are_float_vectors(array)]
    chosen = [name for name in (*request.wanted_columns, "x") if name in kinds][:1] or floats
    if len(chosen) != 1:
        raise UsageError(
            f"{what} holds {listed([*arrays]) or 'nothing'}. Name its arrays x and y, or x_train "
            "and y_train with an optional x_test and y_test, or name one with --columns."
        )
    parts = []
    for split, keys in found.items():
        others = {name: arrays[key] for name, key in keys.items()}
        if (x := others.pop(chosen[0], None)) is None:
            continue
        for kind in {"y", "groups", "ids"} & kinds.keys() - others.keys() - {*chosen}:
            key = keys[chosen[0]]
            raise UsageError(f"{what} has {key} but no {kind}{key[len(chosen[0]) :]}. Add it.")
        for kind in {"y", "groups", "ids"} & others.keys():
            _check_rows(what, x, kind, others[kind])
        part = DataPart(what, split, chosen[0], [], None, None, others)
        parts.append(_with_examples(part, x, request))
    return parts


def _are_float_vectors(array: object) -> bool:
    return isinstance(array, Array) and array.ndim > 1 and "float" in array.dtype.name


def _check_rows(what: str, x: object, kind: str, other: object) -> None:
    if _length(x) != _length(other):
        raise UsageError(
            f"{what} has {_length(x):,} examples but {_length(other):,} rows of {kind}. The row "
            "counts must match, with row i of each describing the same example."
        )
    if is_reordered(x, other):
        raise UsageError(
            f"{what} has x and {kind} with one index in two orders. To pair them by index, "
            f"pass {kind}.loc[x.index]; to pair them in order, pass {kind}.to_numpy()."
        )


def _length(part: object) -> int:
    return len(part) if isinstance(part, Sized) and getattr(part, "shape", None) != () else 0


def _with_examples(part: DataPart, x: object, request: ReadRequest) -> DataPart:
    """Gives `part` its examples from `x`: an array, a table, or a table's column of vectors."""
    if isinstance(x, Array) and not is_tabular(x):
        is_one_of_several = request.streams and len(request.source.inputs) > 1
        if x.ndim == 1 and (request.purpose in ("second view", "inputs") or is_one_of_several):
            x = x.reshape(len(x), 1)
        return part._replace(blocks=[np.asarray(x).T if request.source.transpose else x])
    from sae_jax.data.tables.frames import to_table  # Arrays need no pyarrow.

    table = roles.orient(to_table([x], part.name), request)
    is_matched = isinstance(request.schema, TableSchema) and request.schema.named
    j = None if is_matched else table.vector_column(request.wanted_columns, request.source.ignore)
    if j is None:
        return part._replace(table=table)
    blocks, lengths = table.vector_columns[j].read()
    # A few columns beside the vectors, such as an id and a label, are to be expected.
    extra, name = len(table.columns) - len(table.annotations) - 4, table.names[j]
    if blocks and blocks[0].shape[1] < extra and not request.wanted_columns:
        raise UsageError(
            f"{table.name} has short vectors in {name!r} and many other columns. Pass "
            f"--columns={name} to learn from the vectors, or --ignore={name} for the others."
        )
    return part._replace(key=name, blocks=blocks, lengths=lengths, table=table)


def _are_sequences(x: Array, request: ReadRequest) -> bool:
    """Whether a three-dimensional array is sequences of rows, rather than gray images."""
    if x.ndim != 3 or "float" not in x.dtype.name or not request.streams:
        return False
    if request.schema or request.wants_images or request.image_size:
        return isinstance(request.schema, TableSchema)
    if x.shape[1] != x.shape[2] or x.shape[2] < 4:
        return True
    sample = np.nan_to_num(lazy.widened(x[:64]))
    near, far = (np.abs(sample[..., n:] - sample[..., :-n]).mean() for n in (1, x.shape[2] // 2))
    return bool(near >= _SMOOTH * far)


def concatenate(parts: list[DataPart], what: str, request: ReadRequest) -> RawView:
    """Joins the parts into one view: the training parts, then validation, then test."""
    parts = sorted([p for p in parts if p.records] or parts[:1], key=lambda part: part.split)
    if parts[0].split != TRAIN and request.purpose != "inputs":
        raise UsageError(
            f"All of {what} is marked as validation or test data, so nothing is left to train on. "
            "Add training data, or rename it."
        )
    if any(part.blocks for part in parts):
        if odd := [part.name for part in parts if not part.blocks]:
            raise UsageError(f"{odd[0]} is a table, but other parts of {what} are arrays.")
        if _are_sequences(parts[0].blocks[0], request):
            parts = [*map(_as_sequences, parts)]
        view = RawView(_concatenate_blocks(parts, what, request), column_names=[parts[0].key])
        _add_metadata(view, parts, what, request)
    else:
        from sae_jax.data.tables.frames import to_table

        has_own_labels = request.purpose == "labelled" and "y" in parts[0].others
        asked = request._replace(purpose="first view") if has_own_labels else request
        view = roles.read(to_table([part.table for part in parts], what), asked)
    view.splits = np.repeat(np.array([p.split for p in parts], np.int8), [p.records for p in parts])
    _add_arrays(view, parts, what, request)
    _add_locations(view, parts)
    if view.lengths is not None:
        _expand_sequences(view, view.lengths)
    return view


def _as_sequences(part: DataPart) -> DataPart:
    if (x := part.blocks[0]).ndim != 3:
        return part
    rows = x.reshape(len(x) * x.shape[1], x.shape[2])
    return part._replace(blocks=[rows], lengths=np.full(len(x), x.shape[1]))


def _concatenate_blocks(parts: list[DataPart], what: str, request: ReadRequest) -> Array:
    blocks, first = [block for part in parts for block in part.blocks], parts[0].blocks[0]
    for name, block in ((part.name, block) for part in parts for block in part.blocks):
        if block.dtype.hasobject:
            np.asarray(block)  # This raises, and explains why pickles are not read.
        is_bytes = (array.ndim > 2 and array.dtype == np.uint8 for array in (block, first))
        if block.shape[1:] != first.shape[1:] or len(set(is_bytes)) > 1:
            raise UsageError(
                f"{name} has {block.dtype} examples of shape {block.shape[1:]}, but "
                f"{parts[0].name} has {first.dtype} ones of {first.shape[1:]}. Save every split "
                "alike, and keep one data set in a folder."
            )
    dtype = np.result_type(*{example_type(block) for block in blocks})
    is_large = first.ndim == 2 and sum(map(len, blocks)) * first.shape[1] > MOST_LOADED_VALUES
    if not (is_large and request.streams):
        with np.errstate(over="ignore"):  # `scan_rows` reports what float32 cannot hold.
            return as_examples(np.asarray(lazy.concatenated(blocks, dtype, what)))
    # 16-bit floats stay so on their way to the device, since the host is slow to widen them.
    is_narrow = {block.dtype.name for block in blocks} in ({"float16"}, {"bfloat16"})
    return lazy.concatenated(blocks, np.dtype(first.dtype.name) if is_narrow else dtype, what)


def _add_metadata(view: RawView, parts: list[DataPart], what: str, request: ReadRequest) -> None:
    """Reads labels, ids and groups from the columns that every part has beside its examples."""
    if view.x.ndim == 2 and (parts[0].key != "x" or parts[0].table is not None):
        view.schema = replace(TableSchema.numbered(view.x.shape[1]), vector=parts[0].key)
    tables = [table for table in map(_metadata_table, parts) if table is not None]
    if len(tables) < len(parts):
        return
    from sae_jax.data.tables.frames import to_table

    if shared := [name for name in tables[0].names if all(name in t.names for t in tables)]:
        tables = [table.with_columns([*map(table.names.index, shared)]) for table in tables]
        roles.read_metadata(view, to_table(tables, what), request, skipped=parts[0].key)


def _metadata_table(part: DataPart) -> Table | None:
    """The part's table or, failing that, its other arrays that have one value for each record."""
    extras = {
        name: array
        for name, array in part.others.items()
        if not USUAL_NAMES.fullmatch(name) and isinstance(array, Array)
        if array.shape == (part.records,) and (not array.dtype.hasobject or part.name == _IN_MEMORY)
    }
    if part.table is not None or not extras:
        return part.table
    from sae_jax.data.tables.frames import of_columns

    return of_columns(part.name, [*extras], [lazy.widened(array) for array in extras.values()])


def _add_arrays(view: RawView, parts: list[DataPart], what: str, request: ReadRequest) -> None:
    """Gives the view the arrays named `y`, `groups` and `ids`, and notes any unused arrays."""
    kinds = {kind for kind in ("y", "groups", "ids") if all(kind in p.others for p in parts)}
    is_probed = request.purpose == "unlabelled" and request.source.label == "y"
    if request.purpose == "unlabelled" and "y" in kinds and not is_probed:
        is_alone = len(request.source.inputs) == 1 and not request.source.columns
        are_vectors = _are_float_vectors(parts[0].others["y"])
        view.has_vectors_in_y = is_alone and are_vectors and view.x.ndim == 2
    if request.purpose not in ("labelled", "first view") and not is_probed:
        kinds.discard("y")
    found = {kind: _concatenate_other(parts, kind, what) for kind in kinds}
    view.column_names = [*view.column_names, *sorted(kinds)]
    if "y" in found and (view.y is None or not request.source.label):
        view.y = found["y"]
    if "ids" in found:
        view.ids, view.id_kind = (ids := _as_ids(found["ids"])), "name"
        if "groups" not in found and view.groups is None and len(np.unique(ids)) < len(ids):
            view.groups = Groups.of(ids)
    if "groups" in found and request.source.group in (None, "groups"):
        view.groups = Groups.of(_as_ids(found["groups"]))
    # The other arrays of a view that was chosen by name may be views too.
    used = [*view.column_names, *["y"] * view.has_vectors_in_y]
    unused = [name for name in parts[0].others if name not in used]
    if unused and not (request.source.columns and len(request.source.inputs) > 1):
        view.notes.append(f"These arrays are left out: {listed(unused)}.")


def _concatenate_other(parts: list[DataPart], kind: str, what: str) -> Values:
    pieces = [part.others[kind] for part in parts]
    pieces = [np.asarray(piece) if isinstance(piece, lazy.LazyArray) else piece for piece in pieces]
    if any(not isinstance(piece, np.ndarray) or piece.dtype == object for piece in pieces):
        from sae_jax.data.tables.frames import to_table

        return to_table([*map(without_index, pieces)])
    arrays = cast(list[np.ndarray], pieces)
    if len({(array.shape[1:], array.dtype.kind in "SU") for array in arrays}) > 1:
        raise UsageError(f"The {kind} arrays of {what} differ in shape or type. Save them alike.")
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]


def _as_ids(column: Values) -> np.ndarray:
    """Ids or groups as whole numbers or text."""
    values = column if isinstance(column, np.ndarray) else column.texts(0)
    if values.shape[1:] not in ((), (1,)):
        raise UsageError(f"Ids and groups need one value a row, but have shape {values.shape}.")
    return values.ravel() if values.dtype.kind in "iu" else values.ravel().astype(str)


def _add_locations(view: RawView, parts: list[DataPart]) -> None:
    """Lets errors name a row's file, and gives records with no id one such as `a.npy[7]`."""
    starts, places = np.cumsum([0, *(p.records for p in parts)]), [p.place for p in parts]
    files = [part.name for part in parts]
    if any(part.lengths is not None for part in parts):
        each = [np.ones(p.records, int) if p.lengths is None else p.lengths for p in parts]
        view.lengths = np.concatenate(each)
    ends = None if view.lengths is None else np.cumsum(view.lengths)

    def locate(row: int) -> tuple[str, int]:
        record = row if ends is None else np.searchsorted(ends, row, "right")
        part = np.searchsorted(starts, record, "right") - 1
        return files[part], int(record - starts[part])

    view.locate = None if files[0] == _IN_MEMORY else locate
    if view.ids is None and (places[0] or ends is not None):
        view.ids = _indexed_names(np.array(places), starts)


def _indexed_names(names: Array, starts: np.ndarray) -> Array:
    """`name[0]`, `name[1]` and so on. Each name covers the rows from its start to the next one."""

    def read(rows: np.ndarray) -> list[str]:
        owners = np.searchsorted(starts, rows, "right") - 1
        own, indices = np.asarray(names[owners]).tolist(), (rows - starts[owners]).tolist()
        return [f"{name}[{index}]" for name, index in zip(own, indices, strict=True)]

    return lazy.of_strings(starts[-1], read)


def _expand_sequences(view: RawView, lengths: np.ndarray) -> None:
    """Repeats each sequence's metadata for its rows. By default a sequence is a group."""
    starts, records = np.append(0, np.cumsum(lengths)), np.arange(len(lengths), dtype=np.int32)
    if view.groups is None:
        view.groups = Groups.of(records if view.id_kind is None else np.asarray(view.ids))
    view.ids, view.id_kind = _indexed_names(view.row_ids, starts), None
    view.captions = None if view.captions is None else _indexed_names(view.captions, starts)
    view.take_fields(records.repeat(lengths), "y", "splits", "groups")
    view.notes.append(SEQUENCES_NOTE)
