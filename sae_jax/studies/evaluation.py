"""From a finished trial to what is stored of it. Only here do the test targets come in."""

import math
import statistics
import time

import numpy as np

from sae_jax.engine.scheduler import FinishedPlan
from sae_jax.ops.inference import GroupScores, jackknife
from sae_jax.optimize.process import Status
from sae_jax.reporting.metrics import Metric
from sae_jax.settings import Settings
from sae_jax.settings.provenance import package_code
from sae_jax.storage.records import Cell, Code, ResultRecord, TrialId
from sae_jax.storage.runs import RunFolder
from sae_jax.studies.jobs import Job, Trial
from sae_jax.studies.model import Model, plugins_of
from sae_jax.studies.study import EvaluatedFold, HeldOutResults, Outcome, TrialResult


def code_of_trial(settings: Settings) -> Code:
    return {"sae-jax": package_code(), **plugins_of(settings)}


def _cell(value: object) -> Cell:
    cell = np.asarray(value).item()
    return None if isinstance(cell, float) and not math.isfinite(cell) else cell


def _pooled(
    metric: Metric, parts: list[EvaluatedFold[TrialResult]]
) -> tuple[GroupScores, HeldOutResults[TrialResult]]:
    tallies = [metric.tally(part.scored.outputs, part.scored.truth) for part in parts]
    groups = np.concatenate([part.data.test.groups for part in parts])
    folds = np.arange(len(parts)).repeat(list(map(len, tallies)))
    units = jackknife(metric.value, joined := np.concatenate(tallies), groups, folds)
    units = units._replace(bound=metric.bound(sums := joined.sum(axis=0)))
    estimate = metric.estimate(units)._replace(value=float(metric.value(sums)))
    return units, HeldOutResults(parts, estimate, joined)


def store_trial(
    job: Job, folder: RunFolder, number: TrialId, trial: Trial, finished: FinishedPlan[TrialResult]
) -> None:
    started, study, metric = time.monotonic(), job.study, job.study.metric
    final, *others = finished.results
    status = Status.first_fault(*(result.status for result in finished.results))
    val, test = f"val_{metric.name}", f"test_{metric.name}"
    scores: dict[str, object] = dict.fromkeys([val, test, f"{test}_low", f"{test}_high"])
    outcome, trees, fold_scores = Outcome({}, {}, {}, {}), dict[str, object](), []
    parts, model = [], Model.trained(study, trial.settings, final, job.data)
    for result, fold in zip(others or [final], job.data.folds or [job.data], strict=True):
        predictor = (
            Model.trained(study, trial.settings, result, fold) if others else model
        ).predictor
        parts.append(EvaluatedFold(study.score(predictor, result, fold), fold, result, predictor))
    if not all(np.isfinite(part.scored.outputs).all() for part in parts):
        status = Status.DIVERGED
    else:
        parts = study.aligned(model.predictor, parts, job.data) if others else parts
        units, held_out = _pooled(metric, parts)
        fold_scores = [p.scored.validation for p in parts]
        outcome = study.describe(model.settings, final, job.data, held_out)
        if not outcome.has_interval:
            units = units._replace(bound=np.nan)
            held_out = held_out._replace(
                estimate=held_out.estimate._replace(low=np.nan, high=np.nan)
            )
        trees = {"units": units, "predictions": {**outcome.predictions, "ids": held_out.ids}}
        known = [score for score in fold_scores if score is not None]
        if status != Status.DIVERGED:
            values = statistics.fmean(known) if known else None, *held_out.estimate
            scores = dict(zip(scores, values, strict=True))

    seconds = {"seconds": sum(finished.seconds.values()) + time.monotonic() - started}
    for column, stages in study.phases.items():
        seconds[column] = sum(finished.seconds.get(stage, 0.0) for stage in stages)
    columns = scores | dict(outcome.columns) | {name: round(t, 3) for name, t in seconds.items()}
    stored = ResultRecord(
        trial=number,
        name=trial.name,
        status=status.name.lower(),
        columns={name: _cell(value) for name, value in columns.items()},
        fold_scores=fold_scores,
        findings=[*outcome.findings, *trial.notes],
        settings=trial.settings.values,
        code=code_of_trial(trial.settings),
    )
    trees |= {"history": outcome.history, "exhibits": outcome.panels}
    folder.save_trial(model.card, model.weights, stored, trees)
