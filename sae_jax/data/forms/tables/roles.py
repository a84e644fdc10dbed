"""What each column is for: a feature, the label, the id, the group, or nothing."""

import re
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sae_jax.data.forms.contents import Contents, Request
from sae_jax.data.forms.tables import keys
from sae_jax.data.forms.tables.numerals import NO_NUMBER, has_number, is_word, split_unit
from sae_jax.data.forms.tables.table import Table, stack
from sae_jax.data.schemas.table import Column, TableSchema
from sae_jax.data.spelling import listed, name_key, usual_spellings
from sae_jax.errors import UsageError

_DATE = re.compile(r"\d{1,4}([-/.])(\d\d?|[A-Za-z]{3})\1\d{1,4}|[A-Za-z]{3,9} \d\d?,? \d{4}")
_TEXT, _COUNTER, _DATES = "free text or names", "row numbers", "dates"
_THREADED_ROWS = 50_000


class _Feature(NamedTuple):
    coded: np.ndarray
    levels: tuple[str, ...] = ()
    unit: str = ""


def read(table: Table, request: Request) -> Contents:
    source, names = request.source, table.names
    chosen, ignored = table.find_all(source.columns), table.find_all(source.ignore)
    label, group, id_ = _find_label(table, request), *map(table.find, (source.group, source.id))
    taken = {label, group, id_, *chosen, *ignored}
    named_keys = [j for j in range(len(names)) if j not in taken and keys.is_key(table, j)]
    group = keys.evident_group(table, named_keys) if source.group is None else group
    id_ = keys.evident_id(table, named_keys) if source.id is None else id_
    is_unsupervised = request.purpose == "unlabelled" or source.data2 is not None
    drops_labels = is_unsupervised and request.purpose != "second view" and label is None
    is_alone = len(names) == 1 + (label is not None)

    def use(j: int) -> _Feature | str:
        if j in ignored or (chosen and j not in chosen):
            return "as asked"
        if j in table.index and j not in chosen:
            return "the index"
        if j in named_keys:
            is_id = table.count_distinct(j) > 20 or keys.is_unique(table, j)
            return "ids" if is_id else _category(table, j)
        is_forced = j in chosen or table.is_array or is_alone
        if drops_labels and not is_forced and name_key(names[j]) in keys.USUAL_LABELS:
            return "labels"
        return _feature(table, j, is_forced=is_forced)

    rest = [j for j in range(len(names)) if j not in (label, group, id_)]
    with ThreadPoolExecutor() as threads:
        apply = threads.map if len(table) > _THREADED_ROWS else map
        uses = dict(zip(rest, apply(use, rest), strict=True))
    if id_ is None and uses.get(0) in (_TEXT, _COUNTER, _DATES) and keys.is_unique(table, 0):
        del uses[id_ := 0]
    lines = _describe(table, {"Label": label, "Id": id_, "Group": group}, uses)
    features = {j: found for j, found in uses.items() if isinstance(found, _Feature)}
    if not features:
        raise UsageError(f"{table.name} has no columns to learn from ({'; '.join(lines)}).")
    for j in features:
        table.find(names[j])  # Raises if two columns have this name.

    x = stack([feature.coded for feature in features.values()])
    contents, id_name = Contents(x, header=names, notes=table.notes, columns=lines), None
    if label is not None:
        cells = [table.columns[label]]
        contents.y = replace(table, header=[names[label]], columns=cells, decimal=table.mark)
    if group is not None:
        contents.groups = table.texts(group)
    if id_ is not None:
        id_name = names[id_] if table.header and not keys.is_row_name(table, id_) else None
        contents.ids = table.texts(id_)
        contents.id_kind = "name" if id_name or source.id else "row name"
    # The unit joins the name, so a saved model can refuse the same column in another one.
    columns = tuple(
        Column(f"{names[j]} [{unit}]" if unit else names[j], j, levels)
        for j, (_, levels, unit) in features.items()
    )
    is_named = table.header is not None
    contents.table = TableSchema(columns, is_named, len(names), label, id_name, source.decimal)
    return contents


def _find_label(table: Table, request: Request) -> int | None:
    if request.source.label is not None or request.purpose != "labelled":
        return table.find(request.source.label)
    usual = table.find_all(keys.USUAL_LABELS)
    return usual.pop() if len(usual) == 1 else None


def _describe(
    table: Table, roles: dict[str, int | None], uses: dict[int, _Feature | str]
) -> list[str]:
    named = defaultdict(list, {r: [table.names[j]] for r, j in roles.items() if j is not None})
    for j, use in uses.items():
        if isinstance(use, str) and (use != "empty" or (table.header and table.header[j].strip())):
            named[f"Left out ({use})"].append(table.names[j])
    return [f"{use}: {listed(names)}" for use, names in named.items()]


def _feature(table: Table, j: int, *, is_forced: bool) -> _Feature | str:
    """A column's coded cells, or else what it holds that is no feature."""
    column = table.columns[j]
    if pa.types.is_dictionary(column.type):
        return _category(table, j, is_forced=is_forced)
    is_text = table.holds_text(j)
    if not is_text or _may_hold_numbers(table, j):
        values, unit = table.parsed(j), ""
        if np.isinf(values).any() and (unit := _usual_unit(table.sample(j))):
            values = table.parsed(j, unit)
        if not (wrong := np.isinf(values)).any():
            if not is_forced and np.isnan(values[0]) and np.isnan(values).all():
                return "empty"
            is_counter = not is_forced and keys.counts_rows(values)
            return _COUNTER if is_counter else _Feature(values, unit=unit)
        if not is_text or _are_slips(table, j, wrong, np.isfinite(values).sum()):
            table.numbers(j, unit)  # Raises, with the place of the first wrong cell.
    sample = table.sample(j)
    if not is_forced and 2 * sum(bool(_DATE.match(cell)) for cell in sample) > len(sample):
        return _DATES
    if not is_forced and table.count_distinct(j) > max(2, (len(table) - column.null_count) // 2):
        return _TEXT
    return _category(table, j, is_forced=is_forced)


def _category(table: Table, j: int, *, is_forced: bool = False) -> _Feature | str:
    codes, texts = table.spelt(j)
    texts = usual_spellings(texts, np.bincount(codes).tolist(), table.notes)
    index = {level: i for i, level in enumerate(sorted(set(texts) - {""}))}
    if len(index) < 2 - is_forced:
        return "one value" if index else "empty"
    return _Feature(np.array([index.get(text, np.nan) for text in texts])[codes], tuple(index))


def _may_hold_numbers(table: Table, j: int) -> bool:
    """Spares the slow parsing of every cell of a column of prose."""
    if re.fullmatch(r"[-\d.,]+\d", table.columns[j][0].as_py() or ""):
        return True
    sample = table.sample(j)
    return any(map(has_number, sample)) or not any(map(is_word, sample))


def _are_slips(table: Table, j: int, wrong: np.ndarray, numbers: int) -> bool:
    """Whether the `wrong` cells are faults among measurements, rather than a sign of text."""
    words = table.columns[j].filter(wrong)
    if len(words) > 1 and table.count_distinct(j) <= min(12, len(table) // 2):
        return False  # A scale, such as 0, 1, 2 and 3+.
    are_few = len(words.unique()) <= 5 or 50 * len(words) < numbers
    return numbers >= len(words) and (are_few or bool(_usual_unit(words[:200].to_pylist())))


def _usual_unit(cells: list[str]) -> str:
    """The unit that most of these cells have, or nothing."""
    units = Counter(split_unit(cell)[1] for cell in cells if cell.lower() not in NO_NUMBER)
    return next((unit for unit, count in units.items() if 2 * count > units.total()), "")
