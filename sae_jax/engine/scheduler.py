"""Compute the tasks of many trials: each once, in chunks, holding only what is still needed."""

import collections
import dataclasses
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, cast

import jax

from sae_jax.engine import placement
from sae_jax.engine.chunks import Chunk, varying_arguments
from sae_jax.engine.programs import Layout
from sae_jax.engine.progress import Progress
from sae_jax.engine.saved_parts import SavedParts
from sae_jax.engine.tasks import BatchSource, Task, walk
from sae_jax.errors import UsageError, flag
from sae_jax.ops.compiler import Device, devices, in_this_context
from sae_jax.resources import blas_threads
from sae_jax.storage.stages import MemoryStore, Store

type Plan[R] = Sequence[Task[R]]
"""The tasks whose results one trial needs, such as one for each fold."""


@dataclasses.dataclass(frozen=True)
class SchedulerOptions:
    chunk: int | None = None
    """Trials to vmap on each device; by default, from the backend and the free memory."""
    checkpoint_seconds: float = 60.0


class FinishedPlan[R](NamedTuple):
    position: int
    """Its place among the plans."""
    results: list[R]
    seconds: dict[str, float]
    """By stage; a stage that trials share is divided among them."""


class Record[R](NamedTuple):
    result: R
    seconds: dict[str, float]
    """Of this task and of all that it builds on, by key."""


class Limits(NamedTuple):
    lanes: int
    threads: int | None = None
    asked: int | None = None
    """The width that the command gave, if it gave one."""


def sharing_order(plans: Sequence[Plan[object]]) -> list[int]:
    """Plans that share stages or programs, next to each other; otherwise as given."""
    ranks: dict[str, int] = {}

    def lineage(index: int) -> list[int]:
        names = [name for task in walk(plans[index]) for name in (task.group, task.key)]
        return [ranks.setdefault(name, len(ranks)) for name in names]

    return sorted(range(len(plans)), key=lineage)


def compute[R](task: Task[R]) -> R:
    """One task's result, with nothing stored."""
    (finished,) = Scheduler([[task]])
    return finished.results[0]


class Scheduler[R]:
    """Runs the `pending` ones of `plans`.

    Layouts follow from all the plans, finished or not, so that a resumed job compiles the same
    programs and gets the same numbers.
    """

    def __init__(
        self,
        plans: Sequence[Plan[R]],
        pending: Sequence[int] | None = None,
        *,
        store: Store | None = None,
        options: SchedulerOptions | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._plans, self._store = plans, store or MemoryStore()
        self._options, self._progress = options or SchedulerOptions(), progress or Progress()
        wanted = set(range(len(plans)) if pending is None else pending)
        self._order = [index for index in sharing_order(plans) if index in wanted]
        self._sharers = collections.Counter(t.key for plan in plans for t in walk(plan))
        groups = collections.defaultdict(list)
        for task in walk(task for plan in plans for task in plan):
            groups[task.group].append(task)
        self._sizes = {group: len(tasks) for group, tasks in groups.items()}
        self._varying = {group: varying_arguments(tasks) for group, tasks in groups.items()}

        needed: list[Task[object]] = [task for index in self._order for task in plans[index]]
        self._tasks = list(
            walk(needed, lambda task: task.stage.keep and task.stored_as in self._store)
        )
        self._waiting: dict[str, dict[str, Task[object]]] = collections.defaultdict(dict)
        for task in self._tasks:
            self._waiting[task.family][task.key] = task
        self._readers = collections.Counter(
            task.key for task in needed + [parent for t in self._tasks for parent in t.inputs]
        )
        self._held: dict[str, Record[object]] = {}
        self._on_device: dict[str, object] = {}
        self._checkpoints: list[str] = []
        self._seconds: dict[str, dict[str, float]] = {}

    def __iter__(self) -> Iterator[FinishedPlan[R]]:
        self._progress.begin(self._tasks)
        try:
            for index in self._order:
                plan = self._plans[index]
                for task in plan:
                    self._compute(task)
                records = [self._record(task) for task in plan]
                seconds: dict[str, float] = collections.defaultdict(float)
                for key, spent in _merged(record.seconds for record in records).items():
                    seconds[key.rpartition("-")[0]] += spent / self._sharers[key]
                results = [cast(R, jax.device_get(record.result)) for record in records]
                yield FinishedPlan(index, results, dict(seconds))
                del records, results
                self._release(plan)
                self._drop_checkpoints()
                self._drop_provisional(plan)
        finally:
            self._progress.close()

    def _record(self, task: Task[object]) -> Record[object]:
        if not task.stage.keep:
            return self._held[task.key]
        record = self._store.read(task.stored_as, Record[task.stage.result_type])  # type: ignore[name-defined]
        self._seconds[task.key] = record.seconds
        return record

    def _placed(self, task: Task[object]) -> object:
        """A result on the device. Data that many chunks read is moved there once."""
        result = self._record(task).result
        if task.stage.keep or isinstance(result, BatchSource):
            return result
        if task.key not in self._on_device:
            self._on_device[task.key] = jax.device_put(result)
        return self._on_device[task.key]

    def _release(self, tasks: Iterable[Task[object]]) -> None:
        for task in tasks:
            self._readers[task.key] -= 1
            if not self._readers[task.key]:
                self._held.pop(task.key, None)
                self._on_device.pop(task.key, None)

    def _drop_checkpoints(self) -> None:
        while self._checkpoints:
            self._store.drop(self._checkpoints.pop())

    def _journal(self, task: Task[object]) -> SavedParts:
        return SavedParts(task, self._store, self._progress, self._options.checkpoint_seconds)

    def _drop_provisional(self, plan: Plan[object]) -> None:
        for task in walk(plan):
            if task.stage.has_journal and not self._readers[task.key]:
                self._journal(task).drop()
            elif task.stage.is_provisional and not self._readers[task.key]:
                self._store.drop(task.stored_as)

    def _compute(self, task: Task[object]) -> None:
        while task.key in self._waiting[task.family]:
            self._progress.raise_if_stopped()
            chunks = [] if task.stage.on_host else self._next_chunks(task)
            members = [task, *(member for chunk in chunks for member in chunk.tasks)]
            for parent in (parent for member in members for parent in member.inputs):
                self._compute(parent)
            try:
                if task.stage.on_host:
                    self._run_on_host(task)
                elif any(map(self._spilled_to, members)):
                    with jax.default_device(self._spilled_to(task) or jax.default_device.value):
                        self._run_chunks([Chunk([task], Layout(), self._varying[task.group])])
                else:
                    self._run_chunks(chunks)
            except Exception as error:
                if not placement.is_out_of_memory(error):
                    raise
                self._back_off(task, chunks)

    def _spilled_to(self, task: Task[object]) -> Device | None:
        """The CPU, if an input was too large for the accelerator. The task then goes to it."""
        held = [self._held[parent.key].result for parent in task.inputs if parent.key in self._held]
        arrays = (leaf for leaf in jax.tree.leaves(held) if isinstance(leaf, jax.Array))
        return next((d for array in arrays for d in array.devices() if d not in devices()), None)

    def _limits(self, task: Task[object]) -> Limits:
        """The widest chunk for this family. It is stored, since rounding depends on it."""
        name = f"width-{task.family}"
        asked, stored = self._options.chunk, name in self._store and self._store.read(name, Limits)
        if not stored or asked not in (None, stored.asked):
            lanes = asked or placement.widest_lanes(task.cost, self._sizes[task.group])
            self._store.write(name, stored := Limits(lanes, asked=asked))
        return stored

    def _next_chunks(self, task: Task[object]) -> list[Chunk]:
        limits = self._limits(task)
        if task.cost.devices > 1:
            return [Chunk([task], Layout(shares=task.cost.devices), self._varying[task.group])]
        layout = placement.layout_for(self._sizes[task.group], limits.lanes)
        count = limits.threads or placement.side_by_side(task.cost.memory, layout)
        # Trials that run one to a thread need not have one shape, so folds can keep cores busy.
        others = (
            other
            for other in self._waiting[task.family].values()
            if other.key != task.key and (other.group == task.group or layout.width == 1)
        )
        tasks = [task, *itertools.islice(others, count * layout.width - 1)]
        return [
            Chunk(tasks[start : start + layout.width], layout, self._varying[tasks[start].group])
            for start in range(0, len(tasks), layout.width)
        ]

    def _back_off(self, task: Task[object], chunks: list[Chunk]) -> None:
        lanes = chunks[0].layout.lanes if chunks else 1
        if lanes == 1 and len(chunks) <= 1:
            raise UsageError(
                f"One trial alone ran out of memory in the stage {task.stage.name}, which needs "
                f"about {task.cost.memory / 1e9:.1f} GB. Lower {flag('train_size')} or the "
                "model's size."
            ) from None
        self._store.write(
            f"width-{task.family}", Limits(max(lanes // 2, 1), 1, self._options.chunk)
        )

    def _run_on_host(self, task: Task[object]) -> None:
        saved_parts = self._journal(task)
        report = saved_parts.report
        report(0.0)
        started = time.monotonic()
        inputs = [self._record(parent).result for parent in task.inputs]

        def work() -> object:
            # Only the thread that limits BLAS can limit it further.
            with blas_threads(task.cost.flops):
                watcher = saved_parts if task.stage.has_journal else report
                return jax.block_until_ready(task.stage.function(task.config, watcher, *inputs))

        result = work() if task.stage.has_journal else self._progress.unless_stopped(work)
        self._finish(task, result, time.monotonic() - started)

    def _run_chunks(self, chunks: list[Chunk]) -> None:
        parents = {p.key: p for chunk in chunks for task in chunk.tasks for p in task.inputs}
        inputs = {key: self._placed(parent) for key, parent in parents.items()}

        @in_this_context
        def run(chunk: Chunk) -> tuple[list[object], float]:
            save_seconds = self._options.checkpoint_seconds
            return chunk.run(lambda p: inputs[p.key], self._store, self._progress, save_seconds)

        flops = 0 if chunks[0].tasks[0].cost.is_network else math.inf
        with blas_threads(flops), ThreadPoolExecutor(len(chunks)) as pool:
            futures = [pool.submit(run, chunk) for chunk in chunks]
            try:
                faults = [future.exception() for future in futures]
            except KeyboardInterrupt:
                self._progress.stop.set()
                raise
        tasks = sum(len(chunk.tasks) for chunk in chunks)
        # A chunk that ended before its neighbour was stopped keeps its results.
        for chunk, future, fault in zip(chunks, futures, faults, strict=True):
            if fault is None:
                results, seconds = future.result()
                for task, result in zip(chunk.tasks, results, strict=True):
                    self._finish(task, result, seconds / tasks)
                if chunk.tasks[0].stage.keep:
                    self._store.drop(chunk.checkpoint)
                else:
                    self._checkpoints.append(chunk.checkpoint)
        for fault in filter(None, faults):
            raise fault

    def _finish(self, task: Task[object], result: object, seconds: float) -> None:
        earlier = _merged(self._seconds.get(p.key) or self._record(p).seconds for p in task.inputs)
        record = Record(result, earlier | {task.key: seconds})
        if task.stage.keep:
            self._store.write(task.stored_as, record)
        else:
            self._held[task.key] = record
        del self._waiting[task.family][task.key]
        self._release(task.inputs)
        self._progress.update(task, 1.0)


def _merged(parts: Iterable[dict[str, float]]) -> dict[str, float]:
    return {key: spent for seconds in parts for key, spent in seconds.items()}
