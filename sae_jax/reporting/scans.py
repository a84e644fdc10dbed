"""Exhibits that compare the trials of a run."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sae_jax.reporting import exhibits
from sae_jax.reporting.exhibits import Exhibit
from sae_jax.reporting.table import Results, Row
from sae_jax.settings import show

_MOST_HEAT_MAP_CELLS = 2500


def _is_numeric(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _values(groups: Sequence[Row], name: str) -> list[Any]:
    values = list({show(group[name]): group[name] for group in groups}.values())
    return sorted(values) if _is_numeric(values) else values


def _best_by(results: Results, groups: Sequence[Row], *names: str) -> dict[tuple[str, ...], Row]:
    """For each value of these settings, the best on validation over all the others."""
    return {tuple(show(g[name]) for name in names): g for g in reversed(results.ranked(groups))}


def _curve(results: Results, groups: Sequence[Row], name: str) -> Exhibit:
    values, best = _values(groups, name), _best_by(results, groups, name)
    chosen, numeric = [best[show(value),] for value in values], _is_numeric(values)
    x = np.array(values if numeric else range(len(values)), float)

    def column(key: str) -> np.ndarray:
        return np.array([group[key] for group in chosen], float)

    rest = " (best of the rest)" if len(best) < len(groups) else ""
    label, metric = "trial" if name == "name" else name, results.config["metric"]
    series = {
        split: (x, column(key))
        for split, key in zip(("validation", "test"), results.scores, strict=True)
    }
    exhibit = exhibits.curves(
        f"Score against {label}{rest}", label, metric, series, log="x" * numeric, dots=not numeric
    )
    for line, key in zip(exhibit["series"], results.scores, strict=True):
        line["spread"] = np.nan_to_num(column(f"{key}_std"))
    return exhibit | ({} if numeric else {"ticks": [show(value) for value in values]})


def _heat_map(results: Results, groups: Sequence[Row], down: str, across: str) -> Exhibit | None:
    rows, columns = ([show(value) for value in _values(groups, name)] for name in (down, across))
    best, score = _best_by(results, groups, down, across), results.scores[0]
    # A random search fills one cell of each row, which shows nothing.
    if len(rows) * len(columns) > min(_MOST_HEAT_MAP_CELLS, 4 * len(best)):
        return None
    cells = [[best.get((row, column), {}).get(score) for column in columns] for row in rows]
    return {
        "kind": "matrix",
        "title": f"Validation {results.config['metric']}",
        "values": np.array(cells, float),
        "colours": "viridis" if results.sign > 0 else "viridis_r",
        "rows": rows,
        "columns": columns,
        "y_label": down,
        "x_label": across,
    }


def scan_exhibits(results: Results) -> Iterator[tuple[str, Exhibit]]:
    groups = [group for group in results.groups if group["seeds"]]
    varied = [name for name in ("name", *results.scanned) if len(_values(groups, name)) > 1]
    for name in varied:
        yield f"scan_{name}", _curve(results, groups, name)
    if len(varied) > 1 and (heat_map := _heat_map(results, groups, *varied[-2:])):
        yield "scan_heat_map", heat_map
    traded = [group for group in groups if group["reconstruction"] is not None]
    if "correlation_weight" in varied and len(traded) > 1:
        traded.sort(key=lambda group: group["correlation_weight"])
        errors = [group["reconstruction"] for group in traded]
        series = {"test": ([group[results.scores[1]] for group in traded], errors)}
        title = "Reconstruction against correlation"
        yield "trade_off", exhibits.curves(title, "test correlation", "squared error", series)
