"""Draw a panel as a PNG and as an SVG."""

import io
import math
import warnings

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from sae_jax.errors import printable
from sae_jax.reporting import panels

_STYLE = {
    # A dollar sign in a class name must not start a formula.
    "text.parse_math": False,
    "font.size": 9,
    # An SVG keeps its text editable, and has the same ids in every run.
    "svg.fonttype": "none",
    "svg.hashsalt": "sae-jax",
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_MOST_NAMED_CLASSES, _MOST_DRAWN_CLASSES, _MOST_WRITTEN_CELLS = 30, 1000, 15**2
_LONGEST_NAME, _MOST_OWN_TICKS = 24, 6


def _short(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "\u2026"


def _draw_tiles(figure: Figure, axes: Axes, panel: panels.TilesPanel) -> None:
    images, captions, names = panel["images"], panel["captions"], panel["rows"]
    count, height, width, channels = images.shape
    columns = count // len(names) if names else math.ceil(math.sqrt(count))
    rows, gap = math.ceil(count / columns), max(1, width // 12)
    lines = max((len(caption.splitlines()) for caption in captions), default=0)
    step_y, step_x = height + gap + math.ceil(lines * width / 5), width + gap
    sheet = np.full((rows * step_y, columns * step_x, channels), 255, np.uint8)
    for index, image in enumerate(images):
        top, left = index // columns * step_y, index % columns * step_x
        sheet[top : top + height, left : left + width] = image
        if captions:
            parts = [_short(line) for line in captions[index].splitlines()] or [""]
            caption, size = "\n".join(parts), min(7, 570 / columns / max(*map(len, parts), 1))
            middle = left + width / 2 - 0.5
            axes.text(middle, top + height, caption, ha="center", va="top", size=size)
    axes.imshow(np.broadcast_to(sheet, (*sheet.shape[:2], 3)), interpolation="nearest")
    axes.set_xticks([])
    axes.set_yticks([row * step_y + height / 2 for row in range(len(names))], names)
    if panel.get("numbered"):  # A tile's number, from 0, is its row's plus its column's.
        ys, xs = np.arange(rows), np.arange(columns)
        axes.set_yticks(ys * step_y + (height - 1) / 2, [str(y * columns) for y in ys], size=6)
        axes.set_xticks(xs * step_x + (width - 1) / 2, [f"+{x}" for x in xs], size=6)
    axes.tick_params(length=0)
    axes.set_frame_on(False)
    inches = 8 if names else 5.2
    figure.set_size_inches(inches, min(8, inches * sheet.shape[0] / sheet.shape[1] + 0.4))


def _draw_curves(axes: Axes, panel: panels.CurvesPanel) -> None:
    xs, ys = [], []
    for series in panel["series"]:
        known = np.isfinite(series["x"]) & np.isfinite(series["y"])
        xs.append(series["x"][known])
        ys.append(series["y"][known])
        style = "." if panel["dots"] else "o-" if known.sum() <= 30 else "-"
        spread = series["spread"][known] if "spread" in series else None
        axes.errorbar(xs[-1], ys[-1], spread, fmt=style, ms=4, label=_short(series["label"]))
    for name, axis, parts in (("x", axes.xaxis, xs), ("y", axes.yaxis, ys)):
        values = np.unique(np.concatenate(parts))
        if name in panel["log"] and len(values) and 0 < 10 * values[0] <= values[-1]:
            axes.set(**{f"{name}scale": "log"})
            subs = (1, 2, 5) if values[-1] < 300 * values[0] else (1,)
            axis.set_major_locator(LogLocator(subs=subs))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        elif not (values % 1).any():
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        if name == "x" and len(values) <= _MOST_OWN_TICKS and not panel["dots"]:
            axis.set_ticks(values, [f"{value:.4g}" for value in values])
    if ticks := panel.get("ticks"):
        axes.set_xticks(range(len(ticks)), ticks, rotation=30, ha="right")
    axes.set(xlabel=panel["x_label"], ylabel=panel["y_label"])
    axes.grid(alpha=0.25)
    if len(panel["series"]) > 1:
        # Among scattered dots, a legend's own dots would be taken for samples.
        axes.legend(**({"loc": "upper left", "bbox_to_anchor": (1, 1)} if panel["dots"] else {}))


def _draw_matrix(figure: Figure, axes: Axes, panel: panels.MatrixPanel) -> None:
    values = panel["values"]
    image = axes.imshow(values, cmap=panel["colours"], aspect="auto")
    if max(values.shape) <= _MOST_NAMED_CLASSES:
        names = [[*map(_short, side)] for side in (panel["columns"], panel["rows"])]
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
    axes.set(xlabel=panel["x_label"], ylabel=panel["y_label"])
    figure.set_size_inches(5.2, 4.6)


def _as_matrix(panel: panels.ConfusionPanel) -> panels.MatrixPanel:
    """The counts as a dense matrix. With very many classes, neighbours share a cell."""
    names = panel["classes"]
    side = min(len(names), _MOST_DRAWN_CLASSES)
    values = np.zeros((side, side))
    np.add.at(values, tuple(panel["pairs"] * side // len(names)), panel["counts"])
    return panels.MatrixPanel(
        kind="matrix",
        title=panel["title"],
        values=values,
        colours="Blues",
        rows=names,
        columns=names,
        x_label="prediction",
        y_label="truth",
    )


def draw(panel: panels.FigurePanel) -> dict[str, bytes]:
    """The contents of the figure's files, by suffix."""
    with mpl.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        # A class name in a script that the font lacks should not clutter the terminal.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(5.2, 3.6), dpi=120, layout="tight")
        axes = figure.add_subplot(title=panel["title"])
        if panel["kind"] == "tiles":
            _draw_tiles(figure, axes, panel)
        elif panel["kind"] == "curves":
            _draw_curves(axes, panel)
        else:
            _draw_matrix(figure, axes, panel if panel["kind"] == "matrix" else _as_matrix(panel))
        png, svg = io.BytesIO(), io.BytesIO()
        figure.savefig(png, format="png")
        figure.set_layout_engine("none")  # The PNG has fixed the layout already.
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return {"png": png.getvalue(), "svg": svg.getvalue()}
