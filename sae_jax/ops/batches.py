"""Feed a compiled program any number of rows from the host."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from sae_jax.ops.compiler import compile_program, cores, devices, in_this_context, on_cpu
from sae_jax.resources import aligned_empty

Report = Callable[[float], None]
"""Takes the fraction done, and raises when the job must stop."""

_compiled = functools.cache(compile_program)


def batches[W](
    function: Callable[[W, jax.Array], jax.Array],
    weights: W,
    x: np.ndarray | jax.Array,
    *,
    prepare: Callable[[np.ndarray], np.ndarray] | None = None,
    size: int = 1024,
) -> Iterator[jax.Array | np.ndarray]:
    """`function(weights, prepare(x))` at full precision, `size` rows at a time and in order.

    One program serves any number of rows, and no row's result depends on its company. Batches go
    to every device in turn or, on a CPU, to a thread for each core. Results stay on their device.
    """
    places = devices()[: 1 + len(x) // size]
    copies = [(device, jax.device_put(weights, device)) for device in places]
    rows = np.asarray(x) if on_cpu() or prepare else x

    @in_this_context
    def compute(start: int, device: object, weights: W) -> jax.Array | np.ndarray:
        batch = rows[start : start + size]
        batch = prepare(np.asarray(batch)) if prepare else batch
        count, pad = len(batch), (np if isinstance(batch, np.ndarray) else jax.numpy).pad
        if count < size:
            batch = pad(batch, [(0, size - count)] + [(0, 0)] * (batch.ndim - 1))
        with jax.default_matmul_precision("highest"):
            result = _compiled(function)(weights, jax.device_put(batch, device))
        return (np.asarray(result) if on_cpu() else result.block_until_ready())[:count]

    yield compute(0, *copies[0])  # Alone, so that only one thread compiles.
    threads = ThreadPoolExecutor(count := cores() if on_cpu() else 2 * len(copies))
    pending = collections.deque[Future[jax.Array | np.ndarray]]()
    try:
        for start, copy in zip(range(size, len(x), size), itertools.cycle(copies)):
            pending.append(threads.submit(compute, start, *copy))
            if len(pending) > 2 * count:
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
    report: Report = lambda _: None,
) -> np.ndarray:
    """All of `batches`, as one array on the host."""
    if not len(x):  # There is nothing to compile for.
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
