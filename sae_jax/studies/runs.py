"""`sae_jax.run` and `sae_jax.open_run`: a study from Python."""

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
from sae_jax.engine.cluster import JobSlice, joined
from sae_jax.engine.progress import Interrupted, Progress
from sae_jax.engine.scheduler import SchedulerOptions
from sae_jax.engine.tasks import digest
from sae_jax.errors import UsageError, flag
from sae_jax.ops.batches import Report
from sae_jax.ops.compiler import devices, in_x64
from sae_jax.reporting import findings, tables
from sae_jax.reporting.findings import verdicts
from sae_jax.reporting.results import Results, read_results
from sae_jax.settings.components import Plugin, plug_in
from sae_jax.storage.records import Command
from sae_jax.storage.runs import RunFolder
from sae_jax.studies import jobs, runner, study_named
from sae_jax.studies.evaluation import code_of_trial
from sae_jax.studies.model import Model, load
from sae_jax.studies.network_settings import NetworkSettings
from sae_jax.studies.presets import named_trials
from sae_jax.studies.study import AnyStudy

Scan = Mapping[str, str | Iterable[object]]
HARVESTING = ("model", "hook", "target", "tokens", "context", "pool", "dtype", "shards")


@dataclasses.dataclass(frozen=True)
class Run:
    """What a run's folder held when it was opened."""

    stored: Results = dataclasses.field(repr=False)

    @property
    def folder(self) -> Path | Address:
        return self.stored.folder.path

    @functools.cached_property
    def results(self) -> list[tables.Row]:
        """The rows of results.csv, as numbers, text and tuples. An empty cell or `auto` is None."""
        rows = tables.trial_rows(self.stored)
        columns = dict.fromkeys(column for row in rows for column in row)
        return [columns | row for row in rows]

    @functools.cached_property
    def model(self) -> Model:
        """The selected model."""
        if self.stored.best is None:
            raise UsageError(f"No trial in {self.folder} has succeeded, so it has no model.")
        return load(self.stored.folder.trial_path(self.stored.best.first["trial"]))

    @property
    def findings(self) -> list[str]:
        return findings.findings(self.stored, verdicts(self.stored))

    def __repr__(self) -> str:
        return "\n".join([tables.closing_table(self.stored), "", *self.findings])


def _study_of(folder: RunFolder) -> AnyStudy:
    return study_named(folder.config()["study"])


def open_run(folder: str | os.PathLike[str], plugins: Plugin | Iterable[Plugin] = ()) -> Run:
    """A stored run. Its `model` needs the `plugins` that it was made with; its results do not."""
    study = _study_of(stored := RunFolder(folder))  # It brings the kinds that a plug-in may be.
    plug_in(plugins)
    return Run(read_results(stored, study.metric))


def which_trial(results: Results, trial: int | None = None) -> str:
    """A sentence that tells a trial, by default the selected one, from the others."""
    best = results.best.first["trial"] if results.best else None
    number, count = best if trial is None else trial, len(results.config["trials"])
    own = [s for s in results.settings if any(r["trial"] == number for r in s.results)]
    label = f" ({results.label(own[0])})" if own and (results.scanned or results.named) else ""
    why = f", which has the best {results.metric.criterion}" * (number == best and count > 1)
    return f"Trial {number}{label} of {results.folder.path}{why}."


def conclude(
    folder: RunFolder,
    *,
    report: bool,
    part: JobSlice = JobSlice(),  # noqa: B008
    data: Dataset | None = None,
    heed: Report = lambda _: None,
) -> Run:
    """Bring a run's tables, and with `report` its figures and pages, up to date.

    The pages that show the selected model at work need the `data`.
    """
    study = _study_of(folder)
    results = tables.write_results(folder, study.metric, final=True)
    # Of several jobs, only one that finds the run complete needs to draw it.
    if report and not (part.count > 1 and (results.missing or results.missing_baselines)):
        from sae_jax.reporting.page import write_report

        if data and results.best and study.takes_models:
            predictor = Run(results).model.predictor
            for name, page in study.pages(predictor, data, which_trial(results), heed).items():
                folder.write_derived(name, page)
        write_report(results, study.compare)
    folder.raise_deferred()
    return Run(results)


def trials_of(
    study: AnyStudy,
    given: Mapping[str, object],
    preset: str | None = None,
    only: Sequence[str] = (),
    scan: Scan | None = None,
    random: int | None = None,
) -> list[jobs.Asked]:
    """Every named trial at every point. A scan overrides a given setting, and that the preset."""
    rows, axes = named_trials(study.presets, preset, only), grid.axes_of(study.settings, scan or {})
    seed = study.settings.spec("seed").check(given.get("seed", 0))
    if issubclass(study.settings, NetworkSettings) and {*(scan or ())} - {
        *study.settings.task_names()
    }:
        # A scanned value that equals its default must not pass for one that was left open.
        given = {"fallback": False, **given}
    points = grid.points(axes, random, times=len(rows), seed=int(str(seed)))
    return [
        jobs.Asked(name, study.settings.of({**row, **given, **point}))
        for name, row in rows.items()
        for point in points
    ]


def _source(data: Data, keywords: dict[str, object]) -> Source:
    """Takes the keywords that say how to read the data out of `keywords`."""
    own = {name: keywords.pop(name) for name in Source.__annotations__ if name in keywords}
    if isinstance(side := own.get("image_size"), int):
        own["image_size"] = (side,)
    return Source(data, **own)  # type: ignore[arg-type]


def _announce(job: jobs.Job, folder: RunFolder) -> None:
    about, count, folds = job.data.description, len(job.trials), len(job.data.folds)
    sizes = ", ".join(f"{size:,} {name}" for name, size in about["sizes"].items() if size)
    sizes = (
        f"{len(job.data.train):,} examples in {folds} test folds" if folds else f"{sizes} examples"
    )
    lines = [f"{about['source']}: {sizes}.", *about["columns"], *about["notes"]]
    lines.append(f"{count:,} trial{'s' * (count > 1)} on {devices()[0].platform}, in {folder.path}")
    print("\n".join(lines), file=sys.stderr, flush=True)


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
    """Run a study into `out`, or finish or extend the run that is there.

    Arguments are the command's flags, and `keywords` its settings and its data flags, such as
    `hidden=64` or `label="kind"`. `data` may also be arrays or a data frame. A setting that names
    a learner, an objective or an encoder also takes a class of your own. Setting `stop` saves the
    work and raises `Interrupted`.
    """
    chosen, source = study_named(study), _source(data, keywords)
    if (source.confounds or source.transform) and not chosen.adjusts:
        raise UsageError(f"{study} takes no {flag('confounds')} and no {flag('transform')}.")
    harvesting = {name: keywords.pop(name, None) for name in HARVESTING * chosen.takes_models}
    checks = [check for name, check in chosen.checks.items() if keywords.pop(name, False)]
    folder = RunFolder(out) if out else None
    scan = {
        name: v if isinstance(v, str) or not isinstance(v, Iterable) else [*v]
        for name, v in (scan or {}).items()
    }
    classes = [v for values in scan.values() if isinstance(values, list) for v in values]
    plug_in(plugins)
    plug_in([value for value in [*keywords.values(), *classes] if isinstance(value, type)])
    keywords = dict(chosen.implied(keywords))
    only, named = [only] if isinstance(only, str) else only, [*keywords, *scan]
    asked = trials_of(chosen, keywords, preset, only, scan, random)
    if chunk is not None and chunk < 1:
        raise UsageError(f"{flag('chunk')} must be at least 1.")
    flags = {
        name: chosen.settings.spec(name).check(value)
        for name, value in keywords.items()
        if name not in scan
    }
    options, progress = SchedulerOptions(chunk, checkpoint_seconds), Progress(verbose, stop)
    peers = joined(task_index, task_count, distributed, coordinator, progress.stop)

    if any(value not in (None, [], ()) for value in harvesting.values()):
        from sae_jax.harvesting.views import harvested

        beside = f"{folder.path}-shards" if folder and isinstance(folder.path, Path) else None
        shards, harvesting["verbose"] = harvesting.pop("shards") or beside, progress.is_visible
        source = harvested(source, shards, progress.raise_if_stopped, **harvesting)  # type: ignore[arg-type]

    with peers as team, jax.enable_x64(x64 or in_x64()):
        loaded = progress.unless_stopped(lambda: chosen.load(source, test_folds, named))
        if preset is None and (preset := chosen.default_preset(loaded)):
            asked = trials_of(chosen, keywords, preset, (), scan, random)
            loaded.description["notes"].append(f"These are run with {flag('preset')}={preset}.")
        command = Command(preset=preset, flags=flags, scanned=list(scan))
        job = progress.unless_stopped(
            lambda: jobs.prepare(chosen, loaded, asked, list(scan), baseline=baseline)
        )
        code = code_of_trial(job.trials[0].settings)
        name = digest(
            preset,
            sorted(flags.items()),
            [*scan],
            in_x64(),
            loaded.description["fingerprint"],
            code,
        )
        folder = folder or RunFolder(f"runs/{study}-{name[:8]}")
        team.check_shared(folder)
        if verbose:
            _announce(job, folder)
        for check in checks:
            print(check(job.trials[0].settings, loaded))
        how = runner.Conditions(team.part, options, progress, tensorboard, mix_code)
        try:
            runner.carry_out(job, command, folder, how)
        except Interrupted, KeyboardInterrupt:
            with contextlib.suppress(OSError):
                conclude(folder, report=False)
            raise
        finished = conclude(
            folder,
            report=report,
            part=team.part,
            data=loaded,
            heed=lambda _: progress.raise_if_stopped(),
        )
    # Other jobs may have finished while this one waited.
    return Run(read_results(folder, chosen.metric)) if team.part.count > 1 else finished
