"""figures/ and the self-contained report.html, with the figures that compare trials."""

import base64
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import jinja2
import numpy as np

from sae_jax.errors import printable
from sae_jax.reporting import painter, panels
from sae_jax.reporting.findings import findings, gain_text, interval_text, verdicts
from sae_jax.reporting.panels import Matrix, Panel
from sae_jax.reporting.results import Results, ScanPoint
from sae_jax.reporting.tables import summary_lines, write_table
from sae_jax.settings import Value, show

_MOST_HEAT_MAP_CELLS = 2500
_MOST_COMPARED, _MOST_LISTED, _MOST_TABLE_ROWS = 12, 200, 20
Compare = Callable[[Results], Mapping[str, Panel]]


def _value(setting: ScanPoint, name: str) -> Value:
    return setting.first["name"] if name == "name" else setting.values[name]


def _values(settings: Sequence[ScanPoint], name: str) -> tuple[list[str], list[float] | None]:
    """The distinct values as text and, if they are all numbers, as those in rising order."""
    values = {show(_value(setting, name)): _value(setting, name) for setting in settings}
    numbers = {
        text: float(v)
        for text, v in values.items()
        if isinstance(v, int | float) and not isinstance(v, bool)
    }
    if len(numbers) < len(values):
        return list(values), None
    return sorted(numbers, key=numbers.__getitem__), sorted(numbers.values())


def _best_by(
    results: Results, settings: Sequence[ScanPoint], *names: str
) -> dict[tuple[str, ...], ScanPoint]:
    """For each value of these settings, the best on validation over all the others."""
    ranked = reversed(results.ranked(settings))
    return {tuple(show(_value(setting, name)) for name in names): setting for setting in ranked}


def _curve(results: Results, settings: Sequence[ScanPoint], name: str) -> Panel:
    if name not in results.config["task"] and results.best:
        settings = [setting for setting in settings if setting.task == results.best.task]
    (texts, numbers), best = _values(settings, name), _best_by(results, settings, name)
    chosen, x = [best[text,] for text in texts], numbers or list(range(len(texts)))
    splits = {"validation": results.validation, "test": results.test}
    series = {
        split: (x, np.array([s.mean(column) for s in chosen], float))
        for split, column in splits.items()
    }
    if all(setting.baseline for setting in chosen):
        scores = [s.baseline and s.baseline.mean(results.test) for s in chosen]
        series["baseline, test"] = x, np.array(scores, float)
    label = "trial" if name == "name" else name
    title = f"Score against {label}" + " (best of the rest)" * (len(best) < len(settings))
    panel = panels.curves(
        title, label, results.metric.name, series, log="x" if numbers else "", dots=not numbers
    )
    for line, column in zip(panel["series"], splits.values(), strict=False):
        line["spread"] = np.array([setting.spread(column) or 0 for setting in chosen])
    if not numbers:
        panel["ticks"] = texts
    return panel


def _heat_map(
    results: Results, settings: Sequence[ScanPoint], down: str, across: str
) -> Matrix | None:
    rows, columns = (_values(settings, name)[0] for name in (down, across))
    best = _best_by(results, settings, down, across)
    # A random search fills one cell of each row, which shows nothing.
    if len(rows) * len(columns) > min(_MOST_HEAT_MAP_CELLS, 4 * len(best)):
        return None
    scores = {place: setting.mean(results.validation) for place, setting in best.items()}
    return Matrix(
        kind="matrix",
        title=f"Validation {results.metric.name}",
        values=np.array([[scores.get((r, c)) for c in columns] for r in rows], float),
        colours="viridis" if results.metric.sign > 0 else "viridis_r",
        rows=rows,
        columns=columns,
        y_label=down,
        x_label=across,
    )


def scan_exhibits(results: Results) -> Iterator[tuple[str, Panel]]:
    settings = [setting for setting in results.settings if setting.good]
    varied = [name for name in ("name", *results.scanned) if len(_values(settings, name)[0]) > 1]
    for name in varied:
        yield f"scan_{name}", _curve(results, settings, name)
    if len(varied) > 1 and (heat_map := _heat_map(results, settings, *varied[-2:])):
        yield "scan_heat_map", heat_map


def _exhibits(results: Results) -> Iterator[tuple[str, Panel]]:
    yield from scan_exhibits(results)
    if results.best is None:
        return
    yield from results.folder.tree(results.best.first["trial"], "exhibits").items()
    for setting in results.settings if 1 < len(results.settings) <= _MOST_COMPARED else ():
        for name, panel in results.folder.tree(setting.first["trial"], "exhibits").items():
            if panel.get("compare") and setting.good:
                title = f"{panel['title']}: {results.label(setting)}"
                yield f"{name}_trial{setting.first['trial']}", panel | {"title": title}


def write_report(results: Results, compare: Compare) -> None:
    """Draw the figures and the page. `compare` gives a study's own figures of the whole run."""
    folder, drawn, figures, tables = results.folder, {}, [], []
    with folder.volume.exclusive():
        compared, found = compare(results), verdicts(results)
        for name, panel in (*compared.items(), *_exhibits(results)):
            if panel["kind"] == "table":
                tables.append((name, panel))
                if name in compared:  # A trial's own were written with the results.
                    write_table(folder, name, panel)
            else:
                drawn[name] = panel
        for (name, panel), made in zip(
            drawn.items(), painter.draw_all([*drawn.values()]), strict=True
        ):
            for suffix, content in made.items():
                folder.write_derived(f"figures/{name}.{suffix}", content)
            figures.append({"title": panel["title"], "png": base64.b64encode(made["png"]).decode()})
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
            interval=functools.partial(interval_text, results),
            gain=functools.partial(gain_text, results),
            lines=summary_lines(results, _MOST_LISTED),
            findings=findings(results, found),
            figures=figures,
            tables=tables,
            most_rows=_MOST_TABLE_ROWS,
            flags=[f"--{name}={show(value)}" for name, value in settings.items()],
        )
        folder.write_derived("report.html", page.encode())
