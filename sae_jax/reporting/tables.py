"""results.csv, summary.csv, the table that a command prints, and the selected models' copies."""

from collections.abc import Callable
from functools import partial

from sae_jax.reporting.metrics import Metric
from sae_jax.reporting.panels import TablePanel
from sae_jax.reporting.results import Results, ScanPoint, SeedGroup
from sae_jax.settings import show
from sae_jax.storage import files
from sae_jax.storage.records import Cell
from sae_jax.storage.runs import RunFolder

Row = dict[str, Cell]
_CLOSING_ROWS = 15


def _trial_row(results: Results, point: ScanPoint, index: int) -> Row:
    result = point.results[index]
    row: Row = {"trial": result["trial"], "name": result["name"]}
    row["seed"] = result["settings"]["seed"]
    # JSON gives a tuple back as a list.
    row |= {name: tuple(v) if isinstance(v, list) else v for name, v in point.values.items()}
    is_selected = point in results.selected and result is point.first
    row |= {"status": result["status"], "selected": int(is_selected), **result["columns"]}
    if point.baseline:
        row["baseline"] = (baseline := point.baseline.results[index])["name"]
        row[f"baseline_{results.test}"] = baseline["columns"][results.test]
    if results.has_mixed_code:
        row["code"] = "code " + " ".join(result["code"].values())
    return row


def trial_rows(results: Results) -> list[Row]:
    """The rows of results.csv, one for each trial."""
    rows = (_trial_row(results, p, n) for p in results.points for n in range(len(p.results)))
    return sorted(rows, key=lambda row: int(str(row["trial"])))


def _summary_row(results: Results, point: ScanPoint) -> Row:
    row: Row = {"trial": point.first["trial"], "name": point.first["name"], **point.values}
    row |= {"status": point.first["status"], "seeds": len(point.good), "failed": point.failed}
    for column in [results.validation, results.test, *point.first["columns"]]:
        if not column.endswith("seconds"):
            row |= {column: point.mean(column), f"{column}_std": point.stdev(column)}
    if point.baseline:
        row[f"baseline_{results.test}"] = point.baseline.mean(results.test)
    return row | {"seconds": point.seconds}


def _write_rows(results: Results, name: str, rows: list[Row]) -> None:
    for row in rows:  # A scanned value is spelt as its flag would take it.
        row |= {n: show(row[n]) for n in results.scanned if not isinstance(row[n], float)}
    results.folder.write_derived(name, files.to_csv(rows).encode())


def write_table(folder: RunFolder, name: str, table: TablePanel) -> None:
    folder.write_derived(f"{name}.csv", files.csv_lines([table["header"], *table["rows"]]).encode())


def _write_all(results: Results) -> None:
    if rows := trial_rows(results):
        _write_rows(results, "results.csv", rows)
    if len(results.points) < len(rows):
        _write_rows(results, "summary.csv", [_summary_row(results, p) for p in results.points])
    if best := results.best:
        results.folder.copy_trial(best.first["trial"], "best")
        if best.baseline:
            results.folder.copy_trial(best.baseline.first["trial"], "baseline")
        for name, panel in results.folder.tree(best.first["trial"], "exhibits").items():
            if panel["kind"] == "table":
                write_table(results.folder, name, panel)


def _counts(results: Results) -> tuple[int, int, int]:
    return len(results.config["trials"]), results.missing, results.missing_baselines


def write_results(folder: RunFolder, metric: Metric, *, final: bool = False) -> Results:
    """Bring the tables, models/best and models/baseline up to date with the stored trials.

    Where the lock does not reach other machines, a slow job may overwrite a newer table. A job's
    `final` write is therefore repeated until no trial has arrived during it.
    """
    with folder.volume.exclusive():
        _write_all(results := Results(folder, metric).read())
        while final and _counts(latest := Results(folder, metric)) != _counts(results):
            _write_all(results := latest)
    return results


def _text_columns(results: Results) -> dict[str, Callable[[SeedGroup], str]]:
    """The summary's columns by heading, each as a function from a group of trials to its cell."""
    metric = results.metric

    def status(seeds: SeedGroup) -> str:
        if seeds.failed and seeds.good:
            return f"{seeds.failed} of {len(seeds.results)} failed"
        return seeds.first["status"]

    def number(column: str, seeds: SeedGroup) -> str:
        return f"{seeds.mean(column):.5g}" if seeds.numbers(column) else "-"

    def score(column: str, seeds: SeedGroup | None) -> str:
        if seeds is None or (mean := seeds.mean(column)) is None:
            return "-"
        stdev = seeds.stdev(column)
        return metric.show(mean) + (f" +- {metric.show(stdev)}" if stdev else "")

    def interval(seeds: SeedGroup) -> str:
        low, high = (seeds.mean(f"{results.test}_{end}") for end in ("low", "high"))
        return metric.show_interval(low, high) or "-"

    return {
        "status": status,
        **{column: partial(number, column) for column in metric.beside},
        **{column: partial(score, column) for column in (results.validation, results.test)},
        "95% interval": interval,
        **{column: partial(score, column) for column in results.optional_scores},
        "baseline": lambda s: score(results.test, s.baseline) if isinstance(s, ScanPoint) else "",
        "seconds": lambda seeds: f"{seeds.seconds:.1f}",
    }


def summary_lines(results: Results, most: int) -> list[list[str]]:
    """A header, each scan point (or only the `most` best), and the baseline, as cells of text."""
    points, columns = results.points, _text_columns(results)
    if len(points) > most:
        points = [*dict.fromkeys([*results.selected, *sorted(points, key=results.rank)])][:most]
    if not any(point.baseline for point in points):
        del columns["baseline"]
    rows: list[tuple[str, str, SeedGroup]] = [
        ("*" if point in results.selected else "", results.label(point), point) for point in points
    ]
    if len(results.selected) == 1 and (baseline := results.selected[0].baseline):
        rows.append(("", f"baseline: {baseline.first['name']}", baseline))
    lines = [[star, label, *(f(seeds) for f in columns.values())] for star, label, seeds in rows]
    return [["", "trial", *columns], *lines]


def closing_table(results: Results) -> str:
    """The summary as aligned text, which a command prints when it ends."""
    lines = summary_lines(results, _CLOSING_ROWS)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ["  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines]
    if len(results.points) > _CLOSING_ROWS:
        text.append(f"   (the best {_CLOSING_ROWS} of {len(results.points):,} settings)")
    return "\n".join(text)
