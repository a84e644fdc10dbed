"""Each task's headline: its score, its interval, and whether it truly beats its baseline."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sae_jax.ops.inference import Units
from sae_jax.reporting.metrics import Estimate
from sae_jax.reporting.results import Results, Seeds, Setting
from sae_jax.storage.trees import named

MOST_VERDICTS = 12


class Verdict(NamedTuple):
    setting: Setting
    score: Estimate
    baseline: Estimate | None
    gain: Estimate | None
    """Over the baseline, on the same rows and seeds; positive is better."""
    nested: bool
    """Whether the score comes from choosing anew inside each test fold."""


def _units(results: Results, seeds: Seeds) -> list[Units]:
    trees = (results.folder.tree(result["trial"], "units") for result in seeds.good)
    return [named(Units, tree) for tree in trees if tree]


def _mean(each: Sequence[Units]) -> Units:
    return each[0]._replace(scores=np.mean([units.scores for units in each], axis=0))


def _nested(results: Results, rivals: Sequence[Setting]) -> Units:
    """One fold's test rows validate in the others, so each fold must choose by its own."""
    scores = np.array([np.array([r["fold_scores"] for r in s.good]).mean(axis=0) for s in rivals])
    winners = (results.metric.sign * scores).argmax(axis=0)
    units = {index: _mean(_units(results, rivals[index])) for index in set(winners)}
    pooled = units[winners[0]]._replace(scores=units[winners[0]].scores.copy())
    for fold, winner in enumerate(winners):
        pooled.scores[pooled.folds == fold] = units[winner].scores[pooled.folds == fold]
    return pooled


def _gain(results: Results, own: Units, other: Units, by_seed: Sequence[float]) -> Estimate:
    gaps = own._replace(scores=results.metric.sign * (own.scores - other.scores))
    between_seeds = np.var(by_seed, ddof=1) / len(by_seed) if len(by_seed) > 1 else 0
    margin = gaps.quantile * float(gaps.variance + between_seeds) ** 0.5
    return Estimate(gaps.value, gaps.value - margin, gaps.value + margin)


def _verdict(results: Results, setting: Setting) -> Verdict:
    def bare(seeds: Seeds | None) -> Estimate | None:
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
