"""results.csv, the choice of the best trial, and the closing table."""

import csv
import dataclasses
import io
import json
import statistics
from collections.abc import Sequence
from typing import Any

from sae_jax.settings import show
from sae_jax.storage import files
from sae_jax.storage.runs import BASELINE, RunFolder

Row = dict[str, Any]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_CLOSING_ROWS = 15


@dataclasses.dataclass(frozen=True)
class Results:
    """All that a run has stored so far, as rows."""

    config: dict[str, Any]
    rows: list[Row]
    """One per finished trial."""
    groups: list[Row]
    """One per setting of the scan: the mean and the spread over its seeds."""
    selected: Row | None
    baseline: Row | None
    stored: dict[int, dict[str, Any]]

    @property
    def scanned(self) -> list[str]:
        """The scanned settings, other than the seed."""
        return [name for name in self.config["scanned"] if name != "seed"]

    @property
    def scores(self) -> tuple[str, str]:
        return f"val_{self.config['metric']}", f"test_{self.config['metric']}"

    @property
    def sign(self) -> int:
        """1 where a higher score is better."""
        return -1 if self.config["metric"] == "mse" else 1

    @property
    def missing(self) -> int:
        return len(self.config["trials"]) - len(self.rows)

    def label(self, row: Row) -> str:
        """What tells this row from the others."""
        names = [row["name"]] if len({r["name"] for r in self.rows}) > 1 else []
        return ", ".join(names + [f"{name}={show(row[name])}" for name in self.scanned])

    def ranked(self, groups: Sequence[Row]) -> list[Row]:
        """Best first by mean validation score. Settings with a failed seed come after the rest."""

        def rank(group: Row) -> tuple[bool, bool, float]:
            score = group[self.scores[0]]
            return group["failed"] > 0, score is None, -self.sign * (score or 0)

        return sorted(groups, key=rank)


def _row(stored: dict[str, Any], given: dict[str, Any], scanned: Sequence[str]) -> Row:
    head = {"trial": stored["trial"], "name": stored["name"], "seed": given["seed"]}
    values = {name: given[name] for name in scanned}
    return head | values | {"status": stored["status"], "selected": 0} | stored["columns"]


def _summarise(results: Results, members: list[Row]) -> Row:
    good = [row for row in members if row["status"] == "ok"]
    first = (good or members)[0]
    group = {name: first[name] for name in ("trial", "name", *results.scanned, "status")}
    group |= {"seeds": len(good), "failed": len(members) - len(good)}
    for column in (*results.scores, "reconstruction"):
        values = [row[column] for row in good if row.get(column) is not None]
        group[column] = statistics.fmean(values) if values else None
        group[f"{column}_std"] = statistics.stdev(values) if len(values) > 1 else None
    return group | {"seconds": sum(row["seconds"] for row in members)}


def read_results(folder: RunFolder) -> Results:
    config = folder.config()
    results = Results(config, [], [], None, None, {})
    members: dict[str, list[Row]] = {}
    for number, trial in enumerate(config["trials"]):
        if folder.has_trial(number):
            results.stored[number] = folder.result(number)
            results.rows.append(_row(results.stored[number], trial["settings"], config["scanned"]))
            identity = json.dumps([trial["name"], trial["settings"] | {"seed": 0}], sort_keys=True)
            members.setdefault(identity, []).append(results.rows[-1])
    results.groups.extend(_summarise(results, rows) for rows in members.values())
    selected = baseline = None
    if usable := results.ranked([group for group in results.groups if group["seeds"]]):
        selected = next(row for row in results.rows if row["trial"] == usable[0]["trial"])
        selected["selected"] = 1
    if folder.has_trial(BASELINE):
        stored = folder.result(BASELINE)
        baseline = _row(stored, stored["settings"], ())
    return dataclasses.replace(results, selected=selected, baseline=baseline)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return show(value) if isinstance(value, list | bool) else value


def _write_csv(folder: RunFolder, name: str, rows: Sequence[Row], scanned: Sequence[str]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(column for row in rows for column in row)))
    writer.writeheader()
    for row in rows:
        automatic = {name: show(None) for name in scanned if row[name] is None}
        writer.writerow({name: _csv_cell(value) for name, value in (row | automatic).items()})
    files.write_text(folder.path / name, text.getvalue())


def write_results(folder: RunFolder) -> Results:
    """Bring results.csv, summary.csv and models/best up to date with the stored trials."""
    with folder.exclusive():
        results = read_results(folder)
        if results.rows:
            _write_csv(folder, "results.csv", results.rows, results.scanned)
        if len(results.groups) < len(results.rows):
            _write_csv(folder, "summary.csv", results.groups, results.scanned)
        if results.selected:
            folder.mark_best(results.selected["trial"])
    return results


def score_text(results: Results, row: Row, column: str) -> str:
    """A score with its spread over seeds, if it has one."""
    if row.get(column) is None:
        return "-"
    form = {"accuracy": "{:.2%}", "correlation": "{:.2f}"}.get(results.config["metric"], "{:.4g}")
    spread = row.get(f"{column}_std")
    spread_form = "{:.2g}" if form == "{:.4g}" else form
    return form.format(row[column]) + (
        "" if spread is None else " +- " + spread_form.format(spread)
    )


def summary_lines(results: Results, most: int) -> list[list[str]]:
    """A header, then each setting (the `most` best, if there are more), then the baseline."""
    groups = (
        results.groups if len(results.groups) <= most else results.ranked(results.groups)[:most]
    )

    def line(mark: str, label: str, row: Row) -> list[str]:
        status = (
            f"{row['failed']} of {row['failed'] + row['seeds']} failed"
            if row.get("failed") and row["seeds"]
            else row["status"]
        )
        scores = [score_text(results, row, column) for column in results.scores]
        return [mark, label, status, *scores, f"{row['seconds']:.1f}"]

    lines = [["", "trial", "status", *results.scores, "seconds"]]
    for group in groups:
        chosen = results.selected is not None and group["trial"] == results.selected["trial"]
        lines.append(line("*" if chosen else "", results.label(group) or group["name"], group))
    if results.baseline:
        lines.append(line("", f"baseline: {results.baseline['name']}", results.baseline))
    return lines


def closing_table(results: Results) -> str:
    lines = summary_lines(results, _CLOSING_ROWS)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    if len(results.groups) > _CLOSING_ROWS:
        text.append(f"   (the best {_CLOSING_ROWS} of {len(results.groups):,} settings)")
    return "\n".join(text)
