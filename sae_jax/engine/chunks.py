"""Run a chunk of tasks round by round, with checkpoints on the way."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.engine.placement import TRIALS, Layout
from sae_jax.engine.programs import Arguments, arguments, program_for
from sae_jax.engine.progress import Progress
from sae_jax.engine.tasks import BatchSource, Task, digest
from sae_jax.errors import UsageError
from sae_jax.kernels.compiler import in_this_context
from sae_jax.storage.stages import Store

type ReadResult = Callable[[Task[object]], object]
_WATCH_SECONDS, _WATCH_SHARE = 2, 0.1
"""Curves are shown this often, unless measuring them would take more than this share of time."""
_ROUND_GRACE_SECONDS = 2.5
"""A stop waits this long for a round to end. One step on a vast matrix can take far longer."""


class _DeviceLeaf:
    """An array that is on the host only while it is being written."""

    def __init__(self, array: jax.Array) -> None:
        self._array, self.shape = array, array.shape

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        # JAX keeps the host copy of an array for as long as the array lives.
        return np.asarray(jnp.copy(self._array))


class Checkpoint(NamedTuple):
    leaves: Sequence[object]
    round: int
    seconds: float


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Tasks of one group that run together as one program."""

    tasks: Sequence[Task[object]]
    layout: Layout
    varying: frozenset[int]
    """The positions of the arguments that differ within the group."""

    @property
    def checkpoint(self) -> str:
        return f"checkpoint-{digest([task.key for task in self.tasks], self.layout)}"

    def _arguments(self, read: ReadResult) -> tuple[Arguments, Arguments, dict[int, BatchSource]]:
        """The program's own and shared arguments, on their devices, and its batch sources."""
        each = [arguments(task, read) for task in self.tasks]
        each += each[-1:] * (self.layout.width - len(each))  # The last task pads a short chunk.
        sources = {i: value for i, value in each[0].items() if isinstance(value, BatchSource)}
        varying = self.varying if self.layout.width > 1 else frozenset()
        own = jax.tree.map(_stack, *({i: values[i] for i in varying} for values in each))
        shared = {i: value for i, value in each[0].items() if i not in (*varying, *sources)}
        return self.layout.place(own, TRIALS), self.layout.place(shared), sources

    def _unstack[T](self, tree: T) -> list[T]:
        if self.layout.width == 1:
            return [tree]
        tree = jax.device_get(tree)
        return [jax.tree.map(lambda x, i=i: x[i], tree) for i in range(len(self.tasks))]

    def run(
        self, read: ReadResult, store: Store, progress: Progress, save_seconds: float
    ) -> tuple[list[object], float]:
        """Return each task's result, and the seconds that the chunk took over all attempts."""
        started = saved = watched = time.monotonic()
        program = program_for(self.tasks[0], self.layout, self.varying)
        own, shared, sources = self._arguments(read)

        @in_this_context
        def inputs_of(number: int) -> tuple[Arguments, Arguments]:
            return own, shared | self.layout.place({i: s.read(number) for i, s in sources.items()})

        inputs, number = inputs_of(0), 0
        # On several devices, the state's sharding is known only once `init` has run.
        if not self.layout.spans_devices:
            progress.unless_stopped(lambda: program.compile_ahead(*inputs))
        state, fractions = progress.unless_stopped(
            lambda: jax.block_until_ready(program.init(*inputs))
        )
        if self.checkpoint in store:
            stored, number, seconds = store.read(self.checkpoint, Checkpoint)
            leaves, structure = jax.tree.flatten(state)
            del state  # Each stored leaf frees a fresh one, so the device never holds two states.
            for i, leaf in enumerate(stored):
                sharding = leaves[i].sharding if self.layout.spans_devices else None
                leaves[i] = jnp.copy(jax.device_put(leaf, sharding))
            state, started = jax.tree.unflatten(structure, leaves), started - seconds
            del stored, leaves

        def save() -> None:
            if number:
                leaves = [_DeviceLeaf(leaf) for leaf in jax.tree.leaves(state)]
                store.write(self.checkpoint, Checkpoint(leaves, number, time.monotonic() - started))

        def show_curves() -> None:
            if progress.watch is not None and number:
                histories = self._unstack(program.history(*inputs, state))
                for task, history in zip(self.tasks, histories, strict=True):
                    progress.watch(task, history)

        def advance() -> tuple[object, jax.Array]:
            return jax.block_until_ready(program.advance(*inputs, state, np.int32(number)))

        # The next round's rows travel to the device while this round is computed.
        prefetcher, interval = ThreadPoolExecutor(1, "prefetch"), float(_WATCH_SECONDS)
        upcoming = prefetcher.submit(inputs_of, number) if sources else None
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
                    inputs, upcoming = upcoming.result(), prefetcher.submit(inputs_of, number + 1)
                except UsageError:  # A damaged input file must not cost the work done so far.
                    save()
                    raise
            state, fractions = progress.unless_stopped(advance, _ROUND_GRACE_SECONDS)
            number += 1

        show_curves()
        result = jax.block_until_ready(program.finish(*inputs, state))
        return self._unstack(result), time.monotonic() - started


def _stack(*leaves: jax.Array) -> jax.Array | np.ndarray:
    return jnp.stack(leaves) if isinstance(leaves[0], jax.Array) else np.stack(leaves)


def varying_arguments(group: Sequence[Task[object]]) -> frozenset[int]:
    first, *others = (arguments(task, lambda parent: parent.key) for task in group)
    return frozenset(i for i in first if any(other[i] != first[i] for other in others))
