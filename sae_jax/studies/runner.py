"""Run a study's trials into a folder, and train one model in memory."""

import contextlib
import dataclasses
import importlib.metadata
import math
import platform
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import sae_jax
from sae_jax.data import Dataset
from sae_jax.engine import placement
from sae_jax.engine.cluster import Slice
from sae_jax.engine.progress import Progress
from sae_jax.engine.scheduler import Finished, Options, Plan, Scheduler, sharing_order
from sae_jax.engine.tasks import walk
from sae_jax.errors import UsageError
from sae_jax.ops.compiler import in_x64
from sae_jax.optimize.process import OK, STATUS_NAMES
from sae_jax.reporting.table import write_results
from sae_jax.settings import show
from sae_jax.storage.runs import BASELINE, RunFolder, TrialId
from sae_jax.studies.model import Model
from sae_jax.studies.study import Study, Trial

_TABLE_SECONDS = 30
_TASK_SETTINGS = ("train_size", "labelled", "components", "layers", "grayscale")
"""The baseline follows the first trial. Where these are scanned, its name says so."""


@dataclasses.dataclass(frozen=True)
class Job:
    """One command: the trials of a study on some data."""

    study: Study
    data: Dataset
    command: dict[str, Any]
    """The `preset`, the explicit `flags` and the `scanned` names, for config.json."""
    given: Sequence[Trial]
    """The trials as they were asked for, which is how a folder knows them."""
    trials: Sequence[Trial]
    """The same with `auto` filled in, and then the baseline."""
    plans: Sequence[Plan]


def checked_plan(study: Study, settings: Any, data: Dataset, memory: int) -> tuple[Any, Plan]:
    """Settings with `auto` filled in, and their tasks, unless they cannot fit in `memory`."""
    settings = study.recipe.resolve(settings, data)
    plan = study.recipe.plan(settings, data)
    largest = max(walk(plan.values()), key=lambda task: task.memory)
    if largest.memory > memory:
        raise UsageError(
            f"One trial needs about {largest.memory / 1e9:,.1f} GB in the stage "
            f"{largest.stage.name}, and there is {memory / 1e9:,.1f} GB. "
            f"Lower {study.recipe.SIZES}."
        )
    return settings, plan


def status_of(results: dict[str, Any]) -> str:
    """The first thing that went wrong in any of a trial's results."""
    codes = [int(result["status"]) for result in results.values() if "status" in result]
    return STATUS_NAMES[next((code for code in codes if code != OK), OK)]


def fit(study: Study, settings: Any, data: Dataset) -> tuple[Model, dict[str, Any]]:
    """One trial's model and the results of its tasks, with nothing stored."""
    settings, plan = checked_plan(study, settings, data, placement.total_memory())
    (finished,) = Scheduler([plan], data=data)
    return Model.trained(study.name, settings, finished.results, data), finished.results


def prepare(
    study: Study, data: Dataset, trials: Sequence[Trial], command: dict[str, Any], *, baseline: bool
) -> Job:
    """Check every trial against the data and the memory, before anything is written."""
    given, memory = list(trials), placement.total_memory()
    checked = [checked_plan(study, trial.settings, data, memory) for trial in trials]
    names = [trial.name for trial in given]
    if baseline:
        first, last = (study.recipe.baseline(given[end].settings).to_json() for end in (0, -1))
        chosen = [
            f"{name}={show(first[name])}"
            for name in _TASK_SETTINGS
            if first.get(name) != last.get(name)
        ]
        names.append(", ".join([study.baseline, *chosen]))
        # A baseline that cannot run, such as linear CCA on too many columns, stops nothing else.
        with contextlib.suppress(UsageError):
            checked.append(checked_plan(study, study.settings(**first), data, memory))
    resolved = [Trial(name, settings) for name, (settings, _) in zip(names, checked, strict=False)]
    return Job(study, data, command, given, resolved, [plan for _, plan in checked])


def run(job: Job, folder: RunFolder, part: Slice, options: Options, progress: Progress) -> None:
    """Compute and store the trials of this `part` that the folder lacks."""
    plans = job.plans
    with folder.claim(part.index, part.count):
        listed = [{"name": t.name, "settings": t.settings.to_json()} for t in job.given]
        ids: list[TrialId] = [*folder.register(_config(job), listed), BASELINE]
        pending = [i for i in part.of(sharing_order(plans)) if not folder.has_trial(ids[i])]
        scheduler = Scheduler(
            plans, pending, data=job.data, store=folder.stages, options=options, progress=progress
        )
        tabled = time.monotonic()
        for finished in scheduler:
            index = finished.position
            _store(job, folder, ids[index], job.trials[index], finished)
            if time.monotonic() - tabled > _TABLE_SECONDS:
                write_results(folder)
                tabled = time.monotonic()


def _config(job: Job) -> dict[str, Any]:
    libraries = ("jax", "jaxlib", "flax", "optax", "numpy")
    versions = {"sae-jax": sae_jax.__version__, "python": platform.python_version()}
    return {
        "study": job.study.name,
        **job.command,
        "x64": in_x64(),
        "metric": job.study.metric,
        "settings": job.trials[0].settings.to_json(),
        "data": job.data.description,
        "classes": list(job.data.classes),
        "versions": versions | {name: importlib.metadata.version(name) for name in libraries},
        "devices": [device.device_kind for device in jax.local_devices()],
    }


def _cell(value: Any) -> Any:
    value = value.item() if isinstance(value, np.ndarray | np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _store(job: Job, folder: RunFolder, number: TrialId, trial: Trial, finished: Finished) -> None:
    started = time.monotonic()
    model = Model.trained(job.study.name, trial.settings, finished.results, job.data)
    outcome = job.study.recipe.evaluate(model, finished.results, job.data)
    phases = {
        column: sum(finished.seconds.get(stage, 0.0) for stage in stages)
        for column, stages in getattr(job.study.recipe, "PHASES", {}).items()
    }
    seconds = sum(finished.seconds.values()) + time.monotonic() - started
    status, columns = status_of(finished.results), dict(outcome.columns)
    if status == "diverged":
        columns |= {f"{split}_{job.study.metric}": None for split in ("val", "test")}
    times = {name: round(value, 3) for name, value in ({"seconds": seconds} | phases).items()}
    result = {
        "trial": number,
        "name": trial.name,
        "status": status,
        "columns": {name: _cell(value) for name, value in (columns | times).items()},
        "findings": outcome.findings,
        "settings": trial.settings.to_json(),
    }
    trees = {name: getattr(outcome, name) for name in ("history", "predictions", "exhibits")}
    folder.save_trial(number, model.card, model.weights, result, trees)
