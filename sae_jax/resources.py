"""A job's own share of the machine, within the limits of Slurm and of Linux's control groups."""

import functools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import psutil
import threadpoolctl

_PROCESS = Path("/proc/self")
_THREADED_FLOPS, _THREADED_SIDE = 5e10, 3000


class _MemoryLimit(NamedTuple):
    most: int
    used: int
    """Without the page cache, which the kernel gives back when memory is needed."""


def _lines(path: Path) -> list[str]:
    """A missing file has no lines. That is how a system says that it has no such limit."""
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def _numbers(*paths: Path) -> list[int]:
    """The limits in these files. An unlimited amount reads `max` or -1, and is left out."""
    words = " ".join(line for path in paths for line in _lines(path)).split()
    return [int(word) for word in words if word.isdecimal()]


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and its ancestors, whose limits all apply."""
    memberships = (line.split(":", 2) for line in _lines(_PROCESS / "cgroup"))
    groups = {name: group for _, names, group in memberships for name in names.split(",")}
    for line in _lines(_PROCESS / "mountinfo"):
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        # Version 2 has one tree for all controllers, and lists it under no name.
        name = "" if kind == "cgroup2" else controller
        has_controller = kind == "cgroup2" or (kind == "cgroup" and name in options.split(","))
        if has_controller and name in groups and PurePosixPath(groups[name]).is_relative_to(root):
            group = PurePosixPath(groups[name]).relative_to(root)
            yield from (Path(mount, level) for level in (group, *group.parents))


def _cgroup_memory_limits() -> Iterator[_MemoryLimit]:
    for folder in _cgroup_folders("memory"):
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        if limits := _numbers(*(folder / name for name in names)):
            counts = dict(map(str.split, _lines(folder / "memory.stat")))
            yield _MemoryLimit(min(limits), int(counts.get("anon") or counts.get("total_rss") or 0))


@functools.cache
def _core_quotas() -> tuple[int, ...]:
    """Each group's share of time, as a number of cores, rounded up."""
    names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    found = (_numbers(*(folder / name for name in names)) for folder in _cgroup_folders("cpu"))
    return tuple(math.ceil(pair[0] / pair[1]) for pair in found if len(pair) == 2)


def cores() -> int:
    """The cores that this process may keep busy."""
    return min([os.process_cpu_count() or 1, *_core_quotas()])


_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


def _limit_blas(most: int) -> AbstractContextManager[object]:
    """Lower BLAS's number of threads to `most`. The number is never raised."""
    pools = _thread_pools().select(user_api="blas")
    return pools.limit(limits=min([most, *(pool["num_threads"] for pool in pools.info())]))


def blas_threads(flops: float) -> AbstractContextManager[object]:
    """Limit BLAS to one thread for little work, and otherwise to the job's cores.

    On a busy machine, small products wait for threads far longer than they compute. BLAS does not
    see a CPU quota by itself.
    """
    return _limit_blas(1 if flops < _THREADED_FLOPS else cores())


def factorisation_threads(side: int) -> AbstractContextManager[object]:
    """Limit BLAS's threads for the factorisation of a matrix that is `side` wide.

    Its threads synchronise at every column. If another job holds one of their cores, they spin
    there, and take five times as long as one thread would.
    """
    return _limit_blas(1 if side < _THREADED_SIDE else cores())


def _memory_limits() -> list[_MemoryLimit]:
    machine = psutil.virtual_memory()
    limits = [_MemoryLimit(machine.total, machine.total - machine.available)]
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}", 0))
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    # Slurm may enforce its limit with no cgroup. It counts in MiB, and 0 means the whole node.
    if granted := 2**20 * (per_node or per_cpu * cpus):
        limits.append(_MemoryLimit(granted, psutil.Process().memory_info().rss))
    return [*limits, *_cgroup_memory_limits()]


def total_memory() -> int:
    return min(limit.most for limit in _memory_limits())


def free_memory() -> int:
    return max(0, min(limit.most - limit.used for limit in _memory_limits()))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sae-jax"


def trim_cache(entries: Iterable[Path], most_bytes: int) -> None:
    """Delete the files of a cache that have gone unused for longest, until the rest fit."""
    stats = ((path, path.stat()) for path in entries)
    found = [(max(stat.st_atime, stat.st_mtime), stat.st_size, path) for path, stat in stats]
    for _, size, path in sorted(found, reverse=True):
        if (most_bytes := most_bytes - size) < 0:
            path.unlink(missing_ok=True)


def aligned_empty(shape: Sequence[int], dtype: npt.DTypeLike) -> np.ndarray:
    """An array on a 64-byte boundary, which XLA's CPU backend can use without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
