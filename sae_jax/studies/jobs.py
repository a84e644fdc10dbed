"""Turn a command into planned trials and baselines, and check them before anything is written."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from sae_jax import resources
from sae_jax.data import Dataset
from sae_jax.engine import placement
from sae_jax.engine.scheduler import Plan
from sae_jax.engine.tasks import Task, digest, walk
from sae_jax.errors import UsageError, flag
from sae_jax.settings import Settings, Value
from sae_jax.studies.study import AnyStudy, TrialResult

_BASELINE_FACTOR, _CHEAP_FLOPS = 5, 2e12
"""A baseline is left out if it would cost this many times its trial, and more than this."""


class Memory(NamedTuple):
    """The bytes that are available to a stage on the host, and to one on a device."""

    host: float = math.inf
    device: float = math.inf

    @classmethod
    def here(cls) -> Memory:
        return cls(resources.total_memory(), placement.total_memory())

    def tightest(self, plan: Plan[object]) -> tuple[Task[object], float]:
        """The task that needs the largest share of its memory, and that memory's size."""
        rooms = ((task, self.host if task.stage.on_host else self.device) for task in walk(plan))
        return max(rooms, key=lambda pair: pair[0].cost.memory / pair[1])


class TrialRequest(NamedTuple):
    """A trial as the user asked for it, before `auto` is filled in."""

    name: str
    settings: Settings


@dataclasses.dataclass(frozen=True)
class Trial:
    """A trial with its settings resolved and its tasks planned."""

    name: str
    given: Settings
    settings: Settings
    """The `given` settings with `auto` filled in."""
    plan: Plan[TrialResult]
    """The task of the final model, and then one for each test fold."""
    baselines: dict[str, str] = dataclasses.field(default_factory=dict)
    """The path below `models/` of each of its baselines, by name."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """Why a baseline is left out."""

    @property
    def key(self) -> str:
        """Trials with equal keys do the same work."""
        return digest([task.key for task in self.plan])

    @property
    def flops(self) -> float:
        return sum(task.cost.flops for task in walk(self.plan))


@dataclasses.dataclass(frozen=True)
class Job:
    """One command: the trials of a study on some data."""

    study: AnyStudy
    data: Dataset
    trials: Sequence[Trial]
    baselines: Mapping[str, Trial] | None
    """The baselines by path, or None if none are wanted. Trials share equal baselines."""
    memory: Memory


def plan_trial(study: AnyStudy, asked: TrialRequest, data: Dataset, memory: Memory) -> Trial:
    """Resolve and plan a trial. Raise `UsageError` if a task cannot fit in `memory`."""
    settings = study.resolve(asked.settings, data)
    plan = [study.plan(settings, fold) for fold in (data, *data.folds)]
    largest, room = memory.tightest(plan)
    if largest.cost.memory > room:
        *others, last = map(flag, study.sizes)
        raise UsageError(
            f"One trial needs about {largest.cost.memory / 1e9:,.1f} GB in the stage "
            f"{largest.stage.name}, and there is {room / 1e9:,.1f} GB. "
            f"Lower {', '.join(others)} or {last}."
        )
    return Trial(asked.name, asked.settings, settings, plan)


def _changes_work(job: Job, name: str, values: Sequence[Value]) -> Iterator[bool]:
    """For each trial and each other value of a setting, whether that value changes the tasks."""
    for trial, value in itertools.product(job.trials, values):
        try:
            changed = TrialRequest(trial.name, trial.given.replace(**{name: value}))
            other = plan_trial(job.study, changed, job.data, Memory())
        except UsageError:
            yield True
            continue
        if getattr(other.settings, name) != getattr(trial.settings, name):
            yield other.key != trial.key


def _refuse_idle_scan(job: Job, name: str) -> None:
    """Raise `UsageError` if a scanned setting changes no trial's tasks."""
    values = [*dict.fromkeys(getattr(trial.given, name) for trial in job.trials)]
    if len(values) == 1:  # A single value can only be compared with the default.
        values = [job.study.settings.spec(name).default]
    # Planning takes time, so only the first two values and the last are tried.
    changes = _changes_work(job, name, values[:2] + values[2:][-1:])
    if next(changes, True) or any(changes):
        return
    raise UsageError(
        f"No trial reads {name} with these settings, so a scan of it would repeat one result. "
        "Remove that scan, or choose a method that uses it."
    )


def add_baselines(trial: Trial, wanted: Mapping[str, Settings], job: Job) -> dict[str, Trial]:
    """Plan a trial's baselines and return them by path. Record each path or omission in `trial`."""
    found = {}
    for name, settings in wanted.items():
        try:
            baseline = plan_trial(job.study, TrialRequest(name, settings), job.data, job.memory)
        except UsageError as error:
            trial.notes.append(f"The baseline ({name}) cannot run. {error}")
            continue
        if baseline.flops > max(_BASELINE_FACTOR * trial.flops, _CHEAP_FLOPS):
            trial.notes.append(
                f"The baseline ({name}) is left out: it would cost far more than this trial."
            )
            continue
        trial.baselines[name] = f"baselines/{baseline.key[:12]}"
        found[trial.baselines[name]] = baseline
    return found


def prepare(
    study: AnyStudy,
    data: Dataset,
    asked: Sequence[TrialRequest],
    scanned: Sequence[str],
    *,
    baseline: bool,
) -> Job:
    """Plan every trial and, with `baseline`, their baselines."""
    memory, baselines = Memory.here(), dict[str, Trial]()
    trials = [plan_trial(study, one, data, memory) for one in asked]
    job = Job(study, data, trials, baselines if baseline else None, memory)
    for name in scanned:
        # A scan of seeds is always allowed, so that it can cover a preset's deterministic trials.
        if name != "seed":
            _refuse_idle_scan(job, name)
    for trial in trials if baseline else ():
        baselines |= add_baselines(trial, study.baselines(trial.given, trial.settings), job)
    return job
