"""From a command to its trials and baselines, checked before anything is written."""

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
    """The bytes that a host stage may take, and those of a device stage."""

    host: float = math.inf
    device: float = math.inf

    @classmethod
    def here(cls) -> Memory:
        return cls(resources.total_memory(), placement.total_memory())

    def tightest(self, plan: Plan[object]) -> tuple[Task[object], float]:
        """The task that fills most of the memory that it runs in, and the size of that."""
        rooms = ((task, self.host if task.stage.on_host else self.device) for task in walk(plan))
        return max(rooms, key=lambda pair: pair[0].cost.memory / pair[1])


class Asked(NamedTuple):
    name: str
    settings: Settings


@dataclasses.dataclass(frozen=True)
class Trial:
    name: str
    given: Settings
    settings: Settings
    """With `auto` filled in."""
    plan: Plan[TrialResult]
    """The model that the user gets, and then one for each test fold."""
    baselines: dict[str, str] = dataclasses.field(default_factory=dict)
    """Where each of its baselines is stored."""
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def key(self) -> str:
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
    """By where they are stored, if any are wanted. Trials with one task and seed share theirs."""
    memory: Memory


def planned(study: AnyStudy, asked: Asked, data: Dataset, memory: Memory) -> Trial:
    """A trial with its tasks, unless they cannot fit in `memory`."""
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


def _effects(job: Job, name: str, values: Sequence[Value]) -> Iterator[bool]:
    """For each trial and each other value of a setting: whether the work would differ."""
    for trial, value in itertools.product(job.trials, values):
        try:
            changed = Asked(trial.name, trial.given.replace(**{name: value}))
            other = planned(job.study, changed, job.data, Memory())
        except UsageError:
            yield True
            continue
        if getattr(other.settings, name) != getattr(trial.settings, name):
            yield other.key != trial.key


def _refuse_unread(job: Job, name: str) -> None:
    first, *others = dict.fromkeys(getattr(trial.given, name) for trial in job.trials)
    # A scan of one value has only the default to differ from.
    tried = (
        [first, *others[:1], *others[1:][-1:]]
        if others
        else [job.study.settings.spec(name).default]
    )
    effects = _effects(job, name, tried)
    if next(effects, True) or any(effects):
        return
    raise UsageError(
        f"No trial reads {name} with these settings, so a scan of it would repeat one result. "
        "Remove that scan, or choose a method that uses it."
    )


def add_baselines(trial: Trial, wanted: Mapping[str, Settings], job: Job) -> dict[str, Trial]:
    """Notes in `trial` where its baselines go, or why one is left out. Returns them by place."""
    found = {}
    for name, settings in wanted.items():
        try:
            plain = planned(job.study, Asked(name, settings), job.data, job.memory)
        except UsageError as error:
            trial.notes.append(f"The baseline ({name}) cannot run. {error}")
            continue
        if plain.flops > max(_BASELINE_FACTOR * trial.flops, _CHEAP_FLOPS):
            trial.notes.append(
                f"The baseline ({name}) is left out: it would cost far more than this trial."
            )
            continue
        trial.baselines[name] = f"baselines/{plain.key[:12]}"
        found[trial.baselines[name]] = plain
    return found


def prepare(
    study: AnyStudy,
    data: Dataset,
    asked: Sequence[Asked],
    scanned: Sequence[str],
    *,
    baseline: bool,
) -> Job:
    memory, baselines = Memory.here(), dict[str, Trial]()
    trials = [planned(study, one, data, memory) for one in asked]
    job = Job(study, data, trials, baselines if baseline else None, memory)
    for name in scanned:
        # Every study takes a seed, so that one scan of seeds can cover all of a preset's trials.
        if name != "seed":
            _refuse_unread(job, name)
    for trial in trials if baseline else ():
        baselines |= add_baselines(trial, study.baselines(trial.given, trial.settings), job)
    return job
