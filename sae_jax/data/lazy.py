"""Arrays whose rows stay in their files until they are needed."""

import contextlib
import dataclasses
import math
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import numpy as np

from sae_jax.data.limits import allocate, reporting_damage
from sae_jax.errors import UsageError
from sae_jax.resources import cores

_BLOCK_BYTES = 2**21  # Small enough to stay in the cache between a read and its conversion.
_SPOOLED_BYTES = 2**27
_MAX_SKIPPED_ROWS = 3
"""Reading through a gap this short, as held-out rows leave, is quicker than seeking over it."""
_SLOW_DISK_THREADS, _SLOW_SECONDS = 512, 0.004
"""A disk whose reads take this long is on a network, and can serve many reads at once."""
_FAST_DISK_THREADS = 8
"""On a local disk, more threads than this only compete with each other."""
Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArray:
    """Indexing chooses rows and reads nothing. `np.asarray` reads them into a new array."""

    read: Callable[[np.ndarray], np.ndarray]
    """Returns the rows that have these numbers."""
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    numbers: np.ndarray | None = None
    """The chosen rows; None is all of them."""

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def chosen(self) -> np.ndarray:
        return np.arange(len(self)) if self.numbers is None else self.numbers

    def __getitem__(self, rows: slice | np.ndarray) -> LazyArray:
        if self.numbers is not None:
            rows = self.numbers[rows]
        elif isinstance(rows, slice):
            rows = np.arange(*rows.indices(len(self)))
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return dataclasses.replace(self, shape=(len(rows), *self.shape[1:]), numbers=rows)

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return self.read(self.chosen)

    def reshape(self, *shape: int) -> LazyArray:
        """Works only on an array that was made from a file's bytes, and has not been indexed."""
        assert isinstance(self.read, _FileRows) and self.numbers is None
        return LazyArray(dataclasses.replace(self.read, row=shape[1:]), shape, self.dtype)


Array = np.ndarray | LazyArray


@dataclasses.dataclass(frozen=True)
class _FileRows:
    """Reads rows that are contiguous in a file, so that any of them is one seek away."""

    path: Path
    opened: Opener
    offset: int
    row: tuple[int, ...]
    dtype: np.dtype[np.generic]

    def __call__(self, numbers: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        if self.dtype.hasobject:
            raise UsageError(
                f"{self.path} holds pickled objects, which could run any code. Save numbers or "
                "text, after astype(float) or astype(str)."
            )
        seeks = _needs_seek(numbers)
        places = np.cumsum(np.where(seeks, 1, np.diff(numbers, prepend=0))) - 1
        shape = int(places.max(initial=-1)) + 1, *self.row  # With the gaps that are read through.
        rows = allocate(shape, self.dtype, self.path) if out is None or out.shape != shape else out
        raw, size = rows.reshape(-1).view(np.uint8).data, rows[:1].nbytes
        edges = (size * np.append(places[seeks], len(rows))).tolist()
        # Plain reads, since the pages of a memory map would count as this process's memory.
        with reporting_damage(self.path), self.opened() as file:
            for number, start, stop in zip(numbers[seeks].tolist(), edges, edges[1:], strict=False):
                file.seek(self.offset + number * size)
                if file.readinto(raw[start:stop]) != stop - start:  # type: ignore[attr-defined]
                    raise EOFError("it ends before its last row")
        return rows if len(rows) == len(numbers) else rows.take(places, 0, out, "clip")


def _needs_seek(numbers: np.ndarray) -> np.ndarray:
    """Whether each row starts a new read. Gaps are read through if that saves many seeks."""
    steps = np.diff(numbers, prepend=-2 - _MAX_SKIPPED_ROWS)
    near, far = steps != 1, (steps < 1) | (steps > 1 + _MAX_SKIPPED_ROWS)
    return far if near.sum() > 2 * far.sum() else near


def stored(
    path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[np.generic]
) -> LazyArray:
    """Returns the array at `offset` in a user's file. Reading it fails if the file has changed."""

    def stamp() -> tuple[int, int]:
        return (status := path.stat()).st_size, status.st_mtime_ns

    def opened() -> IO[bytes]:
        if stamp() != first:
            raise UsageError(f"Cannot use {path}: it has changed since this command began.")
        return path.open("rb")

    if (first := stamp())[0] < offset + math.prod(shape) * dtype.itemsize * (not dtype.hasobject):
        raise EOFError("it ends before its last row")
    return LazyArray(_FileRows(path, opened, offset, shape[1:], dtype), shape, dtype)


class ScratchFile:
    """Holds rows that cannot be read in place: in memory at first, and then in a temporary file."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.SpooledTemporaryFile(_SPOOLED_BYTES), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with self._lock:
            yield self._file

    def add(
        self,
        path: Path,
        pieces: Iterable[bytes | memoryview],
        shape: tuple[int, ...],
        dtype: np.dtype[np.generic],
    ) -> LazyArray:
        """Stores `pieces`, which were unpacked from `path`, and returns them as an array."""
        offset = self._file.seek(0, 2)
        for piece in pieces:
            try:
                self._file.write(piece)
                self._file.flush()
            except OSError as error:
                raise UsageError(
                    f"{path} is unpacked in {tempfile.gettempdir()}, which failed: "
                    f"{error.strerror}. Set TMPDIR to a folder with room for it."
                ) from None
        return LazyArray(_FileRows(path, self._opened, offset, shape[1:], dtype), shape, dtype)

    def keep(self, path: Path, rows: np.ndarray) -> LazyArray:
        return self.add(path, [rows.ravel().view(np.uint8).data], rows.shape, rows.dtype)


def concatenated(parts: Sequence[Array], dtype: np.dtype[np.generic], what: object) -> LazyArray:
    """Joins the parts end to end. A read allocates its result once, and threads fill it."""
    starts, row = np.cumsum([0, *map(len, parts)]), parts[0].shape[1:]
    step, latency = _block_rows(row, dtype), 0.0

    def read(numbers: np.ndarray) -> np.ndarray:
        nonlocal latency
        rows = allocate((len(numbers), *row), dtype, what)
        order = np.argsort(numbers) if (numbers[1:] < numbers[:-1]).any() else None
        numbers = numbers if order is None else numbers[order]
        seeks = np.flatnonzero(_needs_seek(numbers))
        edges = np.union1d(np.searchsorted(numbers, starts), np.arange(0, len(numbers), step))

        def fill(first: int, stop: int) -> float:
            """Returns the seconds that one seek took."""
            part, started = starts.searchsorted(numbers[first], "right") - 1, time.monotonic()
            block = parts[part][numbers[first:stop] - starts[part]]
            if order is None:
                _read_into(rows[first:stop], block)
            else:
                rows[order[first:stop]] = block
            reads = seeks.searchsorted(stop) - seeks.searchsorted(first, "right") + 1
            return (time.monotonic() - started) / int(reads)

        # The first block is timed, to choose the number of threads for the others.
        if len(edges) > 1 and latency < _SLOW_SECONDS:
            latency, edges = fill(*edges[:2]), edges[1:]
        if len(edges) > 1:
            count = min(cores(), _FAST_DISK_THREADS)
            if latency >= _SLOW_SECONDS:
                count, later = _SLOW_DISK_THREADS, seeks[seeks > edges[0]]
                edges = np.union1d(edges, later[:: math.ceil(len(seeks) / count)])
            with ThreadPoolExecutor(count) as threads:
                latency = min(threads.map(fill, edges[:-1], edges[1:]))
        return rows

    return LazyArray(read, (int(starts[-1]), *row), dtype)


def _read_into(out: np.ndarray, block: Array) -> None:
    """Reads a file's rows with no temporary array, since each thread would hold one at once."""
    is_alike = block.dtype == out.dtype
    if is_alike and isinstance(block, LazyArray) and isinstance(block.read, _FileRows):
        block.read(block.chosen, out)
    else:
        out[:] = block


def side_by_side(parts: Sequence[Array]) -> Array:
    """Joins matrices side by side, as their rows are read."""
    if len(parts) == 1:
        return parts[0]
    kinds = {part.dtype for part in parts}
    dtype = kinds.pop() if len(kinds) == 1 else np.dtype(f"f{max(4, *(k.itemsize for k in kinds))}")

    def read(numbers: np.ndarray) -> np.ndarray:
        return np.hstack([np.asarray(part[numbers]) for part in parts], dtype=dtype)

    return LazyArray(read, (len(parts[0]), sum(part.shape[1] for part in parts)), dtype)


def _block_rows(row: tuple[int, ...], dtype: np.dtype[np.generic]) -> int:
    return max(1, _BLOCK_BYTES // max(1, math.prod(row) * dtype.itemsize))


def row_blocks(x: Array) -> list[slice]:
    """Consecutive blocks of rows, so that work on them needs only small temporaries."""
    step = _block_rows(x.shape[1:], x.dtype)
    return [slice(start, start + step) for start in range(0, len(x), step)]


def widened(x: Array) -> np.ndarray:
    """The rows in memory, with 16-bit floats as float32."""
    rows = np.asarray(x)
    return rows.astype(np.float32) if rows.dtype.name in ("float16", "bfloat16") else rows


def of_strings(count: int, read: Callable[[np.ndarray], Iterable[str]]) -> LazyArray:
    """A string for each row, made on demand, since an array of them could outweigh the rows."""
    return LazyArray(lambda numbers: np.array([*read(numbers)], str), (count,), np.dtype(str))
