"""What a trial leaves to be drawn: plain dicts of arrays, stored beside its model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Exhibit = dict[str, Any]


def tiles(
    title: str,
    images: Any,
    *,
    signed: bool = False,
    captions: Sequence[str] = (),
    rows: Sequence[str] = (),
    compare: bool = False,
) -> Exhibit:
    """Small images (n, height, width, channels) in a grid, or in as many named `rows`.

    `signed` ones are each scaled about zero; the others are in [0, 1]. With `compare`, the exhibit
    is also drawn for the other trials of a small run.
    """
    images = np.nan_to_num(np.asarray(images, np.float32))
    if signed:
        images = 0.5 + 0.5 * images / (np.abs(images).max(axis=(1, 2, 3), keepdims=True) + 1e-30)
    if images.shape[-1] != 3:
        images = images.mean(axis=-1, keepdims=True)
    return {
        "kind": "tiles",
        "title": title,
        "images": np.round(255 * images.clip(0, 1)).astype(np.uint8),
        "captions": list(captions),
        "rows": list(rows),
        "compare": compare,
    }


def curves(
    title: str,
    x_label: str,
    y_label: str,
    series: dict[str, tuple[Any, Any]],
    *,
    log: str = "",
    dots: bool = False,
) -> Exhibit:
    """Named (x, y) series, as lines or `dots`; `log` holds the axes with a logarithmic scale."""
    lines = [{"label": k, "x": np.asarray(x), "y": np.asarray(y)} for k, (x, y) in series.items()]
    labels = {"title": title, "x_label": x_label, "y_label": y_label}
    return {"kind": "curves", **labels, "series": lines, "log": log, "dots": dots}


def confusion(truth: np.ndarray, guesses: np.ndarray, classes: Sequence[Any]) -> Exhibit:
    """The test split's confusion matrix, as the counts of the pairs that occur."""
    pairs, counts = np.unique(np.stack([truth, guesses]), axis=1, return_counts=True)
    return {
        "kind": "confusion",
        "title": "Confusion on the test split",
        "pairs": pairs,
        "counts": counts,
        "classes": [str(name) for name in classes],
    }
