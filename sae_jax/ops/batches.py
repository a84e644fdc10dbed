"""Feed a compiled program any number of rows from the host."""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np
import numpy.typing as npt

from sae_jax.ops.compiler import compile_program, cores, devices, in_this_context, on_cpu

W = TypeVar("W")
Report = Callable[[float], None]
"""Takes the fraction done, and raises when the job must stop."""

_compiled = functools.cache(compile_program)


def aligned_empty(shape: tuple[int, ...], dtype: npt.DTypeLike) -> np.ndarray:
    """An array on a 64-byte boundary, which XLA's CPU backend can use without a copy."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def in_batches(
    function: Callable[[W, jax.Array], jax.Array],
    weights: W,
    x: np.ndarray,
    *,
    prepare: Callable[[np.ndarray], np.ndarray] = np.asarray,
    size: int = 1024,
    report: Report = lambda _: None,
) -> np.ndarray:
    """`function(weights, prepare(x))` at full precision, `size` rows at a time.

    One program serves any number of rows, and no row's result depends on its company. Batches go
    to every device in turn or, on a CPU, to a thread for each core.
    """
    if not len(x):  # There is nothing to compile for.
        blank = jax.eval_shape(function, weights, prepare(np.zeros((1, *x.shape[1:]), x.dtype)))
        return np.empty((0, *blank.shape[1:]), blank.dtype)
    copies = [jax.device_put(weights, device) for device in devices()[: 1 + len(x) // size]]

    @in_this_context
    def compute(start: int, weights: W) -> np.ndarray:
        batch = prepare(x[start : start + size])
        padded = np.pad(batch, [(0, size - len(batch))] + [(0, 0)] * (batch.ndim - 1))
        with jax.default_matmul_precision("highest"):
            return np.asarray(_compiled(function)(weights, padded))[: len(batch)]

    first = compute(0, copies[0])
    out = aligned_empty((len(x), *first.shape[1:]), first.dtype)
    out[:size] = first

    def fill(start: int, weights: W) -> int:
        out[start : start + size] = compute(start, weights)
        return start

    threads = ThreadPoolExecutor(cores() if on_cpu() else 2 * len(copies))
    try:
        for start in threads.map(fill, range(size, len(x), size), itertools.cycle(copies)):
            report(start / len(x))
    finally:
        threads.shutdown(cancel_futures=True)
    return out
