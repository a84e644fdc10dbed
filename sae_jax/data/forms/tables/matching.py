"""A new table, read by the schema of a model's training data."""

import warnings

import numpy as np

from sae_jax.data.forms.contents import Contents
from sae_jax.data.forms.tables import roles
from sae_jax.data.forms.tables.numerals import MISSING, is_word
from sae_jax.data.forms.tables.table import Table
from sae_jax.data.schemas.table import Column, TableSchema
from sae_jax.data.spelling import listed, name_key, tidy
from sae_jax.errors import UsageError


def read(table: Table, schema: TableSchema, id_name: str | None) -> Contents:
    contents = Contents(code(table, schema), table=schema, header=table.names)
    header, used = table.header or (), set(_positions(table, schema))
    named = [j for j, name in enumerate(header) if roles.is_id(name, j) and j not in used]
    options = [table.find(id_name), table.find(schema.id) if header else None, *named]
    if 0 not in used | {schema.label_position} and roles.names_rows(table, 0):
        options.append(0 if _is_text(table, 0) else None)
    if (id_ := next((j for j in options if j is not None), None)) is not None:
        contents.ids = table.texts(id_)
    return contents


def code(table: Table, schema: TableSchema) -> np.ndarray:
    table.usual_decimal = schema.decimal
    pairs = zip(_positions(table, schema), schema.columns, strict=True)
    return roles.stack([_levels(table, j, c) if c.levels else table.numbers(j) for j, c in pairs])


def _positions(table: Table, schema: TableSchema) -> list[int]:
    """Where each of the schema's columns is: by name if both have names, or else by place."""
    if schema.named and table.header is not None:
        found = {column.name: table.find(column.name) for column in schema.columns}
        if missing := [name for name, j in found.items() if j is None]:
            raise UsageError(
                f"{table.name} lacks columns that the model was trained on: {listed(missing)}. "
                "Add or rename them."
            )
        return [j for j in found.values() if j is not None]
    trained, label = [column.position for column in schema.columns], schema.label_position
    every, header = range(len(table.columns)), table.header or [""] * len(table.columns)
    plain = [j for j in every if not (table.header and roles.is_id(header[j], j))]
    if len(plain) == len(trained):
        return plain
    if not any(column.levels for column in schema.columns) and not table.is_array:
        numeric = [j for j in plain if not _is_text(table, j)]
        numeric = [j for j in numeric if name_key(header[j]) not in roles.USUAL_LABELS]
        if len(numeric) == len(trained):
            return numeric
    if len(plain) == schema.file_width and not table.is_array:
        return [plain[j] for j in trained]
    if label is not None and len(plain) + 1 == schema.file_width and not table.is_array:
        return [plain[j - (j > label)] for j in trained]
    raise UsageError(
        f"{table.name} has {len(every)} columns, but this model takes {len(trained)}: "
        f"{listed([column.name for column in schema.columns])}. Give those, in that order."
    )


def _is_text(table: Table, j: int) -> bool:
    """Whether the column starts with nothing but words, or is empty."""
    cells = [cell for cell in table.columns[j][:100].to_pylist() if cell is not None]
    return all(isinstance(cell, str) and is_word(cell) for cell in cells)


def _levels(table: Table, j: int, column: Column) -> np.ndarray:
    def loose(text: str) -> str:
        return name_key(text).replace(" ", "").removesuffix(".0")

    index: dict[str, float] = dict.fromkeys(MISSING, np.nan)
    index |= {form(text): i for form in (loose, tidy) for i, text in enumerate(column.levels)}
    codes, texts = table.spelt(j)
    found = [index.get(tidy(text), index.get(loose(text), -1)) for text in texts]
    if unseen := [text for text, i in zip(texts, found, strict=True) if i == -1]:
        message = f"Column {column.name!r} has values that the model lacks: {listed(unseen)}."
        warnings.warn(f"{message} They count as none of {listed(column.levels)}.", stacklevel=2)
    return np.array(found, float)[codes]
