"""results.csv, summary.csv, the closing table, and the copies of the selected models."""

from sae_jax.reporting.findings import interval_text
from sae_jax.reporting.metrics import Metric
from sae_jax.reporting.panels import TablePanel
from sae_jax.reporting.results import Results, ScanPoint, SeedGroup, read_results
from sae_jax.settings import show
from sae_jax.storage import files
from sae_jax.storage.records import Cell, ResultRecord
from sae_jax.storage.runs import RunFolder

Row = dict[str, Cell]
_CLOSING_ROWS = 15


def _typed(value: object) -> Cell:
    return tuple(value) if isinstance(value, list) else value  # type: ignore[return-value]


def _row(results: Results, setting: ScanPoint, index: int, result: ResultRecord) -> Row:
    row: Row = {
        "trial": result["trial"],
        "name": result["name"],
        "seed": result["settings"]["seed"],
    }
    row |= {name: _typed(value) for name, value in setting.values.items()}
    selected = setting in results.selected and result is setting.first
    row |= {"status": result["status"], "selected": int(selected), **result["columns"]}
    if setting.baseline:
        plain = setting.baseline.results[index]
        row |= {
            "baseline": plain["name"],
            f"baseline_{results.test}": plain["columns"][results.test],
        }
    return row | (
        {"code": "code " + " ".join(result["code"].values())} if results.mixed_code else {}
    )


def trial_rows(results: Results) -> list[Row]:
    rows = [
        _row(results, s, *numbered) for s in results.settings for numbered in enumerate(s.results)
    ]
    return sorted(rows, key=lambda row: int(str(row["trial"])))


def _summary_row(results: Results, setting: ScanPoint) -> Row:
    row: Row = {"trial": setting.first["trial"], "name": setting.first["name"], **setting.values}
    row |= {"status": setting.first["status"], "seeds": len(setting.good), "failed": setting.failed}
    for column in dict.fromkeys([results.validation, results.test, *setting.first["columns"]]):
        if not column.endswith("seconds"):
            row |= {column: setting.mean(column), f"{column}_std": setting.spread(column)}
    if setting.baseline:
        row[f"baseline_{results.test}"] = setting.baseline.mean(results.test)
    return row | {"seconds": seconds_of(setting.results)}


def seconds_of(results: list[ResultRecord]) -> float:
    return round(sum(float(str(result["columns"]["seconds"])) for result in results), 3)


def _write(results: Results, name: str, rows: list[Row]) -> None:
    shown = [
        row | {n: show(row[n]) for n in results.scanned if not isinstance(row[n], float)}
        for row in rows
    ]
    results.folder.write_derived(name, files.to_csv(shown).encode())


def write_table(folder: RunFolder, name: str, table: TablePanel) -> None:
    folder.write_derived(f"{name}.csv", files.csv_lines([table["header"], *table["rows"]]).encode())


def _write_all(results: Results) -> None:
    if rows := trial_rows(results):
        _write(results, "results.csv", rows)
    if len(results.settings) < len(rows):
        _write(results, "summary.csv", [_summary_row(results, s) for s in results.settings])
    if (best := results.best) is not None:
        results.folder.copy_trial(best.first["trial"], "best")
        if best.baseline:
            results.folder.copy_trial(best.baseline.first["trial"], "baseline")
        for name, panel in results.folder.tree(best.first["trial"], "exhibits").items():
            if panel["kind"] == "table":
                write_table(results.folder, name, panel)


def _extent(results: Results) -> tuple[int, int, int]:
    return len(results.config["trials"]), results.missing, results.missing_baselines


def write_results(folder: RunFolder, metric: Metric, *, final: bool = False) -> Results:
    """Bring the tables, models/best and models/baseline up to date with the stored trials.

    Where the lock does not reach other machines, an older view may overwrite a newer one. So a
    job's `final` write is repeated until no trial has arrived during it.
    """
    with folder.volume.exclusive():
        _write_all(results := read_results(folder, metric))
        while final and _extent(latest := read_results(folder, metric)) != _extent(results):
            _write_all(results := latest)
    return results


def _score(results: Results, seeds: SeedGroup | None, column: str) -> str:
    """A score with its spread over seeds, where the seeds made a difference."""
    if seeds is None or (mean := seeds.mean(column)) is None:
        return "-"
    spread = seeds.spread(column)
    return results.metric.show(mean) + (f" +- {results.metric.show(spread)}" if spread else "")


def summary_lines(results: Results, most: int) -> list[list[str]]:
    """A header, then each setting (the `most` best, if there are more), then the baseline."""
    settings = results.settings
    if len(settings) > most:
        settings = list(dict.fromkeys([*results.selected, *results.ranked(settings)]))[:most]

    def line(mark: str, label: str, seeds: SeedGroup, baseline: str) -> list[str]:
        partly = seeds.failed and seeds.good
        status = (
            f"{seeds.failed} of {len(seeds.results)} failed" if partly else seeds.first["status"]
        )
        scores = [_score(results, seeds, column) for column in (results.validation, results.test)]
        interval = interval_text(
            results, *(seeds.mean(f"{results.test}_{end}") for end in ("low", "high"))
        )
        return [
            mark,
            label,
            status,
            *(f"{seeds.mean(c):.5g}" if seeds.numbers(c) else "-" for c in results.metric.beside),
            *scores,
            interval or "-",
            *(_score(results, seeds, column) for column in results.in_model),
            baseline,
            f"{seconds_of(seeds.results):.1f}",
        ]

    lines = [
        [
            "",
            "trial",
            "status",
            *results.metric.beside,
            results.validation,
            results.test,
            "95% interval",
            *results.in_model,
            "baseline",
            "seconds",
        ]
    ]
    for s in settings:
        mark = "*" if s in results.selected else ""
        lines.append(line(mark, results.label(s), s, _score(results, s.baseline, results.test)))
    if len(results.selected) == 1 and (baseline := results.selected[0].baseline):
        lines.append(line("", f"baseline: {baseline.first['name']}", baseline, ""))
    has_baselines = any(setting.baseline for setting in settings)
    return lines if has_baselines else [[*line[:-2], line[-1]] for line in lines]


def closing_table(results: Results) -> str:
    lines = summary_lines(results, _CLOSING_ROWS)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ["  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines]
    if len(results.settings) > _CLOSING_ROWS:
        text.append(f"   (the best {_CLOSING_ROWS} of {len(results.settings):,} settings)")
    return "\n".join(text)
