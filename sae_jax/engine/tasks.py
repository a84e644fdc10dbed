"""Work as a graph: a task is a stage, the settings it reads, and the tasks it builds on."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from sae_jax.settings import Picked

StageSettings = SimpleNamespace
"""The picked settings as attributes. A stage cannot read any other, so sharing it is safe."""


class Host(NamedTuple):
    """What a host stage gets beside its settings and inputs."""

    data: Any
    report: Callable[[float], None]
    """Takes the fraction done, and raises when the job must stop."""


@dataclasses.dataclass(frozen=True)
class Stage:
    """One kind of work. Calling it makes a `Task`."""

    function: Callable[..., Any]
    on_host: bool
    keep: bool

    @property
    def name(self) -> str:
        return self.function.__name__

    def __call__(self, settings: Picked, *inputs: "Task", flops: float, memory: float) -> "Task":
        return Task(self, settings, inputs, flops, memory)


def device_stage(*, keep: bool = False) -> Callable[[Callable[..., Any]], Stage]:
    """Mark `function(settings, *inputs) -> Process`, written for one trial, to be compiled.

    With `keep`, the result is stored in the run's folder for later commands to build on.
    """
    return lambda function: Stage(function, on_host=False, keep=keep)


def host_stage(*, keep: bool = False) -> Callable[[Callable[..., Any]], Stage]:
    """Mark `function(settings, host, *inputs) -> result`, which runs as plain Python."""
    return lambda function: Stage(function, on_host=True, keep=keep)


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    stage: Stage
    settings: Picked
    inputs: tuple["Task", ...]
    flops: float
    """A rough cost, for the time left."""
    memory: float
    """A rough peak in bytes, inputs included, for the chunk width and for refusals."""

    @functools.cached_property
    def key(self) -> str:
        """Equal for tasks that compute the same thing."""
        values = [sorted(part.items()) for part in self.settings]
        return f"{self.stage.name}-{digest(values, [task.key for task in self.inputs])}"

    @functools.cached_property
    def group(self) -> str:
        """Equal for tasks that one compiled program serves."""
        forms = [
            (name, len(value) if isinstance(value, tuple) else value is None)
            for name, value in sorted(self.settings.traced.items())
        ]
        static = sorted(self.settings.static.items())
        return f"{self.stage.name}-{digest(static, forms, [task.group for task in self.inputs])}"


def walk(tasks: Iterable[Task], skip: Callable[[Task], bool] = lambda _: False) -> Iterator[Task]:
    """Each distinct task under `tasks`, inputs first, leaving out whatever only `skip` needs."""
    seen: set[str] = set()

    def visit(task: Task) -> Iterator[Task]:
        if task.key not in seen:
            seen.add(task.key)
            if not skip(task):
                for parent in task.inputs:
                    yield from visit(parent)
                yield task

    for task in tasks:
        yield from visit(task)
