"""What a run showed: each task's score against its baseline, and plain sentences on that."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sae_jax.errors import flag
from sae_jax.ops.inference import GroupScores
from sae_jax.reporting.metrics import Estimate
from sae_jax.reporting.results import Results, ScanPoint, SeedGroup
from sae_jax.settings import show
from sae_jax.storage.trees import named

MOST_VERDICTS = 12
_ADVICE = {
    "diverged": "Lower the learning rate.",
    "unconverged": "The solver ran out of iterations; regularise more.",
}


class Verdict(NamedTuple):
    setting: ScanPoint
    score: Estimate
    baseline: Estimate | None
    gain: Estimate | None
    """Over the baseline, on the same rows and seeds; positive is better."""
    nested: bool
    """Whether the score comes from choosing anew inside each test fold."""


def _units(results: Results, seeds: SeedGroup) -> list[GroupScores]:
    trees = (results.folder.tree(result["trial"], "units") for result in seeds.good)
    return [named(GroupScores, tree) for tree in trees if tree]


def _mean(each: Sequence[GroupScores]) -> GroupScores:
    return each[0]._replace(scores=np.mean([units.scores for units in each], axis=0))


def _nested(results: Results, rivals: Sequence[ScanPoint]) -> GroupScores:
    """One fold's test rows validate in the others, so each fold must choose by its own."""
    scores = np.array([np.array([r["fold_scores"] for r in s.good]).mean(axis=0) for s in rivals])
    winners = (results.metric.sign * scores).argmax(axis=0)
    units = {index: _mean(_units(results, rivals[index])) for index in set(winners)}
    pooled = units[winners[0]]._replace(scores=units[winners[0]].scores.copy())
    for fold, winner in enumerate(winners):
        pooled.scores[pooled.folds == fold] = units[winner].scores[pooled.folds == fold]
    return pooled


def _gain(
    results: Results, own: GroupScores, other: GroupScores, by_seed: Sequence[float]
) -> Estimate:
    gaps = own._replace(scores=results.metric.sign * (own.scores - other.scores))
    between_seeds = np.var(by_seed, ddof=1) / len(by_seed) if len(by_seed) > 1 else 0
    margin = gaps.quantile * float(gaps.variance + between_seeds) ** 0.5
    return Estimate(gaps.value, gaps.value - margin, gaps.value + margin)


def _verdict(results: Results, setting: ScanPoint) -> Verdict:
    def bare(seeds: SeedGroup | None) -> Estimate | None:
        score = seeds.mean(results.test) if seeds else None
        return None if score is None else Estimate(score, np.nan, np.nan)

    if not (each := _units(results, setting)):  # Format 1 kept no scores of groups.
        score = bare(setting) or Estimate(np.nan, np.nan, np.nan)
        return Verdict(setting, score, bare(setting.baseline), None, nested=False)
    rivals = [
        rival
        for rival in results.settings
        if rival.task == setting.task and not rival.failed
        if all(None not in result["fold_scores"] for result in rival.good)
    ]
    nested = results.config["test_folds"] > 1 and len(rivals) > 1
    own = _nested(results, rivals) if nested else _mean(each)
    score = results.metric.estimate(own)
    if not (others := _units(results, setting.baseline) if setting.baseline else []):
        return Verdict(setting, score, None, None, nested)
    by_seed = [a.value - b.value for a, b in zip(each, others, strict=False)]
    gain = _gain(results, own, _mean(others), by_seed)
    return Verdict(setting, score, results.metric.estimate(_mean(others)), gain, nested)


def verdicts(results: Results) -> list[Verdict]:
    return [_verdict(results, setting) for setting in results.selected[-MOST_VERDICTS:]]


def interval_text(results: Results, low: float | None, high: float | None) -> str:
    if low is None or high is None or not np.isfinite([low, high]).all():
        return ""
    return f"{results.metric.show(low)} to {results.metric.show(high)}"


def gain_text(results: Results, verdict: Verdict) -> str:
    """In plain words."""
    if verdict.gain is None or verdict.setting.baseline is None:
        return ""
    gain, name = verdict.gain, f"the baseline ({verdict.setting.baseline.first['name']})"
    if gain.low == gain.high == 0:
        return f"It scores exactly as {name} does."
    interval = interval_text(results, gain.low, gain.high)
    size = f"the gain is {results.metric.show(gain.value)}"
    size += f", with a 95% interval of {interval}" if interval else ""
    if gain.low > 0:
        return f"It beats {name} by more than noise: {size}."
    if gain.high < 0:
        return f"It is worse than {name} by more than noise: {size}."
    return f"It is within noise of {name}: {size}."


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


def _edges(results: Results, best: ScanPoint) -> Iterator[str]:
    rivals = [setting for setting in results.settings if setting.task == best.task]
    for name in (name for name in results.scanned if name not in results.metric.traded):
        values = {show(rival.values[name]): rival.values[name] for rival in rivals}.values()
        numbers = [v for v in values if isinstance(v, int | float)]
        chosen = best.values[name]
        if len(numbers) == len(values) > 2 and chosen and chosen in (min(numbers), max(numbers)):
            yield f"The best {name}, {chosen}, is at the edge of its scan. Extend it."


def _trade_off(results: Results, best: ScanPoint) -> Iterator[str]:
    names = [name for name in results.scanned if name in results.metric.traded]
    held = {n: best.values[n] for n in results.scanned if n not in names}.items()
    line = [
        s
        for s in results.settings
        if s.good
        and s.task == best.task
        and held <= s.values.items()
        and s.first["name"] == best.first["name"]
    ]
    if not names or len(line) < 2:
        return
    column = next(
        (c for c in results.in_model[::-1] if all(s.numbers(c) for s in line)), results.test
    )
    points = [
        f"trial {s.first['trial']} has L0 {s.mean('l0'):.3g} and {column} {s.mean(column):.3g}"
        for s in sorted(line, key=lambda s: s.mean("l0") or 0)[:: -(-len(line) // MOST_VERDICTS)]
    ]
    yield (
        f"The scan of {names[0]} trades sparsity against accuracy, and has no winner: "
        f"{'; '.join(points)}. models/best is trial {best.first['trial']}, which has the lowest "
        f"{results.metric.criterion}. Take another with {flag('trial')}=N."
    )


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
        return [*found, *_edges(results, best), *_trade_off(results, best)]
    unchosen = "There is no validation score, so the first trial is the selected one."
    return found + [unchosen] * (len(results.settings) > len(results.selected))
