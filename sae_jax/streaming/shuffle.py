"""An endless shuffled stream of rows, in which any position can be found again."""

import collections
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import numpy as np

from sae_jax.streaming.blocks import Blocks
from sae_jax.streaming.rows import Matrix, Numbers, Rows

WINDOW_BYTES = 2**27
BLOCKS_A_WINDOW = 2048
_Item = TypeVar("_Item")


class ReadAhead(Generic[_Item]):
    """`read(number)`, with the next number read meanwhile. Threads that keep pace share a read."""

    _KEPT = 3

    def __init__(self, read: Callable[[int], _Item]) -> None:
        self._read, self._lock = read, threading.Lock()
        self._pool = ThreadPoolExecutor(1, "read-ahead")
        self._reads: collections.OrderedDict[int, Future[_Item]] = collections.OrderedDict()

    def __call__(self, number: int) -> _Item:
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
    """Epoch after epoch of the rows in `blocks`, each row once an epoch.

    Each epoch deals all blocks at random into windows that fit in memory, and shuffles the rows
    of each window. A batch thus draws on the whole data, however the shards are sorted. The order
    follows from the position alone, so a resumed job needs no state to get the same rows.
    """

    def __init__(self, rows: Rows, blocks: Blocks, window_bytes: int = WINDOW_BYTES) -> None:
        self._rows, self._size = rows, blocks.rows
        window_rows = max(1, window_bytes // rows.take(blocks.starts[:1]).nbytes)
        self._windows = -(-self._size // window_rows)
        self._window_rows = -(-self._size // self._windows)
        self._windows = -(-self._size // self._window_rows)
        self._blocks = blocks.cut(max(1, window_rows // BLOCKS_A_WINDOW))
        self._dealt = functools.lru_cache(2)(self._deal)
        self._order = functools.lru_cache(2)(self._window_order)
        self._window: Callable[[int], Matrix] = ReadAhead(self._read_window)
        if self._windows == 1:
            everything = functools.cache(lambda: rows.take(blocks.numbers()))
            self._window = lambda _: everything()

    def _deal(self, epoch: int) -> tuple[Blocks, Numbers]:
        order = np.random.default_rng([0, epoch]).permutation(len(self._blocks.starts))
        dealt = self._blocks[order]
        return dealt, np.cumsum(dealt.lengths)

    def _span(self, window: int) -> range:
        """A window's positions in its epoch."""
        first = window % self._windows * self._window_rows
        return range(first, min(first + self._window_rows, self._size))

    def _read_window(self, window: int) -> Matrix:
        (dealt, ends), span = self._dealt(window // self._windows), self._span(window)
        first, last = np.searchsorted(ends, [span[0], span[-1]], side="right")
        skipped = span.start - (ends[first] - dealt.lengths[first])
        return self._rows.take(dealt[first : last + 1].numbers()[skipped : skipped + len(span)])

    def _window_order(self, window: int) -> Numbers:
        return np.random.default_rng([1, window]).permutation(len(self._span(window)))

    def read(self, position: int, count: int) -> Matrix:
        """The `count` rows from this position of the stream on."""
        parts, stop = [], position + count
        while position < stop:
            epoch, within = divmod(position, self._size)
            index, start = divmod(within, self._window_rows)
            window = epoch * self._windows + index
            chosen = self._order(window)[start : start + stop - position]
            parts.append(self._window(window)[chosen])
            position += len(chosen)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
