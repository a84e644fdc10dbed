"""How many trials run at once, from the backend and the free memory."""

import jax

from sae_jax import resources
from sae_jax.engine.programs import Layout
from sae_jax.engine.tasks import Cost
from sae_jax.errors import UsageError
from sae_jax.ops.compiler import cores, devices, on_cpu

_MOST_LANES, _CPU_LANES = 64, 8
_SMALL_STEP_FLOPS = 4e6
_HEADROOM = 0.5
"""The share of free memory that a chunk plans to fill, since a task's estimate is rough."""


def total_memory() -> int:
    """The bytes that one device could give a task."""
    stats = devices()[0].memory_stats()
    return stats["bytes_limit"] if stats and not on_cpu() else resources.total_memory()


def free_memory() -> int:
    stats = devices()[0].memory_stats()
    if stats and not on_cpu():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return resources.free_memory()


def _fitting(task_memory: float) -> int:
    return max(1, int(_HEADROOM * free_memory() // max(task_memory, 1)))


def widest_lanes(cost: Cost, trials: int) -> int:
    """Trials to vmap on one device, or on one core of a CPU.

    There it pays only for steps so small that starting their kernels is much of their time.
    """
    if not on_cpu():
        return min(_MOST_LANES, _fitting(cost.memory))
    each = min(trials, _fitting(cost.memory)) // cores()
    if cost.step_flops > _SMALL_STEP_FLOPS or each < _CPU_LANES // 2:
        return 1
    turns = -(-trials // (cores() * min(each, _CPU_LANES)))
    return -(-trials // (cores() * turns))


def layout_for(trials: int, widest: int) -> Layout:
    """Chunks of one width, as even as can be, so that a group compiles once and pads little."""
    used = min(len(devices()), trials)
    chunks = -(-trials // (widest * used))
    return Layout(lanes=-(-trials // (chunks * used)), devices=used)


def side_by_side(task_memory: float, layout: Layout) -> int:
    """Chunks to run at once, in threads: a small trial cannot keep several cores busy."""
    is_one_cpu = on_cpu() and layout.devices == 1
    return min(cores(), _fitting(task_memory * layout.lanes)) if is_one_cpu else 1


def is_out_of_memory(error: BaseException) -> bool:
    """After a program's first call, JAX reports it as a plain `ValueError`."""
    text = str(error).lower()
    exhausted = "resource_exhausted" in text or "out of memory" in text
    if isinstance(error, UsageError):
        return False
    return isinstance(error, MemoryError) or (
        isinstance(error, jax.errors.JaxRuntimeError | ValueError) and exhausted
    )
