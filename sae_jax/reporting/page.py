"""Write figures/ and the self-contained report.html, with the figures that compare trials."""

import base64
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import jinja2
import numpy as np

from sae_jax.errors import printable
from sae_jax.reporting import painter, panels
from sae_jax.reporting.findings import findings, gain_text, verdicts
from sae_jax.reporting.panels import Panel
from sae_jax.reporting.results import Results, ScanPoint
from sae_jax.reporting.tables import summary_lines, write_table
from sae_jax.settings import Value, show

_MOST_HEAT_MAP_CELLS = 2500
_MOST_COMPARED_POINTS, _MOST_LISTED_POINTS, _MOST_TABLE_ROWS = 12, 200, 20


def _value(point: ScanPoint, name: str) -> Value:
    return point.first["name"] if name == "name" else point.values[name]


def _axis(points: Sequence[ScanPoint], name: str) -> tuple[list[str], list[float] | None]:
    """A setting's distinct values as text. If all are numbers, those too, and both are sorted."""
    values = {show(_value(point, name)): _value(point, name) for point in points}
    if not all(type(value) in (int, float) for value in values.values()):
        return list(values), None
    return sorted(values, key=float), sorted(map(float, values))


def _best_by(
    results: Results, points: Sequence[ScanPoint], *names: str
) -> dict[tuple[str, ...], ScanPoint]:
    """The point that validated best for each combination of the named settings."""
    ranked = sorted(points, key=results.rank)
    return {tuple(show(_value(p, name)) for name in names): p for p in reversed(ranked)}


def _score_curve(results: Results, points: Sequence[ScanPoint], name: str) -> Panel:
    if name not in results.config["task"] and results.best:
        points = [point for point in points if point.task == results.best.task]
    (texts, numbers), best = _axis(points, name), _best_by(results, points, name)
    chosen, x = [best[text,] for text in texts], numbers or list(range(len(texts)))
    columns = {"validation": results.validation, "test": results.test}
    means = {split: [point.mean(column) for point in chosen] for split, column in columns.items()}
    if all(point.baseline for point in chosen):
        means["baseline, test"] = [p.baseline.mean(results.test) for p in chosen if p.baseline]
    series = {split: (x, np.array(y, float)) for split, y in means.items()}
    label = "trial" if name == "name" else name
    title = f"Score against {label}" + " (best of the rest)" * (len(best) < len(points))
    panel = panels.curves(
        title, label, results.metric.name, series, log="x" if numbers else "", dots=not numbers
    )
    for line, column in zip(panel["series"], columns.values(), strict=False):
        line["spread"] = np.array([point.stdev(column) or 0 for point in chosen])
    if not numbers:
        panel["ticks"] = texts
    return panel


def _heat_map(
    results: Results, points: Sequence[ScanPoint], down: str, across: str
) -> Panel | None:
    rows, columns = (_axis(points, name)[0] for name in (down, across))
    best = _best_by(results, points, down, across)
    # A random search fills only one cell of each row, and such a map shows nothing.
    if len(rows) * len(columns) > min(_MOST_HEAT_MAP_CELLS, 4 * len(best)):
        return None
    scores = {cell: point.mean(results.validation) for cell, point in best.items()}
    return panels.MatrixPanel(
        kind="matrix",
        title=f"Validation {results.metric.name}",
        values=np.array([[scores.get((r, c)) for c in columns] for r in rows], float),
        colours="viridis" if results.metric.sign > 0 else "viridis_r",
        rows=rows,
        columns=columns,
        y_label=down,
        x_label=across,
    )


def _panels(results: Results) -> Iterator[tuple[str, Panel]]:
    """The panels of the scan, of the best trial, and of the other trials of a small run."""
    points = [point for point in results.points if point.good]
    varied = [name for name in ("name", *results.scanned) if len(_axis(points, name)[0]) > 1]
    for name in varied:
        yield f"scan_{name}", _score_curve(results, points, name)
    if len(varied) > 1 and (heat_map := _heat_map(results, points, *varied[-2:])):
        yield "scan_heat_map", heat_map
    if results.best:
        yield from results.folder.tree(results.best.first["trial"], "exhibits").items()
    for point in points if 1 < len(results.points) <= _MOST_COMPARED_POINTS else ():
        for name, panel in results.folder.tree(point.first["trial"], "exhibits").items():
            if panel.get("compare"):
                title = f"{panel['title']}: {results.label(point)}"
                yield f"{name}_trial{point.first['trial']}", panel | {"title": title}


def write_report(results: Results, compare: Callable[[Results], Mapping[str, Panel]]) -> None:
    """Draw the figures and the page. `compare` gives a study's own panels of the whole run."""
    folder, figures, tables, images = results.folder, {}, [], []
    with folder.volume.exclusive():
        compared, found = compare(results), verdicts(results)
        for name, panel in (*compared.items(), *_panels(results)):
            if panel["kind"] != "table":
                figures[name] = panel
                continue
            tables.append((name, panel))
            if name in compared:  # `write_results` has written the best trial's tables.
                write_table(folder, name, panel)
        for name, drawn in zip(figures, painter.draw_all([*figures.values()]), strict=True):
            for suffix, content in drawn.items():
                folder.write_derived(f"figures/{name}.{suffix}", content)
            images.append((figures[name]["title"], base64.b64encode(drawn["png"]).decode()))
        template = jinja2.Template(
            Path(__file__).with_name("page.html").read_text(encoding="utf-8"),
            autoescape=True,
            finalize=lambda value: printable(value) if isinstance(value, str) else value,
        )
        settings = results.best.first["settings"] if results.best else results.config["settings"]
        page = template.render(
            results=results,
            has_browser="units.html" in folder.volume.names(),
            config=results.config,
            verdicts=found,
            interval=results.metric.show_interval,
            gain=functools.partial(gain_text, results),
            lines=summary_lines(results, _MOST_LISTED_POINTS),
            findings=findings(results, found),
            images=images,
            tables=tables,
            most_rows=_MOST_TABLE_ROWS,
            flags=[f"--{name}={show(value)}" for name, value in settings.items()],
        )
        folder.write_derived("report.html", page.encode())
