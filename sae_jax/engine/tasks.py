"""Work as a graph. A task is a stage (a function), its config, and the tasks that it reads."""

import dataclasses
import functools
import hashlib
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Concatenate, NamedTuple

import jax
import numpy as np

from sae_jax.kernels.batches import ProgressCallback
from sae_jax.optimize.process import Process
from sae_jax.settings import Config


class Cost(NamedTuple):
    """Rough estimates of what one task needs."""

    flops: float = 0
    """Operations in all, from which the time left is estimated."""
    memory: float = 0
    """Peak bytes on each device, inputs included. It decides how many tasks run at once."""
    devices: int = 1
    """How many devices the task's arrays are sharded over."""
    step_flops: float = np.inf
    """Operations in one step. Trials with tiny steps run faster vmapped, even on a CPU."""
    uses_sparse_products: bool = False
    """Whether its time goes to sparse products, which gain from full compiler optimisation."""
    is_network: bool = False
    """Whether it trains a network. BLAS then gets one thread, or idle ones spin on XLA's cores."""


@dataclasses.dataclass(frozen=True)
class BatchSource:
    """A host stage's result that gives a device stage new arrays in each round.

    `read` must depend on the round's number alone. All trials of a chunk get the same arrays.
    """

    read: Callable[[int], object]


class NoConfig(Config):
    """The config of a stage that reads no setting."""


@dataclasses.dataclass(frozen=True)
class Stage[C: Config, R]:
    """A function of a config and of other tasks' results. Calling a stage makes a task.

    The function sees nothing else, so trials can safely share its result.
    """

    function: Callable[..., Any]
    on_host: bool
    keep: bool = False
    is_resumable: bool = False
    is_temporary: bool = False

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def result_type(self) -> object:
        """The annotated type of its result, into which a stored result is read back."""
        returned = typing.get_type_hints(self.function)["return"]
        return returned if self.on_host else typing.get_args(returned)[0]

    def __call__(self, config: C, *inputs: Task[object], cost: Cost = Cost()) -> Task[R]:  # noqa: B008
        return Task(typing.cast(Stage[Config, R], self), config, inputs, cost)


def device_stage[C: Config, R](function: Callable[Concatenate[C, ...], Process[R]]) -> Stage[C, R]:
    """Mark `function(config, *inputs) -> Process`, written for one trial, to be compiled."""
    return Stage(function, on_host=False)


def host_stage[C: Config, R](
    function: Callable[Concatenate[C, ProgressCallback, ...], R],
) -> Stage[C, R]:
    """Mark `function(config, report, *inputs) -> result`, which runs as plain Python."""
    return Stage(function, on_host=True)


def kept[C: Config, R](stage: Stage[C, R]) -> Stage[C, R]:
    """Store a stage's results in the run's folder, for later commands to build on."""
    return dataclasses.replace(stage, keep=True)


def checkpointed[C: Config, R](stage: Stage[C, R]) -> Stage[C, R]:
    """Store a stage's results only until their trials are stored, so that a stop loses no fold."""
    return dataclasses.replace(stage, keep=True, is_temporary=True)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


@dataclasses.dataclass(frozen=True, eq=False)
class Task[R]:
    stage: Stage[Config, Any]
    config: Config
    inputs: tuple[Task[object], ...]
    cost: Cost

    @functools.cached_property
    def key(self) -> str:
        """Equal for tasks that compute the same thing."""
        return f"{self.stage.name}-{digest(self.config, [task.key for task in self.inputs])}"

    @property
    def stored_as(self) -> str:
        return f"checkpoint-{self.key}" if self.stage.is_temporary else self.key

    @functools.cached_property
    def _static(self) -> str:
        return repr(jax.tree.map(lambda _: "traced", self.config))

    @functools.cached_property
    def group(self) -> str:
        """Equal for tasks that differ only in traced settings, and so share a compiled program."""
        return f"{self.stage.name}-{digest(self._static, [task.group for task in self.inputs])}"

    @functools.cached_property
    def family(self) -> str:
        """Equal for the groups that do the same work on different folds of the data."""
        static = self._static if self.inputs else ""
        return digest(self.stage.name, static, [task.family for task in self.inputs])


class _Given(Config):
    name: str
    value: object = dataclasses.field(repr=False)


@host_stage
def _given(config: _Given, _: ProgressCallback) -> object:
    return config.value


def given[R](name: str, value: R) -> Task[R]:
    """A task whose result is `value`. Within one run, equal names must mean equal values."""
    return typing.cast(Task[R], _given(_Given(name=name, value=value)))


ABSENT = given("nothing", None)
"""Stands in for an optional input."""


def walk(
    tasks: Iterable[Task[object]], skip: Callable[[Task[object]], bool] = lambda _: False
) -> Iterator[Task[object]]:
    """Yield `tasks` and all that they read, each once and inputs first. `skip` prunes the graph."""
    seen: set[str] = set()

    def visit(tasks: Iterable[Task[object]]) -> Iterator[Task[object]]:
        for task in tasks:
            if task.key not in seen:
                seen.add(task.key)
                if not skip(task):
                    yield from visit(task.inputs)
                    yield task

    return visit(tasks)
