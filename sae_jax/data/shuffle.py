"""An endless shuffled stream of rows, in which any position can be found again."""

import collections
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from sae_jax.data.lazy import Array
from sae_jax.resources import aligned_empty

WINDOW_VALUES = 2**25
BLOCKS_PER_WINDOW = 2048


class ReadAhead[Item]:
    """Calls `read(number)`, and starts on the next in the background. Callers share reads."""

    _KEPT = 3

    def __init__(self, read: Callable[[int], Item]) -> None:
        self._read, self._lock = read, threading.Lock()
        self._pool = ThreadPoolExecutor(1, "read-ahead")
        self._reads: collections.OrderedDict[int, Future[Item]] = collections.OrderedDict()

    def __call__(self, number: int) -> Item:
        with self._lock:
            for wanted in (number, number + 1):
                if wanted not in self._reads:
                    self._reads[wanted] = self._pool.submit(self._read, wanted)
                self._reads.move_to_end(wanted)
            future = self._reads[number]
            while len(self._reads) > self._KEPT:
                self._reads.popitem(last=False)
        return future.result()


class Shuffle:
    """Epoch after epoch of `rows`, each row once an epoch.

    Each epoch deals blocks of neighbours at random into windows that fit in memory, and shuffles
    each window. A batch thus draws on the whole data, however the shards are sorted. The order
    follows from the position alone, so a resumed job needs no state to get the same rows.
    """

    def __init__(self, rows: Array, window_values: int = WINDOW_VALUES) -> None:
        self._rows, self._size = rows, len(rows)
        window_rows = max(1, window_values // rows.shape[1])
        self._window_rows = -(-self._size // -(-self._size // window_rows))
        self._windows = -(-self._size // self._window_rows)
        self._block_rows = max(1, window_rows // BLOCKS_PER_WINDOW)
        self._block_starts = functools.lru_cache(2)(self._shuffle_blocks)
        self._window: Callable[[int], np.ndarray] = ReadAhead(self._read_window)

    def _shuffle_blocks(self, epoch: int) -> np.ndarray:
        """Returns each block's first row. The short block stays last, to keep positions simple."""
        whole = np.random.default_rng([0, epoch]).permutation(self._size // self._block_rows)
        return np.append(whole, len(whole)) * self._block_rows

    def _span(self, window: int) -> range:
        """A window's positions in its epoch."""
        first = window % self._windows * self._window_rows
        return range(first, min(first + self._window_rows, self._size))

    def _read_window(self, window: int) -> np.ndarray:
        span = self._span(window)
        blocks, within = np.divmod(np.arange(span.start, span.stop), self._block_rows)
        numbers = self._block_starts(window // self._windows)[blocks] + within
        # Rows are read straight into their shuffled places, so a batch is only a slice.
        return np.asarray(self._rows[np.random.default_rng([1, window]).permutation(numbers)])

    def read(self, position: int, count: int) -> np.ndarray:
        """The `count` rows from this position of the stream on."""
        parts, stop = [], position + count
        while position < stop:
            epoch, within = divmod(position, self._size)
            index, start = divmod(within, self._window_rows)
            window = epoch * self._windows + index
            parts.append(self._window(window)[start : start + stop - position])
            position += len(parts[-1])
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(
            parts, out=aligned_empty((count, *parts[0].shape[1:]), parts[0].dtype)
        )
