"""Gather the figures of docs/studies.md: python -m experiments.study_figures RUNS.

RUNS holds one finished run for each flagfile in experiments/features, under the flagfile's name.
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

TARGET = Path(__file__).parents[1] / "docs/figures"
SHEETS = {
    "filters_and_beta": [["scan_heat_map"]],
    "filters_and_beta/grids": [[f"filters_trial{n}" for n in range(row, 10, 2)] for row in (0, 1)],
    "sources": [["scan_heat_map"]],
    "folds": [["scan_folds"]],
    "kernels": [["scan_classifier"]],
    "geometry": [["scan_heat_map"]],
    "colour_and_whitening": [["scan_heat_map"]],
    "learners": [["scan_learner"]],
}


def main(runs: Path) -> None:
    TARGET.mkdir(exist_ok=True)
    for sheet, rows in SHEETS.items():
        folder, side = runs / sheet.split("/")[0] / "figures", 4 if len(rows) == 1 else 3
        figure = Figure(figsize=(side * len(rows[0]), side * len(rows)), dpi=110)
        cells = figure.subplots(len(rows), len(rows[0]), squeeze=False)
        figure.subplots_adjust(0, 0, 1, 1, 0, 0)
        for axes, name in zip(cells.flat, (name for row in rows for name in row), strict=True):
            axes.imshow(Image.open(folder / f"{name}.png"))
            axes.set_axis_off()
        figure.savefig(path := TARGET / f"{sheet.replace('/', '_')}.png", bbox_inches="tight")
        Image.open(path).convert("RGB").quantize(64).save(path, optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
