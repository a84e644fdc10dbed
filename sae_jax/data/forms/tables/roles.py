"""What each column is for: a feature, the label, the id, the group, or nothing."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa

from sae_jax.data.forms.contents import Contents, Request
from sae_jax.data.forms.tables.numerals import MISSING, is_word, marks_of
from sae_jax.data.forms.tables.table import Table
from sae_jax.data.limits import allocate
from sae_jax.data.schemas.table import Column, TableSchema
from sae_jax.data.spelling import listed, name_key, usual_spellings
from sae_jax.errors import UsageError

USUAL_LABELS = ("label", "class", "target")
_ROW_NAME = re.compile(r"(?i)\s*(|index|idx|row[ ._]?(names?|num|number)?|unnamed: 0|#)\s*")
ID_NAME = re.compile(
    r"\s*((?i:(.*[ ._-])?(id|uuid)|id[ ._-].*|(row|sample|case)id)|.*[a-z]I[dD])\s*"
)
# In order of preference, since a person's sessions belong together.
_GROUP_WORDS = (
    "subject|subj|patient|participant|speaker|person|individual|donor|animal|mouse|user",
    "recording|session",
)
_GROUP_NAMES = [
    rf"(?i)\s*({w})[ ._-]?(s|id|no|nr|num|number|code|name|#)?\s*" for w in _GROUP_WORDS
]
_DATE = re.compile(r"\d{1,4}([-/.])(\d\d?|[A-Za-z]{3})\1\d{1,4}\b|[A-Za-z]{3,9} \d\d?,? \d{4}")
_TEXT = "free text or names"


def read(table: Table, request: Request) -> Contents:
    source, names = request.source, table.names
    chosen, ignored = (
        {*map(table.find, flag)} - {None} for flag in (source.columns, source.ignore)
    )
    label, group, id_ = _find_label(table, request), *map(table.find, (source.group, source.id))
    free = [j for j in range(len(names)) if j not in {label, group, id_, *chosen, *ignored}]
    header = table.header if len(names) > 1 else None
    keys = [j for j in free if header and (is_id(header[j], j) or _group_rank(header[j]) < 2)]
    distinct = {j: count_distinct(table, j) for j in keys}
    if source.group is None:
        repeated = [j for j in keys if 2 < distinct[j][0] < distinct[j][1]]
        evident = [j for j in repeated if _group_rank(names[j]) < 3]
        group = min(evident, key=lambda j: _group_rank(names[j]), default=None)
    if source.id is None:
        unique = [j for j in keys if 0 < distinct[j][0] == distinct[j][1]]
        id_ = min(unique, key=lambda j: _is_row_name(table, j), default=None)

    uses: dict[str, list[str]] = defaultdict(list)
    features: dict[Column, np.ndarray] = {}
    for j, name in enumerate(names):
        if j in (label, group, id_):
            continue
        if j in ignored or (chosen and j not in chosen):
            found: str | tuple[np.ndarray, tuple[str, ...]] = "as asked"
        elif (
            request.purpose != "second view"
            and name_key(name) in USUAL_LABELS
            and not (chosen or source.label or request.purpose == "labelled")
        ):
            found = "labels"
        elif j in keys and (distinct[j][0] > 20 or distinct[j][0] == distinct[j][1]):
            found = "ids" if distinct[j][0] else "empty"
        else:
            is_forced = j in chosen or table.is_array or len(names) == 1 + (label is not None)
            found = _feature(table, j, is_forced=is_forced, are_codes=j in keys)
        if not isinstance(found, str):
            features[Column(name, table.find(name) or j, found[1])] = found[0]
        elif j == 0 and id_ is None and found in (_TEXT, "row numbers") and names_rows(table, j):
            id_ = j
        elif found != "empty" or (table.header and table.header[j].strip()):
            uses[f"Left out ({found})"].append(name)
    roles = {"Label": label, "Id": id_, "Group": group}
    lines = [f"{role}: {names[j]}" for role, j in roles.items() if j is not None]
    lines += [f"{use}: {listed(columns)}" for use, columns in uses.items()]
    if not features:
        reasons = "; ".join(lines)
        raise UsageError(f"{table.name} has no columns to learn from ({reasons}). Pass --columns.")

    contents = Contents(stack([*features.values()]), header=names, notes=table.notes, columns=lines)
    id_name = None if id_ is None or _is_row_name(table, id_) else names[id_]
    is_named = table.header is not None
    contents.table = TableSchema((*features,), is_named, len(names), label, id_name, source.decimal)
    if label is not None:
        columns = [table.columns[label]]
        contents.y = replace(table, header=[names[label]], columns=columns, decimal=table.mark)
    if id_ is not None:
        contents.ids = table.texts(id_)
        contents.id_kind = "name" if id_name or source.id else "row name"
    if group is not None:
        contents.groups = table.texts(group)
    return contents


def stack(columns: list[np.ndarray]) -> np.ndarray:
    x = allocate((len(columns[0]), len(columns)), np.float64, "The table")
    for start in range(0, len(x), 4096):  # A block at a time stays in the cache.
        x[start : start + 4096] = np.array([c[start : start + 4096] for c in columns]).T
    return x


def is_id(name: str, position: int) -> bool:
    is_row_name = _ROW_NAME.fullmatch(name) and (position == 0 or name.strip())
    return bool(is_row_name or ID_NAME.fullmatch(name))


def count_distinct(table: Table, j: int) -> tuple[int, int]:
    """The number of different values in a column, and the number of cells that have one."""
    column = table.columns[j].drop_null()
    return len(column.unique()), len(column)


def names_rows(table: Table, j: int) -> bool:
    distinct, filled = count_distinct(table, j)
    return distinct == filled and all(len(str(cell)) < 80 for cell in table.columns[j][:100])


def _is_row_name(table: Table, j: int) -> bool:
    return table.header is None or bool(_ROW_NAME.fullmatch(table.header[j]))


def _group_rank(name: str) -> int:
    """0 for a person's column, 1 for a session's, 2 for a plain id, and 3 for any other."""
    patterns = [*_GROUP_NAMES, r"(?i)\s*id\s*"]
    return next((i for i, pattern in enumerate(patterns) if re.fullmatch(pattern, name)), 3)


def _find_label(table: Table, request: Request) -> int | None:
    if request.source.label is not None or request.purpose != "labelled":
        return table.find(request.source.label)
    usual = [j for j in map(table.find, USUAL_LABELS) if j is not None]
    return usual[0] if len(usual) == 1 else None


def _feature(
    table: Table, j: int, *, is_forced: bool, are_codes: bool
) -> tuple[np.ndarray, tuple[str, ...]] | str:
    """A column's coded cells and its levels, or else what it holds that is no feature."""
    column = table.columns[j]
    is_declared = are_codes or pa.types.is_dictionary(column.type)
    if not is_declared and (not table.holds_text(j) or _may_hold_numbers(column)):
        values = table.parsed(j)
        if not (wrong := np.isinf(values)).any():
            if not is_forced and np.isnan(values[0]) and np.isnan(values).all():
                return "empty"
            return "row numbers" if not is_forced and _counts_rows(values) else (values, ())
        numbers, words = np.isfinite(values).sum(), len(column.filter(wrong).unique())
        is_scale = wrong.sum() > 1 and len(column.unique()) <= min(12, len(values) // 2)
        is_slip = numbers >= wrong.sum() and (words <= 5 or 50 * wrong.sum() < numbers)
        if not table.holds_text(j) or (is_slip and not is_scale):
            table.numbers(j)  # Raises, with the place of the first wrong cell.
    distinct, filled = count_distinct(table, j)
    if not (is_forced or is_declared) and distinct > max(2, filled // 2):
        return _TEXT
    codes, texts = table.spelt(j)
    texts = ["" if text.lower() in MISSING else text for text in texts]
    if not is_forced and 2 * sum(bool(_DATE.match(text)) for text in texts) > len(texts):
        return "dates"
    texts = usual_spellings(texts, np.bincount(codes).tolist(), table.notes)
    index = {level: i for i, level in enumerate(sorted(set(texts) - {""}))}
    if len(index) < 2 - is_forced:
        return "one value"
    return np.array([index.get(text, np.nan) for text in texts])[codes], tuple(index)


def _may_hold_numbers(column: pa.ChunkedArray) -> bool:
    if marks_of(column[0].as_py() or ""):
        return True
    sample = [cell or "" for cell in column[:200].to_pylist()]
    return any(map(marks_of, sample)) or not any(map(is_word, sample))


def _counts_rows(values: np.ndarray) -> bool:
    """Whether these are whole numbers that never repeat and leave few out."""
    if values[0] % 1 or len(values := values[~np.isnan(values)]) < 8 or (values % 1).any():
        return False
    if len(values) < 20:
        return bool((np.diff(values) == 1).all())
    is_dense = len(values) <= np.ptp(values) + 1 < 2 * len(values)
    return bool(is_dense and len(np.unique(values)) == len(values))
