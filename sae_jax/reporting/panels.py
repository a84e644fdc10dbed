"""What a trial leaves to be shown: plain dicts of arrays, stored beside its model."""

from collections.abc import Mapping, Sequence
from typing import Literal, NotRequired, TypedDict

import numpy as np
import numpy.typing as npt

MOST_ROWS = 2**17
"""Of a table about samples, which every trial stores."""


class Tiles(TypedDict):
    kind: Literal["tiles"]
    title: str
    images: np.ndarray
    captions: list[str]
    rows: list[str]
    compare: bool
    numbered: NotRequired[bool]


class Series(TypedDict):
    label: str
    x: np.ndarray
    y: np.ndarray
    spread: NotRequired[np.ndarray]


class Curves(TypedDict):
    kind: Literal["curves"]
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    log: str
    dots: bool
    ticks: NotRequired[list[str]]


class Matrix(TypedDict):
    kind: Literal["matrix"]
    title: str
    values: np.ndarray
    colours: str
    rows: list[str]
    columns: list[str]
    x_label: str
    y_label: str


class Confusion(TypedDict):
    kind: Literal["confusion"]
    title: str
    pairs: np.ndarray
    counts: np.ndarray
    classes: list[str]


class TablePanel(TypedDict):
    """The selected trial's becomes a CSV file of the run, and the page shows its first rows."""

    kind: Literal["table"]
    title: str
    header: list[str]
    rows: list[list[str | float]]


Figure = Tiles | Curves | Matrix | Confusion
Panel = Figure | TablePanel


def tiles(
    title: str,
    images: npt.ArrayLike,
    *,
    signed: bool = False,
    captions: Sequence[str] = (),
    rows: Sequence[str] = (),
    compare: bool = False,
) -> Tiles:
    """Small images (n, height, width, channels) in a grid, or in as many named `rows`.

    `signed` ones are filters: each is scaled about zero, and numbered. The others are in [0, 1].
    With `compare`, the exhibit is also drawn for the other trials of a small run.
    """
    pixels = np.nan_to_num(np.asarray(images, np.float32))
    if signed:
        pixels = 0.5 + 0.5 * pixels / (np.abs(pixels).max(axis=(1, 2, 3), keepdims=True) + 1e-30)
    if pixels.shape[-1] != 3:
        pixels = pixels.mean(axis=-1, keepdims=True)
    return Tiles(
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
) -> Curves:
    """Named (x, y) series, as lines or `dots`; `log` holds the axes with a logarithmic scale."""
    lines = [Series(label=k, x=np.asarray(x), y=np.asarray(y)) for k, (x, y) in series.items()]
    return Curves(
        kind="curves",
        title=title,
        x_label=x_label,
        y_label=y_label,
        series=lines,
        log=log,
        dots=dots,
    )


def losses(title: str, history: Mapping[str, np.ndarray]) -> Curves:
    """A loss and each of its terms, from an optimiser's history."""
    unit = "epoch" if "epoch" in history and history["epoch"][-1] > 3 else "step"
    names = [name for name in history if name not in ("step", "epoch", "score")]
    # A term that is ever 0 would cost all the others their log scale.
    shown = {name: np.where(history[name] == 0, np.nan, history[name]) for name in names}
    series = {name: (history[unit], shown[name]) for name in sorted(names, key="loss".__ne__)}
    return curves(title, unit, "loss", series, log="y")


def confusion(truth: np.ndarray, guesses: np.ndarray, classes: Sequence[object]) -> Confusion:
    """The test rows' confusion matrix, as the counts of the pairs that occur."""
    pairs, counts = np.unique(np.stack([truth, guesses]), axis=1, return_counts=True)
    names = [str(name) for name in classes]
    title = "Confusion on the test rows"
    return Confusion(kind="confusion", title=title, pairs=pairs, counts=counts, classes=names)


def _cells(values: np.ndarray) -> list[str | float]:
    """A number that is not known becomes an empty cell."""
    has_gaps = values.dtype.kind == "f" and np.isnan(values).any()
    return (np.where(np.isnan(values), "", values.astype(object)) if has_gaps else values).tolist()


def table(title: str, columns: Mapping[str, npt.ArrayLike]) -> TablePanel:
    rows = zip(*(_cells(np.asarray(cells)) for cells in columns.values()), strict=True)
    return TablePanel(
        kind="table", title=title, header=list(columns), rows=[list(row) for row in rows]
    )
