"""Run a job's trials into its folder, or train one model in memory."""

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
from sae_jax.kernels.compiler import devices, in_x64
from sae_jax.reporting.tables import write_results
from sae_jax.settings import Settings
from sae_jax.storage.records import CommandRecord, RunConfig, TrialId, TrialRecord, Values
from sae_jax.storage.registration import register
from sae_jax.storage.runs import RunFolder
from sae_jax.studies.evaluation import code_digests, store_trial
from sae_jax.studies.jobs import Job, Memory, Trial, TrialRequest, add_baselines, plan_trial
from sae_jax.studies.model import Model
from sae_jax.studies.study import Study, TrialResult

_TABLE_SECONDS = 30


class RunOptions(NamedTuple):
    """How a job runs. None of these options changes a result."""

    slice: JobSlice
    scheduler: SchedulerOptions
    progress: Progress
    tensorboard: bool = False
    mix_code: bool = False


def fit[S: Settings, R: TrialResult](
    study: Study[S, R], settings: S, data: Dataset
) -> tuple[Model, R]:
    """Train one trial without storing anything. Return its model and its final task's result."""
    resolved = plan_trial(study, TrialRequest("", settings), data, Memory.here()).settings
    result = compute(study.plan(resolved, data))  # type: ignore[arg-type]
    return Model.trained(study, resolved, result, data), result


@functools.cache
def versions() -> dict[str, str]:
    libraries = ("jax", "jaxlib", "flax", "optax", "numpy")
    own = {"sae-jax": sae_jax.__version__, "python": platform.python_version()}
    return own | {name: importlib.metadata.version(name) for name in libraries}


def _config(job: Job, command: CommandRecord) -> RunConfig:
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
        code={name: code for t in job.trials for name, code in code_digests(t.settings).items()},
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


def _run_trials(
    job: Job,
    folder: RunFolder,
    trials: Mapping[int, Trial] | Mapping[str, Trial],
    options: RunOptions,
) -> list[int]:
    """Compute and store this job's share of `trials`, except those that are stored already.

    Returns the positions of that share.
    """
    ids: list[TrialId] = [*trials]
    listed, progress = [*trials.values()], options.progress
    plans = [trial.plan for trial in listed]
    share = [*options.slice.of(sharing_order(plans))]
    stored = set(filter(folder.has_trial, folder.finished(ids[i] for i in share)))
    pending = [i for i in share if ids[i] not in stored]
    scheduler = Scheduler(
        plans, pending, store=folder.stages, options=options.scheduler, progress=progress
    )
    with contextlib.ExitStack() as stack:
        board = None
        if options.tensorboard:
            board = TensorBoardLog(folder, {str(ids[i]): plans[i] for i in pending})
            stack.callback(board.close)
        progress.watch, tables_due = board, time.monotonic() + _TABLE_SECONDS
        for finished in scheduler:
            number, trial = ids[finished.position], listed[finished.position]
            # Among several jobs, a baseline is left to the one job whose share it is in.
            twins = _twin_baselines(job, folder, trial) if options.slice.count == 1 else {}
            store_trial(job, folder, {number: trial, **twins}, finished)
            if board:
                board.close(str(number))
            if (started := time.monotonic()) > tables_due:
                write_results(folder, job.study.metric)
                # The tables of a large scan are slow to write, and get a tenth of the time at most.
                tables_due = started + max(_TABLE_SECONDS, 10 * (time.monotonic() - started))
    return share


def _twin_baselines(job: Job, folder: RunFolder, trial: Trial) -> dict[TrialId, Trial]:
    """A trial's missing baselines that have its very tasks, and so can share its evaluation."""
    own = {path: (job.baselines or {})[path] for path in trial.baselines.values()}
    return {p: b for p, b in own.items() if b.key == trial.key and not folder.finished([p])}


def run_job(job: Job, command: CommandRecord, folder: RunFolder, options: RunOptions) -> None:
    """Register a job's trials in `folder`, run them, and then run their baselines."""

    def resolve(given: Values) -> Values:
        with contextlib.suppress(UsageError):  # An earlier trial's plug-in may not be loaded.
            settings: Settings = job.study.resolve(job.study.settings.of(given), job.data)
            return settings.values
        return {}

    mix_code = options.mix_code
    with folder.claim(options.slice.index, options.slice.count):
        numbers = register(folder, _config(job, command), mix_code=mix_code, resolve=resolve)
        share = _run_trials(job, folder, dict(zip(numbers, job.trials, strict=True)), options)
        if job.baselines is None:
            return
        later: dict[str, Trial] = {}
        for trial, number in ((job.trials[i], numbers[i]) for i in share):
            if not trial.baselines:
                wanted = job.study.later_baselines(trial.settings, folder.result(number)["columns"])
                later |= add_baselines(trial, wanted, job)
        if later:
            register(folder, _config(job, command), mix_code=mix_code)
        # Write the tables first, so that the trials can be used even if a baseline fails.
        write_results(folder, job.study.metric)
        try:
            _run_trials(job, folder, job.baselines, options)
            # Other jobs do not know of these baselines, so this job runs all of them.
            _run_trials(job, folder, later, options._replace(slice=JobSlice()))
        except UsageError as error:
            print(f"A baseline is left out. {error}", file=sys.stderr)
