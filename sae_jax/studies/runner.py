"""Carry a job out into its folder, or train one model in memory."""

import contextlib
import functools
import importlib.metadata
import platform
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

import sae_jax
from sae_jax.data import Dataset
from sae_jax.engine.cluster import JobSlice
from sae_jax.engine.progress import Progress
from sae_jax.engine.scheduler import Scheduler, SchedulerOptions, compute, sharing_order
from sae_jax.engine.tensorboard import TensorBoardLog
from sae_jax.errors import UsageError
from sae_jax.ops.compiler import devices, in_x64
from sae_jax.reporting.tables import write_results
from sae_jax.settings import Settings
from sae_jax.storage.records import Command, RunConfig, TrialId, TrialRecord, Values
from sae_jax.storage.registration import register
from sae_jax.storage.runs import RunFolder
from sae_jax.studies.evaluation import code_of_trial, store_trial
from sae_jax.studies.jobs import Asked, Job, Memory, Trial, add_baselines, planned
from sae_jax.studies.model import Model
from sae_jax.studies.study import Study, TrialResult

_TABLE_SECONDS = 30


class Conditions(NamedTuple):
    """How a job runs. None of it changes a result."""

    part: JobSlice
    options: SchedulerOptions
    progress: Progress
    tensorboard: bool = False
    mix_code: bool = False


def fit[S: Settings, R: TrialResult](
    study: Study[S, R], settings: S, data: Dataset
) -> tuple[Model, R]:
    """One trial's model and the result of its plan, with nothing stored."""
    resolved = planned(study, Asked("", settings), data, Memory.here()).settings
    result = compute(study.plan(resolved, data))  # type: ignore[arg-type]
    return Model.trained(study, resolved, result, data), result


@functools.cache
def versions() -> dict[str, str]:
    libraries = ("jax", "jaxlib", "flax", "optax", "numpy")
    own = {"sae-jax": sae_jax.__version__, "python": platform.python_version()}
    return own | {name: importlib.metadata.version(name) for name in libraries}


def _config(job: Job, command: Command) -> RunConfig:
    return RunConfig(
        study=job.study.name,
        **command,
        x64=in_x64(),
        metric=job.study.metric.name,
        task=list(job.study.task),
        test_folds=len(job.data.folds) or 1,
        settings=job.trials[0].settings.values,
        data=job.data.description,
        classes=list(job.data.classes),
        code={name: code for t in job.trials for name, code in code_of_trial(t.settings).items()},
        versions=versions(),
        devices=[device.device_kind for device in devices()],
        trials=[
            TrialRecord(
                name=t.name,
                settings=t.given.values,
                resolved=t.settings.values,
                baselines=t.baselines,
            )
            for t in job.trials
        ],
    )


def _compute(
    job: Job, folder: RunFolder, trials: Mapping[int, Trial] | Mapping[str, Trial], how: Conditions
) -> list[int]:
    """Compute and store what the folder lacks of this job's share, whose positions it returns."""
    ids: list[TrialId] = [*trials]
    listed = list(trials.values())
    plans = [trial.plan for trial in listed]
    share = how.part.of(sharing_order(plans))
    stored = set(filter(folder.has_trial, folder.finished(ids[i] for i in share)))
    pending = [i for i in share if ids[i] not in stored]
    scheduler = Scheduler(
        plans, pending, store=folder.stages, options=how.options, progress=how.progress
    )
    with contextlib.ExitStack() as stack:
        board = None
        if how.tensorboard:
            board = TensorBoardLog(folder, {str(ids[i]): plans[i] for i in pending})
            stack.callback(board.close)
        how.progress.watch, tables_due = board, time.monotonic() + _TABLE_SECONDS
        for finished in scheduler:
            number = ids[finished.position]
            store_trial(job, folder, number, listed[finished.position], finished)
            if board:
                board.close(str(number))
            if (started := time.monotonic()) > tables_due:
                write_results(folder, job.study.metric)
                # The tables of a large scan are slow to write, and get a tenth of the time at most.
                tables_due = started + max(_TABLE_SECONDS, 10 * (time.monotonic() - started))
    return list(share)


def carry_out(job: Job, command: Command, folder: RunFolder, how: Conditions) -> None:
    def resolve(given: Values) -> Values:
        with contextlib.suppress(UsageError):  # As when an earlier trial's plug-in is not loaded.
            settings: Settings = job.study.resolve(job.study.settings.of(given), job.data)
            return settings.values
        return {}

    with folder.claim(how.part.index, how.part.count):
        numbers = register(folder, _config(job, command), mix_code=how.mix_code, resolve=resolve)
        share = _compute(job, folder, dict(zip(numbers, job.trials, strict=True)), how)
        if job.baselines is None:
            return
        later: dict[str, Trial] = {}
        for trial, number in ((job.trials[i], numbers[i]) for i in share):
            if not trial.baselines:
                wanted = job.study.later_baselines(trial.settings, folder.result(number)["columns"])
                later |= add_baselines(trial, wanted, job)
        if later:
            register(folder, _config(job, command), mix_code=how.mix_code)
        # The trials are the user's to read and apply, whatever becomes of the baselines.
        write_results(folder, job.study.metric)
        try:
            _compute(job, folder, job.baselines, how)
            _compute(job, folder, later, how._replace(part=JobSlice()))
        except UsageError as error:
            print(f"A baseline is left out. {error}", file=sys.stderr)
