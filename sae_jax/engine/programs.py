"""Compile a stage for one trial, for a vmapped chunk, or for a chunk sharded over devices."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from sae_jax.engine.tasks import Stage, StageSettings, Task
from sae_jax.ops.compiler import compile_program
from sae_jax.optimize.process import Process

TRIALS = "trials"


class Layout(NamedTuple):
    """How a chunk is spread: `lanes` trials on each of `devices` devices."""

    lanes: int = 1
    devices: int = 1

    @property
    def width(self) -> int:
        return self.lanes * self.devices

    def mesh(self) -> Mesh:
        return Mesh(np.array(jax.local_devices()[: self.devices]), (TRIALS,))


class Program(NamedTuple):
    """A `Process`, compiled. Each part takes (own, shared, ...) arguments.

    `own` has a leading axis of trials where the width is above 1. `shared` is the same for the
    whole group and stays unbatched, so that trials share whatever follows from it alone.
    """

    init: Any
    advance: Any
    finish: Any


def arguments(task: Task, read: Callable[[Task], Any]) -> dict[str, Any]:
    """A task's traced settings and its inputs, by name."""
    traced = {name: jax.tree.map(_scalar, value) for name, value in task.settings.traced.items()}
    return traced | {f"input {index:04}": read(parent) for index, parent in enumerate(task.inputs)}


def _scalar(value: float) -> np.ndarray:
    return np.asarray(value, jax.dtypes.canonicalize_dtype(type(value)))


def _spread(function: Callable[..., Any], layout: Layout, batched: tuple[bool, ...]) -> Any:
    if layout.width == 1:
        return function
    mapped = jax.vmap(
        function, tuple(0 if flag else None for flag in batched), axis_size=layout.lanes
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


def program_for(task: Task, layout: Layout, varying: frozenset[str] = frozenset()) -> Program:
    """A traced setting that is 0 throughout the group becomes a constant, so its work can go."""
    off = {name: v for name, v in task.settings.traced.items() if v == 0 and name not in varying}
    off.pop("seed", None)
    return _program(task.stage, tuple(sorted((task.settings.static | off).items())), layout)


@functools.lru_cache(maxsize=64)
def _program(stage: Stage, static: tuple[tuple[str, Any], ...], layout: Layout) -> Program:
    def build(own: dict[str, Any], shared: dict[str, Any]) -> Process:
        values = own | shared | dict(static)
        inputs = [values.pop(name) for name in sorted(values) if name.startswith("input ")]
        return stage.function(StageSettings(**values), *inputs)

    def init(own: dict, shared: dict) -> tuple[Any, jax.Array]:
        process = build(own, shared)
        state = process.init()
        # A weakly typed leaf would come back firm from `advance`, and compile it a second time.
        state = jax.tree.map(lambda leaf: jax.lax.convert_element_type(leaf, leaf.dtype), state)
        return state, process.progress(state)

    def advance(own: dict, shared: dict, state: Any, number: jax.Array) -> tuple[Any, jax.Array]:
        process = build(own, shared)
        state = process.advance(state, number)
        return state, process.progress(state)

    def finish(own: dict, shared: dict, state: Any) -> Any:
        return build(own, shared).finish(state)

    for part in (init, advance, finish):
        part.__name__ = f"{stage.name}_{part.__name__}"
    return Program(
        compile_program(_spread(init, layout, (True, False))),
        compile_program(_spread(advance, layout, (True, False, True, False)), donate_argnums=2),
        compile_program(_spread(finish, layout, (True, False, True))),
    )
