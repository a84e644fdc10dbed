"""Run one chunk of tasks to its end, with checkpoints on the way."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from sae_jax.engine.programs import TRIALS, Arguments, Layout, arguments, program_for
from sae_jax.engine.progress import Progress
from sae_jax.engine.tasks import Task, digest
from sae_jax.storage.stages import Store

T = TypeVar("T")
Read = Callable[[Task[object]], object]
_WATCH_SECONDS = 2


class Checkpoint(NamedTuple):
    leaves: list[np.ndarray]
    round: int
    seconds: float


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Tasks of one group that run as one program."""

    tasks: Sequence[Task[object]]
    layout: Layout
    varying: frozenset[int]
    """The arguments that differ within the group."""

    @property
    def checkpoint(self) -> str:
        return f"checkpoint-{digest([task.key for task in self.tasks], self.layout)}"

    def arguments(self, read: Read) -> tuple[Arguments, Arguments]:
        """The (own, shared) arguments of its program, on their devices."""
        each = [arguments(task, read) for task in self.tasks]
        if self.layout.width == 1:
            return {}, jax.device_put(each[0])
        each += each[-1:] * (self.layout.width - len(each))
        own = [{name: values[name] for name in self.varying} for values in each]
        shared = {name: value for name, value in each[0].items() if name not in self.varying}
        return self._place(jax.tree.map(_stack, *own), TRIALS), self._place(shared)

    def _place(self, tree: T, *axes: str) -> T:
        if self.layout.devices == 1:
            return jax.device_put(tree)
        return jax.device_put(tree, NamedSharding(self.layout.mesh(), PartitionSpec(*axes)))

    def _lanes(self, tree: T) -> list[T]:
        if self.layout.width == 1:
            return [tree]
        tree = jax.device_get(tree)
        return [jax.tree.map(lambda x, i=i: x[i], tree) for i in range(len(self.tasks))]

    def run(
        self, read: Read, store: Store, progress: Progress, save_seconds: float
    ) -> tuple[list[object], float]:
        """Each task's result, and the seconds that the chunk took over all attempts."""
        started = saved = watched = time.monotonic()
        program, given = program_for(self.tasks[0], self.layout, self.varying), self.arguments(read)
        (state, fractions), number = program.init(*given), 0
        if self.checkpoint in store:
            kept = store.read(self.checkpoint, Checkpoint)
            state = jax.tree.unflatten(jax.tree.structure(state), kept.leaves)
            state = jax.tree.map(jnp.copy, self._place(state, TRIALS))
            number, started = kept.round, started - kept.seconds

        def show_curves() -> None:
            if progress.watch is not None and number:
                histories = self._lanes(program.history(*given, state))
                for task, history in zip(self.tasks, histories, strict=True):
                    progress.watch(task, history)

        while (fraction := float(np.min(np.asarray(fractions)))) < 1:
            for task in self.tasks:
                progress.update(task, fraction)
            stopping = progress.stop.is_set()
            if number and (stopping or time.monotonic() - saved >= save_seconds):
                leaves = [np.array(leaf) for leaf in jax.tree.leaves(state)]
                store.write(self.checkpoint, Checkpoint(leaves, number, time.monotonic() - started))
                saved = time.monotonic()
            if stopping:
                progress.raise_if_stopped()
            if time.monotonic() - watched >= _WATCH_SECONDS:
                show_curves()
                watched = time.monotonic()
            state, fractions = program.advance(*given, state, np.int32(number))
            number += 1

        show_curves()
        result = jax.block_until_ready(program.finish(*given, state))
        return self._lanes(result), time.monotonic() - started


def _stack(*leaves: jax.Array) -> jax.Array | np.ndarray:
    return jnp.stack(leaves) if isinstance(leaves[0], jax.Array) else np.stack(leaves)


def varying_arguments(group: Sequence[Task[object]]) -> frozenset[int]:
    first, *others = (arguments(task, lambda parent: parent.key) for task in group)
    return frozenset(name for name in first if any(other[name] != first[name] for other in others))
