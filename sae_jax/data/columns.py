"""Which columns of a CSV file are the inputs, and which is the label."""

import itertools
from collections import Counter
from typing import NamedTuple

from sae_jax.data.contents import Request
from sae_jax.data.numerals import MISSING_WORDS, is_number
from sae_jax.data.sheets import Sheet, name_key
from sae_jax.errors import UsageError

_USUAL_LABELS = ("label", "class", "target")
# A row number would give away the class in a sorted file.
_ROW_NAMES = ("", "id", "index", "unnamed: 0")
_LISTED_NAMES = 8
_SAMPLE_ROWS = 100


class Columns(NamedTuple):
    inputs: list[int]
    label: int | None
    notes: list[str]


def known_names(request: Request) -> set[str]:
    """Names that the header is expected to hold."""
    names = [*request.trained.get("columns", ())]
    if request.label is not None:
        names.append(request.label)
    elif request.purpose == "labelled":
        names += _USUAL_LABELS
    return set(map(name_key, names))


def column_names(sheet: Sheet) -> list[str]:
    """The header, or the columns' numbers from 1 if there is none."""
    if sheet.header is None:
        return [str(number) for number in range(1, sheet.width + 1)]
    return [name.strip() for name in sheet.header]


def choose_columns(sheet: Sheet, request: Request) -> Columns:
    keys = [name_key(name) for name in column_names(sheet)]
    trained = request.trained.get("columns")
    if trained is not None and sheet.header is not None:
        return Columns(_match_by_name(sheet, keys, trained), None, [])
    _check_distinct(sheet, [key for key in keys if key])

    label = _find_label(sheet, keys, request)
    sample = [row.cells for row in itertools.islice(sheet.rows(), _SAMPLE_ROWS)]
    inputs, notes = [], []
    for i, (key, name) in enumerate(zip(keys, column_names(sheet), strict=True)):
        if i == label:
            continue
        column = f"Column {name or i + 1} of {sheet.path.name}"
        is_named = sheet.header is not None and bool(key)
        if not any(is_number(cells[i]) for cells in sample):
            texts = {cells[i].strip().lower() for cells in sample} - {"", *MISSING_WORDS}
            if texts:
                notes.append(
                    f"{column} holds text, such as {min(texts)[:30]!r}, so it is left out."
                )
            elif is_named:
                inputs.append(i)  # Its missing values are reported as they are read.
        elif key in _ROW_NAMES and (is_named or i == 0):
            notes.append(f"{column} numbers the rows, so it is left out.")
        else:
            inputs.append(i)
    if not inputs:
        raise UsageError(f"{sheet.path} has no columns to learn from. Add columns of numbers.")
    if label is not None and request.label is None:
        notes.append(f"The labels are the column {column_names(sheet)[label]!r}.")
    return Columns(inputs, label, notes)


def _find_label(sheet: Sheet, keys: list[str], request: Request) -> int | None:
    if request.purpose == "inputs":
        # Without names to go by, one column more than in training is the label.
        if [sheet.width - 1] != request.trained.get("shape"):
            return None
        usual = next((keys.index(name) for name in _USUAL_LABELS if name in keys), None)
        return request.trained.get("label_position", usual)
    if request.label is not None and name_key(request.label) in keys:
        return keys.index(name_key(request.label))
    if request.second_view or (request.label is None and request.purpose == "paired"):
        return None
    if request.label is None and len(usual_keys := set(keys) & set(_USUAL_LABELS)) == 1:
        return keys.index(usual_keys.pop())

    fault = "needs a label column" if request.label is None else f"has no column {request.label!r}"
    if sheet.header is None:
        raise UsageError(
            f"{sheet.path} {fault}, and it has no header. Add one, or give the column's number, "
            f"from --label=1 to --label={sheet.width}."
        )
    raise UsageError(f"{sheet.path} {fault}. Pass --label=COLUMN: {_list(column_names(sheet))}.")


def _match_by_name(sheet: Sheet, keys: list[str], trained: list[str]) -> list[int]:
    positions = {key: i for i, key in enumerate(keys)}
    wanted = [name_key(name) for name in trained]
    if missing := [name for name in trained if name_key(name) not in positions]:
        raise UsageError(
            f"{sheet.path} lacks columns that the model was trained on: {_list(missing)}. "
            "Add or rename them."
        )
    needed = set(wanted)
    _check_distinct(sheet, [key for key in keys if key in needed])
    return [positions[key] for key in wanted]


def _check_distinct(sheet: Sheet, keys: list[str]) -> None:
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise UsageError(f"{sheet.path} has two columns named {repeated[0]!r}. Rename one.")


def _list(names: list[str]) -> str:
    if len(names) > _LISTED_NAMES:
        names = [*names[: _LISTED_NAMES - 2], "...", *names[-2:]]
    return ", ".join(names)
