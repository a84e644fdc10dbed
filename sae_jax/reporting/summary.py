"""The table that closes a command, and that the page repeats."""

from sae_jax.reporting.results import Results, Seeds
from sae_jax.reporting.tables import seconds_of
from sae_jax.reporting.verdicts import interval_text

_CLOSING_ROWS = 15


def _score(results: Results, seeds: Seeds | None, column: str) -> str:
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

    def line(mark: str, label: str, seeds: Seeds, baseline: str) -> list[str]:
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
    text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    if len(results.settings) > _CLOSING_ROWS:
        text.append(f"   (the best {_CLOSING_ROWS} of {len(results.settings):,} settings)")
    return "\n".join(text)
