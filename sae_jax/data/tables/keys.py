"""Tests for columns that identify rows or groups, by their names and their values."""

import re
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from sae_jax.data.tables.table import Table


USUAL_LABELS = ("label", "class", "target")
_ROW_NAME = re.compile(r"(?i)index|idx|row[ ._]?(names?|num|number)?|unnamed: 0|#")
_NUMBER = "[ ._-]?(id|no|nr|num|number|code|name|#)?"
_PERSON = "subject|subj|patient|participant|speaker|person|individual|donor|animal|mouse|user"
# In order of preference, since a person's sessions belong together.
_GROUPS = [f"(?i)({words}){_NUMBER}" for words in (_PERSON, "recording|session|groups|sequence")]
_GROUPS.append("(?i)id")
_ID = rf"(?i:(.*[ ._-]|row|case)?(id|uuid)|id[ ._-].*|identifier|sample{_NUMBER})|.*[a-z]I[dD]"
_KEYS = [*map(re.compile, [*_GROUPS, _ID])]


def is_row_name(table: Table, j: int) -> bool:
    """Whether the header says that the program which saved the table added this column."""
    name = None if table.header is None else table.header[j].strip()
    return name is not None and ((j == 0 and not name) or bool(_ROW_NAME.fullmatch(name)))


def id_rank(name: str) -> int | None:
    """Ranks names by how surely they name a group, from 0. A name that is no id gives None."""
    return next((place for place, key in enumerate(_KEYS) if key.fullmatch(name)), None)


def is_named_as_group(name: str) -> bool:
    return id_rank(name) in range(len(_GROUPS))


def looks_like_id(table: Table, j: int) -> bool:
    """Whether the column is named like an id, and holds no fractions."""
    if j in table.index:
        return True
    if not is_row_name(table, j) and id_rank(table.names[j]) is None:
        return False
    fractions = [bool(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell)) for cell in table.sample(j)]
    is_measure = any(fractions) and all(cell[-1:].isdigit() for cell in table.sample(j))
    return not is_measure


def is_unique(table: Table, j: int) -> bool:
    """Whether the column's values could name rows: they are short, and none comes twice."""
    column = table.columns[j]
    is_short = all(len(cell) < 200 for cell in table.sample(j))
    return is_short and 0 < table.count_distinct(j) == len(column) - column.null_count


def find_id_column(table: Table, keys: list[int]) -> int | None:
    """Returns the first of `keys` whose values are unique, preferring ids to row names."""
    unique = [j for j in keys if is_unique(table, j)]
    return min(unique, key=lambda j: is_row_name(table, j), default=None)


def serial_step(values: np.ndarray) -> float:
    """The usual step between whole numbers that never repeat, in any order. Other values give 0."""
    if values[0] % 1 or len(values := values[~np.isnan(values)]) < 8 or (values % 1).any():
        return 0
    if len(np.unique(values[:1000])) < len(values[:1000]):  # Most columns are told by their start.
        return 0
    steps = np.diff(np.sort(values))
    share = np.mean(steps == (usual := np.median(steps)))
    return float(usual) if steps.all() and (share > 0.5 if len(values) >= 20 else share == 1) else 0


def is_visit_counter(table: Table, j: int) -> bool:
    """Whether the column counts up and restarts at uneven intervals, as a customer's visits do."""
    values, is_text = table.codes(j)
    starts = np.flatnonzero(np.diff(values, prepend=np.nan) != 1)
    is_uneven = len(np.unique(np.diff(starts))) > 2
    return bool(not is_text and is_uneven and (values[starts] == values[0]).all())


def are_row_numbers(values: np.ndarray, *, any_start: bool = False) -> bool:
    """Whether the values rise down the column, mostly by 1, from 0 or 1 or from `any_start`."""
    starts_well = any_start or values[0] <= 1
    return bool(starts_well and serial_step(values) == 1 and (np.diff(values) > 0).all())
