"""A new table, coded as a model's training data was."""

import re
import warnings

import numpy as np

from sae_jax.data.schemas.columns import Column, Columns
from sae_jax.data.spelling import listed, loose_key, name_key, tidy
from sae_jax.data.tables import keys
from sae_jax.data.tables.numerals import is_word
from sae_jax.data.tables.table import Table, stack
from sae_jax.errors import UsageError


def code(table: Table, schema: Columns) -> np.ndarray:
    table.usual_decimal = schema.decimal
    pairs = zip(positions(table, schema), schema.columns, strict=True)
    return stack([_code_column(table, j, column) for j, column in pairs])


def _name_and_unit(table: Table, column: Column) -> tuple[str, str]:
    """`mass [kg]` stands for a column `mass` of cells like `5 kg`, unless a header spells it."""
    match = re.fullmatch(r"(.+) \[(\S+)\]", column.name)
    return (match[1], match[2]) if match and table.find(column.name) is None else (column.name, "")


def positions(table: Table, schema: Columns) -> list[int]:
    """Where each of the schema's columns is: by name if both have names, or else by place."""
    if schema.named and table.header is not None:
        found = {c.name: table.find(_name_and_unit(table, c)[0]) for c in schema.columns}
        if missing := [name for name, j in found.items() if j is None]:
            raise UsageError(
                f"{table.name} lacks columns that the model was trained on: {listed(missing)}. "
                "Add or rename them."
            )
        return [j for j in found.values() if j is not None]
    trained, label = [column.position for column in schema.columns], schema.label_position
    every = range(len(table.columns))
    plain = [j for j in every if not keys.is_key(table, j)]
    if len(plain) == len(trained):
        return plain
    if not any(column.levels for column in schema.columns) and not table.is_array:
        numeric = [j for j in plain if not all(map(is_word, table.sample(j)))]
        numeric = [j for j in numeric if name_key(table.names[j]) not in keys.USUAL_LABELS]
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


def _code_column(table: Table, j: int, column: Column) -> np.ndarray:
    if not column.levels:
        return table.numbers(j, _name_and_unit(table, column)[1])
    index = {"": np.nan}
    index |= {form(text): i for form in (loose_key, tidy) for i, text in enumerate(column.levels)}
    codes, texts = table.spelt(j)
    found = [index.get(tidy(text), index.get(loose_key(text), -1)) for text in texts]
    if unseen := [text for text, i in zip(texts, found, strict=True) if i == -1]:
        message = f"Column {column.name!r} has values that the model lacks: {listed(unseen)}."
        warnings.warn(f"{message} They count as none of {listed(column.levels)}.", stacklevel=2)
    return np.array(found, float)[codes]
