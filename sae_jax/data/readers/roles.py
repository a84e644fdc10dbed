"""What each column is for: a feature, the label, the id, the group, or nothing."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sae_jax.data.arrays import stack
from sae_jax.data.readers.contents import Candidates, Contents, ReadRequest
from sae_jax.data.schemas import Column, TableSchema
from sae_jax.data.source import Source
from sae_jax.data.spelling import (
    BOUNDS,
    NO_NUMBER,
    has_number,
    is_word,
    listed,
    name_key,
    split_unit,
    usual_spellings,
)
from sae_jax.data.tables import keys
from sae_jax.errors import UsageError

if TYPE_CHECKING:
    from sae_jax.data.tables.table import Table


_DATE = re.compile(r"\d{1,4}([-/.])(\d\d?|[A-Za-z]{3})\1\d{1,4}|[A-Za-z]{3,9} \d\d?,? \d{4}")
_TEXT, _COUNTER, _DATES = "free text or names", "row numbers", "dates"
_THREADED_ROWS = 50_000
_MOST_LEVELS_OF_A_SCALE, _MOST_CATEGORY_IDS = 12, 20


class _Feature(NamedTuple):
    coded: np.ndarray
    levels: tuple[str, ...] = ()
    unit: str = ""


class _Roles(NamedTuple):
    label: int | None
    group: int | None
    id: int | None
    keys: list[int]
    """The columns that are named like ids."""
    given: set[int]
    """The columns that a flag makes features, or nothing."""


def _find_roles(table: Table, request: ReadRequest) -> _Roles:
    """From flags and names. What only values can show is left to `evidence`."""
    source, every = request.source, range(len(table.columns))
    label, group, id_ = map(table.find, (source.label, source.group, source.id))
    if source.label is None and request.purpose == "labelled":
        label = usual.pop() if len(usual := table.find_all(keys.USUAL_LABELS)) == 1 else None
    given = table.find_all([*source.columns, *source.include, *source.ignore, *source.confounds])
    free = [j for j in every if j not in (label, id_) and j not in given and j not in table.lists]
    named = [j for j in free if j != group and keys.is_key(table, j)]
    if id_ is None and request.sheet_ids:
        tried = [*named, *(j for j in free[:20] if j == group or not j or table.is_words(j))]
        id_ = _id_in_sheet(table, tried, set(request.sheet_ids))
    if id_ is None:
        id_ = table.find(getattr(request.schema, "id", None))
    id_ = keys.evident_id(table, named) if id_ is None and source.id is None else id_
    if source.group is None:
        group = _evident_group(table, named, id_)
    return _Roles(label, group, id_, named, given)


def _id_in_sheet(table: Table, tried: list[int], ids: set[str]) -> int | None:
    for j in sorted(tried, key=lambda j: keys.is_row_name(table, j)):
        own = set(map(str.casefold, table.spelt(j)[1]))
        if 2 * len(own & ids) > min(len(own), len(ids)):
            return j
    return None


def _evident_group(table: Table, named: list[int], id_: int | None) -> int | None:
    """An id that repeats. With few values, one such as `store_id` is a category instead."""
    ranked = []
    for j in {*named, id_} - {None}:
        assert j is not None
        rank, count = keys.rank(name := table.names[j]), table.count_distinct(j)
        fewest = 2 if j == id_ or keys.is_named_as_group(name) else _MOST_CATEGORY_IDS
        is_repeated = fewest < count < len(table) - table.columns[j].null_count
        if is_repeated and (rank is not None or j == id_) and not keys.counts_visits(table, j):
            ranked.append((rank if rank is not None else np.inf, count, j))
    return min(ranked)[2] if ranked else None


def _note_roles(
    contents: Contents, table: Table, roles: _Roles, uses: Mapping[int, _Feature | str]
) -> None:
    """Gives `contents` its labels, groups and ids, and says what became of each column."""
    if roles.label is not None:
        contents.y = table.only(roles.label, table.mark)
    if roles.group is not None:
        contents.groups = table.groups(roles.group)
    if roles.id is not None:
        is_own = table.header is not None and not keys.is_row_name(table, roles.id)
        contents.ids = table.lazy_texts(roles.id)
        contents.id_kind = "name" if is_own or roles.id not in roles.keys else "row name"
        if contents.table and is_own:
            contents.table = replace(contents.table, id=table.names[roles.id])
    spoken_for = {
        *roles.given,
        *table.vector_columns,
        *table.find_all([*keys.USUAL_LABELS, "text"]),
    }
    features = {j: k for k, j in enumerate(j for j in uses if isinstance(uses[j], _Feature))}
    doubtful = {j: features.get(j) for j in uses if j not in spoken_for}
    contents.candidates.append(Candidates(table, doubtful, np.arange(len(table))))
    own = {"Label": roles.label, "Id": roles.id, "Group": roles.group}
    lines = defaultdict(list, {role: [table.names[j]] for role, j in own.items() if j is not None})
    for j, use in uses.items():
        if isinstance(use, str) and (use != "empty" or (table.header and table.header[j].strip())):
            lines[f"Left out ({use})"].append(table.names[j])
    contents.columns += [f"{use}: {listed(names)}" for use, names in lines.items()]
    contents.header = [*contents.header, *table.names]
    contents.notes += table.notes


def describe_rows(
    contents: Contents, table: Table, request: ReadRequest, skipped: str = ""
) -> None:
    """Reads a table that is about the rows of `contents`. None of its columns is a feature."""
    roles, vector = _find_roles(table, request), table.find(skipped)
    if (text := table.find("word" if table.is_literal else "text")) is not None:
        roles = roles._replace(id=text) if table.is_literal else roles
        contents.captions = None if request.source.id else table.lazy_texts(text)
    if roles.id is None and table.is_words(0) and 0 not in (*roles[:2], text, vector):
        roles = roles._replace(id=0 if keys.is_unique(table, 0) else None)
    rest = {*range(len(table.columns))} - {*roles[:3], vector}
    if forced := rest & table.find_all(request.source.include):
        raise UsageError(
            f"{table.place_of(min(forced))} is about the rows, and cannot be a feature."
        )
    contents.columns += [f"Vectors: {skipped}"] * (vector is not None)
    _note_roles(contents, table, roles, dict.fromkeys(sorted(rest), "about the rows"))
    contents.sheet = table.sheet(table.find_all(request.source.confounds))


def _matched(table: Table, schema: TableSchema, source: Source) -> Contents:
    """A new table, read by the schema of a model's training data."""
    contents = Contents(schema.code(table), table=schema, header=table.names)
    spare = sorted({*range(len(table.columns))} - {*schema.positions(table)})
    evident = keys.evident_id(table, [j for j in spare if keys.is_key(table, j)])
    has_names = 0 in spare and schema.label_position != 0 and all(map(is_word, table.sample(0)))
    first = 0 if has_names and keys.is_unique(table, 0) else None
    options = table.find(source.id), table.find(schema.id), evident, first, table.find("id")
    if (id_ := next((j for j in options if j is not None), None)) is not None:
        contents.ids = table.texts(id_)
        contents.id_kind = "row name" if keys.is_row_name(table, id_) else "name"
    if (label := table.find(source.label)) is not None:
        contents.y = table.only(label, table.mark)
    if (group := table.find(source.group)) is not None:
        contents.groups = table.groups(group)
    contents.sheet = table.sheet(table.find_all(source.confounds))
    return contents


def read(table: Table, request: ReadRequest) -> Contents:
    if isinstance(request.schema, TableSchema):
        return _matched(table, request.schema, request.source)
    if not len(table):
        raise UsageError(f"{table.name} has a header but no examples below it.")
    source, names, roles = request.source, table.names, _find_roles(table, request)
    if len(names) == 1:
        roles = roles._replace(group=None, id=None)
    chosen, ignored = table.find_all(source.columns), table.find_all(source.ignore)
    is_unsupervised = request.purpose == "unlabelled" or len(source.inputs) > 1
    drops_labels = is_unsupervised and request.purpose != "second view" and roles.label is None
    confounds = table.find_all(source.confounds)
    is_alone = len(names) == 1 + (roles.label is not None)

    def use(j: int) -> _Feature | str:
        if j in confounds:
            return "confounds"
        if j in ignored or (chosen and j not in roles.given):
            return "as asked"
        if j in table.vector_columns:
            return "lists"
        if j not in roles.given and (j in table.index or j in table.annotations):
            return "the index" if j in table.index else "about the rows"
        if j in roles.keys and not is_alone:
            is_id = table.count_distinct(j) > _MOST_CATEGORY_IDS or keys.is_unique(table, j)
            return "ids" if is_id else _category(table, j)
        is_forced = j in roles.given or table.is_array or is_alone
        if drops_labels and not is_forced and name_key(names[j]) in keys.USUAL_LABELS:
            return "labels"
        found = _feature(table, j, is_forced=is_forced)
        if not (j or is_forced or isinstance(found, str)) and keys.serial_step(found.coded) == 1:
            is_row_number = found.coded[0] <= 1 and (np.diff(found.coded) > 0).all()
            return _COUNTER if is_row_number or is_unsupervised else found
        return found

    rest = [j for j in range(len(names)) if j not in roles[:3]]
    with ThreadPoolExecutor() as threads:
        apply = threads.map if len(table) > _THREADED_ROWS else map
        uses = dict(zip(rest, apply(use, rest), strict=True))
    if roles.id is None and uses.get(0) in (_TEXT, _COUNTER, _DATES) and keys.is_unique(table, 0):
        roles = roles._replace(id=0)
        del uses[0]
    if table.is_array or is_alone:
        roles = roles._replace(given=set(uses))
    features = {j: found for j, found in uses.items() if isinstance(found, _Feature)}
    # The unit joins the name, so a saved model can refuse the same column in another one.
    columns = tuple(
        Column(f"{names[j]} [{unit}]" if unit else names[j], j, levels)
        for j, (_, levels, unit) in features.items()
    )
    x = stack([feature.coded for feature in features.values()] or [np.empty(0)])
    is_named = table.header is not None
    schema = TableSchema(columns, is_named, len(names), roles.label, decimal=source.decimal)
    _note_roles(contents := Contents(x, table=schema), table, roles, uses)
    contents.sheet = table.sheet({*confounds, roles.label} - {None})  # type: ignore[arg-type]
    if not features:
        raise UsageError(
            f"{table.name} has no columns to learn from ({'; '.join(contents.columns)}). "
            "--include makes a column a feature."
        )
    for j in features:
        table.find(names[j])  # Raises if two columns have this name.
    return contents


def _feature(table: Table, j: int, *, is_forced: bool) -> _Feature | str:
    """A column's coded cells, or else what it holds that is no feature."""
    column = table.columns[j]
    if table.is_categorical(j):
        return _category(table, j, is_forced=is_forced)
    is_text = table.holds_text(j)
    if not is_text or _may_hold_numbers(table, j):
        values, unit = table.parsed(j), ""
        if np.isinf(values).any() and (unit := _usual_unit(table.sample(j))):
            values = table.parsed(j, unit)
        if not (wrong := np.isinf(values)).any():
            if not is_forced and np.isnan(values[0]) and np.isnan(values).all():
                return "empty"
            if j in table.bounded:
                if table.count_distinct(j) <= _MOST_LEVELS_OF_A_SCALE:
                    return _category(table, j, is_forced=is_forced)
                table.notes.append(
                    f"In {table.names[j]!r}, a value such as <1 is read as its limit."
                )
            return _Feature(values, unit=unit)
        if not is_text or _are_slips(table, j, wrong, int(np.isfinite(values).sum())):
            table.numbers(j, unit)  # Raises, with the place of the first wrong cell.
    sample = table.sample(j)
    if not is_forced and 2 * sum(bool(_DATE.match(cell)) for cell in sample) > len(sample):
        return _DATES
    if not is_forced and table.count_distinct(j) > max(2, (len(table) - column.null_count) // 2):
        return _TEXT
    return _category(table, j, is_forced=is_forced)


def _category(table: Table, j: int, *, is_forced: bool = False) -> _Feature | str:
    """One value among gaps is a feature too, as where a box is ticked or left blank."""
    codes, texts = table.spelt(j)
    texts = usual_spellings(texts, np.bincount(codes).tolist(), table.notes)
    index = {level: i for i, level in enumerate(sorted(set(texts) - {""}))}
    coded = np.array([index.get(text, np.nan) for text in texts])[codes]
    is_ticked = min(gaps := np.isnan(coded).sum(), len(coded) - gaps) > 2
    if len(index) < 2 - (is_forced or is_ticked):
        return "one value" if index else "empty"
    return _Feature(coded, tuple(index))


def _may_hold_numbers(table: Table, j: int) -> bool:
    """Spares the slow parsing of every cell of a column of prose."""
    if re.fullmatch(r"[-\d.,]+\d", table.columns[j][0].as_py() or ""):
        return True
    sample = [cell.lstrip(BOUNDS) for cell in table.sample(j)]
    return any(map(has_number, sample)) or not any(map(is_word, sample))


def _are_slips(table: Table, j: int, wrong: np.ndarray, numbers: int) -> bool:
    """Whether the `wrong` cells are faults among measurements, rather than a sign of text."""
    words = table.columns[j].filter(wrong)
    if len(words) > 1 and table.count_distinct(j) <= min(_MOST_LEVELS_OF_A_SCALE, len(table) // 2):
        return False  # A scale, such as 0, 1, 2 and 3+.
    are_few = len(words.unique()) <= 5 or 50 * len(words) < numbers
    return numbers >= len(words) and (are_few or bool(_usual_unit(words[:200].to_pylist())))


def _usual_unit(cells: list[str]) -> str:
    """The unit that most of these cells have, or nothing."""
    units = Counter(split_unit(cell)[1] for cell in cells if cell.lower() not in NO_NUMBER)
    return next((unit for unit, count in units.items() if 2 * count > units.total()), "")


def turned(table: Table, request: ReadRequest) -> Table:
    """With its samples in rows. The sheet's ids, or a model's columns, show where they are."""
    table.decimal = request.source.decimal or table.decimal
    if (is_turned := request.source.transpose) is None and table.header and len(table):
        trained = (
            getattr(request.schema, "columns", ()) if getattr(request.schema, "named", 0) else ()
        )
        names, ids = {column.name.casefold() for column in trained}, set(request.sheet_ids)
        if not (names or ids):
            return table
        across = set(map(str.casefold, table.names))
        firsts = range(min(len(table.columns), 5))
        down = (set(map(str.casefold, table.spelt(j)[1])) for j in firsts)
        is_counted = table.names[-2:] == [str(len(table.columns) + n) for n in (-2, -1)]

        def share(found: set[str], wanted: set[str]) -> float:
            return len(found & wanted) / max(3, min(len(found), len(wanted)))

        if names:
            is_turned = not names <= across and any(names <= column for column in down)
        else:
            is_down = any(share(column, ids) > 0.5 for column in down)
            is_turned = share(across, ids) > 0.5 and not (is_down or is_counted)
        table.notes += [
            f"{table.name} has its samples in columns, so it is transposed."
        ] * is_turned
    return table.transposed() if is_turned else table
