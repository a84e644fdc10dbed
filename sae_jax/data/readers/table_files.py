"""Reads Parquet, Arrow, JSON Lines, workbooks, AnnData and word vectors, each as a `Table`."""

import functools
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sae_jax.data import lazy
from sae_jax.data.limits import check_size, reporting_damage
from sae_jax.data.readers import layout, text
from sae_jax.data.readers.raw_view import ReadRequest
from sae_jax.data.spelling import is_word
from sae_jax.data.tables import frames, vectors
from sae_jax.data.tables.table import Table
from sae_jax.errors import UsageError

_PIECE_BYTES, _VECTORS_AT_ONCE = 2**24, 256
_MAX_CAPTION = 80
Batches = Callable[[list[str]], Iterator[pa.RecordBatch]]
"""Yields the file's batches, with only the named columns."""


def _read_batches(
    path: Path,
    schema: pa.Schema,
    batches: Batches,
    keep: Callable[[np.ndarray], lazy.Array],
    request: ReadRequest,
) -> Table:
    """Reads the plain columns now. Lists of numbers are read on demand, and may go to disk."""
    lists = {field.name: field.type for field in schema if vectors.number_type(field.type)}
    named = {name for _, name in request.source.named_columns}

    def shortened(batch: pa.RecordBatch) -> pa.RecordBatch:
        """Cuts long texts short: they can outweigh their embeddings, and are only captions."""
        for j, (name, cells) in enumerate(zip(batch.column_names, batch.columns, strict=True)):
            is_long = cells.nbytes > 2 * _MAX_CAPTION * len(cells) and name not in named
            if lists and is_long and cells.type in (pa.string(), pa.large_string()):
                batch = batch.set_column(j, name, pc.utf8_slice_codeunits(cells, 0, _MAX_CAPTION))
        return batch

    def cells(name: str) -> Iterator[pa.Array]:
        with reporting_damage(path, pa.ArrowException):
            yield from (batch.column(0) for batch in batches([name]))

    plain = [*map(shortened, batches([name for name in schema.names if name not in lists]))]
    whole = pa.Table.from_batches(plain) if plain else schema.empty_table().drop_columns([*lists])
    for name in lists:
        whole = whole.append_column(name, pa.nulls(sum(map(len, plain)), pa.string()))
    table = frames.to_table([whole.replace_schema_metadata(schema.metadata)], str(path))
    for j, (name, kind) in enumerate(lists.items(), len(table.columns) - len(lists)):
        read = functools.partial(cells, name)
        table.lists[j] = vectors.of_lists(kind, read, table.place_of(j), keep)
    return table


def _read_parquet(path: Path, request: ReadRequest, scratch: lazy.ScratchFile) -> Table:
    from pyarrow import parquet

    def batches(names: list[str]) -> Iterator[pa.RecordBatch]:
        with parquet.ParquetFile(path, buffer_size=_PIECE_BYTES, pre_buffer=False) as file:
            check_size(8 * file.metadata.num_rows * len(names), path)
            are_lists = any(vectors.number_type(schema.field(name).type) for name in names[:1])
            yield from file.iter_batches(_VECTORS_AT_ONCE if are_lists else 2**16, columns=names)

    schema = parquet.read_schema(path)
    return _read_batches(path, schema, batches, functools.partial(scratch.keep, path), request)


def _read_arrow(path: Path, request: ReadRequest, scratch: lazy.ScratchFile) -> Table:
    mapped = range(0)

    def opened() -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        """Hugging Face's `datasets` writes Arrow's stream form, and most others its file form."""
        nonlocal mapped
        with pa.memory_map(str(path)) as file:
            whole = file.read_buffer()
        mapped = range(whole.address, whole.address + whole.size)
        if whole[:6].to_pybytes() != b"ARROW1":
            return (stream := pa.ipc.open_stream(whole)).schema, iter(stream)
        reader = pa.ipc.open_file(whole)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))

    def batches(names: list[str]) -> Iterator[pa.RecordBatch]:
        return (batch.select(names) for batch in opened()[1])

    def keep(rows: np.ndarray) -> lazy.Array:
        """Leaves uncompressed values in the file, and copies others to the scratch file."""
        if rows.ctypes.data in mapped and rows.flags.c_contiguous:
            return lazy.stored(path, rows.ctypes.data - mapped.start, rows.shape, rows.dtype)
        return scratch.keep(path, rows)

    return _read_batches(path, opened()[0], batches, keep, request)


def _read_json_lines(path: Path, request: ReadRequest, _: lazy.ScratchFile) -> Table:
    from pyarrow import json

    content = pa.BufferReader(text.to_arrow_buffer(text.read_utf8(path, request.source.encoding)))
    try:
        table = json.read_json(content, json.ReadOptions(block_size=4 * _PIECE_BYTES))
    except pa.ArrowInvalid as error:
        fix = 'Save it with frame.to_json(path, orient="records", lines=True).'
        raise UsageError(f"{path} is not one JSON object a line ({error}). {fix}") from error
    return frames.to_table([table.flatten()], str(path))


def _read_workbook(path: Path, request: ReadRequest, _: lazy.ScratchFile) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    def as_text(cell: object) -> str | None:
        return (repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)) or None

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_size(8 * sum(entry.file_size for entry in archive.infolist()), path)
    with reporting_damage(path, CalamineError), CalamineWorkbook.from_path(path) as book:
        every = (book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names)
        sheets = [sheet for sheet in every if sheet.height]
        if not sheets:
            raise UsageError(f"{path} is empty. It needs one example a row.")
        sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
        rows, top = sheet.to_python(), (sheet.start or (0, 0))[0]
    columns = [pa.chunked_array([[*map(as_text, c)]], pa.string()) for c in zip(*rows, strict=True)]
    table = Table(str(path), None, columns, lambda row: f"row {top + row + 1}")
    if len(sheets) > 1:
        table.notes.append(f"Of the sheets in {path}, only the largest is read: {sheet.name!r}.")
    return layout.trim_table(table, None, ",", request)


def _read_anndata(path: Path, request: ReadRequest, _: lazy.ScratchFile) -> Table:
    """`X` is the measurements. `--columns` may name a layer or an entry of `obsm` instead."""
    try:
        import anndata
    except ImportError as error:
        raise UsageError(f"Reading {path} needs anndata: pip install '.[anndata]'.") from error
    with reporting_damage(path, KeyError, TypeError, ValueError):
        data = anndata.read_h5ad(path)
    chosen = next((n for n in request.wanted_columns if n in {*data.layers, *data.obsm}), None)
    found = (
        data.X if chosen is None else (data.obsm if chosen in data.obsm else data.layers)[chosen]
    )
    if (x := cast("np.ndarray | None", found)) is None:
        raise UsageError(f"{path} has no X. Name a layer or an entry of obsm with --columns.")
    check_size(12 * x.shape[0] * x.shape[1], path, "Keep fewer cells or genes.")
    x = x.toarray(order="F") if hasattr(x, "toarray") else np.asfortranarray(x)
    values = frames.of_columns(
        str(path),
        [chosen] if chosen else [*map(str, data.var_names)],
        [list(x)] if chosen else [*x.T],
    )
    data.obs.index.name = data.obs.index.name or "id"
    obs = frames.to_table([data.obs], str(path))
    return replace(
        obs,
        header=[*obs.names, *values.names],
        columns=[*obs.columns, *values.columns],
        annotations=range(len(obs.columns)),
        lists={len(obs.columns) + j: column for j, column in values.lists.items()},
    )


def _read_word_vectors(path: Path, request: ReadRequest, scratch: lazy.ScratchFile) -> Table | None:
    """Lines of a word and its numbers, as GloVe, word2vec and fastText write them.

    Words are any characters, quotation marks included, so the rules of tables do not apply.
    """
    from pyarrow import csv

    with pa.input_stream(path) as stream:
        lines = stream.read(2**17).decode(request.source.encoding or "utf-8-sig", "replace")
    head = [line.rstrip("\r").split(" ") for line in lines.split("\n")[:-1][:40] if line.strip()]
    has_sizes = bool(head and re.fullmatch(r"\d+ \d+ ?", " ".join(head[0])))
    words, widths = [row[0] for row in head[has_sizes:]], {len(row) for row in head[has_sizes:]}
    rest = [cell for row in head[has_sizes:] for cell in row[1:9] if cell]
    is_plain = not (request.source.named_columns or getattr(request.schema, "file_width", None))
    are_words = len(set(words)) == len(words) > 1 and 2 * sum(map(is_word, words)) > len(words)
    are_numbers = all(re.fullmatch(r"-?\d+\.?\d*(e[-+]?\d+)?", cell) for cell in rest)
    if not (is_plain and are_words and are_numbers and len(widths) == 1 and len(rest) > len(words)):
        return None

    def skip_blank(row: csv.InvalidRow) -> str:
        return "error" if row.text.strip() else "skip"

    names = [str(j) for j in range(widths.pop())]
    numbers = [name for name, cell in zip(names[1:], head[-1][1:], strict=True) if cell]
    types = {"0": pa.string()} | dict.fromkeys(numbers, pa.float32())
    with pa.input_stream(path) as stream:
        reader = csv.open_csv(
            stream,
            csv.ReadOptions(
                column_names=names,
                skip_rows=has_sizes,
                block_size=_PIECE_BYTES,
                encoding=request.source.encoding or "utf8",
            ),
            csv.ParseOptions(delimiter=" ", quote_char=False, invalid_row_handler=skip_blank),
            csv.ConvertOptions(column_types=types, include_columns=[*types]),
        )
        chunks, blocks = [], list[lazy.Array]()
        for batch in reader:
            chunks.append(batch.column(0))
            rows = batch.drop_columns(["0"]).to_tensor(null_to_nan=True).to_numpy()
            blocks.append(scratch.keep(path, rows))
    ids = pa.chunked_array(chunks)
    column = vectors.VectorColumn(lambda: vectors.Vectors(blocks, None), has_floats=True)
    columns = [ids, pa.chunked_array([pa.nulls(len(ids), pa.string())])]
    return Table(str(path), ["word", "vector"], columns, is_literal=True, lists={1: column})


_READERS = {
    **dict.fromkeys((".parquet", ".pq"), _read_parquet),
    **dict.fromkeys((".arrow", ".feather"), _read_arrow),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json_lines),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), _read_workbook),
    ".h5ad": _read_anndata,
}


def read(path: Path, suffix: str, request: ReadRequest, scratch: lazy.ScratchFile) -> Table:
    with reporting_damage(path, pa.ArrowException):
        table = _READERS.get(suffix, _read_word_vectors)(path, request, scratch)
        return table or text.read(path, request)
