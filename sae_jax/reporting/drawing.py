"""Draw an exhibit as a PNG."""

import io
import math
import warnings
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sae_jax.reporting.exhibits import Exhibit

_STYLE: Any = {
    # Class names are text, even with a dollar sign in them.
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_MOST_NAMED_CLASSES, _MOST_DRAWN_CLASSES, _MOST_WRITTEN_CELLS = 30, 1000, 15**2
_LONGEST_NAME = 24


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "\u2026"


def _tiles(figure: Figure, axes: Axes, exhibit: Exhibit) -> None:
    images, captions, names = exhibit["images"], exhibit["captions"], exhibit["rows"]
    count, height, width, channels = images.shape
    columns = count // len(names) if names else math.ceil(math.sqrt(count))
    rows, gap = math.ceil(count / columns), max(1, width // 12)
    step_y, step_x = height + gap + (math.ceil(width / 4) if captions else 0), width + gap
    sheet = np.full((rows * step_y, columns * step_x, channels), 255, np.uint8)
    for index, image in enumerate(images):
        top, left = index // columns * step_y, index % columns * step_x
        sheet[top : top + height, left : left + width] = image
        if captions:
            caption = _short(captions[index])
            size = min(8, 110 / max(len(caption), 1))
            axes.text(
                left + width / 2 - 0.5, top + height, caption, ha="center", va="top", size=size
            )
    axes.imshow(np.broadcast_to(sheet, (*sheet.shape[:2], 3)), interpolation="nearest")
    axes.set_xticks([])
    axes.set_yticks([row * step_y + height / 2 for row in range(len(names))], names)
    axes.tick_params(length=0)
    axes.set_frame_on(False)
    inches = 8 if names else 5.2
    figure.set_size_inches(inches, min(8, inches * sheet.shape[0] / sheet.shape[1] + 0.4))


def _curves(_: Figure, axes: Axes, exhibit: Exhibit) -> None:
    for series in exhibit["series"]:
        few = np.count_nonzero(np.isfinite(series["y"])) <= 30
        style = "." if exhibit["dots"] else "o-" if few else "-"
        axes.errorbar(
            series["x"], series["y"], series.get("spread"), fmt=style, ms=4, label=series["label"]
        )
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        values = np.concatenate([series[name] for series in exhibit["series"]])
        values = values[np.isfinite(values)]
        if name in exhibit["log"] and len(values) and 0 < 10 * values.min() <= values.max():
            axes.set(**{f"{name}scale": "log"})
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    if ticks := exhibit.get("ticks"):
        axes.set_xticks(range(len(ticks)), ticks, rotation=30, ha="right")
    axes.set(xlabel=exhibit["x_label"], ylabel=exhibit["y_label"])
    axes.grid(alpha=0.25)
    if len(exhibit["series"]) > 1:
        axes.legend()


def _matrix(figure: Figure, axes: Axes, exhibit: Exhibit) -> None:
    values = exhibit["values"]
    image = axes.imshow(values, cmap=exhibit.get("colours", "Blues"), aspect="auto")
    if max(values.shape) <= _MOST_NAMED_CLASSES:
        names = [[_short(name) for name in exhibit[side]] for side in ("columns", "rows")]
        axes.set_xticks(range(values.shape[1]), names[0], rotation=40, ha="right")
        axes.set_yticks(range(values.shape[0]), names[1])
    if values.size <= _MOST_WRITTEN_CELLS:
        for (row, column), value in np.ndenumerate(values):
            if value and np.isfinite(value):
                colour = "white" if sum(image.to_rgba(value)[:3]) < 1.5 else "black"
                axes.text(
                    column, row, f"{value:.4g}", ha="center", va="center", color=colour, size=7
                )
    else:
        figure.colorbar(image)
    axes.set(xlabel=exhibit["x_label"], ylabel=exhibit["y_label"])
    figure.set_size_inches(5.2, 4.6)


def _confusion(figure: Figure, axes: Axes, exhibit: Exhibit) -> None:
    names = exhibit["classes"]
    side = min(len(names), _MOST_DRAWN_CLASSES)
    values = np.zeros((side, side))
    np.add.at(values, tuple(exhibit["pairs"] * side // len(names)), exhibit["counts"])
    labels = {"rows": names, "columns": names, "x_label": "prediction", "y_label": "truth"}
    _matrix(figure, axes, {"values": values} | labels)


_PAINTERS = {"tiles": _tiles, "curves": _curves, "matrix": _matrix, "confusion": _confusion}


def draw(exhibit: Exhibit) -> bytes:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        # A class name in a script that the font lacks should not clutter the terminal.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(5.2, 3.6), dpi=120, layout="tight")
        axes = figure.add_subplot(title=exhibit["title"])
        _PAINTERS[exhibit["kind"]](figure, axes, exhibit)
        png = io.BytesIO()
        figure.savefig(png, format="png")
    return png.getvalue()
