"""Compile a device stage for one trial, for vmapped trials, or for trials on several devices."""

import functools
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from sae_jax.engine.placement import TRIALS, Layout
from sae_jax.engine.tasks import Cost, Stage, Task
from sae_jax.kernels.compiler import Executable, OptimizationLevel, compile_program, on_cpu
from sae_jax.optimize.process import History, Process
from sae_jax.settings import Config

Arguments = dict[int, object]
"""The leaves of a task's config and then its inputs, by position."""

_TRIAL_AXES = (0, None, 0, None)
"""For the arguments (own, shared, state, round number), the axis that runs over trials."""
_TRACING = threading.Lock()
"""Without it, two threads could both miss the cache and trace the same program."""
_LONG_FLOPS = 3e11
"""Above this, a task with sparse products gains more from full optimisation than that costs."""
_SMALL_MEMORY = 3e8
"""Below this, `init` and `finish` take longer to optimise than to run unoptimised."""


class Program(NamedTuple):
    """The functions of a `Process`, compiled. Each takes the arguments (own, shared, ...).

    `own` holds what differs between trials, with a leading axis of trials if there are several.
    `shared` stays unbatched, so whatever follows from it alone is computed once for all trials.
    """

    init: Executable[tuple[object, jax.Array]]
    """Returns the state and the progress, as `advance` does."""
    advance: Executable[tuple[object, jax.Array]]
    finish: Executable[object]
    history: Executable[History]
    lock: threading.Lock

    def compile_ahead(self, own: Arguments, shared: Arguments) -> None:
        """Compile each function while the next is traced. Errors are raised when it is called."""
        # A second thread waits for the lock, and then finds everything compiled.
        with self.lock, ThreadPoolExecutor() as pool, _TRACING:
            state, _ = self.init.prepare(pool, own, shared)
            if jax.tree.leaves(state):  # A process with no state has no rounds.
                self.advance.prepare(pool, own, shared, state, np.int32(0))
                self.finish.prepare(pool, own, shared, state)


def arguments(task: Task[object], read: Callable[[Task[object]], object]) -> Arguments:
    leaves = jax.tree.leaves(task.config)
    scalars = [np.asarray(leaf, jax.dtypes.canonicalize_dtype(type(leaf))) for leaf in leaves]
    return dict(enumerate([*scalars, *map(read, task.inputs)]))


def _over_trials[R](function: Callable[..., R], layout: Layout, loop: bool) -> Callable[..., R]:
    """Turn a function of one trial into one of a chunk: by `vmap`, or else by a `loop`."""

    def sharded(*arguments: object) -> R:
        with jax.sharding.use_abstract_mesh(layout.mesh().abstract_mesh):
            return function(*arguments)

    def looped(own: Arguments, shared: Arguments, state: object) -> R:
        def lane(_: None, one: tuple[Arguments, object]) -> tuple[None, R]:
            return None, function(one[0], shared, one[1])

        return jax.lax.scan(lane, None, (own, state), length=layout.lanes)[1]

    if layout.width == 1:
        return sharded if layout.shares > 1 else function
    axes = _TRIAL_AXES[: len(inspect.signature(function).parameters)]
    mapped: Callable[..., R] = looped if loop else jax.vmap(function, axes, axis_size=layout.lanes)
    if layout.devices == 1:
        return mapped
    # Under shard_map each device runs its own loops, and none waits for another's line search.
    return jax.shard_map(
        mapped,
        mesh=layout.mesh(),
        in_specs=tuple(PartitionSpec(TRIALS) if axis == 0 else PartitionSpec() for axis in axes),
        out_specs=PartitionSpec(TRIALS),
        check_vma=False,
    )


def program_for(
    task: Task[object], layout: Layout, varying: frozenset[int] = frozenset()
) -> Program:
    """The program of a task's group, in which the arguments at the positions `varying` differ."""
    leaves, structure = jax.tree.flatten(task.config)
    # A setting that is 0 throughout the group becomes a constant, so its work can be left out.
    zeros = {i for i, leaf in enumerate(leaves) if type(leaf) is float and leaf == 0} - varying
    # To find a NaN, JAX runs a program again, which it cannot do if the state was donated.
    donated = () if jax.debug_nans.value else (2,)
    levels = _optimization_levels(task.cost)
    with _TRACING:
        return _program(task.stage, structure, frozenset(zeros), layout, donated, *levels)


def _optimization_levels(cost: Cost) -> tuple[OptimizationLevel, OptimizationLevel]:
    """For `advance`, and for the rest. They affect rounding, so a scan's size has no say."""
    if not on_cpu() or (cost.uses_sparse_products and cost.flops > _LONG_FLOPS):
        return OptimizationLevel.FULL, OptimizationLevel.FULL
    if 0 < cost.memory < _SMALL_MEMORY:
        return OptimizationLevel.TRAINING, OptimizationLevel.LEAST
    return OptimizationLevel.TRAINING, OptimizationLevel.TRAINING


@functools.lru_cache(maxsize=64)
def _program(
    stage: Stage[Config, object],
    structure: jax.tree_util.PyTreeDef,  # type: ignore[valid-type]
    zeros: frozenset[int],
    layout: Layout,
    donated: tuple[int, ...],
    round_level: OptimizationLevel,
    other_level: OptimizationLevel,
) -> Program:
    def build(own: Arguments, shared: Arguments) -> Process[object]:
        values = [value for _, value in sorted((own | shared | dict.fromkeys(zeros, 0.0)).items())]
        count = structure.num_leaves  # type: ignore[attr-defined]
        return stage.function(jax.tree.unflatten(structure, values[:count]), *values[count:])

    def init(own: Arguments, shared: Arguments) -> tuple[object, jax.Array]:
        process = build(own, shared)
        state = process.init()
        # `advance` returns no weak types, so one left here would make it compile twice.
        state = jax.tree.map(lambda leaf: jax.lax.convert_element_type(leaf, leaf.dtype), state)
        return layout.shard(state), process.progress(state)

    def advance(
        own: Arguments, shared: Arguments, state: object, number: jax.Array
    ) -> tuple[object, jax.Array]:
        process = build(own, shared)
        state = process.advance(state, number)
        return layout.shard(state), process.progress(state)

    def finish(own: Arguments, shared: Arguments, state: object) -> object:
        return build(own, shared).finish(state)

    def history(own: Arguments, shared: Arguments, state: object) -> History:
        return build(own, shared).history(state)

    def compiled[R](
        function: Callable[..., R],
        level: OptimizationLevel,
        donated: tuple[int, ...] = (),
        loop: bool = False,
    ) -> Executable[R]:
        function.__name__ = f"{stage.name}_{function.__name__}"
        home = stage.function.__module__, stage.function.__qualname__
        identity = home, function.__name__, structure, sorted(zeros), layout
        return compile_program(_over_trials(function, layout, loop), donated, level, identity)

    # `finish` often measures all rows, and even one trial's temporaries fill a CPU's cache.
    loop = on_cpu() and layout.width > 1
    return Program(
        compiled(init, other_level),
        compiled(advance, round_level, donated),
        compiled(finish, round_level if loop else other_level, loop=loop),
        compiled(history, other_level),
        threading.Lock(),
    )
