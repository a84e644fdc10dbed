"""figures/*.png and the self-contained report.html."""

import base64
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jinja2

from sae_jax.errors import printable
from sae_jax.reporting.drawing import draw
from sae_jax.reporting.exhibits import Exhibit
from sae_jax.reporting.findings import findings
from sae_jax.reporting.results import Results
from sae_jax.reporting.scans import scan_exhibits
from sae_jax.reporting.summary import summary_lines
from sae_jax.reporting.tables import write_table
from sae_jax.reporting.verdicts import gain_text, interval_text, verdicts
from sae_jax.settings import show

_MOST_COMPARED, _MOST_LISTED, _MOST_TABLE_ROWS = 12, 200, 20
Compare = Callable[[Results], Mapping[str, Exhibit]]


def _exhibits(results: Results) -> Iterator[tuple[str, Exhibit]]:
    yield from scan_exhibits(results)
    if results.best is None:
        return
    yield from results.folder.tree(results.best.first["trial"], "exhibits").items()
    for setting in results.settings if 1 < len(results.settings) <= _MOST_COMPARED else ():
        for name, exhibit in results.folder.tree(setting.first["trial"], "exhibits").items():
            if exhibit.get("compare") and setting.good:
                title = f"{exhibit['title']}: {results.label(setting)}"
                yield f"{name}_trial{setting.first['trial']}", exhibit | {"title": title}


def write_report(results: Results, compare: Compare) -> None:
    """Draw the figures and the page. `compare` gives a study's own figures of the whole run."""
    folder, figures, tables = results.folder, [], []
    with folder.volume.exclusive():
        compared, found = compare(results), verdicts(results)
        for name, exhibit in (*compared.items(), *_exhibits(results)):
            if exhibit["kind"] == "table":
                tables.append((name, exhibit))
                if name in compared:  # A trial's own were written with the results.
                    write_table(folder, name, exhibit)
                continue
            png = draw(exhibit)
            folder.write_derived(f"figures/{name}.png", png)
            figures.append({"title": exhibit["title"], "png": base64.b64encode(png).decode()})
        template = jinja2.Template(
            Path(__file__).with_name("page.html").read_text(encoding="utf-8"),
            autoescape=True,
            finalize=lambda value: printable(value) if isinstance(value, str) else value,
        )
        settings = results.best.first["settings"] if results.best else results.config["settings"]
        page = template.render(
            results=results,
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
