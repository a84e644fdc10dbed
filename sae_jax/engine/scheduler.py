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
from sae_jax.engine.placement import Layout
from sae_jax.engine.progress import Progress
from sae_jax.engine.saved_parts import SavedParts
from sae_jax.engine.tasks import BatchSource, Task, walk
from sae_jax.errors import UsageError, flag
from sae_jax.kernels.compiler import Device, devices, in_this_context
from sae_jax.resources import blas_threads
from sae_jax.storage.stages import MemoryStore, Store

type Plan[R] = Sequence[Task[R]]
"""The tasks whose results one trial needs, such as one for each fold."""


@dataclasses.dataclass(frozen=True)
class SchedulerOptions:
    chunk: int | None = None
    """Trials to vmap on each device. By default, the backend and the free memory decide."""
    checkpoint_seconds: float = 60.0


class FinishedPlan[R](NamedTuple):
    position: int
    """Its index among the plans."""
    results: list[R]
    seconds: dict[str, float]
    """By stage. The time of a task that trials share is divided among them."""


class _TimedResult[R](NamedTuple):
    result: R
    seconds: dict[str, float]
    """Of this task and of all that it builds on, by key."""


class _ChunkLimits(NamedTuple):
    lanes: int
    threads: int | None = None
    asked: int | None = None
    """The command's `chunk`, if it gave one."""


def sharing_order(plans: Sequence[Plan[object]]) -> list[int]:
    """The plans' indices, ordered so that plans which share tasks or programs are neighbours."""
    ranks: dict[str, int] = {}

    def lineage(index: int) -> list[int]:
        names = [name for task in walk(plans[index]) for name in (task.group, task.key)]
        return [ranks.setdefault(name, len(ranks)) for name in names]

    return sorted(range(len(plans)), key=lineage)


def compute[R](task: Task[R]) -> R:
    """Compute one task's result, and store nothing."""
    (finished,) = Scheduler([[task]])
    return finished.results[0]


class Scheduler[R]:
    """Iterating over it runs the plans at the indices `pending`, and yields each as it finishes.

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
        self._plans, self._store = plans, MemoryStore() if store is None else store
        self._options, self._progress = options or SchedulerOptions(), progress or Progress()
        wanted = set(range(len(plans)) if pending is None else pending)
        self._order = [index for index in sharing_order(plans) if index in wanted]
        self._sharers = collections.Counter(task.key for plan in plans for task in walk(plan))
        self._groups = collections.defaultdict(list)
        for task in walk(task for plan in plans for task in plan):
            self._groups[task.group].append(task)
        self._varying = {group: varying_arguments(tasks) for group, tasks in self._groups.items()}

        needed: list[Task[object]] = [task for index in self._order for task in plans[index]]
        self._tasks = [*walk(needed, lambda t: t.stage.keep and t.stored_as in self._store)]
        self._waiting: dict[str, dict[str, Task[object]]] = collections.defaultdict(dict)
        for task in self._tasks:
            self._waiting[task.family][task.key] = task
        # A result is held until its count of readers falls to zero.
        self._readers = collections.Counter(
            task.key for task in needed + [parent for t in self._tasks for parent in t.inputs]
        )
        self._held: dict[str, _TimedResult[object]] = {}
        self._on_device: dict[str, object] = {}
        self._spent_checkpoints: list[str] = []
        self._stored_seconds: dict[str, dict[str, float]] = {}

    def __iter__(self) -> Iterator[FinishedPlan[R]]:
        self._progress.begin(self._tasks)
        try:
            for index in self._order:
                for task in self._plans[index]:
                    self._compute(task)
                yield self._collect(index)
                # The caller has stored the trial by now, so its unfinished work can go.
                self._release(self._plans[index])
                self._drop_unfinished_work(self._plans[index])
        finally:
            self._progress.close()

    def _collect(self, index: int) -> FinishedPlan[R]:
        found = [self._read(task) for task in self._plans[index]]
        seconds: dict[str, float] = collections.defaultdict(float)
        for key, spent in _merge(one.seconds for one in found).items():
            seconds[key.rpartition("-")[0]] += spent / self._sharers[key]
        results = [cast(R, jax.device_get(one.result)) for one in found]
        return FinishedPlan(index, results, dict(seconds))

    def _read(self, task: Task[object]) -> _TimedResult[object]:
        if not task.stage.keep:
            return self._held[task.key]
        found = self._store.read(task.stored_as, _TimedResult[task.stage.result_type])  # type: ignore[name-defined]
        self._stored_seconds[task.key] = found.seconds
        return found

    def _read_to_device(self, task: Task[object]) -> object:
        """A result for a chunk. Data that many chunks read is moved to the device only once."""
        result = self._read(task).result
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

    def _saved_parts(self, task: Task[object]) -> SavedParts:
        return SavedParts(task, self._store, self._progress, self._options.checkpoint_seconds)

    def _drop_unfinished_work(self, plan: Plan[object]) -> None:
        while self._spent_checkpoints:
            self._store.drop(self._spent_checkpoints.pop())
        for task in walk(plan):
            if task.stage.is_resumable and not self._readers[task.key]:
                self._saved_parts(task).drop()
            elif task.stage.is_temporary and not self._readers[task.key]:
                self._store.drop(task.stored_as)

    def _compute(self, task: Task[object]) -> None:
        """Compute a task, with others of its family. If memory runs out, try again with fewer."""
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
                        self._run_chunks([self._chunk([task], Layout())])
                else:
                    self._run_chunks(chunks)
            except Exception as error:
                if not placement.is_out_of_memory(error):
                    raise
                self._halve_chunks(task, chunks)

    def _spilled_to(self, task: Task[object]) -> Device | None:
        """The CPU, if it holds an input that was too large for the accelerator."""
        held = [self._held[parent.key].result for parent in task.inputs if parent.key in self._held]
        arrays = (leaf for leaf in jax.tree.leaves(held) if isinstance(leaf, jax.Array))
        return next((d for array in arrays for d in array.devices() if d not in devices()), None)

    def _limits(self, task: Task[object]) -> _ChunkLimits:
        """The widest chunk for a task's family. It is stored, since rounding depends on it."""
        name, asked = f"width-{task.family}", self._options.chunk
        limits = self._store.read(name, _ChunkLimits) if name in self._store else None
        if limits is None or asked not in (None, limits.asked):
            lanes = asked or placement.widest_lanes(task.cost, len(self._groups[task.group]))
            self._store.write(name, limits := _ChunkLimits(lanes, asked=asked))
        return limits

    def _chunk(self, tasks: Sequence[Task[object]], layout: Layout) -> Chunk:
        return Chunk(tasks, layout, self._varying[tasks[0].group])

    def _next_chunks(self, task: Task[object]) -> list[Chunk]:
        """The chunks to run at the same time. The first one starts with `task`."""
        limits = self._limits(task)
        if task.cost.devices > 1:
            return [self._chunk([task], Layout(shares=task.cost.devices))]
        layout = placement.layout_for(len(self._groups[task.group]), limits.lanes)
        count = limits.threads or placement.concurrent_chunks(task.cost.memory, layout)
        # Trials with a thread each need not share a program, so other folds can fill idle cores.
        others = (
            other
            for other in self._waiting[task.family].values()
            if other.key != task.key and (other.group == task.group or layout.width == 1)
        )
        tasks = [task, *itertools.islice(others, count * layout.width - 1)]
        batches = itertools.batched(tasks, layout.width, strict=False)
        return [self._chunk(batch, layout) for batch in batches]

    def _halve_chunks(self, task: Task[object], chunks: list[Chunk]) -> None:
        lanes = chunks[0].layout.lanes if chunks else 1
        if lanes == 1 and len(chunks) <= 1:
            raise UsageError(
                f"One trial alone ran out of memory in the stage {task.stage.name}, which needs "
                f"about {task.cost.memory / 1e9:.1f} GB. Lower {flag('train_size')} or the "
                "model's size."
            ) from None
        limits = _ChunkLimits(max(lanes // 2, 1), threads=1, asked=self._options.chunk)
        self._store.write(f"width-{task.family}", limits)

    def _run_on_host(self, task: Task[object]) -> None:
        saved_parts = self._saved_parts(task)
        saved_parts.report(0.0)
        started = time.monotonic()
        inputs = [self._read(parent).result for parent in task.inputs]
        reporter = saved_parts if task.stage.is_resumable else saved_parts.report

        def work() -> object:
            # The limit is set in the stage's own thread, since no other thread may change it.
            with blas_threads(task.cost.flops):
                return jax.block_until_ready(task.stage.function(task.config, reporter, *inputs))

        result = work() if task.stage.is_resumable else self._progress.unless_stopped(work)
        self._finish(task, result, time.monotonic() - started)

    def _run_chunks(self, chunks: list[Chunk]) -> None:
        tasks = [task for chunk in chunks for task in chunk.tasks]
        parents = {parent.key: parent for task in tasks for parent in task.inputs}
        inputs = {key: self._read_to_device(parent) for key, parent in parents.items()}

        @in_this_context
        def run(chunk: Chunk) -> tuple[list[object], float]:
            save_seconds = self._options.checkpoint_seconds
            return chunk.run(lambda p: inputs[p.key], self._store, self._progress, save_seconds)

        flops = 0 if tasks[0].cost.is_network else math.inf
        with blas_threads(flops), ThreadPoolExecutor(len(chunks)) as pool:
            futures = [pool.submit(run, chunk) for chunk in chunks]
            try:
                errors = [future.exception() for future in futures]
            except KeyboardInterrupt:
                self._progress.stop.set()
                raise
        # A chunk that ended keeps its results, even if its neighbour failed or was stopped.
        for chunk, future, error in zip(chunks, futures, errors, strict=True):
            if error is None:
                results, seconds = future.result()
                for task, result in zip(chunk.tasks, results, strict=True):
                    self._finish(task, result, seconds / len(tasks))
                if chunk.tasks[0].stage.keep:
                    self._store.drop(chunk.checkpoint)
                else:
                    self._spent_checkpoints.append(chunk.checkpoint)
        for error in filter(None, errors):
            raise error

    def _finish(self, task: Task[object], result: object, seconds: float) -> None:
        earlier = (self._stored_seconds.get(p.key) or self._read(p).seconds for p in task.inputs)
        timed = _TimedResult(result, _merge(earlier) | {task.key: seconds})
        if task.stage.keep:
            self._store.write(task.stored_as, timed)
        else:
            self._held[task.key] = timed
        del self._waiting[task.family][task.key]
        self._release(task.inputs)
        self._progress.update(task, 1.0)


def _merge(timings: Iterable[dict[str, float]]) -> dict[str, float]:
    return {key: spent for seconds in timings for key, spent in seconds.items()}
