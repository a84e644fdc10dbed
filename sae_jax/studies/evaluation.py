"""Score a finished trial on its test rows, and store it. No earlier step reads test targets."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sae_jax.engine.scheduler import FinishedPlan
from sae_jax.ops.inference import jackknife
from sae_jax.optimize.process import Status
from sae_jax.reporting.metrics import Estimate
from sae_jax.settings import Settings
from sae_jax.settings.provenance import package_digest
from sae_jax.storage.records import Cell, Code, ResultRecord, TrialId
from sae_jax.storage.runs import RunFolder
from sae_jax.studies.jobs import Job, Trial
from sae_jax.studies.model import Model, plugin_digests
from sae_jax.studies.study import EvaluatedFold, HeldOutResults, Outcome, TrialResult


def code_digests(settings: Settings) -> Code:
    """Digests of the code that a trial runs: this package and its plug-ins."""
    return {"sae-jax": package_digest(), **plugin_digests(settings)}


def _cell(value: object) -> Cell:
    cell = np.asarray(value).item()
    return None if isinstance(cell, float) and not math.isfinite(cell) else cell


class _Evaluated(NamedTuple):
    """What is stored of a trial's test rows."""

    outcome: Outcome
    estimate: Estimate
    validation_scores: list[float | None]
    trees: dict[str, object]


def _evaluate(
    job: Job, trial: Trial, model: Model, results: Sequence[TrialResult]
) -> _Evaluated | None:
    """Score each fold's model and describe the trial. Return None if an output is not finite."""
    study, metric, (final, *fold_results) = job.study, job.study.metric, results
    folds = []
    for result, data in zip(fold_results or [final], job.data.folds or [job.data], strict=True):
        own = Model.trained(study, trial.settings, result, data) if fold_results else model
        scored = study.score(own.predictor, result, data)
        folds.append(EvaluatedFold(scored, data, result, own.predictor))
    if not all(np.isfinite(fold.scored.outputs).all() for fold in folds):
        return None
    if fold_results:
        folds = study.aligned(model.predictor, folds, job.data)

    by_fold = [metric.tally(fold.scored.outputs, fold.scored.truth) for fold in folds]
    tallies = np.concatenate(by_fold)
    groups = np.concatenate([fold.data.test.groups for fold in folds])
    fold_of_row = np.arange(len(folds)).repeat([*map(len, by_fold)])
    scores = jackknife(metric.value, tallies, groups, fold_of_row)
    scores = scores._replace(bound=metric.bound(sums := tallies.sum(axis=0)))
    estimate = metric.estimate(scores)._replace(value=float(metric.value(sums)))

    held_out = HeldOutResults(folds, estimate, tallies)
    outcome = study.describe(model.settings, final, job.data, held_out)
    if not outcome.has_interval:
        scores, estimate = scores._replace(bound=np.nan), Estimate(estimate.value)
    trees: dict[str, object] = {"units": scores}
    trees["predictions"] = {**outcome.predictions, "ids": held_out.ids}
    return _Evaluated(outcome, estimate, [fold.scored.validation for fold in folds], trees)


def store_trial(
    job: Job,
    folder: RunFolder,
    trials: Mapping[TrialId, Trial],
    finished: FinishedPlan[TrialResult],
) -> None:
    """Evaluate the first of `trials`, which all have the same tasks, and store each of them."""
    started, study, final = time.monotonic(), job.study, finished.results[0]
    models = [Model.trained(study, trial.settings, final, job.data) for trial in trials.values()]
    status = Status.first_fault(*(result.status for result in finished.results))
    evaluated = _evaluate(job, next(iter(trials.values())), models[0], finished.results)
    if evaluated is None:
        status = Status.DIVERGED
        evaluated = _Evaluated(Outcome({}, {}, {}, {}), Estimate(math.nan), [], {})
    outcome, estimate, validation_scores, trees = evaluated

    test, known = f"test_{study.metric.name}", [s for s in validation_scores if s is not None]
    columns: dict[str, object] = {
        f"val_{study.metric.name}": statistics.fmean(known) if known else None,
        test: estimate.value,
        f"{test}_low": estimate.low,
        f"{test}_high": estimate.high,
    }
    if status == Status.DIVERGED:
        columns = dict.fromkeys(columns)
    columns |= outcome.columns
    columns["seconds"] = round(sum(finished.seconds.values()) + time.monotonic() - started, 3)
    for column, stages in study.phases.items():
        columns[column] = round(sum(finished.seconds.get(stage, 0.0) for stage in stages), 3)
    trees |= {"history": outcome.history, "exhibits": outcome.panels}
    for (number, trial), model in zip(trials.items(), models, strict=True):
        result = ResultRecord(
            trial=number,
            name=trial.name,
            status=status.name.lower(),
            columns={name: _cell(value) for name, value in columns.items()},
            fold_scores=validation_scores,
            findings=[*outcome.findings, *trial.notes],
            settings=trial.settings.values,
            code=code_digests(trial.settings),
        )
        folder.save_trial(model.record, model.weights, result, trees)
