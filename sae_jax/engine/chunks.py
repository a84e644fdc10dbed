"""Run one chunk of tasks to its end, with checkpoints on the way."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from sae_jax.engine.programs import TRIALS, Arguments, Layout, arguments, program_for
from sae_jax.engine.progress import Progress
from sae_jax.engine.tasks import BatchSource, Task, digest
from sae_jax.errors import UsageError
from sae_jax.ops.compiler import in_this_context
from sae_jax.storage.stages import Store

Read = Callable[[Task[object]], object]
_WATCH_SECONDS, _WATCH_SHARE = 2, 0.1
"""Curves are shown this often, unless measuring them would take more than this share of time."""
_ROUND_GRACE_SECONDS = 2.5
"""A stop waits this long for a round. One step on a vast matrix can take far longer."""


class _Fetched:
    """An array that comes to the host only while it is written. JAX would keep each such copy."""

    def __init__(self, array: jax.Array) -> None:
        self._array, self.shape = array, array.shape

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return np.asarray(jnp.copy(self._array))


class Checkpoint(NamedTuple):
    leaves: Sequence[object]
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

    def arguments(self, read: Read) -> tuple[Arguments, Arguments, dict[int, BatchSource]]:
        """The own and the shared arguments of its program, on their devices, and its feeds."""
        each = [arguments(task, read) for task in self.tasks]
        feeds = {name: value for name, value in each[0].items() if isinstance(value, BatchSource)}
        varying = self.varying if self.layout.width > 1 else frozenset()
        each += each[-1:] * (self.layout.width - len(each))
        own = [{name: values[name] for name in varying} for values in each]
        shared = {name: v for name, v in each[0].items() if name not in (*varying, *feeds)}
        return self._place(jax.tree.map(_stack, *own), TRIALS), self._place(shared), feeds

    def _place[T](self, tree: T, *axes: str) -> T:
        if not self.layout.is_spread or not jax.tree.leaves(tree):
            return jax.device_put(tree)
        return jax.device_put(tree, NamedSharding(self.layout.mesh(), PartitionSpec(*axes)))

    def _lanes[T](self, tree: T) -> list[T]:
        if self.layout.width == 1:
            return [tree]
        tree = jax.device_get(tree)
        return [jax.tree.map(lambda x, i=i: x[i], tree) for i in range(len(self.tasks))]

    def run(
        self, read: Read, store: Store, progress: Progress, save_seconds: float
    ) -> tuple[list[object], float]:
        """Each task's result, and the seconds that the chunk took over all attempts."""
        started = saved = watched = time.monotonic()
        program = program_for(self.tasks[0], self.layout, self.varying)
        own, shared, feeds = self.arguments(read)

        @in_this_context
        def given_in(number: int) -> tuple[Arguments, Arguments]:
            return own, shared | self._place({n: feed.read(number) for n, feed in feeds.items()})

        given, number = given_in(0), 0
        # On several devices, only running one part tells where the next one's arrays lie.
        if not self.layout.is_spread:
            progress.unless_stopped(lambda: program.compile_together(*given))
        state, fractions = progress.unless_stopped(
            lambda: jax.block_until_ready(program.init(*given))
        )
        if self.checkpoint in store:
            kept = store.read(self.checkpoint, Checkpoint)
            leaves, structure = jax.tree.flatten(state)
            del state  # Each new leaf replaces an old one, so the device holds one state.
            for place, leaf in enumerate(kept.leaves):
                sharding = leaves[place].sharding if self.layout.is_spread else None
                leaves[place] = jnp.copy(jax.device_put(leaf, sharding))
            state, number = jax.tree.unflatten(structure, leaves), kept.round
            started -= kept.seconds
            del kept, leaves

        def save() -> None:
            if number:
                leaves = [_Fetched(leaf) for leaf in jax.tree.leaves(state)]
                store.write(self.checkpoint, Checkpoint(leaves, number, time.monotonic() - started))

        def show_curves() -> None:
            if progress.watch is not None and number:
                histories = self._lanes(program.history(*given, state))
                for task, history in zip(self.tasks, histories, strict=True):
                    progress.watch(task, history)

        def advance() -> tuple[object, jax.Array]:
            return jax.block_until_ready(program.advance(*given, state, np.int32(number)))

        # The next round's rows travel to the device while this round is computed.
        copier, interval = ThreadPoolExecutor(1, "feed"), float(_WATCH_SECONDS)
        upcoming = copier.submit(given_in, number) if feeds else None
        while (fraction := float(np.min(np.asarray(fractions)))) < 1:
            for task in self.tasks:
                progress.update(task, fraction)
            stopping = progress.stop.is_set()
            if stopping or time.monotonic() - saved >= save_seconds:
                save()
                saved = time.monotonic()
            if stopping:
                progress.raise_if_stopped()
            if (now := time.monotonic()) - watched >= interval:
                show_curves()
                watched = time.monotonic()
                interval = max(_WATCH_SECONDS, (watched - now) / _WATCH_SHARE)
            if upcoming:
                try:
                    given, upcoming = upcoming.result(), copier.submit(given_in, number + 1)
                except UsageError:  # The work so far outlives a file that has gone bad.
                    save()
                    raise
            state, fractions = progress.unless_stopped(advance, _ROUND_GRACE_SECONDS)
            number += 1

        show_curves()
        result = jax.block_until_ready(program.finish(*given, state))
        return self._lanes(result), time.monotonic() - started


def _stack(*leaves: jax.Array) -> jax.Array | np.ndarray:
    return jnp.stack(leaves) if isinstance(leaves[0], jax.Array) else np.stack(leaves)


def varying_arguments(group: Sequence[Task[object]]) -> frozenset[int]:
    first, *others = (arguments(task, lambda parent: parent.key) for task in group)
    return frozenset(name for name in first if any(other[name] != first[name] for other in others))
