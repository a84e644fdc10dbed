"""figures/*.png and the self-contained report.html."""

import base64
from collections.abc import Iterator
from pathlib import Path

import jinja2

from sae_jax.reporting import table
from sae_jax.reporting.drawing import draw
from sae_jax.reporting.exhibits import Exhibit
from sae_jax.reporting.findings import findings
from sae_jax.reporting.scans import scan_exhibits
from sae_jax.settings import show
from sae_jax.storage import files
from sae_jax.storage.runs import RunFolder

_MOST_COMPARED, _MOST_LISTED = 12, 200


def _exhibits(folder: RunFolder, results: table.Results) -> Iterator[tuple[str, Exhibit]]:
    yield from scan_exhibits(results)
    if results.selected is None:
        return
    yield from folder.tree(results.selected["trial"], "exhibits").items()
    for group in results.groups if 1 < len(results.groups) <= _MOST_COMPARED else ():
        for name, exhibit in folder.tree(group["trial"], "exhibits").items():
            if exhibit.get("compare") and group["seeds"]:
                title = f"{exhibit['title']}: {results.label(group)}"
                yield f"{name}_trial{group['trial']}", exhibit | {"title": title}


def write_report(folder: RunFolder) -> table.Results:
    """Rebuild the tables, the figures and the page from what the folder holds."""
    with folder.exclusive():
        results, figures = table.write_results(folder), []
        for name, exhibit in _exhibits(folder, results):
            png = draw(exhibit)
            with files.atomic(folder.path / "figures" / f"{name}.png") as scratch:
                scratch.write_bytes(png)
            figures.append({"title": exhibit["title"], "png": base64.b64encode(png).decode()})
        template = jinja2.Template(
            Path(__file__).with_name("page.html").read_text(encoding="utf-8"), autoescape=True
        )
        best = results.selected
        settings = results.stored[best["trial"]]["settings"] if best else results.config["settings"]
        page = template.render(
            results=results,
            config=results.config,
            score=lambda row: table.score_text(results, row, results.scores[1]),
            lines=table.summary_lines(results, _MOST_LISTED),
            findings=findings(results),
            figures=figures,
            flags=[f"--{name}={show(value)}" for name, value in settings.items()],
        )
        files.write_text(folder.path / "report.html", page)
    return results
