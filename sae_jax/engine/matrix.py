"""A large matrix that a stage fills row by row: on the accelerator, in memory, or in a file."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from sae_jax import resources
from sae_jax.engine import placement
from sae_jax.engine.saved_parts import PART_BYTES, SavedParts
from sae_jax.errors import UsageError, flag
from sae_jax.kernels.compiler import Device, compile_program, devices, on_cpu

_SHARE = 0.65
"""A matrix may take this share of the free memory. The rest is for the work on it."""


def resident_bytes(size: float) -> float:
    """How many of a matrix's bytes to plan for on the device."""
    return min(size, placement.total_memory() / 2)


def check_room(size: float) -> None:
    """Refuse a matrix of `size` bytes that fits neither in memory nor in a temporary file."""
    if size <= _SHARE * resources.total_memory():
        return
    if size > (free := shutil.disk_usage(folder := tempfile.gettempdir()).free):
        raise UsageError(
            f"The features fit neither in memory nor in the {free / 1e9:,.1f} GB free in {folder}: "
            f"they need {size / 1e9:,.1f} GB. Lower {flag('hidden')} or {flag('pool')}, or set "
            "TMPDIR to a larger disk."
        )


def _cpu_device() -> Device:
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
    # The file has no name, so it disappears with the process, however that ends.
    with tempfile.TemporaryFile() as file:
        if shutil.disk_usage(tempfile.gettempdir()).free < size:
            raise MemoryError
        return np.memmap(file, dtype, "w+", shape=shape)


def _with_rows(matrix: jax.Array, rows: jax.Array, start: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(matrix, rows, start, 0)


_write_rows_in_place = compile_program(_with_rows, donated=(0,))


def fill(
    shape: tuple[int, int],
    dtype: npt.DTypeLike,
    blocks_from: Callable[[int], Iterable[jax.Array | np.ndarray]],
    saved_parts: SavedParts,
) -> jax.Array:
    """Fill a matrix with the rows in `saved_parts`, and then with `blocks_from(next row)`.

    One that does not fit on the accelerator is put on the CPU, and its readers then run there.
    """
    matrix, filled = _empty(shape, dtype), 0
    device = None if on_cpu() or isinstance(matrix, jax.Array) else _cpu_device()

    def append(rows: jax.Array | np.ndarray) -> None:
        nonlocal matrix, filled
        if isinstance(matrix, np.ndarray):
            matrix[filled : filled + len(rows)] = rows
        else:
            matrix = _write_rows_in_place(matrix, jax.device_put(rows, devices()[0]), filled)
        filled += len(rows)

    for rows in saved_parts.parts(np.ndarray):
        append(rows)
        saved_parts.report(filled / shape[0])
    saved, row_bytes = filled, shape[1] * np.dtype(dtype).itemsize
    for block in blocks_from(filled):
        append(block)
        if saved_parts.is_due((filled - saved) * row_bytes, last=filled == shape[0]):
            for start in range(saved, filled, step := math.ceil(2 * PART_BYTES / row_bytes)):
                saved_parts.add(np.asarray(matrix[start : min(start + step, filled)]))
            saved = filled
        saved_parts.report(filled / shape[0])
    return matrix if isinstance(matrix, jax.Array) else jax.device_put(matrix, device)
