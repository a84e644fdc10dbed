"""`sae-jax features`, `classify`, `correlate` and `map`."""

import signal
import sys
from pathlib import Path
from typing import Any

import jax
from absl import flags

from sae_jax.cli import runtime
from sae_jax.data import Dataset, Source
from sae_jax.engine.cluster import Slice, join_hosts
from sae_jax.engine.progress import Interrupted, Progress
from sae_jax.engine.scheduler import Options
from sae_jax.engine.tasks import digest
from sae_jax.errors import UsageError
from sae_jax.reporting import table
from sae_jax.reporting.findings import findings
from sae_jax.storage.runs import RunFolder
from sae_jax.studies import runner
from sae_jax.studies.study import Study, Trial

_GRACE_SECONDS = 15


def _source(values: flags.FlagValues) -> Source:
    sides = values.image_size.lower().replace("x", ":").split(":") if values.image_size else []
    if not all(side.isdecimal() for side in sides):
        raise UsageError(f"--image_size={values.image_size} is not SIDE or HEIGHT:WIDTH.")
    return Source(
        data=values.data,
        data2=values.data2 if "data2" in values else None,
        label=values.label,
        image_size=tuple(map(int, sides)) or None,
        decimal=values.decimal,
    )


def _slice(values: flags.FlagValues) -> Slice:
    if values.distributed or values.coordinator:
        return join_hosts(values.coordinator, values.task_index, values.task_count)
    if (values.task_index is None) != (values.task_count is None):
        raise UsageError("--task_index and --task_count go together. Give both.")
    return Slice(values.task_index or 0, values.task_count or 1)


def _announce(data: Dataset, trials: int, folder: RunFolder) -> None:
    sizes = ", ".join(
        f"{size:,} {name}" for name, size in data.description["sizes"].items() if size
    )
    lines = [f"{data.description['source']}: {sizes} examples.", *data.description["notes"]]
    lines.append(
        f"{trials:,} trial{'s' * (trials > 1)} on {jax.default_backend()}, in {folder.path}"
    )
    print("\n".join(lines), file=sys.stderr, flush=True)


def conclude(folder: RunFolder, draw: bool = True) -> int:
    """Write the tables and the report, print the closing lines, and give the exit status."""
    if draw:
        from sae_jax.reporting.page import write_report  # matplotlib takes half a second

        results = write_report(folder)
    else:
        results = table.write_results(folder)
    print("\n".join(["", table.closing_table(results), "", *findings(results)]))
    print(f"Results: {folder.path / ('report.html' if draw else 'results.csv')}")
    return 0 if results.selected or results.missing else 1


def run_study(
    study: Study, values: flags.FlagValues, trials: list[Trial], command: dict[str, Any]
) -> int:
    jax.config.update("jax_enable_x64", values.x64)
    runtime.enable_compilation_cache()
    part = _slice(values)
    data = study.recipe.load(_source(values))
    job = runner.prepare(study, data, trials, command, baseline=values.baseline)
    name = digest(command, values.x64, data.description["fingerprint"])[:8]
    folder = RunFolder(Path(values.out or f"runs/{study.name}-{name}").expanduser())
    _announce(data, len(trials), folder)
    if "check_gradient" in values and values.check_gradient:
        error = study.recipe.gradient_error(job.trials[0].settings, data)
        print(f"Gradient check: relative error {error:.1e}; under 1e-6 is right.")
    progress = Progress(visible=True)
    with runtime.stop_on_signal(progress.stop) as signals:
        try:
            runner.run(
                job, folder, part, Options(values.chunk, values.checkpoint_seconds), progress
            )
        except Interrupted:
            table.write_results(folder)
            print("Stopped and saved. The same command continues the run.", file=sys.stderr)
            if jax.distributed.is_initialized():
                signal.alarm(_GRACE_SECONDS)  # hosts that got no signal must not hold this one
            return 128 + signals[0]
    # Of several jobs, only one that finds the run complete needs to draw it.
    return conclude(
        folder, values.report and not (part.count > 1 and table.read_results(folder).missing)
    )
