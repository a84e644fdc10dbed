"""`sae_jax.run` and `sae_jax.open_run`: run a study, and read its results."""

import contextlib
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import jax

from sae_jax.buckets.addresses import Address
from sae_jax.data import Data, Dataset, Source
from sae_jax.engine import grid
from sae_jax.engine.cluster import join_cluster
from sae_jax.engine.placement import keep_cpu_backend
from sae_jax.engine.progress import Interrupted, Progress
from sae_jax.engine.scheduler import SchedulerOptions
from sae_jax.engine.tasks import digest
from sae_jax.errors import UsageError, flag
from sae_jax.kernels.batches import ProgressCallback
from sae_jax.kernels.compiler import devices, in_x64
from sae_jax.reporting import tables
from sae_jax.reporting.findings import findings, verdicts
from sae_jax.reporting.results import Results
from sae_jax.settings.components import Plugin, plug_in
from sae_jax.storage.records import CommandRecord
from sae_jax.storage.runs import RunFolder
from sae_jax.studies import jobs, runner, study_named
from sae_jax.studies.evaluation import code_digests
from sae_jax.studies.model import Model, load
from sae_jax.studies.network_settings import NetworkSettings
from sae_jax.studies.presets import named_trials
from sae_jax.studies.study import AnyStudy

Scan = Mapping[str, str | Iterable[object]]
_HARVEST_KEYWORDS = ("model", "hook", "target", "tokens", "context", "pool", "dtype", "shards")


@dataclasses.dataclass(frozen=True)
class Run:
    """The results of a study, as `run` and `open_run` return them.

    Printing a run shows a table of its trials and its findings. It reads its results only once,
    so open it again to see trials that have finished since.
    """

    stored: Results = dataclasses.field(repr=False)

    @property
    def folder(self) -> Path | Address:
        """The folder or bucket address that holds the run."""
        return self.stored.folder.path

    @functools.cached_property
    def results(self) -> list[tables.Row]:
        """The rows of results.csv: a dict for each trial, as `pandas.DataFrame` takes them.

        The values are numbers, text and tuples. An empty cell or `auto` is None.
        """
        rows = tables.trial_rows(self.stored)
        columns = dict.fromkeys(column for row in rows for column in row)
        return [columns | row for row in rows]

    @functools.cached_property
    def model(self) -> Model:
        """The model of the trial that was selected on validation data."""
        if self.stored.best is None:
            raise UsageError(f"No trial in {self.folder} has succeeded, so it has no model.")
        return load(self.stored.folder.trial_path(self.stored.best.first["trial"]))

    @property
    def findings(self) -> list[str]:
        """The sentences of the report: the test score against its baseline, and any cautions."""
        return findings(self.stored, verdicts(self.stored))

    def __repr__(self) -> str:
        return "\n".join([tables.closing_table(self.stored), "", *self.findings])


def open_run(folder: str | os.PathLike[str], plugins: Plugin | Iterable[Plugin] = ()) -> Run:
    """Open a stored run, finished or not.

    Args:
        folder: The run's folder, or its `gs://` or `s3://` address.
        plugins: The classes of your own that the run used, or the files that define them. Only
            `Run.model` needs them.

    Returns:
        The run, with its results and its selected model.

    Raises:
        UsageError: If `folder` holds no run.
    """
    stored = RunFolder(folder)
    # Importing the study defines the kinds of plug-in, so it comes first.
    study = study_named(stored.config()["study"])
    plug_in(plugins)
    return Run(Results(stored, study.metric))


def trial_title(results: Results, trial: int | None = None) -> str:
    """A sentence that identifies a trial, by default the one in `models/best`.

    It reads no other trial's result, which would be slow for a large run or one in a bucket.
    """
    folder = results.folder
    best = folder.result("best")["trial"] if folder.finished(["best"]) else None
    number = int(str(best)) if trial is None else trial
    label = f" ({label})" if (label := results.trial_label(number)) else ""
    is_winner = number == best and len(results.config["trials"]) > 1
    why = f", which has the best {results.metric.criterion}" if is_winner else ""
    return f"Trial {number}{label} of {folder.path}{why}."


def write_outputs(
    folder: RunFolder,
    *,
    report: bool,
    is_shared: bool = False,
    data: Dataset | None = None,
    check_stop: ProgressCallback = lambda _: None,
) -> Run:
    """Bring a run's tables, and with `report` its figures and pages, up to date.

    The pages that show the selected model on the data need `data`, and call `check_stop` often.
    If the run `is_shared` among several jobs, only a job that finds it complete draws it.
    """
    study = study_named(folder.config()["study"])
    results = tables.write_results(folder, study.metric, final=True)
    if report and not (is_shared and (results.missing or results.missing_baselines)):
        from sae_jax.reporting.page import write_report

        if data and results.best and study.reads_activations:
            title = trial_title(results, int(results.best.first["trial"]))
            for name, page in study.pages(
                Run(results).model.predictor, data, title, check_stop
            ).items():
                folder.write_derived(name, page)
        write_report(results, study.compare)
    folder.raise_deferred()
    return Run(results)


def expand_trials(
    study: AnyStudy,
    given: Mapping[str, object],
    preset: str | None = None,
    only: Sequence[str] = (),
    scan: Scan | None = None,
    random: int | None = None,
) -> list[jobs.TrialRequest]:
    """Cross a preset's trials with the points of a scan.

    A scanned value overrides a given setting, which overrides the preset.
    """
    rows, axes = named_trials(study.presets, preset, only), grid.axes_of(study.settings, scan or {})
    seed = study.settings.spec("seed").check(given.get("seed", 0))
    if issubclass(study.settings, NetworkSettings) and axes.keys() - study.settings.task_names():
        # Scanning a setting of the network asks for a network, even at that setting's default.
        given = {"fallback": False, **given}
    points = grid.points(axes, random, times=len(rows), seed=int(str(seed)))
    return [
        jobs.TrialRequest(name, study.settings.of({**row, **given, **point}))
        for name, row in rows.items()
        for point in points
    ]


def _source(data: Data, keywords: dict[str, object]) -> Source:
    """Remove the keywords that say how to read the data, and make a `Source` of them."""
    own = {name: keywords.pop(name) for name in Source.__annotations__ if name in keywords}
    if isinstance(side := own.get("image_size"), int):
        own["image_size"] = (side,)
    return Source(data, **own)  # type: ignore[arg-type]


def _announce(job: jobs.Job, folder: RunFolder) -> None:
    about, count, folds = job.data.description, len(job.trials), len(job.data.folds)
    sizes = ", ".join(f"{size:,} {name}" for name, size in about["sizes"].items() if size)
    if folds:
        examples = f"{len(job.data.train):,} examples in {folds} test folds"
    else:
        examples = f"{sizes} examples"
    lines = [f"{about['source']}: {examples}.", *about["columns"], *about["notes"]]
    lines.append(f"{count:,} trial{'s' * (count > 1)} on {devices()[0].platform}, in {folder.path}")
    print("\n".join(lines), file=sys.stderr, flush=True)


def _default_folder(job: jobs.Job, command: CommandRecord) -> RunFolder:
    """A folder named by the command, the data and the code, so that a repeated command resumes."""
    asked = command["preset"], sorted(command["flags"].items()), command["scanned"], in_x64()
    code = code_digests(job.trials[0].settings)
    name = digest(*asked, job.data.description["fingerprint"], code)
    return RunFolder(f"runs/{job.study.name}-{name[:8]}")


def run(
    study: str,
    data: Data = "digits",
    *,
    preset: str | None = None,
    only: Sequence[str] = (),
    scan: Scan | None = None,
    random: int | None = None,
    out: str | os.PathLike[str] | None = None,
    plugins: Plugin | Iterable[Plugin] = (),
    test_folds: int | None = None,
    baseline: bool = True,
    report: bool = True,
    tensorboard: bool = False,
    mix_code: bool = False,
    x64: bool = False,
    chunk: int | None = None,
    checkpoint_seconds: float = 60.0,
    task_index: int | None = None,
    task_count: int | None = None,
    distributed: bool = False,
    coordinator: str | None = None,
    verbose: bool = False,
    stop: threading.Event | None = None,
    **keywords: object,
) -> Run:
    """Run a study, as the command line does, and store its results in a folder.

    If `out` already holds a run, its finished trials are kept. The same call therefore resumes an
    interrupted run, and a longer scan extends a finished one.

    Args:
        study: "learn", "features", "classify", "correlate" or "map".
        data: A named data set such as "digits" or "mnist", a path, a bucket address, an array, a
            data frame, a pair `(x, y)`, or a mapping with the keys of an .npz file.
        preset: The name of a set of settings. `sae-jax presets` lists them.
        only: The names of the preset's trials to run. By default, all of them run.
        scan: The values to try for each setting, as a list or as text such as `"log(0.001,1,4)"`.
            Every combination is a trial.
        random: Draw this many random points from `scan`, in place of the whole grid.
        out: The run's folder or bucket address. The default is a folder in `runs/` whose name
            follows from the settings, the data and the code.
        plugins: Your own learners, objectives or encoders, or the files that define them.
        test_folds: The number of cross-validation folds, each of which is the test set once. With
            1, there is a single test split. By default, only small data is cross-validated.
        baseline: Whether to run simple methods on each trial's task too, for comparison.
        report: Whether to draw the figures and write report.html.
        tensorboard: Whether to write TensorBoard curves into `out` during training.
        mix_code: Whether to add trials to a run that another version of the code made.
        x64: Whether to compute in float64.
        chunk: The number of trials to `vmap` on each device. By default, this follows from the
            backend and the free memory.
        checkpoint_seconds: The time between checkpoints.
        task_index: This job's number, from 0, where several jobs share the trials of one run.
        task_count: The number of those jobs.
        distributed: Whether to join other hosts through `jax.distributed`.
        coordinator: The `HOST:PORT` of the first of those hosts, if JAX cannot detect it.
        verbose: Whether to describe the data and show progress.
        stop: An event that another thread can set, to have the run save its work and stop.
        **keywords: The study's settings, such as `hidden=64`, and the flags that say how to read
            the data, such as `label="kind"`. The manual's Settings page lists both. A setting that
            names a learner, an objective or an encoder also takes a class of your own.

    Returns:
        The run, with its results, its findings and its selected model.

    Raises:
        UsageError: If the settings or the data cannot be used, or `out` holds a different run.
        Interrupted: If `stop` was set. The work so far is saved.
    """
    keep_cpu_backend()
    chosen, source = study_named(study), _source(data, keywords)
    if (source.confounds or source.transform) and not chosen.takes_confounds:
        raise UsageError(f"{study} takes no {flag('confounds')} and no {flag('transform')}.")
    harvesting = {n: keywords.pop(n, None) for n in _HARVEST_KEYWORDS if chosen.reads_activations}
    checks = [check for name, check in chosen.checks.items() if keywords.pop(name, False)]
    folder = RunFolder(out) if out else None
    scan = {
        name: v if isinstance(v, str) or not isinstance(v, Iterable) else [*v]
        for name, v in (scan or {}).items()
    }
    scanned = [v for values in scan.values() if isinstance(values, list) for v in values]
    plug_in(plugins)
    plug_in([value for value in [*keywords.values(), *scanned] if isinstance(value, type)])
    keywords = dict(chosen.implied(keywords))
    only, named = [only] if isinstance(only, str) else only, [*keywords, *scan]
    asked = expand_trials(chosen, keywords, preset, only, scan, random)
    if chunk is not None and chunk < 1:
        raise UsageError(f"{flag('chunk')} must be at least 1.")
    flags = {
        name: chosen.settings.spec(name).check(value)
        for name, value in keywords.items()
        if name not in scan
    }
    progress = Progress(verbose, stop)
    peers = join_cluster(task_index, task_count, distributed, coordinator, progress.stop)

    if any(value not in (None, [], ()) for value in harvesting.values()):
        from sae_jax.harvesting.harvest import harvested

        beside = f"{folder.path}-shards" if folder and isinstance(folder.path, Path) else None
        shards, harvesting["verbose"] = harvesting.pop("shards") or beside, progress.is_visible
        source = harvested(source, shards, progress.raise_if_stopped, **harvesting)  # type: ignore[arg-type]

    with peers as team, jax.enable_x64(x64 or in_x64()):
        loaded = progress.unless_stopped(lambda: chosen.load(source, test_folds, named))
        if preset is None and (preset := chosen.default_preset(loaded)):
            asked = expand_trials(chosen, keywords, preset, (), scan, random)
            loaded.description["notes"].append(f"These are run with {flag('preset')}={preset}.")
        command = CommandRecord(preset=preset, flags=flags, scanned=list(scan))
        job = progress.unless_stopped(
            lambda: jobs.prepare(chosen, loaded, asked, list(scan), baseline=baseline)
        )
        folder = folder or _default_folder(job, command)
        team.check_shared(folder)
        if verbose:
            _announce(job, folder)
        for check in checks:
            print(check(job.trials[0].settings, loaded))
        scheduling, is_shared = SchedulerOptions(chunk, checkpoint_seconds), team.part.count > 1
        options = runner.RunOptions(team.part, scheduling, progress, tensorboard, mix_code)
        try:
            runner.run_job(job, command, folder, options)
        except Interrupted, KeyboardInterrupt:
            with contextlib.suppress(OSError):
                write_outputs(folder, report=False)
            raise
        finished = write_outputs(
            folder,
            report=report,
            is_shared=is_shared,
            data=loaded,
            check_stop=lambda _: progress.raise_if_stopped(),
        )
    # Other jobs may have finished while this one waited.
    return Run(Results(folder, chosen.metric).read()) if is_shared else finished
