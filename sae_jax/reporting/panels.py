"""Panels: the data of a report's figures and tables, as plain dicts that a trial can store."""

from collections.abc import Mapping, Sequence
from typing import Literal, NotRequired, TypedDict

import numpy as np
import numpy.typing as npt

MOST_ROWS = 2**17
"""The most rows of a table with a row for each sample, since every trial stores its own."""


class TilesPanel(TypedDict):
    kind: Literal["tiles"]
    title: str
    images: np.ndarray
    captions: list[str]
    rows: list[str]
    compare: bool
    numbered: NotRequired[bool]


class Curve(TypedDict):
    label: str
    x: np.ndarray
    y: np.ndarray
    spread: NotRequired[np.ndarray]


class CurvesPanel(TypedDict):
    kind: Literal["curves"]
    title: str
    x_label: str
    y_label: str
    series: list[Curve]
    log: str
    dots: bool
    ticks: NotRequired[list[str]]


class MatrixPanel(TypedDict):
    kind: Literal["matrix"]
    title: str
    values: np.ndarray
    colours: str
    rows: list[str]
    columns: list[str]
    x_label: str
    y_label: str


class ConfusionPanel(TypedDict):
    kind: Literal["confusion"]
    title: str
    pairs: np.ndarray
    counts: np.ndarray
    classes: list[str]


class TablePanel(TypedDict):
    """A table. Those of the selected trial become CSV files, and the page shows the first rows."""

    kind: Literal["table"]
    title: str
    header: list[str]
    rows: list[list[str | float]]


FigurePanel = TilesPanel | CurvesPanel | MatrixPanel | ConfusionPanel
Panel = FigurePanel | TablePanel


def tiles(
    title: str,
    images: npt.ArrayLike,
    *,
    signed: bool = False,
    captions: Sequence[str] = (),
    rows: Sequence[str] = (),
    compare: bool = False,
) -> TilesPanel:
    """Small images (n, height, width, channels) in a square grid, or in the named `rows`.

    Pixels lie in [0, 1], unless the images are `signed` filters, which are each scaled about zero
    and numbered. With `compare`, the panel is drawn for every trial of a small run.
    """
    pixels = np.nan_to_num(np.asarray(images, np.float32))
    if signed:
        pixels = 0.5 + 0.5 * pixels / (np.abs(pixels).max(axis=(1, 2, 3), keepdims=True) + 1e-30)
    if pixels.shape[-1] != 3:
        pixels = pixels.mean(axis=-1, keepdims=True)
    return TilesPanel(
        kind="tiles",
        title=title,
        images=np.round(255 * pixels.clip(0, 1)).astype(np.uint8),
        captions=list(captions),
        rows=list(rows),
        compare=compare,
        numbered=signed,
    )


def curves(
    title: str,
    x_label: str,
    y_label: str,
    series: Mapping[str, tuple[npt.ArrayLike, npt.ArrayLike]],
    *,
    log: str = "",
    dots: bool = False,
) -> CurvesPanel:
    """Named (x, y) series, as lines or `dots`. `log` names the axes that may be logarithmic."""
    lines = [Curve(label=k, x=np.asarray(x), y=np.asarray(y)) for k, (x, y) in series.items()]
    return CurvesPanel(
        kind="curves",
        title=title,
        x_label=x_label,
        y_label=y_label,
        series=lines,
        log=log,
        dots=dots,
    )


def losses(title: str, history: Mapping[str, np.ndarray]) -> CurvesPanel:
    """A loss and each of its terms, from an optimiser's history."""
    unit = "epoch" if "epoch" in history and history["epoch"][-1] > 3 else "step"
    names = [name for name in history if name not in ("step", "epoch", "score")]
    # Zeros are left out, since a single one would rule out the log scale for every term.
    shown = {name: np.where(history[name] == 0, np.nan, history[name]) for name in names}
    series = {name: (history[unit], shown[name]) for name in sorted(names, key="loss".__ne__)}
    return curves(title, unit, "loss", series, log="y")


def confusion(truth: np.ndarray, guesses: np.ndarray, classes: Sequence[object]) -> ConfusionPanel:
    """The test rows' confusion matrix, as the counts of the pairs that occur."""
    pairs, counts = np.unique(np.stack([truth, guesses]), axis=1, return_counts=True)
    names = [str(name) for name in classes]
    title = "Confusion on the test rows"
    return ConfusionPanel(kind="confusion", title=title, pairs=pairs, counts=counts, classes=names)


def _cells(values: np.ndarray) -> list[str | float]:
    """A column's cells, which are empty where it has NaN."""
    has_gaps = values.dtype.kind == "f" and np.isnan(values).any()
    return (np.where(np.isnan(values), "", values.astype(object)) if has_gaps else values).tolist()


def table(title: str, columns: Mapping[str, npt.ArrayLike]) -> TablePanel:
    rows = zip(*(_cells(np.asarray(cells)) for cells in columns.values()), strict=True)
    return TablePanel(kind="table", title=title, header=[*columns], rows=[*map(list, rows)])
