"""Decides what each column is for: a feature, the label, the id, the group, or nothing."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sae_jax.data.arrays import stack_columns
from sae_jax.data.readers.raw_view import IdCandidates, RawView, ReadRequest
from sae_jax.data.schemas import Column, TableSchema
from sae_jax.data.source import Source
from sae_jax.data.spelling import (
    BOUNDS,
    MISSING_NUMBER,
    has_number,
    is_word,
    listed,
    name_key,
    normalise_spellings,
    split_unit,
)
from sae_jax.data.tables import keys
from sae_jax.errors import UsageError

if TYPE_CHECKING:
    from sae_jax.data.tables.table import Table


_DATE = re.compile(r"\d{1,4}([-/.])(\d\d?|[A-Za-z]{3})\1\d{1,4}|[A-Za-z]{3,9} \d\d?,? \d{4}")
_TEXT, _ROW_NUMBERS, _DATES = "free text or names", "row numbers", "dates"
_THREADED_ROWS = 50_000
_MAX_SCALE_LEVELS, _MAX_CATEGORY_IDS = 12, 20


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
    """The columns that a flag includes or leaves out."""


def _find_roles(table: Table, request: ReadRequest) -> _Roles:
    """Assigns roles from flags and names. `id_columns` later finds those that only values show."""
    source, every = request.source, range(len(table.columns))
    label, group, id_ = map(table.find, (source.label, source.group, source.id))
    if source.label is None and request.purpose == "labelled":
        label = usual.pop() if len(usual := table.find_all(keys.USUAL_LABELS)) == 1 else None
    given = table.find_all([*source.columns, *source.include, *source.ignore, *source.confounds])
    free = [j for j in every if j not in (label, id_) and j not in given and j not in table.lists]
    named = [j for j in free if j != group and keys.looks_like_id(table, j)]
    if id_ is None and request.sheet_ids:
        tried = [*named, *(j for j in free[:20] if j == group or not j or table.is_words(j))]
        id_ = _id_in_sheet(table, tried, set(request.sheet_ids))
    if id_ is None:
        id_ = table.find(getattr(request.schema, "id", None))
    id_ = keys.find_id_column(table, named) if id_ is None and source.id is None else id_
    if source.group is None:
        group = _find_group_column(table, named, id_)
    return _Roles(label, group, id_, named, given)


def _id_in_sheet(table: Table, tried: list[int], ids: set[str]) -> int | None:
    """Returns the first column whose values are mostly the sample sheet's ids."""
    for j in sorted(tried, key=lambda j: keys.is_row_name(table, j)):
        own = set(map(str.casefold, table.distinct_texts(j)[1]))
        if 2 * len(own & ids) > min(len(own), len(ids)):
            return j
    return None


def _find_group_column(table: Table, named: list[int], id_: int | None) -> int | None:
    """Finds an id column that repeats. With few values, one such as `store_id` is a category."""
    ranked = []
    for j in named if id_ is None else {*named, id_}:
        rank, count = keys.id_rank(name := table.names[j]), table.count_distinct(j)
        fewest = 2 if j == id_ or keys.is_named_as_group(name) else _MAX_CATEGORY_IDS
        is_repeated = fewest < count < len(table) - table.columns[j].null_count
        if is_repeated and (rank is not None or j == id_) and not keys.is_visit_counter(table, j):
            ranked.append((rank if rank is not None else np.inf, count, j))
    return min(ranked)[2] if ranked else None


def _apply_roles(
    view: RawView, table: Table, roles: _Roles, uses: Mapping[int, _Feature | str]
) -> None:
    """Gives `view` its labels, groups and ids, and records what became of each column."""
    if roles.label is not None:
        view.y = table.single_column(roles.label, table.decimal_mark)
    if roles.group is not None:
        view.groups = table.groups(roles.group)
    if roles.id is not None:
        is_own = table.header is not None and not keys.is_row_name(table, roles.id)
        view.ids = table.lazy_texts(roles.id)
        view.id_kind = "name" if is_own or roles.id not in roles.keys else "row name"
        if view.schema and is_own:
            view.schema = replace(view.schema, id=table.names[roles.id])
    final_settings = (
        roles.given | {*table.vector_columns} | table.find_all([*keys.USUAL_LABELS, "text"])
    )
    features = {j: k for k, j in enumerate(j for j in uses if isinstance(uses[j], _Feature))}
    doubtful = {j: features.get(j) for j in uses if j not in final_settings}
    view.candidates.append(IdCandidates(table, doubtful, np.arange(len(table))))
    own = {"Label": roles.label, "Id": roles.id, "Group": roles.group}
    lines = defaultdict(list, {role: [table.names[j]] for role, j in own.items() if j is not None})
    for j, use in uses.items():
        if isinstance(use, str) and (use != "empty" or (table.header and table.header[j].strip())):
            lines[f"Left out ({use})"].append(table.names[j])
    view.column_notes += [f"{use}: {listed(names)}" for use, names in lines.items()]
    view.column_names = [*view.column_names, *table.names]
    view.notes += table.notes


def read_metadata(view: RawView, table: Table, request: ReadRequest, skipped: str = "") -> None:
    """Reads a table that describes the rows of `view`. None of its columns is a feature."""
    roles, vector = _find_roles(table, request), table.find(skipped)
    if (text := table.find("word" if table.is_literal else "text")) is not None:
        roles = roles._replace(id=text) if table.is_literal else roles
        view.captions = None if request.source.id else table.lazy_texts(text)
    if roles.id is None and table.is_words(0) and 0 not in (*roles[:2], text, vector):
        roles = roles._replace(id=0 if keys.is_unique(table, 0) else None)
    rest = {*range(len(table.columns))} - {*roles[:3], vector}
    if forced := rest & table.find_all(request.source.include):
        raise UsageError(
            f"{table.place_of(min(forced))} is about the rows, and cannot be a feature."
        )
    view.column_notes += [f"Vectors: {skipped}"] * (vector is not None)
    _apply_roles(view, table, roles, dict.fromkeys(sorted(rest), "not a measurement"))
    view.sheet = table.sheet(table.find_all(request.source.confounds))


def _read_for_model(table: Table, schema: TableSchema, source: Source) -> RawView:
    """A new table, read by the schema of a model's training data."""
    view = RawView(schema.code(table), schema=schema, column_names=table.names)
    spare = sorted({*range(len(table.columns))} - {*schema.positions(table)})
    evident = keys.find_id_column(table, [j for j in spare if keys.looks_like_id(table, j)])
    has_names = 0 in spare and schema.label_position != 0 and all(map(is_word, table.sample(0)))
    first = 0 if has_names and keys.is_unique(table, 0) else None
    options = table.find(source.id), table.find(schema.id), evident, first, table.find("id")
    if (id_ := next((j for j in options if j is not None), None)) is not None:
        view.ids = table.texts(id_)
        view.id_kind = "row name" if keys.is_row_name(table, id_) else "name"
    if (label := table.find(source.label)) is not None:
        view.y = table.single_column(label, table.decimal_mark)
    if (group := table.find(source.group)) is not None:
        view.groups = table.groups(group)
    view.sheet = table.sheet(table.find_all(source.confounds))
    return view


def read(table: Table, request: ReadRequest) -> RawView:
    """Reads a table whose columns are the features."""
    if isinstance(request.schema, TableSchema):
        return _read_for_model(table, request.schema, request.source)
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
        """Returns column `j` as a feature, or the reason why it is left out."""
        if j in confounds:
            return "confounds"
        if j in ignored or (chosen and j not in roles.given):
            return "as asked"
        if j in table.vector_columns:
            return "lists"
        if j not in roles.given and (j in table.index or j in table.annotations):
            return "the index" if j in table.index else "not a measurement"
        if j in roles.keys and not is_alone:
            is_id = table.count_distinct(j) > _MAX_CATEGORY_IDS or keys.is_unique(table, j)
            return "ids" if is_id else _parse_category(table, j)
        is_forced = j in roles.given or table.is_array or is_alone
        if drops_labels and not is_forced and name_key(names[j]) in keys.USUAL_LABELS:
            return "labels"
        found = _parse_feature(table, j, is_forced=is_forced)
        if j > 0 or is_forced or isinstance(found, str):
            return found
        # The first column is judged now, since the views may have to be joined by it.
        is_serial = is_unsupervised and keys.serial_step(found.coded) == 1
        return _ROW_NUMBERS if is_serial or keys.are_row_numbers(found.coded) else found

    rest = [j for j in range(len(names)) if j not in roles[:3]]
    with ThreadPoolExecutor() as threads:
        apply = threads.map if len(table) > _THREADED_ROWS else map
        uses = dict(zip(rest, apply(use, rest), strict=True))
    is_first_unused = uses.get(0) in (_TEXT, _ROW_NUMBERS, _DATES)
    if roles.id is None and is_first_unused and keys.is_unique(table, 0):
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
    x = stack_columns([feature.coded for feature in features.values()] or [np.empty(0)])
    is_named = table.header is not None
    schema = TableSchema(columns, is_named, len(names), roles.label, decimal=source.decimal)
    _apply_roles(view := RawView(x, schema=schema), table, roles, uses)
    view.sheet = table.sheet({*confounds, roles.label} - {None})  # type: ignore[arg-type]
    if not features:
        raise UsageError(
            f"{table.name} has no columns to learn from ({'; '.join(view.column_notes)}). "
            "--include makes a column a feature."
        )
    for j in features:
        table.find(names[j])  # Raises if two columns have this name.
    return view


def _parse_feature(table: Table, j: int, *, is_forced: bool) -> _Feature | str:
    """Returns a column's coded cells, or the reason why it is no feature."""
    column = table.columns[j]
    if table.is_categorical(j):
        return _parse_category(table, j, is_forced=is_forced)
    is_text = table.holds_text(j)
    if not is_text or _may_hold_numbers(table, j):
        values, unit = table.parsed(j), ""
        if np.isinf(values).any() and (unit := _usual_unit(table.sample(j))):
            values = table.parsed(j, unit)
        if not (wrong := np.isinf(values)).any():
            if not is_forced and np.isnan(values[0]) and np.isnan(values).all():
                return "empty"
            if j in table.bounded:
                if table.count_distinct(j) <= _MAX_SCALE_LEVELS:
                    return _parse_category(table, j, is_forced=is_forced)
                table.notes.append(
                    f"In {table.names[j]!r}, a value such as <1 is read as its limit."
                )
            return _Feature(values, unit=unit)
        if not is_text or _are_typos(table, j, wrong, int(np.isfinite(values).sum())):
            table.numbers(j, unit)  # Raises, with the place of the first wrong cell.
    sample = table.sample(j)
    if not is_forced and 2 * sum(bool(_DATE.match(cell)) for cell in sample) > len(sample):
        return _DATES
    if not is_forced and table.count_distinct(j) > max(2, (len(table) - column.null_count) // 2):
        return _TEXT
    return _parse_category(table, j, is_forced=is_forced)


def _parse_category(table: Table, j: int, *, is_forced: bool = False) -> _Feature | str:
    """Codes a column by its levels. One value among gaps, as in a tick box, is a feature too."""
    codes, texts = table.distinct_texts(j)
    texts = normalise_spellings(texts, np.bincount(codes).tolist(), table.notes)
    index = {level: i for i, level in enumerate(sorted(set(texts) - {""}))}
    coded = np.array([index.get(text, np.nan) for text in texts])[codes]
    is_ticked = min(gaps := np.isnan(coded).sum(), len(coded) - gaps) > 2
    if len(index) < 2 - (is_forced or is_ticked):
        return "one value" if index else "empty"
    return _Feature(coded, tuple(index))


def _may_hold_numbers(table: Table, j: int) -> bool:
    """A quick test that spares parsing every cell of a column of prose."""
    if re.fullmatch(r"[-\d.,]+\d", table.columns[j][0].as_py() or ""):
        return True
    sample = [cell.lstrip(BOUNDS) for cell in table.sample(j)]
    return any(map(has_number, sample)) or not any(map(is_word, sample))


def _are_typos(table: Table, j: int, wrong: np.ndarray, numbers: int) -> bool:
    """Whether the `wrong` cells are mistakes among numbers, rather than a sign of a text column."""
    words = table.columns[j].filter(wrong)
    if len(words) > 1 and table.count_distinct(j) <= min(_MAX_SCALE_LEVELS, len(table) // 2):
        return False  # A scale, such as 0, 1, 2 and 3+.
    are_few = len(words.unique()) <= 5 or 50 * len(words) < numbers
    return numbers >= len(words) and (are_few or bool(_usual_unit(words[:200].to_pylist())))


def _usual_unit(cells: list[str]) -> str:
    """The unit that most of these cells have, or nothing."""
    units = Counter(split_unit(cell)[1] for cell in cells if cell.lower() not in MISSING_NUMBER)
    return next((unit for unit, count in units.items() if 2 * count > units.total()), "")


def orient(table: Table, request: ReadRequest) -> Table:
    """Returns the table with its samples in rows, transposing it if they are in columns."""
    table.decimal = request.source.decimal or table.decimal
    transposes = request.source.transpose
    if transposes is None and (transposes := _has_samples_in_columns(table, request)):
        table.notes.append(f"{table.name} has its samples in columns, so it is transposed.")
    return table.transposed() if transposes else table


def _has_samples_in_columns(table: Table, request: ReadRequest) -> bool:
    """Whether a model's column names run down the table, or the sheet's ids run across it."""
    schema, ids = request.schema, set(request.sheet_ids)
    trained = schema.columns if isinstance(schema, TableSchema) and schema.named else ()
    if not (table.header and len(table) and (trained or ids)):
        return False
    across, firsts = set(map(str.casefold, table.names)), range(min(len(table.columns), 5))
    down = (set(map(str.casefold, table.distinct_texts(j)[1])) for j in firsts)
    if names := {column.name.casefold() for column in trained}:
        return not names <= across and any(names <= column for column in down)

    def are_ids(found: set[str]) -> bool:
        return 2 * len(found & ids) > max(3, min(len(found), len(ids)))

    # A header of 0, 1, 2 and so on matches numbered samples by accident.
    is_numbered = table.names[-2:] == [str(len(table.columns) + n) for n in (-2, -1)]
    return are_ids(across) and not (is_numbered or any(map(are_ids, down)))
