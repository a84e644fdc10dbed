"""Tables: a file or a data frame becomes a `Table`, whose columns are then given roles."""

from pathlib import Path

import pyarrow as pa

from sae_jax.data.forms.contents import Contents, Request
from sae_jax.data.forms.tables import frames, matching, roles, text
from sae_jax.data.forms.tables.table import Table
from sae_jax.data.limits import check_size
from sae_jax.data.schemas import TableSchema
from sae_jax.errors import UsageError


def read_file(path: Path, request: Request) -> Contents:
    if path.suffix.lower() not in (".parquet", ".pq"):
        return read(text.read(path, request), request)
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            check_size(8 * file.metadata.num_rows * file.metadata.num_columns, path)
            return read(frames.to_table([file.read()], str(path)), request)
    except pa.ArrowInvalid as error:
        raise OSError(error) from error


def read(table: Table, request: Request) -> Contents:
    table.decimal = request.source.decimal or table.decimal
    if isinstance(request.schema, TableSchema):
        return matching.read(table, request.schema, request.source.id)
    if not len(table):
        raise UsageError(f"{table.name} has a header but no examples below it.")
    return roles.read(table, request)
