"""The schemas of a format 1 model, which recorded only shapes and a few facts of its reading."""

from typing import Any

Json = dict[str, Any]


def schemas_of(card: Json) -> list[Json]:
    """A schema for each view, as JSON, that gives the model the numbers it always got."""
    return [
        (_image if len(view["shape"]) == 3 else _table)(view, card["reading"], index)
        for index, view in enumerate(card["views"])
    ]


def _image(view: Json, reading: Json, index: int) -> Json:
    is_half = bool(reading.get("halves"))
    return {
        "kind": "image",
        "image": reading["shape"] if is_half else view["shape"],
        "low": 0.0,
        "high": 255.0 if view["bytes"] else 1.0,
        "bytes": view["bytes"],
        "half": index if is_half else None,
        "resized": bool(reading.get("resized")) and (is_half or index == 0),
        "format_1": True,
    }


def _table(view: Json, reading: Json, index: int) -> Json:
    (width,) = view["shape"]
    names = reading.get("target_columns" if index else "columns")
    # A file without names could have one column more than the model takes: the label.
    label = None if index else reading.get("label_position")
    if label is not None and label > width:
        label = None
    positions = [j for j in range(width + (label is not None)) if j != label]
    return {
        "kind": "table",
        "columns": [
            {"name": names[i] if names else str(j + 1), "position": j}
            for i, j in enumerate(positions)
        ],
        "named": names is not None,
        "file_width": width + (label is not None),
        "label_position": label,
        "decimal": reading.get("decimal"),
    }
