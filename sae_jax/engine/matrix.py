"""A large matrix that a stage fills row by row: on the accelerator, in memory, or in a file."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from sae_jax import resources
from sae_jax.engine import placement
from sae_jax.engine.saved_parts import PART_BYTES, SavedParts
from sae_jax.errors import UsageError, flag
from sae_jax.ops.compiler import Device, compile_program, devices, on_cpu

_SHARE = 0.65
"""Of the free memory. The rest is for the work on the matrix."""

# JAX starts only the backends in `JAX_PLATFORMS`. The first stays the default.
if (_platforms := jax.config.values["jax_platforms"]) and "cpu" not in _platforms.split(","):
    jax.config.update("jax_platforms", f"{_platforms},cpu")


class Part(NamedTuple):
    rows: np.ndarray


def resident(size: float) -> float:
    """How many of a matrix's bytes to plan for on the device."""
    return min(size, placement.total_memory() / 2)


def check_room(size: float) -> None:
    """The disk is asked only about a matrix that memory cannot hold."""
    if size <= _SHARE * resources.total_memory():
        return
    if size > (free := shutil.disk_usage(folder := tempfile.gettempdir()).free):
        raise UsageError(
            f"The features fit neither in memory nor in the {free / 1e9:,.1f} GB free in {folder}: "
            f"they need {size / 1e9:,.1f} GB. Lower {flag('hidden')} or {flag('pool')}, or set "
            "TMPDIR to a larger disk."
        )


def _host() -> Device:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise UsageError(
            "The features do not fit on the accelerator, and JAX was started without the CPU. "
            "Add ',cpu' to JAX_PLATFORMS."
        ) from None


def _empty(shape: tuple[int, int], dtype: npt.DTypeLike) -> jax.Array | np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not on_cpu() and size <= _SHARE * placement.free_memory():
        return jnp.zeros(shape, np.dtype(dtype))
    if size <= _SHARE * resources.free_memory():
        return resources.aligned_empty(shape, dtype)
    # The file has no name, so it goes with the process, however that ends.
    with tempfile.TemporaryFile() as file:
        if shutil.disk_usage(tempfile.gettempdir()).free < size:
            raise MemoryError
        return np.memmap(file, dtype, "w+", shape=shape)


def _with_rows(matrix: jax.Array, rows: jax.Array, start: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(matrix, rows, start, 0)


_in_place = compile_program(_with_rows, donated=(0,))


def fill(
    shape: tuple[int, int],
    dtype: npt.DTypeLike,
    blocks_from: Callable[[int], Iterable[jax.Array | np.ndarray]],
    saved_parts: SavedParts,
) -> jax.Array:
    """The rows that the journal has, and then those of `blocks_from(the next row)`.

    A matrix that stayed off the accelerator belongs to the CPU, so programs that read it run there.
    """
    matrix, filled = _empty(shape, dtype), 0
    device = None if on_cpu() or isinstance(matrix, jax.Array) else _host()

    def append(rows: jax.Array | np.ndarray) -> None:
        nonlocal matrix, filled
        if isinstance(matrix, np.ndarray):
            matrix[filled : filled + len(rows)] = rows
        else:
            matrix = _in_place(matrix, jax.device_put(rows, devices()[0]), filled)
        filled += len(rows)

    for part in saved_parts.parts(Part):
        append(part.rows)
        saved_parts.report(filled / shape[0])
    saved, row_bytes = filled, shape[1] * np.dtype(dtype).itemsize
    for block in blocks_from(filled):
        append(block)
        if saved_parts.is_due((filled - saved) * row_bytes, last=filled == shape[0]):
            for start in range(saved, filled, step := -(-2 * PART_BYTES // row_bytes)):
                saved_parts.add(Part(np.asarray(matrix[start : min(start + step, filled)])))
            saved = filled
        saved_parts.report(filled / shape[0])
    return matrix if isinstance(matrix, jax.Array) else jax.device_put(matrix, device)
