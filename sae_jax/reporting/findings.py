"""Each task's test score against its baseline, and the sentences that report a run."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sae_jax.errors import flag
from sae_jax.ops.inference import GroupScores
from sae_jax.reporting.metrics import Estimate
from sae_jax.reporting.results import Results, ScanPoint, SeedGroup
from sae_jax.settings import show
from sae_jax.storage.trees import named

_MOST_LISTED = 12
_ADVICE = {
    "diverged": "Lower the learning rate.",
    "unconverged": "The solver ran out of iterations; regularise more.",
}


class Verdict(NamedTuple):
    """The test score of one task's selected point, beside its baseline's."""

    point: ScanPoint
    score: Estimate
    baseline: Estimate | None = None
    gain: Estimate | None = None
    """The paired difference from the baseline, on the same rows and seeds. Positive is better."""
    nested: bool = False
    """Whether the score comes from nested cross-validation."""


def _group_scores(results: Results, seeds: SeedGroup) -> list[GroupScores]:
    trees = (results.folder.tree(result["trial"], "units") for result in seeds.good)
    return [named(GroupScores, tree) for tree in trees if tree]


def _mean_over_seeds(seeds: Sequence[GroupScores]) -> GroupScores:
    return seeds[0]._replace(scores=np.mean([seed.scores for seed in seeds], axis=0))


def _nested_scores(results: Results, candidates: Sequence[ScanPoint]) -> GroupScores:
    """Score each test fold by the candidate that validated best inside that fold.

    One fold's test rows are validation rows in other folds, so a single choice would see them.
    """
    validation = [np.mean([r["fold_scores"] for r in p.good], axis=0) for p in candidates]
    winners = (results.metric.sign * np.array(validation)).argmax(axis=0)
    tested = {n: _mean_over_seeds(_group_scores(results, candidates[n])) for n in set(winners)}
    first = tested[winners[0]]
    scores = first.scores.copy()
    for fold, winner in enumerate(winners):
        scores[first.folds == fold] = tested[winner].scores[first.folds == fold]
    return first._replace(scores=scores)


def _verdict(results: Results, point: ScanPoint) -> Verdict:
    def without_interval(seeds: SeedGroup | None) -> Estimate | None:
        score = seeds.mean(results.test) if seeds else None
        return None if score is None else Estimate(score)

    metric = results.metric
    if not (seeds := _group_scores(results, point)):  # Format 1 stores no group scores.
        score = without_interval(point) or Estimate(math.nan)
        return Verdict(point, score, without_interval(point.baseline))
    candidates = [
        other
        for other in results.points
        if other.task == point.task and not other.failed
        if all(None not in result["fold_scores"] for result in other.good)
    ]
    nested = results.config["test_folds"] > 1 and len(candidates) > 1
    own = _nested_scores(results, candidates) if nested else _mean_over_seeds(seeds)
    if not (baseline_seeds := _group_scores(results, point.baseline) if point.baseline else []):
        return Verdict(point, metric.estimate(own), nested=nested)

    # The gain varies both with the sample of test groups and with the seed.
    baseline = _mean_over_seeds(baseline_seeds)
    gains = own._replace(scores=metric.sign * (own.scores - baseline.scores))
    by_seed = [a.value - b.value for a, b in zip(seeds, baseline_seeds, strict=False)]
    seed_variance = np.var(by_seed, ddof=1) / len(by_seed) if len(by_seed) > 1 else 0
    margin = gains.quantile * float(gains.variance + seed_variance) ** 0.5
    gain = Estimate(gains.value, gains.value - margin, gains.value + margin)
    return Verdict(point, metric.estimate(own), metric.estimate(baseline), gain, nested)


def verdicts(results: Results) -> list[Verdict]:
    return [_verdict(results, point) for point in results.selected[-_MOST_LISTED:]]


def gain_text(results: Results, verdict: Verdict) -> str:
    """A sentence that compares a score with its baseline's, if it has one."""
    if verdict.gain is None or verdict.point.baseline is None:
        return ""
    gain, name = verdict.gain, f"the baseline ({verdict.point.baseline.first['name']})"
    if gain.low == gain.high == 0:
        return f"It scores exactly as {name} does."
    size = f"the gain is {results.metric.show_gain(gain.value)}"
    if interval := results.metric.show_interval(gain.low, gain.high, of_gain=True):
        size += f", with a 95% interval of {interval}"
    if gain.low > 0:
        return f"It beats {name} by more than noise: {size}."
    if gain.high < 0:
        return f"It is worse than {name} by more than noise: {size}."
    return f"It is within noise of {name}: {size}."


def _headline(results: Results, verdict: Verdict) -> str:
    metric, notes = results.metric, []
    if interval := metric.show_interval(verdict.score.low, verdict.score.high):
        notes.append(f"95% interval {interval}")
    if (seeds := len(verdict.point.good)) > 1:
        notes.append(f"mean of {seeds} seeds")
    if (folds := results.config["test_folds"]) > 1:
        notes.append(f"{folds} test folds" + ", each choosing its own setting" * verdict.nested)
    score = metric.show(verdict.score.value) + (f" ({'; '.join(notes)})" if notes else "")
    start = f"With {verdict.point.task}, the test" if verdict.point.task else "The test"
    return f"{start} {metric.name} is {score}. {gain_text(results, verdict)}".strip()


def _edge_warnings(results: Results, best: ScanPoint) -> Iterator[str]:
    same_task = [point for point in results.points if point.task == best.task]
    for name in (name for name in results.scanned if name not in results.metric.traded):
        values = {show(point.values[name]): point.values[name] for point in same_task}.values()
        numbers = [v for v in values if isinstance(v, int | float)]
        chosen = best.values[name]
        if len(numbers) == len(values) > 2 and chosen and chosen in (min(numbers), max(numbers)):
            yield f"The best {name}, {chosen}, is at the edge of its scan. Extend it."


def _sparsity_trade_off(results: Results, best: ScanPoint) -> Iterator[str]:
    """List the points that differ from the best only in a setting that controls sparsity."""
    traded = [name for name in results.scanned if name in results.metric.traded]
    fixed = {name: best.values[name] for name in results.scanned if name not in traded}
    frontier = [
        p
        for p in results.points
        if p.good and p.task == best.task and p.first["name"] == best.first["name"]
        if fixed.items() <= p.values.items()
    ]
    if not traded or len(frontier) < 2:
        return
    complete = (c for c in reversed(results.optional_scores) if all(p.numbers(c) for p in frontier))
    column = next(complete, results.test)
    frontier.sort(key=lambda point: point.mean("l0") or 0)
    listed = "; ".join(
        f"trial {p.first['trial']} has L0 {p.mean('l0'):.3g} and {column} {p.mean(column):.3g}"
        for p in frontier[:: math.ceil(len(frontier) / _MOST_LISTED)]
    )
    yield (
        f"The scan of {traded[0]} trades sparsity against accuracy, and has no winner: {listed}. "
        f"models/best is trial {best.first['trial']}, which has the lowest "
        f"{results.metric.criterion}. Take another with {flag('trial')}=N."
    )


def _cautions(results: Results) -> Iterator[str]:
    if results.missing:
        total = len(results.config["trials"])
        yield f"{results.missing:,} of {total:,} trials are not finished yet."
    elif results.missing_baselines:
        yield "A baseline is not finished. The same command computes it."
    statuses = [result["status"] for point in results.points for result in point.results]
    for status, count in collections.Counter(statuses).items():
        if status != "ok":
            yield f"{count:,} of {len(statuses):,} trials {status}. {_ADVICE[status]}"
    if results.has_mixed_code:
        yield "These trials were made by different code: see the column code in results.csv."
    for name in results.varying_autos:
        values = (point.values[name] for point in results.points)
        shown = [*dict.fromkeys(show(value) for value in values if value is not None)]
        yield (
            f"{name} was left on auto, and changes with the scan ({', '.join(shown[:6])}). "
            f"Give {flag(name)} to hold it still."
        )
    if len(results.selected) > 1:
        yield (
            "The trials solve different tasks, so none is selected over another task's. "
            f"models/best is the selected one for {results.selected[-1].task}."
        )


def findings(results: Results, verdicts: Sequence[Verdict]) -> list[str]:
    """The report's sentences: the scores, any cautions, and what the best trial showed."""
    sentences = [*(_headline(results, verdict) for verdict in verdicts), *_cautions(results)]
    if (best := results.best) is None:
        return sentences
    sentences += best.first["findings"]
    if best.mean(results.validation) is not None:
        sentences += [*_edge_warnings(results, best), *_sparsity_trade_off(results, best)]
    elif len(results.points) > len(results.selected):
        sentences.append("There is no validation score, so the first trial is the selected one.")
    return sentences
