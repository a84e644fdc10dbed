"""How many trials run at once and on which devices, given the backend and the free memory."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sae_jax import resources
from sae_jax.engine.tasks import Cost
from sae_jax.errors import UsageError
from sae_jax.kernels.compiler import cores, devices, on_cpu

TRIALS, SHARES = "trials", "shares"
"""The names of a mesh's axis: over trials, or over the shards of one trial."""
_MOST_LANES, _CPU_LANES = 64, 8
_SMALL_STEP_FLOPS = 4e6
_HEADROOM = 0.5
"""A chunk plans to fill only this share of the free memory, since estimates are rough."""


class Layout(NamedTuple):
    """Either `lanes` vmapped trials on each of `devices`, or one trial on `shares` devices."""

    lanes: int = 1
    devices: int = 1
    shares: int = 1

    @property
    def width(self) -> int:
        return self.lanes * self.devices

    @property
    def spans_devices(self) -> bool:
        return self.devices * self.shares > 1

    def mesh(self) -> Mesh:
        axis = SHARES if self.shares > 1 else TRIALS
        return Mesh(np.array(devices()[: self.devices * self.shares]), (axis,))

    def place[T](self, tree: T, *axes: str) -> T:
        """Put arrays on the devices: split along the mesh's `axes`, or else a copy on each."""
        if not self.spans_devices or not jax.tree.leaves(tree):
            return jax.device_put(tree)
        return jax.device_put(tree, NamedSharding(self.mesh(), PartitionSpec(*axes)))

    def shard[T](self, state: T) -> T:
        """Split each matrix of one trial's state along its longest axis that divides evenly."""

        def constrain(leaf: jax.Array) -> jax.Array:
            even = [size * (size % self.shares == 0) for size in leaf.shape]
            axes = [None] * int(np.argmax(even)) + [SHARES] if len(even) > 1 and any(even) else []
            sharding = NamedSharding(self.mesh(), PartitionSpec(*axes))
            return jax.lax.with_sharding_constraint(leaf, sharding)

        return jax.tree.map(constrain, state) if self.shares > 1 else state


def keep_cpu_backend() -> None:
    """Add the CPU to `JAX_PLATFORMS`, for matrices that the accelerator cannot hold.

    This works only before JAX first uses a device. The first platform stays the default.
    """
    if (platforms := jax.config.values["jax_platforms"]) and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")


def total_memory() -> int:
    """The bytes that one device could give a task."""
    stats = None if on_cpu() else devices()[0].memory_stats()
    return stats["bytes_limit"] if stats else resources.total_memory()


def free_memory() -> int:
    stats = None if on_cpu() else devices()[0].memory_stats()
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats else resources.free_memory()


def _tasks_that_fit(task_memory: float) -> int:
    return max(1, int(_HEADROOM * free_memory() // max(task_memory, 1)))


def widest_lanes(cost: Cost, trials: int) -> int:
    """How many trials to vmap on one accelerator, or on one core of a CPU.

    On a CPU, vmap pays only for steps so small that starting kernels takes much of their time.
    """
    if not on_cpu():
        return min(_MOST_LANES, _tasks_that_fit(cost.memory))
    per_core = min(trials, _tasks_that_fit(cost.memory)) // cores()
    if cost.step_flops > _SMALL_STEP_FLOPS or per_core < _CPU_LANES // 2:
        return 1
    turns = math.ceil(trials / (cores() * min(per_core, _CPU_LANES)))
    return math.ceil(trials / (cores() * turns))


def layout_for(trials: int, widest: int) -> Layout:
    """One layout for all chunks of a group, so that it compiles once, with the least padding."""
    used = min(len(devices()), trials)
    chunks = math.ceil(trials / (widest * used))
    return Layout(lanes=math.ceil(trials / (chunks * used)), devices=used)


def concurrent_chunks(task_memory: float, layout: Layout) -> int:
    """How many chunks to run in threads, since a small trial cannot keep several cores busy."""
    is_one_cpu = on_cpu() and layout.devices == 1
    return min(cores(), _tasks_that_fit(task_memory * layout.lanes)) if is_one_cpu else 1


def is_out_of_memory(error: BaseException) -> bool:
    # After a program's first call, JAX reports a lack of memory as a plain `ValueError`.
    if isinstance(error, jax.errors.JaxRuntimeError | ValueError):
        text = "" if isinstance(error, UsageError) else str(error).lower()
        return "resource_exhausted" in text or "out of memory" in text
    return isinstance(error, MemoryError)
