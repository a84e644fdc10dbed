"""Compute the tasks of many trials: each once, in chunks, holding only what is still needed."""

import collections
import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from sae_jax.engine import placement
from sae_jax.engine.chunks import Chunk, varying_arguments
from sae_jax.engine.progress import Progress
from sae_jax.engine.tasks import Host, StageSettings, Task, walk
from sae_jax.errors import UsageError
from sae_jax.ops.compiler import in_x64
from sae_jax.storage.stages import Store

Plan = dict[str, Task]
"""The tasks whose results one trial needs, by name."""


@dataclasses.dataclass(frozen=True)
class Options:
    chunk: int | None = None
    """Trials to vmap on each device; by default, from the backend and the free memory."""
    checkpoint_seconds: float = 60.0


class Finished(NamedTuple):
    position: int
    """Its place among the plans."""
    results: dict[str, Any]
    seconds: dict[str, float]
    """By stage; a stage that trials share is divided among them."""


def sharing_order(plans: Sequence[Plan]) -> list[int]:
    """Plans that share stages or programs, next to each other; otherwise as given."""
    ranks: dict[str, int] = {}

    def lineage(index: int) -> list[int]:
        tasks = list(walk(plans[index].values()))
        names = [name for task in tasks for name in (task.group, task.key)]
        return [ranks.setdefault(name, len(ranks)) for name in names]

    return sorted(range(len(plans)), key=lineage)


class Scheduler:
    """Runs the `pending` ones of `plans`.

    Layouts follow from all the plans, finished or not, so that a resumed job compiles the same
    programs and gets the same numbers.
    """

    def __init__(
        self,
        plans: Sequence[Plan],
        pending: Sequence[int] | None = None,
        *,
        data: Any = None,
        store: Store | None = None,
        options: Options | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._plans, self._data = plans, data
        self._store: Store = {} if store is None else store
        self._options, self._progress = options or Options(), progress or Progress()
        wanted = set(range(len(plans)) if pending is None else pending)
        self._order = [index for index in sharing_order(plans) if index in wanted]
        self._sharers = collections.Counter(t.key for plan in plans for t in walk(plan.values()))
        groups = collections.defaultdict(list)
        for task in walk(task for plan in plans for task in plan.values()):
            groups[task.group].append(task)
        self._sizes = {group: len(tasks) for group, tasks in groups.items()}
        self._varying = {group: varying_arguments(tasks) for group, tasks in groups.items()}

        needed = [task for index in self._order for task in plans[index].values()]
        self._tasks = list(walk(needed, lambda task: task.stage.keep and task.key in self._store))
        self._waiting: dict[str, dict[str, Task]] = collections.defaultdict(dict)
        for task in self._tasks:
            self._waiting[task.group][task.key] = task
        self._readers = collections.Counter(
            task.key for task in needed + [parent for t in self._tasks for parent in t.inputs]
        )
        self._held: dict[str, dict[str, Any]] = {}
        self._checkpoints: list[str] = []

    def __iter__(self) -> Iterator[Finished]:
        self._progress.begin(self._tasks)
        try:
            for index in self._order:
                plan = self._plans[index]
                for task in plan.values():
                    self._compute(task)
                records = {name: self._record(task) for name, task in plan.items()}
                seconds: dict[str, float] = collections.defaultdict(float)
                for key, spent in _merged_seconds(records.values()).items():
                    seconds[key.rpartition("-")[0]] += spent / self._sharers[key]
                results = {name: jax.device_get(r["result"]) for name, r in records.items()}
                yield Finished(index, results, dict(seconds))
                del records, results
                self._release(plan.values())
                self._drop_checkpoints()
        finally:
            self._progress.close()

    def _record(self, task: Task) -> dict[str, Any]:
        return self._store[task.key] if task.stage.keep else self._held[task.key]

    def _placed(self, task: Task) -> Any:
        """A result on the device. Data that many chunks read is moved there once."""
        record = self._record(task)
        if "placed" not in record and not task.stage.keep:
            record["placed"] = jax.device_put(record["result"])
        return record.get("placed", record["result"])

    def _release(self, tasks: Any) -> None:
        for task in tasks:
            self._readers[task.key] -= 1
            if not self._readers[task.key]:
                self._held.pop(task.key, None)

    def _drop_checkpoints(self) -> None:
        while self._checkpoints:
            if (name := self._checkpoints.pop()) in self._store:
                del self._store[name]

    def _compute(self, task: Task) -> None:
        while task.key in self._waiting[task.group]:
            self._progress.raise_if_stopped()
            chunks = [] if task.stage.on_host else self._next_chunks(task)
            for member in [task, *(member for chunk in chunks for member in chunk.tasks)]:
                for parent in member.inputs:
                    self._compute(parent)
            try:
                if task.stage.on_host:
                    self._run_on_host(task)
                else:
                    self._run_chunks(chunks)
            except Exception as error:
                if not placement.is_out_of_memory(error):
                    raise
                self._back_off(task, chunks)

    def _limits(self, task: Task) -> dict[str, int]:
        """The widest chunk for this group. It is stored, since rounding depends on it."""
        name = f"width-{task.group}"
        if name not in self._store:
            self._store[name] = {
                "lanes": self._options.chunk or placement.widest_lanes(task.memory)
            }
        return self._store[name]

    def _next_chunks(self, task: Task) -> list[Chunk]:
        limits = self._limits(task)
        layout = placement.layout_for(self._sizes[task.group], limits["lanes"])
        count = limits.get("threads") or placement.side_by_side(task.memory, layout)
        others = (other for other in self._waiting[task.group].values() if other.key != task.key)
        tasks = [task, *itertools.islice(others, count * layout.width - 1)]
        return [
            Chunk(tasks[start : start + layout.width], layout, self._varying[task.group])
            for start in range(0, len(tasks), layout.width)
        ]

    def _back_off(self, task: Task, chunks: list[Chunk]) -> None:
        lanes = chunks[0].layout.lanes if chunks else 1
        if lanes == 1 and len(chunks) <= 1:
            raise UsageError(
                f"One trial alone ran out of memory in the stage {task.stage.name}, which needs "
                f"about {task.memory / 1e9:.1f} GB. Lower --train_size or the model's size."
            ) from None
        self._store[f"width-{task.group}"] = {"lanes": max(lanes // 2, 1), "threads": 1}

    def _run_on_host(self, task: Task) -> None:
        def report(fraction: float) -> None:
            self._progress.update(task, fraction)
            self._progress.raise_if_stopped()

        report(0.0)
        started = time.monotonic()
        settings = StageSettings(**task.settings.static, **task.settings.traced)
        inputs = [self._record(parent)["result"] for parent in task.inputs]
        result = task.stage.function(settings, Host(self._data, report), *inputs)
        self._finish(task, jax.block_until_ready(result), time.monotonic() - started)

    def _run_chunks(self, chunks: list[Chunk]) -> None:
        parents = {p.key: p for chunk in chunks for task in chunk.tasks for p in task.inputs}
        inputs = {key: self._placed(parent) for key, parent in parents.items()}

        def run(chunk: Chunk) -> tuple[list[Any], float]:
            save_seconds = self._options.checkpoint_seconds
            return chunk.run(lambda p: inputs[p.key], self._store, self._progress, save_seconds)

        x64 = in_x64()  # a `with jax.enable_x64()` holds in its own thread only
        with ThreadPoolExecutor(len(chunks)) as pool:
            futures = [pool.submit(jax.enable_x64(x64)(run), chunk) for chunk in chunks]
            try:
                outcomes = [future.result() for future in futures]
            except KeyboardInterrupt:
                self._progress.stop.set()
                raise
        tasks = sum(len(chunk.tasks) for chunk in chunks)
        for chunk, (results, seconds) in zip(chunks, outcomes, strict=True):
            for task, result in zip(chunk.tasks, results, strict=True):
                self._finish(task, result, seconds / tasks)
            self._checkpoints.append(chunk.checkpoint)

    def _finish(self, task: Task, result: Any, seconds: float) -> None:
        earlier = _merged_seconds(self._record(parent) for parent in task.inputs)
        record = {"result": result, "seconds": earlier | {task.key: seconds}}
        if task.stage.keep:
            self._store[task.key] = record
        else:
            self._held[task.key] = record
        del self._waiting[task.group][task.key]
        self._release(task.inputs)
        self._progress.update(task, 1.0)


def _merged_seconds(records: Any) -> dict[str, float]:
    return {key: spent for record in records for key, spent in record["seconds"].items()}
