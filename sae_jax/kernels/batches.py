"""Apply one compiled program to any number of rows, a batch at a time."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from sae_jax.kernels.compiler import compile_program, cores, devices, in_this_context, on_cpu
from sae_jax.resources import aligned_empty

ProgressCallback = Callable[[float], None]
"""A callback that is given the fraction done. It raises when the job must stop."""

_compiled = functools.cache(compile_program)


def batches[W](
    function: Callable[[W, jax.Array], jax.Array],
    weights: W,
    x: np.ndarray | jax.Array,
    *,
    prepare: Callable[[np.ndarray], np.ndarray] | None = None,
    size: int = 1024,
) -> Iterator[jax.Array | np.ndarray]:
    """Yield `function(weights, prepare(batch))` for each `size` rows of `x`, in order.

    The last batch is padded, so one program serves any number of rows, and a row's result does not
    depend on the others. Products have full precision. Batches go to each device in turn or, on a
    CPU, to a thread for each core. Results stay on their device.
    """
    places = devices()[: 1 + len(x) // size]
    copies = [(device, jax.device_put(weights, device)) for device in places]
    rows = np.asarray(x) if on_cpu() or prepare else x

    @in_this_context
    def compute(start: int, device: object, weights: W) -> jax.Array | np.ndarray:
        batch = rows[start : start + size]
        batch = prepare(np.asarray(batch)) if prepare else batch
        if (count := len(batch)) < size:
            pad = np.pad if isinstance(batch, np.ndarray) else jax.numpy.pad
            batch = pad(batch, [(0, size - count)] + [(0, 0)] * (batch.ndim - 1))
        with jax.default_matmul_precision("highest"):
            result = _compiled(function)(weights, jax.device_put(batch, device))
        return (np.asarray(result) if on_cpu() else result.block_until_ready())[:count]

    yield compute(0, *copies[0])  # The first runs alone, so that only one thread compiles.
    workers = cores() if on_cpu() else 2 * len(copies)
    threads = ThreadPoolExecutor(workers)
    pending = collections.deque[Future[jax.Array | np.ndarray]]()
    try:
        for start, copy in zip(range(size, len(x), size), itertools.cycle(copies)):
            pending.append(threads.submit(compute, start, *copy))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)


def in_batches[W](
    function: Callable[[W, jax.Array], jax.Array],
    weights: W,
    x: np.ndarray | jax.Array,
    *,
    prepare: Callable[[np.ndarray], np.ndarray] | None = None,
    size: int = 1024,
    report: ProgressCallback = lambda _: None,
) -> np.ndarray:
    """Collect the results of `batches` into one array on the host."""
    if not len(x):  # Find the shape of the result without compiling.
        row = np.zeros((1, *x.shape[1:]), x.dtype)
        blank = jax.eval_shape(function, weights, prepare(row) if prepare else row)
        return np.empty((0, *blank.shape[1:]), blank.dtype)
    results = batches(function, weights, x, prepare=prepare, size=size)
    first = next(results)
    out = aligned_empty((len(x), *first.shape[1:]), first.dtype)
    out[:size] = first
    for start, result in zip(itertools.count(size, size), results):
        out[start : start + size] = result
        report(start / len(x))
    return out
