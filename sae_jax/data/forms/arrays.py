"""Named arrays, from NumPy's files or from memory, where data frames may stand in for them."""

import re
from collections.abc import Mapping, Sized
from pathlib import Path

import numpy as np

from sae_jax.data.examples import as_examples, is_tabular
from sae_jax.data.forms.contents import SPLIT_NAMES, TRAIN, Contents, Request, Values
from sae_jax.data.limits import check_size
from sae_jax.data.spelling import listed
from sae_jax.errors import UsageError


def read_file(path: Path, request: Request) -> Contents:
    check_size(path.stat().st_size, path)
    try:
        with path.open("rb") as file:
            if isinstance(loaded := np.load(file), np.ndarray):
                return _read_named({"x": loaded}, str(path), request)
            check_size(sum(info.file_size for info in loaded.zip.infolist()), path)
            return _read_named(loaded, str(path), request)
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(
            f"{path} is truncated, is not NumPy's, or holds pickled objects, which could run any "
            "code. Save numbers or text with numpy.save, after astype(float) or astype(str)."
        ) from error


def read(data: object, request: Request) -> Contents:
    if isinstance(data, tuple) and len(data) == 2:
        data = {"x": data[0], "y": data[1]}
    named = data if isinstance(data, Mapping) else {"x": data}
    copies = {key: _copy(raw) for key, raw in named.items() if raw is not None}
    return _read_named(copies, "The data", request)


def _copy(raw: object) -> object:
    if is_tabular(raw):
        return raw
    try:
        array = np.array(raw, order="C")
    except ValueError as error:
        raise UsageError(f"The examples must all have one shape: {error}") from error
    return np.array(raw, object) if array.dtype.kind == "U" else array  # None stays missing.


def _read_named(arrays: Mapping[str, object], what: str, request: Request) -> Contents:
    """Arrays named as in an .npz file. They are not copied, and may be changed."""
    keys: dict[tuple[str, int], str] = {}
    for key in arrays:
        match = re.fullmatch(r"(x|y|groups|ids)(?:_(\w+))?", str(key).lower())
        split = SPLIT_NAMES.get(match[2] or "train") if match else None
        if match and split is not None and keys.setdefault((match[1], split), key) != key:
            raise UsageError(f"{what} has both {keys[match[1], split]} and {key}. Remove one.")
    splits = sorted(split for kind, split in keys if kind == "x")
    if not splits or (TRAIN not in splits and request.purpose != "inputs"):
        raise UsageError(
            f"{what} holds {listed([*map(str, arrays)]) or 'nothing'}. Name its arrays x and y, "
            "or x_train and y_train with an optional x_test and y_test."
        )
    parts = [arrays[keys["x", split]] for split in splits]
    counts = dict(zip(splits, map(_length, parts), strict=True))
    has_own_labels = request.purpose == "labelled" and ("y", TRAIN) in keys
    asked = request._replace(purpose="first view") if has_own_labels else request
    contents = _examples(parts, what, asked)
    contents.sizes = [counts.get(split, 0) for split in range(3)]

    def beside_x(kind: str) -> "Values | None":
        if not any(kind == other for other, _ in keys):
            return None
        if lone := [keys["x", split] for split in splits if (kind, split) not in keys]:
            raise UsageError(f"{what} has {lone[0]} but no {kind}{lone[0][1:]}. Add it.")
        found = [arrays[keys[kind, split]] for split in splits]
        if (lengths := [*map(_length, found)]) != [*counts.values()]:
            raise UsageError(
                f"{what} has {[*counts.values()]} examples but {lengths} rows of {kind}. The row "
                "counts must match, with row i of each describing the same example."
            )
        if any(map(_is_reordered, parts, found)):
            raise UsageError(
                f"{what} has x and {kind} with one index in two orders. To pair them by index, "
                f"pass {kind}.loc[x.index]; to pair them in order, pass {kind}.to_numpy()."
            )
        return _joined(found, f"The {kind} arrays of {what}")

    if request.purpose in ("labelled", "first view") and (y := beside_x("y")) is not None:
        contents.y, contents.header = y, [*contents.header, "y"]
    if (groups := beside_x("groups")) is not None:
        contents.groups, contents.header = _names(groups), [*contents.header, "groups"]
    if (ids := beside_x("ids")) is not None:
        contents.ids, contents.id_kind = _names(ids), "name"
    if unused := [str(key) for key in arrays if key not in keys.values()]:
        contents.notes.append(f"These arrays are left out: {listed(unused)}.")
    return contents


def _examples(parts: list[object], what: str, request: Request) -> Contents:
    if any(map(is_tabular, parts)):
        from sae_jax.data.forms import tables

        return tables.read(tables.frames.to_table(parts), request)
    is_column = np.asarray(parts[0]).ndim == 1 and request.purpose in ("second view", "inputs")
    first, *rest = (as_examples(np.asarray(p)[:, None] if is_column else p) for p in parts)
    if len({(part.shape[1:], part.dtype == np.uint8) for part in (first, *rest)}) > 1:
        raise UsageError(f"The x arrays of {what} differ in shape or type. Save every split alike.")
    if not rest:
        return Contents(first)
    # Growing the first array's own memory spares a second copy of the whole set.
    x, count = first if first.base is None else first.base, len(first)
    x.resize((count + sum(map(len, rest)), *first.shape[1:]), refcheck=False)
    np.concatenate(rest, out=x[count:])
    return Contents(x)


def without_index(raw: object) -> object:
    return raw.reset_index(drop=True) if hasattr(raw, "reset_index") else raw


def _is_reordered(x: object, y: object) -> bool:
    left, right = getattr(x, "axes", None), getattr(y, "axes", None)
    return bool(left and right and not left[0].equals(right[0]) and left[0].isin(right[0]).all())


def _length(part: object) -> int:
    return len(part) if isinstance(part, Sized) and getattr(part, "shape", None) != () else 0


def _joined(parts: list[object], what: str) -> Values:
    if any(not isinstance(part, np.ndarray) or part.dtype == object for part in parts):
        from sae_jax.data.forms.tables.frames import to_table

        return to_table([*map(without_index, parts)])
    arrays = [np.asarray(part) for part in parts]
    if len({(array.shape[1:], array.dtype.kind in "SU") for array in arrays}) > 1:
        raise UsageError(f"{what} differ in shape or type. Save them alike.")
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]


def _names(column: Values) -> np.ndarray:
    """Ids or groups as whole numbers or text."""
    values = column if isinstance(column, np.ndarray) else column.texts(0)
    if values.shape[1:] not in ((), (1,)):
        raise UsageError(f"Ids and groups need one value a row, but have shape {values.shape}.")
    return values.ravel() if values.dtype.kind in "iu" else values.ravel().astype(str)
