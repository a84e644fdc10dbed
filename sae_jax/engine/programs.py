"""Compile a stage for one trial, for a vmapped chunk, or for a chunk sharded over devices."""

import functools
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sae_jax.engine.tasks import Cost, Stage, Task
from sae_jax.ops.compiler import OptimizationLevel, compile_program, devices, on_cpu
from sae_jax.ops.executables import Executable
from sae_jax.optimize.process import History, Process
from sae_jax.settings import Config

TRIALS, SHARES = "trials", "shares"
_BUILDING = threading.Lock()
"""Or two threads could each miss the cache, and each trace a program of its own."""
_LONG_FLOPS = 3e11
"""A longer task that `gathers` gains more from fully optimised kernels than they cost."""
_SMALL_MEMORY = 3e8
"""Outside its rounds, a smaller task takes longer to compile kernels than to run the slowest."""
Arguments = dict[int, object]
"""The leaves of a task's config and then its inputs, by position."""


class Layout(NamedTuple):
    """How a chunk is spread: `lanes` trials on each of `devices` devices, or else one trial
    in `shares` parts, with a device for each."""

    lanes: int = 1
    devices: int = 1
    shares: int = 1

    @property
    def width(self) -> int:
        return self.lanes * self.devices

    @property
    def is_spread(self) -> bool:
        return self.devices * self.shares > 1

    def mesh(self) -> Mesh:
        axis = SHARES if self.shares > 1 else TRIALS
        return Mesh(np.array(devices()[: self.devices * self.shares]), (axis,))

    def divided[R](self, state: R) -> R:
        """Each matrix of one trial's state, split along the longest axis that divides evenly."""

        def divide(leaf: jax.Array) -> jax.Array:
            even = [size * (size % self.shares == 0) for size in leaf.shape]
            axes = [None] * int(np.argmax(even)) + [SHARES] if len(even) > 1 and any(even) else []
            sharding = NamedSharding(self.mesh(), PartitionSpec(*axes))
            return jax.lax.with_sharding_constraint(leaf, sharding)

        return jax.tree.map(divide, state) if self.shares > 1 else state


class Program(NamedTuple):
    """A `Process`, compiled. Each part takes (own, shared, ...) arguments.

    `own` has a leading axis of trials where the width is above 1. `shared` is the same for the
    whole group and stays unbatched, so that trials share whatever follows from it alone.
    """

    init: Executable[tuple[object, jax.Array]]
    advance: Executable[tuple[object, jax.Array]]
    """It also takes the state and the round's number. Both return the state and the progress."""
    finish: Executable[object]
    history: Executable[History]
    preparing: AbstractContextManager[object]
    """A lock, so that a second thread finds the parts compiled."""

    def compile_together(self, own: Arguments, shared: Arguments) -> None:
        """Compile each part while the next is traced. A failure shows when that part is called."""
        with self.preparing, ThreadPoolExecutor() as pool, _BUILDING:
            state, _ = self.init.prepare(pool, own, shared)
            if jax.tree.leaves(state):  # Without one, it has no rounds.
                self.advance.prepare(pool, own, shared, state, np.int32(0))
                self.finish.prepare(pool, own, shared, state)


def arguments(task: Task[object], read: Callable[[Task[object]], object]) -> Arguments:
    leaves = jax.tree.leaves(task.config)
    scalars = [np.asarray(leaf, jax.dtypes.canonicalize_dtype(type(leaf))) for leaf in leaves]
    return dict(enumerate([*scalars, *map(read, task.inputs)]))


def _in_turn[R](
    function: Callable[..., R], batched: tuple[bool, ...], lanes: int
) -> Callable[..., R]:
    """As `vmap`, but a loop."""

    def looped(*arguments: object) -> R:
        def lane(_: None, own: dict[int, object]) -> tuple[None, R]:
            return None, function(*(own.get(place, value) for place, value in enumerate(arguments)))

        stacked = dict(itertools.compress(enumerate(arguments), batched))
        return jax.lax.scan(lane, None, stacked, length=lanes)[1]

    return looped


def _spread[R](
    function: Callable[..., R], layout: Layout, batched: tuple[bool, ...], in_turn: bool = False
) -> Callable[..., R]:
    if layout.shares > 1:

        def divided(*arguments: object) -> R:
            with jax.sharding.use_abstract_mesh(layout.mesh().abstract_mesh):
                return function(*arguments)

        return divided
    if layout.width == 1:
        return function
    axes = tuple(0 if flag else None for flag in batched)
    mapped = (
        _in_turn(function, batched, layout.lanes)
        if in_turn
        else jax.vmap(function, axes, axis_size=layout.lanes)
    )
    if layout.devices == 1:
        return mapped
    # Under shard_map each device runs its own loops, and none waits for another's line search.
    return jax.shard_map(
        mapped,
        mesh=layout.mesh(),
        in_specs=tuple(PartitionSpec(TRIALS) if flag else PartitionSpec() for flag in batched),
        out_specs=PartitionSpec(TRIALS),
        check_vma=False,
    )


def program_for(
    task: Task[object], layout: Layout, varying: frozenset[int] = frozenset()
) -> Program:
    """A traced amount that is 0 throughout the group becomes a constant, so its work can go."""
    leaves, structure = jax.tree.flatten(task.config)
    off = {i for i, leaf in enumerate(leaves) if type(leaf) is float and leaf == 0} - varying
    # To find a NaN, JAX runs a program again, and that needs the state that it was given.
    donated = () if jax.debug_nans.value else (2,)
    with _BUILDING:
        return _program(task.stage, structure, frozenset(off), layout, donated, _efforts(task.cost))


def _efforts(cost: Cost) -> tuple[OptimizationLevel, OptimizationLevel]:
    """For the rounds, and for the other parts. They follow from one trial, as rounding may."""
    if not on_cpu() or (cost.gathers and cost.flops > _LONG_FLOPS):
        return OptimizationLevel.FULL, OptimizationLevel.FULL
    return (
        OptimizationLevel.TRAINING,
        OptimizationLevel.LEAST if 0 < cost.memory < _SMALL_MEMORY else OptimizationLevel.TRAINING,
    )


@functools.lru_cache(maxsize=64)
def _program(
    stage: Stage[Config, object],
    structure: jax.tree_util.PyTreeDef,  # type: ignore[valid-type]
    off: frozenset[int],
    layout: Layout,
    donated: tuple[int, ...],
    efforts: tuple[OptimizationLevel, OptimizationLevel],
) -> Program:
    def build(own: Arguments, shared: Arguments) -> Process[object]:
        values = [value for _, value in sorted((own | shared | dict.fromkeys(off, 0.0)).items())]
        count = structure.num_leaves  # type: ignore[attr-defined]
        return stage.function(jax.tree.unflatten(structure, values[:count]), *values[count:])

    def init(own: Arguments, shared: Arguments) -> tuple[object, jax.Array]:
        process = build(own, shared)
        state = process.init()
        # A weakly typed leaf would come back firm from `advance`, and compile it a second time.
        state = jax.tree.map(lambda leaf: jax.lax.convert_element_type(leaf, leaf.dtype), state)
        return layout.divided(state), process.progress(state)

    def advance(
        own: Arguments, shared: Arguments, state: object, number: jax.Array
    ) -> tuple[object, jax.Array]:
        process = build(own, shared)
        state = process.advance(state, number)
        return layout.divided(state), process.progress(state)

    def finish(own: Arguments, shared: Arguments, state: object) -> object:
        return build(own, shared).finish(state)

    def history(own: Arguments, shared: Arguments, state: object) -> History:
        return build(own, shared).history(state)

    def compiled[R](
        part: Callable[..., R],
        batched: tuple[bool, ...],
        effort: OptimizationLevel,
        donated: tuple[int, ...] = (),
        in_turn: bool = False,
    ) -> Executable[R]:
        part.__name__ = f"{stage.name}_{part.__name__}"
        home = stage.function.__module__, stage.function.__qualname__
        identity = home, part.__name__, structure, sorted(off), layout
        return compile_program(_spread(part, layout, batched, in_turn), donated, effort, identity)

    rounds, others = efforts
    # A result is often measured on all rows, and one trial's temporaries fill a CPU's cache.
    in_turn = on_cpu() and layout.width > 1
    return Program(
        compiled(init, (True, False), others),
        compiled(advance, (True, False, True, False), rounds, donated),
        compiled(finish, (True, False, True), rounds if in_turn else others, in_turn=in_turn),
        compiled(history, (True, False, True), others),
        threading.Lock(),
    )
