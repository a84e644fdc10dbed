"""A job's own share of the machine, which the machine's totals do not show."""

import functools
import os
from pathlib import Path

import psutil

from sae_jax.host import cgroups


@functools.cache
def _core_quotas() -> tuple[int, ...]:
    return tuple(cgroups.core_quotas())


def cores() -> int:
    """The cores that this process may keep busy."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *_core_quotas()])


def _memory_limits() -> list[cgroups.MemoryLimit]:
    machine = psutil.virtual_memory()
    limits = [cgroups.MemoryLimit(machine.total, machine.total - machine.available)]
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}", 0))
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    # Slurm may enforce its limit with no cgroup. It counts in MiB, and 0 means the whole node.
    if granted := 2**20 * (per_node or per_cpu * cpus):
        limits.append(cgroups.MemoryLimit(granted, psutil.Process().memory_info().rss))
    return [*limits, *cgroups.memory_limits()]


def total_memory() -> int:
    return min(limit.most for limit in _memory_limits())


def free_memory() -> int:
    return max(0, min(limit.most - limit.used for limit in _memory_limits()))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sae-jax"
