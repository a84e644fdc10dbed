"""Columns that name rows or groups, and so say nothing that carries over to new data."""

import re

import numpy as np

from sae_jax.data.forms.tables.table import Table

USUAL_LABELS = ("label", "class", "target")
_ROW_NAME = re.compile(r"(?i)index|idx|row[ ._]?(names?|num|number)?|unnamed: 0|#")
_ID = re.compile(r"(?i:(.*[ ._-]|row|case)?(id|uuid)|id[ ._-].*|identifier)|.*[a-z]I[dD]")
_NUMBER = "[ ._-]?(id|no|nr|num|number|code|name|#)?"
_PERSON = "subject|subj|patient|participant|speaker|person|individual|donor|animal|mouse|user"
# In order of preference, since a person's sessions belong together.
_GROUPS = [re.compile(f"(?i)({words}){_NUMBER}") for words in (_PERSON, "recording|session")]
_GROUPS.append(re.compile("(?i)id"))
_KEYS = [*_GROUPS, _ID, re.compile(f"(?i)sample{_NUMBER}")]


def is_row_name(table: Table, j: int) -> bool:
    """Whether the header says that the program which saved the table added this column."""
    name = None if table.header is None else table.header[j].strip()
    return name is not None and ((j == 0 and not name) or bool(_ROW_NAME.fullmatch(name)))


def is_key(table: Table, j: int) -> bool:
    if j in table.index:
        return True
    if not (is_row_name(table, j) or any(key.fullmatch(table.names[j]) for key in _KEYS)):
        return False
    is_measure = len(table) and re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", str(table.columns[j][0]))
    return len(table.columns) > 1 and not is_measure


def evident_group(table: Table, keys: list[int]) -> int | None:
    named = (j for group in _GROUPS for j in keys if group.fullmatch(table.names[j]))
    return next((j for j in named if table.count_distinct(j) > 2 and not is_unique(table, j)), None)


def evident_id(table: Table, keys: list[int]) -> int | None:
    unique = [j for j in keys if is_unique(table, j)]
    return min(unique, key=lambda j: is_row_name(table, j), default=None)


def is_unique(table: Table, j: int) -> bool:
    """Whether the column's values could name rows: they are short, and none comes twice."""
    column = table.columns[j]
    is_short = all(len(cell) < 200 for cell in table.sample(j))
    return is_short and 0 < table.count_distinct(j) == len(column) - column.null_count


def counts_rows(values: np.ndarray) -> bool:
    """Whether these are whole numbers that count up and leave few out, or a shuffled count."""
    if values[0] % 1 or len(values := values[~np.isnan(values)]) < 8 or (values % 1).any():
        return False
    span = np.ptp(values) + 1
    if span == len(values):
        return len(np.unique(values)) == len(values)
    return bool(len(values) >= 20 and span < 1.5 * len(values) and (np.diff(values) > 0).all())
