"""Plain sentences on what a run showed."""

import collections
from collections.abc import Iterator, Sequence

from sae_jax.errors import flag
from sae_jax.reporting.results import Results, Setting
from sae_jax.reporting.verdicts import Verdict, gain_text, interval_text
from sae_jax.settings import show

_ADVICE = {
    "diverged": "Lower the learning rate.",
    "unconverged": "The solver ran out of iterations; regularise more.",
}


def _headline(results: Results, verdict: Verdict) -> str:
    task, seeds, folds = (
        verdict.setting.task,
        len(verdict.setting.good),
        results.config["test_folds"],
    )
    interval = interval_text(results, verdict.score.low, verdict.score.high)
    how = [f"95% interval {interval}"] if interval else []
    how += [f"mean of {seeds} seeds"] * (seeds > 1)
    how += [f"{folds} test folds" + ", each choosing its own setting" * verdict.nested] * (
        folds > 1
    )
    score = results.metric.show(verdict.score.value) + (f" ({'; '.join(how)})" if how else "")
    start = f"With {task}, the test" if task else "The test"
    return f"{start} {results.metric.name} is {score}. {gain_text(results, verdict)}".strip()


def _edges(results: Results, best: Setting) -> Iterator[str]:
    rivals = [setting for setting in results.settings if setting.task == best.task]
    for name in results.scanned:
        values = {show(rival.values[name]): rival.values[name] for rival in rivals}.values()
        numbers = [v for v in values if isinstance(v, int | float)]
        chosen = best.values[name]
        if len(numbers) == len(values) > 2 and chosen and chosen in (min(numbers), max(numbers)):
            yield f"The best {name}, {chosen}, is at the edge of its scan. Extend it."


def _cautions(results: Results) -> Iterator[str]:
    trials = [result for setting in results.settings for result in setting.results]
    if results.missing:
        total = len(results.config["trials"])
        yield f"{results.missing:,} of {total:,} trials are not finished yet."
    elif results.missing_baselines:
        yield "A baseline is not finished. The same command computes it."
    failures = collections.Counter(r["status"] for r in trials if r["status"] != "ok")
    for status, count in failures.items():
        yield f"{count:,} of {len(trials):,} trials {status}. {_ADVICE[status]}"
    if results.mixed_code:
        yield "These trials were made by different code: see the column code in results.csv."
    for name in results.drifting:
        values = list(
            dict.fromkeys(
                show(s.values[name]) for s in results.settings if s.values[name] is not None
            )
        )
        yield (
            f"{name} was left on auto, and changes with the scan ({', '.join(values[:6])}). "
            f"Give {flag(name)} to hold it still."
        )
    if len(results.selected) > 1:
        yield (
            "The trials solve different tasks, so none is selected over another task's. "
            f"models/best is the selected one for {results.selected[-1].task}."
        )


def findings(results: Results, verdicts: Sequence[Verdict]) -> list[str]:
    found = [*(_headline(results, verdict) for verdict in verdicts), *_cautions(results)]
    if (best := results.best) is None:
        return found
    found += best.first["findings"]
    if best.mean(results.validation) is not None:
        return [*found, *_edges(results, best)]
    unchosen = "There is no validation score, so the first trial is the selected one."
    return found + [unchosen] * (len(results.settings) > len(results.selected))
